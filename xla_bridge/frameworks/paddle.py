"""PaddlePaddle. It adopts host memory only."""

from __future__ import annotations

from typing import Any

import paddle

from xla_bridge._errors import InvalidTensorError
from xla_bridge._framework import COMMON_DTYPES, Framework
from xla_bridge.frameworks._declared import Declared, Offer


def _export(tensor: Any) -> Any:
    if not tensor.is_dense() or tensor.is_dist():
        raise InvalidTensorError("it is sparse or distributed. Make it dense and local first")
    if not tensor._is_initialized() and 0 not in tensor.shape:
        raise InvalidTensorError("it has no memory: it was cleared, or never initialized")
    # Paddle exports nothing that requires grad. The result also stays put when `tensor` is rebound.
    return tensor.detach()


def _copy(offer: Offer, device: Any) -> Any:
    return paddle.from_dlpack(offer).clone()


ADAPTER = Declared(
    Framework(
        name="paddle",
        types=(paddle.Tensor,),
        adopt=paddle.from_dlpack,
        export=_export,
        copy=_copy,
        dtypes=COMMON_DTYPES | {"bfloat16", "float8_e4m3fn", "float8_e5m2"},
        strides="non-negative",
    )
)
