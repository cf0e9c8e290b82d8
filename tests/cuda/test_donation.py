"""Moves, and what a donating jit may do to a loan. XLA's GPU client writes into foreign memory."""

import gc

import jax
import numpy as np
import pytest
import torch

import xla_bridge as xb
from tests.cuda import gpu
from tests.cuda.gpu import SIZE, jax_stream, keep_busy, plus_one, step, value
from tests.tensors import pointer, settled_loans

pytestmark = pytest.mark.gpu


def assert_refused(array):
    assert "raises" in xb.donation_blockers(array)[0].reason
    with gpu.refused_donation():
        step(array)


def assert_reused(array, expected):
    assert xb.donation_blockers(array) == []
    address = pointer(array)
    result = step(array)
    assert (value(result), pointer(result)) == (expected, address)


def on_both_gpus(spec):
    mesh = jax.sharding.Mesh(np.array([gpu.device(0), gpu.device(1)]), ("gpus",))
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec))


@pytest.mark.parametrize("reader", [step, plus_one, np.array], ids=["donation", "jit", "download"])
def test_edit_in_torch_comes_back_in_the_same_memory(stream, index, reader, private_apis):
    array = gpu.array(1, index)
    address = pointer(array)
    tensor = xb.to_torch(array, donate=True)
    keep_busy(stream)
    array = xb.to_jax(tensor.fill_(7), donate=True)
    # Without private names, torch will not say that the tensor has no other view.
    assert (pointer(array) == address) == private_apis
    assert value(reader(array)) == (7 if reader is np.array else 8)


@pytest.mark.private_api
def test_edit_loop_never_copies():
    array = gpu.array(0)
    address, copied = pointer(array), xb.stats().copied
    for i in range(100):
        tensor = xb.to_torch(array, donate=True, copy=False)
        tensor[:512] = -i
        array = step(xb.to_jax(tensor, donate=True, copy=False))
    assert (pointer(array), xb.stats().copied) == (address, copied)
    assert (value(array[:512]), value(array[512:])) == (-98, 100)


def test_move_out_waits_for_jaxs_queued_readers():
    array = gpu.array(1)
    keep_busy(jax_stream())
    result = plus_one(array)
    xb.to_torch(array, donate=True).fill_(-5)
    assert value(result) == 2


@pytest.mark.private_api
def test_move_in_is_reused_in_place_and_can_move_out_again():
    tensor = gpu.tensor(1)
    address = pointer(tensor)
    array = xb.to_jax(tensor, donate=True, copy=False)
    assert xb.donation_blockers(array) == []
    tensor = xb.to_torch(step(array), donate=True, copy=False)
    assert (value(tensor), pointer(tensor)) == (2, address)


def test_dropped_loan_never_blocks_a_donation():
    for busy in (False, True) * 10:
        array = gpu.array(1)
        view = xb.to_torch(array)
        if busy:
            keep_busy(jax_stream(), 0.01)
            keep_busy(torch.cuda.current_stream(), 0.01)
        assert "raises" in xb.donation_blockers(array)[0].reason
        del view
        assert_reused(array, 2)


def test_move_with_no_copy_follows_a_dropped_loan():
    array = gpu.array(1)
    keep_busy(torch.cuda.current_stream())
    seen = xb.to_torch(array).clone()
    with torch.cuda.stream(torch.cuda.Stream()):
        xb.to_torch(array, donate=True, copy=False).fill_(-5)
    assert value(seen) == 1


@pytest.mark.parametrize("lend", [torch.from_dlpack, xb.to_torch], ids=["stock", "ours"])
def test_move_of_an_exported_array_copies_that_array_alone(index, lend):
    tree = [gpu.array(i, index) for i in range(3)]
    addresses = list(map(pointer, tree))
    with torch.cuda.device(index):
        view = lend(tree[1])
    moved = xb.to_torch(tree, donate=True)
    assert [pointer(t) == a for t, a in zip(moved, addresses, strict=True)] == [True, False, True]
    assert [value(tensor) for tensor in moved] == [0, 1, 2]
    assert all(array.is_deleted() for array in tree)
    moved[1].fill_(-5)
    assert value(view) == 1


@pytest.mark.parametrize("lend", [torch.from_dlpack, xb.to_torch], ids=["stock", "ours"])
def test_move_of_an_exported_array_is_refused_with_no_copy(lend):
    tree = [gpu.array(i) for i in range(2)]
    _view = lend(tree[1])
    with pytest.raises(xb.CopyRequiredError, match=r"tree\[1\]") as caught:
        xb.to_torch(tree, donate=True, copy=False)
    assert [value(array) for array in getattr(caught.value, "salvaged", tree)] == [0, 1]


@gpu.needs_two
@pytest.mark.parametrize("exported", [0, 1])
def test_move_of_a_sharded_array_with_one_shard_exported(exported):
    for _ in range(10):  # Which GPU gets further is a race.
        array = jax.device_put(np.ones(SIZE, np.float32), on_both_gpus(["gpus"]))
        with torch.cuda.device(exported):
            view = torch.from_dlpack(array.addressable_shards[exported].data)
        with pytest.raises(xb.CopyRequiredError) as caught:
            xb.shards(array, donate=True, copy=False)
        array = getattr(caught.value, "salvaged", array)
        shards = xb.shards(array, donate=True)
        assert [value(shard.data) for shard in shards] == [1, 1]
        shards[exported].data.fill_(-5)
        assert value(view) == 1


