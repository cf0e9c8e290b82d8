"""What the hand-off needs from a framework: a `Source` for each tensor, and one `Adapter`."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

from xla_bridge import _core, _streams
from xla_bridge._errors import DeviceError
from xla_bridge._streams import Stream

# DLPack's (device type, hardware id).
Device = tuple[int, int]
# A block of a tensor: where it starts, and its shape.
Box = tuple[tuple[int, ...], tuple[int, ...]]
Access = Literal["writable", "immutable", "read-only"]
Tenure = Literal["loan", "move", "copy"]
# The stream on which the target will use memory on a device, if it has one.
StreamFor = Callable[[Device], int | None]

CPU = 1
HOST: Device = (CPU, 0)

SUB_BYTE_DTYPES = frozenset(
    {"float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn", "int4", "uint4", "int2", "uint2"}
)

# The least magnitude that rounds to infinity as a float32.
FLOAT32_OVERFLOW = 2.0**128 - 2.0**103

# With this off, adapters use only the public names of their frameworks.
PRIVATE_APIS = os.environ.get("XLA_BRIDGE_PRIVATE_APIS", "1") != "0"

# Called when JAX replaces its backends, which outdates every device object.
device_caches: list[Callable[[], None]] = []


class Source:
    """One tensor on its way out of a framework. Making one changes nothing and runs no graph.

    Attributes:
        info: Its metadata. The address is 0 where there is none yet.
        facts: What the planner must know besides: `_core.UNRESOLVED` and the like.
        is_pending: Its values exist only after `Adapter.prepare`.
        was_copied: `Adapter.claim` could make it exclusive only by copying it.
    """

    facts = 0
    is_pending = False
    was_copied = False

    def __init__(self, adapter: Adapter, value: Any, info: _core.TensorInfo) -> None:
        self.adapter = adapter
        self.value = value
        self.info = info

    def parts(self) -> Sequence[Part]:
        """Returns its shards, if it is spread over devices."""
        return ()

    def sharding(self) -> Any:
        """Returns the `jax.sharding.Sharding` that lays it out as it is, if it needs one."""
        return None

    def check_gatherable(self) -> None:
        """Raises if `read` would need shards that other processes hold."""

    def export(self, stream: int | None) -> _core.Tensor:
        """Returns its memory, ready for work on `stream`, or for any work if that is None."""
        raise NotImplementedError

    def make_ready(self, stream: int | None) -> None:
        """Orders `stream` after what has been queued on its memory, as `export` does."""

    def reclaim(self, exported: _core.Tensor) -> tuple[Stream | None, Any]:
        """Says what a loan of `exported` must wait for before its memory can be reused on a GPU.

        Returns:
            A stream that must wait for the borrower, or None; and what must be held until the
            borrower has really finished, or None.
        """
        return None, exported

    def watch_lender(self, on_unreachable: Callable[[], None]) -> Callable[[], None]:
        """Calls back if it can tell that only one loan still reaches its memory.

        Returns:
            A function that ends the watch.
        """
        return lambda: None

    def seen_from(self, device: Device) -> Device:
        """Returns its memory's name for a result on `device`, which may ask for pinned memory."""
        return self.info.device

    def upload(self, host: _core.Tensor, device: Device) -> Source | None:
        """Returns a finished copy on a GPU of `host`, a part of it, if it has a direct way."""
        return None

    def read(self) -> _core.Tensor:
        """Returns its values in host memory: its own if possible, else a staged copy."""
        return self.export(None)

    @functools.cached_property
    def host(self) -> _core.Tensor:
        """What `read` returns, read once for all scans and windows."""
        return self.read()

    def prefetch(self) -> None:
        """Starts the staging that `read` will wait for."""

    def overflows(self) -> bool | None:
        """Whether narrowing would change a value, if its framework can find out on its device."""
        return None

    def compact(self, dtype: str) -> Source:
        """Returns a row-major copy as `dtype`, made on its own device."""
        raise NotImplementedError

    def secure_loan(self) -> None:
        """Keeps the framework from moving the memory under a borrower, as far as it can."""

    def alias(self) -> Any:
        """Returns it for its own framework, as an object that `retire` will not touch."""
        raise NotImplementedError

    def version(self) -> int | None:
        """Returns a number that changes when it is written, if the framework keeps one."""
        return None

    def ledger_entries(self, ledger: _core.LedgerSnapshot) -> list[_core.LedgerEntry]:
        return ledger.overlapping(self.info)

    def is_aliased(self, ledger: _core.LedgerSnapshot) -> bool:
        """Whether something else is known to reach its memory."""
        return any(entry.tenure == "loan" for entry in self.ledger_entries(ledger))

    def unclaim(self) -> bool:
        """Undoes `Adapter.claim`. Returns whether `value` holds its values again."""
        return True

    def commit(self) -> None:
        """Called once nothing can fail any more. A capsule is consumed here."""

    def retire(self) -> None:
        """Leaves `value` unable to change the memory that it donated."""


