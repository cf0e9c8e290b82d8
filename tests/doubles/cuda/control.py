"""What a test can ask of the simulated driver. Importing this module loads no library."""

import contextlib
import ctypes
import functools
import os
import threading


@functools.cache
def _driver():
    """Returns the simulated driver if this process runs on it, else None."""
    try:
        library = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None
    if not hasattr(library, "cudasim_delay"):
        return None
    library.cudasim_delay.argtypes = [ctypes.c_void_p, ctypes.c_int]
    library.cudasim_trace_stop.restype = ctypes.c_char_p
    return library


def _required_driver():
    if not is_simulated():
        raise RuntimeError("This needs the simulated CUDA driver. Run it with ./dev cuda.")
    return _driver()


def is_simulated() -> bool:
    """Returns whether this process runs on the simulated driver."""
    return _driver() is not None


def delay(stream: int, ms: int) -> None:
    """Keeps the stream with this handle busy for `ms` milliseconds, and returns at once.

    The default handles 0, 1 and 2 need a current context on this thread.
    """
    if error := _required_driver().cudasim_delay(stream, ms):
        raise RuntimeError(f"Cannot delay stream {stream:#x}: CUDA error {error}.")


@contextlib.contextmanager
def trace():
    """Yields a list that, after the block, has (is this thread, "callName notes") for each call.

    README.md lists the notes. Traces do not nest.
    """
    driver, calls = _required_driver(), []
    driver.cudasim_trace_start()
    try:
        yield calls
    finally:
        for line in driver.cudasim_trace_stop().decode().splitlines():
            thread, call = line.split(" ", 1)
            calls.append((int(thread) == threading.get_native_id(), call))
