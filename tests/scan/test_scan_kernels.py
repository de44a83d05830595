"""The generated kernels, against float64. Without a GPU they are planned and compiled."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import fused
import harness
import launches
from jaxgpu._scan import operations
from jaxgpu.ffi import loader
from random_cells import random_cell
from scan_plans import CASES, Case

FLOATS = np.float32(
    [0, -0.0, 0.3, -0.7, 0.5, 1, -1, 1.5, 2.5, -3.25, 40, 3e9, np.inf, -np.inf, np.nan]
)
INTEGERS = np.int32([0, 1, -1, 2, 7, -7, 31, 32, 33, 2**31 - 1, -(2**31)])
ON_FLOATS = """abs acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erf_inv erfc exp exp2
    expm1 floor is_finite lgamma log log1p logistic neg round rsqrt sign sin sinh sqrt tan tanh"""
ON_BOTH = "add div eq ge gt le lt max min mul ne rem sub"
ON_INTEGERS = """bitwise_and bitwise_or bitwise_xor shift_left shift_right_arithmetic
    shift_right_logical"""


def every_operation(a, b):
    if a.dtype == np.float32:
        results = {name: getattr(lax, name)(a) for name in ON_FLOATS.split()}
        results |= {
            f"to {t}": a.astype(t) for t in ("int32", "uint32", "bool", "float16", "bfloat16")
        }
        results |= {"atan2": lax.atan2(a, b), "pow": lax.pow(a, b), "to even": jnp.round(a)}
        results |= {"reduce_precision": lax.reduce_precision(a, 8, 3)}
    else:
        results = {name: getattr(lax, name)(a, b) for name in ON_INTEGERS.split()}
        results |= {"not": ~a, "neg": -a, "sign": lax.sign(a), "to float": a.astype(np.float32)}
        results |= {
            "bitcast_convert_type": lax.bitcast_convert_type(a & 0xFF00 | 2**30, np.float32)
        }
        results |= {"select_n": lax.select_n((a & 1).astype(np.int32) * 2, a, a, b)}
    results |= {name: getattr(lax, name)(a, b) for name in ON_BOTH.split()}
    return results | {"clamp": lax.clamp(b, a, b + b)}


def operations_in_a_loop(scan, a, b):
    return scan(lambda a, b: (jnp.where(b == b, a, b), every_operation(a, b)), a, b[None])[1]


def pairs(dtype):
    values = FLOATS if dtype == "float32" else INTEGERS.view(dtype)
    return np.meshgrid(values, values)


@harness.needs_extension
class CompilingTest(harness.TestCase):
    def compile(self, calls, device):
        found = [launch for call in calls for launch in launches.planned(call, device)]
        self.assertNotEmpty(found)
        for launch in found:
            launch.start_compiling(device.compute_capability)
        return [launch.compile(device.compute_capability).log for launch in found]

    @parameterized.parameters(
        ("T4", Case("block", 1, 4, 5, 48, "bfloat16", norms=3)),
        ("T4", Case("l2", 8, 4, 9, 128, "float16")),
        ("A100", Case("l2", 8, 8, 11, 200, norms=5)),
        ("RTX4090", Case("l2", 2, 2, 3, 60, precision="highest", heads=4, norms=4)),
        ("H100", Case("cluster", 8, 4, 32, 256, norms=1)),
        ("H100", Case("cluster", 16, 8, 32, 256, precision="highest")),
        ("RTX5090", Case("cluster", 2, 4, 6, 96, precision="ieee", heads=3)),
    )
    def test_both_passes_compile_without_spills(self, card, case):
        device = harness.card(card)
        with case.forced(device), launches.lowering_for(card):
            calls = launches.calls_of(case.train(), *case.arguments())
        for log in self.compile(calls, device):
            self.assertEqual(re.findall(r"(\d+) bytes spill stores", log), ["0"])

    def test_every_elementwise_operation_compiles(self):
        run = functools.partial(operations_in_a_loop, fused.by_kernels())
        calls = [
            c for t in ("float32", "int32", "uint32") for c in launches.calls_of(run, *pairs(t))
        ]
        used = {name for *_, own in calls for name in re.findall(r"lax::(\w+)_\b", own["source"])}
        self.assertContainsSubset(operations.ELEMENTWISE, used)
        self.compile(calls, harness.card("H100"))

    @parameterized.parameters(
        ({}, "A100", False),
        ({}, "H100", True),
        ({"headers": "of another release"}, "H100", False),
    )
    def test_a_stored_loop_is_launched_only_where_it_fits(self, changes, card, fits):
        case = Case("cluster", 8, 4, 32, 256)
        with case.forced(harness.card("H100")), launches.lowering_for("H100"):
            call, _ = launches.calls_of(case.train(), *case.arguments())
        planned = functools.partial(launches.planned, call, harness.card(card), **changes)
        self.assertLen(planned(is_guarded=True), int(fits))
        if not fits:
            self.assertRaisesRegex(RuntimeError, "another GPU or another release", planned)


@harness.needs_gpu
class KernelsTest(harness.TestCase):
    @parameterized.named_parameters((str(case), case) for case in CASES)
    def test_a_plan(self, case):
        arguments = case.arguments()
        try:
            with case.forced(loader.query(jax.devices()[0])):
                program = jax.jit(case.train()).lower(*arguments).compile()
        except LookupError:
            if harness.ON_HOPPER:
                raise
            self.skipTest("this card has no such plan")
        actual = program(*arguments)
        expected = fused.in_float64(case.train(lax.scan), *arguments)
        self.assertLess(fused.largest_error(actual, expected), case.tolerance)
        self.assert_same_bits(program(*arguments), actual)

    @parameterized.parameters("block", "cluster", "l2")
    def test_long_runs_give_the_same_bits(self, link):
        if link == "cluster" and not any(loader.query(jax.devices()[0]).clusters):
            self.skipTest("needs clusters")
        case = Case(link, 1 if link == "block" else 8, 2, 7, 128, norms=link == "l2", steps=200)
        arguments = jax.device_put(case.arguments())
        with case.forced(loader.query(jax.devices()[0])):
            program = jax.jit(case.train()).lower(*arguments).compile()
        first = program(*arguments)
        for _ in range(100):
            self.assert_same_bits(program(*arguments), first)

    @parameterized.parameters(range(100, 130))
    def test_a_random_cell(self, seed):
        dtype, tolerance = [("float32", 5e-5), ("float32", 5e-5), ("float16", 2e-2)][seed % 3]
        cell = random_cell(seed, dtype)

        def train(scan):
            return functools.partial(fused.with_gradients, functools.partial(cell.run, scan))

        scan = fused.by_kernels("portable" if seed % 2 else "cuda", "highest")
        actual = jax.jit(train(scan))(*cell.arguments)
        expected = fused.in_float64(train(lax.scan), *cell.arguments)
        self.assertLess(fused.largest_error(actual, expected), tolerance, cell.description)

    @parameterized.parameters("float32", "int32", "uint32")
    def test_every_elementwise_operation(self, dtype):
        actual, expected = (
            jax.jit(functools.partial(operations_in_a_loop, scan))(*pairs(dtype))
            for scan in (fused.by_kernels(), lax.scan)
        )
        for name, value in actual.items():
            tolerances = {"rtol": 3e-6, "atol": 1e-6} if fused.is_float(value) else {"rtol": 0}
            wide = harness.wide(value), harness.wide(expected[name])
            np.testing.assert_allclose(*wide, err_msg=name, **tolerances)

    @parameterized.parameters((1, 1, 1), (37, 300, 1), (70, 3, 200))
    def test_a_cell_with_no_exchange(self, steps, batch, hidden):
        def run(scan, gates, x):
            return scan(lambda h, z: (z[0] * h + z[1],) * 2, x[0], (gates, x), reverse=steps == 70)

        gates, x = np.random.default_rng(0).uniform(0, 1, (2, steps, batch, hidden)).astype("f")
        train = (
            functools.partial(fused.with_gradients, functools.partial(run, s))
            for s in (fused.by_kernels(), lax.scan)
        )
        actual, expected = jax.jit(next(train))(gates, x), fused.in_float64(next(train), gates, x)
        self.assertLess(fused.largest_error(actual, expected), 2e-6)


if __name__ == "__main__":
    absltest.main()
