"""Generated cells in the stock cells' kernels. Without a GPU they are planned and compiled."""

import functools
from concurrent import futures

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import fused
import harness
import jaxgpu
import launches
from jaxgpu.ffi import loader, schedules
from random_cells import REDUCTIONS, random_cell
from strand_plans import CASES, Case, Wiring

# Among the first seeds, those whose cell has one product in each pass.
SEEDS = 37, 110, 132, 143, 144, 182, 216, 265


def on(kernel, device):
    """Loops with no such plan, as the one of a random key, take any."""

    def is_wanted(plan):
        return plan.link == kernel if hasattr(plan, "strand") else plan.cell.exchanges != 1

    return schedules.forced("scan", device, is_wanted)


def elman(scan, w, x):
    return scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, x[0], x)[1]


@harness.needs_extension
class PlanningTest(harness.TestCase):
    @parameterized.parameters(
        ("T4", Case("resident", 2, 9, 60, "float16")),
        ("T4", Case("stepwise", 3, 19, 37, "bfloat16")),
        ("A100", Case("wide", 4, 21, 290, heads=2)),
        ("RTX5090", Case("resident", 3, 5, 250, precision="highest")),
        ("H100", Case("tiny", 1, 3, 7, models=2)),
        ("H100", Case("streaming", 2, 200, 512, "float16")),
    )
    def test_both_passes_compile(self, card, case):
        device = harness.card(card)
        with case.forced(device), launches.lowering_for(card):
            calls = launches.calls_of(case.train(), *case.arguments())
        self.assertEqual([call[3]["backward"] for call in calls], [False, case.gates > 1])
        for call in calls:
            launch = launches.planned(call, device)[-1]
            self.assertRegex(launch.kernel, f"{case.kernel}_kernel<.*GeneratedArgs")
            self.assertNotRegex(launch.compile(device.compute_capability).log, "(?i)warning")

    @parameterized.parameters((256, 32, "resident"), (1024, 32, "wide"), (1024, 512, "streaming"))
    def test_an_lstm_written_as_a_step_gets_the_kernel_of_lstm(self, hidden, batch, kernel):
        def written(x, w):
            def step(state, x):
                i, f, g, o = jnp.split(x @ w.w_ih + state[0] @ w.w_hh, 4, -1)
                c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
                h = jax.nn.sigmoid(o) * jnp.tanh(c)
                return (h, c), h

            return jaxgpu.scan(step, (0 * x[0],) * 2, x, implementation="cuda")[1]

        x = launches.like("bfloat16", 100, batch, hidden)
        w = jaxgpu.RNNWeights(*[launches.like("bfloat16", hidden, 4 * hidden)] * 2)
        for fn in written, functools.partial(jaxgpu.lstm, time_major=True):
            (line,) = jaxgpu.explain(fn, x, w, gpu="H100")
            self.assertIn(f"{kernel} Hopper kernel", line)

    @parameterized.parameters(range(6))
    def test_any_wiring_compiles(self, seed):
        device, wiring = harness.card("H100"), Wiring(seed)
        with on("resident", device), launches.lowering_for("H100"):
            calls = launches.calls_of(wiring.train(), *wiring.arguments())
        strands = [launches.planned(call, device)[0] for call in calls if "gates" in call[3]]
        self.assertLen(strands, 2)
        for launch in strands:
            self.assertNotRegex(launch.compile(90).log, "(?i)warning")

    def test_a_stored_strand_is_planned_for_the_gpu_that_it_meets(self):
        arguments = launches.like("float32", 512, 512), launches.like("float32", 99, 16, 512)
        with launches.lowering_for("H100"):
            (call,) = launches.calls_of(functools.partial(elman, fused.by_kernels()), *arguments)
        for card, kernel in ("H100", "resident"), ("A100", "wide"):
            self.assertIn(kernel, launches.planned(call, harness.card(card))[0].kernel)
        self.assertEmpty(launches.planned(call, harness.card("H100"), headers="", is_guarded=True))

    def test_a_plan_does_not_depend_on_the_cells_that_were_planned_before(self):
        device, case = harness.card("H100"), Case("streaming", 4, 512, 1024, "float16")
        with case.forced(device), launches.lowering_for("H100"):
            call, _ = launches.calls_of(case.train(), *case.arguments())
        del call[3]["schedule"]

        def kernels(*carried_words):
            with futures.ThreadPoolExecutor(1) as fresh:  # Each thread remembers its own plans.
                plans = fresh.map(
                    lambda n: launches.planned(call, device, carried=n), carried_words
                )
            return [plan[0].kernel for plan in plans]

        alone = kernels(0) + kernels(5)
        self.assertNotEqual(*alone)
        self.assertEqual(kernels(0, 5), alone)

    @parameterized.parameters(
        ({"gates": 5}, "gates must be"),
        ({"gates": 2}, "w_hh must"),
        ({"carried": 900}, "workspace must hold"),
    )
    def test_the_handler_checks_its_call(self, changes, message):
        case = CASES[3]
        with case.forced(harness.card("H100")), launches.lowering_for("H100"):
            call, _ = launches.calls_of(case.train(), *case.arguments())
        with self.assertRaisesRegex(RuntimeError, message):
            launches.planned(call, harness.card("H100"), **changes)


