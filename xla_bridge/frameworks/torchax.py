"""torchax, whose tensors each wrap a `jax.Array`. So it is JAX, with a layer on and off."""

from __future__ import annotations

from typing import Any

import jax
import torchax

from xla_bridge import _core
from xla_bridge.frameworks import jax as jax_framework
from xla_bridge.frameworks._adapter import StreamFor
from xla_bridge.frameworks._source import Source
from xla_bridge.frameworks.jax.adapter import Jax
from xla_bridge.frameworks.torch.source import DTYPES


def _wrap(leaf: Any) -> Any:
    is_array = isinstance(leaf, jax.Array)
    return torchax.tensor.Tensor(leaf, torchax.default_env()) if is_array else leaf


class _Torchax(Jax):
    wrap = staticmethod(lambda result: jax.tree.map(_wrap, result))

    def owns(self, cls: type) -> bool:
        return issubclass(cls, torchax.tensor.Tensor | torchax.view.View)

    def describer(self, cls: type) -> _core.Describer | None:
        return None

    def is_traced(self, value: Any) -> bool:
        return super().is_traced(value.jax())

    def describe(self, value: Any, stream_for: StreamFor) -> Source:
        return jax_framework.ADAPTER.describe(value.jax(), stream_for)

    def dtype(self, name: str) -> Any:
        return DTYPES.get(name, name)


ADAPTER = _Torchax()
