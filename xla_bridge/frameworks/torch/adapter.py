"""torch as a framework: which tensors are its own, and how it adopts others."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from xla_bridge import _core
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


class Torch(Adapter):
    name = "torch"
    capabilities = _core.Capabilities(name, layouts="non-negative", dtypes=DTYPES)

    def owns(self, cls: type) -> bool:
        return issubclass(cls, torch.Tensor)

    def peeker(self, cls: type) -> Callable[[Any], Any] | None:
        if cls not in (torch.Tensor, torch.nn.Parameter):
            return None
        return source.peek_unless_pinned if devices.MAY_PIN else source.peek

    def describe(self, value: Any, stream_for: StreamFor) -> Source:
        return source.TorchSource(self, value)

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
        return result
