"""A `jax.Array` as the source of a hand-off."""

from __future__ import annotations

import math
from typing import Any

import jax

from xla_bridge import _core, _streams
from xla_bridge._adapter import CPU, HOST, SUB_BYTE_DTYPES, Adapter, Part, Source, relabel
from xla_bridge._boxes import box_of, index_of
from xla_bridge._errors import InvalidTensorError, ShardingError
from xla_bridge._streams import Stream
from xla_bridge.frameworks import numpy as numpy_framework
from xla_bridge.frameworks.jax import devices, imported, moves, private, repair, shardings

_DELETED = "it has been deleted or donated"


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


class JaxSource(Source):
    """What arrays on one device and on several have in common."""

    def __init__(self, adapter: Adapter, array: Any) -> None:
        self._array = array  # Once claimed, the array that took over its buffers.
        self.adapter = adapter
        super().__init__(adapter, array, self._describe())

    def _describe(self) -> _core.TensorInfo:
        raise NotImplementedError

    @property
    def is_claimed(self) -> bool:
        return self._array is not self.value

    def handle(self) -> Any:
        """Returns an alias of the array that no other thread can delete."""
        if (alias := private.handle(self._array)) is None:
            raise InvalidTensorError(_DELETED)
        return alias

    def units(self) -> list[JaxSource]:
        """Returns what to take ownership of, in order to own this."""
        return [self]

    def become(self, owned: Any) -> None:
        """Goes on with the result of `moves.take_ownership`."""
        self._array = owned

    def rejoin(self) -> None:
        """Follows what its `units` have become."""

    def sharding(self) -> Any:
        return self._array.sharding

    def alias(self) -> Any:
        return self._array

    def is_aliased(self, ledger: _core.LedgerSnapshot) -> bool:
        return any(part.source.is_aliased(ledger) for part in self.parts())

    def unclaim(self) -> bool:
        sources = self, *(part.source for part in self.parts())
        if not self.is_claimed or not any(source.value.is_deleted() for source in sources):
            return True
        for source in sources:
            moves.forget(source.info)
        return private.restore(self.value, self._array)

    def retire(self) -> None:
        self.value.delete()


class _BufferSource(JaxSource):
    """An array on one device, which may be a shard of another."""

    def _describe(self) -> _core.TensorInfo:
        self._handle = self.handle()
        try:
            info, self.facts = _describe_buffer(self._handle)
        except (AttributeError, RuntimeError):
            # Checking first would not do: another thread can delete it at any moment.
            if self._handle.is_deleted():
                raise InvalidTensorError(_DELETED) from None
            raise
        return info

    def become(self, owned: Any) -> None:
        super().become(owned)
        before, self.info = self.info, self._describe()
        self.was_copied = before.address != self.info.address

    def _export(self, stream: int | None) -> _core.Tensor:
        if stream == _streams.UNORDERED:
            # jaxlib has no such request, but XLA's own stream is ordered after the array anyway.
            compute = devices.compute_stream(self.info.device)
            stream = compute and compute.handle
        with moves.exclusively([self.info.address]):
            capsule = private.to_capsule(self._handle, stream)
        return relabel(_core.take_capsule(capsule), device=self.info.device, access="immutable")

    def export(self, stream: int | None) -> _core.Tensor:
        tensor = self._export(stream)
        return moves.send_away(tensor, self._array) if self.is_claimed else tensor

    def make_ready(self, stream: int | None) -> None:
        if stream is None:
            self._handle.block_until_ready()
        elif stream != _streams.UNORDERED:
            self._export(stream)

    def reclaim(self, exported: _core.Tensor) -> tuple[Stream | None, Any]:
        # XLA reuses device memory in the order of its stream, but pinned memory at once.
        compute = devices.compute_stream(self.info.device)
        return super().reclaim(exported) if compute is None else (compute, None)

    def is_aliased(self, ledger: _core.LedgerSnapshot) -> bool:
        entries = self.ledger_entries(ledger)
        if self.info.device[0] == CPU:
            # Memory that was moved or copied in is no more JAX's to give away than a loan is.
            return bool(entries)
        if entries:
            return any(entry.tenure == "loan" or entry.borrower != "jax" for entry in entries)
        return imported.is_foreign(self._array, self.info)

    def _is_staged(self) -> bool:
        return bool(self.facts) or not _core.host_can_read(self.info.device)

    def prefetch(self) -> None:
        if self._is_staged():
            self._handle.copy_to_host_async()

    def read(self) -> _core.Tensor:
        # The host copy is cached in the array, so ask one that nobody keeps.
        if self._is_staged():
            return numpy_framework.as_tensor(jax.device_get(self._handle))
        return self.export(None)

    def compact(self, dtype: str) -> Source:
        return repair.compact(self, dtype)


class _ShardedSource(JaxSource):
    def _describe(self) -> _core.TensorInfo:
        array = self._array
        if array.is_deleted():
            raise InvalidTensorError(_DELETED)
        self._shards = [
            (box_of(shard.index, array.shape), _BufferSource(self.adapter, shard.data))
            for shard in array.addressable_shards
        ]
        self.facts = _core.PARTITIONED
        device = self._shards[0][1].info.device if self._shards else HOST
        dtype = numpy_framework.dtype_name(array.dtype)
        return _core.TensorInfo(0, device, dtype, array.shape, (), "immutable")

    def parts(self) -> list[Part]:
        return [Part(*shard) for shard in self._shards]

    def become(self, owned: Any) -> None:
        super().become(owned)
        for (_, source), shard in zip(self._shards, owned.addressable_shards, strict=True):
            source.become(shard.data)

    def units(self) -> list[JaxSource]:
        # A call on the whole array would be one that every process has to make. And if one GPU
        # refuses such a call, the others have already consumed their shards.
        is_whole = self.value.is_fully_addressable and self.info.device[0] == CPU
        return [self] if is_whole else [source for _, source in self._shards]

    def rejoin(self) -> None:
        if not self.is_claimed and any(source.is_claimed for _, source in self._shards):
            arrays = [source.alias() for _, source in self._shards]
            self._array = shardings.assemble(self.value.sharding, self.info.shape, arrays)

    def check_gatherable(self) -> None:
        if sum(math.prod(extents) for _, extents in dict(self._shards)) < self._array.size:
            raise ShardingError(
                "other processes hold some of its shards. Use xla_bridge.shards or to_dtensor, "
                "or gather it with JAX first"
            )

    def prefetch(self) -> None:
        for source in dict(self._shards).values():
            source.prefetch()

    def read(self) -> _core.Tensor:
        whole = _core.allocate(self.info.dtype, self.info.shape)
        target = numpy_framework.as_array(whole)
        for box, source in dict(self._shards).items():
            target[index_of(box)] = numpy_framework.as_array(source.read())
        return whole

    def ledger_entries(self, ledger: _core.LedgerSnapshot) -> list[_core.LedgerEntry]:
        return [entry for _, source in self._shards for entry in source.ledger_entries(ledger)]


def describe(adapter: Adapter, array: Any) -> JaxSource:
    cls = _BufferSource if len(array.sharding.device_set) == 1 else _ShardedSource
    return cls(adapter, array)
