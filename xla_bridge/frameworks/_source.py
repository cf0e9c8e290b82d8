"""What the executor needs to know of, and do with, one tensor that it cannot handle natively."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from xla_bridge import _core
from xla_bridge.frameworks._dlpack import Block, Device
from xla_bridge.frameworks._streams import Stream

if TYPE_CHECKING:
    from xla_bridge.frameworks._adapter import Adapter


class Source:
    """One tensor on its way out of a framework. Making one changes nothing and runs no graph.

    Only `Adapter.claim`, `commit` and `retire` may change `value`. Any other method leaves it
    usable, also when it raises. A native tensor that a method returns keeps its own memory alive.

    Attributes:
        info: Its metadata. The address is 0 where there is none yet.
        facts: What the planner must know besides: `_core.UNRESOLVED` and the like.
        native: The executor's own source for the same tensor, if this one wraps that.
        host: What `read` gave, once the executor has asked.
        is_pending: Its values exist only after `Adapter.prepare`.
        shares_a_buffer: Another leaf of its tree has some of its memory, and is not tied to it.
        was_copied: `Adapter.claim` could make it exclusive only by copying it.
    """

    facts = 0
    native: _core.Source | None = None
    host: _core.Tensor | None = None
    is_pending = False
    shares_a_buffer = False
    was_copied = False

    def __init__(self, adapter: Adapter, value: Any, info: _core.TensorInfo) -> None:
        self.adapter = adapter
        self.value = value
        self.info = info

    # Where it lies.

    def parts(self) -> Sequence[SourceShard]:
        """Returns its shards in this process, the same ones each time, if it has any."""
        return ()

    def sharding(self) -> Any:
        """Returns the `jax.sharding.Sharding` that lays it out as it is, if it needs one."""
        return None

    def check_gatherable(self) -> None:
        """Raises if `read` would need shards that other processes hold."""

    def seen_from(self, device: Device) -> Device:
        """Returns its memory's name for a result on `device`, which may ask for pinned memory."""
        return self.info.device

    # Sharing it.

    def export(self, stream: int | None) -> _core.Tensor:
        """Returns its memory, ready for work on `stream`, or for any work if that is None."""
        raise NotImplementedError

    def lend(self, stream: int | None) -> _core.Tensor:
        """As `export`, for a loan that outlasts the call, under which the memory must not move."""
        return self.export(stream)

    def make_ready(self, stream: int | None) -> None:
        """Orders `stream` after what has been queued on its memory, as `export` does."""

    def reclaim(self, exported: _core.Tensor) -> tuple[Stream | None, Any]:
        """Says what a loan of `exported` must wait for before its memory can be reused on a GPU.

        Returns:
            A stream that must wait for the borrower, or None; and what must be held until the
            borrower has really finished, or None.
        """
        return None, exported

    def alias(self) -> Any:
        """Returns it for its own framework, as an object that `retire` will not touch."""
        raise NotImplementedError

    def version(self) -> int | None:
        """Returns a number that changes when it is written, if the framework keeps one."""
        return None

    # Copying it. Where one of these returns None, JAX does the work on the device instead.

    def prefetch(self) -> None:
        """Starts the download that `read` will wait for."""

    def read(self) -> _core.Tensor | None:
        """Returns its values in host memory: its own if possible, else a finished copy."""
        return self.export(None) if _core.host_can_read(self.info.device) else None

    def overflows(self, dtype: str) -> bool | None:
        """Whether a value does not fit in `dtype`, found out on its own device."""
        return None

    def compact(self, dtype: str) -> Source | None:
        """Queues a row-major copy as `dtype` on its own device, which nothing else reaches."""
        return None

    def upload(self, host: _core.Tensor, device: Device) -> Source | None:
        """Returns a finished copy on a GPU of `host`, a part of it, if it has a direct way."""
        return None

    # Moving it.

    def is_aliased(self) -> bool:
        """Whether something else is known to reach its memory."""
        return any(entry.ownership == "loan" for entry in ledger_entries(self))

    def unclaim(self, holder: Source) -> bool:
        """Undoes a claim after a failure. Returns whether `value` holds its values again.

        `holder` is what was claimed: this source, or one that it is tied to. If the answer is
        False, `holder.alias()` has the values.
        """
        return True

    def commit(self) -> None:
        """Called once every result exists. A capsule is consumed here."""

    def retire(self) -> None:
        """Leaves `value` unable to change what it donated, and frees nothing that is viewed."""


class SourceShard(NamedTuple):
    """A shard that is in this process, and the block of the whole that it holds."""

    block: Block
    source: Source


def buffers_of(source: Source) -> list[Source]:
    """Returns the sources that have the memory of `source`: its shards, or else itself."""
    return [part.source for part in source.parts()] or [source]


def ledger_entries(source: Source) -> list[_core.LedgerEntry]:
    """Returns the kinds of loans, moves and copies that the memory of `source` is part of."""
    return [entry for each in buffers_of(source) for entry in _core.find_in_ledger(each.info)]
