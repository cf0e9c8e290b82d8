"""Calls across frameworks."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
import wrap_torch2jax

import xla_bridge as xb
from benchmarks.measure import Case


def _negate(*tensors: torch.Tensor) -> list[torch.Tensor]:
    return [-tensor for tensor in tensors]


def _negate_arrays(*arrays: jax.Array) -> list[np.ndarray]:
    return [tensor.numpy() for tensor in _negate(*map(torch.from_dlpack, arrays))]


def _torch_in_jit(count: int) -> Iterator[Case]:
    arrays = [jnp.full(1024, float(i)) for i in range(count)]

    def timed(function: Any) -> Any:
        compiled = jax.jit(function)
        return lambda: compiled(*arrays)[-1].block_until_ready()

    name = f"wrap_torch under jit, {count} {'leaf' if count == 1 else 'leaves'}"
    ours = timed(xb.wrap_torch(_negate))
    callback = timed(lambda *xs: jax.pure_callback(_negate_arrays, list(xs), *xs))
    compiled_peer = wrap_torch2jax.torch2jax(_negate, *map(torch.from_dlpack, arrays))
    native = timed(lambda *xs: [-x for x in xs])
    yield Case(name, ours, {"jax.pure_callback": callback}, target=5, floor=native)
    yield Case(f"{name}, beside C++", ours, {"wrap-torch2jax": timed(compiled_peer)}, target=1)


@jax.jit
def _layer(w: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.tanh(x @ w)


class _ByHand(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: torch.Tensor) -> torch.Tensor:
        result, ctx.pull_back = jax.vjp(
            _layer, *(jax.dlpack.from_dlpack(t.detach()) for t in tensors)
        )
        return torch.from_dlpack(result)

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.from_dlpack, ctx.pull_back(jax.dlpack.from_dlpack(cotangent))))


def cases() -> Iterator[Case]:
    yield from _torch_in_jit(1)
    yield from _torch_in_jit(32)
    operands = [torch.rand(32, 32, requires_grad=True) for _ in range(2)]
    cotangent, wrapped = torch.ones(32, 32), xb.wrap_jax(_layer)
    yield Case(
        "wrap_jax, forward and backward",
        lambda: torch.autograd.grad(wrapped(*operands), operands, cotangent),
        {"by hand": lambda: torch.autograd.grad(_ByHand.apply(*operands), operands, cotangent)},
        target=2,
    )
