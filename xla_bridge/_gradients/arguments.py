"""The arguments or results of a call, split into tensors and the frame around them."""

from __future__ import annotations

import itertools
import types
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch

from xla_bridge._gradients.containers import Container, attributes_of, open_container

# How many attributes and items deep an object that is no tree is searched for tensors.
_SEARCH_DEPTH = 5

_PLAIN = frozenset({type(None), bool, int, str, bytes})
_OPAQUE = (type, types.ModuleType, *_PLAIN, float, complex)


class Frame:
    """A tree with its dynamic leaves taken out. Equal frames differ only in those.

    Args:
        tokens: One for each node, parents first. A dynamic leaf has the number of its kind, a plain
            container its type and its length or keys, any other container `(Container, itself)`,
            and a static leaf its type and what it is compared by.
        statics: The static leaves, in the same order.
        counts: How many dynamic leaves there are of each kind.
    """

    __slots__ = ("_counts", "_statics", "_tokens")

    def __init__(self, tokens: tuple[Any, ...], statics: list[Any], counts: list[int]) -> None:
        self._tokens = tokens
        self._statics = statics
        self._counts = counts

    def fill(self, values: Sequence[Any]) -> Any:
        """Returns the tree around `values`: the leaves of the first kind, then of the next."""
        if len(values) != sum(self._counts):
            raise ValueError(f"Expected {sum(self._counts)} leaves, got {len(values)}.")
        if type(self._tokens[0]) is int:
            return values[0]
        starts = itertools.accumulate(self._counts[:-1], initial=0)
        groups = [iter(values[start:]) for start in starts]
        return _build(iter(self._tokens), groups, iter(self._statics))

    def paths(self) -> list[str]:
        """Returns the path of each dynamic leaf, such as `[0]['mask']`, in `fill`'s order."""
        leaves = [leaf for leaf in _leaves(iter(self._tokens), "") if leaf[0] is not None]
        return [path for _, path in sorted(leaves, key=lambda leaf: leaf[0] or 0)]

    def statics(self) -> list[tuple[str, Any]]:
        """Returns each static leaf with its path."""
        paths = (path for kind, path in _leaves(iter(self._tokens), "") if kind is None)
        return list(zip(paths, self._statics, strict=True))

    def __hash__(self) -> int:
        return hash(self._tokens)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Frame) and self._tokens == other._tokens


def _build(tokens: Iterator[Any], groups: list[Iterator[Any]], statics: Iterator[Any]) -> Any:
    token = next(tokens)
    if type(token) is int:
        return next(groups[token])
    cls, detail = token
    if cls is dict:
        return {key: _build(tokens, groups, statics) for key in detail}
    if cls is tuple or cls is list:
        return cls([_build(tokens, groups, statics) for _ in range(detail)])
    if cls is Container:
        return detail.rebuild([_build(tokens, groups, statics) for _ in range(detail.arity)])
    return next(statics)


def _leaves(tokens: Iterator[Any], path: str) -> Iterator[tuple[int | None, str]]:
    """Yields the kind of each leaf, which is None for a static one, and its path."""
    token = next(tokens)
    if type(token) is int:
        yield token, path
        return
    cls, detail = token
    if cls is Container:
        labels = detail.labels()
    elif cls is dict or cls is tuple or cls is list:
        labels = [f"[{key!r}]" for key in (detail if cls is dict else range(detail))]
    else:
        yield None, path
        return
    for label in labels:
        yield from _leaves(tokens, path + label)


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


