"""PyTorch."""

from xla_bridge.frameworks.torch.adapter import Torch

ADAPTER = Torch()
