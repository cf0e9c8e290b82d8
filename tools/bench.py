"""The benchmarks, each suite in a process of its own and in the environment that has its peers."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tools import cuda, environments, matrix
from tools.process import ROOT, UnsupportedMachineError, Word, say

# Module in benchmarks/ -> environment.
SUITES = {
    "sharing": "main",
    "routes": "main",
    "copies": "main",
    "snapshots": "newest",
    "loading": "main",
    "donation": "main",
    "history": "main",
    "pipelines": "main",
    "shards": "main",
    "torch_xla": "oldest",
    "calls": "main",
    "wrap_jax": "main",
    "memory": "main",
    "simulated_gpu": "cuda",
}


def _run_suite(suite: str, figures: Path) -> None:
    home = environments.prefix(SUITES[suite])
    arguments: list[Word] = ["-m", "benchmarks", suite, "--append", figures]
    if SUITES[suite] == "cuda":
        cuda.run_python(*arguments)
        return
    variables: dict[str, Word] = {
        "JAX_NUM_CPU_DEVICES": "8" if suite in ("shards", "pipelines", "memory") else "1",
        "LD_LIBRARY_PATH": home / "lib",  # For torch_xla's libpython.
        "PATH": f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}",  # wrap-torch2jax runs ninja.
    }
    matrix.run_python(SUITES[suite], *arguments, variables=variables)


def run_suites(suites: Sequence[str], *, write_docs: bool) -> None:
    """Runs `suites` one after another, since they would disturb each other."""
    with tempfile.NamedTemporaryFile() as file:
        for suite in suites:
            try:
                _run_suite(suite, Path(file.name))
            except UnsupportedMachineError as error:
                say(f"Skipping {suite}: {error}")
        docs = [ROOT / "docs"] if write_docs else []
        matrix.run_python("main", "-m", "benchmarks.report", file.name, *docs)
