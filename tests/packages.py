"""Packages that only some of the test environments have."""

import importlib.util
import os

import pytest


def needs(package):
    """Skips where `package` is absent, unless XLA_BRIDGE_REQUIRE says that it must be there."""
    required = package in os.environ.get("XLA_BRIDGE_REQUIRE", "").split(",")
    absent = not required and importlib.util.find_spec(package) is None
    return pytest.mark.skipif(absent, reason=f"{package} is tested in another environment")


class _LazyModule:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_"):  # pytest inspects every global of a test module.
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


def lazy(module):
    """Stands for `module`, which is imported only when a test that was not skipped uses it."""
    return _LazyModule(module)
