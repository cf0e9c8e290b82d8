"""Finds the adapter for a name or a value. Nothing in this package is public.

The adapter of a framework is `ADAPTER` in the module that has the name of the framework's
top-level package. It is imported, and the framework with it, only when it is first needed.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
import sys
from typing import Any

from xla_bridge import _core
from xla_bridge._adapter import Adapter, Device
from xla_bridge.frameworks import _producers

_added_sources: list[Adapter] = []


@functools.cache
def built_in_names() -> tuple[str, ...]:
    return tuple(m.name for m in pkgutil.iter_modules(__path__) if not m.name.startswith("_"))


@functools.cache
def named(name: str) -> Adapter:
    if name not in built_in_names():
        raise ValueError(
            f"There is no framework named {name!r}. Choose from {', '.join(built_in_names())}."
        )
    adapter: Adapter = importlib.import_module(f"{__name__}.{name}").ADAPTER
    return adapter


def add_source(adapter: Adapter) -> None:
    _added_sources.append(adapter)
    _owner_of_type.cache_clear()


def _adapters_for(cls: type) -> list[Adapter]:
    """The adapters of the packages that define `cls` and its bases."""
    packages = (str(base.__module__).partition(".")[0] for base in cls.__mro__)
    # jaxlib defines many of JAX's types.
    names = dict.fromkeys("jax" if package == "jaxlib" else package for package in packages)
    return [named(name) for name in names if name in built_in_names()]


@functools.lru_cache(maxsize=1024)
def _owner_of_type(cls: type) -> Adapter | None:
    return next((a for a in (*_added_sources, *_adapters_for(cls)) if a.owns(cls)), None)


def owner_of(value: Any) -> Adapter | None:
    """Returns the adapter that can describe `value`, or None if it is no tensor."""
    adapter = _owner_of_type(type(value))  # type: ignore[arg-type]
    if adapter is None and (_core.is_capsule(value) or _producers.is_producer(value)):
        return _producers.ADAPTER
    return adapter


def identify_device(device: Any) -> Device | str | None:
    """Returns what a framework's device object stands for, or None if it is none."""
    adapters = *_added_sources, *_adapters_for(type(device))
    return next(filter(None, (adapter.identify(device) for adapter in adapters)), None)


def open_registered_node(value: Any) -> Any:
    """Returns the parts of a node that is registered with JAX's pytrees, or None."""
    if "jax" not in sys.modules:
        return None
    return importlib.import_module(f"{__name__}.jax.nodes").open_node(value)
