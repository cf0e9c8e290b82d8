"""Builds and reads DLPack capsules with ctypes, independently of the extension."""

import ctypes as c

import numpy as np

from tests.tensors import aligned

READ_ONLY, IS_COPIED, PADDED = 1, 2, 4
Deleter = c.CFUNCTYPE(None, c.c_void_p)


class DLTensor(c.Structure):
    _fields_ = (
        ("data", c.c_void_p),
        ("device_type", c.c_int32),
        ("device_id", c.c_int32),
        ("ndim", c.c_int32),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("byte_offset", c.c_uint64),
    )


class Legacy(c.Structure):
    _fields_ = (("tensor", DLTensor), ("context", c.c_void_p), ("deleter", Deleter))


class Versioned(c.Structure):
    _fields_ = (
        ("major", c.c_uint32),
        ("minor", c.c_uint32),
        ("context", c.c_void_p),
        ("deleter", Deleter),
        ("flags", c.c_uint64),
        ("tensor", DLTensor),
    )


def _python_api(name, result, *arguments):
    return c.PYFUNCTYPE(result, *arguments)((name, c.pythonapi))


new_capsule = _python_api("PyCapsule_New", c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)
name_of = _python_api("PyCapsule_GetName", c.c_char_p, c.py_object)
_get_pointer = _python_api("PyCapsule_GetPointer", c.c_void_p, c.py_object, c.c_char_p)
_set_name = _python_api("PyCapsule_SetName", c.c_int, c.py_object, c.c_char_p)

# A consumer may call a deleter at any later time, so no producer is ever freed.
_producers = []


def read(capsule):
    """The struct inside a capsule, valid while the capsule lives."""
    name = name_of(capsule)
    return (Versioned if b"versioned" in name else Legacy).from_address(_get_pointer(capsule, name))


def consume(capsule):
    """Takes the struct as a consumer does, which must then call its deleter."""
    managed = read(capsule)
    _set_name(
        capsule, b"used_dltensor_versioned" if isinstance(managed, Versioned) else b"used_dltensor"
    )
    return managed


def _dims(values):
    return None if values is None else (c.c_int64 * len(values))(*values)


class Producer:
    """A float32 producer of which any field can be set, and which counts calls of its deleter."""

    def __init__(self, array=None, *, versioned=True, claims=None, has_deleter=True, **fields):
        self.array = (
            aligned(np.arange(12, dtype=np.float32).reshape(3, 4)) if array is None else array
        )
        self.deletions = 0
        self.streams = []
        self.managed = Versioned(major=fields.pop("major", 1), flags=fields.pop("flags", 0))
        if not versioned:
            self.managed = Legacy()
        if has_deleter:
            self.managed.deleter = Deleter(self._delete)
        shape = fields.pop("shape", self.array.shape)
        self._dims = _dims(shape), _dims(fields.pop("strides", None))
        tensor = self.managed.tensor
        tensor.shape, tensor.strides = self._dims
        defaults = {"data": self.array.ctypes.data, "device_type": 1, "code": 2, "bits": 32}
        for name, value in {**defaults, "lanes": 1, "ndim": len(shape or ()), **fields}.items():
            setattr(tensor, name, value)
        self._claims = claims or (tensor.device_type, tensor.device_id)
        self._name = b"dltensor_versioned" if versioned else b"dltensor"
        _producers.append(self)

    @property
    def live_exports(self):
        """A consumer may call `__dlpack__` again for another stream, and drop that capsule."""
        return len(self.streams) - self.deletions

    def _delete(self, _):
        self.deletions += 1

    def capsule(self):
        return new_capsule(c.addressof(self.managed), self._name, None)

    def __dlpack__(self, stream=None, max_version=None):
        self.streams.append(stream)
        return self.capsule()

    def __dlpack_device__(self):
        return self._claims


def call_on_native_thread(function, argument):
    """Calls a C function on a thread that Python has never seen."""
    libc = c.CDLL(None)
    thread = c.c_ulong()
    assert libc.pthread_create(c.byref(thread), None, function, c.c_void_p(argument)) == 0
    assert libc.pthread_join(thread, None) == 0


def allocate_by_exchange(cls, shape):
    """Makes a float32 instance of `cls` as a kernel library would, through its C exchange API."""
    table = _get_pointer(cls.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    # The functions follow a version and a pointer.
    allocate, _, to_object = (c.c_void_p * 3).from_address(table + 16)
    prototype, managed, result = Legacy().tensor, c.c_void_p(), c.py_object()
    prototype.device_type, prototype.code, prototype.bits, prototype.lanes = 1, 2, 32, 1
    prototype.ndim, prototype.shape = len(shape), (dims := _dims(shape))
    status = c.CFUNCTYPE(c.c_int, *[c.c_void_p] * 4)(allocate)
    assert status(c.addressof(prototype), c.addressof(managed), None, None) == 0, dims
    assert (
        c.PYFUNCTYPE(c.c_int, c.c_void_p, c.c_void_p)(to_object)(managed, c.addressof(result)) == 0
    )
    return result.value
