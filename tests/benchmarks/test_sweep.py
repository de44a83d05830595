"""The sweep of shapes and data, on tiny sizes and with a stand-in for the profiler."""

import contextlib
import io
import math
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from absl.testing import absltest, parameterized

import harness

with mock.patch.object(sys, "path", [str(harness.ROOT / "benchmarks"), *sys.path]):
    import sweep
    import sweep_cases
    import timing
    from sweep_cases import KINDS, Case, Problem

KERNELS = [("void jaxgpu::gemm::Product<a::B<1>>(Params)", 3.0), ("_ZN2v26repairILi4EEEv1P", 1.0)]


def cases_of(*problems):
    return [Case(p.subscripts, "any", p, data) for p in problems for data in KINDS]


class SweepTest(harness.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(contextlib.chdir(self.enter_context(tempfile.TemporaryDirectory())))
        self.enter_context(mock.patch.object(sweep, "TRANSPOSED_IMPLEMENTATION", None))
        self.enter_context(mock.patch.object(timing, "kernels", return_value=KERNELS))
        self.xla = self.enter_context(mock.patch.object(timing, "on_the_device", return_value=8.0))

    def command(self, *arguments, cases=()):
        with (
            mock.patch.object(sys, "argv", ["sweep.py", *arguments]),
            mock.patch.object(timing, "parse_on_a_gpu"),
            mock.patch.object(sweep_cases, "named", return_value=cases),
            contextlib.redirect_stdout(io.StringIO()) as out,
            contextlib.redirect_stderr(io.StringIO()) as err,
        ):
            return sweep.main(), out.getvalue(), err.getvalue()

    def test_whole_flow(self):
        cases = cases_of(Problem(1, 1, 1, 70000), Problem(5, 3, 2, 1), Problem(1, 9, 1, 7, "km,kn"))
        square, gram = Problem(1, 40, 40, 40), Problem(1, 6, 6, 50, "km,kn")
        cases += [Case("square", "data", square, f"kernel-{d}d", True) for d in (1, 2)]
        cases += [Case("gram", "data", gram, data, True) for data in ("bumps", "nan")]
        status, out, err = self.command("--named", "--csv", "out.csv", cases=cases)
        self.assertEqual((status, err, self.xla.call_count), (0, "", 5))
        self.assertIn("| data | 4 | 2 | 2 |", out)
        rows = sweep.read_csv(Path("out.csv"))
        self.assertLen(rows, len(cases))
        self.assertEqual(rows[0].kernels, "Product 3.0; repair 1.0")
        self.assertStartsWith(rows[0].explain, "matmul")

        status, again, _ = self.command("--from-csv", "out.csv", "--plot", "out.png")
        self.assertEqual(status, 0)
        self.assertEndsWith(out, again)
        self.assertTrue(Path("out.png").read_bytes().startswith(b"\x89PNG"))

    @parameterized.parameters("bfloat16", "float16", "complex64")
    def test_other_dtypes(self, dtype):
        cases = cases_of(Problem(2, 5, 3, 33, "mk,nk", dtype), Problem(1, 4, 9, 20, dtype=dtype))
        status, _, err = self.command("--named", cases=cases)
        self.assertEqual((status, err), (0, ""))

    def test_failures_are_printed_and_stop_nothing(self):
        def contenders(problem):
            ours = {1: lambda a, b: 1 / 0, 2: lambda a, b: 1.0001 * (a @ b)}
            return ours.get(problem.m, lambda a, b: a @ b), lambda a, b: a @ b

        cases = [Case(f"m={m}", "thin", Problem(1, m, 4, 8)) for m in (1, 2, 3)]
        with mock.patch.object(sweep, "contenders", contenders):
            status, out, err = self.command("--named", cases=cases)
        self.assertEqual(status, 1)
        self.assertRegex(err, r"m=1, normal: ZeroDivisionError.*\n.*m=2, normal: wrong.*\n$")
        self.assertRegex(out, r"(?s)\| m=3 \|.*2 of 3 cases")

    def test_the_sample_sees_the_nan(self):
        problem = Problem(50, 60, 7, 5, "km,kn")
        operands = sweep_cases.operands(Case("", "", problem, "nan"))
        exact, bound = sweep_cases.oracle(problem, *operands)
        self.assertEqual(np.isnan(exact).sum(), exact.shape[2])
        self.assertLess(sweep_cases.error_over_bound(np.float32(exact), exact, bound), 1)
        without = np.nan_to_num(np.float32(exact))
        self.assertEqual(sweep_cases.error_over_bound(without, exact, bound), math.inf)

    def test_random_shapes(self):
        cases = sweep_cases.at_random(200, 1)
        self.assertEqual(cases[:40], sweep_cases.at_random(10, 1))
        problems = [case.problem for case in cases[:: len(KINDS)]]
        self.assertBetween(sum(p.layout != "mk,kn" for p in problems), 50, 85)
        self.assertLessEqual(max(math.prod(s) for p in problems for s in p.shapes), 2**26)


if __name__ == "__main__":
    absltest.main()
