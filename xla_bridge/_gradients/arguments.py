"""The arguments of a call, split into tensors and everything that selects a compiled function."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import torch


def _key(leaf: Any) -> tuple[type, Any]:
    # 1, 1.0 and True are equal, and so are 0.0 and -0.0. Tensors compare element by element.
    if isinstance(leaf, float | complex):
        return type(leaf), repr(leaf)
    if isinstance(leaf, torch.Tensor):
        return type(leaf), id(leaf)
    if not isinstance(leaf, Hashable):
        raise TypeError(
            f"An argument of type {type(leaf).__name__} is static, and so must be hashable, as for "
            "jax.jit. Freeze it, or register it as a pytree."
        )
    return type(leaf), leaf


class Frame:
    """A pytree with its dynamic leaves taken out. Equal frames differ only in those."""

    def __init__(self, structure: Any, leaves: Sequence[Any], dynamic: Sequence[int]) -> None:
        self._structure = structure
        self._dynamic = dynamic
        taken = set(dynamic)
        self._leaves = [None if i in taken else leaf for i, leaf in enumerate(leaves)]
        statics = tuple((i, _key(leaf)) for i, leaf in enumerate(leaves) if i not in taken)
        self._key = structure, tuple(dynamic), statics
        self._takes_all_in_order = list(dynamic) == list(range(len(leaves)))

    def fill(self, values: Sequence[Any]) -> Any:
        if self._takes_all_in_order:
            return self._structure.unflatten(values)
        leaves = list(self._leaves)
        for position, value in zip(self._dynamic, values, strict=True):
            leaves[position] = value
        return self._structure.unflatten(leaves)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Frame) and self._key == other._key


def split(tree: Any, *kinds: Any) -> tuple[Frame, list[list[Any]]]:
    """Returns the frame of `tree`, and its leaves of each kind, in the order that `fill` takes."""
    leaves, structure = jax.tree_util.tree_flatten(tree)
    groups = [[i for i, leaf in enumerate(leaves) if isinstance(leaf, kind)] for kind in kinds]
    frame = Frame(structure, leaves, [i for group in groups for i in group])
    return frame, [[leaves[i] for i in group] for group in groups]
