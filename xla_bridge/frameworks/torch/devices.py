"""torch's devices and streams. Its index for a GPU is the hardware id."""

from __future__ import annotations

import functools

import torch

from xla_bridge._adapter import HOST, Device

_CUDA, _CUDA_HOST, _ROCM, _ROCM_HOST, _ONEAPI, _OTHER = 2, 3, 10, 11, 14, 12

# torch calls ROCm devices "cuda" too.
_GPU, _PINNED = (_ROCM, _ROCM_HOST) if torch.version.hip else (_CUDA, _CUDA_HOST)
_TYPES = {"cuda": _GPU, "xpu": _ONEAPI}
_MODULES = {_GPU: torch.cuda, _ONEAPI: torch.xpu}

MAY_PIN = bool(torch.version.cuda or torch.version.hip)

# Stream numbers up to this one are the array API's names for default streams, and no handles.
_LAST_SPECIAL_STREAM = 2


@functools.cache
def by_hardware() -> dict[Device, torch.device]:
    found = {HOST: torch.device("cpu")}
    for name, device_type in _TYPES.items():
        for index in range(_MODULES[device_type].device_count()):
            found[device_type, index] = torch.device(name, index)
    return found


def current(device_type: int) -> Device | None:
    if (device_type, 0) not in by_hardware():
        return None
    return device_type, _MODULES[device_type].current_device() if device_type in _MODULES else 0


def current_named(name: str) -> Device | None:
    return current(_TYPES.get(name, HOST[0]))


def memory_of(tensor: torch.Tensor) -> Device:
    if tensor.is_cpu:
        # Pinned memory belongs to no one GPU. torch's own DLPack says 0 too.
        return (_PINNED, 0) if MAY_PIN and tensor.is_pinned() else HOST
    return _TYPES.get(tensor.device.type, _OTHER), tensor.device.index or 0


def can_lend(memory: Device) -> bool:
    return memory[0] != _OTHER


def stream(device: Device) -> int | None:
    """Returns the current stream of `device`, as the array API numbers it."""
    if device[0] != _GPU:
        return None
    handle: int = torch.cuda.current_stream(device[1]).cuda_stream
    return 1 if handle == 0 and _GPU == _CUDA else handle


def make_ready(device: Device, consumer: int | None) -> None:
    """Orders `consumer` after the current stream of `device`, or waits on the host.

    `Tensor.__dlpack__` would do this, but it refuses a device that is not the current one.
    """
    if device[0] not in _MODULES or consumer == -1:
        return
    if consumer is not None and consumer == stream(device):
        return
    producer = _MODULES[device[0]].current_stream(device[1])
    if device[0] == _GPU and consumer is not None and consumer > _LAST_SPECIAL_STREAM:
        torch.cuda.ExternalStream(consumer, device[1]).wait_stream(producer)
    else:
        producer.synchronize()


def synchronize(device: Device) -> None:
    """Waits for every stream of `device`."""
    if device[0] in _MODULES:
        _MODULES[device[0]].synchronize(device[1])
