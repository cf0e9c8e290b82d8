"""The drop-in, held against what stock does with the same call."""

import types

import jax
import jax.dlpack
import jax.numpy as jnp
import numpy as np
import torch
from absl.testing import parameterized
from jax.experimental.layout import Format, Layout

import xla_bridge as xb
from tests import capsules
from tests.tensors import aligned, assert_holds, make, pointer, ramp

STOCK = jax.dlpack.from_dlpack


def patched_state():
    return dict(vars(jax.dlpack)), torch.Tensor.__dlpack__, torch.Tensor.__dlpack_device__


def deleted_array():
    array = jnp.ones(4)
    array.delete()
    return array


def one_device_mesh():
    mesh = jax.sharding.Mesh(jax.devices()[2:3], "x")
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())


class InstallTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.before = patched_state()
        xb.install()
        self.addCleanup(xb.uninstall)

    def test_it_is_idempotent_and_uninstall_restores_everything(self):
        xb.install()
        self.assertNotEqual(patched_state(), self.before)
        xb.uninstall()
        xb.uninstall()
        self.assertEqual(patched_state(), self.before)

    def test_both_entry_points_take_what_stock_refuses(self):
        tensor = make("torch", ramp(3, 4))
        for from_dlpack in (jax.dlpack.from_dlpack, jnp.from_dlpack):
            assert_holds(from_dlpack(tensor[:, 1:3]), ramp(3, 4)[:, 1:3])
            self.assertEqual(pointer(from_dlpack(torch.to_dlpack(tensor))), pointer(tensor))

    def test_to_dlpack_is_back(self):
        array = make("jax", ramp(4))
        self.assertEqual(pointer(torch.from_dlpack(jax.dlpack.to_dlpack(array))), pointer(array))

    @parameterized.product(
        source=[
            lambda: make("torch", ramp(3, 4)),
            lambda: make("torch", np.arange(4)),
            lambda: aligned(ramp(4), offset=4),
            lambda: jnp.ones(()),
            lambda: capsules.Producer(versioned=False),
        ],
        device=[lambda: None, lambda: jax.devices()[3], one_device_mesh],
    )
    def test_same_values_and_placement_as_stock(self, source, device):
        for copy in (None, True):
            expected = STOCK(source(), device(), copy)
            actual = jax.dlpack.from_dlpack(external_array=source(), device=device(), copy=copy)
            assert_holds(actual, expected)
            self.assertEqual((actual.devices(), actual.committed), (expected.devices(), True))
            self.assertTrue(actual.sharding.is_equivalent_to(expected.sharding, actual.ndim))

    def test_format_as_the_device(self):
        sharding = jnp.ones(1, device=jax.devices()[1]).sharding
        wanted = Format(Layout((0, 1), ()), sharding)
        array = jax.dlpack.from_dlpack(make("torch", ramp(3, 4)).T, wanted)
        self.assertEqual((array.sharding, array.format.layout.major_to_minor), (sharding, (0, 1)))
        assert_holds(array, ramp(3, 4).T)

    @parameterized.named_parameters(
        ("not_a_tensor", lambda: 3, None),
        ("unknown_device", lambda: capsules.Producer(device_type=4, versioned=False), None),
        ("unknown_dtype", lambda: capsules.Producer(code=99, versioned=False), None),
        ("strided", lambda: torch.ones(4, 4)[:, ::2], False),
        ("objects", lambda: np.array([None]), None),
        ("deleted", deleted_array, None),
        ("no_device_method", lambda: types.SimpleNamespace(__dlpack__=None), None),
    )
    def test_same_except_clause_catches_the_error(self, source, copy):
        with self.assertRaises(Exception) as stock:
            STOCK(source(), copy=copy)
        with self.assertRaises(type(stock.exception)) as ours:
            jax.dlpack.from_dlpack(source(), copy=copy)
        self.assertIsInstance(ours.exception, xb.BridgeError)

    def test_narrowing_is_checked_unless_allowed(self):
        with self.assertRaises(xb.NarrowingError):
            jax.dlpack.from_dlpack(torch.tensor([2**40 + 5]))
        xb.install(narrow="allow")
        self.assertEqual(jax.dlpack.from_dlpack(torch.tensor([2**40 + 5])).tolist(), [5])
        with self.assertRaisesRegex(ValueError, "narrow must be"):
            xb.install(narrow="sometimes")

    def test_the_jax2torch_package_runs_again(self):
        from jax2torch import jax2torch

        square = jax2torch(jax.jit(lambda x: x**2))
        x = torch.tensor([1.0, 2.0], requires_grad=True)
        square(x).sum().backward()
        self.assertEqual(x.grad.tolist(), [2, 4])
        xb.uninstall()
        with self.assertRaises((AttributeError, TypeError)):
            square(x)
