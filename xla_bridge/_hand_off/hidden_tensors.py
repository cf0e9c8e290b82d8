"""Objects that are no trees, and so pass through a hand-off with their tensors unconverted."""

from __future__ import annotations

import sys
import types
import warnings
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from xla_bridge import frameworks
from xla_bridge._hand_off import trees

# An object may reach much of the program, and is searched in every hand-off.
_MOST_SEARCHED = 500
_OPAQUE = (type, types.ModuleType, types.FunctionType, str, bytes, int, float, type(None))
# torch's compiler wraps the functions that it must not trace.
_NOT_CALLERS = ("xla_bridge.", "torch._dynamo.")

_reported: weakref.WeakSet[type] = weakref.WeakSet()


def _parts(value: Any) -> list[Any]:
    if frameworks.is_instance(value, "torch.nn", "Module"):
        return [*value.parameters(), *value.buffers()]
    if isinstance(value, Mapping | list | tuple):
        return list(value.values() if isinstance(value, Mapping) else value)[:_MOST_SEARCHED]
    slots = (name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()))
    return [*getattr(value, "__dict__", {}).values(), *(getattr(value, n, None) for n in slots)]


def hides_a_tensor(value: Any) -> bool:
    """Whether a leaf that is no tensor holds one."""
    # A PRNG key, a tracer and a tensor of strings are meant to pass through.
    if hasattr(type(value), "dtype"):
        return False
    queue = [value]
    for part in queue:
        if not isinstance(part, _OPAQUE):
            if frameworks.is_tensor(part):
                return part is not value
            if len(queue) < _MOST_SEARCHED:
                queue += _parts(part)
    return False


def _warning(path: str, value: Any) -> str:
    way_out = "Register its class with jax.tree_util, or hand off its tensors in a dict"
    if frameworks.is_instance(value, "torch.nn", "Module"):
        way_out = "Hand off its state_dict()"
    return (
        f"tree{path} is a {type(value).__name__}, which is not a pytree, so its tensors pass "
        f"through unconverted. {way_out}."
    )


def _hiders(tree: Any) -> Iterator[tuple[str, Any]]:
    flat = trees.flatten(tree)
    found = [(i, leaf) for i, leaf in enumerate(flat.leaves()) if hides_a_tensor(leaf)]
    paths = flat.paths() if found else []
    return ((paths[i], leaf) for i, leaf in found)


def describe(tree: Any) -> list[str]:
    """Returns a sentence for each leaf of `tree` that hides tensors."""
    return [_warning(*hider) for hider in _hiders(tree)]


def caller() -> tuple[types.FrameType, int]:
    """Returns the innermost frame outside this package, and its `stacklevel` for our caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_NOT_CALLERS):
        frame, level = frame.f_back, level + 1
    return frame, level


def warn(passed_over: list[Any], tree: Any) -> None:
    """Warns, once for each type, of those leaves of `tree` that hide tensors."""
    if any(type(leaf) not in _reported and hides_a_tensor(leaf) for leaf in passed_over):
        for path, leaf in _hiders(tree):
            if type(leaf) not in _reported:
                warnings.warn(_warning(path, leaf), stacklevel=caller()[1])
                _reported.add(type(leaf))
