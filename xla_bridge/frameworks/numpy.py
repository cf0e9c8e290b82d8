"""NumPy. Its own DLPack knows no `ml_dtypes`, so arrays are described and built directly."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from xla_bridge import _core
from xla_bridge._adapter import HOST, Adapter, Device, Source, StreamFor, Tenure
from xla_bridge._errors import InvalidTensorError

Array = npt.NDArray[Any]


def _find_dtype(name: str) -> np.dtype[Any] | None:
    scalar = (
        np.bool_ if name == "bool" else getattr(ml_dtypes, name, None) or getattr(np, name, None)
    )
    return None if scalar is None else np.dtype(scalar)


DTYPES = {name: dtype for name in _core.DTYPES if (dtype := _find_dtype(name)) is not None}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_HAS_VERSIONED_CAPSULES = np.lib.NumpyVersion(np.__version__) >= "2.1.0"


def dtype_name(dtype: np.dtype[Any]) -> str:
    return _NAMES.get(dtype) or (str(dtype) if dtype.names else dtype.name)


def _is_describable(array: Array) -> bool:
    """Whether DLPack, with its native byte order and strides in elements, fits `array`."""
    steps = zip(array.shape, array.strides, strict=True)
    return array.dtype.isnative and not any(n > 1 and step % array.itemsize for n, step in steps)


def as_tensor(array: Array) -> _core.Tensor:
    """Returns a view of `array`, or of a copy if DLPack cannot describe it."""
    if not _is_describable(array):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    info = _core.TensorInfo(
        array.ctypes.data,
        HOST,
        dtype_name(array.dtype),
        array.shape,
        [stride // array.itemsize for stride in array.strides],
        "writable" if array.flags.writeable else "read-only",
    )
    return _core.Tensor(info, array)


def as_array(tensor: _core.Tensor) -> Array:
    """Returns a view of a host tensor. If that is not writable, no flag can make the view so."""
    info = tensor.info
    dtype = DTYPES[info.dtype]
    strides = [stride * dtype.itemsize for stride in info.strides]
    offset = info.address - info.extent[0]
    return np.ndarray(info.shape, dtype, tensor, offset, strides)  # type: ignore[arg-type]


def _references_to_base(array: Array) -> int:
    return sys.getrefcount(array.base)


_ONLY_VIEW = _references_to_base(np.empty(1)[:])


class _NumpySource(Source):
    def __init__(self, adapter: Adapter, array: Array) -> None:
        # Making the info first refuses object and string dtypes by name.
        info = _core.TensorInfo(0, HOST, dtype_name(array.dtype), array.shape)
        if _is_describable(array):
            info = as_tensor(array).info
        else:
            self.facts = _core.UNRESOLVED
        super().__init__(adapter, array, info)

    def export(self, stream: int | None) -> _core.Tensor:
        return as_tensor(self.value)

    def alias(self) -> Array:
        return self.value.view(np.ndarray)  # type: ignore[no-any-return]

    def is_aliased(self, ledger: _core.LedgerSnapshot) -> bool:
        # Views of an array that owns its memory look like any other reference to it.
        array = self.value
        if super().is_aliased(ledger):
            return True
        if array.base is None:
            return not array.flags.owndata
        if _references_to_base(array) > _ONLY_VIEW:
            return True
        # Only if the base is an array do all views of this one refer to it.
        owner = array.base
        if not isinstance(owner, np.ndarray):
            return True
        return not (owner.flags.owndata or isinstance(owner.base, _core.Tensor))

    def retire(self) -> None:
        self.value.flags.writeable = False


def _peek(array: Array) -> Any:
    return array.__dlpack__(max_version=(1, 0)) if array.dtype.isbuiltin == 1 else None


class _Numpy(Adapter):
    name = "numpy"
    capabilities = _core.Capabilities(name, layouts="any", dtypes=DTYPES, honors_read_only=True)

    def owns(self, cls: type) -> bool:
        return issubclass(cls, np.ndarray)

    def peeker(self, cls: type) -> Callable[[Any], Any] | None:
        return _peek if cls in (np.ndarray, np.memmap) and _HAS_VERSIONED_CAPSULES else None

    def describe(self, value: Any, stream_for: StreamFor) -> Source:
        if type(value) is not np.ndarray and np.ma.is_masked(value):
            raise InvalidTensorError("its mask would be lost. Call .filled() first")
        return _NumpySource(self, value)

    def intakes(self) -> list[_core.Intake]:
        return [_core.Intake.of_tensors(as_array)]

    def adopt(self, tensor: _core.Tensor, tenure: Tenure, source: Source | None = None) -> Array:
        # A view of a hidden array, whose reference count then shows any further view.
        return as_array(tensor) if tenure == "loan" else as_array(tensor).view()

    def snapshot(self, host: _core.Tensor, dtype: str, device: Device) -> Array:
        _core.check_allocatable(host.info.nbytes)
        array = np.empty(host.info.shape, DTYPES[dtype])
        _core.copy_into(host, as_tensor(array))
        return array


ADAPTER = _Numpy()
