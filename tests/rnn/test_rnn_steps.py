"""Single steps and wide projections, which run as plain JAX or as fused loops."""

import functools
from unittest import mock

import jax
import numpy as np
from absl.testing import absltest, parameterized

import fused
import harness
import jaxgpu
import launches
import rnn_problem
from jaxgpu._rnn import projected, routes
from jaxgpu.ffi.rnn import FORWARD
from rnn_problem import CELLS, DTYPES, EVERYTHING, Problem

STATES = {"state": True, "resets": True, "reset_state": True}


def step_shapes(batch, hidden, dtype="float16", projection=None):
    like, outputs = functools.partial(launches.like, dtype), projection or hidden
    w_hr = projection and like(hidden, projection)
    weights = jaxgpu.RNNWeights(like(outputs, 4 * hidden), like(outputs, 4 * hidden), w_hr=w_hr)
    return like(batch, outputs), weights, None


@harness.needs_extension
class PlainTest(rnn_problem.TestCase):
    """These CUDA programs call no kernel, so a CPU can run them."""

    uses_kernels = True

    def check_on_the_cpu(self, problem):
        self.assertEmpty(harness.custom_calls(problem.train, *problem.data))
        self.check(problem, harness.dry_run(lambda *data: problem.train(*data), *problem.data))

    @parameterized.product(cell=CELLS, dtype=("float16", "float32"))
    def test_a_step(self, cell, dtype):
        options = {"pair": cell == "gru", "precision": "highest", "weight_dtype": "float32"}
        self.check_on_the_cpu(Problem(cell, dtype, 1, 30, **EVERYTHING, **options))

    @parameterized.parameters(
        {"pair": True, **EVERYTHING},
        {"reverse": True, "time_major": True, "cell_clip": 0.4, **EVERYTHING},
        {"dtype": "bfloat16", "weight_dtype": "float32", "biases": ()},
    )
    def test_two_chained_products_through_the_loop_compiler(self, **options):
        self.enter_context(mock.patch.object(projected, "_MOST_UNITS", 0))
        self.enter_context(mock.patch.object(routes, "_WhereverPossible", fused.Interpreted))
        self.check_on_the_cpu(Problem(hidden=23, projection=6, precision="highest").but(**options))


@harness.needs_extension
class RoutingTest(harness.TestCase):
    @parameterized.parameters((8, 256), (1024, 128, "float32"), (8, 4096, "float16", 512))
    def test_a_step_is_plain_jax_unless_a_kernel_is_asked_for(self, *sizes):
        (line,) = jaxgpu.explain(jaxgpu.lstm_step, *step_shapes(*sizes), gpu="H100")
        self.assertStartsWith(line, "lstm_step forward: plain JAX on XLA")
        forced = functools.partial(jaxgpu.lstm_step, implementation="cuda")
        self.assertIn(FORWARD, harness.custom_calls(forced, *step_shapes(*sizes)))

    def test_an_exported_wide_projection_keeps_its_kernel(self):
        x, weights, _ = step_shapes(32, 1024, projection=256)
        export = jax.export.export(
            jax.jit(jaxgpu.lstm), platforms=["cuda"], disabled_checks=jaxgpu.EXPORT_CHECKS
        )
        self.assertIn("jaxgpu_scan_fits_v1", export(x, weights).mlir_module())

    def test_a_wide_projection_is_fused_both_ways_and_keeps_a_narrow_h(self):
        x, weights, _ = step_shapes(32, 2048, projection=512)
        x = launches.like("float16", 32, 200, 512)
        train = jax.grad(lambda x, w: jaxgpu.lstm(x, w)[0].sum(), (0, 1))
        lines = jaxgpu.explain(train, x, weights, gpu="H100")
        self.assertLen(lines, 2)
        for line in lines:
            self.assertIn("two chained products, in a generated kernel with", line)
        kept = 32 * 200 * (2048 * (4 * 2 + 4) + 512 * 2)
        self.assertEqual(jaxgpu.residual_bytes(jaxgpu.lstm, x, weights), kept)


@harness.needs_gpu
class KernelsTest(rnn_problem.TestCase):
    @parameterized.parameters(
        (cell, DTYPES[(i + j) % 3], *sizes)
        for i, cell in enumerate(CELLS)
        for j, sizes in enumerate([(100, 8, 200), (70, 7, 37)])
    )
    def test_a_step(self, cell, dtype, batch, inputs, hidden):
        problem = Problem(cell, dtype, 1, batch, inputs, hidden, **STATES)
        for implementation in None, "cuda":
            self.check(problem, problem.run(implementation))

    def test_models_under_vmap(self):
        problems = [Problem("gru", "float16", 1, 9, 16, 40, seed=i, **STATES) for i in range(3)]
        data = jax.tree.map(lambda *each: np.stack(each), *(p.data for p in problems))
        results = jax.jit(jax.vmap(problems[0].train))(*data)
        for i, problem in enumerate(problems):
            self.check(problem, jax.tree.map(lambda a, i=i: a[i], results))

    @parameterized.parameters(
        (None, {"dtype": "float16", "weight_dtype": "float32", "pair": True, **EVERYTHING}),
        ("portable", {"dtype": "bfloat16", "reverse": True, **EVERYTHING}),
        ("cuda", {"precision": "highest", "time_major": True, "state": True}),
        ("cuda", {"precision": "ieee"}),
    )
    def test_two_chained_products(self, implementation, options):
        problem = Problem(steps=9, batch=6, hidden=530, projection=100).but(**options)
        self.check(problem, problem.run(implementation))


if __name__ == "__main__":
    absltest.main()
