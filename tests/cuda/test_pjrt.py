"""xb.pjrt on XLA's real CUDA plugin, with torch on the other side.

A race test uses only fill_, copy_ and clone on torch's side, since the simulated driver runs no
other torch kernel on a stream. Each repeats its race, because a first use loads code and allocates,
which blocks the host and would hide the race.
"""

import contextlib
import functools
import importlib
import pathlib
import pkgutil

import numpy as np
import pytest
import torch

import xla_bridge as xb
from tests.pjrt.plugins import ADD_INTO_FIRST, COLUMN_MAJOR, DOUBLE, address
from tests.tensors import assert_holds, eventually, ramp

pytestmark = pytest.mark.gpu

MATRIX = ramp(3, 4)
QUARTER_SECOND = 400_000_000  # In cycles of the GPU's clock.
# The plugin has four ready streams, so this many hand-offs reach each of them.
READY_STREAMS = 4

DOUBLE_INTO_NEW = DOUBLE.replace(" {tf.aliasing_output = 0 : i32}", "")
ADD_INTO_NEW = ADD_INTO_FIRST.replace(" {tf.aliasing_output = 0 : i32}", "")


def plugin_path():
    import jax_plugins

    names = [module.name for module in pkgutil.iter_modules(jax_plugins.__path__)]
    newest = max(name for name in names if name.startswith("xla_cuda"))
    package = importlib.import_module(f"jax_plugins.{newest}")
    return pathlib.Path(package.__file__).with_name("xla_cuda_plugin.so")


@functools.cache
def cuda_client():
    return xb.pjrt.Client(plugin_path(), {"preallocate": False})


@functools.cache
def compiled(program):
    return cuda_client().compile(program)


@pytest.fixture
def client():
    return cuda_client()


@pytest.fixture(params=[0, 1], ids="cuda:{}".format)
def gpu(request):
    if request.param >= torch.cuda.device_count():
        pytest.skip("needs a second GPU")
    yield torch.device("cuda", request.param)
    torch.cuda.synchronize(request.param)


def on(gpu, array=MATRIX):
    return torch.from_numpy(array).to(gpu)


def own(gpu, array=MATRIX):
    """A buffer in the plugin's own memory."""
    return cuda_client().from_dlpack(array, device=gpu)


def filled(value):
    return np.full_like(MATRIX, value)


def assert_buffer_holds(buffer, expected):
    assert_holds(xb.to_numpy(buffer), expected)


@contextlib.contextmanager
def busy_stream(gpu):
    """Makes a side stream current, on which work starts only after a quarter of a second."""
    stream = torch.cuda.Stream(gpu)
    stream.wait_stream(torch.cuda.current_stream(gpu))
    with torch.cuda.device(gpu), torch.cuda.stream(stream):
        torch.cuda._sleep(QUARTER_SECOND)
        yield stream


def late_buffer(gpu, value):
    """Returns a view that is filled late, which delays any run on it, and an event before that."""
    tensor = on(gpu)
    with busy_stream(gpu) as stream:
        awake = stream.record_event()
        return cuda_client().from_dlpack(tensor.fill_(value), copy=False), awake


def test_client_lists_the_gpus_that_torch_sees(client):
    assert client.platform == "cuda"
    ids = sorted(device.hardware_id for device in client.devices)
    assert ids == list(range(torch.cuda.device_count()))


@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (2, 1, 3)])
def test_view_has_a_row_major_layout(client, gpu, shape):
    tensor = on(gpu, ramp(*shape))
    view = client.from_dlpack(tensor, copy=False)
    back = xb.to_torch(view, copy=False)
    assert view.device.hardware_id == gpu.index
    assert (back.device, back.data_ptr(), back.is_contiguous()) == (gpu, tensor.data_ptr(), True)
    assert_buffer_holds(view, ramp(*shape))


@pytest.mark.parametrize("dtype", ["bool", "int8", "int64", "float16", "float64", "complex64"])
def test_dtype_is_kept(client, gpu, dtype):
    array = MATRIX.astype(dtype)
    assert_buffer_holds(client.from_dlpack(on(gpu, array), copy=False), array)
    assert_holds(xb.to_torch(own(gpu, array), copy=False).cpu(), array)


def test_empty_tensor_goes_in_and_out(client, gpu):
    back = xb.to_torch(client.from_dlpack(torch.empty(0, 3, device=gpu)))
    assert (back.device, back.shape) == (gpu, (0, 3))


@pytest.mark.private_api
def test_moves_in_and_out_reuse_the_memory(client, gpu):
    tensor = on(gpu)
    where = tensor.data_ptr()
    for _ in range(3):
        (result,) = compiled(DOUBLE)(client.from_dlpack(tensor, donate=True, copy=False))
        assert tensor.numel() == 0
        tensor = xb.to_torch(result, donate=True, copy=False)
        assert (result.is_deleted(), tensor.data_ptr()) == (True, where)
    assert_holds(tensor.cpu(), 8 * MATRIX)


