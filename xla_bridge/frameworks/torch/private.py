"""Every private name of torch that is used, each with what stands in for it when it is gone."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils.dlpack import from_dlpack

from xla_bridge._adapter import PRIVATE_APIS


def _find(owner: Any, name: str) -> Any:
    return getattr(owner, name, None) if PRIVATE_APIS else None


_storage_use_count = _find(torch._C, "_storage_Use_Count")
_use_count = _find(torch.Tensor, "_use_count")
_swap_data_ptr = _find(torch.UntypedStorage, "_swap_data_ptr_")  # From torch 2.13 on.
_graph_task_id = _find(torch._C, "_current_graph_task_id")
_has_base = _find(torch.Tensor, "_base") is not None
_has_version = _find(torch.Tensor, "_version") is not None
_has_dual_level = _find(forward_ad, "_current_level") is not None
_pytree_nodes = _find(_find(torch.utils, "_pytree"), "SUPPORTED_NODES") or {}

# Skips the Python wrapper's checks of a capsule.
from_capsule: Callable[[Any], torch.Tensor] = _find(torch._C, "_from_dlpack") or from_dlpack

# Whether a function of torch.func, such as grad or vmap, may be at work on this thread.
may_be_transforming: Callable[[], bool] = _find(torch._C, "_are_functorch_transforms_active") or (
    lambda: True
)


# These two count references in C++, and return None if torch will not say.


def storage_references(storage: torch.UntypedStorage) -> int | None:
    return None if _storage_use_count is None else int(_storage_use_count(storage._cdata))


def tensor_references(tensor: torch.Tensor) -> int | None:
    return None if _use_count is None else int(_use_count(tensor))


def references(tensor: torch.Tensor, storage: torch.UntypedStorage) -> tuple[int, ...] | None:
    """Counts what refers to a tensor and to its storage, or returns None if torch will not say."""
    of_tensor, of_storage = tensor_references(tensor), storage_references(storage)
    if of_tensor is None or of_storage is None:
        return None
    return of_tensor, of_storage, sys.getrefcount(storage)


def move_to_own_memory(storage: torch.UntypedStorage) -> None:
    """Gives a host storage, and so all of its views, a copy of the foreign memory that it views."""
    if _swap_data_ptr is None:
        storage.share_memory_()  # It costs a file descriptor.
    else:
        _swap_data_ptr(storage, storage.clone())  # type: ignore[no-untyped-call]


def base(tensor: torch.Tensor) -> torch.Tensor | None:
    """Returns the tensor of which `tensor` is a view, if torch says."""
    return tensor._base if _has_base else None


def version(tensor: torch.Tensor) -> int | None:
    return tensor._version if _has_version and not tensor.is_inference() else None


def pytree_node(cls: type) -> Any:
    """Returns how torch's pytrees flatten and rebuild `cls`, if they do and torch says."""
    return _pytree_nodes.get(cls)


def is_wrapped_by_transform(tensor: torch.Tensor) -> bool:
    """Whether `tensor` is one of those with which torch.func follows a derivative or a batch."""
    return torch.func.debug_unwrap(tensor, recurse=False) is not tensor


def may_be_in_backward_pass() -> bool:
    return _graph_task_id is None or bool(_graph_task_id() >= 0)


def in_forward_mode() -> bool:
    """Whether any tensor may have a tangent."""
    if _has_dual_level:
        return forward_ad._current_level >= 0
    try:
        # torch allows one level at a time.
        with forward_ad.dual_level():
            return False
    except RuntimeError:
        return True
