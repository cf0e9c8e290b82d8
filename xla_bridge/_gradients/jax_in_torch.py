"""A JAX function as a node of torch's autograd.

The derivative of such a node is another one, so one `autograd.Function` serves every order.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from xla_bridge import _streams, frameworks
from xla_bridge._adapter import device_caches
from xla_bridge._gradients.arguments import Frame, split
from xla_bridge._routes import ROUTES, Route, route_to
from xla_bridge.frameworks.jax.private import enable_x64

Mask = tuple[bool, ...]
# (constants, arrays) -> a pytree of arrays
Flat = Callable[[list[Any], list[Any]], Any]

_DOUBLES = (torch.float64, torch.complex128)


@functools.cache
def _to_jax() -> Route:
    return route_to(frameworks.named("jax").variant(secures_loans=False, guards_lenders=False))


device_caches.append(_to_jax.cache_clear)


def _chosen(values: Sequence[Any], mask: Mask) -> list[Any]:
    return [value for value, is_chosen in zip(values, mask, strict=True) if is_chosen]


def _merged(values: Sequence[Any], mask: Mask, replacements: Sequence[Any]) -> list[Any]:
    rest = iter(replacements)
    return [next(rest) if is_chosen else v for v, is_chosen in zip(values, mask, strict=True)]


class _Kernel:
    """A compiled function of arrays, and the kernels derived from it."""

    def __init__(self, function: Flat, x64: bool) -> None:
        # Derived kernels call this too, so that all of them share one trace of the function.
        self._compiled = jax.jit(function)
        self._x64 = x64
        self._derived: dict[Hashable, _Kernel] = {}

    @_streams.keeping_current_device
    def run(self, constants: list[Any], tensors: Sequence[Any]) -> tuple[list[Any], Any]:
        """Returns the leaves of the result, as tensors that nothing else reaches, and its tree."""
        with enable_x64() if self._x64 else contextlib.nullcontext():
            arrays = _to_jax()(list(tensors), None, None, False, "K", "check")
            outputs, structure = jax.tree_util.tree_flatten(self._compiled(constants, arrays))
            # jit may hand an argument back, or one array twice.
            seen = set(map(id, (*arrays, *jax.tree_util.tree_leaves(constants))))
            for i, output in enumerate(outputs):
                if id(output) in seen:
                    outputs[i] = jnp.copy(output)
                seen.add(id(output))
        target = "torch_xla" if any(tensor.is_xla for tensor in tensors) else "torch"
        # Taking the results waits for the call, so the inputs are free again after it.
        return ROUTES[target](outputs, None, None, False, "K", "check"), structure

    def _derive(self, key: Hashable, function: Flat) -> _Kernel:
        if key not in self._derived:
            self._derived[key] = _Kernel(function, self._x64)
        return self._derived[key]

    def _of_some(self, constants: list[Any], inputs: list[Any], varied: Mask, kept: Mask) -> Any:
        def partial(*chosen: Any) -> list[Any]:
            result = self._compiled(constants, _merged(inputs, varied, chosen))
            return _chosen(jax.tree_util.tree_leaves(result), kept)

        return partial

    def vjp(self, varied: Mask, given: Mask) -> _Kernel:
        """From the inputs and the `given` cotangents, to the gradients of the `varied` inputs."""

        def backward(constants: list[Any], arrays: list[Any]) -> list[Any]:
            inputs, cotangents = arrays[: len(varied)], arrays[len(varied) :]
            partial = self._of_some(constants, inputs, varied, given)
            _, pull_back = jax.vjp(partial, *_chosen(inputs, varied))
            # torch's complex gradients are the conjugates of JAX's.
            return [jnp.conj(g) for g in pull_back([jnp.conj(c) for c in cotangents])]

        return self._derive(("vjp", varied, given), backward)

    def jvp(self, varied: Mask, kept: Mask) -> _Kernel:
        """From the inputs and the tangents of the `varied` ones, to those of the `kept` outputs."""

        def forward(constants: list[Any], arrays: list[Any]) -> Any:
            inputs, tangents = arrays[: len(varied)], arrays[len(varied) :]
            partial = self._of_some(constants, inputs, varied, kept)
            return jax.jvp(partial, _chosen(inputs, varied), tangents)[1]

        return self._derive(("jvp", varied, kept), forward)

    def vmap(self, axes: tuple[int | None, ...]) -> _Kernel:
        return self._derive(("vmap", axes), jax.vmap(self._compiled, (None, list(axes))))


class _Call:
    """What a node needs besides its tensors. Running it fills in the tree of its result."""

    structure: Any = None

    def __init__(self, kernel: _Kernel, constants: list[Any]) -> None:
        self.kernel = kernel
        self.constants = constants


def _apply(call: _Call, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    results: tuple[torch.Tensor, ...] = _Node.apply(call, *tensors)  # type: ignore[no-untyped-call]
    return results


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results, call.structure = call.kernel.run(call.constants, tensors)
        return tuple(results)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call, *tensors = inputs
        ctx.inexact = tuple(t.is_floating_point() or t.is_complex() for t in output)
        # Only inputs are saved, and torch checks their versions. Results are free to edit.
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[Any, ...]:
        varied = tuple(ctx.needs_input_grad[1:])
        given = tuple(c is not None and ok for c, ok in zip(cotangents, ctx.inexact, strict=True))
        nothing = [None] * len(varied)
        if not any(given):
            return None, *nothing
        call = _Call(ctx.call.kernel.vjp(varied, given), ctx.call.constants)
        inputs = ctx.saved_tensors
        gradients = _apply(call, *inputs, *_chosen(cotangents, given))
        # A call with any XLA tensor gives XLA tensors, also for an input that is not one.
        homes = (tensor.device for tensor in _chosen(inputs, varied))
        return None, *_merged(nothing, varied, list(map(torch.Tensor.to, gradients, homes)))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple[Any, ...]:
        varied = tuple(tangent is not None for tangent in tangents)
        call = _Call(ctx.call.kernel.jvp(varied, ctx.inexact), ctx.call.constants)
        results = _apply(call, *ctx.saved_tensors, *_chosen(tangents, varied))
        return tuple(_merged([None] * len(ctx.inexact), ctx.inexact, results))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[Any, ...], call: _Call, *tensors: torch.Tensor) -> Any:
        mapped = _Call(call.kernel.vmap(in_dims[1:]), call.constants)
        results = _apply(mapped, *tensors)
        call.structure = mapped.structure
        return results, (0,) * len(results)


def wrap(fn: Callable[..., Any]) -> Callable[..., Any]:
    @functools.lru_cache(maxsize=128)
    def kernel_for(frame: Frame, x64: bool) -> _Kernel:
        def flat(constants: list[Any], arrays: list[Any]) -> Any:
            args, kwargs = frame.fill([*arrays, *constants])
            return fn(*args, **kwargs)

        return _Kernel(flat, x64)

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        frame, (tensors, constants) = split((args, kwargs), torch.Tensor, jax.Array | np.ndarray)
        x64 = jax.config.jax_enable_x64 or any(t.dtype in _DOUBLES for t in tensors)  # type: ignore[attr-defined]
        # The backward pass reads them again, and nothing counts the writes to a NumPy array.
        constants = [c.copy() if isinstance(c, np.ndarray) else c for c in constants]
        call = _Call(kernel_for(frame, x64), constants)
        results = _apply(call, *tensors)
        return jax.tree_util.tree_unflatten(call.structure, results)

    return wrapped
