"""Builds and drives the stand-in accelerator plugin, which poses as ROCm, oneAPI or a TPU.

It forwards to the real CPU plugin, and differs from it as an accelerator does: it has another
platform name and shuffled hardware ids, its device pointers fault on the host, it has streams, it
runs work in order, and it releases a view while work on it is still queued. standin.h lists
what else it has of XLA's GPU client. It never poses as CUDA, whose streams go to the real driver.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import pathlib
import platform as machine
import re
import shutil
import subprocess
import tempfile

import pytest

DEVICE_BIT = 1 << 62
# With a gap, as when a process sees only some of the machine's devices.
HARDWARE_IDS = (2, 0, 5, 1)
DEVICE_TYPES = {"rocm": 10, "oneapi": 14, "tpu": 19}
PINNED_TYPES = {"rocm": 11, "tpu": 20}
UNIMPLEMENTED, INTERNAL = 12, 13

needs_cpu_plugin = pytest.mark.skipif(
    machine.machine() != "x86_64", reason="the CPU PJRT plugin is built only for x86-64"
)

_HEADER = pathlib.Path(__file__).with_suffix(".h")
_SOURCES = sorted(_HEADER.parent.glob("standin*.cc"))


def _cpu_plugin_directory():
    return pathlib.Path(importlib.util.find_spec("xla_plugins.xla_cpu_pjrt").origin).parent


@functools.cache
def _build():
    code = b"".join(path.read_bytes() for path in (_HEADER, *_SOURCES))
    digest = hashlib.sha256(code).hexdigest()[:12]
    directory = pathlib.Path(tempfile.gettempdir(), f"xla-bridge-stand-in-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    library = directory / f"{digest}.so"
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fpermissive", "-fvisibility=hidden"]
        include = ["-isystem", _cpu_plugin_directory() / "include", "-iquote", _HEADER.parents[2]]
        command = [os.environ.get("CXX", "g++"), *flags, *include, *_SOURCES, "-o", partial, "-ldl"]
        subprocess.run(command, check=True, env={"PATH": os.environ["PATH"]})
        partial.replace(library)
    return library


@functools.cache
def _call_names():
    header = (_cpu_plugin_directory() / "include/pjrt_c_api.h").read_text()
    return re.findall(r"^\s+_PJRT_API_STRUCT_FIELD\(\s*(\w+)\)", header, re.MULTILINE)


def streams_of(hardware_id):
    """The four streams, given out in turn, on which producers are asked to make memory ready."""
    first = 0x1000 + 4 * hardware_id
    return tuple(range(first, first + 4))


class StandIn:
    """One platform. `path` is a PJRT plugin, with a state of its own."""

    def __init__(self, platform, hardware_ids=HARDWARE_IDS):
        assert platform != "cuda", "the CUDA driver would be handed the stand-in's made-up streams"
        self.platform = platform
        self._directory = tempfile.TemporaryDirectory()
        self.path = shutil.copy(_build(), pathlib.Path(self._directory.name, f"{platform}.so"))
        self._library = ctypes.CDLL(self.path)
        self._library.StandInTakeLog.restype = ctypes.c_char_p
        self._library.StandInStart.restype = ctypes.c_bool
        cpu = os.fsencode(_cpu_plugin_directory() / "xla_cpu_pjrt.so")
        ids = (ctypes.c_int * len(hardware_ids))(*hardware_ids)
        assert self._library.StandInStart(cpu, platform.encode(), ids, len(ids))
        self.set_tiled(platform == "tpu")

    def set_tiled(self, tiled):
        """Whether PJRT_Buffer_GetMemoryLayout says that device memory is tiled."""
        self._library.StandInSetTiled(tiled)

    def take_log(self):
        """What happened since the last call, in order.

        An entry is ("view", stream, address), ("wait", stream), or ("call", "PJRT_...").
        """
        log = []
        for line in self._library.StandInTakeLog().decode().splitlines():
            what, first, second = line.split()
            if what == "call":
                log.append((what, _call_names()[int(first)]))
            else:
                log.append((what, int(first), int(second))[: 3 if what == "view" else 2])
        return log

    @property
    def live_errors(self):
        """How many PJRT_Errors were returned and not yet destroyed."""
        return self._library.StandInLiveErrors()

    @contextlib.contextmanager
    def failing(self, call, code=INTERNAL, after=0):
        """Makes `call` fail once it has succeeded `after` times."""
        index = ctypes.c_size_t(_call_names().index(call))
        self._library.StandInFail(index, code, after)
        try:
            yield
        finally:
            self._library.StandInFail(index, 0, 0)

    def register_with_jax(self):
        """Makes it JAX's default backend, beside the CPU. JAX must not have started one yet."""
        import jax
        from jax._src import xla_bridge

        # This replaces JAX's own factory, which for "tpu" would look for libtpu.
        xla_bridge.register_plugin(self.platform, library_path=str(self.path))
        jax.config.update("jax_platforms", f"{self.platform},cpu")
