"""Runs on_stand_in.py once for each platform. JAX's backends are fixed for a process."""

import pytest

from tests import processes
from tests.doubles import standin

pytestmark = standin.needs_cpu_plugin


@pytest.mark.parametrize("platform", standin.DEVICE_TYPES)
def test_real_jax_on_the_stand_in(platform):
    cases = "tests/frameworks/accelerators/on_stand_in.py"
    output = processes.run("-m", "pytest", "-q", "--tb=short", cases, STAND_IN=platform)
    assert " passed" in output


def test_registered_platform_is_mapped_and_staged():
    processes.run_code("""
        import jax, numpy as np, pytest, xla_bridge as xb
        from tests.doubles import standin
        plugin = standin.StandIn("acme")
        plugin.register_with_jax()
        array = jax.device_put(np.arange(4.0), jax.devices()[2])
        with pytest.raises(xb.DeviceError, match="register_platform"):
            xb.to_numpy(array)
        xb.register_platform(xb.Platform("acme", device_type=40))
        assert xb.map_device(array.device, "dlpack") == (40, 5)
        assert xb.explain(array, "numpy")[0].action == "transfer"
        assert xb.to_numpy(array).tolist() == [0, 1, 2, 3]
        assert xb.to_jax(np.ones(2), device="acme:5").device == array.device
    """)
