"""What keeps a torch tensor's memory in place, and who else can reach it.

A capsule from torch holds the tensor, whose storage `set_` or `.data =` can replace. So a loan
holds the storage itself.
"""

from __future__ import annotations

import functools

import torch

from xla_bridge.frameworks.torch import private

# Set on a storage that cannot be resized and yet is known to be torch's alone. Any other such
# storage views foreign memory, as one from `torch.from_numpy` does.
_EXCLUSIVE = "_xla_bridge_exclusive"
# Set on a GPU storage that the borrower of a dropped loan may still be reading.
_LENT = "_xla_bridge_lent"
# Set on a host storage over a buffer that XLA has lent for one callback, which no loan may outlive.
_TRANSIENT = "_xla_bridge_transient"

_NUMPY_DTYPES = frozenset(
    {torch.float32, torch.float16, torch.float64, torch.int32, torch.int64, torch.uint8, torch.bool}
)


def mark_exclusive(storage: torch.UntypedStorage) -> None:
    setattr(storage, _EXCLUSIVE, True)


def mark_transient(storage: torch.UntypedStorage) -> None:
    setattr(storage, _TRANSIENT, True)


def is_transient(storage: torch.UntypedStorage) -> bool:
    return hasattr(storage, _TRANSIENT)


def is_torchs_alone(storage: torch.UntypedStorage) -> bool:
    """Whether no other framework is known to own or view the memory of `storage`."""
    return storage.resizable() or hasattr(storage, _EXCLUSIVE)


def pin(tensor: torch.Tensor) -> None:
    """Makes `resize_` raise instead of freeing a host tensor's memory, as `.numpy()` does."""
    storage = tensor.untyped_storage()
    if not storage.resizable():
        return
    if tensor.requires_grad or tensor.dtype not in _NUMPY_DTYPES:
        tensor = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
    tensor.numpy()
    mark_exclusive(storage)


class Hold:
    """A tensor and the storage that it had when it was described."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.storage = tensor.untyped_storage()

    def _references(self) -> tuple[int, ...] | None:
        return private.references(self.tensor, self.storage)

    def is_sole_owner(self) -> bool:
        """Whether nothing else reaches the memory. When in doubt, something does."""
        if not is_torchs_alone(self.storage):
            return False
        if self.tensor.is_cpu and self.storage.is_shared():
            return False
        references = self._references()
        return references is not None and references == _references_of_a_sole_owner()


@functools.cache
def _references_of_a_sole_owner() -> tuple[int, ...] | None:
    return Hold(torch.empty(1, device="cpu"))._references()


def frees_in_stream_order(storage: torch.UntypedStorage) -> bool:
    """Whether `record_stream` delays the reuse of a GPU storage. It ignores foreign memory."""
    return storage.resizable() and torch.cuda.get_allocator_backend() != "pluggable"


def mark_lent(storage: torch.UntypedStorage) -> None:
    setattr(storage, _LENT, True)


def was_lent(storage: torch.UntypedStorage) -> bool:
    return hasattr(storage, _LENT)
