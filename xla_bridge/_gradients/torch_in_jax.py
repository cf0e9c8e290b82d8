"""A torch function as a JAX function with a custom VJP."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.custom_derivatives import SymbolicZero
from jax.experimental import io_callback

from xla_bridge import _streams
from xla_bridge._gradients import callbacks, modules
from xla_bridge._gradients.arguments import Frame, split
from xla_bridge._gradients.passes import Passes, draw_seed
from xla_bridge._gradients.torch_function import TorchFunction
from xla_bridge.frameworks.jax.private import backends

_SEED = jax.ShapeDtypeStruct((), np.int32)


def _varying_axes(array: Any) -> frozenset[Hashable]:
    """The mesh axes along which `array` differs, inside `shard_map`."""
    aval: Any = jax.typeof(array)
    return frozenset(
        aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma
    )


def _vary(arrays: Sequence[Any], axes: frozenset[Hashable]) -> list[Any]:
    lax: Any = jax.lax
    cast = functools.partial(lax.pcast, to="varying") if hasattr(lax, "pcast") else lax.pvary
    return [cast(a, tuple(more)) if (more := axes - _varying_axes(a)) else a for a in arrays]


def _call(kernel: Any, results: Sequence[jax.ShapeDtypeStruct], arrays: Sequence[Any]) -> list[Any]:
    axes = frozenset().union(*map(_varying_axes, arrays))
    with_ranks = functools.partial(kernel, [array.ndim for array in arrays])
    return _vary(callbacks.call(with_ranks, results, arrays), axes)


def _new_seed(arrays: Sequence[Any]) -> Any:
    # An effect keeps two draws from being merged, but differentiating a scan still hoists whatever
    # does not depend on the iteration. The barrier makes the draw depend on the inputs.
    token, _ = jax.lax.optimization_barrier((np.int32(0), jax.lax.stop_gradient(arrays)))
    return io_callback(lambda _: np.int32(draw_seed()), _SEED, token)


def _is_inexact(each: jax.ShapeDtypeStruct) -> bool:
    return bool(jax.numpy.issubdtype(each.dtype, np.inexact))


def _compile(function: TorchFunction, inputs: Sequence[jax.ShapeDtypeStruct]) -> Any:
    passes = Passes(function)
    seeds = [_SEED] * function.is_random
    count = len(function.results)

    def run(arrays: Sequence[Any]) -> list[Any]:
        return _call(passes.forward, [*function.results, *seeds, *function.state.values()], arrays)

    @jax.custom_vjp
    def differentiable(*arrays: Any) -> list[Any]:
        return run(arrays)[:count]

    def forward(*primals: Any) -> Any:
        outputs = run([primal.value for primal in primals])
        primals = primals[len(seeds) :]
        varied = tuple(i for i, p in enumerate(primals) if p.perturbed and _is_inexact(inputs[i]))
        # As a key, `varied` is part of the residuals' structure, and stays static.
        saved = [*outputs[count:], *(primal.value for primal in primals)]
        return outputs[:count], {varied: (saved, outputs[:count])}

    def backward(residuals: Any, cotangents: list[Any]) -> tuple[Any, ...]:
        ((varied, (saved, results)),) = residuals.items()
        given = [
            i
            for i, cotangent in enumerate(cotangents)
            if not isinstance(cotangent, SymbolicZero) and _is_inexact(function.results[i])
        ]
        gradients = {}
        if given:
            kernel = functools.partial(passes.backward, varied, given)
            arrays = [*saved, *(results[i] for i in given), *(cotangents[i] for i in given)]
            gradients = dict(
                zip(varied, _call(kernel, [inputs[i] for i in varied], arrays), strict=True)
            )
        return tuple(gradients.get(i) for i in range(-len(seeds), len(inputs)))

    differentiable.defvjp(forward, backward, symbolic_zeros=True)

    def torch_function(*arrays: Any) -> Any:
        axes = frozenset().union(*map(_varying_axes, arrays))
        if function.is_random:
            arrays = (_new_seed(arrays), *arrays)
            axes |= frozenset(jax.sharding.get_abstract_mesh().manual_axes)
        # The transpose of this cast sums the gradient of a replicated input over the devices.
        return differentiable(*_vary(arrays, axes))

    return jax.jit(torch_function)


class WrappedTorch:
    """What `wrap_torch` returns."""

    def __init__(self, fn: Callable[..., Any], result_shape: Any) -> None:
        self.__name__ = getattr(fn, "__name__", type(fn).__name__)
        self._prefix = ""
        if inspect.ismethod(fn) and isinstance(fn.__self__, torch.nn.Module):
            fn, self._prefix = modules.Method(fn.__self__, fn.__func__), modules.Method.PREFIX
        self._fn = fn
        self._result_shape = result_shape
        self._traced = functools.lru_cache(maxsize=128)(self._trace)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(None, args, kwargs)

    def apply(self, params: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls the module with `params`, by name, in place of those parameters or buffers."""
        if not isinstance(self._fn, torch.nn.Module):
            raise TypeError(f"apply needs an nn.Module, and {self.__name__} is not one.")
        own = (
            *self._fn.named_parameters(remove_duplicate=False),
            *self._fn.named_buffers(remove_duplicate=False),
        )
        if unknown := params.keys() - {name.removeprefix(self._prefix) for name, _ in own}:
            raise ValueError(f"The module has no parameter or buffer {sorted(unknown)}.")
        return self._run({self._prefix + name: p for name, p in params.items()}, args, kwargs)

    def _trace(self, frame: Frame, avals: tuple[Any, ...], modes: Hashable) -> Any:
        backends()
        inputs = [jax.ShapeDtypeStruct(*aval) for aval in avals]
        function = TorchFunction(self._fn, frame, inputs, self._result_shape)
        return function, _compile(function, inputs)

    @_streams.keeping_current_device
    def _run(self, params: Any, args: Any, kwargs: Any) -> Any:
        frame, (arrays,) = split((params, args, kwargs), jax.Array | np.ndarray | np.generic)
        avals = tuple((array.shape, jax.dtypes.canonicalize_dtype(array.dtype)) for array in arrays)
        module = modules.fingerprint(self._fn) if isinstance(self._fn, torch.nn.Module) else None
        modes = jax.config.jax_enable_x64, module  # type: ignore[attr-defined]
        function, compiled = self._traced(frame, avals, modes)
        return function.rebuild(compiled(*arrays))
