"""A plain torch tensor as the source of a hand-off."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from xla_bridge import _core, _streams
from xla_bridge._adapter import FLOAT32_OVERFLOW, SUB_BYTE_DTYPES, Adapter, Device, Source, relabel
from xla_bridge._errors import InvalidTensorError
from xla_bridge._streams import Stream
from xla_bridge.frameworks.torch import devices, lenders, private, storage

DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, name)
    for name in _core.DTYPES
    if hasattr(torch, name) and name not in SUB_BYTE_DTYPES
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_REAL = frozenset(dtype for dtype in _NAMES if not dtype.is_complex)
# A storage that cannot be resized has not shrunk under its tensors.
_NO_END = 2**63 - 1
_INTEGER_LIMITS = {torch.int64: (-(2**31), 2**31 - 1), torch.uint64: (0, 2**32 - 1)}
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
    return None if storage.is_transient(held) else (described, held, _NO_END, None)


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
        if not devices.can_lend(info.device) or storage.is_transient(self._hold.storage):
            self.facts |= _core.NO_EXPORT

    def export(self, stream: int | None) -> _core.Tensor:
        self.make_ready(stream)
        return self._exported

    @functools.cached_property
    def _exported(self) -> _core.Tensor:
        # One owner for all pieces, so that `lenders` finds one reference from this hand-off.
        return _core.Tensor(self.info, self._hold.storage)

    def make_ready(self, stream: int | None) -> None:
        devices.make_ready(self.info.device, stream)

    def reclaim(self, exported: _core.Tensor) -> tuple[Stream | None, Any]:
        tensor = self._hold.tensor
        if not (tensor.is_cuda and storage.frees_in_stream_order(self._hold.storage)):
            return super().reclaim(exported)
        # torch records an event on this stream whenever it frees the block, so it has to be one
        # that is never destroyed, which the borrower's own may be.
        releases = _streams.own(self.info.device, "releases")
        if releases is None:
            return super().reclaim(exported)
        tensor.record_stream(devices.as_torch_stream(releases))
        storage.mark_lent(self._hold.storage)
        return releases, None

    def wait_for_dropped_loans(self) -> None:
        """Orders the current stream, and so any new owner, after the readers of earlier loans."""
        device = self.info.device
        if storage.was_lent(self._hold.storage):
            current, releases = devices.work_stream(device), _streams.own(device, "releases")
            if current is not None and releases is not None:
                _core.order(current, releases)

    def watch_lender(self, on_unreachable: Callable[[], None]) -> Callable[[], None]:
        if not storage.is_torchs_alone(self._hold.storage):
            return super().watch_lender(on_unreachable)
        return lenders.Watch(self._hold.tensor, on_unreachable).stop

    def seen_from(self, device: Device) -> Device:
        return device if devices.is_pinned(device) and self.value.is_pinned() else self.info.device

    def upload(self, host: _core.Tensor, device: Device) -> Source | None:
        if device not in devices.by_hardware() or not self.value.is_pinned():
            return None
        if (uploads := _streams.own(device, "uploads")) is None:
            return None
        # On a stream of its own, the wait is for this copy alone. An upload into XLA's memory would
        # also wait for every step that is queued, as any of them may still be using that memory.
        view = self.adapter.adopt(relabel(host, access="writable"), "loan")
        with torch.cuda.stream(devices.as_torch_stream(uploads)):
            copy = view.to(devices.by_hardware()[device], non_blocking=True)
        _core.synchronize(uploads)
        return _Uploaded(self.adapter, copy)

    def read(self) -> _core.Tensor:
        if not self.facts and self.value.is_cpu:
            return self.export(None)
        return as_tensor(self.value.detach().cpu().resolve_conj().resolve_neg())

    def overflows(self) -> bool | None:
        tensor = self.value.detach()
        if tensor.numel() == 0:
            return False
        if tensor.dtype in _INTEGER_LIMITS:
            lowest, highest = _INTEGER_LIMITS[tensor.dtype]
            # torch has no reductions of uint64. As int64, the upper half of its values is negative.
            least, most = torch.aminmax(tensor.view(torch.int64))
            return int(least) < lowest or int(most) > highest
        parts = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        return float(parts.nan_to_num(0, 0, 0).abs().max()) >= FLOAT32_OVERFLOW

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


class _Uploaded(TorchSource):
    """A copy that is finished, and so need not wait for the current stream."""

    def make_ready(self, stream: int | None) -> None:
        pass