@gpu.needs_two
@pytest.mark.parametrize("spec", [["gpus"], []], ids=["split", "replicated"])
def test_tensor_that_is_spread_over_gpus_can_be_donated(spec):
    tensor = gpu.tensor(1)
    array = xb.to_jax(tensor, device=on_both_gpus(spec))
    assert xb.donation_blockers(array) == []
    assert (value(step(array)), value(tensor)) == (2, 1)


@pytest.mark.parametrize("lender", ["torch", "an alias of torch's", "jax"])
def test_move_of_a_stock_import_leaves_its_lender_alone(lender):
    source = gpu.array(1) if lender == "jax" else gpu.tensor(1)
    array = jax.dlpack.from_dlpack(source)
    if lender == "an alias of torch's":
        array = jax.make_array_from_single_device_arrays(array.shape, array.sharding, [array])
    assert xb.explain(array, "torch", donate=True)[0].action == "copy"
    xb.to_torch(array, donate=True).fill_(-5)
    assert value(source) == 1


@pytest.mark.parametrize(
    "lend",
    [
        lambda t: t,
        lambda t: t[: SIZE // 2],
        lambda t: t.detach(),
        torch.nn.Parameter,
        xb.to_dlpack,
        xb.export,
        gpu.foreign,
    ],
    ids=["itself", "view", "detached", "parameter", "capsule", "export", "producer"],
)
def test_jit_never_overwrites_a_live_lender(index, lend):
    tensor = gpu.tensor(1, index)
    array = xb.to_jax(lend(tensor), copy=False)
    gc.collect()
    assert_refused(array)
    assert (value(tensor), value(array)) == (1, 1)


def test_jit_never_overwrites_a_borrowed_tensor():
    tensor, loans = gpu.tensor(1), settled_loans()
    with xb.borrow(tensor, timeout=5) as array:
        assert_refused(array)
    assert (value(tensor), xb.stats().live_loans) == (1, loans)


def test_jit_never_overwrites_a_lender_through_an_alias_of_the_loan():
    tensor, loans = gpu.tensor(1), settled_loans()
    mesh = jax.sharding.Mesh(np.array([gpu.device(0)]), ("one",))
    alias = jax.device_put(xb.to_jax(tensor), jax.NamedSharding(mesh, jax.P()))
    assert pointer(alias) == pointer(tensor)
    assert_refused(alias)
    del alias
    assert (value(tensor), settled_loans()) == (1, loans)


@gpu.needs_two
def test_jit_never_overwrites_the_lenders_of_shards():
    tensors, loans = [gpu.tensor(1, index) for index in range(2)], settled_loans()
    array = xb.from_shards(tensors, on_both_gpus(["gpus"]), (2 * SIZE,), copy=False)
    assert_refused(array)
    del array
    assert ([value(tensor) for tensor in tensors], settled_loans()) == ([1, 1], loans)


def test_jit_never_overwrites_a_second_loan_of_a_dead_lender():
    tensor = gpu.tensor(1)
    first, second = xb.to_jax(tensor), xb.to_jax(tensor)
    del tensor
    assert_refused(first)
    assert value(second) == 1


@pytest.mark.private_api
@pytest.mark.parametrize("cut", [lambda t: t, lambda t: t.view(-1)], ids=["plain", "view"])
def test_loan_of_a_temporary_is_donated_in_place(index, cut):
    array = xb.to_jax({"x": cut(gpu.tensor(1, index))}, copy=False)["x"]
    assert_reused(array, 2)


@pytest.mark.private_api
def test_loan_can_be_donated_once_its_lender_and_its_queued_reads_are_done():
    base, seen = gpu.tensor(1), gpu.tensor(0)
    array = xb.to_jax(base.view(-1))
    assert_refused(array)
    keep_busy(torch.cuda.current_stream())
    seen.copy_(base)
    del base
    assert_reused(array, 2)
    assert value(seen) == 1


@pytest.mark.parametrize("end", ["del", "delete"])
def test_guard_goes_with_its_array(end):
    tensor, loans = gpu.tensor(1), settled_loans()
    array = xb.to_jax(tensor)
    if end == "del":
        del array
    else:
        array.delete()
    assert xb.stats().live_loans == loans


def test_drop_ins_let_jit_overwrite_the_lender_as_stock_does():
    def lender_afterwards(import_):
        tensor = gpu.tensor(1)
        step(import_(tensor)).block_until_ready()
        return value(tensor)

    stock = lender_afterwards(jax.dlpack.from_dlpack)
    assert lender_afterwards(xb.from_dlpack) == stock == 2
    xb.install()
    try:
        assert lender_afterwards(jax.dlpack.from_dlpack) == stock
    finally:
        xb.uninstall()
