"""What a hand-off would do, as a table."""

from __future__ import annotations

from typing import Any, NamedTuple

from xla_bridge import _core, _tables, _trees, frameworks
from xla_bridge._api import Narrow, Order
from xla_bridge._handoff import HandOff, Leaf
from xla_bridge._step import Step
from xla_bridge._uncompiled import uncompiled

# A leaf in several pieces is reported by the costliest.
_BY_COST = ("share", "copy", "transfer", "refuse")


class Entry(NamedTuple):
    """The plan for one leaf. `nbytes` is the size of its result, or 0 if an earlier leaf has it."""

    path: str
    action: str
    reasons: tuple[str, ...]
    nbytes: int


class Report(list[Entry]):
    """A list of entries that prints as a table."""

    def __repr__(self) -> str:
        rows = [
            (e.path or "(tensor)", e.action, _tables.size(e.nbytes), "; ".join(e.reasons))
            for e in self
        ]
        return _tables.render(("leaf", "action", "size", "why"), rows)


def _reasons(step: Step, leaf: Leaf) -> list[str]:
    is_forced = step.action == "copy" and any(each.action == "transfer" for each in leaf.steps)
    return [] if is_forced else step.reasons()  # The transfers say why nothing is shared.


def _entry(leaf: Leaf, paths: list[str]) -> Entry:
    path = paths[leaf.index]
    if leaf.error is not None:
        return Entry(path, "refuse", (str(leaf.error),), 0)
    if leaf.twin is not None:
        twin = _entry(leaf.twin, paths)
        return Entry(path, twin.action, (*twin.reasons, f"it is tied to {twin.path}"), 0)
    return Entry(
        path,
        max((step.action for step in leaf.steps), key=_BY_COST.index, default="share"),
        tuple(dict.fromkeys(reason for step in leaf.steps for reason in _reasons(step, leaf))),
        sum(step.nbytes for step in leaf.steps),
    )


@uncompiled
def explain(
    tree: Any,
    to: str = "jax",
    *,
    device: Any = None,
    copy: bool | None = None,
    donate: bool = False,
    order: Order = "K",
    narrow: Narrow = "check",
) -> Report:
    """Returns the plan that `convert` would carry out for each tensor, and moves nothing.

        >>> xb.explain({"image": images[:, 1:7], "label": labels})
        leaf       action  size   why
        ['image']  copy    6 KiB  its strides (64, 8, 1) for shape (32, 6, 8) are not dense
        ['label']  copy    128 B  int64 narrows to int32 while x64 mode is off

    Each entry has a `path`, an `action` ("share", "copy", "transfer" or "refuse"), the `reasons`
    for it, and `nbytes`.
    """
    request = _core.Request(copy, donate, order, narrow)
    flat = _trees.flatten(tree)
    values = flat.leaves()
    plan = HandOff(
        frameworks.named(to), flat, values, range(len(values)), device, request, dry=True
    )
    return Report(_entry(leaf, plan.paths) for leaf in plan.leaves)
