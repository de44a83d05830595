"""Seeded operands for products, and what each mode promises of them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import harness
import jaxgpu

ACCURATE = ("highest", "ieee", "tf32x3", "fp16x3")
MODES = (*ACCURATE, "tf32", "fp16", "bf16")
# (precision, dtype): one of each kind of kernel.
KINDS = (*((mode, "float32") for mode in MODES), (None, "float16"), (None, "bfloat16"))

_TOLERANCES = {"tf32": 3.5e-4, "fp16": 3.5e-4, "bf16": 2.8e-3, "float16": 2.5e-4, "bfloat16": 2e-3}


def tolerance(precision, dtype="float32"):
    """On normal data, with K up to a few thousand."""
    return _TOLERANCES.get(dtype if dtype != "float32" else precision, 1.5e-6)


def normal(*shapes, dtype="float32", seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=shape).astype(jnp.dtype(dtype)) for shape in shapes]


def exact(a, b):
    with np.errstate(invalid="ignore"):
        return harness.wide(a) @ harness.wide(b)


def exact_gradients(a, b, d_c):
    """For operands of any rank that jnp.matmul takes."""
    a2, b2 = np.atleast_2d(harness.wide(a)), harness.wide(b[:, None] if b.ndim == 1 else b)
    d_c = harness.wide(d_c).reshape((a2 @ b2).shape)

    def sum_to(gradient, like):
        gradient = gradient.sum(tuple(range(gradient.ndim - like.ndim)))
        return gradient.sum(tuple(i for i, n in enumerate(like.shape) if n == 1), keepdims=True)

    d_a, d_b = sum_to(d_c @ b2.swapaxes(-1, -2), a2), sum_to(a2.swapaxes(-1, -2) @ d_c, b2)
    return d_a.reshape(a.shape), d_b.reshape(b.shape)


def train(a, b, d_c, **options):
    """(c, (d_a, d_b))"""
    c, back = jax.vjp(functools.partial(jaxgpu.matmul, **options), a, b)
    return c, back(d_c)


def takes_fma(fn, *args):
    """Whether this card leaves `fn`'s product to FMA, which computes every mode as "ieee"."""
    line = jaxgpu.explain(fn, *args)[0]
    return not harness.ON_HOPPER and "on the FMA kernel" in line and "thin" not in line


class TestCase(harness.TestCase):
    def matmul(self, a, b, precision=None, **options):
        return jaxgpu.matmul(
            a, b, precision=precision, implementation=self.implementation, **options
        )

    def skip_if_by_fma(self, a, b, mode):
        """There it must give just what "ieee" does."""
        if self.uses_kernels and takes_fma(functools.partial(self.matmul, precision=mode), a, b):
            self.assert_same_bits(self.matmul(a, b, mode), self.matmul(a, b, "ieee"))
            self.skipTest(f"this GPU computes {mode} by FMA")

    def check(self, a_shape, b_shape, precision=None, dtype="float32", slack=1):
        """Holds the product and both gradients to the oracle."""
        c_shape = np.shape(np.zeros(a_shape, np.float32) @ np.zeros(b_shape, np.float32))
        a, b, d_c = normal(a_shape, b_shape, c_shape, dtype=dtype)
        options = {"precision": precision, "implementation": self.implementation}
        actual = jax.jit(functools.partial(train, **options))(a, b, d_c)
        expected = exact(a, b), exact_gradients(a, b, d_c)
        label = f"{a_shape} @ {b_shape} in {precision}, {dtype}"
        self.assert_close(actual, expected, slack * tolerance(precision, dtype), label)
        self.assertEqual({leaf.dtype.name for leaf in jax.tree.leaves(actual)}, {dtype})

    def assert_within_bound(self, c, a, b):
        """What "highest" promises of each element, whatever the input."""
        bound = (a.shape[-1] + 16) * 2.0**-24 * exact(np.abs(a), np.abs(b))
        excess = np.abs(harness.wide(c) - exact(a, b)) - bound
        self.assertLessEqual(excess.max(), 0, f"at {np.unravel_index(excess.argmax(), c.shape)}")