@harness.needs_gpu
class KernelsTest(harness.TestCase):
    def compiled(self, forcing, fn, arguments):
        try:
            with forcing(loader.query(jax.devices()[0])):
                return jax.jit(fn).lower(*arguments).compile()
        except LookupError:
            if harness.ON_HOPPER:
                raise
            self.skipTest("this card has no such plan")

    @parameterized.named_parameters((str(case), case) for case in CASES)
    def test_a_plan(self, case):
        arguments = case.arguments()
        program = self.compiled(case.forced, case.train(), arguments)
        actual = program(*arguments)
        expected = fused.in_float64(case.train(lax.scan), *arguments)
        self.assertLess(fused.largest_error(actual, expected), case.tolerance)
        for _ in range(3):
            self.assert_same_bits(program(*arguments), actual)

    @parameterized.product(seed=SEEDS, kernel=("resident", "stepwise"))
    def test_a_random_cell(self, seed, kernel):
        cell = random_cell(seed, "float32", without=(*REDUCTIONS, "chained"))

        def train(scan):
            return functools.partial(fused.with_gradients, functools.partial(cell.run, scan))

        ours = train(fused.by_kernels("cuda", "highest"))
        actual = self.compiled(functools.partial(on, kernel), ours, cell.arguments)(*cell.arguments)
        expected = fused.in_float64(train(lax.scan), *cell.arguments)
        self.assertLess(fused.largest_error(actual, expected), 5e-5, cell.description)

    @parameterized.parameters(sorted(set(range(16)) - {7, 13}))  # Those two are no strands.
    def test_any_wiring(self, seed):
        wiring, kernel = Wiring(seed), ("resident", "stepwise")[seed // 4 % 2]
        arguments = wiring.arguments()
        actual = self.compiled(functools.partial(on, kernel), wiring.train(), arguments)(*arguments)
        expected = fused.in_float64(wiring.train(lax.scan), *arguments)
        self.assertLess(fused.largest_error(actual, expected), 2e-5)

    @parameterized.parameters("resident", "wide", "stepwise")
    def test_a_row_keeps_its_own_range_and_its_own_nan(self, kernel):
        """The step makes a NaN of zero, which is what the units past the end would hold."""

        def run(scan, w, x):
            return scan(lambda h, x: (h @ w + x * (x / x),) * 2, x[0], x)[1]

        rng = np.random.default_rng(0)
        w, x = np.float32(rng.uniform(-0.1, 0.1, (43, 43))), rng.uniform(1, 2, (6, 5, 43))
        scales = np.array([1e-30, 1, 1e30, 1, 1])[:, None]
        x = np.float32(x * scales)
        x[2, 1, 7] = np.nan
        ours = functools.partial(run, fused.by_kernels())
        actual = self.compiled(functools.partial(on, kernel), ours, (w, x))(w, x)
        expected = fused.in_float64(functools.partial(run, lax.scan), w, x)
        np.testing.assert_allclose(harness.wide(actual) / scales, expected / scales, atol=5e-3)


if __name__ == "__main__":
    absltest.main()
