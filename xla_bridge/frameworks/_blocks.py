"""Blocks of a tensor: as indexes, and as parts of the shards that hold them."""

from __future__ import annotations

from collections.abc import Sequence

from xla_bridge.frameworks._adapter import Adapter, TargetShard
from xla_bridge.frameworks._dlpack import Block, Device
from xla_bridge.frameworks._source import Source


def block_of(index: Sequence[slice], shape: Sequence[int]) -> Block:
    ranges = [range(*cut.indices(extent)) for cut, extent in zip(index, shape, strict=True)]
    return tuple(r.start for r in ranges), tuple(map(len, ranges))


def index_of(block: Block) -> tuple[slice, ...]:
    return tuple(slice(start, start + extent) for start, extent in zip(*block, strict=True))


def shard_for(
    source: Source, block: Block, device: Device, target: Adapter | None = None
) -> TargetShard:
    """Returns `block` of `source`: from a shard that holds it, best on `device`, or the whole."""
    starts, extents = block
    holders = [
        part
        for part in source.parts()
        if all(0 <= s - t <= n - e for s, e, t, n in zip(*block, *part.block, strict=True))
    ]
    if holders:
        part = next((p for p in holders if p.source.info.device == device), holders[0])
        source = part.source
        starts = tuple(s - t for s, t in zip(starts, part.block[0], strict=True))
    return TargetShard(
        source, device, None if extents == source.info.shape else (starts, extents), target
    )
