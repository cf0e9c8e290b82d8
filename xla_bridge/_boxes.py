"""Blocks of a tensor: as indexes, and as pieces of the shards that hold them."""

from __future__ import annotations

from collections.abc import Sequence

from xla_bridge._adapter import Adapter, Box, Device, Piece, Source


def box_of(index: Sequence[slice], shape: Sequence[int]) -> Box:
    ranges = [range(*cut.indices(extent)) for cut, extent in zip(index, shape, strict=True)]
    return tuple(r.start for r in ranges), tuple(map(len, ranges))


def index_of(box: Box) -> tuple[slice, ...]:
    return tuple(slice(start, start + extent) for start, extent in zip(*box, strict=True))


def piece_for(source: Source, box: Box, device: Device, target: Adapter | None = None) -> Piece:
    """Returns `box` of `source`: from a shard that holds it, on `device` if any, else the whole."""
    starts, extents = box
    holders = [
        part
        for part in source.parts()
        if all(0 <= s - t <= n - e for s, e, t, n in zip(*box, *part.box, strict=True))
    ]
    if holders:
        part = next((p for p in holders if p.source.info.device == device), holders[0])
        source = part.source
        starts = tuple(s - t for s, t in zip(starts, part.box[0], strict=True))
    return Piece(
        source, device, None if extents == source.info.shape else (starts, extents), target
    )
