"""Packages that only some of the test environments have."""

import importlib.util
import os

import pytest


def needs(package):
    """Skips where `package` is absent, unless XLA_BRIDGE_REQUIRE says that it must be there."""
    required = package in os.environ.get("XLA_BRIDGE_REQUIRE", "").split(",")
    absent = not required and importlib.util.find_spec(package) is None
    return pytest.mark.skipif(absent, reason=f"{package} is tested in another environment")
