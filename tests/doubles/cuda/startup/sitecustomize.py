"""Adapts JAX and torch to the simulated driver, as each of them is imported.

./dev cuda puts this folder on PYTHONPATH, so Python runs this file first, in subprocesses too.
"""

import importlib.util
import sys


def _show_jax_a_gpu(hardware_utils):
    # JAX skips CUDA, silently, unless /dev/nvidia0 exists.
    hardware_utils.has_visible_nvidia_gpu = lambda: True


def _add_torch_operations(_torch):
    importlib.import_module("cudasim_torch_operations")


_PATCHES = {"jax._src.hardware_utils": _show_jax_a_gpu, "torch": _add_torch_operations}


class _PatchingFinder:
    """Finds a module as the other finders do, and patches it once it has run."""

    def find_spec(self, name, path=None, target=None):
        if name not in _PATCHES:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            _PATCHES[name](module)

        spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, _PatchingFinder())
