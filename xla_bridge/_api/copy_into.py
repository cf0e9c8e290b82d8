"""Writes into existing tensors. The work is in `_hand_off/writes.py`, which imports torch."""

from __future__ import annotations

from typing import Any

from xla_bridge._hand_off.uncompiled import uncompiled


@uncompiled
def copy_into(destination: Any, source: Any, *, strict: bool = True) -> None:
    """Writes the values of `source` into the tensors of `destination`, in place.

        xb.copy_into(model, params)

    Leaves are matched by path, with its steps joined by dots, so `{"fc": {"bias": b}}` matches a
    module's "fc.bias". Keys, shapes, ties and casts are all checked before the first write. A
    sharded source is written shard by shard. It needs torch.

    Args:
        destination: A torch module, or a tree of writable tensors, DTensors and XLA tensors too.
        source: A tree of tensors of any framework, or a module. Each is cast to the dtype of its
            destination.
        strict: Whether every leaf of each side needs a match. Of tied destinations, one is enough.

    Raises:
        InvalidTensorError: The keys, a shape or a tie do not match, or a destination is read-only.
        NarrowingError: A value does not fit in the dtype of its destination.
    """
    from xla_bridge._hand_off import writes

    writes.copy_into(destination, source, strict=strict)
