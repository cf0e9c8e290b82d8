"""A plain torch tensor as the source of a hand-off."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from xla_bridge import _core
from xla_bridge._adapter import SUB_BYTE_DTYPES, Adapter, Source
from xla_bridge._errors import InvalidTensorError
from xla_bridge.frameworks.torch import devices, private, storage

DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name)
    for name in _core.DTYPES
    if hasattr(torch, name) and name not in SUB_BYTE_DTYPES
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_REAL = frozenset(dtype for dtype in _NAMES if not dtype.is_complex)
# A storage that cannot be resized has not shrunk under its tensors.
_NO_END = 2**63 - 1
_HAS_EXCHANGE_API = _core.has_exchange_api(torch.Tensor)


def dtype_name(dtype: torch.dtype) -> str:
    # torch leaves open how its own int4 and the like fill their bytes, and exports them as int8.
    if dtype not in _NAMES:
        raise InvalidTensorError(f"its dtype {dtype} has no counterpart in other frameworks")
    return _NAMES[dtype]


def _view(hold: storage.Hold) -> _core.Tensor:
    tensor = hold.tensor
    info = _core.TensorInfo(
        tensor.data_ptr(),
        devices.memory_of(tensor),
        dtype_name(tensor.dtype),
        tensor.shape,
        tensor.stride(),
    )
    # FSDP and others free a storage and keep its tensors.
    if info.extent[1] > hold.storage.data_ptr() + hold.storage.nbytes():
        raise InvalidTensorError("its storage is smaller than its shape needs")
    return _core.Tensor(info, hold.storage)


def as_tensor(tensor: torch.Tensor) -> _core.Tensor:
    """Returns a view of the bytes of a strided tensor."""
    return _view(storage.Hold(tensor))


def empty_out(tensor: Any) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.set_()


def _compute_xla(tensors: list[torch.Tensor]) -> tuple[str, list[Any]]:
    from xla_bridge.frameworks.torch_xla import source

    return "torch_xla", source.capsules_of(tensors)


def peek(tensor: Any) -> Any:
    """The `peek` of the native route."""
    if not tensor.is_cpu:
        return _compute_xla if tensor.is_xla else None
    if tensor.dtype not in _REAL and (tensor.dtype not in _NAMES or tensor.is_conj()):
        return None
    if tensor.is_neg():
        return None
    held = tensor.untyped_storage()
    described = tensor if _HAS_EXCHANGE_API else to_dlpack(tensor)
    if held.resizable():
        return described, held, held.data_ptr() + held.nbytes(), storage.pin
    return described, held, _NO_END, None


def peek_unless_pinned(tensor: torch.Tensor) -> Any:
    return None if tensor.is_cpu and tensor.is_pinned() else peek(tensor)


def is_wrapper(cls: type[torch.Tensor]) -> bool:
    return cls.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _check_plain(tensor: torch.Tensor) -> None:
    cls = type(tensor)
    if is_wrapper(cls):
        raise InvalidTensorError(
            f"a {cls.__name__} has no memory of its own. Hand off the plain tensors that it wraps"
        )
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        raise InvalidTensorError(f"it is a {kind} tensor. Make it dense first")
    if tensor.is_meta:
        raise InvalidTensorError("it is on the meta device, and so has no values")


class TorchSource(Source):
    def __init__(self, adapter: Adapter, tensor: torch.Tensor) -> None:
        _check_plain(tensor)
        try:
            self._hold = storage.Hold(tensor)
            info = _view(self._hold).info
        except (RuntimeError, NotImplementedError) as error:
            # The tensors inside torch.func's transformations, for one.
            raise InvalidTensorError(f"torch gives no access to its memory ({error})") from error
        super().__init__(adapter, tensor, info)
        if tensor.is_neg() or tensor.is_conj():
            self.facts |= _core.UNRESOLVED
        if not devices.can_lend(info.device):
            self.facts |= _core.NO_EXPORT

    def export(self, stream: int | None) -> _core.Tensor:
        self.make_ready(stream)
        return _core.Tensor(self.info, self._hold.storage)

    def make_ready(self, stream: int | None) -> None:
        devices.make_ready(self.info.device, stream)

    def read(self) -> _core.Tensor:
        if not self.facts and self.value.is_cpu:
            return self.export(None)
        return as_tensor(self.value.detach().cpu().resolve_conj().resolve_neg())

    def compact(self, dtype: str) -> Source:
        tensor = self.value.detach()
        copy = torch.empty(tensor.shape, dtype=DTYPES[dtype], device=tensor.device)
        return TorchSource(self.adapter, copy.copy_(tensor))

    def secure_loan(self) -> None:
        if self.value.is_cpu:
            storage.pin(self.value)

    def alias(self) -> torch.Tensor:
        return self._hold.tensor.detach()

    def version(self) -> int | None:
        # Views share one counter, so of a part it says nothing: the rest may be refilled.
        covers_storage = self.info.nbytes == self._hold.storage.nbytes()
        return private.version(self.value) if covers_storage else None

    def is_aliased(self, ledger: _core.LedgerSnapshot) -> bool:
        return not self._hold.is_sole_owner() or super().is_aliased(ledger)

    def retire(self) -> None:
        empty_out(self.value)
