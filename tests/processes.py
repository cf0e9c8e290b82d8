"""Runs code in a fresh interpreter, for what concerns a whole process."""

import os
import pathlib
import subprocess
import sys
import textwrap

ROOT = pathlib.Path(__file__).parent.parent


def run(*arguments, timeout=240, **environment):
    """Returns the output of a Python process, which must exit cleanly."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
        check=False,
    )
    assert done.returncode == 0, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def run_code(code, **options):
    return run("-c", textwrap.dedent(code), **options)
