"""The forward and the backward pass of a torch function, as they run inside a callback."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from xla_bridge._gradients import supervision
from xla_bridge._gradients.torch_function import Tensors, TorchFunction
from xla_bridge.frameworks.torch import private

_Result = TypeVar("_Result")
# (tensors, position in the batch, or None inside torch.vmap) -> tensors
_OneExample = Callable[[Tensors, int | None], Tensors]

_SEEDS = 2**31
_NOISE = 1e-5  # What rounding may leave of an element that should be zero.
_SEED_STEP = 0x61C88647  # Odd, so the examples of a batch get different seeds.


def draw_seed() -> int:
    return int(torch.randint(_SEEDS, (), device="cpu"))


def _differs(result: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Whether two runs disagree by more than another order of summation explains."""
    tolerance = 1e-3 if expected.dtype.itemsize > 2 else 0.1
    wide = torch.complex64 if expected.is_complex() else torch.float32
    result, expected = result.detach().to(wide), expected.to(wide)
    # Infinities and NaNs say nothing either way.
    error, size = (t.abs().nan_to_num(0, 0).sum() for t in (result - expected, expected))
    return error > tolerance * size + _NOISE * expected.numel()


def _unless_written(result: _Result, inputs: Tensors) -> _Result:
    if any(map(private.version, inputs)):
        raise RuntimeError(
            "The function wrote to an input, which it did not do when it was traced. Wrap it anew "
            "after a change such as train()."
        )
    return result


