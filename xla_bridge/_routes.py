"""The way into each framework: the native loop, backed by the general hand-off."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from xla_bridge import _core, _streams, _trees, frameworks
from xla_bridge._adapter import Adapter, device_caches
from xla_bridge._handoff import HandOff
from xla_bridge._uncompiled import uncompiled

# (tree, device, copy, donate, order, narrow) -> tree
Route = Callable[[Any, Any, Any, Any, Any, Any], Any]


@_streams.keeping_current_device
def route_to(target: Adapter) -> Route:
    @uncompiled
    def general(
        tree: _core.Tree, values: list[Any], indexes: list[int], device: Any, request: _core.Request
    ) -> Any:
        return HandOff(target, tree, values, indexes, device, request).run()

    return _core.Route(
        _trees.TYPES,
        target.capabilities,
        target.intakes(),
        target.keeps_cpu_ids,
        target.secures_loans,
        target.narrows,
        target.spread,
        general,
    ).hand_off


class _Routes(dict[str, Route]):
    @uncompiled
    def __missing__(self, name: str) -> Route:
        route = self[name] = route_to(frameworks.named(name))
        return route


ROUTES = _Routes()
device_caches.append(ROUTES.clear)
