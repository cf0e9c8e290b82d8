from ctypes import byref, c_void_p

import pytest

from tests.doubles.cuda import driver_api


@pytest.fixture(autouse=True)
def first_device():
    """Makes device 0 current, and leaves it idle for the next test."""
    driver_api.call("cuCtxPushCurrent_v2", driver_api.context())
    yield
    driver_api.call("cuCtxSynchronize")
    driver_api.call("cuCtxPopCurrent_v2", byref(c_void_p()))
