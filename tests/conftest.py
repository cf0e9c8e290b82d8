import os

# Before JAX starts. Discovery of other platforms may reach for the network.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")
os.environ.setdefault("CPU_NUM_DEVICES", "4")  # torch_xla's.
os.environ["PJRT_DEVICE"] = "CPU"

import hypothesis
import pytest

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def _has_gpu():
    import jax
    import torch

    return torch.cuda.is_available() and jax.default_backend() == "gpu"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs a GPU that both JAX and torch can use")
    if item.get_closest_marker("private_api") and os.environ.get("XLA_BRIDGE_PRIVATE_APIS") == "0":
        pytest.skip("holds only where the frameworks' private names are used")
