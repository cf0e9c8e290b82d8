"""JAX as a framework: which arrays are its own, and how it adopts others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from xla_bridge import _core
from xla_bridge._adapter import (
    CPU,
    SUB_BYTE_DTYPES,
    Adapter,
    Device,
    Source,
    StreamFor,
    Tenure,
    device_caches,
    host_copy,
)
from xla_bridge._errors import InvalidTensorError
from xla_bridge.frameworks import numpy as numpy_framework
from xla_bridge.frameworks.jax import devices, moves, private
from xla_bridge.frameworks.jax.source import JaxSource

# jax.numpy has the float6 types in releases whose backends do not.
_DTYPES = [n for n in numpy_framework.DTYPES if hasattr(jax.numpy, n) and "float6_" not in n]


class Jax(Adapter):
    name = "jax"
    access = "immutable"
    keeps_cpu_ids = True

    def __init__(self) -> None:
        self._intake = functools.cache(self._make_intake)
        device_caches.append(self._intake.cache_clear)

    @functools.cached_property
    def capabilities(self) -> _core.Capabilities:  # type: ignore[override]
        return _core.Capabilities(
            self.name,
            alignment=64,
            layouts="dense" if self._honors_strides() else "row-major",
            dtypes=_DTYPES,
            copied_dtypes=SUB_BYTE_DTYPES,
            honors_read_only=True,
        )

    def _honors_strides(self) -> bool:
        """Some releases take a transposed tensor and read it as row-major."""
        if (cpu := self.default_device(CPU)) is None:
            return False
        matrix = numpy_framework.as_array(_core.allocate("uint8", [2, 3]))
        matrix[...] = [[0, 1, 2], [3, 4, 5]]
        array = self._intake(cpu).adopt(numpy_framework.as_tensor(matrix.T))
        return array.format.layout.major_to_minor == (1, 0) and np.array_equal(array, matrix.T)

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
        return JaxSource(self, value)

    def claim(self, sources: Sequence[Source]) -> None:
        groups: dict[Hashable, list[JaxSource]] = {}
        for source in sources:
            assert isinstance(source, JaxSource)
            groups.setdefault(moves.device_group(source.value), []).append(source)
        for group in groups.values():
            owned = moves.take_ownership([source.value for source in group])
            for source, array in zip(group, owned, strict=True):
                source.become(array)

    def devices(self) -> Mapping[Device, Any]:
        return devices.by_hardware()

    def identify(self, device: Any) -> Device | None:
        if isinstance(device, jax.sharding.Sharding) and len(device.device_set) == 1:
            return devices.identify(next(iter(device.device_set)), device.memory_kind)
        return devices.identify(device) if isinstance(device, jax.Device) else None

    def narrows(self) -> bool:
        return not jax.config.jax_enable_x64  # type: ignore[attr-defined]

    def _make_intake(self, memory: Device) -> _core.Intake:
        return private.intake(memory, self.devices()[memory], self.stream(memory))

    def intakes(self) -> list[_core.Intake]:
        intakes: list[_core.Intake] = []
        while (CPU, len(intakes)) in self.devices():
            intakes.append(self._intake((CPU, len(intakes))))
        return intakes

    def adopt(self, tensor: _core.Tensor, tenure: Tenure) -> Any:
        info = tensor.info
        if tenure == "move" and (array := moves.take_back(info)) is not None:
            return array
        return self._intake(info.device).adopt(tensor)

    def snapshot(self, host: _core.Tensor, dtype: str, device: Device) -> Any:
        info = host.info
        if not info.is_row_major or dtype != info.dtype or _core.scan(host, _core.BOOL_BYTES):
            host = host_copy(host, dtype)
        return private.copy_in(numpy_framework.as_array(host), devices.sharding_on(device))
