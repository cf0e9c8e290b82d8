"""A torch function or module as a function of a flat list of tensors, and what is known of it."""

from __future__ import annotations

import numbers
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch

from xla_bridge import _trees, frameworks
from xla_bridge._gradients import modules, supervision
from xla_bridge._gradients.arguments import Frame
from xla_bridge.frameworks import numpy as numpy_framework
from xla_bridge.frameworks.jax.private import eagerly
from xla_bridge.frameworks.torch.source import DTYPES, dtype_name

Tensors = list[torch.Tensor]


def _default_device(fn: Any) -> torch.device:
    if isinstance(fn, torch.nn.Module) and (parameter := next(fn.parameters(), None)) is not None:
        return parameter.device
    torch_adapter = frameworks.named("torch")
    memory = frameworks.named("jax").identify(jax.local_devices()[0])
    device: torch.device = torch_adapter.devices().get(memory, torch.device("cpu"))  # type: ignore[arg-type]
    return device


def _struct(tensor: torch.Tensor) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(numpy_framework.DTYPES[dtype_name(tensor.dtype)])
    return jax.ShapeDtypeStruct(tuple(tensor.shape), dtype)


def _zeros(inputs: Sequence[jax.ShapeDtypeStruct], device: torch.device) -> Tensors:
    dtypes = (DTYPES[numpy_framework.dtype_name(each.dtype)] for each in inputs)
    return [
        torch.zeros(x.shape, dtype=d, device=device) for x, d in zip(inputs, dtypes, strict=True)
    ]


