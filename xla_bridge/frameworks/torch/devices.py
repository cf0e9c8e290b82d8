"""torch's devices."""

from __future__ import annotations

import torch

from xla_bridge._adapter import HOST, Device
from xla_bridge._errors import DeviceError

MAY_PIN = False


def memory_of(tensor: torch.Tensor) -> Device:
    if tensor.is_cpu:
        return HOST
    raise DeviceError(f"torch's {tensor.device.type} devices are not supported")
