"""Runs a function of torch tensors from inside an XLA computation."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from jax.experimental.buffer_callback import buffer_callback

from xla_bridge import _core, frameworks
from xla_bridge._adapter import CPU
from xla_bridge._errors import NarrowingError
from xla_bridge._gradients.torch_function import Tensors
from xla_bridge._routes import ROUTES
from xla_bridge.frameworks import numpy as numpy_framework
from xla_bridge.frameworks.jax.private import backends
from xla_bridge.frameworks.torch import private
from xla_bridge.frameworks.torch.source import DTYPES, as_tensor

Kernel = Callable[[Tensors], Tensors]

# Where XLA lends a callback its buffers. Elsewhere they go through the host.
DIRECT_PLATFORMS: tuple[str, ...] = ("cpu", "cuda", "rocm")

_PLAIN = frozenset(dtype for dtype in DTYPES.values() if not dtype.is_complex)
_NARROWED = {
    torch.int64: torch.int32,
    torch.uint64: torch.uint32,
    torch.float64: torch.float32,
    torch.complex128: torch.complex64,
}


def _check(result: torch.Tensor, shape: Any, dtype: torch.dtype) -> None:
    if result.shape != shape or dtype not in (result.dtype, _NARROWED.get(result.dtype)):
        raise ValueError(
            f"The torch function returned {result.dtype}{list(result.shape)} where "
            f"{dtype}{list(shape)} was expected. JAX needs shapes that do not depend on data."
        )
    if dtype != result.dtype and _core.scan(as_tensor(result.detach().cpu()), _core.OVERFLOW):
        raise NarrowingError(
            f"The torch function returned a value that does not fit in {dtype}. Enable "
            "jax_enable_x64."
        )


def _copy_natively(buffer: Any, result: torch.Tensor) -> bool:
    """Copies a plain result with no torch call. Returns False for any other, right or wrong."""
    if type(result) is not torch.Tensor or result.dtype not in _PLAIN or result.is_neg():
        return False
    try:
        source = _core.take_by_exchange(result)
        return source is not None and _core.copy_into(
            source, _core.take_capsule(buffer.__dlpack__())
        )
    except (BufferError, RuntimeError, ValueError):
        return False


def _fill(outputs: Sequence[Any], results: Tensors, view: Any, *, on_host: bool) -> None:
    """Writes `results` to the buffers `outputs`, of which `view` makes tensors."""
    if len(results) != len(outputs):
        if all(view(output).numel() == 0 for output in outputs):  # A batch of no examples.
            return
        raise ValueError(f"The torch function returned {len(results)} tensors, not {len(outputs)}.")
    for output, result in zip(outputs, results, strict=True):
        if not (on_host and _copy_natively(output, result)):
            tensor = view(output)
            _check(result, tensor.shape, tensor.dtype)
            tensor.copy_(result.detach())


def _rescue(storages: list[weakref.ref[torch.UntypedStorage]]) -> bool:
    """Moves the inputs that are still held out of XLA's buffers. Returns whether it could."""
    if not any(map(operator.call, storages)):  # All are gone or empty, as is usual.
        return True
    held = [storage for ref in storages if (storage := ref()) is not None and storage.nbytes()]
    if any(storage.device.type != "cpu" for storage in held):
        return False
    for storage in held:
        # The one public call that gives a storage, and so all of its views, other memory.
        storage.share_memory_()
    return True


def _view(buffer: Any) -> torch.Tensor:
    return private.from_capsule(buffer.__dlpack__())


def _view_any_dtype(buffer: Any) -> Any:
    return frameworks.named("torch").adopt(_core.take_capsule(buffer.__dlpack__()), "loan")


def _run_in_place(
    kernel: Kernel, view: Any, outputs: Sequence[Any], inputs: Sequence[Any], *, on_host: bool
) -> None:
    tensors = list(map(view, inputs))
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    try:
        _fill(outputs, kernel(tensors), view, on_host=on_host)
    finally:
        tensors.clear()
        is_safe = _rescue(storages)
    if not is_safe:
        raise RuntimeError("The torch function keeps an input. On a GPU it must keep a clone.")


def _directly(kernel: Kernel, results: Sequence[jax.ShapeDtypeStruct], *arrays: Any) -> Any:
    has_float8 = any(each.dtype.name.startswith("float8") for each in (*results, *arrays))
    view = _view_any_dtype if has_float8 else _view

    def callback(context: Any, outputs: list[Any], *inputs: Any) -> None:
        device_type, index = outputs[0].__dlpack_device__()
        if device_type == CPU:
            _run_in_place(kernel, view, outputs, inputs, on_host=True)
            return
        stream = torch.cuda.ExternalStream(context.stream, index)
        # The function's own tensors, such as a module's, belong to torch's streams. XLA's GPU
        # client makes this call on the thread that launched it, so the current one is the caller's.
        owners = {torch.cuda.current_stream(index), torch.cuda.default_stream(index)}
        for own in owners:
            stream.wait_stream(own)
        try:
            with torch.cuda.device(index), torch.cuda.stream(stream):
                _run_in_place(kernel, view, outputs, inputs, on_host=False)
        finally:
            for own in owners:
                own.wait_stream(stream)

    return buffer_callback(callback, list(results), vmap_method="expand_dims")(*arrays)


def _through_host(kernel: Kernel, results: Sequence[jax.ShapeDtypeStruct], *arrays: Any) -> Any:
    rank = arrays[0].ndim if arrays else 0

    def callback(*inputs: Any) -> list[Any]:
        # These may view buffers that end with the callback.
        tensors = ROUTES["torch"](list(inputs), None, True, False, "K", "check")
        leading = tensors[0].ndim - rank if tensors else 0
        batch = torch.broadcast_shapes(*(tensor.shape[:leading] for tensor in tensors))
        outputs = [
            torch.empty(batch + each.shape, dtype=DTYPES[numpy_framework.dtype_name(each.dtype)])
            for each in results
        ]
        _fill(outputs, kernel(tensors), torch.as_tensor, on_host=True)
        return [numpy_framework.as_array(as_tensor(output)) for output in outputs]

    return jax.pure_callback(callback, list(results), *arrays, vmap_method="expand_dims")


def call(kernel: Kernel, results: Sequence[jax.ShapeDtypeStruct], arrays: Sequence[Any]) -> Any:
    """Returns `kernel` of `arrays`. Under `vmap`, all gain leading dimensions that broadcast."""
    if not results:
        return []
    directly = functools.partial(_directly, kernel, results)
    if backends().keys() <= set(DIRECT_PLATFORMS):
        return directly(*arrays)
    through_host = functools.partial(_through_host, kernel, results)
    branches = dict.fromkeys(DIRECT_PLATFORMS, directly)
    return jax.lax.platform_dependent(*arrays, default=through_host, **branches)
