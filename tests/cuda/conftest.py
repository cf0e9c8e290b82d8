import itertools

import jax.extend.backend  # noqa: F401
import pytest
import torch

import xla_bridge as xb
from tests.cuda import gpu


@pytest.fixture(scope="session")
def _warmed_up():
    """Compiles and loads kernels ahead, since either takes long enough to hide a race."""
    for index in range(min(torch.cuda.device_count(), 2)):
        gpu.jax_stream(index)
        gpu.plus_one(xb.to_jax(gpu.tensor(index=index).clone()))
        gpu.plus_one(gpu.step(gpu.array(index=index)))
        moved = xb.to_torch(gpu.array(index=index), donate=True)
        gpu.step(xb.to_jax(moved, donate=True))
        xb.to_jax(gpu.tensor(index=index), copy=True)


@pytest.fixture(autouse=True)
def _idle_gpus(_warmed_up):
    torch.cuda.set_device(0)
    gpu.settle()


_numbers = itertools.count(100, 10)


@pytest.fixture
def number():
    """A value that no earlier test has left in freed memory, where an early read would find it."""
    return next(_numbers)


@pytest.fixture(params=[0, pytest.param(1, marks=gpu.needs_two)], ids=["gpu0", "gpu1"])
def index(request):
    """A GPU. torch's current one is 0 either way."""
    return request.param


@pytest.fixture(params=["default", "side"])
def stream(request, index, _idle_gpus):
    """Torch's current stream on that GPU."""
    with gpu.on_stream(request.param, index) as current:
        yield current
