"""Running commands, alone or side by side."""

import contextlib
import contextvars
import fcntl
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import IO

ROOT = Path(__file__).resolve().parents[1]
CACHE = Path(os.environ.get("XLA_BRIDGE_CACHE") or ROOT / ".cache").resolve()
CORES = len(os.sched_getaffinity(0))

Word = str | Path

# Where this thread's output goes while stages run side by side; None is the terminal.
_log: contextvars.ContextVar[IO[str] | None] = contextvars.ContextVar("log", default=None)


class StepError(Exception):
    """A step failed, for a reason that needs no traceback."""


class UnsupportedMachineError(StepError):
    """A step needs a package that is not built for this processor."""


def say(message: str) -> None:
    """Reports progress."""
    print(message, file=_log.get() or sys.stderr, flush=True)


def run(
    *command: Word, env: Mapping[str, Word] | None = None, cwd: Path = ROOT, quiet: bool = False
) -> None:
    """Runs a command with `env` added. If `quiet`, its output is shown only on failure."""
    result = subprocess.run(
        command,
        cwd=cwd,
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE if quiet else _log.get(),
        stderr=subprocess.STDOUT if quiet else _log.get(),
        text=True,
        errors="replace",
        check=False,
    )
    if result.returncode:
        if quiet:
            say(result.stdout)
        raise StepError(f"status {result.returncode} from {shlex.join(map(str, command))}")


def output_of(*command: Word) -> str:
    """Returns what a command prints."""
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if result.returncode:
        raise StepError(result.stderr.strip())
    return result.stdout.strip()


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Keeps other threads, and other runs of ./dev, away from `directory`."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    with directory.with_name(f"{directory.name}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _run_stage(name: str, stage: Callable[[], object]) -> tuple[bool, str, str]:
    """Returns whether the stage failed, a line that says how it went, and its output."""
    start = time.monotonic()
    failed, verdict = False, "ok"
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        _log.set(log)
        try:
            stage()
        except UnsupportedMachineError as error:
            verdict = f"not run: {error}"
        except StepError as error:
            say(str(error))
            failed, verdict = True, "FAILED"
        log.seek(0)
        return failed, f"{name}: {verdict} ({time.monotonic() - start:.0f} s)", log.read()


def run_stages(stages: Mapping[str, Callable[[], object]], workers: int = CORES) -> None:
    """Runs every stage, even after a failure, and prints each one's output in one piece."""
    say(f"Running {', '.join(stages)}")
    failures = []
    with ThreadPoolExecutor(workers) as pool:
        names = {pool.submit(_run_stage, name, stage): name for name, stage in stages.items()}
        for future in as_completed(names):
            failed, verdict, output = future.result()
            say(f"{output}==> {verdict}")
            if failed:
                failures.append(names[future])
    if failures:
        raise StepError(f"failed: {', '.join(failures)}")
