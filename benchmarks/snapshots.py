"""`copy=True`. It runs on the newest JAX: in some releases stock's does not copy."""

from collections.abc import Iterator

import jax
import torch

import xla_bridge as xb
from benchmarks.measure import Case


def cases() -> Iterator[Case]:
    tensor = torch.rand(1 << 24)
    yield Case(
        "64 MB copy=True",
        lambda: xb.to_jax(tensor, copy=True),
        {"jax.dlpack": lambda: jax.dlpack.from_dlpack(tensor, copy=True).block_until_ready()},
        target=2,
        floor=lambda: xb.export(tensor, copy=True),
    )
