"""The main job: a pinned DataLoader feeds a donating step, and torch edits the weights."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import xla_bridge as xb
from tests.cuda import gpu
from tests.tensors import pointer

pytestmark = pytest.mark.gpu

FEATURES, CLASSES, BATCH, EPOCHS, RATE = 8, 4, 16, 3, 0.5


def loader(*, pin_memory):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(4 * BATCH, FEATURES, generator=generator)
    dataset = torch.utils.data.TensorDataset(inputs, inputs[:, :CLASSES].argmax(1))
    return torch.utils.data.DataLoader(dataset, BATCH, pin_memory=pin_memory)


def edit(params):
    params["w"][CLASSES:].fill_(0)
    params["b"].fill_(0.25)


@functools.partial(jax.jit, donate_argnums=0)
def step(params, inputs, labels):
    def loss(params):
        log_odds = jax.nn.log_softmax(inputs @ params["w"] + params["b"])
        return -(log_odds * jax.nn.one_hot(labels, CLASSES)).sum(1).mean()

    with jax.default_matmul_precision("highest"):
        return jax.tree.map(lambda p, g: p - RATE * g, params, jax.grad(loss)(params))


def train_on_the_cpu_in_torch():
    params = {"w": torch.zeros(FEATURES, CLASSES), "b": torch.zeros(CLASSES)}
    for _ in range(EPOCHS):
        edit(params)
        for inputs, labels in loader(pin_memory=False):
            w, b = (p.requires_grad_() for p in params.values())
            torch.nn.functional.cross_entropy(inputs @ w + b, labels).backward()
            params = {name: (p - RATE * p.grad).detach() for name, p in params.items()}
    return params


def test_training_on_the_gpu_equals_training_on_the_cpu(stream, index, private_apis):
    params = {"w": jnp.zeros((FEATURES, CLASSES)), "b": jnp.zeros(CLASSES)}
    params = jax.device_put(params, gpu.device(index), may_alias=False)
    address = pointer(params["w"])
    for _ in range(EPOCHS):
        tensors = xb.to_torch(params, donate=True)
        gpu.keep_busy(stream, 0.1)
        edit(tensors)
        params = xb.to_jax(tensors, donate=True)
        for batch in loader(pin_memory=True):
            assert batch[0].is_pinned()
            gpu.keep_busy(gpu.jax_stream(index), 0.02)
            params = step(params, *xb.to_jax(batch, device=f"cuda:{index}"))
    assert pointer(params["w"]) == address or not private_apis
    for name, expected in train_on_the_cpu_in_torch().items():
        np.testing.assert_allclose(params[name], expected, atol=1e-4)
