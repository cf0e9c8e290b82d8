"""Watches the operations of a torch function: what they write, and what they draw at random.

Every private name of torch that `wrap_torch` uses is here. Without them nothing can be watched,
so inputs are always copied and the global generators are reseeded for the call.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from xla_bridge._adapter import PRIVATE_APIS

try:
    from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
    from torch.utils._python_dispatch import TorchDispatchMode

    CAN_WATCH = PRIVATE_APIS
except ImportError:
    TorchDispatchMode = object  # type: ignore[assignment,misc]
    CAN_WATCH = False

_global_generators = threading.RLock()

# These give out a pointer, after which writes cannot be seen.
_RAW_ACCESS = (torch.Tensor.numpy, torch.Tensor.__array__, torch.Tensor.__dlpack__)


class WouldWrite(BaseException):
    """Stops a function before it writes to a guarded tensor. It must not be swallowed."""

    def __init__(self, position: int) -> None:
        self.position = position


def without_data() -> Any:
    """Returns a context in which tensors have only shapes."""
    return FakeTensorMode(allow_non_fake_inputs=True)


@contextlib.contextmanager
def reseeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the global generators for a block. Another thread's draws would disturb it."""
    gpus = [device] if device.type == "cuda" else []
    with _global_generators, torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index or 0].manual_seed(seed)
        yield


def is_without_data(tensor: torch.Tensor) -> bool:
    return CAN_WATCH and isinstance(tensor, FakeTensor)


def _is_strided(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def _named(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = (argument.name for argument in operation._schema.arguments)
    return {**dict(zip(names, args, strict=False)), **kwargs}


@functools.cache
def _writable_arguments(operation: Any) -> tuple[str, ...]:
    # The schemas of batch norm do not declare that it updates its statistics.
    return tuple(
        argument.name
        for argument in operation._schema.arguments
        if (argument.alias_info is not None and argument.alias_info.is_write)
        or (argument.name.startswith("running_") and "backward" not in operation.name())
    )


def _written(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Any]:
    if names := _writable_arguments(operation):
        named = _named(operation, args, kwargs)
        for name in names:
            if not name.startswith("running_") or named.get(
                "training", "no_training" not in operation.name()
            ):
                value = named.get(name)
                yield from value if isinstance(value, list | tuple) else [value]


def _draws(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in operation.tags:
        return False
    # Attention is tagged as random whether or not it drops anything.
    has_dropout = any(argument.name == "dropout_p" for argument in operation._schema.arguments)
    return not has_dropout or bool(_named(operation, args, kwargs).get("dropout_p"))


@functools.cache
def _taking_generator(operation: Any) -> Any:
    """Returns `operation`, or its twin that also has a `generator` argument, or None."""
    wanted = {argument.name for argument in operation._schema.arguments} | {"generator"}
    packet = operation.overloadpacket
    twins = (operation, *(getattr(packet, name) for name in packet.overloads()))
    return next((t for t in twins if {a.name for a in t._schema.arguments} == wanted), None)


class Supervisor(TorchDispatchMode):
    """Notes which of `tensors` are written and whether anything is drawn, on this thread only.

    Args:
        seed: Makes draws come from generators of its own. JAX runs a call while the main thread
            goes on, perhaps drawing from the global ones.
        guarded: The positions in `tensors` for which a write raises `WouldWrite` instead.
    """

    def __init__(
        self,
        tensors: Sequence[torch.Tensor] = (),
        seed: int | None = None,
        guarded: Sequence[int] = (),
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages = [tensor.untyped_storage() for tensor in tensors]
        self._positions = {id(storage): i for i, storage in enumerate(self._storages)}
        self._guarded = guarded
        self._seed = seed
        self._generators: dict[torch.device, torch.Generator] = {}
        self.written: set[int] = set()
        self.draws = 0

    def note_write(self, tensor: Any) -> None:
        if _is_strided(tensor):
            position = self._positions.get(id(tensor.untyped_storage()))
            if position is None:
                return
            if position in self._guarded:
                raise WouldWrite(position)
            self.written.add(position)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        for tensor in _written(func, args, kwargs):
            self.note_write(tensor)
        if not _draws(func, args, kwargs):
            return func(*args, **kwargs)
        self.draws += 1
        return func(*args, **kwargs) if self._seed is None else self._draw(func, args, kwargs)

    def _generator(self, device: torch.device) -> torch.Generator:
        if device not in self._generators:
            self._generators[device] = torch.Generator(device).manual_seed(self._seed or 0)
        return self._generators[device]

    def _draw(self, operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        beside = (arg.device for arg in args if isinstance(arg, torch.Tensor))
        device = kwargs.get("device") or next(beside, torch.device("cpu"))
        generator = self._generator(device)
        if (twin := _taking_generator(operation)) is not None:
            named = _named(operation, args, kwargs)
            return twin(**{**named, "generator": named.get("generator") or generator})
        if operation is torch.ops.aten.rand_like.default:
            return torch.empty_like(*args, **kwargs).uniform_(generator=generator)
        if operation is torch.ops.aten.randn_like.default:
            return torch.empty_like(*args, **kwargs).normal_(generator=generator)
        with reseeded(hash((self._seed, self.draws)) % 2**63, device):
            return operation(*args, **kwargs)


class Rehearsal(Supervisor):
    """Also stops a write to any tensor that is neither in `tensors` nor made in the block."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__(tensors, seed=0)
        self._made: dict[int, torch.UntypedStorage] = {}

    def note_write(self, tensor: Any) -> None:
        super().note_write(tensor)
        if _is_strided(tensor):
            key = id(tensor.untyped_storage())
            if key not in self._made and key not in self._positions:
                raise WouldWrite(-1)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        # torch.tensor(...) reaches us as a "view" of what it has just made.
        if func is torch.ops.aten.lift_fresh.default or not func.is_view:
            for each in filter(
                _is_strided, result if isinstance(result, list | tuple) else [result]
            ):
                self._made[id(each.untyped_storage())] = each.untyped_storage()
        return result


class RawAccess(torch.overrides.TorchFunctionMode):
    """Counts `.numpy()` and the like as writes."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _RAW_ACCESS:
            self._supervisor.note_write(args[0])
        return func(*args, **(kwargs or {}))
