"""The DLPack protocol itself: capsules in and out, and a tensor for any consumer."""

from __future__ import annotations

import functools
from typing import Any

from xla_bridge import _core, _trees, frameworks
from xla_bridge._adapter import device_caches
from xla_bridge._api import Narrow
from xla_bridge._errors import NotATensorError
from xla_bridge._handoff import HandOff
from xla_bridge._routes import Route, route_to
from xla_bridge._uncompiled import breaks_graph
from xla_bridge.frameworks._exports import Export, ExportedTensors, Exports, LaterConsumers


class Tensor:
    """A tensor in no framework, which any `from_dlpack` takes any number of times.

    `export` makes one. It keeps its memory alive, and so does each consumer.
    """

    __module__ = "xla_bridge"
    __slots__ = ("__weakref__", "_export")
    _export: Export

    def __init__(self) -> None:
        raise TypeError("Call xla_bridge.export to make a Tensor.")

    @property
    def shape(self) -> tuple[int, ...]:
        return self._export.tensor.info.shape

    @property
    def strides(self) -> tuple[int, ...]:
        """In elements."""
        return self._export.tensor.info.strides

    @property
    def dtype(self) -> str:
        """The name that NumPy, JAX and torch give it, such as "bfloat16"."""
        return self._export.tensor.info.dtype

    @property
    def device(self) -> tuple[int, int]:
        """DLPack's device type and the hardware id."""
        return self._export.tensor.info.device

    @property
    def data_ptr(self) -> int:
        """The address of the first element, or 0 if there is none."""
        return self._export.tensor.info.address

    @property
    def readonly(self) -> bool:
        return self._export.tensor.info.access != "writable"

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device

    def __dlpack__(
        self,
        stream: int | None = None,
        *,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        target = Exports(stream, max_version)
        if dl_device in (None, self.device) and target.takes(self._export, _core.Request(copy)):
            is_copy = self._export.is_copy and copy is None
            return target.capsule(self._export._replace(is_copy=is_copy))
        return to_dlpack(self, stream, max_version=max_version, dl_device=dl_device, copy=copy)

    def __repr__(self) -> str:
        return (
            f"xla_bridge.Tensor(shape={self.shape}, dtype={self.dtype}, "
            f"device={_core.device_name(self.device)}{', read-only' if self.readonly else ''})"
        )


frameworks.add_source(ExportedTensors(Tensor, lambda tensor: tensor._export))


def _check_tensor(x: Any) -> None:
    if frameworks.owner_of(x) is None:
        raise NotATensorError(
            f"Expected a DLPack capsule, or an object with __dlpack__ and __dlpack_device__ "
            f"methods, got {type(x).__name__}."
        )


@functools.cache
def _import_route() -> Route:
    return route_to(frameworks.named("jax").variant(keeps_own=False, guards_lenders=False))


device_caches.append(_import_route.cache_clear)


def import_to_jax(x: Any, device: Any, copy: bool | None, narrow: Narrow) -> Any:
    if not _trees.TYPES.has_type_of(x):
        _check_tensor(x)
    route = _import_route()
    if device is None:
        return route(x, None, copy, False, "K", narrow)
    from xla_bridge.frameworks.jax import stock

    return stock.import_to(device, lambda place: route(x, place, copy, False, "K", narrow))


@breaks_graph
def from_dlpack(x: Any, device: Any = None, copy: bool | None = None) -> Any:
    """Returns a `jax.Array` of one DLPack producer or capsule, as `to_jax` does.

        array = xb.from_dlpack(tensor)

    Like `jax.dlpack.from_dlpack`, and unlike `to_jax`, it lets a donating `jit` on a GPU overwrite
    the memory of `x`.

    Raises:
        NotATensorError: `x` is neither. An exception from `x.__dlpack__` passes through.
    """
    return import_to_jax(x, device, copy, "check")


def _plan(x: Any, target: Exports, device: Any, copy: bool | None, donate: bool) -> HandOff:
    request = _core.Request(copy, donate)
    _check_tensor(x)
    return HandOff(target, _trees.flatten(x), [x], [0], device, request)


@breaks_graph
def to_dlpack(
    x: Any,
    stream: int | None = None,
    *,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
    donate: bool = False,
) -> Any:
    """Returns a DLPack capsule of one tensor from any framework.

        tensor = torch.from_dlpack(xb.to_dlpack(array))

    Args:
        x: The tensor.
        stream: The consumer's stream, by the rules of the array API standard.
        max_version: From (1, 0) on, the capsule is versioned, and its flags say whether it is
            read-only or a copy.
        dl_device: Where the consumer wants the memory.
        copy: As for `to_jax`.
        donate: As for `to_jax`.
    """
    target = Exports(stream, max_version)
    return target.capsule(_plan(x, target, dl_device, copy, donate).run())


@breaks_graph
def export(x: Any, *, copy: bool | None = None, donate: bool = False) -> Tensor:
    """Returns a `Tensor` of `x`, for any consumer's `from_dlpack`.

    array = np.from_dlpack(xb.export(parameter))
    """
    hand_off = _plan(x, LaterConsumers(), None, copy, donate)
    tensor = object.__new__(Tensor)
    tensor._export = hand_off.run()
    return tensor
