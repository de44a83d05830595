"""Ways in which real steps are written. Each must be fused both ways, and match float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import fused
import harness

T, B, H = 6, 8, 8

# Each takes the state and a step's input, and gives the operand of the step's product.
OPERANDS = {
    "set_a_unit": lambda h, x: h.at[:, 0].set(1.0),
    "set_a_window": lambda h, x: h.reshape(B, 2, 4).at[:, 1, 1:3].set(x[:, :2]).reshape(B, H),
    "add_to_a_slice": lambda h, x: h.at[:, :4].add(x[:, 4:]),
    "ring_buffer": lambda h, x: jnp.roll(h, -1, 1).at[:, -1].set(h.mean(1)),
    "layers_in_one_array": lambda h, x: jnp.stack([h, x]).at[1].set(h * x).sum(0),
    "clamped_slice": lambda h, x: jnp.tile(lax.dynamic_slice_in_dim(h, 7, 4, 1), 2),
    "updated_slice": lambda h, x: lax.dynamic_update_slice(x, h[:, :3], (0, 2)),
    "edge_padding": lambda h, x: jnp.pad(h[:, 2:], ((0, 0), (1, 1)), mode="edge"),
    "an_empty_piece": lambda h, x: jnp.concatenate([h[:, H:], h], 1),
    "substeps": lambda h, x: lax.fori_loop(0, 3, lambda _, h: h + jnp.sin(x - h) / 3, h),
    "a_short_inner_scan": lambda h, x: lax.scan(
        lambda h, x: (jnp.tanh(h + x), h * x), h, jnp.stack([x, h, -x]), reverse=True
    )[1].sum(0),
    "rows_in_second_place": lambda h, x: jnp.einsum(
        "gbk,kj->bgj", h.reshape(B, 2, 4).swapaxes(0, 1), jnp.tri(4, dtype=h.dtype) / 2
    ).reshape(B, H),
    "dot_of_two_vectors": lambda h, x: h / (1 + jnp.vecdot(h, h + x * x)[:, None] ** 2),
    "elementwise_einsum": lambda h, x: jnp.einsum("bh,bh->bh", h, x),
    "spikes_as_booleans": lambda h, x: h + ((x + 0 * h > 0) @ jnp.eye(H, dtype=h.dtype)),
}

# Each takes a total, the new state and a step's input, and gives the next total.
TOTALS = {
    "subtracted": lambda total, h, x: total - jax.nn.log_softmax(h)[:, 0].sum(),
    "masked": lambda total, h, x: jnp.where(x[0, 0] > 0, total + h.sum(), total),
    "two_parts": lambda total, h, x: total + (h * x).mean() - h.max(),
}


def arguments(steps=T):
    rng = np.random.default_rng(0)
    return [np.float32(rng.uniform(-0.5, 0.5, shape)) for shape in ((H, H), (steps, B, H))]


class IdiomsTest(harness.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.default_matmul_precision("highest"))
        self.enter_context(jax.numpy_dtype_promotion("standard"))

    def check(self, run):
        train = functools.partial(fused.with_gradients, fused.fuse_anywhere(run))
        expected = fused.in_float64(functools.partial(fused.with_gradients, run), *arguments())
        self.assertLess(fused.largest_error(jax.jit(train)(*arguments()), expected), 1e-5)

    @parameterized.parameters(*OPERANDS)
    def test_an_operand(self, name):
        def run(w, x):
            return lax.scan(lambda h, x: (jnp.tanh(OPERANDS[name](h, x) @ w + x),) * 2, x[0], x)

        self.check(run)

    @parameterized.parameters(*TOTALS)
    def test_a_total(self, name):
        def run(w, x):
            def step(state, x):
                h = jnp.tanh(state[0] @ w + x)
                return (h, TOTALS[name](state[1], h, x)), None

            return lax.scan(step, (x[0], jnp.ones((), x.dtype)), x)

        self.check(run)

    def test_weights_that_an_earlier_loop_has_stacked(self):
        def run(w, x):
            def first(h, x):
                return (h := jnp.tanh(h + x)), (h, w.T / 2)

            _, inputs = lax.scan(first, x[0], x)
            return lax.scan(lambda h, x: (jnp.tanh(h @ x[1] + x[0]),) * 2, x[0], inputs)

        self.check(run)

    @parameterized.named_parameters(
        ("a_difference", lambda total, p: total + (p - 1024)),
        ("a_sum", lambda total, p: total + (-1024 + p)),
        ("two_terms", lambda total, p: total + p - 1024),
        ("a_rounding", lambda total, p: total + (p - lax.reduce_precision(p, 8, 16))),
    )
    def test_large_terms_cancel_in_each_step(self, add):
        def run(x):
            def step(state, x):
                p = jnp.maximum(state[0] - 1, 1024 + x)
                return (p, add(state[1], p)), None

            return lax.scan(step, (1024 + x[0], jnp.zeros_like(x[0])), x)[0][1]

        x = np.round(arguments(steps=1000)[1] * 2**10) / 2**13  # Each step is exact in float32.
        self.assert_equal(jax.jit(fused.fuse_anywhere(run))(x), jax.jit(run)(x))


if __name__ == "__main__":
    absltest.main()
