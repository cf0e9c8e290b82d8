"""What a type checker makes of the public API. `./dev lint` has mypy check this file."""

from typing import Any, assert_type

import jax
import numpy as np
import numpy.typing as npt
import torch

import xla_bridge as xb


def hand_offs(
    tensor: torch.Tensor, array: jax.Array, loader: list[dict[str, torch.Tensor]]
) -> None:
    assert_type(xb.to_jax(tensor, copy=True), jax.Array)
    assert_type(xb.to_jax({"x": tensor}, device="cpu"), dict[str, jax.Array])
    assert_type(xb.to_torch([array], donate=True), list[torch.Tensor])
    assert_type(xb.to_torch_xla(np.ones(2)), torch.Tensor)
    assert_type(xb.to_jax((tensor, array)), tuple[jax.Array, jax.Array])
    assert_type(xb.to_numpy((tensor, tensor, array)), tuple[npt.NDArray[Any], ...])
    assert_type(xb.to_jax({"x": [tensor]}), Any)
    assert_type(xb.from_dlpack(tensor), jax.Array)
    xb.to_jax(tensor, order="F")  # type: ignore[call-overload]
    xb.to_torch(array, committed=False)  # type: ignore[call-overload]
    for batch in xb.prefetch(loader):
        assert_type(batch, dict[str, jax.Array])


def wrappers(array: jax.Array, tensor: torch.Tensor) -> None:
    def in_torch(x: torch.Tensor) -> torch.Tensor:
        return x

    def in_jax(x: jax.Array) -> jax.Array:
        return x

    wrapped = xb.wrap_torch(in_torch)
    assert_type(wrapped(array), jax.Array)
    assert_type(wrapped.pure(None, None, None, array), tuple[jax.Array, dict[str, jax.Array]])
    assert_type(xb.wrap_jax(in_jax)(tensor), torch.Tensor)
    assert_type(xb.wrap_jax_module(in_jax), torch.nn.Module)
