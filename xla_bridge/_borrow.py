"""Loans that end with a `with` block."""

from __future__ import annotations

import contextlib
import gc
import time
from collections.abc import Iterator
from typing import Any

from xla_bridge import _core, _streams, _trees, frameworks
from xla_bridge._adapter import Source
from xla_bridge._errors import LoanError
from xla_bridge._handoff import HandOff, Leaf
from xla_bridge._uncompiled import uncompiled

# How many bytes of a loan are compared to catch a write that no framework counted.
_SAMPLED_BYTES = 512
# Most loans end within microseconds. One that takes this long may be held by a reference cycle.
_COLLECT_AFTER_SECONDS = 1.0
_LONGEST_NAP_SECONDS = 1e-3


def _fingerprint(source: Source) -> tuple[int | None, bytes]:
    sample = b""
    for each in [part.source for part in source.parts()] or [source]:
        if _core.host_can_read(each.info.device):
            memory = memoryview(each.host)
            # An odd step visits every byte position of an element.
            sample += bytes(memory[:: len(memory) // _SAMPLED_BYTES | 1])
    return source.version(), sample


class _Loan:
    """The shared memory of one leaf."""

    def __init__(self, path: str, source: Source, watches: list[_core.Watch]) -> None:
        self.subject = _trees.subject(path)
        self._source = source
        self._watches = watches
        self._fingerprint = _fingerprint(source)

    def was_written(self) -> bool:
        return _fingerprint(self._source) != self._fingerprint

    def has_ended(self) -> bool:
        return all(watch.ended for watch in self._watches)

    def lent_on_to(self, ledger: _core.LedgerSnapshot) -> list[str]:
        """The frameworks that hold a loan which JAX made of this memory."""
        entries = self._source.ledger_entries(ledger)
        return [e.borrower for e in entries if e.lender == "jax" and e.tenure == "loan"]


class _Block:
    """The arrays of one `borrow`, and the loans under them."""

    @uncompiled
    def __init__(self, tree: Any, device: Any) -> None:
        self._jax = frameworks.named("jax")
        flat = _trees.flatten(tree)
        values = flat.leaves()
        hand_off = HandOff(self._jax, flat, values, range(len(values)), device, _core.Request())
        self.arrays = hand_off.run()
        leaves = [leaf for leaf in hand_off.leaves if leaf.twin is None]
        # A leaf that was a JAX array already is still the caller's.
        self._made = [values[leaf.index] for leaf in leaves if not _is_alias(leaf)]
        self._steps = [step for leaf in leaves for step in leaf.steps if step.watch]
        self._loans = [
            _Loan(hand_off.paths[leaf.index], leaf.source, watches)
            for leaf in leaves
            if leaf.source and (watches := [step.watch for step in leaf.steps if step.watch])
        ]

    @uncompiled
    @_streams.keeping_current_device
    def close(self, timeout: float) -> LoanError | None:
        for array in self._made:
            array.delete()
        error = self._wait(timeout)
        for step in self._steps:
            step.order_after_readers()
        if written := [loan.subject for loan in self._loans if loan.was_written()]:
            return LoanError(
                f"The source of {', '.join(written)} was written inside the borrow block, so JAX "
                "may have read either version. Refill it only after the block."
            )
        return error

    def _wait(self, timeout: float) -> LoanError | None:
        start = time.monotonic()
        nap = 1e-5
        collected = False
        live = self._loans
        while True:
            live = [loan for loan in live if not loan.has_ended()]
            if not live:
                return None
            waited = time.monotonic() - start
            error = self._surviving_view(live) or (
                _overdue(live, timeout) if waited >= timeout else None
            )
            if error is not None and collected:
                return error
            if not collected and (error is not None or waited >= _COLLECT_AFTER_SECONDS):
                gc.collect()
                collected = True
                continue
            time.sleep(nap)
            nap = min(2 * nap, _LONGEST_NAP_SECONDS)

    @staticmethod
    def _surviving_view(live: list[_Loan]) -> LoanError | None:
        ledger = _core.LedgerSnapshot()
        for loan in live:
            if borrowers := loan.lent_on_to(ledger):
                return LoanError(
                    f"A {borrowers[0]} view of {loan.subject} outlives the borrow block. Drop it "
                    "inside the block, or make it with copy=True."
                )
        return None


def _is_alias(leaf: Leaf) -> bool:
    return any(step.is_alias for step in leaf.steps)


def _overdue(live: list[_Loan], timeout: float) -> LoanError:
    return LoanError(
        f"JAX still holds {', '.join(loan.subject for loan in live)} {timeout:g} s after the "
        "borrow block. Either a view such as np.asarray(array) outlives the block and should be "
        "a copy, or queued work needs a longer timeout."
    )


@contextlib.contextmanager
def borrow(tree: Any, *, device: Any = None, timeout: float = 60.0) -> Iterator[Any]:
    """Lends `tree` to JAX for a block, after which its memory may be refilled.

        with xb.borrow(buffer) as batch:
            params = step(params, batch)
        buffer.copy_(next_batch)

    Inside the block this is `to_jax`. On the way out it deletes the arrays and waits for the
    work that reads them. On a CUDA GPU it is the source's current stream that waits, not the host.

    Raises:
        LoanError: The source was written inside the block, a view of an array outlives it, or JAX
            still holds the memory after `timeout` seconds. If the body raised, its exception goes
            on instead, with a note.
    """
    if not timeout >= 0:
        raise ValueError(f"timeout must be a number of seconds, got {timeout!r}.")
    block = _Block(tree, device)
    try:
        yield block.arrays
    except BaseException as raised:
        if (error := block.close(timeout)) is not None:
            raised.add_note(str(error))
        raise
    if (error := block.close(timeout)) is not None:
        raise error
