"""What ./dev package runs in a new venv, on the package that it has just installed there."""

import importlib.metadata
import importlib.util
import platform
import sys
from pathlib import Path

import jax
import numpy as np

import xla_bridge as xb

package = Path(xb.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert importlib.util.find_spec("torch") is None

values = np.arange(12, dtype=np.float32).reshape(3, 4)
array = xb.to_jax(values[:, ::-1])
assert isinstance(array, jax.Array)
doubled = array * 2
back = xb.to_numpy(doubled, copy=False)
np.testing.assert_array_equal(back, values[:, ::-1] * 2)
assert back.ctypes.data == doubled.unsafe_buffer_pointer()

# An error of the C++ core arrives as its own class, whichever C++ library the build linked.
try:
    xb.to_jax(values[:, ::-1], copy=False)
except xb.CopyRequiredError as error:
    assert "strides" in str(error), error
else:
    raise AssertionError("reversed columns were shared")

assert (package / "py.typed").is_file()
assert (package / "_core.pyi").is_file()
distribution = importlib.metadata.distribution("xla-bridge")
assert distribution.version == xb.__version__
assert distribution.metadata["License-Expression"] == "MIT"
assert "the xla-bridge authors" in distribution.read_text("licenses/LICENSE")
assert "torch" in distribution.metadata.get_all("Provides-Extra")

print(f"Python {platform.python_version()}, jax {jax.__version__}: handed off and back")
