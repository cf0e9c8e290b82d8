"""JAX."""

from xla_bridge.frameworks.jax.adapter import Jax

ADAPTER = Jax()
