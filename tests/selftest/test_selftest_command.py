"""`python -m jaxgpu check`."""

import contextlib
import dataclasses
import functools
import io
import itertools
import re
import subprocess
import sys
from unittest import mock

import jax
import jax.numpy as jnp
from absl.testing import absltest, parameterized

import harness
import jaxgpu
import launches
import matmul_problem
import rnn_problem
import tokens_problem
from jaxgpu import __main__, _cards, _info
from jaxgpu._selftest import command, measure
from jaxgpu._selftest.case import Setting, dtype_and_mode

FULL = command.every_case(Setting())
SMALL = command.every_case(Setting(small=True, implementation="cuda" if harness.ON_GPU else None))


def small(prefix):
    return next(case for case in SMALL if case.name.startswith(prefix))


def spoiled(case, spoil):
    """The case, with a function applied to jaxgpu's y."""

    def ours(**inputs):
        results = case.ours(**inputs)
        return results | {"y": spoil(results["y"])}

    return dataclasses.replace(case, name="spoiled", ours=ours)


def with_a_wrong_gradient(y):
    return y + (y - jax.lax.stop_gradient(y)) * 1e-4


def refuse(y):
    raise RuntimeError("no such kernel")


def training(case):
    """A function, and the shapes of its arguments."""
    return functools.partial(measure.train, case.ours), *measure.shapes_of(measure.inputs_of(case))


class CommandTest(harness.TestCase):
    def command(self, cases, *arguments, has_a_gpu=True):
        """Runs it on these cases. Every time is 200 µs for jaxgpu and 500 for plain JAX."""
        times = itertools.cycle((200, 500))

        def clock(call, **options):
            jax.block_until_ready(call())
            return next(times)

        with (
            mock.patch.object(sys, "argv", ["jaxgpu", "check", *arguments]),
            mock.patch.object(command, "every_case", return_value=cases),
            mock.patch.object(command, "_has_a_gpu", return_value=has_a_gpu),
            mock.patch.object(measure, "by_the_clock", clock),
            contextlib.redirect_stdout(io.StringIO()) as out,
            contextlib.redirect_stderr(io.StringIO()) as err,
        ):
            try:
                status = __main__.main()
            except SystemExit as stop:
                status = stop.code
        return status, out.getvalue(), err.getvalue()

    def test_every_case_is_right(self):
        status, out, _ = self.command(SMALL)
        self.assertEqual(status, 0, out)
        self.assertStartsWith(out, f"jaxgpu      {jaxgpu.__version__}\n")
        for case in SMALL:
            self.assertRegex(out, rf"\n{case.name}  .* 200 +500 +2\.50  ok\n")
        self.assertEndsWith(out, f"\n{len(SMALL)} ok, 0 wrong, 0 failed.\n")

    @parameterized.named_parameters(
        ("result", "matmul highest", lambda y: y * 1.00001, ["y", "d_a", "d_b"]),
        ("gradient", "matmul highest", with_a_wrong_gradient, ["d_a", "d_b"]),
        ("nan", "slice_tokens", lambda y: y.at[0, 0, 0].add(jnp.nan), ["y"]),
        ("one_value_of_a_copy", "slice_tokens", lambda y: y.at[0, 0, 0].add(2**-8), ["y"]),
    )
    def test_it_names_each_wrong_array(self, name, spoil, arrays):
        status, out, _ = self.command([spoiled(small(name), spoil)])
        self.assertEqual(status, 1)
        self.assertRegex(out, r"\nspoiled .* WRONG\n")
        self.assertEqual(re.findall(r"\n    (\S+) has an error of", out), arrays)
        self.assertIn("0 ok, 1 wrong, 0 failed.", out)

    def test_a_nan_is_the_worst_error(self):
        errors = [measure.ArrayError("y", 1e9, 1e-6), measure.ArrayError("d_x", jnp.nan, 1e-6)]
        self.assertEqual(max(errors, key=lambda e: e.share_of_limit).array, "d_x")

    def test_cases_after_an_exception_still_run(self):
        good = small("slice_tokens")
        bad_input = dataclasses.replace(good.arguments["x"], draw=lambda rng, shape: 1 / 0)
        at_run_time = dataclasses.replace(good, name="late", arguments={"x": bad_input})
        status, out, _ = self.command([spoiled(good, refuse), at_run_time, good])
        self.assertEqual(status, 1)
        self.assertRegex(out, r"\nspoiled .* FAILED\n    RuntimeError: no such kernel\n")
        self.assertRegex(out, r"\nlate .* FAILED\n    ZeroDivisionError: .*\nslice_tokens .* ok\n")
        self.assertIn("1 ok, 0 wrong, 2 failed.", out)

    def test_only(self):
        status, out, _ = self.command(SMALL, "--only", "^slice_t|nothing")
        self.assertEqual(status, 0)
        self.assertRegex(out, r"result\nslice_tokens .* ok\n\n1 ok")

    @parameterized.parameters(("(", "not a regular expression"), ("lsmt", "matches none"))
    def test_a_bad_choice(self, pattern, message):
        status, out, err = self.command(SMALL, "--only", pattern)
        self.assertEqual((status, out), (2, ""))
        self.assertIn(message, err)

    def test_no_gpu(self):
        self.assertEqual(command._has_a_gpu(), harness.ON_GPU)
        status, out, err = self.command(SMALL, has_a_gpu=False)
        self.assertEqual(status, 1)
        self.assertIn("no NVIDIA GPU, so nothing was checked", err)
        self.assertNotIn("speed-up", out)

    def test_a_gpu_that_the_kernels_cannot_use(self):
        with mock.patch.object(_info, "main", return_value=1):
            status, _, err = self.command(SMALL)
        self.assertEqual(status, 1)
        self.assertIn("the kernels cannot run", err)

    @harness.needs_gpu
    def test_the_real_command(self):
        arguments = sys.executable, "-m", "jaxgpu", "check"
        done = subprocess.run(
            arguments, env=harness.with_our_path(), capture_output=True, text=True
        )
        self.assertEqual(done.returncode, 0, done.stdout + done.stderr[-4000:])
        self.assertIn(f"\n{len(FULL)} ok, 0 wrong, 0 failed.", done.stdout)


