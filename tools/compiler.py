"""Builds the extension without Bazel, from the sources and flags in bazel/config.bzl."""

import functools
import hashlib
import os
import runpy
import shlex
import shutil
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from tools.process import CORES, ROOT, StepError, output_of, run

EXTENSION = "_core.abi3.so"

_CONFIG_FILE = ROOT / "bazel/config.bzl"
_CONFIG = runpy.run_path(str(_CONFIG_FILE))
COMPONENTS: dict[str, dict[str, list[str]]] = _CONFIG["COMPONENTS"]
_TOP: str = _CONFIG["EXTENSION_COMPONENT"]

# Returns the directory of a package's headers.
FindHeaders = Callable[[str], Path]


def _with_deps(component: str) -> list[str]:
    deps = COMPONENTS[component].get("deps", [])
    return sorted({component}.union(*map(_with_deps, deps)))


def _inherited(component: str, setting: str) -> list[str]:
    return [value for each in _with_deps(component) for value in COMPONENTS[each].get(setting, [])]


@functools.cache
def include_directory(python: Path, package: str) -> Path:
    """Returns where `python` has the headers of a package that bazel/config.bzl names."""
    return Path(output_of(python, ROOT / "bazel/find_headers.py", package))


def cxx() -> list[str]:
    """Returns the command that runs the C++ compiler."""
    command = shlex.split(os.environ.get("CXX") or "g++")
    if not shutil.which(command[0]):
        raise StepError(f"{command[0]} is not on PATH. Install it, or set CXX.")
    return command


def sources(component: str) -> list[Path]:
    """Returns the files that `component` compiles."""
    return sorted((ROOT / component).rglob("*.cc"))


def _flags(component: str, find_headers: FindHeaders) -> list[str]:
    flags = [*_CONFIG["COPTS"], *COMPONENTS[component].get("copts", []), "-iquote", "."]
    for package in _inherited(component, "headers"):
        flags += ["-isystem", str(find_headers(package))]
    return flags


def compile_flags(component: str, python: Path) -> list[str]:
    """Returns the flags for `component`, with headers from the packages that `python` has."""
    return _flags(component, functools.partial(include_directory, python))


def extension_headers() -> set[str]:
    """Returns the packages whose headers the extension includes."""
    return set(_inherited(_TOP, "headers"))


def extension_inputs() -> list[Path]:
    """Returns the checkout's files that the extension is built from."""
    directories = [ROOT / component for component in _with_deps(_TOP)]
    files = [path for directory in directories for path in directory.rglob("*")]
    return [_CONFIG_FILE, *(path for path in files if path.suffix in (".cc", ".h"))]


def content_hash(files: Iterable[Path]) -> str:
    """Returns a digest of the names and contents of some of the checkout's files."""
    digest = hashlib.sha256()
    for path in sorted(files):
        digest.update(os.fsencode(path.relative_to(ROOT)))
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def is_current(extension: Path) -> bool:
    """Returns whether `extension` is newer than everything that it is built from."""
    # A directory's own time shows that a file was removed.
    inputs = {each for path in extension_inputs() for each in (path, path.parent)}
    newest = max(path.stat().st_mtime for path in inputs)
    return extension.exists() and extension.stat().st_mtime > newest


def check_includes(find_headers: FindHeaders) -> None:
    """Fails if a header is missing, in a fraction of the time of a build."""
    for component in _with_deps(_TOP):
        run(*cxx(), *_flags(component, find_headers), "-M", *sources(component), quiet=True)


def build_extension(python: Path, output: Path) -> None:
    """Builds `output` with headers from the packages that `python` has."""
    build_with_headers(functools.partial(include_directory, python), output)


def build_with_headers(find_headers: FindHeaders, output: Path) -> None:
    """Compiles in parallel and links to `output`."""
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(CORES) as pool:
        jobs: dict[Path, Future[None]] = {}
        for component in _with_deps(_TOP):
            flags = _flags(component, find_headers)
            for source in sources(component):
                path = Path(scratch, f"{len(jobs)}.o")
                relative = source.relative_to(ROOT)
                jobs[path] = pool.submit(run, *cxx(), *flags, "-c", relative, "-o", path)
        for job in jobs.values():
            job.result()
        linkopts = [*_inherited(_TOP, "linkopts"), *_CONFIG["LINKOPTS"]]
        run(*cxx(), "-shared", "-o", output, *jobs, *linkopts)
