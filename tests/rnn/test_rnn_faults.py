"""Kinds of fault that other libraries have shipped, each with its known right answer."""

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import harness
import jaxgpu
from rnn_problem import DTYPES, Problem


def column(values, dtype="float32"):
    return np.array(values, jnp.dtype(dtype))[..., None]


def dirty_free_memory():
    """Leaves NaN in the buffers that the next call is likely to be given."""
    jax.block_until_ready([jnp.full(4**n, jnp.nan) for n in range(2, 11) for _ in range(8)])


@harness.each_implementation
class FaultTest(harness.TestCase):
    def relu(self, u, x, state=None, **options):
        """h = relu(x + u h), with one input and one unit."""
        weights = jaxgpu.RNNWeights(jnp.ones((1, 1)), jnp.full((1, 1), u, jnp.float32))
        options |= {"activation": "relu", "implementation": self.implementation}
        y, h = jaxgpu.elman(x, weights, state, **options)
        return y[..., 0], h[..., 0]

    @parameterized.parameters(*DTYPES)
    def test_padding_does_not_leak(self, dtype):
        def run(x, w_ih, w_hh):
            weights = jaxgpu.RNNWeights(w_ih, w_hh)
            options = {"activation": "relu", "implementation": self.implementation}
            return jaxgpu.elman(x, weights, lengths=2, **options)[0]

        dirty_free_memory()
        one = np.ones((1, 1), np.float32)
        y, back = jax.vjp(run, column([1, 2, np.nan], dtype), one, one)
        d_x, d_w_ih, d_w_hh = back(jnp.ones_like(y))
        self.assert_equal(y, column([1, 3, 0]))
        self.assert_equal(d_x, column([2, 1, 0]))
        self.assert_equal([d_w_ih, d_w_hh], [[[4]], [[1]]])

    def test_padding_leaves_nothing_for_debug_nans_to_find(self):
        arguments, _, _ = Problem("lstm", "float16", steps=40, batch=8, hidden=64).data
        options = {"lengths": np.full(8, 3), "implementation": self.implementation}
        layer = jax.jit(lambda a: jaxgpu.lstm(**a, **options)[0])
        for _ in range(2):  # The second time, nothing compiles in between.
            dirty_free_memory()
            _, back = jax.vjp(layer, arguments)
        kept = [harness.wide(a) for a in jax.tree.leaves(back)]
        self.assertFalse(any(np.isnan(a).any() for a in kept))

    def test_length_zero_returns_the_state(self):
        y, h = self.relu(1, column([[1, 2, 4]] * 2), column([0, 5]), lengths=[2, 0])
        self.assert_equal(y, [[1, 3, 0], [0, 0, 0]])
        self.assert_equal(h, [3, 5])

    @parameterized.parameters(
        ("int64", [2**32 + 1, -(2**32) + 1]), ("uint32", [2**32 - 1, 0]), ("int8", [127, -128])
    )
    def test_lengths_clamp_and_never_wrap(self, dtype, lengths):
        _, h = self.relu(1, np.ones((2, 300, 1), np.float32), lengths=np.array(lengths, dtype))
        self.assert_equal(h, [min(lengths[0], 300), 0])

    def test_reverse_starts_at_the_length(self):
        y, _ = self.relu(2, column([1, 2, 4]), lengths=2, reverse=True)
        self.assert_equal(y, [5, 2, 0])

    def test_reset_comes_before_its_step(self):
        y, back = jax.vjp(
            lambda x, h: self.relu(1, x, h, resets=[0, 0, 1])[0], column([1, 2, 4]), column(8)
        )
        d_x, d_state = back(jnp.ones(3))
        self.assert_equal(y, [9, 11, 4])
        self.assert_equal(d_x, column([2, 1, 1]))
        self.assert_equal(d_state, [2])

    def test_reverse_resets_cut_at_the_same_boundary(self):
        x, options = column([1, 2, 4, 16]), {"reverse": True, "reset_state": column(32)}
        y, h = self.relu(1, x, column(8), resets=[1, 0, 1, 1], lengths=3, **options)
        self.assert_equal(y, [35, 34, 12, 0])
        self.assert_equal(h, 35)

    def test_nan_does_not_cross_a_reset(self):
        y, _ = self.relu(1, column([np.nan, 1, 2, 4]), resets=[0, 0, 1, 0])
        self.assert_equal(y, [np.nan, np.nan, 2, 6])

    @parameterized.parameters("lstm", "gru")
    def test_nan_and_inf_stay_in_their_rows(self, cell):
        problem = Problem(cell, "float16", batch=11, hidden=150)
        arguments, masks, cotangents = problem.data
        x = arguments["x"].copy()
        x[2, 3], x[9, 0] = np.nan, np.inf
        others = np.setdiff1d(np.arange(11), [2, 9])

        def rows(x):
            (y, _), grads = problem.train(
                arguments | {"x": x}, masks, cotangents, self.implementation
            )
            return np.asarray(y), np.asarray(grads["x"])

        spoiled, clean = rows(x), rows(arguments["x"])
        self.assertTrue(np.isnan(spoiled[0][2, 3:]).all())
        self.assert_same_bits([a[others] for a in spoiled], [a[others] for a in clean])

    def test_gru_recurrent_bias_is_inside_the_reset_gate(self):
        zero = np.zeros((1, 3), np.float32)
        weights = jaxgpu.RNNWeights(zero, zero, zero[0], np.float32([0, 0, 1]))
        _, h = jaxgpu.gru_step(column(0), weights, None, implementation=self.implementation)
        self.assert_close(h, np.array([0.231059]), 6e-4 if self.uses_kernels else 3e-6)

    def test_more_than_65535_steps(self):
        y, _ = self.relu(1, column(np.arange(70000) == 0))
        self.assert_equal(y, np.ones(70000))

    def test_more_than_65535_rows(self):
        x = np.arange(70000) % 1000
        y, _ = self.relu(1, column(np.stack([x, x], 1)))
        self.assert_equal(y, np.stack([x, 2 * x], 1))

    def test_backward_leaves_its_residuals_alone(self):
        _, back = jax.vjp(lambda x: self.relu(0.5, x)[0], column([1, 1, 1]))
        for _ in range(2):
            self.assert_equal(back(jnp.ones(3))[0], column([1.75, 1.5, 1]))

    def test_vmap_over_weights(self):
        y = jax.vmap(lambda u: self.relu(u, column([1, 1, 1]))[0])(jnp.arange(3.0))
        self.assert_equal(y, [[1, 1, 1], [1, 2, 3], [1, 3, 7]])

    def test_master_gradients_never_pass_through_float16(self):
        x = np.full((4096, 2, 1), 16, np.float16)
        gradient = jax.grad(lambda u: self.relu(u, x)[0].astype(jnp.float32).sum() * 8)(1.0)
        self.assertEqual(gradient, 4096 * 16 * 8)  # Eight times float16's largest value.

    def test_bias_is_added_in_float32(self):
        one = np.ones((1, 1), np.float32)
        weights = jaxgpu.RNNWeights(one, one, b_ih=np.float32([2**-20]))
        options = {"activation": "relu", "implementation": self.implementation}
        _, h = jaxgpu.elman_step(column(1, "float16"), weights, None, **options)
        self.assert_equal(h, [1 + 2**-20])

    @parameterized.parameters(8, 520)  # Our product makes the first one's, and XLA's the second's.
    @harness.needs_gpu
    def test_a_weights_gradient_over_millions_of_tokens_of_one_sign(self, hidden):
        """Each unit passes its input on, so the gradient is the sum of x times d_y."""
        steps, rows = 2003, 4099 if hidden == 8 else 257
        x, d_y = np.random.default_rng(0).uniform(0.5, 1, (2, rows, steps, 1)).astype(np.float16)
        weights = jaxgpu.RNNWeights(np.ones((1, hidden), "f4"), np.zeros((hidden, hidden), "f4"))

        def gradient(x, weights, d_y):
            options = {"activation": "relu", "implementation": self.implementation}
            y, back = jax.vjp(lambda w: jaxgpu.elman(x, w, **options)[0], weights)
            return back(jnp.broadcast_to(d_y, y.shape))[0].w_ih

        expected = np.full((1, hidden), np.vdot(harness.wide(x), harness.wide(d_y)))
        self.assert_close(jax.jit(gradient)(x, weights, d_y), expected, 3e-4)

    def test_state_is_float32_between_steps(self):
        # With i, f and g all 1, c counts the steps. In float16 it would stick at 2048.
        zero = np.zeros((1, 4), np.float16)
        weights = jaxgpu.RNNWeights(zero, zero, b_ih=np.full(4, 30, np.float16))
        x = np.zeros((3001, 1), np.float16)
        _, state = jaxgpu.lstm(x, weights, implementation=self.implementation)
        self.assert_close(state.c, np.array([3001]), 1e-5)

    @parameterized.parameters(False, True)  # Which of XLA's kernels projects the input.
    def test_tf32_rounds_and_does_not_truncate(self, triton):
        # Truncation would lose 3 parts in 4096 from each operand, always downwards.
        value, size = np.float32(1 + 3 * 2**-12), 64
        eye = np.eye(size, dtype=np.float32)
        x = np.zeros((size, 2, size), np.float32)
        x[:, 0] = value
        options = {"activation": "relu", "implementation": self.implementation}
        layer = jax.jit(
            lambda x, weights: jaxgpu.elman(x, weights, **options),
            compiler_options={"xla_gpu_enable_triton_gemm": triton},
        )
        y, _ = layer(x, jaxgpu.RNNWeights(eye, eye * value))
        self.assertGreaterEqual(y[:, 0].min(), value)
        self.assertGreaterEqual(y[:, 1].min(), value * value)


if __name__ == "__main__":
    absltest.main()
