"""The convolution and both its gradients against the float64 oracle."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import conv_problem
import harness
import jaxgpu
from conv_problem import TMA_LIMITS, Problem, random_problem
from matmul_problem import ACCURATE, KINDS, normal

NONE = ((0, 0), (0, 0))


@harness.each_implementation
class AccuracyTest(conv_problem.TestCase):
    @parameterized.product(kind=KINDS, channels=(64, 72))
    def test_every_mode(self, kind, channels):
        problem = Problem((channels, 6, 7, channels), (3, 3, channels, 2 * channels))
        self.check(problem.but(precision=kind[0], dtype=kind[1]))

    @parameterized.parameters(*(problem for pair in TMA_LIMITS for problem in pair))
    def test_both_sides_of_the_copy_engines_limits(self, problem):
        self.check(problem)

    @parameterized.product(
        kind=(("highest", "float32"), ("tf32", "float32"), (None, "float16")),
        channels=(3, 7, 10, 12),
    )
    def test_pixels_of_every_alignment(self, channels, kind):
        problem = Problem((channels, 15, 14, channels), (7, 7, channels, 19), (2, 2))
        self.check(problem.but(precision=kind[0], dtype=kind[1]))

    @parameterized.product(
        dtype=("float32", "bfloat16"),
        problem=[
            Problem((2, 64, 48, 3), (16, 16, 3, 40), (16, 16), NONE),
            Problem((2, 42, 28, 3), (14, 14, 3, 40), (14, 14), NONE),
            Problem((2, 37, 35, 3), (8, 8, 3, 40), (8, 8), NONE),
            Problem((2, 12, 12, 4), (4, 4, 4, 16), (2, 2), ((2, 2), (2, 2))),
            Problem((5, 7, 6, 8), (7, 6, 8, 24), padding=NONE),
            Problem(w=(1, 1, 16, 24), padding=NONE),
            Problem(w=(1, 1, 16, 24), strides=(2, 3), padding=NONE),
            Problem(strides=(2, 4), dilation=(3, 2), padding=((5, 0), (-1, 9))),
        ],
    )
    def test_geometry(self, problem, dtype):
        self.check(problem.but(dtype=dtype))

    @parameterized.parameters(range(27))
    def test_random_problem(self, seed):
        # Some have only a few values in a gradient, and so no average to take.
        self.check(random_problem(seed, KINDS[seed // 3]), slack=2)

    @parameterized.product(dtype=("float32", "bfloat16"), channels=((1, 1), (3, 2), (5, 4)))
    def test_stencils(self, dtype, channels):
        problem = Problem((3, 40, 37, channels[0]), (3, 3, *channels), (1, 2), dtype=dtype)
        self.check(problem, slack=2)

    @parameterized.parameters(range(16))
    def test_a_filters_gradient_from_arrays_as_they_lie(self, seed):
        kind = [("highest", "float32"), (None, "float16"), ("bf16", "float32"), ("ieee", "float32")]
        problem, channels = random_problem(100 + seed, kind[seed % 4]), (64, 128, 192, 5)[seed // 4]
        x, w = (seed + 1, *problem.x[1:3], channels), (*problem.w[:2], channels, problem.w[3])
        self.check(problem.but(x=x, w=w), slack=2)

    @parameterized.product(mode=("highest", "fp16x3"), channels=(3, 64))
    def test_inf_and_huge_values_in_a_filters_gradient(self, mode, channels):
        if not self.uses_kernels:
            self.skipTest("XLA may multiply the padding, or transform whole tiles of an image")
        problem = Problem((5, 19, 19, channels), (3, 3, channels, 24), (2, 2), NONE, precision=mode)
        x, w, d_y = problem.data()
        x[0, 0, 0, 1], x[4, 18, 18, 2] = np.inf, np.nan
        if mode == "highest":
            x[2, 0, 0, 0], d_y[2, 0, 0] = 2.0**45, 0
        _, (_, d_w) = problem.train(x, w, d_y, implementation=self.implementation)
        np.testing.assert_allclose(d_w, problem.expected(x, w, d_y)[1][1], atol=1e-4)

    @parameterized.parameters("highest", "ieee", "bf16")
    def test_a_long_sum_for_the_filter(self, mode):
        self.check(Problem((16, 40, 40, 8), (3, 3, 8, 8), precision=mode), slack=2)

    @parameterized.parameters(
        Problem((0, 4, 4, 8), (3, 3, 8, 8)),
        Problem((2, 4, 4, 0), (3, 3, 0, 8)),
        Problem((2, 4, 4, 8), (3, 3, 8, 0)),
        Problem((2, 0, 4, 8), (2, 3, 8, 8)),
        Problem((2, 1, 4, 8), (1, 3, 8, 8), strides=(2, 1)),  # Only padding is read.
    )
    def test_empty(self, problem):
        self.check(problem)

    @parameterized.parameters(*ACCURATE)
    def test_each_image_and_output_channel_has_its_own_range(self, mode):
        problem = Problem(precision=mode)
        x, w, _ = problem.data()
        images, channels = np.float32([1e-20, 1, 1e12]), np.float32(np.logspace(-9, 9, 24))
        y = self.conv2d(problem, x * images[:, None, None, None], w * channels)
        unscaled = harness.wide(y) / images[:, None, None, None] / channels
        self.assert_close(unscaled, problem.exact(x, w), 1e-6)

    @parameterized.parameters(1, 40)
    def test_highest_keeps_its_bound_beside_huge_values(self, size):
        # A huge value spoils its image's scale. With a few pixels, few results need redoing.
        problem = Problem((3, size, size + 1, 16), (3, 3, 16, 8))
        x, w, _ = problem.data()
        x[1, 0, 0, 0], w[:, :, 0] = 2.0**45, 0
        error = np.abs(harness.wide(self.conv2d(problem, x, w)) - problem.exact(x, w))
        bound = (144 + 16) * 2.0**-24 * problem.exact(np.abs(x), np.abs(w))
        self.assertLessEqual((error - bound).max(), 0)

    @parameterized.parameters(*KINDS)
    def test_inf_and_nan_reach_only_the_results_that_read_them(self, mode, dtype):
        if harness.ON_GPU and not self.uses_kernels:
            self.skipTest("cuDNN may transform whole tiles of an image")
        problem = Problem((2, 9, 9, 16), strides=(2, 2), precision=mode, dtype=dtype)
        x, w, d_y = problem.data()
        x[0, 4, 4, 1], x[0, 8, 8, 15], d_y[1, 2, 2, 0] = np.inf, np.nan, np.inf
        y, (d_x, _) = problem.train(x, w, d_y, implementation=self.implementation)
        wanted_y, (wanted_d_x, _) = problem.expected(x, w, d_y)
        for actual, wanted in (y, wanted_y), (d_x, wanted_d_x):
            np.testing.assert_allclose(harness.wide(actual), wanted, atol=0.3, equal_nan=True)

    @parameterized.parameters(5, 24, 64)  # The images are packed first, except for the last.
    def test_tf32_rounds_each_value_once(self, channels):
        if harness.ON_GPU and not self.uses_kernels:
            self.skipTest("cuDNN may transform whole tiles of an image")
        problem = Problem((1, 1, 5, channels), (2, 2, channels, 8), precision="tf32")
        x, w = np.zeros(problem.x, np.float32), np.zeros(problem.w, np.float32)
        x[0, 0, :, 0], w[1, 1, 0] = 1 + 2**-10 * np.array([0.25, 0.5, 0.75, 1.25, 1.5]), 1
        self.skip_if_by_fma(problem, x, w)
        y = self.conv2d(problem, x, w)[0, 0, :5, 0]
        self.assert_equal(y, 1 + 2**-10 * np.array([0, 0, 1, 1, 2]))

    def test_no_more_error_than_ieee_on_one_sign(self):
        if not self.uses_kernels:
            self.skipTest("only the kernels promise it")
        problem = Problem((2, 8, 8, 256), (3, 3, 256, 64))
        x, w, _ = map(np.abs, problem.data())
        self.skip_if_by_fma(problem, x, w)
        highest, ieee = (
            harness.relative_error(self.conv2d(problem.but(precision=m), x, w), problem.exact(x, w))
            for m in ("highest", "ieee")
        )
        self.assertLess(highest, ieee)

    @parameterized.parameters({"precision": "fp16"}, {"dtype": "float16"})
    def test_a_float32_cotangent_keeps_its_range(self, **kind):
        problem = Problem(**kind)
        x, w, d_y = problem.data()
        x, w, d_y = x * 2.0**10, w * 2.0**10, np.float32(d_y) * 2.0**-28
        options = {"implementation": self.implementation, "preferred_element_type": jnp.float32}
        self.assert_close(problem.train(x, w, d_y, **options), problem.expected(x, w, d_y), 1e-3)


class ConventionTest(harness.TestCase):
    @parameterized.product(padding=("SAME", "SAME_LOWER", "valid", 2), strides=(1, (2, 3)))
    def test_padding_means_what_it_does_in_lax(self, padding, strides):
        x, w = normal((2, 10, 11, 4), (4, 2, 4, 5))
        expected = lax.conv_general_dilated(
            x,
            w,
            np.broadcast_to(strides, 2).tolist(),
            padding.upper() if isinstance(padding, str) else [(padding, padding)] * 2,
            rhs_dilation=(1, 3),
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            precision="highest",
        )
        y = jaxgpu.conv2d(x, w, strides=strides, padding=padding, dilation=(1, 3))
        self.assert_close(y, expected, 1e-6)

    def test_float64_and_promotion(self):
        problem = Problem(strides=(2, 1), dtype="float64")
        x, w, d_y = problem.data()
        with jax.enable_x64():
            self.assert_close(problem.train(x, w, d_y), problem.expected(x, w, d_y), 1e-14)
        x, w = np.float32(x), np.float16(w)
        with jax.numpy_dtype_promotion("standard"):
            self.assert_close(problem.forward(x, jaxgpu.prepare(w)), problem.exact(x, w), 1e-6)


if __name__ == "__main__":
    absltest.main()
