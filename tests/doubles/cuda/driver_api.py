"""The driver's C API through ctypes, so that its own tests need no framework."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p

import pytest

from tests.doubles.cuda import control

# ./dev cuda sets this, so that a driver which fails to load cannot pass by skipping its tests.
_REQUIRED = "cudasim" in os.environ.get("XLA_BRIDGE_REQUIRE", "").split(",")
simulated_only = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (_REQUIRED or control.is_simulated()), reason="runs under ./dev cuda"),
]

# Long enough that a busy machine still makes a few calls before it ends.
DELAY_MS = 400
GLOBAL, THREAD_LOCAL, RELAXED = range(3)
WORD = c_size_t(4)


def result_of(name, *arguments):
    """Returns the name of the call's result, without CUDA_ or CUDA_ERROR_."""
    driver, text = ctypes.CDLL("libcuda.so.1"), c_char_p()
    driver.cuGetErrorName(getattr(driver, name)(*arguments), byref(text))
    return text.value.decode().removeprefix("CUDA_").removeprefix("ERROR_")


def call(name, *arguments):
    assert result_of(name, *arguments) == "SUCCESS"


def create(name, *arguments):
    """Returns the handle that the call writes to its first argument."""
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


def context(device=0):
    return create("cuDevicePrimaryCtxRetain", device)


def new_stream(*, blocking=False):
    return create("cuStreamCreate", 0 if blocking else 1)


def record(stream):
    event = create("cuEventCreate", 0)
    call("cuEventRecord", event, stream)
    return event


def wait(waiter, stream):
    call("cuStreamWaitEvent", waiter, record(stream), 0)


def new_word(value):
    """Returns the address of four bytes on the device."""
    address = create("cuMemAlloc_v2", WORD)
    call("cuMemcpyHtoD_v2", address, byref(c_int(value)), WORD)
    return address


def write(address, value, stream):
    call("cuMemsetD32Async", address, value, c_size_t(1), stream)


def read(address, stream):
    value = c_int()
    call("cuMemcpyDtoHAsync_v2", byref(value), address, WORD, stream)
    return value.value


def set_thread_mode(mode):
    """Returns the capture mode that this thread had."""
    exchanged = c_int(mode)
    call("cuThreadExchangeStreamCaptureMode", byref(exchanged))
    return exchanged.value


def on_another_thread(function, mode=GLOBAL):
    def run():
        call("cuCtxSetCurrent", context())
        set_thread_mode(mode)
        return function()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()
