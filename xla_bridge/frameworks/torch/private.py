"""Every private name of torch that is used, each with what stands in for it when it is gone."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.dlpack import from_dlpack

from xla_bridge._adapter import PRIVATE_APIS


def _find(owner: Any, name: str) -> Any:
    return getattr(owner, name, None) if PRIVATE_APIS else None


_storage_use_count = _find(torch._C, "_storage_Use_Count")
_use_count = _find(torch.Tensor, "_use_count")
_has_version = _find(torch.Tensor, "_version") is not None

# Skips the Python wrapper's checks of a capsule.
from_capsule: Callable[[Any], torch.Tensor] = _find(torch._C, "_from_dlpack") or from_dlpack


def references(tensor: torch.Tensor, storage: torch.UntypedStorage) -> tuple[int, ...] | None:
    """Counts what refers to a tensor and to its storage, or returns None if torch will not say."""
    if _storage_use_count is None or _use_count is None:
        return None
    return _use_count(tensor), _storage_use_count(storage._cdata), sys.getrefcount(storage)


def version(tensor: torch.Tensor) -> int | None:
    return tensor._version if _has_version and not tensor.is_inference() else None
