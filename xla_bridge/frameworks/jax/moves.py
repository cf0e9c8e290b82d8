"""Moves out of JAX, and the way back to the very same buffer."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import jax

from xla_bridge import _core
from xla_bridge._adapter import CPU, HOST, device_caches
from xla_bridge.frameworks.jax import private


class Moved:
    """Owns memory that has moved out. `array` has its buffer, and `export` may hold that too."""

    def __init__(self, array: Any, export: _core.Tensor | None) -> None:
        self.array = array
        self.export = export


# For as long as the tensor that has the memory lives.
_away: weakref.WeakValueDictionary[Hashable, Moved] = weakref.WeakValueDictionary()

_locks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # By address.
_finding_locks = threading.RLock()


@functools.lru_cache(maxsize=256)
def _donating_identity(shardings: tuple[jax.sharding.Sharding, ...] | None) -> Any:
    def take_ownership(arrays: tuple[Any, ...]) -> tuple[Any, ...]:
        return arrays

    return jax.jit(take_ownership, donate_argnums=0, out_shardings=shardings)


device_caches.append(_donating_identity.cache_clear)


@contextlib.contextmanager
def exclusively(addresses: Iterable[int]) -> Iterator[None]:
    """Keeps our exports and donations of these buffers apart: XLA can crash where they overlap."""
    with _finding_locks:
        locks = [_locks.setdefault(a, threading.RLock()) for a in sorted(set(addresses)) if a]
    with contextlib.ExitStack() as held:
        for lock in locks:
            held.enter_context(lock)
        yield


def device_group(array: Any) -> Hashable:
    """Equal for arrays that one `jit` call can take together and leave as they are placed."""
    return getattr(array.sharding, "mesh", array.sharding), array.committed


def take_ownership(arrays: Sequence[Any]) -> Sequence[Any]:
    """Returns arrays that nothing else reaches, in the same memory where JAX can give it up.

    Donation is the only way to do this: it invalidates aliases and waits for pending readers, and
    on a CPU it copies a buffer that is exported or foreign. `arrays` are of one `device_group`.
    """
    try:
        return _donate(arrays)
    except (ValueError, jax.errors.JaxRuntimeError):
        # XLA's GPU client refuses the whole call if any buffer is exported, and donates none.
        if any(array.is_deleted() or array.sharding.device_set <= _cpus() for array in arrays):
            raise
    if len(arrays) == 1:
        with private.eagerly():
            return [jax.device_put(arrays[0], may_alias=False)]
    half = len(arrays) // 2
    return [*take_ownership(arrays[:half]), *take_ownership(arrays[half:])]


def _cpus() -> set[Any]:
    return set(private.cpu_devices())


def _donate(arrays: Sequence[Any]) -> Sequence[Any]:
    first = arrays[0]
    # Naming the shardings commits the results, so uncommitted ones go by the default device.
    shardings = tuple(array.sharding for array in arrays) if first.committed else None
    with private.eagerly(), jax.default_device(None if shardings else first.device):
        owned: Sequence[Any] = _donating_identity(shardings)(tuple(arrays))
    return owned


def _key(info: _core.TensorInfo) -> Hashable:
    # Other frameworks forget which of XLA's CPU devices a tensor is on.
    device = HOST if info.device[0] == CPU else info.device
    return info.address, device, info.dtype, info.shape, info.strides


def send_away(tensor: _core.Tensor, array: Any) -> _core.Tensor:
    """Returns the memory of `tensor`, an export of an owned array, such that `find` knows it."""
    info = tensor.info
    # On a GPU, an export would keep the array from being donated when it comes back.
    moved = Moved(array, tensor if info.device[0] == CPU else None)
    if info.nbytes:
        _away[_key(info)] = moved
    return _core.Tensor(info, moved)


def find(info: _core.TensorInfo) -> Moved | None:
    """Returns what moved out as exactly this tensor."""
    return _away.get(_key(info))


def forget(info: _core.TensorInfo) -> None:
    _away.pop(_key(info), None)
