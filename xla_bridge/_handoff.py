"""The general hand-off of a tree: describe and plan every leaf, and only then act."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from functools import cached_property
from typing import Any

from xla_bridge import _core, _spelling, _streams, _trees, frameworks
from xla_bridge._adapter import Adapter, Arrangement, Piece, Source, by_adapter
from xla_bridge._boxes import piece_for
from xla_bridge._errors import BridgeError
from xla_bridge._step import Step


class Leaf:
    """A tensor in a tree, with its steps or the error that it met on the way to them.

    Attributes:
        twin: An earlier leaf with the same elements, whose result this one shares.
    """

    def __init__(self, index: int, device: Any) -> None:
        self.index = index
        self.device = device
        self.source: Source | None = None
        self.steps: list[Step] = []
        self.assemble: Any = None
        self.twin: Leaf | None = None
        self.error: Exception | None = None


def tie_key(source: Source) -> Hashable:
    """Equal for sources that are the same elements in the same memory."""
    info = source.info
    if info.address == 0 or source.facts:
        return id(source.value)
    return (
        source.adapter,
        info.access,
        info.address,
        info.device,
        info.dtype,
        info.shape,
        info.strides,
    )


class HandOff:
    """The plan for some leaves of a tree. Making one moves nothing.

    Args:
        values: The leaves of `tree`, where the results will replace them.
        indexes: Which of them are still to be handed off, if they are tensors.
        arrange: Replaces the target's way from a source and its `device` to pieces.
        dry: Leave lazy graphs alone, for a plan that will not be run.
    """

    @_streams.keeping_current_device
    def __init__(
        self,
        target: Adapter,
        tree: _core.Tree,
        values: list[Any],
        indexes: Iterable[int],
        device: Any,
        request: _core.Request,
        *,
        arrange: Callable[[Source, Any], Arrangement] | None = None,
        dry: bool = False,
    ) -> None:
        self._target = target
        self._tree = tree
        self._request = request
        self.values = values
        self.leaves = self._describe(indexes, device)
        if not dry and all(leaf.error is None for leaf in self.leaves):
            for adapter, sources in by_adapter(s for s in self._sources() if s.is_pending).items():
                adapter.prepare(sources)
        self._plan(arrange or self._arrange_by_default)

    @cached_property
    def paths(self) -> list[str]:
        return self._tree.paths()

    def _sources(self) -> list[Source]:
        return list(dict.fromkeys(leaf.source for leaf in self.leaves if leaf.source))

    def _describe(self, indexes: Iterable[int], device: Any) -> list[Leaf]:
        devices = None
        if device is not None and not _spelling.is_pair(device) and _trees.open_node(device):
            whole = self._tree.rebuild(self._tree.leaves())
            devices = _trees.broadcast_prefix(device, whole, _spelling.is_pair)
        leaves = []
        sources: dict[int, Source] = {}
        for index in indexes:
            value = self.values[index]
            adapter = frameworks.owner_of(value)
            if adapter is None or (adapter is self._target and adapter.is_traced(value)):
                continue
            leaf = Leaf(index, device if devices is None else devices[index])
            leaves.append(leaf)
            try:
                if id(value) not in sources:
                    sources[id(value)] = adapter.describe(value, self._target.checked_stream)
                leaf.source = sources[id(value)]
            except Exception as error:
                leaf.error = error
        return leaves

    def _plan(self, arrange: Callable[[Source, Any], Arrangement]) -> None:
        request = self._request
        ledger = _core.LedgerSnapshot() if request.donate and not request.copy else None
        first: dict[Hashable, Leaf] = {}
        for leaf in self.leaves:
            if (source := leaf.source) is None:
                continue
            try:
                pieces, leaf.assemble = arrange(source, leaf.device)
                if not request.copy:
                    where = leaf.device if leaf.assemble else pieces[0].device
                    key = tie_key(source), where
                    if first.setdefault(key, leaf) is not leaf:
                        leaf.twin = first[key]
                        continue
                aliased = ledger is not None and source.info.nbytes and source.is_aliased(ledger)
                facts = _core.ALIASED if aliased else 0
                leaf.steps = self._steps(pieces, facts)
            except BridgeError as error:
                leaf.error = error

    def _steps(self, pieces: list[Piece], facts: int) -> list[Step]:
        request = self._request
        steps = [Step(piece, self._target, request, facts) for piece in pieces]
        if request.donate or request.copy is not None or all(s.action != "transfer" for s in steps):
            return steps
        # If jit is asked to donate an array that only one GPU has on loan, that GPU refuses, and
        # the others consume their shards of every argument. So such a result is not lent in part.
        return [
            Step(piece, self._target, _core.Request(copy=True), facts) if step.is_gpu_loan else step
            for piece, step in zip(pieces, steps, strict=True)
        ]

    def _arrange_by_default(self, source: Source, device: Any) -> Arrangement:
        target, info = self._target, source.info
        if (arrangement := target.arrange(source, device, self._request)) is not None:
            return arrangement
        wanted = None if device is None else _spelling.resolve(device, target, info.device)
        if wanted is None and target.is_home_of(source):
            return Arrangement([Piece(source, info.device)])
        whole = (0,) * len(info.shape), info.shape
        memory = info.device if wanted is None else source.seen_from(wanted)
        return Arrangement([piece_for(source, whole, target.place(memory, wanted))])

    def _raise_first_refusal(self) -> None:
        for leaf in self.leaves:
            if leaf.error is not None:
                raise self._located(leaf.error, leaf) from leaf.error.__cause__
            for step in leaf.steps:
                if step.is_refused:
                    raise step.refusal(_trees.subject(self.paths[leaf.index]))

    def _located(self, error: Exception, leaf: Leaf) -> Exception:
        """Returns `error` with the leaf's path.

        Sources and devices raise a clause, which becomes a sentence here. Any other error stays
        the same object, and gains a note.
        """
        path = self.paths[leaf.index]
        if isinstance(error, BridgeError) and not str(error).endswith("."):
            return type(error)(f"Cannot hand off {_trees.subject(path)}: {error}.")
        if path:
            error.add_note(f"Raised while handing off {_trees.subject(path)}.")
        return error

    @_streams.keeping_current_device
    def run(self) -> Any:
        """Carries out the plan and returns the tree of results."""
        self._raise_first_refusal()
        request = self._request
        retired: list[int] = []
        try:
            if request.donate:
                self._claim()
            for leaf in self.leaves:
                for step in leaf.steps:
                    step.prefetch()
            self._run_leaves(retired)
            result = self._tree.rebuild(self.values)
            for source in self._sources():
                source.commit()
        except BaseException as error:
            self._salvage(error, retired)
            raise
        if request.donate:
            try:
                for source in self._sources():
                    source.retire()
            except BaseException as error:
                _attach(error, result)
                raise
        return result

    def _claim(self) -> None:
        moving = (
            leaf.source
            for leaf in self.leaves
            if leaf.source and any(step.plan.action == "share" for step in leaf.steps)
        )
        for adapter, sources in by_adapter(moving).items():
            adapter.claim(sources)
        self._raise_first_refusal()

    def _run_leaves(self, retired: list[int]) -> None:
        # With copy=True a donated source goes as soon as the last leaf that reads it is copied.
        readers: dict[Hashable, list[Leaf]] = {}
        if self._request.donate and self._request.copy:
            for leaf in self.leaves:
                readers.setdefault(leaf.source and tie_key(leaf.source), []).append(leaf)
        last_readers = {group[-1]: group for group in readers.values()}
        for leaf in self.leaves:
            self.values[leaf.index] = self._run_leaf(leaf)
            for reader in last_readers.get(leaf, ()):
                retired.append(reader.index)
                self._let_go(reader)

    def _run_leaf(self, leaf: Leaf) -> Any:
        if leaf.twin is not None:
            return self.values[leaf.twin.index]
        try:
            results = [step.run() for step in leaf.steps]
            result = results[0] if leaf.assemble is None else leaf.assemble(results)
        except Exception as error:
            raise self._located(error, leaf) from error.__cause__
        for step in leaf.steps:
            _core.count_hand_off(step.action, step.nbytes)
        return result

    @staticmethod
    def _let_go(leaf: Leaf) -> None:
        source, leaf.source, leaf.steps = leaf.source, None, []
        if source is not None:
            source.commit()
            source.retire()

    def _salvage(self, error: BaseException, retired: list[int]) -> None:
        """Gives claimed sources back, and attaches the values that now live only here."""
        kept = self._tree.leaves()
        for index in retired:
            kept[index] = self.values[index]
        lost = {source for source in self._sources() if not source.unclaim()}
        for leaf in self.leaves:
            source = (leaf.twin or leaf).source
            if source is not None and source in lost:
                kept[leaf.index] = source.alias()
        if retired or lost:
            try:
                tree = self._tree.rebuild(kept)
            except Exception:  # A node may refuse leaves of another type.
                tree = dict(zip(self.paths, kept, strict=True))
            _attach(error, tree)


def _attach(error: BaseException, salvaged: Any) -> None:
    error.salvaged = salvaged  # type: ignore[attr-defined]
    error.add_note(
        "Some donated leaves were already retired. This error's `salvaged` attribute has every "
        "value of the tree."
    )
