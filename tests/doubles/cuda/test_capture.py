"""What disturbs a stream capture, and what does not."""

from ctypes import byref, c_int, c_uint64, c_void_p

import pytest

from tests.doubles.cuda import driver_api as cu
from tests.doubles.cuda.driver_api import GLOBAL, RELAXED, THREAD_LOCAL

pytestmark = cu.simulated_only

NONE, ACTIVE, INVALIDATED = range(3)
ALLOWED = ("SUCCESS", "SUCCESS")
FORBIDDEN = ("STREAM_CAPTURE_UNSUPPORTED", "STREAM_CAPTURE_INVALIDATED")

# Each is given a stream and an event that have nothing to do with the capture.
UNSAFE_CALLS = {
    "cuEventQuery": lambda stream, event: [event],
    "cuEventSynchronize": lambda stream, event: [event],
    "cuStreamQuery": lambda stream, event: [stream],
    "cuStreamSynchronize": lambda stream, event: [stream],
    "cuMemAlloc_v2": lambda stream, event: [byref(c_void_p()), cu.WORD],
    "cuMemHostAlloc": lambda stream, event: [byref(c_void_p()), cu.WORD, 0],
}


def begin(mode=GLOBAL, *, blocking=False):
    stream = cu.new_stream(blocking=blocking)
    cu.call("cuStreamBeginCapture_v2", stream, mode)
    return stream


def end(stream):
    return cu.result_of("cuStreamEndCapture", stream, byref(c_void_p()))


def status(stream):
    value = c_int()
    cu.call("cuStreamIsCapturing", stream, byref(value))
    return value.value


def unsafe_call(name):
    stream = cu.new_stream()
    arguments = UNSAFE_CALLS[name](stream, cu.record(stream))
    return lambda: cu.result_of(name, *arguments)


def test_captured_work_runs_only_when_its_graph_is_launched():
    word, graph = cu.new_word(1), c_void_p()
    stream = begin()
    cu.write(word, 2, stream)
    assert status(stream) == ACTIVE
    cu.call("cuStreamEndCapture", stream, byref(graph))
    assert (status(stream), cu.read(word, stream)) == (NONE, 1)
    cu.call("cuGraphLaunch", cu.create("cuGraphInstantiateWithFlags", graph, c_uint64(0)), stream)
    assert cu.read(word, stream) == 2


@pytest.mark.parametrize("name", UNSAFE_CALLS)
@pytest.mark.parametrize("thread_mode", [GLOBAL, THREAD_LOCAL, RELAXED])
@pytest.mark.parametrize("mode", [GLOBAL, THREAD_LOCAL, RELAXED])
def test_another_threads_unsafe_call_disturbs_only_if_both_are_global(mode, thread_mode, name):
    disturb = unsafe_call(name)
    stream = begin(mode)
    outcome = cu.on_another_thread(disturb, thread_mode), end(stream)
    assert outcome == (FORBIDDEN if mode == thread_mode == GLOBAL else ALLOWED)


@pytest.mark.parametrize("name", UNSAFE_CALLS)
@pytest.mark.parametrize("thread_mode", [GLOBAL, THREAD_LOCAL, RELAXED])
@pytest.mark.parametrize("mode", [GLOBAL, THREAD_LOCAL, RELAXED])
def test_its_own_threads_unsafe_call_disturbs_unless_either_is_relaxed(mode, thread_mode, name):
    disturb = unsafe_call(name)
    stream = begin(mode)
    before = cu.set_thread_mode(thread_mode)
    outcome = disturb(), end(stream)
    assert cu.set_thread_mode(before) == thread_mode
    assert outcome == (ALLOWED if RELAXED in (mode, thread_mode) else FORBIDDEN)


def test_synchronizing_the_device_disturbs_from_any_thread_in_any_mode():
    stream = begin(RELAXED)
    result = cu.on_another_thread(lambda: cu.result_of("cuCtxSynchronize"), RELAXED)
    assert status(stream) == INVALIDATED
    assert (result, end(stream)) == FORBIDDEN


@pytest.mark.parametrize("name", ["cuStreamQuery", "cuStreamSynchronize"])
def test_observing_the_capturing_stream_disturbs_in_any_mode(name):
    stream = begin(RELAXED)
    result = cu.on_another_thread(lambda: cu.result_of(name, stream), RELAXED)
    assert (result, end(stream)) == FORBIDDEN


@pytest.mark.parametrize("name", ["cuEventQuery", "cuEventSynchronize"])
def test_observing_a_captured_event_disturbs_in_any_mode(name):
    stream = begin(RELAXED)
    result = cu.result_of(name, cu.record(stream))
    assert (result, end(stream)) == ("CAPTURED_EVENT", "STREAM_CAPTURE_INVALIDATED")


def test_a_capturing_stream_cannot_wait_for_an_event_from_outside():
    event = cu.record(cu.new_stream())
    stream = begin(RELAXED)
    result = cu.result_of("cuStreamWaitEvent", stream, event, 0)
    assert (result, end(stream)) == ("STREAM_CAPTURE_ISOLATION", "STREAM_CAPTURE_INVALIDATED")


def test_two_captures_cannot_merge():
    first, second = begin(), begin()
    result = cu.result_of("cuStreamWaitEvent", first, cu.record(second), 0)
    assert {end(first), end(second)} == {"STREAM_CAPTURE_INVALIDATED"}
    assert result == "STREAM_CAPTURE_MERGE"


@pytest.mark.parametrize(
    ("rejoins", "ends"), [(False, "STREAM_CAPTURE_UNJOINED"), (True, "SUCCESS")]
)
def test_a_stream_that_waits_for_a_captured_event_joins_the_capture(rejoins, ends):
    stream, other = begin(), cu.new_stream()
    cu.wait(other, stream)
    assert status(other) == ACTIVE
    if rejoins:
        cu.wait(stream, other)
    assert (end(stream), status(other)) == (ends, NONE)


def test_ordering_other_streams_disturbs_nothing():
    word, legacy = cu.new_word(1), c_void_p(1)
    stream, other = begin(), cu.new_stream()
    cu.write(word, 2, other)
    cu.wait(legacy, other)
    assert (status(legacy), end(stream), cu.read(word, legacy)) == (NONE, "SUCCESS", 2)


def test_asking_the_legacy_stream_during_a_blocking_streams_capture_fails_harmlessly():
    stream = begin(blocking=True)
    result = cu.result_of("cuStreamIsCapturing", None, byref(c_int()))
    assert (result, end(stream)) == ("STREAM_CAPTURE_IMPLICIT", "SUCCESS")


def test_using_the_legacy_stream_disturbs_a_blocking_streams_capture():
    stream = begin(RELAXED, blocking=True)
    result = cu.result_of("cuEventRecord", cu.create("cuEventCreate", 0), None)
    assert (result, end(stream)) == ("STREAM_CAPTURE_IMPLICIT", "STREAM_CAPTURE_INVALIDATED")


def test_only_a_relaxed_capture_ends_on_another_thread():
    relaxed, strict = begin(RELAXED), begin(GLOBAL)
    results = cu.on_another_thread(lambda: (end(relaxed), end(strict)))
    assert end(strict) == "STREAM_CAPTURE_INVALIDATED"
    assert results == ("SUCCESS", "STREAM_CAPTURE_WRONG_THREAD")
