"""The containers that a wrapped function takes and returns, besides plain tuples, lists and dicts.

They are those of the hand-offs, plus dataclasses and the nodes of torch's pytrees. A frame outlives
its call, so a container is described here without a reference to its children.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import torch

from xla_bridge._hand_off import trees
from xla_bridge.frameworks.torch.private import pytree_node

# Stands where a child was.
_HOLE = object()
_SETTINGS = (bool, int, float, str, type(None))


@dataclasses.dataclass(eq=False, slots=True)
class Container:
    """A container without its children.

    Attributes:
        detail: With `cls` and `arity`, what tells it from another. It needs no hash.
        labels: Returns each child's step of a path.
        may_be_static: JAX takes it for a leaf, so one without tensors can stay whole.
    """

    cls: type
    arity: int
    detail: Any
    rebuild: Callable[[list[Any]], Any]
    labels: Callable[[], list[str]]
    may_be_static: bool = False

    def __hash__(self) -> int:
        return hash((self.cls, self.arity))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Container):
            return False
        return (self.cls, self.arity, self.detail) == (other.cls, other.arity, other.detail)


Opened = tuple[Container, Sequence[Any]]


def attributes_of(value: Any) -> dict[str, Any]:
    """Returns what an object has in its `__dict__` and its slots."""
    found = dict(getattr(value, "__dict__", ()))
    for cls in type(value).__mro__:
        if "__slots__" in vars(cls) or cls is functools.partial:
            for name, slot in vars(cls).items():
                if isinstance(slot, types.MemberDescriptorType) and hasattr(value, name):
                    found[name] = getattr(value, name)
    return found


def _open_as_hand_offs_do(value: Any, detail: Any, *, may_be_static: bool) -> Opened | None:
    if (node := trees.open_node(value)) is None:
        return None
    children, _, rebuild = node
    # The hand-offs rebuild a container from the original, so a hollow copy takes its place.
    hollow = trees.open_node(rebuild([_HOLE] * len(children)))
    assert hollow is not None
    _, labels, rebuild = hollow
    return Container(type(value), len(children), detail, rebuild, labels, may_be_static), children


def _open_mapping(mapping: Mapping[Any, Any]) -> Opened | None:
    # Other attributes, such as a BatchEncoding's offsets, are new in each batch.
    settings = {k: v for k, v in attributes_of(mapping).items() if isinstance(v, _SETTINGS)}
    detail = list(mapping), settings, getattr(mapping, "default_factory", None)
    return _open_as_hand_offs_do(mapping, detail, may_be_static=True)


def _open_jax_node(value: Any) -> Opened | None:
    calls = itertools.count()
    # Only the first object asked about is `value`; one level is wanted.
    structure: Any
    children, structure = jax.tree_util.tree_flatten(value, lambda _: next(calls) > 0)
    if structure.node_data() is None:
        return None
    arity = len(children)

    def labels() -> list[str]:
        node = trees.open_node(structure.unflatten([_HOLE] * arity))
        return [] if node is None else node[1]()

    return Container(type(value), arity, structure, structure.unflatten, labels), children


def _open_tuple(value: tuple[Any, ...]) -> Opened:
    cls, arity = type(value), len(value)
    # torch.return_types name their fields here.
    fields = getattr(cls, "__match_args__", ())

    def labels() -> list[str]:
        return [f".{fields[i]}" if i < len(fields) else f"[{i}]" for i in range(arity)]

    return Container(cls, arity, None, cls, labels, may_be_static=True), value


def _open_torch_node(value: Any, node: Any) -> Opened:
    children, context = node.flatten_fn(value)
    arity = len(children)

    def rebuild(children: list[Any]) -> Any:
        return node.unflatten_fn(children, context)

    def labels() -> list[str]:
        if node.flatten_with_keys_fn is None:
            return [f"[{i}]" for i in range(arity)]
        return [str(key) for key, _ in node.flatten_with_keys_fn(rebuild([_HOLE] * arity))[0]]

    return Container(type(value), arity, context, rebuild, labels, may_be_static=True), children


def _open_dataclass(value: Any) -> Opened:
    cls, attributes = type(value), attributes_of(value)
    names = list(attributes)

    def rebuild(children: list[Any]) -> Any:
        # __post_init__ has run on these values once, and may not expect the other framework's.
        rebuilt = object.__new__(cls)
        for name, child in zip(names, children, strict=True):
            object.__setattr__(rebuilt, name, child)
        return rebuilt

    def labels() -> list[str]:
        return [f".{name}" for name in names]

    container = Container(cls, len(names), names, rebuild, labels, may_be_static=True)
    return container, list(attributes.values())


def open_container(value: Any) -> Opened | None:
    """Returns a container's description and its children, or None for a leaf."""
    if isinstance(value, float | type | torch.Tensor | torch.nn.Module):
        return None
    # JAX would sort a dict's keys and drop its attributes, so these come before its registry.
    if isinstance(value, dict):
        return _open_mapping(value)
    if (opened := _open_jax_node(value)) is not None:
        return opened
    if isinstance(value, Mapping):
        return _open_mapping(value)
    if isinstance(value, tuple):
        return _open_tuple(value)
    if isinstance(value, list):
        return _open_as_hand_offs_do(value, None, may_be_static=True)
    if (node := pytree_node(type(value))) is not None:
        return _open_torch_node(value, node)
    return _open_dataclass(value) if dataclasses.is_dataclass(value) else None