class Passes:
    """Both passes. Each takes and returns tensors with `vmap`'s leading dimensions, if any.

    The backward pass recomputes the forward one, from its inputs and its residuals: the seed of a
    random function, then the state that a module had before it updated it. It checks that the
    results are the same again.
    """

    def __init__(self, function: TorchFunction) -> None:
        self._function = function
        self._seeds = int(function.is_random)
        self._is_plain = function.is_proven and not (function.is_random or function.state)
        self._can_vmap = self._is_plain

    def forward(self, ranks: Sequence[int], tensors: Tensors) -> Tensors:
        """From the seed, if it is random, and the inputs, to the results and the residuals."""
        with torch.set_grad_enabled(False):  # Half the cost of no_grad.
            if self._is_plain and (not tensors or tensors[0].ndim == ranks[0]):
                return _unless_written(self._function(tensors), tensors)
            return self._map(self._forward, ranks, tensors)

    def backward(
        self, varied: Sequence[int], given: Sequence[int], ranks: Sequence[int], tensors: Tensors
    ) -> Tensors:
        """Returns the `varied` gradients.

        It takes the residuals, the inputs, the `given` results, and their cotangents.
        """
        with torch.enable_grad():
            one = functools.partial(self._backward, varied, given)
            *gradients, differs = self._map(one, ranks, tensors) or [torch.tensor(False)]
        if differs.any():
            raise RuntimeError(
                "The torch function gave another result when the backward pass ran it again, so "
                "its gradient would be wrong. It must not depend on state that changes, or on "
                "other random numbers than torch's. Wrap it anew after a change such as train()."
            )
        return gradients

    def _forward(self, tensors: Tensors, position: int | None) -> Tensors:
        function = self._function
        inputs = tensors[self._seeds :]
        seed = (int(tensors[0]) + _SEED_STEP * (position or 0)) % _SEEDS if self._seeds else None
        residuals = [] if seed is None else [torch.tensor(seed, dtype=torch.int32)]
        residuals += function.current_state()
        return self._supervised(lambda _: function(inputs), inputs, seed) + residuals

    def _backward(
        self, varied: Sequence[int], given: Sequence[int], tensors: Tensors, position: int | None
    ) -> Tensors:
        function = self._function
        first_input, first_result = self._seeds + len(function.state), len(tensors) - 2 * len(given)
        state, inputs = tensors[self._seeds : first_input], tensors[first_input:first_result]
        expected = tensors[first_result : -len(given)]
        # torch's complex gradients are the conjugates of JAX's.
        cotangents = [cotangent.conj() for cotangent in tensors[-len(given) :]]

        def partial(*chosen: torch.Tensor) -> Tensors:
            replaced = dict(zip(varied, chosen, strict=True))
            results = function([replaced.get(i, t) for i, t in enumerate(inputs)], state)
            return [results[i] for i in given]

        def differentiate(supervisor: supervision.Supervisor | None) -> Any:
            leaves = [inputs[i].detach().requires_grad_() for i in varied]
            results = partial(*leaves)
            pairs = [
                pair for pair in zip(results, cotangents, strict=True) if pair[0].requires_grad
            ]
            if not pairs:
                return results, [torch.zeros_like(leaf) for leaf in leaves]
            draws = supervisor and supervisor.draws
            gradients = torch.autograd.grad(
                [result for result, _ in pairs],
                leaves,
                [cotangent.to(result.dtype) for result, cotangent in pairs],
                materialize_grads=True,
            )
            if supervisor and supervisor.draws != draws:
                raise RuntimeError(
                    "The function draws random numbers in its own backward pass, which wrap_torch "
                    "cannot replay. Turn torch's checkpointing off: wrap_torch recomputes anyway."
                )
            return results, gradients

        if position is None:
            results, pull_back = torch.func.vjp(partial, *(inputs[i] for i in varied))[:2]
            gradients = pull_back(cotangents)
        else:
            seed = int(tensors[0]) if self._seeds else None
            results, gradients = self._supervised(differentiate, inputs, seed)
        differs = torch.stack(list(map(_differs, results, expected))).any()
        return [*(gradient.conj() for gradient in gradients), differs]

    def _supervised(
        self, run: Callable[[Any], _Result], inputs: Tensors, seed: int | None
    ) -> _Result:
        """Calls `run` such that it draws from `seed`, and writes to none of `inputs`."""
        function = self._function
        if not supervision.CAN_WATCH:
            with supervision.reseeded(
                seed or 0, inputs[0].device if inputs else torch.device("cpu")
            ):
                return run(None)
        if function.is_proven:
            with (
                contextlib.nullcontext()
                if seed is None
                else supervision.Supervisor(seed=seed) as seen
            ):
                return _unless_written(run(seen), inputs)
        while True:
            guarded = [i for i in range(len(inputs)) if i not in function.written]
            supervisor = supervision.Supervisor(inputs, seed, guarded)
            try:
                with supervisor, supervision.RawAccess(supervisor):
                    return run(supervisor)
            except supervision.WouldWrite as stopped:
                function.written = function.written | {stopped.position}

    def _map(self, one: _OneExample, ranks: Sequence[int], tensors: Tensors) -> Tensors:
        leading = tensors[0].ndim - ranks[0] if tensors else 0
        if leading == 0:
            return one(tensors, 0)
        batch = torch.broadcast_shapes(*(tensor.shape[:leading] for tensor in tensors))
        if self._can_vmap:
            try:
                return _vectorized(one, tensors, batch)
            except Exception:
                # torch.vmap lacks a rule. An error of the function's own recurs in the loop.
                self._can_vmap = False
        spread = [tensor.expand(batch + tensor.shape[leading:]) for tensor in tensors]
        indexes = enumerate(itertools.product(*map(range, batch)))
        examples = [one([tensor[index] for tensor in spread], i) for i, index in indexes]
        return [torch.stack(each).unflatten(0, batch) for each in zip(*examples, strict=True)]


def _vectorized(one: _OneExample, tensors: Tensors, batch: torch.Size) -> Tensors:
    leading = len(batch)
    axes = [0 if batch.numel() == 1 or t.shape[:leading].numel() > 1 else None for t in tensors]
    flat = [
        t[(0,) * leading]
        if axis is None
        else t.expand(batch + t.shape[leading:]).flatten(0, leading - 1)
        for t, axis in zip(tensors, axes, strict=True)
    ]
    results = torch.vmap(lambda *example: one(list(example), None), tuple(axes))(*flat)
    return [result.unflatten(0, batch) for result in results]
