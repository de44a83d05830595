"""`fuse_scans` on unmodified Flax, Haiku and Equinox models."""

import functools

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized

import fused
import harness
import jaxgpu
from framework_models import MODELS, package_of


class FrameworksTest(harness.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.default_matmul_precision("highest"))

    def model(self, name, **sizes):
        if not harness.has(package_of(name)):
            self.skipTest(f"needs {package_of(name)}")
        return MODELS[name](**sizes)

    @parameterized.parameters(*MODELS)
    def test_gradients_inside_and_outside(self, name):
        apply, *arguments = self.model(name, batch=12)  # As many rows as units.
        train = functools.partial(fused.with_gradients, apply)
        outside = functools.partial(fused.with_gradients, fused.fuse_anywhere(apply))
        expected = jax.jit(train)(*arguments)
        for fn in outside, fused.fuse_anywhere(train):
            self.assertLess(fused.largest_error(jax.jit(fn)(*arguments), expected), 2e-5)

    @parameterized.parameters("linen_gru", "nnx_optimized_lstm", "haiku_reset_gru", "equinox_lstm")
    def test_vmap_over_seeds(self, name):
        (apply, first, x), (_, second, _) = (self.model(name, seed=seed) for seed in range(2))
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), first, second)

        def train(apply):
            return jax.jit(jax.vmap(functools.partial(fused.with_gradients, apply), (0, None)))

        actual, expected = (train(fn)(stacked, x) for fn in (fused.fuse_anywhere(apply), apply))
        self.assertLess(fused.largest_error(actual, expected), 2e-5)

    @parameterized.parameters(*MODELS)
    @harness.needs_extension
    def test_at_a_usual_size_every_loop_is_a_kernel(self, name):
        apply, *arguments = self.model(name, batch=32, steps=100, hidden=128)
        train = functools.partial(fused.with_gradients, jaxgpu.fuse_scans(apply))
        lines = jaxgpu.explain(train, *arguments, gpu="H100")
        self.assertGreaterEqual(len(lines), 2)
        for line in lines:
            self.assertStartsWith(line, "fuse_scans loop: a generated kernel")

    @harness.needs("flax")
    def test_an_nnx_module_that_updates_itself(self):
        from flax import nnx

        class Model(nnx.Module):
            def __init__(self, rngs):
                self.rnn = nnx.RNN(nnx.GRUCell(5, 8, rngs=rngs))
                self.norm = nnx.BatchNorm(8, rngs=rngs)

            def __call__(self, x):
                return self.norm(self.rnn(x))

        self.enter_context(jax.numpy_rank_promotion("allow"))
        ours, theirs = Model(nnx.Rngs(0)), Model(nnx.Rngs(0))
        x = jax.random.normal(jax.random.key(0), (3, 40, 5))
        self.assert_close(jaxgpu.nnx.fuse_scans(ours)(x), theirs(x), 1e-5)
        self.assert_close(ours.norm.mean[...], theirs.norm.mean[...], 1e-5)


if __name__ == "__main__":
    absltest.main()
