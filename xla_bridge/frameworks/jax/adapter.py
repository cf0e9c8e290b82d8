"""JAX as a framework: which arrays are its own, and how it adopts others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax

from xla_bridge import _core
from xla_bridge._adapter import (
    CPU,
    HOST,
    SUB_BYTE_DTYPES,
    Adapter,
    Arrangement,
    Device,
    Source,
    StreamFor,
    Tenure,
    host_copy,
)
from xla_bridge._errors import InvalidTensorError
from xla_bridge._streams import Stream
from xla_bridge.frameworks import numpy as numpy_framework
from xla_bridge.frameworks.jax import blanks, devices, guards, moves, private, repair, shardings
from xla_bridge.frameworks.jax.source import JaxSource, describe

# jax.numpy names these in releases whose backends do not hold them.
_NAMES_ONLY = ("float6_e2m3fn", "float6_e3m2fn", "complex32", "bcomplex32")
_DTYPES = [n for n in numpy_framework.DTYPES if hasattr(jax.numpy, n) and n not in _NAMES_ONLY]


class Jax(Adapter):
    name = "jax"
    access = "immutable"
    keeps_cpu_ids = True
    kind: str | None = None  # See devices.py.
    guards_lenders = True  # See guards.py.

    @functools.cached_property
    def capabilities(self) -> _core.Capabilities:  # type: ignore[override]
        return _core.Capabilities(
            self.name,
            alignment=64,
            layouts="dense" if devices.honors_strides() else "row-major",
            dtypes=_DTYPES,
            copied_dtypes=SUB_BYTE_DTYPES,
            honors_read_only=True,
        )

    def fast_paths(self) -> dict[str, bool]:
        return {
            "jaxlib's own import and export": private.jaxlib() is not None,
            "transposed tensors are shared": devices.honors_strides(),
        }

    def owns(self, cls: type) -> bool:
        # Arrays of PRNG keys are no DLPack producers.
        return issubclass(cls, jax.Array | jax.core.Tracer) and hasattr(cls, "__dlpack__")

    def peeker(self, cls: type) -> Callable[[Any], Any] | None:
        return None if issubclass(cls, jax.core.Tracer) else private.peeker()

    def is_traced(self, value: Any) -> bool:
        return isinstance(value, jax.core.Tracer)

    def describe(self, value: Any, stream_for: StreamFor) -> Source:
        if self.is_traced(value):
            raise InvalidTensorError(
                "it is a tracer, which has no memory. Hand off outside of jit, grad and vmap"
            )
        return describe(self, value)

    def claim(self, sources: Sequence[Source]) -> None:
        arrays = [source for source in sources if isinstance(source, JaxSource)]
        groups: dict[Hashable, list[JaxSource]] = {}
        for unit in (unit for source in arrays for unit in source.units()):
            groups.setdefault(moves.device_group(unit.value), []).append(unit)
        try:
            for group in groups.values():
                buffers = [*group, *(part.source for unit in group for part in unit.parts())]
                with moves.exclusively(buffer.info.address for buffer in buffers):
                    owned = moves.take_ownership([unit.handle() for unit in group])
                for unit, array in zip(group, owned, strict=True):
                    unit.become(array)
        finally:
            for source in arrays:
                source.rejoin()

    def devices(self) -> Mapping[Device, Any]:
        return devices.by_hardware()

    def identify(self, device: Any) -> Device | None:
        if isinstance(device, jax.sharding.Sharding) and len(device.device_set) == 1:
            return devices.identify(next(iter(device.device_set)), device.memory_kind)
        return devices.identify(device) if isinstance(device, jax.Device) else None

    def default_device(self, device_type: int) -> Device | None:
        return next((memory for memory in self.devices() if memory[0] == device_type), None)

    def place(self, source: Device, wanted: Device | None) -> Device:
        # Pinned memory is host memory like any other, unless it is asked for.
        platform = _core.platform_of(source[0])
        is_pinned = platform is not None and source[0] == platform.pinned_type
        if wanted is None and is_pinned:
            source = HOST
        return super().place(source, wanted)

    def stream(self, device: Device) -> int | None:
        platform = _core.platform_of(device[0])
        if platform is not None and device[0] == platform.managed_type:
            device = platform.device_type, device[1]
        return devices.stream(device)

    def work_stream(self, device: Device) -> Stream | None:
        return devices.compute_stream(device)

    def fence(self, device: Device) -> None:
        devices.fence(device)

    def is_home_of(self, source: Source) -> bool:
        return self.keeps_own and isinstance(source, JaxSource)

    def arrange(self, source: Source, device: Any, request: _core.Request) -> Arrangement | None:
        if device is None:
            moved = moves.find(source.info) if request.donate else None
            device = source.sharding() if moved is None else moved.array.sharding
        if not isinstance(device, jax.sharding.Sharding):
            return None
        return shardings.arrange(source, device, self)

    def narrows(self) -> bool:
        return not jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def imports(self, device: Device) -> bool:
        return devices.imports(device, self.kind)

    def scan(self, source: Source, facts: int) -> int:
        info = source.info
        if source.facts or _core.host_can_read(info.device):
            return super().scan(source, facts)
        # JAX would compile its check for each new shape, and batches of tokens keep changing shape.
        if (overflows := source.overflows()) is not None:
            return facts & _core.OVERFLOW if overflows else 0
        if not self._can_read(info.device):
            return super().scan(source, facts)
        narrowed = numpy_framework.dtype_name(jax.dtypes.canonicalize_dtype(info.dtype))
        return facts & _core.OVERFLOW if repair.overflows(source, narrowed) else 0

    def _can_read(self, memory: Device) -> bool:
        return any(_core.can_address(d, memory) and self.imports(d) for d in self.devices())

    def intakes(self) -> list[_core.Intake]:
        intakes: list[_core.Intake] = []
        while (CPU, len(intakes)) in self.devices():
            intakes.append(devices.intake((CPU, len(intakes)), None))
        return intakes

    def spread(self, device: Any, shape: tuple[int, ...]) -> _core.Spread | None:
        is_own = isinstance(device, jax.sharding.Sharding | jax.Device)
        return shardings.spread(device, shape) if is_own else None

    def take_back(self, source: Source, info: _core.TensorInfo) -> Any:
        if (moved := moves.find(info)) is None:
            return None
        sharding = moved.array.sharding
        if devices.locate(*sharding.device_set, sharding.memory_kind) != (info.device, self.kind):
            return None
        if not _core.host_can_read(info.device):
            compute = self.work_stream(info.device)
            source.make_ready(compute and compute.handle)
            if compute is not None:
                # A download waits only for the array's own ready event, which is long past.
                (moved.array,) = moves.take_ownership([moved.array])
        moves.forget(info)
        return moved.array

    def adopt(self, tensor: _core.Tensor, tenure: Tenure, source: Source | None = None) -> Any:
        info = tensor.info
        view = functools.partial(devices.view, kind=self.kind, source=source)
        can_overwrite = tenure == "loan" and info.device[0] != CPU and info.nbytes
        if can_overwrite and self.guards_lenders and source is not None:
            return guards.adopt(tensor, source, view)
        return view(tensor)

    def snapshot(self, host: _core.Tensor, dtype: str, device: Device) -> Any:
        info = host.info
        sharding = devices.sharding_on(device, self.kind)
        if device[0] == CPU and self.kind is None and blanks.pays_off(info, dtype):
            return blanks.filled_from(host, dtype, sharding)
        if not info.is_row_major or dtype != info.dtype or _core.scan(host, _core.BOOL_BYTES):
            host = host_copy(host, dtype)
        return private.copy_in(numpy_framework.as_array(host), sharding)

    def duplicate(self, value: Any, device: Device) -> Any:
        sharding = devices.sharding_on(device, self.kind)
        with private.eagerly():
            return jax.device_put(value, sharding, may_alias=False)
