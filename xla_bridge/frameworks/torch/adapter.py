"""torch as a framework: which tensors are its own, and how it adopts others."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from xla_bridge import _core, frameworks
from xla_bridge._adapter import (
    CPU,
    HOST,
    Adapter,
    Device,
    Source,
    StreamFor,
    Tenure,
    relabel,
)
from xla_bridge._streams import Stream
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
        return None if source.is_wrapper(cls) else source.peek

    def describe(self, value: Any, stream_for: StreamFor) -> Source:
        if value.is_xla:
            return frameworks.named("torch_xla").describe(value, stream_for)
        if _is_instance(value, "torch.distributed.tensor", "DTensor"):
            from xla_bridge.frameworks.torch import dtensor

            return dtensor.DTensorSource(self, value)
        return source.TorchSource(self, value)

    def claim(self, sources: Sequence[Source]) -> None:
        for whole in sources:
            for each in [part.source for part in whole.parts()] or [whole]:
                if isinstance(each, source.TorchSource):
                    each.wait_for_dropped_loans()

    def has_allocated(self, info: _core.TensorInfo) -> bool:
        if not torch.cuda.is_initialized() or torch.cuda.get_allocator_backend() != "native":
            return False
        segments = torch.cuda.memory_snapshot()
        return any(0 <= info.address - s["address"] < s["total_size"] for s in segments)

    def devices(self) -> Mapping[Device, Any]:
        return devices.by_hardware()

    def default_device(self, device_type: int) -> Device | None:
        return devices.current(device_type)

    def stream(self, device: Device) -> int | None:
        if _core.host_can_read(device):
            return None
        home = self.place(device, None)
        return devices.stream(home) if _core.can_address(home, device) else None

    def work_stream(self, device: Device) -> Stream | None:
        return devices.work_stream(device)

    def readers(self, memory: Device, device: Device) -> list[Device]:
        # torch holds the source of a non-blocking upload only if it pinned that memory itself.
        return devices.uploaders() if devices.is_pinned(memory) else super().readers(memory, device)

    def fence(self, device: Device) -> None:
        devices.synchronize(device)

    def identify(self, device: Any) -> Device | str | None:
        return str(device) if isinstance(device, torch.device) else None

    def intakes(self) -> list[_core.Intake]:
        return [_INTAKE]

    def adopt(
        self, tensor: _core.Tensor, tenure: Tenure, source: Source | None = None
    ) -> torch.Tensor:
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
        info = host.info
        # A bool may need its bytes brought to 0 and 1, which the copy below does.
        if device[0] != CPU and info.is_row_major and dtype == info.dtype != "bool" and info.nbytes:
            view = self.adopt(relabel(host, device=HOST, access="writable"), "loan")
            return view.to(self.devices()[device])
        _core.check_allocatable(info.nbytes)
        try:
            result = torch.empty(host.info.shape, dtype=DTYPES[dtype], device="cpu")
        except RuntimeError as error:
            raise MemoryError(str(error)) from error
        _core.copy_into(host, source.as_tensor(result))
        return result.to(self.devices()[device])

    def duplicate(self, value: Any, device: Device) -> torch.Tensor:
        copy = torch.empty(value.shape, dtype=value.dtype, device=self.devices()[device])
        return copy.copy_(value)