class CasesTest(harness.TestCase):
    def test_every_public_op_is_called(self):
        ops = {name for name in jaxgpu.__all__ if name.islower() and callable(vars(jaxgpu)[name])}
        ops -= {"explain", "residual_bytes", "workspace_bytes"}
        spies = {op: mock.Mock(wraps=getattr(jaxgpu, op)) for op in ops}
        with mock.patch.multiple(jaxgpu, **spies):
            for case in command.every_case(Setting()):
                measure.inputs_of(case)
        self.assertEqual([op for op, spy in spies.items() if not spy.called], [])

    def test_limits_are_those_of_the_ops_own_tests(self):
        for case in FULL:
            op, kind = case.name.replace(" prepare", "").split()[:2]
            dtype, mode = dtype_and_mode(kind)
            if "weights" in case.arguments:
                limits = rnn_problem.Problem(dtype=dtype, precision=mode).tolerances(kernels=True)
            elif op == "slice_layer_norm":
                limits = (tokens_problem.TOLERANCE[dtype],) * 2
            elif op in ("slice_tokens", "remove_padding", "restore_padding"):
                limits = 0, 0
            else:
                limits = (matmul_problem.tolerance(mode, dtype),) * 2
            self.assertEqual((case.result_limit, case.gradient_limit), limits, case.name)

    @harness.needs_extension
    def test_the_handlers_take_every_full_case_on_every_card(self):
        """Listing a call's launches validates it as a dry run does, but needs no arrays."""
        for case in FULL:
            calls = launches.calls_of(*training(case))
            self.assertGreaterEqual(len(calls), 2, case.name)
            for card in _cards.CARDS:
                if re.search("scan|step|stack", case.name):  # These are lowered for a card.
                    with launches.lowering_for(card.name):
                        calls = launches.calls_of(*training(case))
                for call in calls:
                    self.assertNotEmpty(
                        launches.planned(call, harness.card(card.name)), (case.name, card.name)
                    )

    @harness.needs_extension
    def test_the_full_cases_reach_every_kind_of_kernel(self):
        def kinds(gpu):
            rows = (measure.kernel_names(jaxgpu.explain(*training(c), gpu=gpu)) for c in FULL)
            return set(", ".join(rows).split(", "))

        # XLA takes the small products that leave a fused loop.
        everywhere = {"tiny FMA", "packing", "row-gather", "LayerNorm", "generated", "XLA"}
        on_hopper = {"resident", "resident FMA", "wide", "streaming", "stepwise", "wgmma"}
        on_turing = {"resident", "wide", "stepwise", "stepwise FMA", "mma.sync", "FMA"}
        self.assertEqual(kinds("H100"), everywhere | on_hopper)
        self.assertEqual(kinds("T4"), everywhere | on_turing)


if __name__ == "__main__":
    absltest.main()
