"""Prints the include directory of a package in this interpreter, without importing the package."""

import importlib.util
import os
import sys
import sysconfig
from pathlib import Path


def in_module(module: str) -> Path | None:
    """Returns where a Python package keeps its headers, if it is installed."""
    spec = importlib.util.find_spec(module)
    return Path(spec.origin).parent / "include" if spec and spec.origin else None


# Package -> (its directory, a header that must be there, what to install).
PACKAGES = {
    "dlpack": (in_module("tvm_ffi"), "dlpack/dlpack.h", "apache-tvm-ffi, with pip"),
    "doctest": (
        Path(os.environ.get("XLA_BRIDGE_DOCTEST") or sys.base_prefix, "include/doctest"),
        "doctest.h",
        "doctest from conda-forge, and set XLA_BRIDGE_DOCTEST to its prefix",
    ),
    "nanobind": (in_module("nanobind"), "nanobind/nanobind.h", "nanobind, with pip"),
    "python": (
        Path(sysconfig.get_path("include")),
        "Python.h",
        "Python's development package (python3-dev)",
    ),
}


def main(package: str) -> None:
    """Prints the directory, or exits with what to install."""
    directory, header, remedy = PACKAGES[package]
    if directory is None or not (directory / header).is_file():
        sys.exit(f"{sys.executable} has no {header}. Install {remedy}.")
    print(directory)


if __name__ == "__main__":
    main(sys.argv[1])
