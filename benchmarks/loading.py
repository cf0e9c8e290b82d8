"""A real model's weights into JAX, and importing the package."""

import subprocess
import sys
from collections.abc import Iterator

import huggingface_hub
import jax
import safetensors.flax
import safetensors.torch

import xla_bridge as xb
from benchmarks.measure import Case
from xla_bridge import _core


def _import(module: str) -> None:
    subprocess.run([sys.executable, "-c", f"import {module}"], check=True)


def cases() -> Iterator[Case]:
    path = huggingface_hub.hf_hub_download("distilbert/distilgpt2", "model.safetensors")

    def ours() -> object:
        _core.drop_spare_blocks()  # A program loads its weights once.
        return jax.block_until_ready(xb.to_jax(safetensors.torch.load_file(path)))

    def by_stock() -> object:
        weights = safetensors.torch.load_file(path)
        return jax.block_until_ready(jax.tree.map(jax.dlpack.from_dlpack, weights))

    yield Case(
        "distilgpt2's mapped weights to JAX",
        ours,
        {
            "tree.map of stock": by_stock,
            "safetensors.flax": lambda: jax.block_until_ready(safetensors.flax.load_file(path)),
        },
        target=2,
    )
    yield Case(
        "a process that imports xla_bridge",
        lambda: _import("xla_bridge"),
        {"import numpy": lambda: _import("numpy")},
        target=1,
        floor=lambda: _import("sys"),
    )
