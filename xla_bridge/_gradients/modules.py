"""Private copies of an `nn.Module`, and what tells that one has gone stale."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from typing import Any

import torch

_SCALARS = (bool, int, float, str, type(None))


class Method(torch.nn.Module):
    """A module whose forward pass is another method of `owner`."""

    PREFIX = "owner."  # Of the names of its parameters.

    def __init__(self, owner: torch.nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.owner = owner
        self._function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self.owner, *args, **kwargs)


def skeleton(module: torch.nn.Module, *, share_buffers: bool) -> torch.nn.Module:
    """Returns a copy of a module's Python objects, around the same parameters.

    Calls swap its tensors on JAX's threads, and inference may leave tensors without data in it.
    """
    shared = [*module.parameters(), *(module.buffers() if share_buffers else ())]
    if any(map(torch.nn.parameter.is_lazy, shared)):
        raise ValueError("The module has uninitialized parameters. Call it once in torch first.")
    # Tensors that are plain attributes may be inside a graph, which cannot be copied.
    shared += [v for m in module.modules() for v in vars(m).values() if torch.is_tensor(v)]
    return copy.deepcopy(module, {id(tensor): tensor for tensor in shared})


def fingerprint(module: torch.nn.Module) -> Hashable:
    """Changes when a mode, an attribute, a tensor, a hook or a submodule is replaced."""
    return tuple(
        value
        if isinstance(value, _SCALARS)
        else tuple(map(id, value.values()))
        if isinstance(value, dict)
        else id(value)
        for each in module.modules()
        for value in vars(each).values()
    )
