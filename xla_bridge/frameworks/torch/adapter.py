"""torch as a framework: which tensors are its own, and how it adopts others."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch

from xla_bridge import _core, frameworks
from xla_bridge._adapter import (
    Adapter,
    Device,
    Source,
    StreamFor,
    Tenure,
    relabel,
)
from xla_bridge.frameworks.torch import devices, private, source, storage
from xla_bridge.frameworks.torch.source import DTYPES

_INTAKE = _core.Intake.by_exchange(torch.Tensor) or _core.Intake.of_capsules(private.from_capsule)


def _is_instance(value: Any, module: str, name: str) -> bool:
    """As `isinstance`, without importing a module that nobody uses."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


class Torch(Adapter):
    name = "torch"
    capabilities = _core.Capabilities(name, layouts="non-negative", dtypes=DTYPES)

    def fast_paths(self) -> dict[str, bool]:
        return {
            "DLPack's C exchange API": _core.has_exchange_api(torch.Tensor),
            "moves without a copy": storage.Hold(torch.empty(1, device="cpu")).is_sole_owner(),
        }

    def owns(self, cls: type) -> bool:
        return issubclass(cls, torch.Tensor)

    def peeker(self, cls: type) -> Callable[[Any], Any] | None:
        if source.is_wrapper(cls):
            return None
        return source.peek_unless_pinned if devices.MAY_PIN else source.peek

    def describe(self, value: Any, stream_for: StreamFor) -> Source:
        if value.is_xla:
            return frameworks.named("torch_xla").describe(value, stream_for)
        if _is_instance(value, "torch.distributed.tensor", "DTensor"):
            from xla_bridge.frameworks.torch import dtensor

            return dtensor.DTensorSource(self, value)
        return source.TorchSource(self, value)

    def devices(self) -> Mapping[Device, Any]:
        return devices.by_hardware()

    def default_device(self, device_type: int) -> Device | None:
        return devices.current(device_type)

    def stream(self, device: Device) -> int | None:
        home = self.place(device, None)
        return devices.stream(home) if _core.can_address(home, device) else None

    def fence(self, device: Device) -> None:
        devices.synchronize(device)

    def identify(self, device: Any) -> Device | str | None:
        return str(device) if isinstance(device, torch.device) else None

    def intakes(self) -> list[_core.Intake]:
        return [_INTAKE]

    def adopt(self, tensor: _core.Tensor, tenure: Tenure) -> torch.Tensor:
        dtype = tensor.info.dtype
        # Some releases have the float8 dtypes, but not in their DLPack.
        as_bytes = dtype.startswith("float8")
        result: torch.Tensor = _INTAKE.adopt(relabel(tensor, dtype="uint8") if as_bytes else tensor)
        if as_bytes:
            result = result.view(DTYPES[dtype])
        if tenure != "loan":
            storage.mark_exclusive(result.untyped_storage())
        return result

    def snapshot(self, host: _core.Tensor, dtype: str, device: Device) -> torch.Tensor:
        _core.check_allocatable(host.info.nbytes)
        try:
            result = torch.empty(host.info.shape, dtype=DTYPES[dtype], device="cpu")
        except RuntimeError as error:
            raise MemoryError(str(error)) from error
        _core.copy_into(host, source.as_tensor(result))
        return result.to(self.devices()[device])

    def duplicate(self, value: Any, device: Device) -> torch.Tensor:
        copy = torch.empty(value.shape, dtype=value.dtype, device=self.devices()[device])
        copy.copy_(value)
        # The lender may overwrite its memory, on a stream of its own, once this returns.
        devices.make_ready(devices.memory_of(value), None)
        devices.make_ready(device, None)
        return copy
