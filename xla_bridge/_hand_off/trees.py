"""Which objects are containers, and how to rebuild each kind."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

from xla_bridge import _core, frameworks
from xla_bridge._hand_off.uncompiled import uncompiled

# (children, labels, rebuild): `labels()` gives each child's step of a path.
Node = tuple[Sequence[Any], Callable[[], list[str]], Callable[[list[Any]], Any]]


def _open_mapping(mapping: Mapping[Any, Any]) -> Node:
    keys = list(mapping)

    def rebuild(children: list[Any]) -> Any:
        items = zip(keys, children, strict=True)
        cls = type(mapping)
        # The default copy of a wrapper would share the dict that it wraps.
        if not (
            isinstance(mapping, MutableMapping)
            and (dict in cls.__mro__ or hasattr(cls, "__copy__"))
        ):
            return cls(dict(items))  # type: ignore[call-arg]
        # A copy keeps what the constructor would not: a state_dict's metadata, a default factory.
        rebuilt = copy.copy(mapping)
        if cls.__dictoffset__ and vars(mapping) is mapping:
            rebuilt.__dict__ = rebuilt  # type: ignore[assignment]
        for key, child in items:
            rebuilt[key] = child
        return rebuilt

    return [mapping[key] for key in keys], lambda: [f"[{key!r}]" for key in keys], rebuild


def _open_tensor_dict(tensors: Any) -> Node:
    keys = list(tensors.keys())
    before = [tensors[key] for key in keys]

    def rebuild(children: list[Any]) -> Any:
        items = dict(zip(keys, children, strict=True))
        changed = (new for new, old in zip(children, before, strict=True) if new is not old)
        tensordict = sys.modules["tensordict"]
        if not all(
            isinstance(each, sys.modules["torch"].Tensor | tensordict.TensorDictBase)
            for each in changed
        ):
            return items  # It can hold no other framework's tensors.
        names = tensors.names if any(tensors.names) else None
        return tensordict.TensorDict(items, tensors.batch_size, names=names)

    return before, lambda: [f"[{key!r}]" for key in keys], rebuild


def _open_sequence(sequence: Any) -> Node:
    cls = type(sequence)
    if isinstance(sequence, tuple) and hasattr(cls, "_fields"):
        return sequence, lambda: [f".{field}" for field in cls._fields], cls._make

    def rebuild(children: list[Any]) -> Any:
        if all(new is old for new, old in zip(children, sequence, strict=True)):
            return sequence
        if isinstance(sequence, tuple):
            return cls(children)
        rebuilt = copy.copy(sequence)
        rebuilt[:] = children
        return rebuilt

    return tuple(sequence), lambda: [f"[{i}]" for i in range(len(sequence))], rebuild


_open_registered: Callable[[Any], Node | None] = frameworks.open_registered_node


def open_node(value: Any) -> Node | None:
    """Returns the parts of a container, or None for a leaf."""
    cls = type(value)
    if (adapter := frameworks.owner_of(value)) is not None:
        # A Flax variable forwards `__dlpack__` to its array, and must not be replaced by that.
        if not frameworks.is_known_type(cls) and (node := _open_registered(value)):
            return node
        if hasattr(cls, "__dlpack__") or _core.is_capsule(value):
            with _core.KeepCurrentDevice():  # Making a describer may try its framework out.
                TYPES.add(cls, adapter.describer(cls))
        return None
    # JAX would sort a dict's keys and drop its attributes, so these come before its registry.
    if isinstance(value, dict):
        return _open_mapping(value)
    if frameworks.is_instance(value, "tensordict", "TensorDictBase"):
        return _open_tensor_dict(value)
    if (node := _open_registered(value)) is not None:
        return node
    if isinstance(value, Mapping):
        return _open_mapping(value)
    if isinstance(value, list | tuple):
        return _open_sequence(value)
    return None


TYPES = _core.TypeTable(uncompiled(open_node))


def flatten(tree: Any) -> _core.Tree:
    return _core.Tree(tree, TYPES)


def subject(path: str) -> str:
    """What an error calls the leaf at `path`."""
    return f"tree{path}" if path else "the tensor"


def broadcast_prefix(
    option: str, prefix: Any, tree: Any, is_leaf: Callable[[Any], bool]
) -> list[Any]:
    """Returns, for each leaf of `tree`, the leaf above it of `prefix`, which is `option`."""
    found: list[Any] = []
    stack = [(prefix, tree, "")]
    while stack:
        part, subtree, path = stack.pop()
        outer = None if part is None or is_leaf(part) else open_node(part)
        if outer is None:
            found += [part] * len(flatten(subtree).leaves())
            continue
        parts = dict(zip(outer[1](), outer[0], strict=True))
        inner = open_node(subtree)
        labels = [] if inner is None else inner[1]()
        if inner is None or parts.keys() != set(labels):
            raise ValueError(
                f"{option} is not a prefix of the tree: {option}{path} has the entries "
                f"{', '.join(parts) or 'none'}, and tree{path} has {', '.join(labels) or 'none'}."
            )
        pairs = zip(labels, inner[0], strict=True)
        stack += reversed([(parts[label], child, path + label) for label, child in pairs])
    return found
