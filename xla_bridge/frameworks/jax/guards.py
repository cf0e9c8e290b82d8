"""What plugin/python/hand_off/guards.h needs of JAX to guard a loan on a GPU. See there for why."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import jax

from xla_bridge import _core
from xla_bridge.frameworks._dlpack import Device
from xla_bridge.frameworks.jax import devices, private


def guarding(memory: Device) -> _core.Guarding:
    device = devices.by_hardware()[memory]
    own = devices.identify(device)
    return _core.Guarding(
        devices.compute_stream(own),
        devices.stream(own),
        *private.guard_functions(device),
        functools.partial(_guard_aliases, device),
    )


def _guard_aliases(device: jax.Device, loan: _core.GuardedLoan, dying: int) -> None:
    """Guards every array that views the memory of `loan`, except the one whose id is `dying`."""
    for array in device.client.live_arrays():
        if id(array) == dying or private.is_internal(array) or loan.guards(array):
            continue
        with contextlib.suppress(RuntimeError):  # Another thread has just deleted it.
            if (buffer := _buffer_in(array, device, loan.info)) is not None:
                loan.guard(array, buffer)


def _buffer_in(array: Any, device: jax.Device, info: _core.TensorInfo) -> Any:
    """Returns `array`, or its shard, if that is the memory `info` on `device`."""
    sharding = array.sharding
    if array.dtype.name != info.dtype or device not in sharding.device_set:
        return None
    if len(sharding.device_set) > 1:
        if sharding.shard_shape(array.shape) != info.shape:
            return None
        array = next(s.data for s in array.addressable_shards if s.device == device)
    is_same = array.shape == info.shape and array.unsafe_buffer_pointer() == info.address
    return array if is_same else None
