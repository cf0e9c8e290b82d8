"""torch functions inside JAX, held against the same functions written natively."""

import itertools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from absl.testing import parameterized
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import xla_bridge as xb
from tests.tensors import assert_holds, pointer, ramp, values
from xla_bridge._gradients import callbacks

RNG = np.random.default_rng(0)
W, X = (jnp.asarray(RNG.normal(size=shape), np.float32) for shape in ((4, 4), (8, 4)))


def in_torch(w, x):
    return torch.tanh(x @ w)


def in_jax(w, x):
    return jnp.tanh(x @ w)


def assert_close(actual, expected):
    jax.tree.map(
        lambda a, e: np.testing.assert_allclose(a, e, rtol=2e-5, atol=2e-5), actual, expected
    )


def loss_of(f):
    return lambda w, x: jnp.sum(f(w, x) ** 2)


def scanned(f):
    return lambda w, x: jax.lax.scan(lambda h, _: (f(w, h), h.sum()), x, length=3)[0]


def mapped_over_devices(f):
    mesh = Mesh(jax.devices()[:4], ("data",))
    return jax.shard_map(f, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))


def both_grads(f):
    return jax.grad(loss_of(f), (0, 1))


TRANSFORMS = {
    "eager": lambda f: f,
    "jit": jax.jit,
    "grad": both_grads,
    "jit_grad": lambda f: jax.jit(jax.grad(loss_of(f), 1)),
    "vjp": lambda f: lambda w, x: jax.vjp(f, w, x)[1](x),
    "vmap": lambda f: jax.vmap(f, (None, 0)),
    "vmap_other_axis": lambda f: lambda w, x: jax.vmap(f, (None, 1))(w, x.T),
    "nested_vmap": lambda f: (
        lambda w, x: jax.vmap(jax.vmap(f, (None, 0)), (0, None))(jnp.stack([w, -w]), x)
    ),
    "empty_vmap": lambda f: lambda w, x: jax.vmap(f, (None, 0))(w, x[:0]),
    "grad_vmap": lambda f: both_grads(jax.vmap(f, (None, 0))),
    "vmap_grad": lambda f: jax.vmap(both_grads(f), (None, 0)),
    "jacrev": lambda f: jax.jacrev(f, 1),
    "grad_scan": lambda f: both_grads(scanned(f)),
    "shard_map": mapped_over_devices,
    "grad_shard_map": lambda f: jax.jit(both_grads(mapped_over_devices(f))),
}


class TransformTest(parameterized.TestCase):
    @parameterized.named_parameters(TRANSFORMS.items())
    def test_equals_the_native_function(self, transform):
        assert_close(transform(xb.wrap_torch(in_torch))(W, X), transform(in_jax)(W, X))

    @parameterized.parameters("jit_grad", "vmap_grad", "grad_shard_map")
    def test_function_that_needs_its_data(self, name):
        def branching(w, x):
            return in_torch(w, x) if float(x.abs().sum()) >= 0 else x

        transform = TRANSFORMS[name]
        assert_close(transform(xb.wrap_torch(branching))(W, X), transform(in_jax)(W, X))

    @parameterized.parameters("jit", "grad", "vmap_grad", "grad_scan", "grad_shard_map")
    def test_route_through_the_host_that_a_tpu_takes(self, name):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(callbacks, "DIRECT_PLATFORMS", ("cuda",))
            transformed = TRANSFORMS[name](xb.wrap_torch(in_torch))
            self.assertNotIn("xla_buffer_python", jax.jit(transformed).lower(W, X).as_text())
            assert_close(transformed(W, X), TRANSFORMS[name](in_jax)(W, X))

    @pytest.mark.private_api
    def test_checkpoint(self):
        assert_close(
            both_grads(jax.checkpoint(xb.wrap_torch(in_torch)))(W, X), both_grads(in_jax)(W, X)
        )

    def test_complex_gradient(self):
        z = jnp.array([1 + 2j, -0.5j])

        def gradient(f):
            return jax.grad(lambda z: jnp.abs(f(z) + 1).sum())(z)

        assert_close(
            gradient(xb.wrap_torch(lambda t: t * t.conj().exp())),
            gradient(lambda a: a * jnp.exp(a.conj())),
        )