class Part(NamedTuple):
    """A shard that is in this process, and the block of the whole that it holds."""

    box: Box
    source: Source


class Piece(NamedTuple):
    """A source, or a `window` of it, for one device. `target` overrides the hand-off's own."""

    source: Source
    device: Device
    window: Box | None = None
    target: Adapter | None = None


class Arrangement(NamedTuple):
    """The pieces of one result, and how to join them if it is more than the one piece."""

    pieces: list[Piece]
    assemble: Callable[[list[Any]], Any] | None = None


class Adapter:
    """One framework, as a source of tensors and as a target for them.

    Attributes:
        name: What `convert` calls it.
        capabilities: What it can adopt in place.
        access: The most that a loan of one of its tensors allows.
        keeps_cpu_ids: It tells XLA's several CPU devices apart.
        has_allocator: It can make tensors of its own on an accelerator.
        secures_loans: Its loans outlast the call, and so need `Source.secure_loan`.
        keeps_own: A tensor that is already its own stays as it is. Otherwise that too becomes a
            loan, which outlives it.
    """

    name: str
    capabilities: _core.Capabilities
    access: Access = "writable"
    keeps_cpu_ids = False
    has_allocator = True
    keeps_own = True
    secures_loans = True

    def fast_paths(self) -> dict[str, bool]:
        """Returns which of its optional ways are in use, for `xla-bridge doctor`."""
        return {}

    # As a source.

    def owns(self, cls: type) -> bool:
        """Whether instances of `cls` are its tensors."""
        raise NotImplementedError

    def peeker(self, cls: type) -> Callable[[Any], Any] | None:
        """Returns the `peek` of the native route for exactly `cls`; see plugin/python/batch.cc."""
        return None

    def is_traced(self, value: Any) -> bool:
        """Whether `value` only stands for a tensor, inside one of its transformations."""
        return False

    def describe(self, value: Any, stream_for: StreamFor) -> Source:
        raise NotImplementedError

    def prepare(self, sources: Sequence[Source]) -> None:
        """Computes the pending sources of a tree, all at once."""

    def claim(self, sources: Sequence[Source]) -> None:
        """Takes the donated sources of a tree from their aliases and pending readers."""

    def has_allocated(self, info: _core.TensorInfo) -> bool:
        """Whether this GPU memory is known to be from its own allocator. The answer may be slow."""
        return False

    # Its devices.

    def devices(self) -> Mapping[Device, Any]:
        """Returns its own object for each device that it can use."""
        return {HOST: "cpu"}

    def identify(self, device: Any) -> Device | str | None:
        """Returns the device, or just the platform, that one of its own objects stands for."""
        return None

    def default_device(self, device_type: int) -> Device | None:
        """Returns the device that it uses when told only the platform."""
        return min((d for d in self.devices() if d[0] == device_type), default=None)

    def place(self, source: Device, wanted: Device | None) -> Device:
        """Returns where a tensor from `source` lands: on the same hardware unless `wanted`."""
        devices = self.devices()
        device = wanted or source
        platform = _core.platform_of(device[0])
        if device not in devices and platform is not None:
            if device[0] == platform.managed_type:
                device = (platform.device_type, device[1])
            elif device[0] == platform.pinned_type or (device[0] == CPU and not self.keeps_cpu_ids):
                device = HOST
        if device in devices:
            return device
        # Another device of the same kind would be a silent change of hardware.
        if wanted is None and all(known[0] != device[0] for known in devices):
            return HOST if HOST in devices else next(iter(devices))
        raise self.missing(_core.device_name(device))

    def missing(self, name: str) -> DeviceError:
        kinds = {p.device_type for t, _ in self.devices() if (p := _core.platform_of(t))}
        names = ", ".join(_core.device_name(d) for d in sorted(self.devices()) if d[0] in kinds)
        return DeviceError(
            f"{self.name} has no device {name}. It has {names}; pass one of them as device="
        )

    def stream(self, device: Device) -> int | None:
        """Returns the stream on which it will use a tensor that it adopts on `device`."""
        return None

    def checked_stream(self, device: Device) -> int | None:
        """As `stream`, but raises `DeviceError` if that stream is being captured into a graph."""
        handle = self.stream(device)
        if (stream := _streams.named(device, handle)) is not None:
            _core.check_not_capturing(stream)
        return handle

    def work_stream(self, device: Device) -> Stream | None:
        """Returns the stream on which it now works on `device`, if the driver can order it."""
        return None

    def readers(self, memory: Device, device: Device) -> list[Device]:
        """Returns the devices whose queued work may outlast its view, on `device`, of `memory`."""
        platform = _core.platform_of(device[0])
        return [_streams.device_of(device)] if platform and platform.needs_fence else []

    def fence(self, device: Device) -> None:
        """Waits for the work that it has queued on `device`, where it has no `work_stream`."""

    # As a target.

    def variant(self, **attributes: Any) -> Self:
        """Returns this target with other values for some of its attributes."""
        varied = copy.copy(self)
        vars(varied).update(attributes)
        return varied

    def is_home_of(self, source: Source) -> bool:
        """Whether `source` may stay as it is, with no loan."""
        return self.keeps_own and source.adapter is self

    def arrange(self, source: Source, device: Any, request: _core.Request) -> Arrangement | None:
        """Returns the pieces of a result that spans devices; None for one on one device."""
        return None

    def narrows(self) -> bool:
        """Whether it cannot hold 64-bit dtypes just now."""
        return False

    def imports(self, device: Device) -> bool:
        """Whether it can view foreign memory on `device`."""
        return True

    def scan(self, source: Source, facts: int) -> int:
        """Returns those of `facts` that the elements of `source` bear out."""
        return _core.scan(source.host, facts)

    def intakes(self) -> list[_core.Intake]:
        """Returns how the native route adopts host tensors, for each CPU id."""
        return []

    def spread(self, device: Any, shape: tuple[int, ...]) -> _core.Spread | None:
        """Returns what `arrange` would for the native route, if all is on CPU devices."""
        return None

    def take_back(self, source: Source, info: _core.TensorInfo) -> Any:
        """Returns its tensor that moved out as exactly `info`, ready after `source`, or None."""
        return None

    def adopt(self, tensor: _core.Tensor, tenure: Tenure, source: Source | None = None) -> Any:
        """Returns a view of `tensor`, which fits `capabilities` and is on one of `devices`.

        On a GPU, `tensor` is ready on `stream`, and `source` can make it ready on another.
        """
        raise NotImplementedError

    def snapshot(self, host: _core.Tensor, dtype: str, device: Device) -> Any:
        """Returns a finished row-major copy of a host tensor, in memory of its own on `device`."""
        raise NotImplementedError

    def duplicate(self, value: Any, device: Device) -> Any:
        """Queues a copy of one of its own tensors on an accelerator, as for `snapshot`."""
        raise NotImplementedError


def host_copy(host: _core.Tensor, dtype: str) -> _core.Tensor:
    """Returns a row-major copy of a host tensor as `dtype`, aligned for every framework."""
    copy = _core.allocate(dtype, host.info.shape)
    _core.copy_into(host, copy)
    return copy


def relabel(tensor: _core.Tensor, **fields: Any) -> _core.Tensor:
    """Returns a view of `tensor` with another `device`, `dtype` or `access`."""
    return tensor.view(tensor.info.replace(**fields))


def by_adapter(sources: Iterable[Source]) -> dict[Adapter, list[Source]]:
    """Groups `sources`, each once, by the framework that they come from."""
    groups: dict[Adapter, list[Source]] = {}
    for source in dict.fromkeys(sources):
        groups.setdefault(source.adapter, []).append(source)
    return groups
