"""What only a GPU can show: each tiling, repeatable bits, CUDA graphs and 64-bit offsets."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import harness
import jaxgpu
import rnn_problem
import rnn_tilings
from jaxgpu.ffi import loader
from rnn_problem import EVERYTHING, Problem


@harness.needs_hopper
class ResidentTest(rnn_problem.TestCase):
    implementation = "cuda"

    @parameterized.parameters(range(rnn_tilings.COUNT))
    def test_tiling(self, tiling):
        problems = rnn_tilings.problems(loader.query(jax.devices()[0]))[tiling]
        if not problems:
            self.skipTest("on this card the planner picks the tiling for none of the sizes tried")
        for problem in problems:
            self.check(problem)

    @parameterized.product(cell=("lstm", "gru", "relu"), dtype=("float16", "float32"))
    def test_widest_layer_over_many_steps(self, cell, dtype):
        problem = Problem(cell, dtype, steps=100, batch=9, inputs=64, hidden=512, time_major=True)
        lines = jaxgpu.explain(problem.train, *problem.data)
        self.assertEqual([": resident" in line for line in lines], [True, True])
        self.check(problem)


@harness.needs_gpu
class KernelTest(rnn_problem.TestCase):
    @parameterized.parameters(
        ("cuda", "lstm", 24), ("cuda", "gru", 256), ("cuda", "lstm", 512), ("portable", "gru", 200)
    )
    def test_a_thousand_repeats_give_the_same_bits(self, implementation, cell, hidden):
        problem = Problem(cell, "float16", 16, 70, 16, hidden, pair=True, **EVERYTHING)
        train = functools.partial(problem.train, implementation=implementation)
        self.assertEqual(harness.differences(train, problem.data), 0)

    @parameterized.parameters("cuda", "portable")
    def test_replay_as_a_cuda_graph(self, implementation):
        problem = Problem("gru", "float16", hidden=200, **EVERYTHING)
        train = jax.jit(
            functools.partial(problem.train, implementation=implementation),
            compiler_options={"xla_gpu_graph_min_graph_size": 1},
        )
        for seed in range(3):
            fresh = problem.but(seed=seed)
            self.check(fresh, train(*fresh.data))

    @harness.needs_gpu_memory(50)
    def test_more_than_two_to_the_31_elements(self):
        # The sequences have 3 * 2^30 elements, and the workspace 2^32 bytes.
        rows, hidden = 2**24, 64
        weights = jaxgpu.RNNWeights(jnp.ones((1, hidden)), jnp.eye(hidden))

        def last_rows(x, implementation):
            def run(x):
                options = {"activation": "relu", "implementation": implementation}
                return jaxgpu.elman(x, weights, **options)[0]

            y, back = jax.vjp(run, x)
            return y[-2:, :, -1], back(y)[0][-2:, :, 0]

        x = jnp.zeros((rows, 3, 1), jnp.float16).at[-1, :, 0].set(np.float16([1, 2, 4]))
        for implementation in "cuda", "portable":
            y, d_x = jax.jit(last_rows, static_argnums=1)(x, implementation)
            self.assert_equal(y, [[0, 0, 0], [1, 3, 7]])
            self.assert_equal(d_x, hidden * np.array([[0, 0, 0], [11, 10, 7]]))


if __name__ == "__main__":
    absltest.main()
