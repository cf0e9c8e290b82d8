"""The examples and the soak script run, and show what they say they do."""

import os
import re

import pytest

from tests import processes


def test_torch_model_has_the_accuracy_that_jax_trained():
    output = processes.run("examples/train_digits.py")
    in_jax, in_torch = re.findall(r"(?:JAX|torch) accuracy: +([\d.]+)%", output)
    assert in_jax == in_torch
    assert float(in_jax) > 85
    assert re.search(r"\['label'\] +copy .*int64 narrows to int32", output)


@pytest.mark.private_api
def test_pruning_keeps_the_same_memory():
    lines = processes.run("examples/prune_in_place.py").splitlines()
    assert all(line.endswith("same memory") for line in lines)
    assert "60% pruned" in lines[-1]


@pytest.mark.skipif("asan" in os.environ.get("LD_PRELOAD", ""), reason="ASan keeps freed memory")
def test_short_soak():
    assert "0 live loans" in processes.run("-m", "benchmarks.soak", 50_000)
