"""Hand-offs of a tensor, or of any pytree of them, to a framework."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING, Any, Literal

from xla_bridge._api.typing import Gives
from xla_bridge._hand_off import moves
from xla_bridge._hand_off.targets import TARGETS, uncommitted_jax
from xla_bridge._hand_off.uncompiled import breaks_graph, hand_off

if TYPE_CHECKING:
    import jax  # noqa: F401
    import numpy.typing as npt  # noqa: F401
    import torch  # noqa: F401

Order = Literal["K", "C"]
Narrow = Literal["check", "allow", "raise"]


@Gives["jax.Array"]()
@breaks_graph
def to_jax(
    tree: Any,
    *,
    device: Any = None,
    copy: bool | None = None,
    donate: bool = False,
    order: Order = "K",
    narrow: Narrow = "check",
    dtype: Any = None,
    committed: bool = True,
) -> Any:
    """Returns `tree` with each tensor as a `jax.Array`.

        batch = xb.to_jax({"image": images, "label": labels})

    Args:
        tree: A tensor of any framework, a DLPack capsule, or a pytree of them. Other leaves, PRNG
            keys and NumPy scalars among them, pass through. The tree keeps its types and key
            order, and tied leaves stay tied.
        device: Where to put the results: any framework's device, a string such as "cuda:1", a
            DLPack pair, a `Sharding`, a `PartitionSpec` for the current mesh, or a pytree prefix of
            these. By default each tensor stays on the hardware where it is.
        copy: None shares memory where that is possible and correct. False shares or raises.
            True gives an independent row-major snapshot, in memory that JAX owns.
        donate: Give the sources up. Each is retired, so nothing can write under JAX.
        order: "K" shares a transposed source as it lies. "C" gives row-major arrays, which
            compiled executables need.
        narrow: For 64-bit data while x64 mode is off. "check" narrows if no integer changes and
            no finite float becomes infinite, "allow" casts as JAX does, "raise" always raises.
            A cast is checked in the same way, unless this is "allow".
        dtype: Any framework's dtype or its name, or a pytree prefix of these. A floating dtype
            applies to the floating tensors below it, and an integer dtype to the integer ones.
        committed: False places the results as `jnp.asarray` would: on JAX's default device, and
            free to join sharded arguments.

    Raises:
        CopyRequiredError: `copy=False` cannot be kept.
        NarrowingError: `narrow` forbids a cast.
        DeviceError: JAX has no such device.
        InvalidTensorError: A tensor is malformed or spent, or JAX lacks its dtype.
    """
    target = TARGETS["jax"] if committed else uncommitted_jax()
    if donate:
        return moves.run(target, tree, device, copy, donate, order, narrow, dtype)
    return hand_off(target, tree, device, copy, donate, order, narrow, None, dtype)


@Gives["torch.Tensor"]()
@breaks_graph
def to_torch(
    tree: Any,
    *,
    device: Any = None,
    copy: bool | None = None,
    donate: bool = False,
    dtype: Any = None,
) -> Any:
    """Returns `tree` with each tensor as a `torch.Tensor`. The options are those of `to_jax`.

        model.load_state_dict(xb.to_torch(params))

    JAX assumes that its arrays never change, and torch cannot mark a tensor read-only: to write
    to the results, pass `donate=True` or `copy=True`.
    """
    if donate:
        return moves.run(TARGETS["torch"], tree, device, copy, donate, "K", "check", dtype)
    return hand_off(TARGETS["torch"], tree, device, copy, donate, "K", "check", None, dtype)


@Gives["torch.Tensor"]()
@breaks_graph
def to_torch_xla(
    tree: Any,
    *,
    device: Any = None,
    copy: bool | None = None,
    donate: bool = False,
    dtype: Any = None,
) -> Any:
    """Returns `tree` with each tensor as a torch_xla tensor. The options are those of `to_jax`.

        gradient = xb.to_torch_xla(jax_gradient)

    torch_xla reads a loan only when its graph runs, so a mutable source is copied unless
    `copy=False` or `donate=True`. In SPMD mode `device` may be a JAX `NamedSharding`.
    """
    if donate:
        return moves.run(TARGETS["torch_xla"], tree, device, copy, donate, "K", "check", dtype)
    return hand_off(TARGETS["torch_xla"], tree, device, copy, donate, "K", "check", None, dtype)


@Gives["npt.NDArray[Any]"]()
@breaks_graph
def to_numpy(
    tree: Any, *, copy: bool | None = None, donate: bool = False, dtype: Any = None
) -> Any:
    """Returns `tree` with each tensor as a `numpy.ndarray`. The options are those of `to_jax`.

        metrics = xb.to_numpy({"loss": loss, "logits": logits})

    A loan of a `jax.Array` is read-only. bfloat16 and float8 arrive as `ml_dtypes` types.
    """
    if donate:
        return moves.run(TARGETS["numpy"], tree, None, copy, donate, "K", "check", dtype)
    return hand_off(TARGETS["numpy"], tree, None, copy, donate, "K", "check", None, dtype)


@breaks_graph
def convert(
    tree: Any,
    to: str | types.ModuleType,
    *,
    device: Any = None,
    copy: bool | None = None,
    donate: bool = False,
    order: Order = "K",
    narrow: Narrow = "check",
    dtype: Any = None,
) -> Any:
    """Hands `tree` to the framework `to`, a name or a module. The options are those of `to_jax`.

    tensors = xb.convert(arrays, "torch", copy=True)
    """
    if donate:
        return moves.run(TARGETS[to], tree, device, copy, donate, order, narrow, dtype)
    return hand_off(TARGETS[to], tree, device, copy, donate, order, narrow, None, dtype)