class _Splitter:
    """One walk over a tree."""

    __slots__ = ("containers", "groups", "kinds", "statics", "tokens")

    def __init__(self, kinds: tuple[Any, ...]) -> None:
        self.kinds = kinds
        self.tokens: list[Any] = []
        self.statics: list[Any] = []
        self.groups: list[list[Any]] = [[] for _ in kinds]
        self.containers: list[int] = []  # The ids of those that the walk is inside.

    def add(self, values: Any) -> None:
        tokens, first = self.tokens, self.kinds[0]
        for value in values:
            cls = type(value)
            if cls is tuple or cls is list:
                tokens.append((cls, len(value)))
                self.add(value)
            elif cls is dict:
                tokens.append((cls, tuple(value)))
                self.add(value.values())
            elif cls in _PLAIN:
                tokens.append((cls, value))
                self.statics.append(value)
            elif isinstance(value, first):
                tokens.append(0)
                self.groups[0].append(value)
            else:
                self._add_other(value)

    def _add_other(self, value: Any) -> None:
        for kind in range(1, len(self.kinds)):
            if isinstance(value, self.kinds[kind]):
                self.tokens.append(kind)
                self.groups[kind].append(value)
                return
        opened = None if id(value) in self.containers else open_container(value)
        if opened is None or not self._add_container(value, *opened):
            self.tokens.append((type(value), _compared_by(value)))
            self.statics.append(value)

    def _add_container(self, value: Any, container: Container, children: Sequence[Any]) -> bool:
        """Returns False, having added nothing, if `value` had better stay whole."""
        lists = self.tokens, self.statics, *self.groups
        sizes = [len(each) for each in lists]
        self.tokens.append((Container, container))
        self.containers.append(id(value))
        self.add(children)
        self.containers.pop()
        has_dynamic_leaves = [len(group) for group in self.groups] != sizes[2:]
        if has_dynamic_leaves or not container.may_be_static or not _is_hashable(value):
            return True
        # A configuration object or a Flax linen module reaches the function as the same object.
        for each, size in zip(lists, sizes, strict=True):
            del each[size:]
        return False

    def frame(self) -> Frame:
        return Frame(tuple(self.tokens), self.statics, list(map(len, self.groups)))


def _compared_by(leaf: Any) -> Hashable:
    # 0.0 and -0.0 are equal, and NaN is not equal to itself. Tensors compare element by element.
    if isinstance(leaf, float | complex):
        return repr(leaf)
    # The frame keeps its static leaves alive, so their ids stay theirs.
    return id(leaf) if isinstance(leaf, torch.Tensor) or not _is_hashable(leaf) else leaf


def split(tree: Any, *kinds: Any) -> tuple[Frame, list[list[Any]]]:
    """Returns the frame of arguments, and their leaves of each kind, in `fill`'s order.

    Raises:
        TypeError: A leaf of no kind cannot be hashed, so a change to it would go unseen.
    """
    splitter = _Splitter(kinds)
    splitter.add((tree,))
    frame = splitter.frame()
    if splitter.statics and not _is_hashable(tuple(splitter.statics)):
        path, leaf = next(each for each in frame.statics() if not _is_hashable(each[1]))
        raise TypeError(
            f"An argument of type {type(leaf).__name__}, at {path or 'the root'}, is static, and "
            "so must be hashable, as for jax.jit. Freeze it, or register it as a pytree."
        )
    return frame, splitter.groups


def split_result(tree: Any, *kinds: Any) -> tuple[Frame, list[list[Any]]]:
    """Does for a result what `split` does for arguments. Its static leaves need no hash.

    Raises:
        TypeError: An object that is no tree holds tensors. They would be those of the run that
            found the result's shapes, whatever the arguments of later calls.
    """
    splitter = _Splitter(kinds)
    splitter.add((tree,))
    frame = splitter.frame()
    for path, leaf in frame.statics():
        if inner := _path_to_tensor(leaf, _SEARCH_DEPTH, {}):
            raise TypeError(
                f"Cannot return result{path}: a {type(leaf).__name__} is not a tree, and this one "
                f"holds a tensor at {inner}. Return its tensors in a tuple, dict or dataclass, or "
                "register the type as a pytree. For a Hugging Face cache, pass use_cache=False."
            )
    return frame, splitter.groups


def _path_to_tensor(value: Any, depth: int, searched: dict[int, int]) -> str | None:
    """Returns the path to a tensor or array inside `value`: empty for itself, None for none."""
    if isinstance(value, torch.Tensor | jax.Array | np.ndarray):
        return ""
    if isinstance(value, _OPAQUE) or searched.get(id(value), 0) >= depth:
        return None
    searched[id(value)] = depth
    parts = [(f".{name}", part) for name, part in attributes_of(value).items()]
    if isinstance(value, Mapping):
        parts += [(f"[{key!r}]", part) for key, part in value.items()]
    elif isinstance(value, list | tuple | set | frozenset):
        parts += [(f"[{i}]", part) for i, part in enumerate(value)]
    elif isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        parts += [(f".{name}", c.cell_contents) for name, c in cells if _is_set(c)]
    for label, part in parts:
        if (rest := _path_to_tensor(part, depth - 1, searched)) is not None:
            return label + rest
    return None


def _is_set(cell: types.CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True
