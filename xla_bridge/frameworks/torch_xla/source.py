"""A torch_xla tensor as the source of a hand-off."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch_xla.utils import dlpack

from xla_bridge import _core
from xla_bridge._adapter import CPU, Adapter, Part, Source, box_of, relabel
from xla_bridge.frameworks.torch import private as torch_private
from xla_bridge.frameworks.torch import source as torch_source
from xla_bridge.frameworks.torch_xla import devices, private

# torch_xla holds these, but its DLPack does not know them.
COPIED_DTYPES = ("float8_e4m3fn", "float8_e5m2")


class _DownloadedShard(Source):
    facts = _core.NO_EXPORT

    def __init__(self, adapter: Adapter, shard: Any) -> None:
        self._host = torch_source.as_tensor(shard.unpadded_data)
        info = self._host.info
        device = devices.by_name()[shard.shard_device]
        super().__init__(adapter, None, _core.TensorInfo(0, device, info.dtype, info.shape))

    def read(self) -> _core.Tensor:
        return self._host


class XlaSource(Source):
    is_pending = True

    def __init__(self, adapter: Adapter, tensor: torch.Tensor) -> None:
        self.tensor: torch.Tensor = getattr(tensor, "global_tensor", tensor)  # XLAShardedTensor's.
        dtype = torch_source.dtype_name(tensor.dtype)
        device = devices.identify(self.tensor.device)
        super().__init__(adapter, tensor, _core.TensorInfo(0, device, dtype, tensor.shape))
        can_export = private.CAN_EXPORT and device[0] == CPU and not xr.is_spmd()
        if not can_export or dtype in COPIED_DTYPES:
            self.facts = _core.NO_EXPORT

    def settle(self) -> None:
        """Takes its buffer, right after `private.materialize`."""
        self.is_pending = False
        if self.facts:
            return
        self._buffer = _core.take_capsule(dlpack.to_dlpack(self.tensor))
        # Flags such as XLA_USE_BF16 make the buffer another dtype than the tensor.
        if (self._buffer.info.dtype, self._buffer.info.shape) == (self.info.dtype, self.info.shape):
            self.info = self._buffer.info.replace(device=self.info.device)
        else:
            self.facts = _core.NO_EXPORT

    @functools.cached_property
    def _parts(self) -> list[Part]:
        sharded = xs.wrap_if_sharded(self.tensor)
        if not isinstance(sharded, xs.XLAShardedTensor):
            return []
        shape = self.info.shape
        whole = (slice(None),) * len(shape)
        return [
            Part(
                box_of(whole if s.indices is ... else s.indices, shape),
                _DownloadedShard(self.adapter, s),
            )
            for s in sharded.local_shards
        ]

    def parts(self) -> list[Part]:
        # A pending tensor has no sharding until its graph has been compiled.
        return self._parts if xr.is_spmd() and not self.is_pending else []

    def sharding(self) -> Any:
        if not self.parts() or xr.process_count() > 1:
            return None
        from xla_bridge.frameworks.jax import shardings

        return shardings.of_parts(self.parts(), self.info.shape)

    def export(self, stream: int | None) -> _core.Tensor:
        return relabel(self._buffer, device=self.info.device)

    def read(self) -> _core.Tensor:
        return torch_source.as_tensor(self.tensor.detach().cpu()) if self.facts else self._buffer

    def alias(self) -> torch.Tensor:
        # A lazy clone is the same buffer, and outlives `retire`.
        return self.tensor.detach().clone()

    def version(self) -> int | None:
        return torch_private.version(self.tensor)

    def is_aliased(self, ledger: _core.LedgerSnapshot) -> bool:
        # Pending graphs, lazy clones and torch_xla's cache of constants share buffers unseen.
        return True

    def retire(self) -> None:
        torch_source.empty_out(self.tensor)
