"""The script that fits the planners' constants, on times that are made up."""

import contextlib
import functools
import io
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized

import harness
import launches
from jaxgpu import _cards
from jaxgpu.ffi import loader

with mock.patch.object(sys, "path", [str(harness.ROOT / "benchmarks"), *sys.path]):
    import fit_costs
    import measure_plans
    import timing


def constants(family):
    return fit_costs.read_constants(family, harness.ROOT / "cc" / family / "costs.h")


def draw(family, count, portable=False):
    return measure_plans.draw_problems(family, harness.card("H100"), count, 0, portable)


@harness.needs_extension
class FitCostsTest(harness.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.file = self.folder / "times.json"
        self.output = self.enter_context(contextlib.redirect_stdout(io.StringIO()))
        self.enter_context(mock.patch.object(fit_costs, "SOURCES", self.folder))
        for family in "rnn", "gemm":
            (self.folder / family).mkdir()
            shutil.copy(harness.ROOT / "cc" / family / "costs.h", self.folder / family)

    def make_up_times(self, family, problems, **changed):
        """Writes the file that a GPU would give if it had these constants."""
        device, costs = harness.card("H100"), list((constants(family) | changed).values())
        planner, records = getattr(loader.extension(), f"{family}_plans"), []
        for problem in problems:
            priced = planner(device, **problem.arguments, costs=costs)
            steps = problem.arguments.get("steps", 1)
            times = [priced[index][1] * steps / 1980 for index in problem.plans]
            records.append(measure_plans.record(problem, times))
        measure_plans.save(self.file, family, device, _cards.H100, records)

    def fit(self, *options):
        with mock.patch.object(sys, "argv", ["fit_costs.py", "fit", str(self.file), *options]):
            fit_costs.main()

    def test_recovers_changed_constants(self):
        changed = {"resident_start": 4500, "resident_slab": 25, "wide_link": 2200}
        changed |= {"stepwise_barrier": 2500, "streaming_start": 20000, "tiny_start": 4000}
        self.make_up_times("rnn", draw("rnn", 60), **changed)
        _, samples = fit_costs.read_samples([self.file])
        before = constants("rnn")
        costs = fit_costs.fit(samples, list(before.values()))
        after = dict(zip(before, costs, strict=True))
        for name, value in changed.items():
            self.assertAlmostEqual(after[name] / value, 1, delta=0.06, msg=name)
        self.assertLess(np.abs(fit_costs.log_errors(samples, costs)).max(), 0.03)

    def test_constants_that_no_time_depends_on_stay(self):
        self.make_up_times("rnn", draw("rnn", 12, portable=True), stepwise_barrier=2500)
        before = constants("rnn")
        after = fit_costs.fit(fit_costs.read_samples([self.file])[1], list(before.values()))
        moved = {name for name, value in zip(before, after, strict=True) if value != before[name]}
        self.assertIn("stepwise_barrier", moved)
        self.assertEmpty({name.split("_")[0] for name in moved} - {"stepwise", "tiny"})

    def test_write_changes_only_numbers(self):
        self.make_up_times("gemm", draw("gemm", 40), wgmma_column=0.7)
        header = self.folder / "gemm" / "costs.h"
        before = header.read_text()
        self.fit()
        self.assertEqual(header.read_text(), before)
        self.assertIn("on 10 of 40 problems, held out", self.output.getvalue())
        self.assertRegex(self.output.getvalue(), r"wgmma plans \| [1-9][\d.]+% \| 0\.\d% \|")
        self.assertRegex(self.output.getvalue(), r"regret, worst \| 1\.\d+ \| 1\.000 \|")

        self.fit("--write")
        after = header.read_text()
        self.assertEqual(*(re.sub(r"= [\d.]+;", "", text) for text in (before, after)))
        self.assertRegex(after, r"wgmma_column = 0\.(7|69\d|70\d);")
        with self.assertRaisesRegex(SystemExit, "extension was not built from .*costs.h"):
            self.fit()

    @parameterized.parameters(
        ('"index": ', '"index": 99'), ("cluster 1", "cluster 4"), ('"gathers"', '"scatters"')
    )
    def test_refuses_a_stale_file(self, old, new):
        self.make_up_times("gemm", draw("gemm", 4))
        self.file.write_text(self.file.read_text().replace(old, new))
        with self.assertRaisesRegex(SystemExit, "times.json is stale"):
            self.fit()

    def test_default_problems_reach_every_kernel_in_both_passes(self):
        problems = draw("rnn", fit_costs.DEFAULT_PROBLEMS["rnn"])
        plans = [(plan, p.arguments["backward"]) for p in problems for plan in p.plans.values()]
        self.assertLen({(plan.kernel, backward) for plan, backward in plans}, 10)
        self.assertTrue(all(getattr(plan, "cooperative", True) for plan, _ in plans))

    @parameterized.parameters(("rnn", 5), ("gemm", 3))
    def test_measure_gives_each_plan_its_own_time(self, family, count):
        """The timer lists what each call would launch, and gives its plan's index as the time."""
        self.enter_context(jax.default_device(jax.devices("cpu")[0]))
        self.enter_context(mock.patch.object(measure_plans, "PROBLEMS_PER_PROGRAM", count))
        with mock.patch.object(measure_plans, "draw_size", lambda _, least, *a, **k: least):
            device, problems = harness.card("H100"), draw(family, count + 1)
        program = functools.partial(measure_plans.run_all, family, device, problems[:count])

        def timer(compiled, inputs, calls):
            if self.file.exists():
                raise KeyboardInterrupt
            harness.dry_run(program, inputs)
            own = launches.calls_of(program, inputs)
            self.assertEqual(compiled.as_text().count('custom_call_target="jaxgpu'), len(own))
            return [
                (launch.kernel, 0.5 if "transpose" in launch.kernel else call[3]["schedule"])
                for call in own
                for launch in launches.planned(call, device)
            ]

        harness.register_checkers()
        with mock.patch.object(timing, "kernels", timer), self.assertRaises(KeyboardInterrupt):
            measure_plans.measure(family, problems, device, _cards.H100, self.file)
        self.assertLen(fit_costs.read_samples([self.file])[1], count)
        for problem in json.loads(self.file.read_text())["problems"]:
            for plan in problem["plans"]:
                transposes = "streaming" in plan["description"]
                transposes = transposes and not problem["arguments"]["backward"]
                self.assertEqual(plan["microseconds"], plan["index"] + 0.5 * transposes)

    def test_a_profile_in_another_order_is_an_error(self):
        plans = [mock.Mock(kernel="tiny"), mock.Mock(kernel="resident")]
        with self.assertRaisesRegex(RuntimeError, "in order"):
            measure_plans.times_of(plans, [("resident_kernel", 1.0), ("tiny_kernel", 1.0)])

    @parameterized.parameters(card.name for card in _cards.CARDS)
    def test_saved_facts_give_the_same_rates(self, name):
        device = harness.card(name)
        again = loader.extension().Device(**measure_plans.facts(device))
        self.assertEqual(again.mma_rate, device.mma_rate)


if __name__ == "__main__":
    absltest.main()
