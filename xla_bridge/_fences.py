"""Keeps adopted accelerator memory alive until the work queued on it is done.

On a GPU, JAX and torch both drop a buffer as soon as the last kernel that reads it is queued. That
is safe within one allocator and one stream, but the lender would reuse the memory at once. A
deleter cannot wait, as it runs inside the framework, so a thread does the waiting.
"""

from __future__ import annotations

import atexit
import os
import queue
import threading
import warnings

from xla_bridge import _core
from xla_bridge._adapter import Adapter

_RETRY_SECONDS = 1.0
_EXIT_PATIENCE_SECONDS = 5.0

_Dropped = tuple[Adapter, _core.Tensor]


class _Reaper:
    """The thread that releases dropped tensors. It starts with the first that needs a fence."""

    def __init__(self) -> None:
        self.dropped: queue.SimpleQueue[_Dropped | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="xla_bridge fences", daemon=True)
        self._thread.start()
        atexit.register(self._stop)

    def _run(self) -> None:
        waiting: list[_Dropped | None] = []
        while True:
            try:
                waiting.append(self.dropped.get(timeout=_RETRY_SECONDS if waiting else None))
                while True:
                    waiting.append(self.dropped.get_nowait())
            except queue.Empty:
                pass
            if None in waiting:
                # Work may still be queued, so what is left stays allocated.
                self._leaked = waiting
                return
            waiting = [*_fence([dropped for dropped in waiting if dropped])]

    def _stop(self) -> None:
        self.dropped.put(None)
        self._thread.join(_EXIT_PATIENCE_SECONDS)


def _fence(batch: list[_Dropped]) -> list[_Dropped]:
    """Waits once for each device in `batch`. Returns the tensors for which that failed."""
    failed = set()
    for borrower, device in {(borrower, tensor.info.device) for borrower, tensor in batch}:
        try:
            borrower.fence(device)
        except Exception as error:
            failed.add((borrower, device))
            name = _core.device_name(device)
            warnings.warn(f"Keeping loans on {name}, whose fence failed: {error}", stacklevel=1)
    return [dropped for dropped in batch if (dropped[0], dropped[1].info.device) in failed]


_reapers: dict[int, _Reaper] = {}  # By process: a fork copies no thread.
_starting = threading.Lock()


class _Guard:
    def __init__(self, borrower: Adapter, tensor: _core.Tensor) -> None:
        if (pid := os.getpid()) not in _reapers:
            with _starting:
                if pid not in _reapers:
                    _reapers[pid] = _Reaper()
        self._queue = _reapers[pid].dropped
        self._dropped = borrower, tensor

    def __del__(self) -> None:
        self._queue.put(self._dropped)


def guard(tensor: _core.Tensor, borrower: Adapter) -> _core.Tensor:
    """Returns a view of `tensor` whose release waits for `borrower.fence`, if its platform must."""
    info = tensor.info
    platform = _core.platform_of(info.device[0])
    if platform is None or not platform.needs_fence or not borrower.has_allocator:
        return tensor
    return _core.Tensor(info, _Guard(borrower, tensor))
