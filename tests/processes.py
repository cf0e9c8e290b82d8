"""Runs code in a fresh interpreter, for what concerns a whole process."""

import os
import pathlib
import subprocess
import sys
import tempfile
import textwrap
from xml.etree import ElementTree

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


def run_cases(path, *, may_skip=(), **environment):
    """Runs pytest on `path`. Some case must pass, and a skip must give a reason in `may_skip`."""
    with tempfile.NamedTemporaryFile() as report:
        run("-m", "pytest", "-q", "--tb=short", f"--junitxml={report.name}", path, **environment)
        cases = list(ElementTree.parse(report.name).iter("testcase"))
    skips = [
        (case.get("name"), skip.get("message")) for case in cases for skip in case.iter("skipped")
    ]
    unexpected = [(name, reason) for name, reason in skips if reason not in may_skip]
    assert not unexpected, f"{path} skipped {unexpected}"
    assert len(skips) < len(cases), f"{path} ran no case"
