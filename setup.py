"""Builds the extension with Bazel if a suitable one is on PATH, else with the compiler alone.

Set XLA_BRIDGE_BUILD to "bazel" or "compiler" to choose.
"""

import os
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, OptionError

# Build front ends do not put the source tree on the path.
sys.path.insert(0, str(Path(__file__).resolve().parent))

from tools import bazel, compiler
from tools.process import StepError


def choose_bazel() -> Path | None:
    """Returns the Bazel to build with, or None for the compiler."""
    route = os.environ.get("XLA_BRIDGE_BUILD", "")
    if route not in ("", "bazel", "compiler"):
        raise OptionError(f"XLA_BRIDGE_BUILD is {route!r}; use 'bazel' or 'compiler'")
    found = None if route == "compiler" else bazel.on_path()
    if found is None:
        if route == "bazel":
            raise OptionError("XLA_BRIDGE_BUILD is 'bazel', but no working bazel is on PATH")
        return None
    program, version = found
    # Other major versions lack WORKSPACE support, or calls that our rules make.
    suitable = version.split(".")[0] == bazel.VERSION.split(".")[0]
    return program if suitable or route == "bazel" else None


class BuildExtension(build_ext):
    """Hands the build to Bazel or the compiler, which both read bazel/config.bzl."""

    def build_extension(self, ext: Extension) -> None:
        """Builds `ext` where setuptools expects it."""
        output = Path(self.get_ext_fullpath(ext.name)).resolve()
        output.parent.mkdir(parents=True, exist_ok=True)
        python = Path(sys.executable)
        program = choose_bazel()
        print(f"building {ext.name} with {program or 'the compiler'}", flush=True)
        try:
            if program is None:
                compiler.build_extension(python, output)
            else:
                with tempfile.TemporaryDirectory() as scratch:
                    # --batch leaves no server behind.
                    once = bazel.Bazel(program, python, Path(scratch), ("--batch",))
                    once.build_extension(output)
        except StepError as error:
            raise CompileError(str(error)) from None


setup(
    ext_modules=[Extension("xla_bridge._core", sources=[], py_limited_api=True)],
    cmdclass={"build_ext": BuildExtension},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
