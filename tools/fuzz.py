"""Builds the targets in tests/fuzz with libFuzzer, ASan and UBSan, and runs them."""

import functools
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools import compiler, environments
from tools.process import CACHE, CORES, ROOT, StepError, locked, run, run_stages, say

# tests/fuzz/NAME_fuzzer.cc -> how many inputs the short run tries.
TARGETS = {"copy": 10_000, "tensor": 100_000, "planner": 50_000, "signature": 10_000}
# The protobuf reader and what it links to. The rest of plugin/pjrt would only take time to compile.
_READER_SOURCES = (
    "pjrt/signature.cc",
    "pjrt/element_type.cc",
    "pjrt/layout.cc",
    "pjrt/plugin.cc",
    "streams/driver.cc",
    "streams/stream.cc",
)

_FLAGS = (
    "-gline-tables-only",
    "-fsanitize=fuzzer,address,undefined",
    "-fno-sanitize-recover=all",
    # No branch tests for a magic number, and tracing each comparison is most of a run's time.
    "-fno-sanitize-coverage=trace-cmp",
)


def _build(directory: Path, optimization: str) -> None:
    clang = environments.prefix("fuzz") / "bin/clang++"
    flags = [*compiler.compile_flags("plugin/copy", environments.python("build")), *_FLAGS]
    flags.append(optimization)

    def compile_one(source: Path) -> Path:
        output = directory / f"{source.parent.name}_{source.stem}.o"
        run(clang, *flags, "-c", source.relative_to(ROOT), "-o", output)
        return output

    def link(name: str) -> None:
        main = compile_one(ROOT / f"tests/fuzz/{name}_fuzzer.cc")
        # Its own libstdc++ may be newer than the machine's.
        run(clang, *_FLAGS, "-static-libstdc++", main, *library, "-o", directory / name)

    sources = [*compiler.sources("plugin/copy"), *compiler.sources("plugin/dlpack")]
    sources += [ROOT / "plugin" / name for name in _READER_SOURCES]
    with ThreadPoolExecutor(CORES) as pool:
        library = list(pool.map(compile_one, sources))
        list(pool.map(link, TARGETS))


def _fuzz(program: Path, seconds: int | None) -> None:
    kept = CACHE / "fuzz" / program.name
    (kept / "corpus").mkdir(parents=True, exist_ok=True)
    if seconds is None:
        options = ["-seed=1", f"-runs={TARGETS[program.name]}"]
    else:
        options = [f"-max_total_time={seconds}", str(kept / "corpus")]
    # Targets read their fields off the input, so a short one leaves most of them zero.
    options += ["-len_control=0", "-max_len=512", "-timeout=60", f"-artifact_prefix={kept}/"]
    log = kept / "log"
    try:
        run("sh", "-c", '"$@" 2>"$0"', log, program, *options)
    except StepError:
        say(re.sub(r"(?m)^(#\d+\t|\tNEW_FUNC).*\n", "", log.read_text(errors="replace")))
        raise StepError(f"To try that input again: {program} INPUT") from None
    say(re.findall(r"(?m)^#\d+\tDONE .*", log.read_text(errors="replace"))[-1])


def fuzz(seconds: int | None) -> None:
    """Runs each target for `seconds` on a corpus that is kept, or else briefly from a seed."""
    directory = CACHE / "fuzz/bin"
    with locked(directory):
        directory.mkdir(exist_ok=True)
        say("Building the fuzz targets")
        # Optimizing the instrumented kernels takes longer than the short run does.
        _build(directory, "-O0" if seconds is None else "-O1")
        run_stages({name: functools.partial(_fuzz, directory / name, seconds) for name in TARGETS})
