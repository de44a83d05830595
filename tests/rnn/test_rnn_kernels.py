"""What only a GPU can show: each tiling, repeatable bits, CUDA graphs and 64-bit offsets."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import harness
import jaxgpu
import rnn_problem
import rnn_tilings
from jaxgpu._rnn import cuda
from jaxgpu.ffi import loader
from jaxgpu.ffi.rnn import Recurrence
from rnn_problem import DTYPES, EVERYTHING, Problem


class TestCase(rnn_problem.TestCase):
    def assert_both_passes_take(self, kernel, train, *args):
        lines = jaxgpu.explain(train, *args)
        self.assertEqual([f": {kernel}" in line for line in lines], [True, True], lines)

    def skip_unless_it_fits(self, kernel, problem):
        """Hopper has a plan for every problem in this file, so it skips none."""
        self.skip_unless_planned(rnn_tilings.Case(problem, {"kernel": [kernel]}))

    def skip_unless_planned(self, case):
        if not harness.ON_HOPPER and not case.has_both_passes(loader.query(jax.devices()[0])):
            self.skipTest("this GPU has no such plan")

    def check_case(self, case):
        self.skip_unless_planned(case)
        with case.forced():
            self.check(case.problem)


@harness.needs_gpu
class ResidentTest(TestCase):
    implementation = "cuda"

    @parameterized.parameters(*range(len(rnn_tilings.RESIDENT_WIDTHS)))
    def test_tiling(self, tiling):
        find = functools.partial(rnn_tilings.resident, loader.query(jax.devices()[0]), tiling)
        cases = find() + find(tf32x3=True) + find(tf32x3=True, by_fma=True)
        if not cases:
            self.skipTest("this GPU has no such plan")
        for case in cases:
            self.check_case(case)

    def test_many_sets_of_weights(self):
        problem = Problem("lstm", "float16", 9, 13, 16, 123, pair=True, **EVERYTHING)
        members = [problem.but(seed=seed) for seed in range(3)]
        parts = [(member.data, member.expected()) for member in members]
        data, expected = jax.tree.map(lambda *a: np.stack(a), *parts * 17)
        self.check(problem, jax.jit(jax.vmap(problem.train))(*data), expected)

    @parameterized.product(
        kind=({"dtype": "float16"}, {}, {"precision": "highest"}), cell=("lstm", "gru", "relu")
    )
    def test_widest_layer_over_many_steps(self, kind, cell):
        problem = Problem(cell, steps=100, batch=9, inputs=64, hidden=512, time_major=True, **kind)
        self.skip_unless_it_fits("resident", problem)
        self.assert_both_passes_take("resident", problem.train, *problem.data)
        self.check(problem)


@harness.needs_gpu
class WideTest(TestCase):
    implementation = "cuda"

    def check_wide(self, problem):
        self.check_case(rnn_tilings.Case(problem, {"kernel": ["wide"]}))

    @parameterized.product(cell=("lstm", "gru", "relu"), dtype=DTYPES, batch=(5, 41, 70))
    def test_every_feature_in_teams_of_each_size(self, cell, dtype, batch):
        if cell == "relu" and batch < 70:  # Too few units flip for the error to have an average.
            cell = "tanh"
        problem = Problem(cell, dtype, 12, batch, 9, 520, pair=batch != 41, **EVERYTHING)
        self.check_wide(problem)

    @parameterized.parameters(
        ("gru", "float16", 2048, 16),
        ("gru", "float32", 2048, 13),
        ("lstm", "float32", 1700, 9),
        ("tanh", "bfloat16", 2100, 31),
        ("lstm", "float16", 1020, 32),
    )
    def test_layers_that_fill_the_chip(self, cell, dtype, hidden, batch):
        problem = Problem(cell, dtype, 9, batch, 16, hidden, time_major=True, state=True)
        self.check_wide(problem)

    @parameterized.product(slots=(4, 8), implementation=("cuda", "portable"))
    def test_rings_of_each_length_over_many_laps(self, slots, implementation):
        """Stored programs have room for only four slots."""
        problem = Problem("gru", "float16", 37, 32, 9, 520, **EVERYTHING)
        case = rnn_tilings.Case(problem, {"kernel": ["wide"], "rows": [32]}, portable=True)
        self.skip_unless_planned(case)
        train = functools.partial(problem.train, implementation=implementation)
        with mock.patch("jaxgpu.ffi.rnn._RING_SLOTS", slots), case.forced():
            self.check(problem, jax.jit(train)(*problem.data))
            self.assertEqual(harness.differences(train, problem.data, repeats=200), 0)

    def test_float32_keeps_its_range(self):
        """The tensor cores see only float16, with a scale for each unit, and each row and step."""
        problem = Problem("relu", "float32", 6, 4, 8, 520, biases=(), state=True)
        arguments, masks, cotangents = problem.data
        weights = arguments["weights"]
        weights = weights._replace(w_ih=0 * weights.w_ih, w_hh=2.0**-24 * np.abs(weights.w_hh))
        arguments = arguments | {"weights": weights, "state": 2.0**100 * np.abs(arguments["state"])}
        y, _ = problem.forward(arguments, masks)
        (expected, _), _ = problem.expected((arguments, masks, cotangents))
        self.assert_close(list(np.swapaxes(y, 0, 1)), list(expected.swapaxes(0, 1)), 6e-4)

    def test_a_small_value_survives_beside_a_large_one(self):
        state = np.zeros((1, 1024), np.float32)
        state[0, [0, 16]] = 2, 2.0**-25
        weights = jaxgpu.RNNWeights(np.zeros((1, 1024), np.float32), np.eye(1024, dtype=np.float32))
        layer = functools.partial(jaxgpu.elman, np.zeros((1, 50, 1), np.float32), activation="relu")
        self.skip_unless_it_fits("wide", Problem("relu", steps=50, batch=1, hidden=1024))
        self.assertIn(": wide", jaxgpu.explain(layer, weights, state)[0])
        self.assert_equal(layer(weights, state)[1], state)

    def test_gradient_keeps_its_range_step_by_step(self):
        problem = Problem("lstm", steps=60, batch=8, inputs=32, hidden=520)
        arguments, masks, (d_y, d_final) = problem.data
        rows = np.float32(np.logspace(-15, 15, 8))[:, None, None]
        d_y = rows * d_y * (np.arange(60) == 59)[:, None].astype(np.float32)
        data = arguments, masks, (d_y, jax.tree.map(np.zeros_like, d_final))
        actual, expected = problem.train(*data)[1]["x"], problem.expected(data)[1]["x"]
        self.assert_close(list(np.reshape(actual, (-1, 32))), list(expected.reshape(-1, 32)), 3e-3)

    @parameterized.parameters(*DTYPES)
    def test_no_value_is_mistaken_for_an_empty_slot(self, dtype):
        """A NaN of all ones, in any input, must neither hang the kernel nor reach another row."""
        problem = Problem("relu", dtype, 6, 12, 8, 520, state=True)
        clean = problem.run()
        arguments, masks, cotangents = jax.tree.map(np.copy, problem.data)
        for array in arguments["x"][0], arguments["state"][1], *(d[2] for d in cotangents):
            array.view(np.uint8)[:] = 0xFF
        (y, _), gradients = problem.train(arguments, masks, cotangents)
        self.assertTrue(np.isnan(harness.wide(y[:2])).all())
        self.assert_same_bits((y[3:], gradients["x"][3:]), (clean[0][0][3:], clean[1]["x"][3:]))


@harness.needs_hopper
class StreamingTest(TestCase):
    implementation = "cuda"

    def data_and_expected(self, problem, distinct=7):
        rows = np.random.default_rng(0).permutation(problem.batch) % distinct
        return problem.but(batch=distinct).repeated(rows)

    @parameterized.parameters(*rnn_tilings.streaming(), *rnn_tilings.folded())
    def test_tiles_clusters_and_bands(self, case):
        data, expected = self.data_and_expected(case.problem)
        with case.forced():
            self.check(case.problem, jax.jit(lambda *a: case.problem.train(*a))(*data), expected)

    @parameterized.parameters(
        {"cell": "lstm", "dtype": "float16", "cell_clip": 0.5, "time_major": True},
        {"cell": "gru", "dtype": "bfloat16", "reverse": True, "weight_dtype": "float32"},
        {"cell": "relu", "dtype": "float32", "pair": True, "biases": ()},
    )
    def test_many_steps(self, **kind):
        problem = Problem(steps=25, batch=400, hidden=650, **kind)
        data, expected = self.data_and_expected(problem, distinct=40)
        self.assert_both_passes_take("streaming", problem.train, *data)
        self.check(problem, jax.jit(problem.train)(*data), expected)

    @parameterized.parameters(False, True)
    def test_vmap_over_weights(self, time_major):
        problem = Problem("gru", "float16", 5, 150, 8, 600, pair=True, time_major=time_major)
        problem = problem.but(**EVERYTHING)
        members = [self.data_and_expected(problem.but(seed=seed)) for seed in range(3)]
        data, expected = jax.tree.map(lambda *parts: np.stack(parts), *members)
        train = jax.jit(jax.vmap(problem.train))
        self.assert_both_passes_take("streaming", train, *data)
        self.check(problem, train(*data), expected)

    def test_a_folded_projection_under_vmap_and_in_inference(self):
        problem = Problem("lstm", "float16", 6, 300, 24, 400, pair=True, **EVERYTHING)
        members = [self.data_and_expected(problem.but(seed=seed)) for seed in range(2)]
        data, expected = jax.tree.map(lambda *parts: np.stack(parts), *members)
        with rnn_tilings.Case(problem, {"kernel": ["streaming"]}, folds=True).forced():
            trained = jax.jit(jax.vmap(problem.train))(*data)
            outputs = jax.jit(jax.vmap(problem.forward))(*data[:2])
        self.check(problem, trained, expected)
        self.assert_same_bits(outputs, trained[0])

    def test_a_folded_projection_saves_no_nan_from_the_padding(self):
        case = rnn_tilings.folded()[0]
        arguments, masks, _ = case.problem.data
        layer = functools.partial(case.problem.forward, masks=masks)
        with case.forced():
            back = jax.jit(lambda arguments: jax.vjp(layer, arguments)[1])(arguments)
        (saved,) = (a for a in jax.tree.leaves(back) if a.ndim == 6)
        self.assertTrue(np.isfinite(saved).all())

    def test_nan_and_inf_stay_in_their_rows(self):
        problem = Problem("relu", "float16", 6, 400, 8, 650, state=True)
        self.assert_both_passes_take("streaming", problem.train, *problem.data)
        clean = problem.run()
        arguments, masks, cotangents = jax.tree.map(np.copy, problem.data)
        arguments["x"][0], arguments["state"][1], cotangents[0][2] = np.nan, np.inf, np.nan
        (y, _), gradients = problem.train(arguments, masks, cotangents)
        self.assertTrue(np.isnan(harness.wide(y[:2])).all())
        self.assert_same_bits((y[3:], gradients["x"][3:]), (clean[0][0][3:], clean[1]["x"][3:]))


@harness.needs_gpu
class PortableTest(TestCase):
    implementation = "portable"

    @parameterized.product(rows=rnn_tilings.STEPWISE_ROWS, tf32x3=(False, True))
    def test_stepwise_tile(self, rows, tf32x3):
        self.check_case(rnn_tilings.stepwise(rows, tf32x3))

    @parameterized.product(steps=(1, 6), precision=(None, "ieee"))
    def test_a_launch_for_each_step_gives_the_same_bits(self, **kind):
        problem = Problem("lstm", batch=40, hidden=75, pair=True, **EVERYTHING, **kind)
        results = []
        for cooperative in True, False:
            wanted = {"kernel": ["stepwise"], "rows": [16], "cooperative": [cooperative]}
            train = functools.partial(problem.train, implementation="portable")
            with rnn_tilings.Case(problem, wanted).forced():
                results.append(jax.jit(train)(*problem.data))
        self.check(problem, results[1])
        self.assert_same_bits(*results)

    @parameterized.parameters(*rnn_tilings.wide())
    def test_narrow_layers_through_l2(self, case):
        self.check_case(case)

    @parameterized.parameters(1, 2, 3, 4, 5)
    def test_tiny_with_fewer_steps_than_it_loads_ahead(self, steps):
        problem = Problem("lstm", "float16", steps, 21, 9, 8, pair=True, **EVERYTHING)
        self.check_case(rnn_tilings.Case(problem, {"kernel": ["tiny"]}, portable=True))

    @parameterized.product(cell=("lstm", "gru", "tanh"), dtype=("float16", "bfloat16"))
    def test_16_bits_by_fma_as_on_sm_75(self, cell, dtype):
        problem = Problem(cell, dtype, 7, 21, 9, 75, pair=True, **EVERYTHING)
        train = functools.partial(problem.train, implementation="portable")
        self.addCleanup(jax.clear_caches)

        def without_tensor_cores(**fields):
            return Recurrence(**fields | {"tensor_cores": False})

        with mock.patch.object(cuda, "Recurrence", without_tensor_cores):
            self.assert_both_passes_take("stepwise kernel, by FMA", train, *problem.data)
            self.check(problem, jax.jit(train)(*problem.data))

    @parameterized.parameters(("lstm", "float16", None), ("gru", "float32", "highest"))
    def test_wider_than_any_chip_holds(self, cell, dtype, precision):
        self.check(Problem(cell, dtype, 3, 5, 8, 2201, state=True, precision=precision))

    @parameterized.parameters(
        ("lstm", "float16", None, 8),
        ("gru", "bfloat16", None, 13),
        ("tanh", "float32", None, 17),
        ("lstm", "float32", "highest", 32),
    )
    def test_tiny(self, cell, dtype, precision, hidden):
        problem = Problem(cell, dtype, 30, 21, 9, hidden, precision=precision, pair=True)
        problem = problem.but(**EVERYTHING)
        self.check_case(rnn_tilings.Case(problem, {"kernel": ["tiny"]}, portable=True))


@harness.needs_gpu
class KernelTest(TestCase):
    @parameterized.parameters(
        ("tiny", "lstm", 90, 12),
        ("resident", "gru", 90, 250),
        ("wide", "gru", 60, 530),
        ("streaming", "gru", 400, 530),
        ("stepwise", "lstm", 90, 70),
    )
    def test_steps_that_no_row_of_a_tile_takes(self, kernel, cell, batch, hidden):
        problem = Problem(cell, "float16", 30, 30, 7, hidden, pair=True, **EVERYTHING)
        arguments, masks, cotangents = problem.data
        lengths = np.minimum(masks["lengths"], np.linspace(-32, 12, 30, dtype=np.int32))
        data, expected = problem.repeated(
            np.arange(batch) * 30 // batch, (arguments, masks | {"lengths": lengths}, cotangents)
        )
        case = rnn_tilings.Case(problem.but(batch=batch), {"kernel": [kernel]})
        self.skip_unless_planned(case)
        train = jax.jit(functools.partial(problem.train, implementation="cuda"))
        with case.forced():
            train(*case.problem.data)  # Leaves other results in the next call's memory.
            self.check(problem, train(*data), expected)

    def test_two_directions_over_many_tokens(self):
        """XLA takes the gradients of the weights, in parts and for both directions at once."""
        problem = Problem("lstm", "float32", 41, 7, 9, 75, pair=True, **EVERYTHING)
        data, expected = problem.repeated(np.arange(411) % 7)
        self.check(problem, jax.jit(problem.train)(*data), expected)

    def test_two_hundred_thousand_steps(self):
        """The layer forgets quickly, so the oracle need only run over the end."""
        problem = Problem("gru", steps=200, batch=2, inputs=4, hidden=24)
        arguments, masks, (d_y, d_final) = problem.data
        repeat = functools.partial(np.tile, reps=(1, 1000, 1))
        long = arguments | {"x": repeat(arguments["x"])}, masks, (repeat(d_y), d_final)
        (y, _), gradients = jax.jit(problem.train)(*long)
        (wanted_y, _), wanted_gradients = problem.expected()
        self.assert_close(np.asarray(y)[:, -100:], wanted_y[:, -100:], 6e-4)
        d_x = np.asarray(gradients["x"])
        self.assert_close(d_x[:, -100:], wanted_gradients["x"][:, -100:], 1e-3)

    @parameterized.parameters(
        ("cuda", "lstm", 70, 24),
        ("cuda", "gru", 70, 256),
        ("cuda", "lstm", 70, 512),
        ("cuda", "lstm", 30, 700),
        ("cuda", "lstm", 600, 700),
        ("cuda", "gru", 50, 2300),
        ("portable", "gru", 70, 200),
    )
    def test_a_thousand_repeats_give_the_same_bits(self, implementation, cell, batch, hidden):
        problem = Problem(cell, "float16", 16, batch, 16, hidden, pair=True, **EVERYTHING)
        train = functools.partial(problem.train, implementation=implementation)
        self.assertEqual(harness.differences(train, problem.data), 0)

    @parameterized.parameters(("cuda", 200), ("cuda", 600), ("cuda", 2200), ("portable", 200))
    def test_replay_as_a_cuda_graph(self, implementation, hidden):
        problem = Problem("gru", "float16", hidden=hidden, **EVERYTHING)
        train = jax.jit(
            functools.partial(problem.train, implementation=implementation),
            compiler_options={"xla_gpu_graph_min_graph_size": 1},
        )
        for seed in range(3):
            fresh = problem.but(seed=seed)
            self.check(fresh, train(*fresh.data))

    # The sequences have 3 * 2^30 elements. Memory that one test has used is no use to the other.
    @harness.needs_gpu_memory(50)
    def test_more_than_two_to_the_31_elements(self):
        self.check_last_rows("cuda", 2**22, 12, "resident" if harness.ON_HOPPER else "")

    @harness.needs_gpu_memory(50)
    def test_a_workspace_of_two_to_the_32_bytes(self):
        self.check_last_rows("portable", 2**24, 3, "")

    def check_last_rows(self, implementation, rows, steps, kernel):
        hidden = 64
        weights = jaxgpu.RNNWeights(jnp.ones((1, hidden)), jnp.eye(hidden))

        @jax.jit
        def last_rows(x):
            options = {"activation": "relu", "implementation": implementation}
            y, back = jax.vjp(lambda x: jaxgpu.elman(x, weights, **options)[0], x)
            return y[-2:, -3:, -1], back(y)[0][-2:, -3:, 0]

        x = jnp.zeros((rows, steps, 1), jnp.float16).at[-1, -3:, 0].set(np.float16([1, 2, 4]))
        self.assert_both_passes_take(kernel, last_rows, x)
        y, d_x = last_rows(x)
        self.assert_equal(y, [[0, 0, 0], [1, 3, 7]])
        self.assert_equal(d_x, hidden * np.array([[0, 0, 0], [11, 10, 7]]))


if __name__ == "__main__":
    absltest.main()
