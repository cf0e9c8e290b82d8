"""The exceptions. Each is also the built-in that callers of `jax.dlpack` already catch.

Below the executor, one is raised with a clause that has the cause and the way out. The executor
puts that into a sentence about the leaf, and records the leaf's path as `_path`.
"""

from xla_bridge import _core


class BridgeError(Exception):
    """The base of every error that xla-bridge raises about a tensor."""

    __module__ = "xla_bridge"


class CopyRequiredError(BridgeError, BufferError, ValueError):
    """`copy=False` was given, and the memory cannot be shared."""

    __module__ = "xla_bridge"


class NarrowingError(BridgeError, OverflowError):
    """Narrowing 64-bit data for JAX would change a value, or was forbidden."""

    __module__ = "xla_bridge"


class DeviceError(BridgeError, BufferError, TypeError):
    """The target has no such device."""

    __module__ = "xla_bridge"


class InvalidTensorError(BridgeError, BufferError):
    """The tensor is malformed or spent, or the target cannot express it."""

    __module__ = "xla_bridge"


class ShardingError(InvalidTensorError, ValueError):
    """A tensor does not fit a sharding. It is a `ValueError` too, as JAX's own is."""

    __module__ = "xla_bridge"


class LoanError(BridgeError, TimeoutError):
    """`borrow` cannot get its memory back, or the memory was written while on loan."""

    __module__ = "xla_bridge"


class NotATensorError(BridgeError, TypeError, AttributeError):
    """The object is neither a DLPack producer nor a capsule."""

    __module__ = "xla_bridge"


# The extension raises these too, and imports no module of ours.
_RAISED_NATIVELY: list[type[Exception]] = [BridgeError, *BridgeError.__subclasses__()]
_core.ERROR_CLASSES.update({cls.__name__: cls for cls in _RAISED_NATIVELY})
