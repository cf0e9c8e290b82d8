"""One tensor to one device: its plan, and the act that carries the plan out."""

from __future__ import annotations

from typing import Any

from xla_bridge import _core, _fences
from xla_bridge._adapter import CPU, Adapter, Piece, Tenure, host_copy, relabel
from xla_bridge.frameworks._producers import TensorSource

# What any framework can do with a tensor that is already its own.
_OWN = _core.Capabilities(
    "its own framework", layouts="any", dtypes=_core.DTYPES, honors_read_only=True
)
_STAGED = _core.NO_EXPORT | _core.PARTITIONED


class Step:
    """A planned hand-off of one piece.

    Attributes:
        is_alias: The result is the source's own tensor, with no loan between them.
        watch: After `run`, sees the end of the loan, if one was made.
    """

    is_alias = False
    watch: _core.Watch | None = None

    def __init__(
        self, piece: Piece, target: Adapter, request: _core.Request, facts: int = 0
    ) -> None:
        self.source, self.device, self._window, _ = piece
        self._target = target = piece.target or target
        self._request = request
        self.info = self.source.info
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
            and self.device == self.info.device
        )

    @property
    def action(self) -> str:
        """What happens, including a copy that only claiming the source revealed."""
        return (
            "copy" if self.plan.action == "share" and self.source.was_copied else self.plan.action
        )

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
            return self._copy_on_device()
        return self._copy_from_host()

    def _share(self) -> Any:
        tensor = self._cut(self.source.export(self._target.stream(self.device)))
        if not self._request.donate:
            if self._target.secures_loans:
                self.source.secure_loan()
            return self._adopt(tensor, "loan")
        tenure: Tenure = "copy" if self.source.was_copied else "move"
        return self._adopt(relabel(tensor, access="writable"), tenure)

    def _copy_from_host(self) -> Any:
        host = self._cut(self.source.host)
        if self._request.copy or self.device[0] != CPU:
            return self._target.snapshot(host, self.plan.dtype, self.device)
        copy = host_copy(host, self.plan.dtype)
        if _core.make_plan(copy.info, 0, self._to, _core.Request(donate=True)).action != "share":
            return self._target.snapshot(copy, self.plan.dtype, self.device)
        return self._adopt(copy, "copy")

    def _stays_off_host(self) -> bool:
        """Whether the target can take the source where it lies, and copy on from there."""
        home = self.info.device
        if _core.host_can_read(home) or self._facts & _STAGED:
            return False
        if self.plan.action == "copy":
            return True
        target = self._target
        return home[0] == self.device[0] and home in target.devices() and target.imports(home)

    def _copy_on_device(self) -> Any:
        target, source = self._target, self.source
        is_local = self.plan.action == "copy"
        home = self.device if is_local else self.info.device
        stream = target.stream(home)
        if self._window is not None:
            whole = source.compact(self.info.dtype) if source.facts else source
            source = TensorSource(source.adapter, None, self._cut(whole.export(stream)))

        # The target makes the copy if it can view the source; else the source's framework does.
        there = _core.Destination(target.capabilities, home, target.narrows(), True)
        view = _core.make_plan(source.info, source.facts, there, _core.Request(order="C"))
        if view.action != "share" or not target.has_allocator:
            source = source.compact(self.plan.dtype)
            if is_local and not (self._request.copy and target.has_allocator):
                return self._adopt(relabel(source.export(stream), access="writable"), "copy")
        loan = target.adopt(relabel(source.export(stream), device=home), "loan")
        return target.duplicate(loan, self.device)

    def _cut(self, tensor: _core.Tensor) -> _core.Tensor:
        return tensor if self._window is None else tensor.view(tensor.info.window(*self._window))

    def _adopt(self, tensor: _core.Tensor, tenure: Tenure) -> Any:
        target = self._target
        tensor = relabel(tensor, device=self.device)
        tensor = _core.enter_in_ledger(tensor, tenure, self.source.adapter.name, target.name)
        if tenure == "loan":
            self.watch = _core.Watch(tensor)
        return target.adopt(_fences.guard(tensor, target), tenure)
