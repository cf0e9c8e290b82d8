"""Containers that are registered with JAX's pytrees, such as Flax and Optax state."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import jax


def open_node(value: Any) -> Any:
    """Returns `(children, labels, rebuild)` for a registered node, or None."""
    calls = itertools.count()
    # Only the first object asked about is `value`; one level is wanted.
    keyed, structure = jax.tree_util.tree_flatten_with_path(value, lambda _: next(calls) > 0)
    if len(keyed) == 1 and not keyed[0][0]:
        return None
    return (
        [child for _, child in keyed],
        lambda: [jax.tree_util.keystr(path) for path, _ in keyed],
        functools.partial(jax.tree_util.tree_unflatten, structure),
    )
