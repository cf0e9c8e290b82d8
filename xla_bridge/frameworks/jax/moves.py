"""Moves out of JAX, and the way back to the very same buffer."""

from __future__ import annotations

import collections
import contextlib
import mmap
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax

from xla_bridge import _core
from xla_bridge.frameworks._dlpack import CPU, device_caches
from xla_bridge.frameworks.jax import private, signals

# Each compiled donation takes about 1.5 MB.
_MOST_COMPILED = 32
# A smaller block comes from the heap, about which a mapping says nothing.
_LEAST_MAPPED_BYTES = 128 << 10


class Moved:
    """Has the array whose buffer has moved out, which `jax.live_arrays` still lists."""

    def __init__(self, array: Any) -> None:
        self._arrays = [(array,)]
        private.forbid_delete(array)

    @property
    def array(self) -> Any:
        return self._arrays[-1][0]

    def renew(self) -> None:
        """Gives `array` a new ready event on a GPU, which follows all that XLA has queued."""
        if not donate([self.array], self._arrays):
            self._arrays.append((copy_of(self.array),))


_locks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # By address.
_finding = threading.RLock()

_compiled: collections.OrderedDict[Hashable, Any] = collections.OrderedDict()
device_caches.append(_compiled.clear)


def _donating_identity(arrays: Sequence[Any]) -> Any:
    """Returns a `jit` for these shapes alone, so that forgetting it frees its executable."""
    # Naming the shardings commits the results, so uncommitted ones go by the default device.
    shardings = tuple(array.sharding for array in arrays) if arrays[0].committed else None
    key = shardings, *(array.aval for array in arrays)

    def take_ownership(arrays: tuple[Any, ...]) -> tuple[Any, ...]:
        return arrays

    with _finding:
        if key not in _compiled:
            _compiled[key] = jax.jit(take_ownership, donate_argnums=0, out_shardings=shardings)
        _compiled.move_to_end(key)
        if len(_compiled) > _MOST_COMPILED:
            _compiled.popitem(last=False)[1].clear_cache()
        return _compiled[key]


@contextlib.contextmanager
def exclusively(addresses: Iterable[int]) -> Iterator[None]:
    """Keeps our exports and donations of these buffers apart: XLA can crash where they overlap."""
    with _finding:
        locks = [_locks.setdefault(a, threading.RLock()) for a in sorted(set(addresses)) if a]
    held: list[Any] = []
    try:
        for lock in locks:
            held.append(lock)
            lock.acquire()
        yield
    finally:
        for lock in held:
            with contextlib.suppress(RuntimeError):  # An interrupt came before it was acquired.
                lock.release()


def device_group(array: Any) -> Hashable:
    """Equal for arrays that one `jit` call can take together and leave as they are placed."""
    return getattr(array.sharding, "mesh", array.sharding), array.committed


def can_reserve(nbytes: int) -> bool:
    """Whether the system would now grant this much host memory. None of it is touched."""
    if nbytes < _LEAST_MAPPED_BYTES:
        return True
    try:
        mmap.mmap(-1, nbytes + mmap.PAGESIZE, mmap.MAP_PRIVATE).close()
    except OSError:
        return False
    return True


def donate(arrays: Sequence[Any], results: list[Any]) -> bool:
    """Appends to `results` a tuple of arrays that nothing else reaches, in place if it can.

    Donation is the only way to do this: it invalidates aliases and waits for pending readers, and
    on a CPU it copies a buffer that is exported or foreign. `arrays` are of one `device_group`.

    Returns:
        False if a GPU has refused the whole call, as it does if any buffer is exported.
    """
    first, identity = arrays[0], _donating_identity(arrays)
    try:
        with (
            private.computing(),
            jax.default_device(None if first.committed else first.device),
            signals.deferred(),
        ):
            # No Python code runs between the end of the call and the append.
            results.extend(map(identity, [tuple(arrays)]))
    except (ValueError, jax.errors.JaxRuntimeError):
        cpus = set(private.cpu_devices())
        if any(array.is_deleted() or array.sharding.device_set <= cpus for array in arrays):
            raise
        return False
    return True


def copy_of(array: Any) -> Any:
    with private.eagerly():
        return jax.device_put(array, may_alias=False)


def send_away(tensor: _core.Tensor, array: Any) -> _core.Tensor:
    """Returns the memory of `tensor`, an export of a claimed array, such that it can come back."""
    # On a GPU, an export would keep the array from being donated when it comes back.
    held = tensor if tensor.info.device[0] == CPU else _core.Tensor(tensor.info, None)
    return _core.note_moved_out(held, Moved(array))


def bring_back(info: _core.TensorInfo) -> None:
    """Makes the array that moved out as these elements an ordinary one again."""
    if isinstance(moved := _core.find_moved_out(info), Moved):
        private.allow_delete(moved.array)
    _core.forget_moved_out(info)


def origin_of(info: _core.TensorInfo) -> Any:
    """Returns the array that moved out as these elements, or None.

    One that was too small to claim has been copied and deleted, and only says where it was.
    """
    origin = _core.find_moved_out(info)
    return origin.array if isinstance(origin, Moved) else origin