def test_plugins_own_memory_is_reused_by_a_donation(gpu):
    buffer = own(gpu)
    where = address(buffer)
    (result,) = compiled(DOUBLE)(buffer)
    assert (buffer.is_deleted(), address(result)) == (True, where)
    assert_buffer_holds(result, 2 * MATRIX)


def test_donated_view_of_a_loan_leaves_the_lender_alone(client, gpu):
    lender = on(gpu)
    view = client.from_dlpack(lender, copy=False)
    (result,) = compiled(DOUBLE)(view)
    assert_buffer_holds(result, 2 * MATRIX)
    assert_holds(lender.cpu(), MATRIX)
    assert view.is_deleted()
    assert address(result) != lender.data_ptr()


def test_buffer_on_loan_is_donated_only_after_the_loan_ends(gpu):
    buffer = own(gpu)
    loan = xb.export(buffer, copy=False)
    with pytest.raises(xb.LoanError, match="out on loan"):
        compiled(DOUBLE)(buffer)
    assert_buffer_holds(buffer, MATRIX)
    del loan
    assert eventually(buffer._native.is_exclusive)
    assert_buffer_holds(compiled(DOUBLE)(buffer)[0], 2 * MATRIX)


def test_loan_outlives_the_buffer(gpu):
    buffer = own(gpu)
    loan = xb.to_torch(buffer, copy=False)
    buffer.delete()
    others = [own(gpu, filled(-1)) for _ in range(4)]
    assert loan.data_ptr() not in map(address, others)
    assert_holds(loan.cpu(), MATRIX)


@pytest.mark.parametrize("is_view", [False, True])
def test_copy_to_reaches_every_gpu(client, gpu, is_view):
    buffer = client.from_dlpack(on(gpu), copy=False) if is_view else own(gpu)
    for device in client.devices:
        copy = buffer.copy_to(device)
        assert copy.device == device
        assert address(copy) != address(buffer)
        assert_buffer_holds(compiled(DOUBLE)(copy)[0], 2 * MATRIX)
    assert_buffer_holds(buffer, MATRIX)


def test_tensor_is_transferred_to_the_gpu_that_is_asked_for(client, gpu):
    for device in client.devices:
        buffer = client.from_dlpack(on(gpu), device=device)
        assert buffer.device == device
        back = xb.to_torch(buffer, device=gpu)
        assert back.device == gpu
        assert_holds(back.cpu(), MATRIX)


def test_pinned_host_buffer_is_shared_with_the_host(client, gpu):
    pinned = own(gpu).copy_to(gpu, memory_kind="pinned_host")
    assert pinned.memory_kind == "pinned_host"
    view = xb.to_numpy(pinned, copy=False)
    assert view.ctypes.data == address(pinned)
    assert_holds(view, MATRIX)
    with pytest.raises(xb.DeviceError, match="in pinned_host memory"):
        compiled(DOUBLE)(pinned)
    for back in client.from_dlpack(pinned), pinned.copy_to(gpu):
        assert (back.memory_kind, back.device.hardware_id) == ("device", gpu.index)
        assert_buffer_holds(compiled(DOUBLE)(back)[0], 2 * MATRIX)


@pytest.mark.parametrize("pinned", [False, True])
def test_host_tensor_may_be_overwritten_right_after_its_upload(client, gpu, pinned):
    tensor = torch.from_numpy(MATRIX.copy())
    tensor = tensor.pin_memory() if pinned else tensor
    buffer = client.from_dlpack(tensor, device=gpu)
    tensor.fill_(-1)
    assert (buffer.memory_kind, buffer.device.hardware_id) == ("device", gpu.index)
    assert_buffer_holds(compiled(DOUBLE)(buffer)[0], 2 * MATRIX)


def test_column_major_result_is_lent_staged_and_copied(gpu):
    (result,) = compiled(COLUMN_MAJOR)(own(gpu))
    loan = xb.to_torch(result, copy=False)
    assert loan.stride() == (1, 3)
    assert_holds(loan.T.cpu(), MATRIX.T)
    assert_buffer_holds(result, MATRIX)
    copy = xb.to_torch(result, copy=True)
    assert copy.is_contiguous()
    assert_holds(copy.cpu(), MATRIX)


@pytest.mark.parametrize(
    "cut",
    [
        lambda x: x.reshape(8, 3)[:4].T,
        lambda x: x.reshape(3, 8)[:, ::2],
        lambda x: x[1:13].reshape(3, 4),
    ],
    ids=["transposed", "strided", "misaligned"],
)
def test_tensor_that_cannot_be_viewed_is_copied(client, gpu, cut):
    tensor = cut(on(gpu, ramp(24)))
    with pytest.raises(xb.CopyRequiredError):
        client.from_dlpack(tensor, copy=False)
    (result,) = compiled(DOUBLE)(client.from_dlpack(tensor))
    assert result.device.hardware_id == gpu.index
    assert_buffer_holds(result, 2 * cut(ramp(24)))


def test_jax_array_is_shared_both_ways(client, gpu):
    array = xb.to_jax(MATRIX, device=gpu)
    view = client.from_dlpack(array, copy=False)
    assert address(view) == array.unsafe_buffer_pointer()
    (result,) = compiled(DOUBLE)(view)
    back = xb.to_jax(result, copy=False)
    assert (back.device, back.unsafe_buffer_pointer()) == (array.device, address(result))
    assert_holds(back, 2 * MATRIX)
    assert_holds(array, MATRIX)


