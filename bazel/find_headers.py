"""Prints the include directory of a package in this interpreter, without importing the package."""

import importlib.util
import sys
import sysconfig
from pathlib import Path

# Name in config.bzl -> (module that ships it, a header that must be there, what to install).
PACKAGES = {
    "dlpack": ("tvm_ffi", "dlpack/dlpack.h", "apache-tvm-ffi, with pip"),
    "nanobind": ("nanobind", "nanobind/nanobind.h", "nanobind, with pip"),
    "python": (None, "Python.h", "Python's development package (python3-dev)"),
}


def include_directory(module: str | None) -> Path | None:
    """Returns where `module` keeps its headers; None stands for Python itself."""
    if module is None:
        return Path(sysconfig.get_path("include"))
    spec = importlib.util.find_spec(module)
    return Path(spec.origin).parent / "include" if spec and spec.origin else None


def main(package: str) -> None:
    """Prints the directory, or exits with what to install."""
    module, header, remedy = PACKAGES[package]
    directory = include_directory(module)
    if directory is None or not (directory / header).is_file():
        sys.exit(f"{sys.executable} has no {header}. Install {remedy}.")
    print(directory)


if __name__ == "__main__":
    main(sys.argv[1])
