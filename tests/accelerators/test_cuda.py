"""Real CUDA, with torch and CuPy. Run by `./dev gpu`."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import xla_bridge as xb
from tests.tensors import assert_holds, eventually, increment, pointer, ramp, settled_loans

pytestmark = pytest.mark.gpu

SIZE = 1 << 20
# About a quarter of a second of GPU time.
SLEEP_CYCLES = 400_000_000


@pytest.fixture
def cupy():
    return importlib.import_module("cupy")


@jax.jit
def late(x):
    """`x + 0`, read only after long work on JAX's stream."""
    delay = jax.lax.fori_loop(0, 200, lambda _, m: jnp.tanh(m @ m), jnp.full((2048, 2048), 1e-3))
    return x + jnp.where(delay[0, 0] > 2, 1, 0)


def test_shared_both_ways_on_every_gpu_whichever_is_current():
    for index in range(torch.cuda.device_count()):
        tensor = torch.arange(4.0, device=f"cuda:{index}")
        array = xb.to_jax(tensor, copy=False)
        assert (array.device.local_hardware_id, pointer(array)) == (index, pointer(tensor))
        assert xb.map_device(tensor.device, "jax") == array.device
        result = array + 1
        back = xb.to_torch(result, copy=False)
        assert (back.device, pointer(back)) == (tensor.device, pointer(result))
        assert back.tolist() == [1, 2, 3, 4]


@pytest.mark.parametrize("on_side_stream", [False, True])
@pytest.mark.parametrize("step", [1, 2])
def test_jax_waits_for_a_slow_torch_producer(on_side_stream, step):
    tensor = torch.zeros(SIZE, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
        torch.cuda._sleep(SLEEP_CYCLES)
        tensor.fill_(1)
        array = xb.to_jax(tensor[::step])
    assert float(array.sum()) == SIZE // step


@pytest.mark.parametrize("on_side_stream", [False, True])
def test_torch_waits_for_a_slow_jax_producer(on_side_stream):
    late(jnp.zeros(SIZE)).block_until_ready()
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
        assert float(xb.to_torch(late(jnp.ones(SIZE))).sum()) == SIZE


def test_torch_does_not_reuse_memory_that_jax_has_yet_to_read():
    late(jnp.zeros(SIZE)).block_until_ready()
    loans = settled_loans()
    result = late(xb.to_jax(torch.ones(SIZE, device="cuda")))
    with torch.cuda.stream(torch.cuda.default_stream()):
        others = [torch.full((SIZE,), -1.0, device="cuda") for _ in range(4)]
    assert float(result.sum()) == SIZE
    assert eventually(lambda: xb.stats().live_loans == loans)
    del others


def test_jax_does_not_reuse_memory_that_torch_has_yet_to_read():
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = xb.to_torch(jnp.ones(SIZE))
        torch.cuda._sleep(SLEEP_CYCLES)
        total = tensor.sum()
        del tensor
        jax.block_until_ready([jnp.full(SIZE, -1.0) for _ in range(4)])
        assert float(total) == SIZE


def test_borrowed_buffer_may_be_refilled():
    buffer, results = torch.empty(SIZE, device="cuda"), []
    for batch in range(3):
        with xb.borrow(buffer.fill_(batch)) as array:
            results.append(late(array))
    assert [float(result.max()) for result in results] == [0, 1, 2]


def test_strided_misaligned_and_wide_tensors_are_repaired():
    tensor = torch.from_numpy(ramp(3, 4)).cuda()
    assert_holds(xb.to_jax(tensor[:, 1:3]), ramp(3, 4)[:, 1:3])
    assert_holds(xb.to_jax(tensor.flatten()[1:]) + 0, ramp(12)[1:])
    assert_holds(xb.to_jax(tensor.long()), ramp(3, 4, dtype=np.int32))
    with pytest.raises(xb.NarrowingError):
        xb.to_jax(tensor.long() << 40)


def test_snapshot_may_be_overwritten_and_donated():
    tensor = torch.ones(SIZE, device="cuda")
    array = xb.to_jax(tensor, copy=True)
    tensor.zero_()
    address = pointer(array)
    array = increment(array)
    assert (pointer(array), float(array.min())) == (address, 2)


def test_round_trip_of_moves_keeps_the_buffer():
    array = jnp.ones(SIZE) + 1
    address = pointer(array)
    array = xb.to_jax(xb.to_torch(array, donate=True).mul_(2), donate=True)
    assert (pointer(array), float(array.min())) == (address, 4)


def test_pinned_memory():
    tensor = torch.arange(4.0).pin_memory()
    assert pointer(xb.to_jax(tensor, copy=False)) == pointer(tensor)
    assert pointer(xb.to_numpy(tensor, copy=False)) == pointer(tensor)
    assert_holds(xb.to_jax(tensor, device="cuda:0") + 1, ramp(4) + 1)


def test_transfers_with_the_host():
    assert_holds(xb.to_numpy(xb.to_torch(ramp(3, 4)[:, 1:], device="cuda")), ramp(3, 4)[:, 1:])


def test_cupy_on_a_side_stream(cupy):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        array = cupy.zeros(SIZE, "float32")
        with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
            torch.cuda._sleep(SLEEP_CYCLES)
        array.fill(1)
        result = xb.to_jax(array, copy=False)
        reversed_half = xb.to_jax(array[::-2])
    assert pointer(result) == array.data.ptr
    assert (float(result.sum()), float(reversed_half.sum())) == (SIZE, SIZE // 2)


def test_cupy_consumes_an_export(cupy):
    array = late(jnp.ones(SIZE))
    view = cupy.from_dlpack(xb.export(array))
    assert (view.data.ptr, float(view.sum())) == (pointer(array), SIZE)


def test_wrapped_module_sees_a_queued_update_of_its_weights():
    layer = torch.nn.Linear(4, 4, bias=False, device="cuda")
    gradient = jax.jit(jax.grad(lambda x: xb.wrap_torch(layer)(x).sum()))
    gradient(jnp.ones(4)).block_until_ready()
    torch.cuda._sleep(SLEEP_CYCLES)
    torch.nn.init.ones_(layer.weight)
    assert gradient(jnp.ones(4)).tolist() == [4] * 4


def test_wrap_jax():
    x = torch.rand(8, dtype=torch.float64, device="cuda", requires_grad=True)
    assert torch.autograd.gradcheck(xb.wrap_jax(jnp.sin), x)