@pytest.mark.parametrize("donate", [False, pytest.param(True, marks=pytest.mark.private_api)])
def test_run_waits_for_a_slow_producer(client, gpu, donate):
    for value in range(1, READY_STREAMS + 1):
        tensor = on(gpu)
        with busy_stream(gpu):
            buffer = client.from_dlpack(tensor.fill_(value), copy=False, donate=donate)
        assert_buffer_holds(compiled(DOUBLE)(buffer)[0], filled(2 * value))


def test_download_and_copies_wait_for_a_slow_producer(client, gpu):
    reads = [lambda view: view, lambda view: view.copy_to(gpu, memory_kind="pinned_host")]
    reads += [lambda view, to=device: view.copy_to(to) for device in client.devices]
    for value in 1, 2:
        for read in reads:
            assert_buffer_holds(read(late_buffer(gpu, value)[0]), filled(value))


def test_copy_waits_for_a_slow_producer(client, gpu):
    for value in 1, 2:
        tensor = on(gpu)
        with busy_stream(gpu):
            copy = client.from_dlpack(tensor.fill_(value), copy=True)
        assert_buffer_holds(copy, filled(value))


def test_source_may_be_overwritten_right_after_a_copy(client, gpu):
    for device in client.devices * 2:
        tensor = on(gpu)
        # This holds up the client's ready stream, and so the copy, while torch's stream is free.
        earlier, _ = late_buffer(gpu, 0)
        copy = client.from_dlpack(tensor, device=device, copy=True)
        tensor.fill_(-1)
        assert_buffer_holds(copy, MATRIX)
        earlier.block_until_ready()


@pytest.mark.parametrize("options", [{"copy": False}, {"copy": True}, {"donate": True}], ids=str)
def test_consumer_waits_for_a_slow_run(gpu, options):
    for value in 1, 2:
        seen, consumer = on(gpu), torch.cuda.Stream(gpu)
        (result,) = compiled(DOUBLE_INTO_NEW)(late_buffer(gpu, value)[0])
        with torch.cuda.stream(consumer):
            assert_holds(seen.copy_(xb.to_torch(result, **options)).cpu(), filled(2 * value))


def test_loan_in_run_and_loan_out_do_not_block_the_host(gpu):
    for value in 1, 2:
        view, awake = late_buffer(gpu, value)
        loan = xb.to_torch(compiled(DOUBLE_INTO_NEW)(view)[0], copy=False)
        was_pending = not awake.query()
        assert_holds(loan.cpu(), filled(2 * value))
    assert was_pending


@pytest.mark.private_api
def test_moves_in_and_out_do_not_block_the_host(client, gpu):
    for value in 1, 2:
        tensor = on(gpu)
        with busy_stream(gpu) as stream:
            awake = stream.record_event()
            (result,) = compiled(DOUBLE)(client.from_dlpack(tensor.fill_(value), donate=True))
            tensor = xb.to_torch(result, donate=True)
            was_pending = not awake.query()
            assert_holds(tensor.cpu(), filled(2 * value))
    assert was_pending


def test_move_out_waits_for_a_queued_run_that_reads_the_buffer(gpu):
    for value in 1, 2:
        buffer = own(gpu)
        (total,) = compiled(ADD_INTO_NEW)(buffer, late_buffer(gpu, value)[0])
        xb.to_torch(buffer, donate=True, copy=False).fill_(-1)
        assert_buffer_holds(total, MATRIX + value)


def test_lenders_memory_is_not_reused_under_a_queued_run(client, gpu):
    for value in 1, 2:
        view = client.from_dlpack(on(gpu), copy=False)
        (total,) = compiled(ADD_INTO_NEW)(view, late_buffer(gpu, value)[0])
        del view
        # torch's allocator would give one of these the lender's memory, if that were free.
        others = [torch.empty(3, 4, device=gpu).fill_(-1) for _ in range(16)]
        assert_buffer_holds(total, MATRIX + value)
        del others


def test_slow_consumer_reads_old_values_after_its_loan_is_dropped(gpu):
    for value in 1, 2:
        buffer, seen = own(gpu, filled(value)), on(gpu)
        with busy_stream(gpu) as stream:
            seen.copy_(xb.to_torch(buffer, copy=False))
        buffer.delete()
        # The plugin would give one of these the buffer's memory, if that were free.
        others = [own(gpu, filled(-1)) for _ in range(16)]
        stream.synchronize()
        assert_holds(seen.cpu(), filled(value))
        del others


def test_current_device_is_kept(client, gpu):
    with torch.cuda.device(torch.cuda.device_count() - 1 - gpu.index):
        before = torch.cuda.current_device()
        (result,) = compiled(DOUBLE)(client.from_dlpack(on(gpu)))
        assert torch.cuda.current_device() == before
        assert_buffer_holds(result, 2 * MATRIX)
        assert torch.cuda.current_device() == before
