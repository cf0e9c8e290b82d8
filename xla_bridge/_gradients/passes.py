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
_SEED_STEP = 0x61C88647  # Odd, so the examples of a batch get different seeds.


def draw_seed() -> int:
    return int(torch.randint(_SEEDS, (), device="cpu"))


class Passes:
    """Both passes. Each takes and returns tensors with `vmap`'s leading dimensions, if any.

    The backward pass recomputes the forward one, from its inputs and its residuals: the seed of a
    random function, then the state that a module had before it updated it.
    """

    def __init__(self, function: TorchFunction) -> None:
        self._function = function
        self._seeds = int(function.is_random)
        self._can_vmap = function.is_proven and not (function.is_random or function.state)

    def forward(self, ranks: Sequence[int], tensors: Tensors) -> Tensors:
        """From the seed, if it is random, and the inputs, to the results and the residuals."""
        with torch.no_grad():
            return self._map(self._forward, ranks, tensors)

    def backward(
        self, varied: Sequence[int], given: Sequence[int], ranks: Sequence[int], tensors: Tensors
    ) -> Tensors:
        """From the residuals, the inputs and the `given` cotangents, to the `varied` gradients."""
        with torch.enable_grad():
            return self._map(functools.partial(self._backward, varied, given), ranks, tensors)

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
        first_input, first_cotangent = self._seeds + len(function.state), len(tensors) - len(given)
        state, inputs = tensors[self._seeds : first_input], tensors[first_input:first_cotangent]
        # torch's complex gradients are the conjugates of JAX's.
        cotangents = [cotangent.conj() for cotangent in tensors[first_cotangent:]]

        def partial(*chosen: torch.Tensor) -> Tensors:
            replaced = dict(zip(varied, chosen, strict=True))
            results = function([replaced.get(i, t) for i, t in enumerate(inputs)], state)
            return [results[i] for i in given]

        def differentiate(supervisor: supervision.Supervisor | None) -> Sequence[torch.Tensor]:
            leaves = [inputs[i].detach().requires_grad_() for i in varied]
            pairs = [
                p for p in zip(partial(*leaves), cotangents, strict=True) if p[0].requires_grad
            ]
            if not pairs:
                return [torch.zeros_like(leaf) for leaf in leaves]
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
            return gradients

        if position is None:
            gradients = torch.func.vjp(partial, *(inputs[i] for i in varied))[1](cotangents)
        elif self._seeds:
            gradients = self._supervised(differentiate, inputs, int(tensors[0]))
        else:
            gradients = self._without_draws(differentiate, inputs)
        return [gradient.conj() for gradient in gradients]

    def _without_draws(self, run: Callable[[Any], _Result], inputs: Tensors) -> _Result:
        before = torch.get_rng_state()
        result = self._supervised(run, inputs, None)
        if not torch.equal(before, torch.get_rng_state()):
            # Another thread may have drawn, so look closer.
            with supervision.Supervisor() as seen:
                run(None)
            if seen.draws:
                raise RuntimeError(
                    "The function drew no random numbers when it was traced, and now it does, so "
                    "its gradient would be wrong. Wrap it anew after a change such as train()."
                )
        return result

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
                result = run(seen)
            if any(map(private.version, inputs)):
                raise RuntimeError(
                    "The function wrote to an input, which it did not do when it was traced. Wrap "
                    "it anew after a change such as train()."
                )
            return result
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
