"""JAX functions inside torch's autograd, held against the same functions written natively."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import torch
from absl.testing import parameterized

import xla_bridge as xb


def in_torch(w, x):
    return torch.tanh(x @ w)


wrapped = xb.wrap_jax(lambda w, x: jnp.tanh(x @ w))


def operands(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    shapes = (3, 3), (5, 3)
    return [
        (0.3 * torch.randn(s, dtype=dtype, generator=generator)).requires_grad_() for s in shapes
    ]


def loss_of(f):
    return lambda w, x: (f(w, x) ** 2).sum()


def second_derivative(f):
    def run(w, x):
        (first,) = torch.autograd.grad(loss_of(f)(w, x), w, create_graph=True)
        return torch.autograd.grad(first.square().sum(), (w, x))

    return run


TRANSFORMS = {
    "value": lambda f: f,
    "backward": lambda f: lambda w, x: torch.autograd.grad(f(w, x).sum(), (w, x)),
    "strided": lambda f: lambda w, x: torch.autograd.grad(loss_of(f)(w.T, x[::2]), (w, x)),
    "same_tensor_twice": lambda f: lambda w, x: torch.autograd.grad(loss_of(f)(w, w), w),
    "second_derivative": second_derivative,
    "func_grad": lambda f: torch.func.grad(loss_of(f), 1),
    "vmap": lambda f: lambda w, x: torch.vmap(f, (None, 1), 1)(w, x.T),
    "vmap_grad": lambda f: torch.vmap(torch.func.grad(loss_of(f)), (None, 0)),
    "jvp": lambda f: lambda w, x: torch.func.jvp(f, (w, x), (w, x)),
    "hessian": lambda f: torch.func.hessian(loss_of(f)),
}


class WrapJaxTest(parameterized.TestCase):
    @parameterized.named_parameters(TRANSFORMS.items())
    def test_equals_the_native_function(self, transform):
        torch.testing.assert_close(
            transform(wrapped)(*operands()), transform(in_torch)(*operands())
        )

    @parameterized.parameters(torch.float64, torch.complex128)
    def test_gradcheck(self, dtype):
        self.assertTrue(torch.autograd.gradcheck(wrapped, operands(dtype), check_forward_ad=True))
        self.assertTrue(torch.autograd.gradgradcheck(wrapped, operands(dtype)))
        self.assertFalse(jax.config.jax_enable_x64)

    def test_pytrees_integers_constants_and_static_arguments(self):
        def pick(batch, offset, key, *, mode):
            rows = getattr(jnp, mode)(batch["x"][batch["rows"]]) + offset
            return {
                "rows": rows,
                "best": rows.argmax(),
                "noise": jax.random.normal(key),
                "none": None,
            }

        (_, x), rows, key = operands(), torch.tensor([2, 0]), jax.random.key(1)
        for mode in ("sin", "cos"):
            result = xb.wrap_jax(pick)({"x": x, "rows": rows}, np.float32([1]), key, mode=mode)
            expected = getattr(torch, mode)(x[rows]) + 1
            torch.testing.assert_close(result["rows"], expected)
            self.assertEqual(
                (result["best"].item(), result["none"]), (expected.argmax().item(), None)
            )
            self.assertEqual(result["noise"].item(), float(jax.random.normal(key)))
            torch.testing.assert_close(
                *(torch.autograd.grad(y.sum(), x) for y in (result["rows"], expected))
            )

    def test_one_trace_serves_both_passes(self):
        traces = []
        counted = xb.wrap_jax(lambda x: traces.append(x) or jnp.sin(x))
        for _ in range(3):
            counted(operands()[0]).sum().backward()
        self.assertLen(traces, 1)

    def test_static_argument_that_can_change_is_refused(self):
        with self.assertRaisesRegex(TypeError, "must be hashable"):
            xb.wrap_jax(lambda x, config: x * config.scale)(torch.ones(1), SimpleNamespace(scale=2))

    def test_no_grad_and_inference_mode(self):
        for context in (torch.no_grad, torch.inference_mode):
            with context():
                self.assertFalse(wrapped(*operands()).requires_grad)

    def test_inputs_are_shared_and_left_as_they_were(self):
        w, x = operands()
        before = xb.stats()
        wrapped(w, x)
        self.assertEqual(xb.stats().copied, before.copied)
        self.assertTrue(x.untyped_storage().resizable())

    def test_edit_of_a_saved_input_gives_torchs_usual_error(self):
        w, x = operands()
        x = x * 1
        result = wrapped(w, x)
        x.mul_(2)
        with self.assertRaisesRegex(RuntimeError, "modified by an inplace operation"):
            result.sum().backward()

    def test_results_can_be_edited_in_place(self):
        constant = jnp.ones(3)
        several = xb.wrap_jax(lambda x, c: (x, x, jnp.exp(x), c, constant))
        for _ in range(2):
            x = torch.zeros(3, requires_grad=True)
            results = several(x, constant)
            for result in results:
                result.add_(5)
            self.assertEqual([result[0].item() for result in results], [5, 5, 6, 6, 6])
            sum(results).sum().backward()
            self.assertEqual(
                (x.tolist(), x.grad.tolist(), constant.tolist()), ([0] * 3, [3] * 3, [1] * 3)
            )

    def test_integer_that_does_not_fit_raises(self):
        with self.assertRaises(xb.NarrowingError):
            xb.wrap_jax(jnp.negative)(torch.tensor([2**40]))
