"""Copies and scans of accelerator memory. JAX makes those that a source's framework cannot."""

from __future__ import annotations

import importlib
from typing import Any

from xla_bridge import _core, frameworks
from xla_bridge.frameworks import _fences
from xla_bridge.frameworks._adapter import Adapter
from xla_bridge.frameworks._dlpack import Block, Device, relabel
from xla_bridge.frameworks._producers import Window
from xla_bridge.frameworks._source import Source


def _by_jax() -> Any:
    return importlib.import_module("xla_bridge.frameworks.jax.device_copy")


def read(source: Source) -> _core.Tensor:
    """Returns the values of `source` on the host, which are read once for all scans and blocks."""
    if source.host is None:
        source.host = source.read() or _by_jax().download(source)
    return source.host


def scan(source: Source, facts: int, dtype: str) -> int:
    """Returns those of `facts` that the elements bear out, for a result of `dtype`."""
    if not source.facts and not _core.host_can_read(source.info.device):
        # JAX would compile its check for each new shape, and batches of tokens keep changing shape.
        overflows = source.overflows(dtype)
        if overflows is None:
            overflows = _by_jax().overflows(source, dtype)
        if overflows is not None:
            return facts & _core.OVERFLOW if overflows else 0
    if facts == _core.OVERFLOW:
        return facts if _core.cast_overflows(read(source), dtype) else 0
    return _core.scan(read(source), facts)


def _compact(source: Source, dtype: str) -> Source:
    copy: Source = source.compact(dtype) or _by_jax().compact(source, dtype)
    return copy


def on_device(source: Source, block: Block | None, dtype: str, compacts: bool) -> Source:
    """Returns `block` of `source` where it lies: as a row-major copy if it `compacts`."""
    if block is not None:
        source = Window(_compact(source, source.info.dtype) if source.facts else source, block)
    return _compact(source, dtype) if compacts else source


def duplicate(target: Adapter, source: Source, home: Device, device: Device) -> Any:
    """Returns the target's own copy on `device` of `source`, which it can view on `home`."""
    exported = relabel(source.export(target.stream(home)), device=home)
    # The target's view owns nothing, so it leaves no loan behind, however late it is dropped.
    unowned = target.adopt(_core.Tensor(exported.info, None), "copy", source)
    copy = target.duplicate(unowned, device)
    if exported.info.nbytes and (owner := frameworks.owner_of(copy)) is not None:
        _fences.order_after_copy(source, exported, owner.describe(copy, target.stream))
    return copy
