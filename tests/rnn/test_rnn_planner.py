"""The choice of a recurrent kernel, for devices that need not be present."""

import functools
import itertools

import numpy as np
from absl.testing import absltest, parameterized

import harness
import rnn_tilings
from jaxgpu.ffi import loader, schedules
from rnn_problem import CELLS, DTYPES

OTHER_CARDS = ("T4", "A100", "RTX3090", "L4", "RTX4090", "B200", "RTX5090")


def slice_of_a_card():
    return loader.extension().Device(90, 16, 232448, (0, 16, 8, 5, 4) + (0,) * 12)


@harness.needs_extension
class PlannerTest(harness.TestCase):
    def plan(self, device=None, **changes):
        return schedules.cheapest(self.plans(device, **changes))

    def plans(self, device=None, **changes):
        problem = {"cell": "lstm", "dtype": "float16", "layers": 1, "steps": 100, "batch": 32}
        problem |= {"hidden": 256, "backward": False}
        problem |= {"portable": False, "tensor_cores": True, "tf32x3": False}
        problem |= {"has_ring": True, "may_stream": False}
        return loader.extension().rnn_plans(device or harness.card("H100"), **problem | changes)

    @parameterized.product(cell=CELLS, dtype=("float16", "float32"), backward=(False, True))
    def test_hopper_can_be_resident_up_to_512(self, **problem):
        rng = np.random.default_rng(0)
        for hidden in range(33, 513):
            batch = int(2 ** rng.uniform(0, 7))
            plan = self.plan(hidden=hidden, batch=batch, has_ring=False, **problem)
            self.assertEqual(plan.kernel, "resident")
            self.assertGreaterEqual(plan.width, hidden)
            self.assertBetween(plan.rows, 1, 8)
        self.assertEqual(self.plan(hidden=513, **problem).kernel, "wide")

    @parameterized.product(cell=CELLS, dtype=("float16", "float32"), backward=(False, True))
    def test_wide_teams_all_fit_on_the_chip_at_once(self, **problem):
        rng = np.random.default_rng(0)
        for hidden in range(513, 1985 if problem["cell"] == "lstm" else 2113, 7):
            batch, layers = int(2 ** rng.uniform(0, 11)), int(rng.integers(1, 4))
            plan = self.plan(hidden=hidden, batch=batch, layers=layers, **problem)
            if (batch <= 8 and layers == 1) or plan.kernel != "stepwise":
                self.assertBetween(plan.teams * 2 * -(-hidden // 32), 1, 132)
        self.assertEqual(self.plan(hidden=2113, **problem).kernel, "stepwise")
        self.assertEqual(self.plan(slice_of_a_card(), hidden=600, **problem).kernel, "stepwise")

    @parameterized.product(name=OTHER_CARDS, dtype=DTYPES, backward=(False, True))
    def test_other_gpus_can_keep_the_weights_on_chip_at_every_width(self, name, **problem):
        device = harness.card(name)
        for cell, hidden in itertools.product(CELLS, range(33, 641, 13)):
            plan = self.plan(device, cell=cell, hidden=hidden, batch=8, **problem)
            self.assertIn(plan.kernel, ("resident", "wide"), (cell, hidden))

    @parameterized.parameters(
        ("T4", "float16", 128, 1),
        ("A100", "float32", 64, 1),
        ("RTX4090", "bfloat16", 128, 1),
        ("RTX5090", "float16", 256, 8),
        ("B200", "float16", 512, 16),
    )
    def test_the_widest_resident_layer_of_each_card(self, name, dtype, hidden, most_blocks):
        def cluster_sizes(hidden):
            plans = self.plans(harness.card(name), dtype=dtype, hidden=hidden)
            return {p.width // p.block_units for p, _ in plans if p.kernel == "resident"}

        self.assertEqual(max(cluster_sizes(hidden)), most_blocks)
        self.assertEmpty(cluster_sizes(hidden + 1))

    @parameterized.parameters(("float16", True), ("bfloat16", False), ("float32", False))
    def test_turing_streams_only_float16_through_its_tensor_cores(self, dtype, tensor_cores):
        plan = self.plan(harness.card("T4"), dtype=dtype, hidden=2000)
        self.assertEqual((plan.kernel, plan.tensor_cores), ("stepwise", tensor_cores))

    def test_portable_plans_are_an_a100s(self):
        a100 = harness.card("A100")
        hopper = harness.card("H100").pretending(a100)
        for hidden in 64, 128, 256, 1024, 2500:
            ours, theirs = (
                self.plan(hopper, hidden=hidden, portable=True),
                self.plan(a100, hidden=hidden),
            )
            self.assertEqual((ours.kernel, ours.rows), (theirs.kernel, theirs.rows))

    def test_the_gpu_tests_reach_each_link_of_older_gpus(self):
        for name in "T4", "A100", "RTX4090":
            device = harness.card(name)
            for case in rnn_tilings.wide():
                self.assertTrue(case.has_both_passes(device), (name, case))
            reached = [bool(rnn_tilings.resident(device, tiling)) for tiling in range(6)]
            self.assertEqual(reached, [True] * 5 + [False], name)

    def test_the_gpu_tests_reach_every_tiling_in_both_passes(self):
        device = harness.card("H100")
        self.assertLen(rnn_tilings.RESIDENT_WIDTHS, loader.extension().RNN_TILINGS)
        for tiling in range(loader.extension().RNN_TILINGS):
            self.assertNotEmpty(rnn_tilings.resident(device, tiling), tiling)
            accurate = rnn_tilings.resident(device, tiling, tf32x3=True)
            self.assertEqual(bool(accurate), tiling in rnn_tilings.RESIDENT_WITH_TF32X3, tiling)
            by_fma = rnn_tilings.resident(device, tiling, tf32x3=True, by_fma=True)
            self.assertEqual(bool(by_fma), bool(accurate), tiling)
        stepwise = itertools.product(rnn_tilings.STEPWISE_ROWS, (False, True))
        cases = *rnn_tilings.streaming(), *rnn_tilings.folded()
        for case in *itertools.starmap(rnn_tilings.stepwise, stepwise), *cases:
            self.assertTrue(case.has_both_passes(device), case)

    @parameterized.product(cell=CELLS, dtype=("float16", "float32"), backward=(False, True))
    def test_a_step_that_is_a_large_product_streams(self, **problem):
        plan = functools.partial(self.plan, may_stream=True, **problem)
        for batch, hidden in (512, 1024), (2048, 640), (64, 2816):
            self.assertEqual(plan(batch=batch, hidden=hidden).kernel, "streaming")
        self.assertEqual(plan(batch=16, hidden=1024).kernel, "wide")
        self.assertEqual(plan(batch=64, hidden=256).kernel, "resident")
        self.assertNotEqual(plan(batch=512, hidden=1024, portable=True).kernel, "streaming")
        self.assertLessEqual(plan(slice_of_a_card(), batch=512, hidden=1024).splits, 4)

    def test_a_block_keeps_its_weights_only_if_they_fit_and_all_its_tiles_share_them(self):
        def keeps(**problem):
            plans = self.plans(may_stream=True, batch=2048, **problem)
            return any(getattr(plan, "keeps_weights", False) for plan, _ in plans)

        self.assertTrue(keeps(hidden=384))
        self.assertFalse(keeps(hidden=384, layers=2))
        self.assertFalse(keeps(hidden=2048))

    @parameterized.parameters("H100", "A100", "T4")
    def test_any_gpu_can_run_a_folded_call_with_no_cooperative_launch(self, name):
        plans = self.plans(harness.card(name), hidden=24, inputs=8)
        self.assertEqual({plan.kernel for plan, _ in plans}, {"stepwise"})
        self.assertFalse(all(plan.cooperative for plan, _ in plans))

    def test_accurate_products_are_by_fma_for_a_few_rows_only(self):
        plan = functools.partial(self.plan, dtype="float32", hidden=128)
        self.assertFalse(plan(tf32x3=True, batch=32).tensor_cores)
        self.assertTrue(plan(tf32x3=True, batch=1024).tensor_cores)
        self.assertEqual(plan(tensor_cores=False, batch=32).kernel, "resident")

    def test_a_single_step_of_a_wide_layer_loads_no_weights_to_keep(self):
        self.assertEqual(self.plan(steps=1, hidden=1024).kernel, "stepwise")

    def test_limits_are_obeyed(self):
        for hidden in 256, 1024:
            self.assertEqual(self.plan(hidden=hidden, portable=True).kernel, "wide")
            self.assertFalse(self.plan(hidden=hidden, tensor_cores=False).tensor_cores)
        self.assertEqual(self.plan(hidden=1024, has_ring=False).kernel, "stepwise")
        self.assertEqual(self.plan(hidden=1024, dtype="float32", tf32x3=True).kernel, "stepwise")

    def test_a_slice_of_a_card_gets_clusters_that_fit(self):
        plan = self.plan(slice_of_a_card())
        self.assertLessEqual(plan.width // plan.block_units, 4)
        self.assertEqual(self.plan(slice_of_a_card(), hidden=512).kernel, "stepwise")

    def test_a_moderate_batch_takes_one_wave(self):
        plan = self.plan(hidden=512, batch=100)
        self.assertGreaterEqual(7 * plan.tiles * plan.rows, 100)


if __name__ == "__main__":
    absltest.main()
