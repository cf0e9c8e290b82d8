"""The tests in tests/threads, under ThreadSanitizer."""

from tools import cuda, environments
from tools.process import run_stages


def _test(target: str, *flags: str) -> None:
    environments.pinned_bazel().build("test", f"//tests/threads:{target}", "tsan", *flags)


def _test_streams() -> None:
    _test("streams_test", f"--test_env=LD_LIBRARY_PATH={cuda.built()}")


def check() -> None:
    """Runs the ledger's and the copy engine's tests, and those of streams on a simulated driver."""
    stages = {"ledger and copy": lambda: _test("all"), "streams": _test_streams}
    run_stages(stages, workers=1)  # Bazel runs one command at a time.
