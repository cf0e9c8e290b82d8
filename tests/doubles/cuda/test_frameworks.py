"""The real CUDA builds of JAX and torch get right answers from the simulated driver."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from tests import processes
from tests.doubles.cuda import control, driver_api

pytestmark = driver_api.simulated_only

MATRIX = np.random.default_rng(0).standard_normal((48, 40)).astype(np.float32)
COLUMNS = (np.arange(48, dtype=np.int32) * 7 % 40)[:, None]

# Each takes NumPy or jax.numpy.
XLA_KERNELS = {
    "elementwise": lambda xp, x: xp.where(x > 0, xp.tanh(x) * 2 + 1, xp.exp(x)),
    "integers": lambda xp, x: ((x * 100).astype("int32") // 7 % 5 << 3) ^ 9,
    "float16": lambda xp, x: x.astype("float16") * 2,
    "transpose": lambda xp, x: x.T + 1,
    "row sums": lambda xp, x: x.sum(axis=1),
    "column maxima": lambda xp, x: x.max(axis=0),
    "argmax": lambda xp, x: x.argmax(axis=1),
    "product": lambda xp, x: x @ x.T,
    "gather": lambda xp, x: xp.take_along_axis(x, COLUMNS, axis=1),
}

TORCH_OPERATIONS = {
    "in place": lambda t: t.mul_(3).add_(t, alpha=2).sub_(1).div_(2).clamp_(-4, 4),
    "strided in place": lambda t: (t.T[::2].mul_(2), t)[1],
    "masks": lambda t: t.masked_fill_((t >= 0) & ~(t > 1) | t.isnan(), 5),
    "where": lambda t: torch.where(torch.logical_and(t.isfinite(), t.ge(0)), t, t.relu() - 1),
    "aminmax": lambda t: torch.stack(torch.aminmax(t)),
    "strided fill": lambda t: (t[:, ::3].fill_(2), t)[1],
    "cast": lambda t: t.to(torch.bfloat16).T.contiguous().to(torch.int16),
}


@pytest.mark.parametrize("name", XLA_KERNELS)
def test_an_xla_kernel_agrees_with_numpy(name):
    kernel = XLA_KERNELS[name]
    with control.trace() as calls:
        result = np.asarray(jax.jit(lambda x: kernel(jnp, x))(MATRIX))
    assert any(text.startswith("cuLaunchKernel") for _, text in calls)
    np.testing.assert_allclose(result, kernel(np, MATRIX), rtol=1e-4, atol=1e-4)


def test_the_gradient_of_a_cross_entropy_agrees_with_numpy():
    def loss(logits, labels):
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels, axis=1).sum()

    expected = np.exp(MATRIX) / np.exp(MATRIX).sum(axis=1, keepdims=True)
    expected -= np.eye(40)[COLUMNS[:, 0]]
    np.testing.assert_allclose(jax.jit(jax.grad(loss))(MATRIX, COLUMNS), expected, atol=1e-5)


@pytest.mark.parametrize("device", ["cuda:0", "cuda:1"])
@pytest.mark.parametrize("name", TORCH_OPERATIONS)
def test_a_torch_operation_agrees_with_the_cpu(name, device):
    operation = TORCH_OPERATIONS[name]
    result = operation(torch.tensor(MATRIX, device=device))
    assert result.device == torch.device(device)
    torch.testing.assert_close(result.cpu(), operation(torch.tensor(MATRIX)))


@pytest.mark.parametrize(
    "dtype",
    [
        "bool",
        "uint8",
        "uint32",
        "int64",
        "float16",
        "float64",
        "complex64",
        "complex128",
        "float8_e4m3fn",
    ],
)
def test_torch_copies_and_fills_strided_tensors_of_any_type(dtype):
    host = torch.arange(12).reshape(3, 4).to(getattr(torch, dtype))
    tensor = host.cuda()
    for each in (host, tensor):
        each[:, 2].fill_(1)
    assert tensor.T.contiguous().cpu().tolist() == host.T.tolist()


def test_an_operation_in_place_counts_as_one_version():
    assert torch.ones(3, device="cuda").mul_(2)._version == torch.ones(3).mul_(2)._version


def test_a_linear_layer_has_the_gradients_that_it_has_on_the_cpu():
    on_cpu = torch.nn.Linear(40, 3)
    on_gpu = copy.deepcopy(on_cpu).cuda()
    for layer in (on_cpu, on_gpu):
        layer(torch.tensor(MATRIX, device=layer.weight.device)).relu().square().mean().backward()
    torch.testing.assert_close(on_gpu.weight.grad.cpu(), on_cpu.weight.grad)
    torch.testing.assert_close(on_gpu.bias.grad.cpu(), on_cpu.bias.grad)


def test_a_data_loader_pins_its_batches():
    loader = torch.utils.data.DataLoader(MATRIX, batch_size=16, pin_memory=True, num_workers=0)
    batches = list(loader)
    assert all(batch.is_pinned() for batch in batches)
    uploaded = torch.cat([batch.cuda(non_blocking=True) for batch in batches])
    np.testing.assert_array_equal(uploaded.cpu(), MATRIX)


def test_torch_sleeps_on_an_external_stream_while_the_host_goes_on():
    tensor = torch.zeros(1, device="cuda")
    torch.cuda.synchronize()
    stream = torch.cuda.ExternalStream(driver_api.new_stream().value)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(driver_api.DELAY_MS * 1_600_000)
        tensor.fill_(1)
    assert tensor.item() == 0
    stream.synchronize()
    assert tensor.item() == 1


def test_torch_replays_a_graph():
    tensor, graph = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tensor.fill_(1)
    assert tensor.tolist() == [0] * 4
    graph.replay()
    assert tensor.tolist() == [1] * 4


def test_torch_raises_at_the_end_of_a_disturbed_capture():
    # A failed capture leaves torch on the capture's stream, so it gets a process of its own.
    code = """
        import pytest, torch
        from tests.doubles.cuda import driver_api as cu

        tensor = torch.zeros(4, device="cuda")
        with pytest.raises(RuntimeError, match="INVALIDATED"):
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                tensor.fill_(1)
                print(cu.on_another_thread(lambda: cu.result_of("cuCtxSynchronize")))
    """
    assert processes.run_code(code) == "STREAM_CAPTURE_UNSUPPORTED\n"
