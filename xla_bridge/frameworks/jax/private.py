"""Every private name of jaxlib that is used, each with what stands in for it when it is gone."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.dlpack
import jax.experimental
import jax.extend.backend
import numpy as np

from xla_bridge import _core
from xla_bridge._adapter import PRIVATE_APIS, Device, Source
from xla_bridge.frameworks import numpy as numpy_framework

# Where an array on one CPU device keeps a handle, which so lives exactly as long as the array.
_HANDLE = "_xla_bridge_handle"

stock_from_dlpack = jax.dlpack.from_dlpack


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Makes JAX compute, and `jit` compile and donate, whatever context the caller is in."""
    with (
        jax.core.eval_context(),
        jax.disable_jit(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
        contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else _no_mesh(),
    ):
        yield


def enable_x64(enabled: bool = True) -> Any:
    home: Any = jax if hasattr(jax, "enable_x64") else jax.experimental
    return home.enable_x64(enabled)


def _no_mesh() -> Any:
    try:
        return jax.set_mesh(jax.sharding.Mesh(np.empty((), object), ()))
    except ValueError:  # Inside a trace, where only the abstract mesh can be replaced.
        is_public = hasattr(jax.sharding, "use_abstract_mesh")  # It is not in 0.7.1.
        home = importlib.import_module("jax.sharding" if is_public else "jax._src.mesh")
        return home.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def backends() -> Mapping[str, Any]:
    """Starts JAX's backends, and returns them by name. All of our code starts JAX through this."""
    runtime = sys.modules.get("torch_xla.runtime")
    if runtime is not None and os.environ.get("PJRT_DEVICE") != "CPU" and not _has_started():
        # torch_xla 2.9 hangs on a TPU that JAX has opened first. This call opens it for torch_xla.
        runtime.addressable_runtime_device_count()
    return jax.extend.backend.backends()


def _has_started() -> bool:
    bridge = sys.modules.get("jax._src.xla_bridge") if PRIVATE_APIS else None
    return bool(getattr(bridge, "backends_are_initialized", bool)())


def cpu_devices() -> list[Any]:
    """Returns none under `JAX_PLATFORMS=cuda` and the like."""
    return jax.local_devices(backend="cpu") if "cpu" in backends() else []


@functools.cache
def jaxlib() -> Any:
    """Returns jaxlib's extension module if it passes a trial of all that is asked of it."""
    if not PRIVATE_APIS:
        return None
    device = (cpu_devices() or jax.local_devices())[0]
    try:
        from jaxlib import _jax

        host = numpy_framework.as_array(_core.allocate("uint8", [1]))
        copy = _put(_jax, host, jax.sharding.SingleDeviceSharding(device))
        setattr(copy, _HANDLE, copy.clone())
        capsule = _jax.buffer_to_dlpack_managed_tensor(getattr(copy, _HANDLE), None)
        view = _jax.dlpack_managed_tensor_to_buffer(capsule, device, None)
        shares = view.unsafe_buffer_pointer() == copy.unsafe_buffer_pointer() != host.ctypes.data
        view._replace_with(type(copy)(copy.aval, copy.sharding, [copy], True, True))
        _jax.collect_garbage()
    except (AttributeError, ImportError, RuntimeError, TypeError):
        return None
    return _jax if shares else None


@functools.cache
def synchronous_cpu_device() -> Any:
    """Returns the device of a second CPU client, which computes on the caller's thread, or None."""
    make_client = getattr(jaxlib(), "get_tfrt_cpu_client", None)
    return make_client and make_client(asynchronous=False, num_devices=1).local_devices()[0]


def alias(array: Any) -> Any:
    """Returns another array of the same buffer, whose life does not prolong that of `array`."""
    if jaxlib() is not None:
        return array.clone()
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, [array])


def exported_objects(array: Any) -> tuple[Any, ...]:
    """Returns the arrays that `to_capsule(array)` holds."""
    return (array,) if jaxlib() is not None else (array, array.addressable_data(0))


def release_exports(device: jax.Device) -> None:
    """Lets go of the arrays of dropped exports, which jaxlib holds until it collects garbage."""
    if jaxlib() is not None:
        jaxlib().collect_garbage()
    else:
        device.memory_stats()  # The cheapest public call that starts by collecting.


def retyped_as(array: Any, model: Any) -> Any:
    """Returns an alias of `array` whose type has the memory space of `model`'s, if it can."""
    if jaxlib() is None:
        return array
    aval = model.aval.update(shape=array.shape, dtype=array.dtype, sharding=array.aval.sharding)
    return type(array)(aval, array.sharding, [array], True, True)


