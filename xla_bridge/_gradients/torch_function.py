"""A torch function or module as a function of a flat list of tensors, and what is known of it."""

from __future__ import annotations

import contextlib
import copy
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

from xla_bridge import _trees, frameworks
from xla_bridge._gradients import supervision
from xla_bridge._gradients.arguments import Frame
from xla_bridge.frameworks import numpy as numpy_framework
from xla_bridge.frameworks.torch.source import DTYPES, dtype_name

Tensors = list[torch.Tensor]


def _skeleton(module: torch.nn.Module, *, share_buffers: bool) -> torch.nn.Module:
    """Returns a copy of a module's Python objects, around the same parameters.

    Calls swap its tensors on JAX's threads, and inference may leave tensors without data in it.
    """
    shared = [*module.parameters(), *(module.buffers() if share_buffers else ())]
    if any(map(torch.nn.parameter.is_lazy, shared)):
        raise ValueError("The module has uninitialized parameters. Call it once in torch first.")
    # Tensors that are plain attributes may be inside a graph, which cannot be copied.
    shared += [v for m in module.modules() for v in vars(m).values() if torch.is_tensor(v)]
    return copy.deepcopy(module, {id(tensor): tensor for tensor in shared})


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
        self._fn: Any = _skeleton(fn, share_buffers=True) if isinstance(fn, torch.nn.Module) else fn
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
        if supervision.CAN_WATCH:
            # It fails on whatever needs data, and the run on zeros shows any error that is real.
            with contextlib.suppress(Exception):
                self._run_without_data(inputs)
                return
        try:
            self._run_on_zeros(inputs)
        except Exception as error:
            error.add_note(
                "wrap_torch ran it on zeros to learn its result; result_shape avoids that."
            )
            raise
        # XLA drops a call whose results are empty, so no later run could show that they are not.
        if any(each.size == 0 for each in self.results) and all(each.size for each in inputs):
            raise ValueError(
                "The torch function returned an empty tensor for inputs of zeros, so its shape may "
                "depend on data, which JAX does not allow. If it does not, pass result_shape."
            )

    def _scratch(self) -> Any:
        return _skeleton(self._fn, share_buffers=False) if self._is_module else self._fn

    def _run_without_data(self, inputs: Sequence[jax.ShapeDtypeStruct]) -> None:
        fn, device = self._scratch(), _default_device(self._fn)
        buffers = [fn.get_buffer(name) for name in self._buffers]
        with torch.no_grad(), supervision.without_data():
            tensors = _zeros(inputs, device)
            with supervision.Supervisor([*tensors, *buffers]) as seen:
                self._learn(self._call(fn, tensors, {}))
        self.is_proven, self.is_random = True, seen.draws > 0
        self.written = {i for i in seen.written if i < len(tensors)}
        numbered = enumerate(self.state.items(), len(tensors))
        self.state = dict(item for i, item in numbered if i in seen.written)

    def _run_on_zeros(self, inputs: Sequence[jax.ShapeDtypeStruct]) -> None:
        device = _default_device(self._fn)
        with torch.no_grad(), supervision.reseeded(0, device):
            self._learn(self._call(self._scratch(), _zeros(inputs, device), {}))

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
        tree = _trees.flatten(result)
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