class ArgumentTest(parameterized.TestCase):
    def test_pytrees_integers_and_static_arguments(self):
        def pick(batch, *, times, mode):
            rows = batch["x"][batch["rows"].long()].repeat(times, 1)
            return {"rows": getattr(rows, mode)(), "best": (rows.argmax(), None), "mode": mode}

        wrapped, rows = xb.wrap_torch(pick), jnp.array([2, 0])
        for times, mode in ((1, "sin"), (2, "cos")):
            result = wrapped({"x": X, "rows": rows}, times=times, mode=mode)
            expected = jnp.tile(X[rows], (times, 1))
            self.assertEqual((list(result), result["mode"]), (["rows", "best", "mode"], mode))
            assert_close(result["rows"], getattr(jnp, mode)(expected))
            assert_holds(result["best"][0], expected.argmax())
        gradient = jax.grad(
            lambda x: wrapped({"x": x, "rows": rows}, times=2, mode="sin")["rows"].sum()
        )
        assert_close(gradient(X), jax.grad(lambda x: 2 * jnp.sin(x[rows]).sum())(X))

    def test_changing_shapes_and_dtypes(self):
        wrapped = jax.jit(xb.wrap_torch(lambda x: x.flatten().clone()))
        for shape, dtype in (
            ((), "float32"),
            ((0, 2), "int32"),
            ((2, 3), "bfloat16"),
            ((4,), "float8_e5m2"),
        ):
            array = ramp(*shape, dtype=jnp.dtype(dtype))
            assert_holds(wrapped(array), array.reshape(-1))

    def test_input_that_has_no_effect_has_a_zero_gradient(self):
        gradients = both_grads(xb.wrap_torch(lambda w, x: x * 2))(W, X)
        assert_close(gradients, (0 * W, 8 * X))
        assert_close(both_grads(xb.wrap_torch(lambda w, x: x.detach()))(W, X), (0 * W, 0 * X))

    @pytest.mark.private_api
    def test_shapes_are_inferred_without_real_data_and_inputs_are_not_copied(self):
        addresses = []

        def look(x):
            if type(x) is torch.Tensor:
                addresses.append(x.data_ptr())
            return x + 1

        xb.wrap_torch(look)(X).block_until_ready()
        self.assertEqual(addresses, [pointer(X)])

    def test_result_shape_may_be_given(self):
        def invert(x):
            return {"b": torch.linalg.cholesky(x), "a": torch.tensor(x.trace().item())}

        with self.assertRaisesRegex(torch.linalg.LinAlgError, "positive-definite"):
            xb.wrap_torch(invert)(jnp.eye(2))
        scalar = jax.ShapeDtypeStruct((), np.float32)
        for shapes in ({"a": scalar, "b": jnp.eye(2)}, lambda x: {"a": scalar, "b": x}):
            result = xb.wrap_torch(invert, result_shape=shapes)(4 * jnp.eye(2))
            assert_close(result, {"a": 8, "b": 2 * jnp.eye(2)})

    @parameterized.named_parameters(
        ("own_message", lambda x: x[[int(x.sum())]], "index 10 is out of bounds"),
        ("other_shape", lambda x: x[: 1 + int(x.sum()) // 10], r"\[2\] where torch.float32\[1\]"),
        ("empty_on_zeros", lambda x: x[x > 0], "shape may depend on data"),
        ("overflow", lambda x: x.long() << 40, "does not fit in torch.int32"),
    )
    def test_error_in_torch_reaches_the_caller(self, fn, message):
        with self.assertRaisesRegex(Exception, message):
            jax.jit(xb.wrap_torch(fn))(jnp.arange(5.0)).block_until_ready()


def write_through_numpy(x):
    x.detach().numpy()[...] *= 2
    return x + 0


class SafetyTest(parameterized.TestCase):
    @parameterized.named_parameters(
        ("in_place", lambda x: x.mul_(2)),
        ("view", lambda x: (x.view(-1).mul_(2), x)[1]),
        ("data", lambda x: (x.data.mul_(2), x)[1]),
        ("out", lambda x: torch.add(x, x, out=x)),
        ("depends_on_data", lambda x: x.mul_(2) if x.abs().sum() > 0 else x),
        ("numpy", write_through_numpy),
    )
    def test_write_to_an_input_never_reaches_jax(self, double):
        array = jnp.copy(X)
        assert_holds(xb.wrap_torch(double)(array), values(X) * 2)
        assert_holds(array, X)

    @parameterized.parameters(lambda f: f, jax.vmap)
    def test_function_that_is_not_repeatable_has_its_runs_gradient_or_none(self, transform):
        scales = itertools.count(1)
        wrapped = transform(xb.wrap_torch(lambda x: x * 2 ** next(scales)))
        value, pull_back = jax.vjp(wrapped, X)
        assert_holds(pull_back(X)[0], value)
        # The first pass has used up what the forward pass saved, and forward mode runs anew.
        for runs_again in (lambda: pull_back(X), lambda: jax.jvp(wrapped, (X,), (X,))):
            with self.assertRaisesRegex(Exception, "gradient would be wrong"):
                jax.block_until_ready(runs_again())

    def test_number_that_depends_on_data_is_not_frozen(self):
        with self.assertRaisesRegex(TypeError, "Return a tensor"):
            xb.wrap_torch(lambda x: (x, x.mean().item()))(X)

    def test_jax_function_inside_the_torch_function(self):
        sine = xb.wrap_jax(jnp.sin)
        assert_close(jax.jit(xb.wrap_torch(lambda x: sine(x) * 2))(X), 2 * jnp.sin(X))

    def test_gradient_through_an_in_place_operation(self):
        gradient = jax.grad(lambda x: xb.wrap_torch(torch.relu_)(x).sum())(X)
        assert_close(gradient, X > 0)

    def test_input_that_the_function_keeps_stays_valid(self):
        kept = []

        def remember(x):
            kept.append(x[1:])
            return x + 1

        step = jax.jit(lambda x: xb.wrap_torch(remember)(x * 2) * 3)
        for start in (0, 5):
            step(jnp.full(1 << 18, float(start))).block_until_ready()
        self.assertEqual([set(tensor.tolist()) for tensor in kept[-2:]], [{0}, {10}])


def dropout(x):
    return torch.nn.functional.dropout(x, 0.5)


def value_and_mask(f, x):
    """For `f(x) = mask * x` at ones, the value and the gradient are both the mask."""
    value, pull_back = jax.vjp(f, x)
    return value, pull_back(jnp.ones_like(value))[0]


class RandomTest(parameterized.TestCase):
    ONES = jnp.ones((4, 256))

    @parameterized.named_parameters(
        ("dropout", dropout),
        ("rand_like", lambda x: x * torch.rand_like(x)),
        ("randn", lambda x: x * torch.randn(x.shape)),
        ("randint_like", lambda x: x * torch.randint_like(x, 9)),
        ("poisson", lambda x: x * torch.poisson(torch.ones(x.shape))),
        ("depends_on_data", lambda x: dropout(x) if x.sum() > 0 else x),
    )
    def test_same_draws_in_both_passes_and_new_ones_on_each_call(self, noisy):
        step = jax.jit(lambda x: value_and_mask(xb.wrap_torch(noisy), x))
        (value, gradient), (other, _) = step(self.ONES), step(self.ONES)
        assert_holds(gradient, value)
        self.assertFalse(np.array_equal(value, other))

    @parameterized.named_parameters(
        ("vmap", jax.vmap),
        ("scan", lambda f: lambda x: jax.lax.map(f, x)),
        ("two_calls", lambda f: lambda x: jnp.stack([f(jnp.ones(256)) for _ in x]) * x),
        (
            "shard_map",
            lambda f: jax.shard_map(
                f, mesh=Mesh(jax.devices()[:4], "d"), in_specs=P("d"), out_specs=P("d")
            ),
        ),
    )
    def test_each_example_has_its_own_draws(self, over_rows):
        f = over_rows(xb.wrap_torch(dropout))
        value, gradient = jax.jit(lambda x: value_and_mask(f, x))(self.ONES)
        assert_holds(gradient, value)
        self.assertLen(np.unique(values(value), axis=0), 4)

    def test_scan_draws_anew_for_an_input_that_does_not_change(self):
        wrapped = xb.wrap_torch(dropout)
        masks = jax.lax.map(lambda _: wrapped(jnp.ones(256)), self.ONES)
        self.assertLen(np.unique(values(masks), axis=0), 4)

    def test_sharded_input_outside_shard_map(self):
        ones = jax.device_put(self.ONES, NamedSharding(Mesh(jax.devices()[:4], "d"), P("d")))
        value, gradient = jax.jit(lambda x: value_and_mask(xb.wrap_torch(dropout), x))(ones)
        assert_holds(gradient, value)

    def test_generator_of_the_functions_own_is_honored(self):
        def fixed(x):
            return x * torch.rand(x.shape, generator=torch.Generator().manual_seed(0))

        assert_holds(xb.wrap_torch(fixed)(self.ONES), values(fixed(torch.ones(4, 256))))

    def test_manual_seed_reproduces_the_draws(self):
        wrapped, results = xb.wrap_torch(dropout), []
        for _ in range(2):
            torch.manual_seed(3)
            results.append(values(wrapped(self.ONES)))
        assert_holds(*results)

    @pytest.mark.private_api
    def test_draws_on_another_thread_do_not_disturb_the_passes(self):
        def interrupted(x):
            other = threading.Thread(
                target=torch.rand, args=(len(threading.enumerate()) + len(calls),)
            )
            calls.append(other)
            other.start()
            other.join()
            return dropout(x)

        calls = []
        assert_holds(*value_and_mask(xb.wrap_torch(interrupted), self.ONES))

    @pytest.mark.private_api
    def test_function_that_turns_random_after_tracing_has_its_runs_gradient_or_none(self):
        layer = torch.nn.Dropout().eval()
        wrapped = xb.wrap_torch(lambda t: layer(t) + 0)
        step = jax.jit(lambda x: value_and_mask(wrapped, x))
        forward_mode = jax.jit(lambda x: jax.jvp(wrapped, (x,), (x,)))
        for run in (step, forward_mode):
            assert_holds(run(self.ONES)[1], self.ONES)
        layer.train()
        value, gradient = step(self.ONES)
        self.assertIn(0, values(value))
        assert_holds(gradient, value)
        with self.assertRaisesRegex(Exception, "Wrap it anew"):
            jax.block_until_ready(forward_mode(self.ONES))


class ModuleTest(parameterized.TestCase):
    def _model(self):
        torch.manual_seed(0)
        normed = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(4, 4))
        return torch.nn.Sequential(
            normed, torch.nn.BatchNorm1d(4), torch.nn.Tanh(), torch.nn.Linear(4, 1)
        )

    def test_optax_trains_it_as_torch_does(self):
        model, twin = self._model(), self._model()
        wrapped, optimizer = xb.wrap_torch(model), optax.sgd(0.1)
        params = xb.to_jax(dict(model.named_parameters()), copy=True)

        @jax.jit
        def step(params):
            loss, grads = jax.value_and_grad(lambda p: jnp.mean((wrapped.apply(p, X) - 1) ** 2))(
                params
            )
            return optax.apply_updates(
                params, optimizer.update(grads, optimizer.init(params))[0]
            ), loss

        twin_optimizer = torch.optim.SGD(twin.parameters(), 0.1)
        for _ in range(3):
            params, loss = step(params)
            twin_loss = ((twin(torch.tensor(values(X))) - 1) ** 2).mean()
            twin_optimizer.zero_grad()
            twin_loss.backward()
            twin_optimizer.step()
            assert_close(loss, twin_loss.item())
        assert_close(params, {name: values(p) for name, p in twin.named_parameters()})
        assert_close(*({name: values(b) for name, b in m.named_buffers()} for m in (model, twin)))

    def test_buffers_among_the_params_are_not_written(self):
        norm = torch.nn.BatchNorm1d(4)
        state = xb.to_jax(norm.state_dict(), copy=True)
        xb.wrap_torch(norm).apply(state, X).block_until_ready()
        assert_holds(state["running_mean"], np.zeros(4, np.float32))

    def test_train_and_eval(self):
        layer = torch.nn.Dropout().eval()
        wrapped = xb.wrap_torch(layer)
        assert_holds(wrapped(X), X)
        layer.train()
        self.assertIn(0, values(wrapped(X)))

    def test_changes_to_the_module_are_seen(self):
        layer = torch.nn.Linear(4, 4)
        wrapped = xb.wrap_torch(layer)
        wrapped(X)
        layer.load_state_dict({"weight": torch.eye(4), "bias": torch.zeros(4)}, assign=True)
        assert_close(wrapped(X), X)
        layer.register_forward_hook(lambda module, args, result: -result)
        assert_close(wrapped(X), -X)

    def test_table_that_is_cached_on_first_use(self):
        class Encoder(torch.nn.Linear):
            table = None

            def encode(self, x):
                if self.table is None:
                    self.table = torch.arange(4.0)
                return x + self.table + self.bias

        encoder = Encoder(4, 4)
        assert_close(xb.wrap_torch(encoder.encode).apply({"bias": W[0]}, X), X + ramp(4) + W[0])
        closure = xb.wrap_torch(lambda x: encoder.encode(x) - encoder.bias)
        assert_close(closure(X), X + ramp(4))
        assert_holds(encoder.table, ramp(4))

    def test_module_that_replaces_a_buffer_is_refused(self):
        class Counter(torch.nn.BatchNorm1d):
            def forward(self, x):
                self.running_mean = self.running_mean + 1
                return x * self.running_mean

        with self.assertRaisesRegex(ValueError, "replaces its buffer 'running_mean'"):
            xb.wrap_torch(Counter(4))(X)

    @pytest.mark.private_api
    def test_closure_that_updates_a_module_is_refused(self):
        norm = torch.nn.BatchNorm1d(4)
        with self.assertRaisesRegex(ValueError, "Wrap the module"):
            xb.wrap_torch(lambda x: norm(x) + 0)(X)
        self.assertEqual(int(norm.num_batches_tracked), 0)

    def test_misuse_of_apply(self):
        with self.assertRaisesRegex(ValueError, "no parameter or buffer .*wieght"):
            xb.wrap_torch(torch.nn.Linear(4, 4)).apply({"wieght": W}, X)
        with self.assertRaisesRegex(TypeError, r"nn\.Module"):
            xb.wrap_torch(in_torch).apply({}, X)
