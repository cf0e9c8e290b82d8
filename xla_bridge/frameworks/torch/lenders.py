"""Tells when the program can no longer reach the memory that a tensor has lent.

A loan holds the storage, so the storage never dies first. Instead, the references to it are counted
at the moment when the tensor dies, and compared with those of a tensor that had no other view.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from xla_bridge.frameworks.torch import private


class Watch:
    """Calls `on_unreachable` if nothing but one loan holds the storage once `tensor` is gone.

    It errs towards not calling: an alias that is no view of the tensor, as `detach` and
    `state_dict` make, cannot be followed.
    """

    def __init__(self, tensor: torch.Tensor, on_unreachable: Callable[[], None]) -> None:
        self._on_unreachable: Callable[[], None] | None = on_unreachable
        self._storage = weakref.ref(tensor.untyped_storage())
        self._follow(tensor)

    def _follow(self, tensor: torch.Tensor) -> None:
        self._base = private.base(tensor)
        self._tensor: Any = weakref.ref(tensor, self._on_death)

    def stop(self) -> None:
        self._tensor = self._base = self._on_unreachable = None

    def _references(self) -> tuple[int | None, ...]:
        storage = self._storage()
        if storage is None:
            return ()
        counts = private.storage_references(storage), sys.getrefcount(storage)
        if self._base is None:
            return counts
        return *counts, private.tensor_references(self._base), sys.getrefcount(self._base)

    def _on_death(self, _: object) -> None:
        if self._references() == _references_of_a_temporary(is_view=self._base is not None):
            if self._on_unreachable is not None:
                self._on_unreachable()
        elif self._base is not None:
            self._follow(self._base)


class _Calibration(Watch):
    references: tuple[int | None, ...] | None = None

    def _on_death(self, _: object) -> None:
        self.references = self._references()


@functools.cache
def _references_of_a_temporary(*, is_view: bool) -> tuple[int | None, ...] | None:
    with torch.inference_mode(False):
        tensor = torch.empty(2, device="cpu")
        if is_view:
            tensor = tensor[:1]
    loan = tensor.untyped_storage()
    calibration = _Calibration(tensor, lambda: None)
    del tensor
    calibration.stop()
    del loan
    references = calibration.references
    return None if references is None or None in references else references
