"""Results that a `Sharding` lays out: one piece for each of this process's devices."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from xla_bridge import _core
from xla_bridge._adapter import CPU, Adapter, Arrangement, Box, Device, Part, Source, device_caches
from xla_bridge._boxes import box_of, piece_for
from xla_bridge._errors import ShardingError
from xla_bridge.frameworks.jax import devices, private


class Slot(NamedTuple):
    """Where one shard goes."""

    device: jax.Device
    memory: Device
    kind: str | None
    box: Box


@functools.lru_cache(maxsize=1024)
def slots(sharding: jax.sharding.Sharding, shape: tuple[int, ...]) -> tuple[Slot, ...]:
    """Returns this process's shards of an array, in the order of its `addressable_shards`."""
    try:
        sharding.shard_shape(shape)
        indexes = sharding.addressable_devices_indices_map(shape)
    except (AssertionError, IndexError, ValueError) as error:
        raise ShardingError(
            f"its shape {shape} cannot be split evenly by {sharding}. Pad or reshape it first"
        ) from error
    return tuple(
        Slot(device, *devices.locate(device, sharding.memory_kind), box_of(index or (), shape))
        for device, index in indexes.items()
    )


def assemble(sharding: jax.sharding.Sharding, shape: tuple[int, ...], arrays: list[Any]) -> Any:
    return jax.make_array_from_single_device_arrays(shape, sharding, arrays)


def _is_one_device(sharding: jax.sharding.Sharding, places: Sequence[Slot]) -> bool:
    return sharding == devices.sharding_on(places[0].memory, places[0].kind)


@functools.lru_cache(maxsize=1024)
def spread(
    where: jax.sharding.Sharding | jax.Device, shape: tuple[int, ...]
) -> _core.Spread | None:
    sharding = (
        devices.sharding_on(devices.identify(where), None)
        if isinstance(where, jax.Device)
        else where
    )
    places = slots(sharding, shape)
    if not places or any(place.memory[0] != CPU or place.kind for place in places):
        return None
    blocks = [(place.memory[1], *place.box) for place in places]
    if _is_one_device(sharding, places):
        return _core.Spread(blocks, operator.itemgetter(0))
    return _core.Spread(blocks, private.assembler(sharding, shape))


device_caches += [slots.cache_clear, spread.cache_clear]


def arrange(source: Source, sharding: jax.sharding.Sharding, target: Adapter) -> Arrangement:
    shape = source.info.shape
    places = slots(sharding, shape)
    if not places:
        raise ShardingError(f"{sharding} has no device in this process")
    # Shards that stay exactly as they are need no loans, and leave the array as it is.
    is_own = target.is_home_of(source) and source.sharding() == sharding
    target = target.variant(kind=places[0].kind, keeps_own=is_own)
    pieces = [piece_for(source, place.box, place.memory, target) for place in places]
    if _is_one_device(sharding, places):
        return Arrangement(pieces)

    def join(arrays: list[Any]) -> Any:
        if is_own and all(a is p.source.alias() for a, p in zip(arrays, pieces, strict=True)):
            return source.alias()
        return assemble(sharding, shape, arrays)

    return Arrangement(pieces, join)


def of_parts(parts: Sequence[Part], shape: tuple[int, ...]) -> jax.sharding.Sharding | None:
    """Returns the sharding of a whole whose shards are all here, if JAX can lay it out so."""
    known = devices.by_hardware()
    extents = parts[0].box[1]
    if 0 in extents or any(p.box[1] != extents or p.source.info.device not in known for p in parts):
        return None
    grid = [whole // extent for whole, extent in zip(shape, extents, strict=True)]
    in_order = [known[part.source.info.device] for part in sorted(parts, key=lambda p: p.box[0])]
    split = {f"dim{axis}": count for axis, count in enumerate(grid) if count > 1}
    replicas = len(parts) // int(np.prod(grid))
    sizes = {**split, **({"replica": replicas} if replicas > 1 or not split else {})}
    mesh = jax.sharding.Mesh(np.reshape(in_order, tuple(sizes.values())), tuple(sizes))
    spec = (f"dim{axis}" if count > 1 else None for axis, count in enumerate(grid))
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec))