class TorchFunction:
    """`fn` for one frame of `(params, args, kwargs)` and one set of shapes.

    Attributes:
        results: The shape of each tensor that it returns.
        state: The shape of each buffer of the module that it updates, by name.
        is_proven: It ran without data, so no branch that depends on data hides a write or a draw.
        is_random: It draws, or may.
        written: The inputs that it writes to, and so gets copies of.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        frame: Frame,
        inputs: Sequence[jax.ShapeDtypeStruct],
        result_shape: Any,
    ) -> None:
        self._frame = frame
        self._lock = threading.RLock()
        self._is_module = isinstance(fn, torch.nn.Module)
        self._fn: Any = (
            modules.skeleton(fn, share_buffers=True) if isinstance(fn, torch.nn.Module) else fn
        )
        self._paths: list[str] | None = None
        self.is_proven = False
        self.is_random = True
        self.written = set() if supervision.CAN_WATCH else set(range(len(inputs)))
        params, args, kwargs = frame.fill(inputs)
        buffers = dict(fn.named_buffers()) if isinstance(fn, torch.nn.Module) else {}
        self._buffers = {name: b for name, b in buffers.items() if name not in (params or ())}
        self.state = {name: _struct(buffer) for name, buffer in self._buffers.items()}
        if result_shape is None:
            self._infer(inputs)
        else:
            self._declare(result_shape(*args, **kwargs) if callable(result_shape) else result_shape)

    def _declare(self, shapes: Any) -> None:
        self._tree = _trees.flatten(shapes)
        self._paths = self._tree.paths()
        self._is_tensor = [True] * len(self._paths)
        self.results = [
            jax.ShapeDtypeStruct(tuple(leaf.shape), jax.dtypes.canonicalize_dtype(leaf.dtype))
            for leaf in self._tree.leaves()
        ]

    def _infer(self, inputs: Sequence[jax.ShapeDtypeStruct]) -> None:
        # The function may itself call JAX, which must not join the trace that we are in.
        with eagerly(), torch.no_grad():
            if not (supervision.CAN_WATCH and self._run_without_data(inputs)):
                self._run_on_zeros(inputs)

    def _scratch(self) -> Any:
        return modules.skeleton(self._fn, share_buffers=False) if self._is_module else self._fn

    def _run_without_data(self, inputs: Sequence[jax.ShapeDtypeStruct]) -> bool:
        fn = self._scratch()
        buffers = [fn.get_buffer(name) for name in self._buffers]
        # Only the inputs lack data, so a table that the function builds and keeps is a real one.
        with supervision.without_data():
            tensors = _zeros(inputs, _default_device(self._fn))
        try:
            with supervision.Rehearsal([*tensors, *buffers]) as seen:
                result = self._call(fn, tensors, {})
        except supervision.WouldWrite:
            raise ValueError(
                "The torch function updates a tensor that is neither an input nor a buffer of the "
                "wrapped module, and the backward pass would update it again. Wrap the module "
                "that owns it, or pass it in."
            ) from None
        except Exception:
            # It needs data. The run on zeros shows any error that is real.
            return False
        self._check_buffers_kept(fn, buffers)
        self._learn(result)
        self.is_proven, self.is_random = True, seen.draws > 0
        self.written = {i for i in seen.written if i < len(tensors)}
        numbered = enumerate(self.state.items(), len(tensors))
        self.state = dict(item for i, item in numbered if i in seen.written)
        return True

    def _run_on_zeros(self, inputs: Sequence[jax.ShapeDtypeStruct]) -> None:
        fn, device = self._scratch(), _default_device(self._fn)
        buffers = [fn.get_buffer(name) for name in self._buffers]
        try:
            with supervision.reseeded(0, device):
                self._learn(self._call(fn, _zeros(inputs, device), {}))
        except Exception as error:
            error.add_note(
                "wrap_torch ran it on zeros to learn its result; result_shape avoids that."
            )
            raise
        self._check_buffers_kept(fn, buffers)
        if any(isinstance(leaf, numbers.Number | np.ndarray) for leaf in self._tree.leaves()):
            raise TypeError(
                "The torch function returns a number or a NumPy array, which may depend on data "
                "and would be frozen. Return a tensor."
            )
        # XLA drops a call whose results are empty, so no later run could show that they are not.
        if any(each.size == 0 for each in self.results) and all(each.size for each in inputs):
            raise ValueError(
                "The torch function returned an empty tensor for inputs of zeros, so its shape may "
                "depend on data, which JAX does not allow. If it does not, pass result_shape."
            )

    def _check_buffers_kept(self, fn: Any, before: Tensors) -> None:
        for name, buffer in zip(self._buffers, before, strict=True):
            if fn.get_buffer(name) is not buffer:
                raise ValueError(f"The module replaces its buffer {name!r}. Update it in place.")

    def _learn(self, result: Any) -> None:
        self._tree = _trees.flatten(result)
        self._is_tensor = list(map(torch.is_tensor, self._tree.leaves()))
        self.results = [_struct(leaf) for leaf in self._tree.leaves() if torch.is_tensor(leaf)]

    def _call(self, fn: Any, tensors: Tensors, state: dict[str, torch.Tensor]) -> Any:
        params, args, kwargs = self._frame.fill(tensors)
        if not self._is_module:
            return fn(*args, **kwargs)
        with self._lock:
            if params is None and not state:
                return fn(*args, **kwargs)
            return torch.func.functional_call(fn, {**(params or {}), **state}, args, kwargs)

    def current_state(self) -> Tensors:
        return [self._buffers[name].clone() for name in self.state]

    def __call__(self, tensors: Tensors, state: Tensors | None = None) -> Tensors:
        """Returns the tensors of the result. With `state`, the module's own is left alone."""
        if self.written:
            tensors = [t.clone() if i in self.written else t for i, t in enumerate(tensors)]
        copies = {}
        if state:
            pairs = zip(self.state, state, strict=True)
            copies = {name: t.to(self._buffers[name].dtype, copy=True) for name, t in pairs}
        result = self._call(self._fn, tensors, copies)
        if type(result) is torch.Tensor and len(self._is_tensor) == 1:
            return [result]
        is_flat = type(result) in (list, tuple) and self._paths is None
        if is_flat and all(type(each) is torch.Tensor for each in result):
            return list(result)
        tree = _trees.flatten(result)
        if any(map(supervision.is_without_data, tree.leaves())):
            raise RuntimeError(
                "The torch function kept a tensor from the run without data that found its shapes. "
                "Reset what it caches, and pass result_shape."
            )
        if self._paths is None:
            return [leaf for leaf in tree.leaves() if isinstance(leaf, torch.Tensor)]
        by_path = dict(zip(tree.paths(), tree.leaves(), strict=True))
        if by_path.keys() != set(self._paths):
            raise ValueError(
                f"result_shape has the leaves {self._paths}, and the result {list(by_path)}."
            )
        return [by_path[path] for path in self._paths]

    def rebuild(self, arrays: Sequence[Any]) -> Any:
        """Returns the result's tree around `arrays`."""
        rest = iter(arrays)
        pairs = zip(self._tree.leaves(), self._is_tensor, strict=True)
        return self._tree.rebuild([next(rest) if is_tensor else leaf for leaf, is_tensor in pairs])
