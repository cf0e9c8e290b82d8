"""Installs the checkout's HEAD in each way that a user can, and runs a hand-off on the result."""

import functools
import os
import shlex
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from tools import environments
from tools.compiler import cxx
from tools.process import ROOT, Word, run, run_stages, say

# Environment -> what it installs. Every form, and every Python's headers, for three compiles.
_QUICK = {
    "python3.13": ("wheel", "git"),
    "python3.12": ("wheel", "sdist"),
    "python3.11": ("wheel",),
}
_FULL = dict.fromkeys(_QUICK, ("wheel", "sdist", "git"))


def _unoptimized() -> str:
    """Returns a CXX whose last flag is -O0. The matrix tests optimized wheels."""
    return shlex.join(["sh", "-c", 'exec "$@" -O0', "sh", *cxx()])


def _build(scratch: Path, variables: Mapping[str, Word]) -> dict[str, Word]:
    """Returns what to give pip for each form. The wheel is built from the sdist."""
    clone, dist = scratch / "clone", scratch / "dist"
    run("git", "clone", ROOT, clone, quiet=True)
    python = environments.python("build")
    run(python, "-I", "-m", "build", "--outdir", dist, clone, env=variables, quiet=True)
    (sdist,) = dist.glob("*.tar.gz")
    (wheel,) = dist.glob("*-cp311-abi3-*.whl")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}"}


def _try_each(
    environment: str, requirements: Sequence[Word], scratch: Path, variables: Mapping[str, Word]
) -> None:
    """Installs each in turn into one new venv, which gets only the declared dependencies."""
    call = functools.partial(run, env=variables, cwd=scratch, quiet=True)
    call(environments.python(environment), "-I", "-m", "venv", scratch / environment)
    programs = scratch / environment / "bin"
    pip = (programs / "python", "-I", "-m", "pip")
    for requirement in requirements:
        call(*pip, "install", "--no-compile", requirement)
        call(programs / "python", "-I", ROOT / "tests/after_install.py", quiet=False)
        call(programs / "xla-bridge", "--help")
        say(f"  installed from {requirement}")
        call(*pip, "uninstall", "--yes", "xla-bridge")


def check(*, full: bool) -> None:
    """Tries every form on some Python; if `full`, on every Python and with the real flags."""
    variables = {
        "XLA_BRIDGE_BUILD": "compiler",
        "JAX_PLATFORMS": "cpu",
        "PJRT_DEVICE": "CPU",
        "PYTHONPATH": "",
        "CXX": os.environ.get("CXX", "") if full else _unoptimized(),
    }
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        say("Building an sdist of HEAD, and a wheel from that")
        built = _build(scratch, variables)
        run_stages(
            {
                name: functools.partial(
                    _try_each, name, [built[form] for form in forms], scratch, variables
                )
                for name, forms in (_FULL if full else _QUICK).items()
            }
        )
