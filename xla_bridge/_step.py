"""One tensor to one device: its plan, and the act that carries the plan out."""

from __future__ import annotations

from typing import Any

from xla_bridge import _core, _fences, _streams, frameworks
from xla_bridge._adapter import CPU, Adapter, Piece, Source, Tenure, host_copy, relabel
from xla_bridge.frameworks._producers import Window

# What any framework can do with a tensor that is already its own.
_OWN = _core.Capabilities(
    "its own framework", layouts="any", dtypes=_core.DTYPES, honors_read_only=True
)
_STAGED = _core.NO_EXPORT | _core.PARTITIONED


class Step:
    """A planned hand-off of one piece.

    Attributes:
        is_alias: The result is the source's own tensor, with no loan between them.
        watch: After `run`, sees the end of the loan, if one was made. Where the streams of both
            sides are known, that is when the target lets go: see `order_after_readers`.
    """

    is_alias = False
    watch: _core.Watch | None = None

    def __init__(
        self, piece: Piece, target: Adapter, request: _core.Request, facts: int = 0
    ) -> None:
        self.source, self.device, self._window, _ = piece
        self._target = target = piece.target or target
        self._request = request
        self.info = self.source.info.replace(device=self.source.seen_from(self.device))
        if self._window is not None:
            self.info = self.info.window(*self._window)
        self._facts = self.source.facts | facts
        narrows = target.narrows()

        if self._is_home():
            self._to = _core.Destination(_OWN, self.device, narrows, True)
            self.plan = _core.make_plan(self.info, self._facts & ~_STAGED, self._to, request)
            self.is_alias = self.plan.action == "share"
            if self.is_alias:
                return
        self.source.check_gatherable()
        self.source.adapter.checked_stream(self.info.device)
        target.checked_stream(self.device)
        self._to = _core.Destination(
            target.capabilities, self.device, narrows, target.imports(self.device)
        )
        to_scan = _core.facts_to_scan(self.info, self._to, request)
        if to_scan and not self.source.is_pending:
            self._facts |= target.scan(self.source, to_scan)
        self.plan = _core.make_plan(self.info, self._facts, self._to, request)

    def _is_home(self) -> bool:
        return (
            self._target.is_home_of(self.source)
            and self._window is None
            and self.device == self.source.info.device
        )

    @property
    def action(self) -> str:
        """What happens, including a copy that only claiming the source revealed."""
        return (
            "copy" if self.plan.action == "share" and self.source.was_copied else self.plan.action
        )

    @property
    def is_gpu_loan(self) -> bool:
        return self.action == "share" and not (self.is_alias or _core.host_can_read(self.device))

    @property
    def nbytes(self) -> int:
        return self.info.nbytes // (1 if self.plan.dtype == self.info.dtype else 2)

    def reasons(self) -> list[str]:
        return self.plan.explain(self.info, self._to)

    @property
    def is_refused(self) -> bool:
        return self.action == "refuse" or (self.action != "share" and self._request.copy is False)

    def refusal(self, subject: str) -> Exception:
        plan = self.plan
        if self.source.was_copied:
            plan = _core.make_plan(self.info, _core.ALIASED, self._to, self._request)
        return plan.refusal(self.info, self._to, self._request, subject)

    def prefetch(self) -> None:
        """Starts the source's staging, if `run` will go through the host."""
        if self.plan.action == "transfer" and not self._stays_off_host():
            self.source.prefetch()

    def run(self) -> Any:
        if self.is_alias:
            return self.source.alias()
        if self.plan.action == "share":
            return self._share()
        if self._stays_off_host():
            return self._copy_on_device(self._on_device(), is_local=self.plan.action == "copy")
        return self._copy_from_host()

    def order_after_readers(self) -> None:
        """Makes the source's stream wait for the target's, at the end of a `borrow`."""
        if (streams := self._streams()) is not None:
            _core.order(*streams)

    def _streams(self) -> tuple[_streams.Stream, _streams.Stream] | None:
        """The streams on which the source and the target now work, if both are known."""
        if _core.host_can_read(self.device):
            return None
        device = _streams.device_of(self.device)
        writer, reader = self.source.adapter.work_stream(device), self._target.work_stream(device)
        return (writer, reader) if writer and reader else None

    def _share(self) -> Any:
        source, target = self.source, self._target
        tensor = self._cut(source.export(target.stream(self.device)))
        if not self._request.donate:
            if target.secures_loans:
                source.secure_loan()
            return self._adopt(tensor, "loan", source)
        tensor = relabel(tensor, device=self.device, access="writable")
        if source.was_copied:
            return self._adopt(tensor, "copy", source)
        own = target.take_back(source, tensor.info)
        return self._adopt(tensor, "move", source) if own is None else own

    def _copy_from_host(self) -> Any:
        target, host = self._target, self._cut(self.source.host)
        if self.device[0] != CPU and (uploaded := self._upload(host)) is not None:
            return self._copy_on_device(uploaded, is_local=True, is_private=True)
        if self._request.copy or self.device[0] != CPU:
            return target.snapshot(host, self.plan.dtype, self.device)
        copy = host_copy(host, self.plan.dtype)
        if _core.make_plan(copy.info, 0, self._to, _core.Request(donate=True)).action != "share":
            return target.snapshot(copy, self.plan.dtype, self.device)
        return self._adopt(copy, "copy", self.source)

    def _upload(self, host: _core.Tensor) -> Source | None:
        """Has the source's framework upload pinned memory, which XLA would stage or stall on."""
        source, target = self.source, self._target
        if self._facts or source.adapter is target or not target.imports(self.device):
            return None
        there = host.info.replace(device=self.device)
        fits = _core.make_plan(there, 0, self._to, _core.Request(order="C")).action == "share"
        return source.upload(host, self.device) if fits else None

    def _stays_off_host(self) -> bool:
        """Whether the target can take the source where it lies, and copy on from there."""
        home = self.info.device
        if _core.host_can_read(home) or self._facts & _STAGED:
            return False
        if self.plan.action == "copy":
            return True
        target = self._target
        return home[0] == self.device[0] and home in target.devices() and target.imports(home)

    def _on_device(self) -> Source:
        source = self.source
        if self._window is None:
            return source
        return Window(source.compact(self.info.dtype) if source.facts else source, self._window)

    def _copy_on_device(self, source: Source, *, is_local: bool, is_private: bool = False) -> Any:
        """Copies `source` within its device or to another. `is_private` means it is a copy."""
        target = self._target
        home = self.device if is_local else source.info.device
        stream = target.stream(home)

        # The target makes the copy if it can view the source; else the source's framework does.
        there = _core.Destination(target.capabilities, home, target.narrows(), True)
        view = _core.make_plan(source.info, source.facts, there, _core.Request(order="C"))
        if view.action != "share" or not target.has_allocator:
            source, is_private = source.compact(self.plan.dtype), True
        exported = relabel(source.export(stream), device=home)
        if is_private and is_local and not (self._request.copy and target.has_allocator):
            return self._adopt(relabel(exported, access="writable"), "copy", source)

        # The target's view owns nothing, so it leaves no loan behind, however late it is dropped.
        unowned = target.adopt(_core.Tensor(exported.info, None), "copy", source)
        copy = target.duplicate(unowned, self.device)
        if exported.info.nbytes and (owner := frameworks.owner_of(copy)) is not None:
            _fences.order_after_copy(source, exported, owner.describe(copy, target.stream))
        return copy

    def _cut(self, tensor: _core.Tensor) -> _core.Tensor:
        return tensor if self._window is None else tensor.view(tensor.info.window(*self._window))

    def _adopt(self, tensor: _core.Tensor, tenure: Tenure, source: Source) -> Any:
        target = self._target
        tensor = relabel(tensor, device=self.device)
        listed = _core.enter_in_ledger(tensor, tenure, self.source.adapter.name, target.name)
        fenced = _fences.fenced(listed, source, target)
        if tenure == "loan":
            self.watch = _core.Watch(fenced if self._streams() else listed)
        return target.adopt(fenced, tenure, source)
