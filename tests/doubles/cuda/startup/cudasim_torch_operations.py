"""Arithmetic on CUDA tensors, done by torch's CPU kernels between two stream-ordered copies.

torch ships machine code only, which the simulated driver cannot run. These operations block the
host, and so hide races. A test of a race must use fill_, copy_ or clone, which run on the stream.
"""

import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# Each name stands for all of its overloads, and for those of its in-place form.
_OPERATIONS = {
    "arithmetic": "abs add addcdiv addcmul div lerp mul neg pow reciprocal remainder sub",
    "functions": "ceil cos exp floor log round rsqrt sgn sigmoid sign sin sqrt tanh",
    "comparisons": "eq equal ge gt isnan le lt ne",
    "logic": "logical_and logical_not logical_or logical_xor",
    "bits": "__lshift__ __rshift__ bitwise_and bitwise_not bitwise_or bitwise_xor",
    "selection": "clamp clamp_max clamp_min masked_fill maximum minimum nan_to_num where",
    "indexing": "_index_put_impl cat flip gather index index_select masked_select nonzero",
    "reductions": "all amax amin aminmax any argmax argmin count_nonzero max mean min prod sum",
    "statistics": "cumsum kthvalue linalg_vector_norm sort std topk var",
    "creation": "arange linspace normal random uniform",
    "products": "addmm addmv bmm dot mm",
    "layers": "_log_softmax _softmax gelu mse_loss nll_loss_forward relu threshold",
    "gradients": "_log_softmax_backward_data _softmax_backward_data gelu_backward "
    "mse_loss_backward nll_loss_backward sigmoid_backward tanh_backward threshold_backward",
}


def _written_arguments(operation, args, kwargs):
    parameters = operation._schema.arguments
    values = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return [values[parameter.name] for parameter in parameters if parameter.is_write]


def _on_host(operation):
    def run(*args, **kwargs):
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.is_cuda]
        copies = {id(tensor): tensor.cpu() for tensor in tensors}
        host_args, host_kwargs = tree_map_only(
            torch.Tensor, lambda tensor: copies.get(id(tensor), tensor), (args, kwargs)
        )
        result = operation(*host_args, **host_kwargs)
        written = {}
        for tensor in _written_arguments(operation, args, kwargs):
            copy = copies[id(tensor)]
            if tensor.shape != copy.shape:  # An `out` argument may arrive empty.
                tensor.resize_(copy.shape)
            # Through `data`, since the dispatcher has already counted this write as a version.
            tensor.data.copy_(copy)
            written[id(copy)] = tensor

        def to_device(tensor):
            return written[id(tensor)] if id(tensor) in written else tensor.to(tensors[0].device)

        return tree_map_only(torch.Tensor, to_device, result)

    return run


def _overloads_with_cuda_kernels(name):
    """The other overloads are written in terms of these."""
    for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name}"):
        operation = getattr(getattr(torch.ops.aten, name), schema.overload_name or "default")
        if torch._C._dispatch_has_kernel(operation.name()) and (
            operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CUDA)
        ):
            yield operation


def _register():
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns when a kernel is replaced.
        for name in " ".join(_OPERATIONS.values()).split():
            for form in (name, f"{name}_"):
                for operation in _overloads_with_cuda_kernels(form):
                    library.impl(operation, _on_host(operation), "CUDA")
    return library


# The kernels stay registered for as long as this object lives.
_LIBRARY = _register()
