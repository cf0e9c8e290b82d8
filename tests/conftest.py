import os

# Before JAX starts. Discovery of other platforms may reach for the network.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("CPU_NUM_DEVICES", "4")  # torch_xla's.
os.environ["PJRT_DEVICE"] = "CPU"

import hypothesis
import pytest

from tests.doubles.cuda import control

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

_PRIVATE_APIS = os.environ.get("XLA_BRIDGE_PRIVATE_APIS") != "0"


def _has_gpu():
    import jax
    import torch

    return torch.cuda.is_available() and jax.default_backend() == "gpu"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        if "gpu" in os.environ.get("XLA_BRIDGE_REQUIRE", "").split(","):
            pytest.fail("There is no GPU that both JAX and torch can use.", pytrace=False)
        pytest.skip("needs a GPU that both JAX and torch can use")
    if item.get_closest_marker("hardware") and control.is_simulated():
        pytest.skip("needs a real GPU")
    if item.get_closest_marker("simulated") and not control.is_simulated():
        pytest.skip("needs the simulated driver")
    if item.get_closest_marker("private_api") and not _PRIVATE_APIS:
        pytest.skip("holds only where the frameworks' private names are used")


@pytest.fixture
def private_apis():
    return _PRIVATE_APIS


@pytest.fixture
def every_nth_step():
    """How far apart the injected failures are. XLA_BRIDGE_FAILURE_STRIDE=1 tries every step."""
    return int(os.environ.get("XLA_BRIDGE_FAILURE_STRIDE", "5"))
