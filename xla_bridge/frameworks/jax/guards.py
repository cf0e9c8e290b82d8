"""Keeps a donating `jit` from overwriting the lender of a loan on a GPU.

XLA's CPU client copies a donated view of foreign memory, but its GPU client writes into it. That
client refuses to donate a buffer that is exported, so each such loan has an export of ours for as
long as its lender lives.

An export keeps its buffer alive, so it is stored in the array's `__dict__` and goes with the array.
If the buffer turns out to survive that, in an alias such as `jax.device_put` or a sharded array
makes, the aliases are looked up and guarded in their turn.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from xla_bridge import _core
from xla_bridge._adapter import Source
from xla_bridge._errors import DeviceError
from xla_bridge.frameworks.jax import devices, private

_GUARDS = "_xla_bridge_guards"  # On an array: its guard for each loan.
_INTERNAL = "_xla_bridge_internal"  # On the aliases that guards export, which need no guard.

# The addresses of the loans that are not over.
_live: collections.Counter[int] = collections.Counter()


class _Loan:
    """One guarded loan. It is over once JAX has let go of it, or its lender is gone."""

    def __init__(self, info: _core.TensorInfo, source: Source) -> None:
        self.info = info
        self.is_over = False
        self.device = devices.by_hardware()[info.device]
        self.stream = devices.stream(devices.identify(self.device))
        self._lender = source.adapter
        self._guards: weakref.WeakSet[_Guard] = weakref.WeakSet()
        self._stop_watching = source.watch_lender(self._on_lender_gone)
        _live[info.address] += 1

    def _on_lender_gone(self) -> None:
        # The lender's last reads may still be queued, and a donation must not overtake them.
        device = devices.identify(self.device)
        reader, compute = self._lender.work_stream(device), devices.compute_stream(device)
        if reader is not None and compute is not None:
            with contextlib.suppress(DeviceError), _core.KeepCurrentDevice():
                _core.order(compute, reader)  # It refuses a stream that is being captured.
                self.end()

    def end(self) -> None:
        if self.is_over:
            return
        self.is_over = True
        _live[self.info.address] -= 1
        if not _live[self.info.address]:
            del _live[self.info.address]
        self._stop_watching()
        for guard in list(self._guards):
            guard.lift()

    def guard(self, array: Any, buffer: Any) -> None:
        """Guards `buffer`, which is `array` or a shard of it, while `array` lives."""
        guard = _Guard(self, array, buffer)
        self._guards.add(guard)
        attributes = vars(array)
        attributes.setdefault(_GUARDS, {})[self] = guard
        attributes["delete"] = functools.partial(_delete, weakref.ref(array))

    def guard_aliases(self, dying: int) -> None:
        """Guards every array that views this memory, except the one whose id is `dying`."""
        for array in self.device.client.live_arrays():
            attributes = vars(array)
            if id(array) == dying or _INTERNAL in attributes or self in attributes.get(_GUARDS, ()):
                continue
            with contextlib.suppress(RuntimeError):  # Another thread has just deleted it.
                if (buffer := self._buffer_in(array)) is not None:
                    self.guard(array, buffer)

    def _buffer_in(self, array: Any) -> Any:
        sharding = array.sharding
        if array.dtype.name != self.info.dtype or self.device not in sharding.device_set:
            return None
        if len(sharding.device_set) > 1:
            if sharding.shard_shape(array.shape) != self.info.shape:
                return None
            array = next(s.data for s in array.addressable_shards if s.device == self.device)
        is_same = (
            array.shape == self.info.shape and array.unsafe_buffer_pointer() == self.info.address
        )
        return array if is_same else None


class _Guard:
    """An export of one array's buffer."""

    _export: Any = None

    def __init__(self, loan: _Loan, array: Any, buffer: Any) -> None:
        self._loan = loan
        self._array_id = id(array)
        alias = private.alias(buffer)
        for internal in private.exported_objects(alias):
            setattr(internal, _INTERNAL, True)
        self._export = private.to_capsule(alias, loan.stream)

    def lift(self) -> None:
        # Taking it out in one step lets only one thread go on.
        if vars(self).pop("_export", None) is not None:
            private.release_exports(self._loan.device)

    def __del__(self) -> None:
        if self._export is None or sys.is_finalizing():
            return
        with _core.KeepCurrentDevice():
            self.lift()
            if not self._loan.is_over:
                self._loan.guard_aliases(self._array_id)


def _delete(reference: weakref.ref[Any]) -> None:
    """`Array.delete`, for an array whose guards would otherwise keep its loans."""
    if (array := reference()) is not None:
        type(array).delete(array)
        vars(array).pop(_GUARDS, None)


class _Held:
    """Owns a loan's memory for JAX, and so learns when JAX lets go."""

    def __init__(self, tensor: _core.Tensor, loan: _Loan) -> None:
        self._tensor = tensor
        self._loan = loan

    def __del__(self) -> None:
        self._loan.end()


def adopt(tensor: _core.Tensor, source: Source, view: Callable[[_core.Tensor], Any]) -> Any:
    """Returns `view(tensor)`, which `jit` cannot donate while `source`'s tensor is alive."""
    loan = _Loan(tensor.info, source)
    array = view(_core.Tensor(tensor.info, _Held(tensor, loan)))
    loan.guard(array, array)
    return array


def is_guarded(source: Source) -> bool:
    """Whether an array views the memory of a loan that is guarded."""
    buffers = [part.source for part in source.parts()] or [source]
    return any(_live[buffer.info.address] for buffer in buffers)