def handle(array: Any) -> Any:
    """Returns an alias of an array, or None if that has been deleted.

    jaxlib's export points into the array object, and aborts the process if that is deleted first.
    Nobody else can delete the alias.
    """
    if jaxlib() is None:
        return None if array.is_deleted() else array
    # Cloning a deleted array crashes, so no other thread may run after the check.
    return _core.call_unless(array.is_deleted, array.clone)


def to_capsule(alias: Any, stream: int | None) -> Any:
    """Exports what `handle` returned."""
    if jaxlib() is None:
        return alias.__dlpack__(stream=stream)
    return jaxlib().buffer_to_dlpack_managed_tensor(alias, stream)


def peeker() -> Any:
    """Returns the `peek` of the native route for JAX arrays, if there is a fast one."""
    if jaxlib() is None:
        return None
    export = jaxlib().buffer_to_dlpack_managed_tensor
    cpus = frozenset(cpu_devices())

    def peek(array: Any) -> Any:
        alias = getattr(array, _HANDLE, None)
        if alias is None:
            devices = array.sharding.device_set
            if len(devices) > 1 or not devices <= cpus:
                return None
            alias = handle(array)
            setattr(array, _HANDLE, alias)
        return None if alias is None else export(alias)

    return peek


class _Producer:
    """A capsule in the form that `jax.dlpack.from_dlpack` takes."""

    def __init__(self, capsule: Any, device: Device, source: Source | None) -> None:
        self._capsule = capsule
        self._device = device
        self._source = source

    def __dlpack__(self, stream: int | None = None) -> Any:
        # Stock takes the next of XLA's four ready streams, and waits for that one alone.
        if self._source is not None and not _core.host_can_read(self._device):
            self._source.make_ready(stream)
        return self._capsule

    def __dlpack_device__(self) -> Device:
        return self._device


def _import_publicly(capsule: Any, memory: Device, source: Source | None) -> Any:
    with eagerly():
        return stock_from_dlpack(_Producer(capsule, memory, source))


def intake(
    memory: Device,
    device: jax.Device,
    stream: int | None,
    pinned_type: int | None,
    source: Source | None,
) -> _core.Intake:
    """Returns how JAX adopts `source`'s tensors in `memory`, which are ready on `stream`."""
    if jaxlib() is None:
        return _core.Intake.of_capsules(_import_publicly, memory, source)
    # Releases that have no way to import pinned memory reject the last two.
    arguments = (device, stream, False, pinned_type) if pinned_type else (device, stream)
    return _core.Intake.of_capsules(jaxlib().dlpack_managed_tensor_to_buffer, *arguments)


def _put(extension: Any, host: Any, sharding: jax.sharding.Sharding) -> Any:
    # The caller asked for this transfer, as much as by calling device_put.
    with jax.transfer_guard_host_to_device("allow"):
        return extension.batched_device_put(
            jax.core.ShapedArray(host.shape, host.dtype),
            sharding,
            [host],
            list(sharding.device_set),
            True,  # committed
            True,  # force_copy
            extension.HostBufferSemantics.IMMUTABLE_ONLY_DURING_CALL,
        )


def copy_in(host: Any, sharding: jax.sharding.Sharding) -> Any:
    """Returns a copy of a NumPy array in JAX's own memory on one device, and reads it no more."""
    device: Any = next(iter(sharding.device_set))
    # An array in other memory has another type, which only device_put knows.
    if jaxlib() is not None and sharding.memory_kind == device.default_memory().kind:
        array = _put(jaxlib(), host, sharding)
        # Otherwise it holds the source until its next call.
        jaxlib().collect_garbage()
        return array
    # device_put reads and holds its argument after it returns, and may alias it on a CPU.
    host = host.copy()
    with eagerly():
        array = jax.device_put(host, sharding)
        if device.platform == "cpu" and array.unsafe_buffer_pointer() == host.ctypes.data:
            array = jax.device_put(jax.numpy.copy(array), sharding)
        return array


def assembler(
    sharding: jax.sharding.Sharding, shape: tuple[int, ...]
) -> Callable[[list[Any]], Any]:
    """Returns what makes an array of shards that are known to fit, in their devices' order."""
    known: dict[Any, Any] = {}

    def assemble(shards: list[Any]) -> Any:
        dtype = shards[0].dtype
        if dtype in known:
            return type(shards[0])(known[dtype], sharding, shards, True, True)  # Skips the checks.
        array = jax.make_array_from_single_device_arrays(shape, sharding, shards)
        if jaxlib() is not None:
            known[dtype] = array.aval
        return array

    return assemble


def restore(array: Any, replacement: Any) -> bool:
    """Makes a donated array an alias of `replacement`. Returns whether it could."""
    if jaxlib() is None:
        return False
    try:
        array._replace_with(replacement)
    except RuntimeError:
        return False
    # What it cached belongs to the old buffers.
    for name in (_HANDLE, "addressable_shards"):
        vars(array).pop(name, None)
    return True
