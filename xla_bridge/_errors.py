"""The exceptions. Each is also the built-in that callers of `jax.dlpack` already catch."""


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


class LoanError(BridgeError, TimeoutError):
    """`borrow` cannot get its memory back, or the memory was written while on loan."""

    __module__ = "xla_bridge"


class NotATensorError(BridgeError, TypeError, AttributeError):
    """The object is neither a DLPack producer nor a capsule."""

    __module__ = "xla_bridge"
