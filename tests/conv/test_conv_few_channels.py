"""The gradient of an x with few channels, which is one product and a sum of planes."""

import functools
import itertools

import jax
import numpy as np
from absl.testing import absltest, parameterized
from jax.sharding import AxisType

import conv_problem
import harness
import jaxgpu
from conv_problem import Problem, random_problem
from jaxgpu.ffi import conv, gemm
from matmul_problem import tolerance

STEM = Problem((4, 12, 11, 3), (7, 7, 3, 64), (2, 2), ((2, 3), (3, 3)))


def gradient(problem, w, d_y, **options):
    forward = functools.partial(problem.forward, w=w, **options)
    return jax.vjp(forward, np.zeros(problem.x, problem.dtype))[1](d_y)[0]


@harness.each_implementation
class AccuracyTest(conv_problem.TestCase):
    def gradient(self, problem, w, d_y):
        own = functools.partial(gradient, problem, implementation=self.implementation)
        return jax.jit(own)(w, d_y)

    def test_an_image_keeps_its_bits_in_any_batch(self):
        if not self.uses_kernels:
            self.skipTest("only the kernels promise it")
        _, w, d_y = STEM.data()
        alone = self.gradient(STEM.but(x=(1, *STEM.x[1:])), w, d_y[:1])
        self.assert_same_bits(self.gradient(STEM, w, d_y)[:1], alone)

    @parameterized.parameters(range(24))
    def test_random_geometry(self, seed):
        """An inf in d_y must also reach just the pixels that it does in the oracle."""
        problem = random_problem(seed, (None, "bfloat16" if seed % 4 == 3 else "float32"))
        channels, spread = 1 + seed % 5, 4 if seed % 6 == 5 else 1
        problem = problem.but(
            x=(*problem.x[:3], channels),
            w=(*problem.w[:2], channels, 48),
            padding=tuple((abs(p[0]) * spread, p[1]) if spread > 1 else p for p in problem.padding),
        )
        x, w, d_y = problem.data()
        _, (expected, _) = problem.expected(x, w, d_y)
        self.assert_close(self.gradient(problem, w, d_y), expected, tolerance(None, problem.dtype))

        d_y[0, d_y.shape[1] // 2, d_y.shape[2] // 2, 0] = np.inf
        _, (expected, _) = problem.expected(x, w, d_y)
        actual = harness.wide(self.gradient(problem, w, d_y))
        self.assert_equal(np.isfinite(actual), np.isfinite(expected))

    def test_terms_are_not_rounded_to_16_bits(self):
        problem = Problem((1, 1, 1, 1), (1, 2, 1, 2), padding=((0, 0), (1, 1)), dtype="bfloat16")
        w = np.array([256, 1, -256, 0], problem.dtype).reshape(problem.w)
        d_x = self.gradient(problem, w, np.ones(problem.y, problem.dtype))
        self.assert_equal(d_x.ravel(), [1])


class TransformTest(harness.TestCase):
    @harness.needs_extension
    def test_it_is_one_product_that_the_handler_accepts(self):
        _, w, d_y = STEM.data()
        calls = harness.custom_calls(functools.partial(gradient, STEM), w, d_y)
        self.assertEqual({name: len(lines) for name, lines in calls.items()}, {gemm.MATMUL: 1})
        harness.dry_run(functools.partial(gradient, STEM), w, d_y)

    def test_derivatives_of_gradients(self):
        (x, w, d_y), (u, v, _) = STEM.data(), STEM.data(seed=1)
        _, back = jax.vjp(jax.jit(lambda *xs: STEM.train(*xs)[1]), x, w, d_y)
        expected = *STEM.expected(u, v, d_y)[1], STEM.exact(u, w) + STEM.exact(x, v)
        self.assert_close(back((u, v)), expected, 1e-6)

    @parameterized.parameters(*itertools.product(((0, 0), (0, None), (None, 0)), (False, True)))
    def test_vmap(self, axes, is_outside):
        members = [list(STEM.data(seed)) for seed in range(2)]
        for i in (i for i, axis in enumerate(axes) if axis is None):
            members[1][i] = members[0][i]
        x, w, d_y = map(np.stack, zip(*members, strict=True))
        x, w = (a[0] if axis is None else a for a, axis in zip((x, w), axes, strict=True))
        expected = np.stack([STEM.expected(*member)[1][0] for member in members])
        if is_outside:
            _, (d_x, _) = jax.jit(jax.vmap(STEM.train, (*axes, 0)))(x, w, d_y)
        else:
            d_x, _ = jax.vjp(jax.jit(jax.vmap(STEM.forward, axes)), x, w)[1](d_y)
            expected = expected.sum(0) if axes[0] is None else expected
        self.assert_close(d_x, expected, 1e-6)

    def test_a_filter_that_is_not_ready_gives_nan(self):
        x, w, d_y = STEM.data()
        run, prepared = jax.jit(functools.partial(gradient, STEM)), jaxgpu.prepare(w)
        self.assert_close(run(prepared, d_y), STEM.expected(x, w, d_y)[1][0], 1e-6)
        self.assertTrue(np.isnan(run(prepared.invalidate(), d_y)).all())

    @parameterized.product(kind=(AxisType.Auto, AxisType.Explicit), manual=(False, True))
    def test_sharded_images(self, kind, manual):
        mesh = jax.make_mesh((4,), ("images",), (kind,), devices=jax.devices("cpu"))
        images, data, fn = jax.P("images"), STEM.data(), STEM.forward
        if manual:
            fn = jax.shard_map(fn, mesh=mesh, in_specs=(images, jax.P()), out_specs=images)
        with jax.set_mesh(mesh):
            x, w, d_y = jax.device_put(data, [images, jax.P(), images])
            back = jax.jit(lambda x, w, d_y: jax.vjp(lambda x: fn(x, w), x)[1](d_y)[0])
            self.assert_close(back(x, w, d_y), STEM.expected(*data)[1][0], 1e-6)
            self.assertNotIn("all-gather", back.lower(x, w, d_y).compile().as_text())

    @harness.needs_extension
    def test_a_symbolic_batch_can_be_exported(self):
        (batch,), (_, w, _) = jax.export.symbolic_shape("batch"), STEM.data()
        d_x = jax.jit(jax.grad(lambda x: STEM.forward(x, w).sum()))
        check = jax.export.DisabledSafetyCheck.custom_call(conv.CONV2D)
        export = jax.export.export(d_x, platforms=["cuda"], disabled_checks=[check])
        export(jax.ShapeDtypeStruct((batch, *STEM.x[1:]), "f4"))


if __name__ == "__main__":
    absltest.main()
