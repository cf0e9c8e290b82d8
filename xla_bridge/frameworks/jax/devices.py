"""JAX's devices, by hardware id."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.extend.backend

from xla_bridge import _core
from xla_bridge._adapter import Device, device_caches
from xla_bridge._errors import DeviceError

_single_device_sharding: Any = getattr(jax.sharding, "make_single_device_sharding", None) or (
    jax.sharding.SingleDeviceSharding
)


@functools.cache
def by_hardware() -> dict[Device, jax.Device]:
    """Returns this process's devices. JAX's own ids and order say nothing of the hardware."""
    found = {}
    for name, client in jax.extend.backend.backends().items():
        if (platform := _core.platform_named(name)) is None:
            continue
        for device in client.local_devices():
            found[platform.device_type, device.local_hardware_id] = device
    return found


@functools.cache
def _hardware() -> dict[jax.Device, Device]:
    return {device: memory for memory, device in by_hardware().items()}


def identify(device: jax.Device, memory_kind: str | None = None) -> Device:
    if device not in _hardware():
        raise DeviceError(f"{device!r} is not a device of this process, or its platform is unknown")
    return _hardware()[device]


@functools.cache
def sharding_on(memory: Device) -> jax.sharding.Sharding:
    sharding: jax.sharding.Sharding = _single_device_sharding(by_hardware()[memory])
    return sharding


class _Caches:
    """What JAX clears together with its backends."""

    @staticmethod
    def cache_clear() -> None:
        for clear in device_caches:
            clear()


device_caches += [by_hardware.cache_clear, _hardware.cache_clear, sharding_on.cache_clear]
jax.extend.backend.register_backend_cache(_Caches, "xla_bridge")
