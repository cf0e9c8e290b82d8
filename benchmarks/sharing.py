"""Hand-offs that share memory."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import torch
from jaxlib import _jax

import xla_bridge as xb
from benchmarks.measure import Case


def cases() -> Iterator[Case]:
    cpu = jax.devices("cpu")[0]
    tensor = torch.ones(1024)
    yield Case(
        "torch to JAX, 4 KB",
        lambda: xb.to_jax(tensor),
        {"jax.dlpack": lambda: jax.dlpack.from_dlpack(tensor)},
        target=10,
        floor=lambda: _jax.dlpack_managed_tensor_to_buffer(torch.to_dlpack(tensor), cpu, None),
    )
    array = jnp.ones(1024)
    yield Case(
        "JAX to torch, 4 KB",
        lambda: xb.to_torch(array),
        {"torch.from_dlpack": lambda: torch.from_dlpack(array)},
        target=2.5,
        floor=lambda: torch._C._from_dlpack(_jax.buffer_to_dlpack_managed_tensor(array.clone())),
    )
    large_tensor, large_array = torch.ones(1 << 27), jnp.ones(1 << 27)
    yield Case(
        "torch to JAX, 512 MB",
        lambda: xb.to_jax(large_tensor),
        {"ours at 4 KB": lambda: xb.to_jax(tensor)},
        target=0.95,
    )
    yield Case(
        "JAX to torch, 512 MB",
        lambda: xb.to_torch(large_array),
        {"ours at 4 KB": lambda: xb.to_torch(array)},
        target=0.95,
    )
