"""Runs a function of torch tensors from inside an XLA computation."""

from __future__ import annotations

import atexit
import contextlib
import functools
import operator
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.experimental
import numpy as np
import torch
from jax.experimental.buffer_callback import buffer_callback

from xla_bridge import _core, frameworks
from xla_bridge._adapter import CPU
from xla_bridge._errors import NarrowingError
from xla_bridge._gradients import nesting
from xla_bridge._routes import ROUTES
from xla_bridge.frameworks import numpy as numpy_framework
from xla_bridge.frameworks.jax.private import cpu_devices
from xla_bridge.frameworks.torch import private
from xla_bridge.frameworks.torch.source import DTYPES, as_tensor

Tensors = list[torch.Tensor]
Shapes = Sequence[jax.ShapeDtypeStruct]


class Kernel(Protocol):
    def __call__(self, tensors: Tensors, /) -> Tensors: ...

    def device(self) -> torch.device:
        """Returns where it wants tensors that have come through the host."""

    def note_kept_input(self) -> None:
        """Asks it to work on copies from now on."""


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
        raise ValueError(f"The torch function returned {len(results)} tensors, not {len(outputs)}.")
    for output, result in zip(outputs, results, strict=True):
        if not (on_host and _copy_natively(output, result)):
            tensor = view(output)
            _check(result, tensor.shape, tensor.dtype)
            tensor.copy_(result.detach() if result.layout == torch.strided else result.to_dense())


def _rescue(kernel: Kernel, storages: list[weakref.ref[torch.UntypedStorage]]) -> bool:
    """Moves the inputs that are still held out of XLA's buffers. Returns whether it could.

    A function that is known to keep an input gets copies, so this is for one that starts to.
    """
    held = [storage for ref in storages if (storage := ref()) is not None and storage.nbytes()]
    if held:
        kernel.note_kept_input()
    if any(storage.device.type != "cpu" for storage in held):
        return False
    for storage in held:
        private.move_to_own_memory(storage)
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
        is_safe = not any(map(operator.call, storages)) or _rescue(kernel, storages)
    if not is_safe:
        raise RuntimeError("The torch function keeps an input. On a GPU it must keep a clone.")


def _directly(kernel: Kernel, results: Shapes, arrays: Sequence[Any], has_effects: bool) -> Any:
    has_float8 = any(each.dtype.name.startswith("float8") for each in (*results, *arrays))
    view = _view_any_dtype if has_float8 else _view

    def callback(context: Any, outputs: list[Any], *inputs: Any) -> None:
        device_type, index = outputs[0].__dlpack_device__()
        if device_type == CPU:
            was_in, nesting.thread.is_in_host_callback = nesting.thread.is_in_host_callback, True
            try:
                _run_in_place(kernel, view, outputs, inputs, on_host=True)
            finally:
                nesting.thread.is_in_host_callback = was_in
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

    return buffer_callback(callback, list(results), has_side_effect=has_effects)(*arrays)


def _through_host(kernel: Kernel, results: Shapes, arrays: Sequence[Any], has_effects: bool) -> Any:
    def callback(*inputs: Any) -> list[Any]:
        # These may view buffers that end with the callback.
        tensors = ROUTES["torch"](list(inputs), kernel.device(), True, False, "K", "check")
        outputs = [
            torch.empty(each.shape, dtype=DTYPES[numpy_framework.dtype_name(each.dtype)])
            for each in results
        ]
        _fill(outputs, kernel(tensors), torch.as_tensor, on_host=False)
        return [numpy_framework.as_array(as_tensor(output)) for output in outputs]

    run: Any = jax.experimental.io_callback if has_effects else jax.pure_callback
    return run(callback, list(results), *arrays)


def call(
    kernel: Kernel,
    results: Shapes,
    arrays: Sequence[Any],
    *,
    platforms: Sequence[str],
    has_effects: bool,
    is_partitioned: bool,
) -> Any:
    """Returns `kernel` of `arrays`, for a computation that is being lowered for `platforms`.

    Args:
        is_partitioned: XLA will spread the computation over devices by itself. Each then runs the
            kernel on whole arrays, except that only one runs a kernel that `has_effects`.
    """
    _await_calls_at_exit()
    is_direct = set(platforms) <= set(DIRECT_PLATFORMS) and not (has_effects and is_partitioned)
    return (_directly if is_direct else _through_host)(kernel, results, arrays, has_effects)


def _await_calls() -> None:
    """Waits for queued work. A callback into an interpreter that is shutting down aborts it."""
    for array in jax.live_arrays():
        with contextlib.suppress(Exception):  # It is deleted, or its error is nobody's concern.
            array.block_until_ready()
    # A CPU device runs its queue in order, so this follows the work whose results were dropped.
    marker = buffer_callback(lambda context, out, x: None, jax.ShapeDtypeStruct((), np.uint8))
    for device in cpu_devices():
        jax.jit(marker)(jax.device_put(np.uint8(0), device)).block_until_ready()


@functools.cache
def _await_calls_at_exit() -> None:
    atexit.register(_await_calls)
