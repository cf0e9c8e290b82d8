"""A `jax.Array` as the source of a hand-off."""

from __future__ import annotations

from typing import Any

import jax

from xla_bridge import _core
from xla_bridge._adapter import SUB_BYTE_DTYPES, Adapter, Source, relabel
from xla_bridge._errors import InvalidTensorError
from xla_bridge.frameworks import numpy as numpy_framework
from xla_bridge.frameworks._producers import TensorSource
from xla_bridge.frameworks.jax import devices, moves, private, repair


def _strides(shape: tuple[int, ...], major_to_minor: tuple[int, ...]) -> list[int]:
    strides = [0] * len(shape)
    stride = 1
    for axis in reversed(major_to_minor):
        strides[axis] = stride
        stride *= shape[axis]
    return strides


def _describe_buffer(array: Any) -> tuple[_core.TensorInfo, int]:
    """Returns the info and the facts of an array that is on one device."""
    (device,) = array.sharding.device_set
    memory = devices.identify(device, array.sharding.memory_kind)
    dtype = numpy_framework.dtype_name(array.dtype)
    layout = array.format.layout
    # JAX would export a tiled buffer as if it were not. How it packs small dtypes varies.
    is_plain = not layout.tiling and dtype not in SUB_BYTE_DTYPES
    if is_plain and devices.by_hardware().get(memory) == device and devices.lends(memory):
        strides = _strides(array.shape, layout.major_to_minor)
        address = array.unsafe_buffer_pointer()
        return _core.TensorInfo(address, memory, dtype, array.shape, strides, "immutable"), 0
    return _core.TensorInfo(0, memory, dtype, array.shape, (), "immutable"), _core.NO_EXPORT


def _buffers(array: Any) -> list[Any]:
    if len(array.sharding.device_set) == 1:
        return [array]
    return [shard.data for shard in array.addressable_shards]


class JaxSource(Source):
    """An array on any number of devices. Of a replicated one, the first replica is shared."""

    def __init__(self, adapter: Adapter, array: Any) -> None:
        self._array = array  # Once claimed, the array that took over its buffers.
        super().__init__(adapter, array, self._describe())

    def _describe(self) -> _core.TensorInfo:
        array = self._array
        self._buffers = [array] if array.is_deleted() else _buffers(array)
        self._handles = [private.handle(buffer) for buffer in self._buffers]
        if not self._handles:
            raise InvalidTensorError("none of its shards is in this process")
        try:
            described = [_describe_buffer(handle) for handle in self._handles]
        except (AttributeError, RuntimeError):
            # Checking first would not do: another thread can delete it at any moment.
            if any(handle is None or handle.is_deleted() for handle in self._handles):
                raise InvalidTensorError("it has been deleted or donated") from None
            raise
        self._infos = [info for info, _ in described]
        info, self.facts = described[0]
        if info.shape == array.shape:
            return info
        self.facts |= _core.PARTITIONED
        return _core.TensorInfo(0, info.device, info.dtype, array.shape, (), "immutable")

    @property
    def is_claimed(self) -> bool:
        return self._array is not self.value

    def handle(self) -> Any:
        """Returns an alias of the whole array that no other thread can delete."""
        if (alias := private.handle(self.value)) is None:
            raise InvalidTensorError("An array was deleted during its hand-off.")
        return alias

    def become(self, owned: Any) -> None:
        """Goes on with the result of `moves.take_ownership`."""
        before = [info.address for info in self._infos]
        self._array = owned
        self.info = self._describe()
        self.was_copied = before != [info.address for info in self._infos]

    def export(self, stream: int | None) -> _core.Tensor:
        capsule = private.to_capsule(self._handles[0], None if stream == -1 else stream)
        tensor = relabel(_core.take_capsule(capsule), device=self.info.device, access="immutable")
        return moves.send_away(tensor, self._buffers[0]) if self.is_claimed else tensor

    def _staged(self) -> Any:
        # The host copy is cached in the array, so prefer one that nobody keeps.
        return self._array if self.facts & _core.PARTITIONED else self._handles[0]

    def prefetch(self) -> None:
        if self.facts or not _core.host_can_read(self.info.device):
            self._staged().copy_to_host_async()

    def read(self) -> _core.Tensor:
        if not self.facts and _core.host_can_read(self.info.device):
            return self.export(None)
        return numpy_framework.as_tensor(jax.device_get(self._staged()))

    def compact(self, dtype: str) -> Source:
        return TensorSource(self.adapter, None, repair.compact(self, dtype))

    def alias(self) -> Any:
        return self._array

    def ledger_entries(self, ledger: _core.LedgerSnapshot) -> list[_core.LedgerEntry]:
        return [entry for info in self._infos for entry in ledger.overlapping(info)]

    def is_aliased(self, ledger: _core.LedgerSnapshot) -> bool:
        # Memory that was moved or copied in is no more JAX's to give away than a loan is.
        return bool(self.ledger_entries(ledger))

    def unclaim(self) -> bool:
        if not self.is_claimed or not self.value.is_deleted():
            return True
        moves.take_back(self.info)
        return private.restore(self.value, self._array)

    def retire(self) -> None:
        self.value.delete()
