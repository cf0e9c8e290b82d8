"""Streams, memory and the trace."""

import signal
import subprocess
import sys
from ctypes import addressof, byref, c_int, c_size_t, c_void_p

import pytest

from tests import processes
from tests.doubles.cuda import control
from tests.doubles.cuda import driver_api as cu

pytestmark = cu.simulated_only


def write_late(address, value, stream):
    control.delay(stream.value, cu.DELAY_MS)
    cu.write(address, value, stream)


@pytest.mark.parametrize(("waits", "expected"), [(False, 1), (True, 2)])
def test_a_race_goes_wrong_without_its_wait_and_right_with_it(waits, expected):
    writer, reader, word = cu.new_stream(), cu.new_stream(), cu.new_word(1)
    write_late(word, 2, writer)
    if waits:
        cu.wait(reader, writer)
    assert cu.read(word, reader) == expected


def test_a_wait_covers_only_the_work_before_its_event():
    writer, reader, word = cu.new_stream(), cu.new_stream(), cu.new_word(1)
    write_late(word, 2, writer)
    event = cu.record(writer)
    write_late(word, 3, writer)
    cu.call("cuStreamWaitEvent", reader, event, 0)
    cu.call("cuEventDestroy_v2", event)
    assert cu.read(word, reader) == 2


@pytest.mark.parametrize(("blocking", "expected"), [(False, 1), (True, 2)])
@pytest.mark.parametrize("legacy_writes", [False, True])
def test_the_legacy_stream_orders_with_blocking_streams_only(legacy_writes, blocking, expected):
    legacy, other, word = c_void_p(1), cu.new_stream(blocking=blocking), cu.new_word(1)
    writer, reader = (legacy, other) if legacy_writes else (other, legacy)
    write_late(word, 2, writer)
    assert cu.read(word, reader) == expected


@pytest.mark.parametrize("handle", [0, 1, 2])
def test_streams_and_events_are_not_ready_until_their_work_is_done(handle):
    stream = c_void_p(handle)
    control.delay(handle, cu.DELAY_MS)
    event = cu.record(stream)
    assert cu.result_of("cuStreamQuery", stream) == "NOT_READY"
    assert cu.result_of("cuEventQuery", event) == "NOT_READY"
    cu.call("cuEventSynchronize", event)
    assert cu.result_of("cuStreamQuery", stream) == "SUCCESS"
    assert cu.result_of("cuEventQuery", event) == "SUCCESS"


def test_an_event_is_recorded_only_on_its_own_device():
    event = cu.create("cuEventCreate", 0)
    cu.call("cuCtxPushCurrent_v2", cu.context(1))
    result = cu.result_of("cuEventRecord", event, cu.new_stream())
    assert cu.create("cuCtxPopCurrent_v2").value == cu.context(1).value
    assert result == "INVALID_HANDLE"
    assert cu.create("cuCtxGetCurrent").value == cu.context(0).value


def test_device_memory_faults_on_the_host():
    code = """
import ctypes, resource
from tests.doubles.cuda import driver_api as cu
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
cu.call("cuCtxSetCurrent", cu.context())
word = cu.new_word(7)
print(cu.read(word, None), flush=True)
print(ctypes.c_int.from_address(word.value).value)
"""
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=processes.ROOT, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (-signal.SIGSEGV, "7\n")


def test_an_allocation_is_known_from_any_of_its_addresses_until_it_is_freed():
    word, start, size = cu.new_word(0), c_void_p(), c_size_t()
    query = ("cuMemGetAddressRange_v2", byref(start), byref(size), c_void_p(word.value + 3))
    cu.call(*query)
    assert (start.value, size.value) == (word.value, 4)
    cu.call("cuMemFree_v2", word)
    assert cu.result_of(*query) == "NOT_FOUND"


@pytest.mark.parametrize(("memory", "uploaded"), [("pageable", 1), ("pinned", 2)])
def test_an_upload_reads_pageable_memory_at_once_and_pinned_memory_later(memory, uploaded):
    stream, word, source = cu.new_stream(), cu.new_word(0), c_int()
    if memory == "pinned":
        source = c_int.from_address(cu.create("cuMemHostAlloc", cu.WORD, 0).value)
    source.value = 1
    control.delay(stream.value, cu.DELAY_MS)
    with control.trace() as calls:
        cu.call("cuMemcpyHtoDAsync_v2", word, byref(source), cu.WORD, stream)
    source.value = 2
    assert cu.read(word, stream) == uploaded
    (line,) = (text for is_this_thread, text in calls if is_this_thread)
    assert line.startswith(f"cuMemcpyHtoDAsync_v2 H2D 4 {memory} {addressof(source):#x} dev0.s")


def test_the_trace_says_which_thread_called_and_whether_it_waited():
    stream = cu.new_stream()
    control.delay(stream.value, cu.DELAY_MS)
    with control.trace() as calls:
        cu.on_another_thread(lambda: cu.call("cuStreamSynchronize", stream))
        cu.call("cuStreamSynchronize", stream)
    waits = [(here, " BLOCKED" in text) for here, text in calls if "cuStreamSynchronize" in text]
    assert waits == [(False, True), (True, False)]


def test_a_call_that_is_not_simulated_fails():
    assert cu.result_of("cuIpcCloseMemHandle", None) == "NOT_SUPPORTED"


def test_a_process_without_the_preloaded_driver_is_not_simulated():
    code = "from tests.doubles.cuda import control; print(control.is_simulated())"
    assert processes.run_code(code, LD_PRELOAD="") == "False\n"
