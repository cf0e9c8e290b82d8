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

# The arrays whose memory has moved out, for as long as the tensor that has it lives.
_away: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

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
    it copies a buffer that is exported or foreign. `arrays` are of one `device_group`.
    """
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
    """Returns `tensor`, an export of an owned array, such that `find` knows the array."""
    if tensor.info.nbytes:
        _away[_key(tensor.info)] = array
    return _core.Tensor(tensor.info, (tensor, array))


def find(info: _core.TensorInfo) -> Any:
    """Returns the array that moved out as exactly this tensor, or None."""
    return _away.get(_key(info))


def take_back(info: _core.TensorInfo) -> Any:
    """As `find`, and the array is no longer away."""
    return _away.pop(_key(info), None)
