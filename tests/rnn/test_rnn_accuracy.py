"""Outputs and all gradients against the float64 oracle."""

from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized

import harness
import jaxgpu
import rnn_problem
from jaxgpu._rnn import products
from rnn_problem import CELLS, DTYPES, EVERYTHING, LAYERS, STEPS, Problem


@harness.each_implementation
class AccuracyTest(rnn_problem.TestCase):
    @parameterized.product(cell=CELLS, dtype=DTYPES)
    def test_every_feature_at_once(self, cell, dtype):
        self.check(
            Problem(cell, dtype, 40, 19, 24, 100, weight_dtype="float32", pair=True, **EVERYTHING)
        )

    @parameterized.product(
        [{"cell": "lstm", "dtype": "float16"}, {"cell": "gru", "dtype": "float32"}],
        changes=[
            {},
            {"biases": (), "time_major": True},
            {"biases": ("b_hh",), "reverse": True, "lengths": True},
            {"biases": ("b_ih",), "reverse": True, "time_major": True, **EVERYTHING},
            {"steps": 1, "state": True, "resets": True},
        ],
    )
    def test_options(self, cell, dtype, changes):
        self.check(Problem(cell, dtype, 24, 11, 16, 64).but(**changes))

    @parameterized.parameters(("lstm", "float16", 513), ("gru", "float32", 700))
    def test_wider_than_the_resident_kernel(self, cell, dtype, hidden):
        self.check(Problem(cell, dtype, 5, 18, 9, hidden, **EVERYTHING))

    @parameterized.parameters(("lstm", "float16"), ("gru", "float32"))
    def test_large_batch(self, cell, dtype):
        """At this size XLA forms the float32 gradients, and our products the float16 ones."""
        self.check(Problem(cell, dtype, 12, 1200, 24, 100, pair=True, **EVERYTHING))

    @parameterized.parameters(
        ("lstm", "highest", 45),
        ("gru", "ieee", 45),
        ("relu", "tf32x3", 45),
        ("gru", "highest", 600),
    )
    def test_float32_accuracy_on_request(self, cell, precision, hidden):
        problem = Problem(cell, "float32", 12, 16, 64, hidden, precision=precision, pair=True)
        self.check(problem.but(**EVERYTHING))

    def test_cell_clip(self):
        problem = Problem(cell_clip=0.25, precision="highest", **EVERYTHING)
        self.assertEqual(np.abs(problem.expected()[0][1].c[0]).max(), 0.25)
        self.check(problem)

    @parameterized.parameters(range(12))
    def test_random_problem(self, seed):
        rng = np.random.default_rng(seed)
        pair, reverse, *flags = (rng.random(7) < 0.5).tolist()
        problem = Problem(
            cell=CELLS[seed % 3],
            dtype=DTYPES[seed // 3 % 3],
            steps=int(rng.integers(1, 30)),
            batch=int(rng.integers(3, 40)),
            inputs=int(rng.integers(1, 50)),
            hidden=int(2 ** rng.uniform(3, 8)),
            pair=pair,
            reverse=reverse and not pair,
            **dict(zip(["time_major", *EVERYTHING], flags, strict=True)),
            seed=seed,
        )
        self.check(problem)

    @parameterized.parameters(1, 2, 3, 7, 9)
    def test_tiny_layers(self, hidden):
        # A bias gradient of a few values has no average to take, so one sum that happens to
        # cancel decides its relative error. Exact arithmetic checks the indexing all the better.
        problem = Problem("gru", inputs=1, hidden=hidden, batch=30, **EVERYTHING)
        self.check(problem.but(precision="ieee"))
        outputs, gradients = problem.run(self.implementation)
        wanted_outputs, wanted_gradients = problem.expected()
        self.assert_close(outputs, wanted_outputs, 6e-4)
        self.assert_close(gradients["x"], wanted_gradients["x"], 1e-3)

    @parameterized.parameters({"steps": 0}, {"batch": 0}, {"inputs": 0}, {"steps": 0, "batch": 0})
    def test_empty(self, **sizes):
        for precision in None, "highest":
            self.check(Problem(pair=True, precision=precision, **EVERYTHING, **sizes))

    @parameterized.parameters(2**14 + 27, 164 * 263, 2**16 + 1, 3 * 2**15)
    def test_a_long_sum_by_xla_is_cut_into_parts(self, tokens):
        a, b = np.random.default_rng(0).uniform(0, 1, (2, 2, 1, tokens, 3)).astype(np.float32)
        summed = products.summed_over_tokens("k,m->km", a, b, jax.lax.Precision.HIGHEST)
        self.assert_close(summed, np.einsum("nijk,nijm->nkm", harness.wide(a), b), 2e-6)

    def test_gradient_keeps_its_range_step_by_step(self):
        # With a loss on the last step alone, dx fades by many orders. Each step must be right.
        problem = Problem("lstm", steps=60, batch=8, inputs=32, hidden=64)
        arguments, masks, (d_y, d_final) = problem.data
        d_y = 1e-12 * d_y * (np.arange(60) == 59)[:, None].astype(np.float32)
        data = arguments, masks, (d_y, jax.tree.map(np.zeros_like, d_final))
        actual = problem.train(*data, self.implementation)[1]["x"]
        expected = problem.expected(data)[1]["x"]
        self.assertLess(np.abs(expected[:, 0]).max(), 1e-8 * np.abs(expected[:, -1]).max())
        # The earliest has been through sixty roundings, and errors add as a random walk.
        self.assert_close(list(np.swapaxes(actual, 0, 1)), list(expected.swapaxes(0, 1)), 3e-3)

    @parameterized.product(scale=(1e-20, 1e20), precision=(None, "highest"))
    def test_float32_keeps_its_range(self, scale, precision):
        problem = Problem("relu", batch=32, hidden=64, biases=(), state=True, precision=precision)
        arguments, masks, cotangents = problem.data
        scaled = {name: arguments[name] * np.float32(scale) for name in ("x", "state")}
        data = arguments | scaled, masks, cotangents

        # Rounding may flip a relu, and one flip can outweigh every other error. Which ones flip
        # depends on the GPU, so their rows get no cotangent.
        y, wanted_y = problem.train(*data, self.implementation)[0][0], problem.expected(data)[0][0]
        has_flip = ((np.asarray(y) > 0) != (wanted_y > 0)).any(axis=(1, 2))
        self.assertLessEqual(has_flip.sum(), problem.batch // 4)
        data = *data[:2], jax.tree.map(np.copy, cotangents)
        for cotangent in data[2]:
            cotangent[has_flip] = 0
        self.check(problem, problem.train(*data, self.implementation), problem.expected(data))

    @parameterized.parameters(*CELLS)
    def test_chunks_and_steps_agree_with_the_oracle(self, cell):
        problem = Problem(cell, time_major=True, state=True, resets=True, reset_state=True)
        arguments, masks, _ = problem.data
        x, weights, resets = arguments["x"], arguments["weights"], masks["resets"]
        options = {"reset_state": arguments["reset_state"], "implementation": self.implementation}

        def one_step(state, inputs):
            y, state = STEPS[cell](inputs[0], weights, state, reset=inputs[1], **options)
            return state, y

        y0, state = LAYERS[cell](
            x[:5], weights, arguments["state"], resets=resets[:5], time_major=True, **options
        )
        state, y1 = jax.lax.scan(one_step, state, (x[5:], resets[5:]))
        tolerance, _ = problem.tolerances(self.uses_kernels)
        self.assert_close((np.concatenate([y0, y1]), state), problem.expected()[0], tolerance)

    @parameterized.product(
        cell=("lstm", "gru"),
        kind=(
            {"dtype": "float16", "hidden": 70},
            {"dtype": "float32", "hidden": 700, "resets": True, "reset_state": True},
            {"dtype": "bfloat16", "hidden": 700, "resets": True, "lengths": True},
            {"dtype": "float16", "weight_dtype": "float32", "biases": ("b_hh",), "pair": True},
            {"dtype": "float32", "weight_dtype": "bfloat16", "hidden": 600},
        ),
    )
    def test_a_single_step(self, cell, kind):
        problem = Problem(cell, steps=1, batch=40, state=True, **kind)
        outputs = problem.forward(*problem.data[:2], self.implementation)
        self.assert_close(outputs, problem.expected()[0], problem.tolerances(self.uses_kernels)[0])
        if "weight_dtype" not in kind:
            self.check(problem)

    @parameterized.parameters(False, True)
    def test_repeated_rows(self, time_major):
        problem = Problem(pair=True, time_major=time_major, **EVERYTHING)
        data, expected = problem.repeated(np.arange(17) % problem.batch)
        self.check(problem, problem.train(*data, self.implementation), expected)

    @parameterized.parameters(((),), ((2, 3),))
    def test_any_number_of_batch_axes(self, batch):
        problem = Problem("gru", batch=int(np.prod(batch)), pair=True, time_major=True)
        problem = problem.but(lengths=True, resets=True)
        arguments, masks, _ = problem.data
        y, h = jaxgpu.gru(
            arguments["x"].reshape(12, *batch, 7),
            arguments["weights"],
            lengths=masks["lengths"].reshape(batch),
            resets=masks["resets"].reshape(12, *batch),
            time_major=True,
            implementation=self.implementation,
        )
        wanted_y, wanted_h = problem.expected()[0]
        wanted = wanted_y.reshape(12, *batch, 40), wanted_h.reshape(2, *batch, 20)
        self.assert_close((y, h), wanted, problem.tolerances(self.uses_kernels)[0])

    def test_states_broadcast_and_their_gradients_sum(self):
        problem = Problem("gru", pair=True, **EVERYTHING)
        arguments, *rest = problem.data
        small = {"state": arguments["state"][0, 0], "reset_state": arguments["reset_state"][:, :1]}
        full = {name: np.broadcast_to(value, (2, 5, 20)) for name, value in small.items()}
        outputs, gradients = problem.expected((arguments | full, *rest))
        gradients["state"] = gradients["state"].sum((0, 1))
        gradients["reset_state"] = gradients["reset_state"].sum(1, keepdims=True)
        actual = problem.train(arguments | small, *rest, self.implementation)
        self.check(problem, actual, (outputs, gradients))


class ReferenceOnlyTest(rnn_problem.TestCase):
    @parameterized.parameters(*CELLS)
    def test_float64(self, cell):
        with jax.enable_x64():
            self.check(Problem(cell, "float64", pair=True, **EVERYTHING))


@harness.each_implementation
class ProjectionTest(rnn_problem.TestCase):
    @parameterized.product(dtype=DTYPES, weight_dtype=(None, "float32"))
    def test_every_feature_at_once(self, dtype, weight_dtype):
        options = {"projection": 40, "pair": True, "weight_dtype": weight_dtype}
        self.check(Problem("lstm", dtype, 20, 19, 24, 100, **options, **EVERYTHING))

    def test_wide(self):
        self.check(Problem("lstm", "float16", 8, 9, 24, 640, projection=160, state=True))

    @parameterized.parameters(
        {},
        {"steps": 1, "state": True, "resets": True, "reset_state": True},
        {"steps": 0, "state": True},
        {"batch": 0, **EVERYTHING},
        {"reverse": True, "state": True, "cell_clip": 0.3},
        {"reverse": True, "time_major": True, **EVERYTHING},
        {"pair": True, "resets": True, "state": True, "biases": ()},
        {"lengths": True, "resets": True, "reset_state": True},
    )
    def test_folding_is_exact(self, **changes):
        """The form that GPUs run, here on any back end."""
        self.enter_context(
            mock.patch.object(jax.lax, "platform_dependent", lambda x, cuda, default: cuda(x))
        )
        self.check(Problem(hidden=21, projection=6, precision="highest").but(**changes))


if __name__ == "__main__":
    absltest.main()
