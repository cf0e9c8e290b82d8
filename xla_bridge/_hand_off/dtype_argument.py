"""The ways in which a user can name a dtype."""

from __future__ import annotations

import importlib
from typing import Any

from xla_bridge import _core
from xla_bridge._hand_off import trees


def name_of(dtype: Any) -> str:
    """Returns the name that NumPy, JAX and torch all give it."""
    # `np.float32` and `jnp.float32` are classes. torch's dtypes print as "torch.float32".
    given = importlib.import_module("numpy").dtype(dtype) if isinstance(dtype, type) else dtype
    name = str(getattr(given, "name", given)).lower().rpartition(".")[2]
    if name not in _core.DTYPES:
        raise TypeError(
            f"{dtype!r} does not name a dtype. Pass a framework's dtype, or one of "
            f"{', '.join(_core.DTYPES)}."
        )
    return name


def of_leaves(dtype: Any, tree: Any) -> str | list[str | None]:
    """Returns the one name for all leaves of `tree`, or else a name or None for each."""
    if isinstance(dtype, str | type) or not trees.open_node(dtype):
        return name_of(dtype)
    each = trees.broadcast_prefix("dtype", dtype, tree, lambda part: isinstance(part, str | type))
    return [None if part is None else name_of(part) for part in each]
