"""What `scan` and `fuse_scans` promise on any back end, and which loops they leave to lax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax
from jax.experimental import checkify

import fused
import harness
import jaxgpu
from jaxgpu.ffi import scan as calls
from random_cells import MIXES_ROWS_GOING_BACK, NOT_CELLS

LOOKALIKES = [name for name in NOT_CELLS if name != "float64"]


def like(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def elman(scan, w, x, **options):
    return scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, x[0], x, **options)[1]


def chained(scan, w, x):
    return scan(lambda h, x: (jnp.tanh(jnp.tanh(h @ w) @ w + x),) * 2, x[0], x)[1]


def small():
    rng = np.random.default_rng(0)
    return [np.float32(rng.uniform(-0.4, 0.4, shape)) for shape in ((16, 16), (9, 4, 16))]


TYPICAL = like(128, 128), like(200, 32, 128)


def loops(lines):
    return [line for line in lines if " loop: " in line]


class LookalikesTest(harness.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.numpy_rank_promotion("allow"))
        self.enter_context(jax.numpy_dtype_promotion("standard"))

    @parameterized.parameters(LOOKALIKES)
    def test_it_stays_a_scan_and_explain_says_why(self, name):
        loop = NOT_CELLS[name]
        ours, theirs = (functools.partial(loop.run, scan) for scan in (jaxgpu.scan, lax.scan))
        self.assertEqual(*(str(jax.make_jaxpr(fn)(*loop.arguments)) for fn in (ours, theirs)))
        (line,) = jaxgpu.explain(ours, *loop.arguments, gpu="H100")
        self.assertRegex(line, r"^scan loop: lax.scan, because its (step|weights) (?!could not)")

    @parameterized.parameters(LOOKALIKES)
    def test_forcing_it_is_an_error(self, name):
        forced = functools.partial(NOT_CELLS[name].run, fused.by_kernels())
        message = r"^scan: this loop cannot be fused: .* at \S*random_cells.py:\d+\. Pass impl"
        with self.assertRaisesRegex(ValueError, message):
            jax.eval_shape(forced, *NOT_CELLS[name].arguments)

    def test_float64_is_never_fused(self):
        loop = NOT_CELLS["float64"]
        with jax.enable_x64():
            arguments = jax.device_put(loop.arguments)
            (line,) = jaxgpu.explain(
                functools.partial(loop.run, jaxgpu.scan), *arguments, gpu="H100"
            )
        self.assertIn("lax.scan, because its step computes in float64", line)

    @harness.needs_extension
    def test_only_the_backward_pass_mixes_rows(self):
        loop = MIXES_ROWS_GOING_BACK

        def train(scan, *arguments):
            return fused.with_gradients(functools.partial(loop.run, scan), *arguments)

        ours = functools.partial(train, functools.partial(jaxgpu.scan, precision="highest"))
        forward, backward = loops(jaxgpu.explain(ours, *jax.device_put(loop.arguments), gpu="H100"))
        self.assertNotIn("mixes rows", forward)
        self.assertIn("lax.scan, because its step mixes rows", backward)
        self.assertIn("going backward", backward)
        expected = fused.in_float64(functools.partial(train, lax.scan), *loop.arguments)
        self.assertLess(fused.largest_error(jax.jit(ours)(*loop.arguments), expected), 2e-5)

    def test_a_step_that_is_too_large_to_compile(self):
        def step(h, x):
            for _ in range(1600):
                h = jnp.sin(h) + x
            return h, h

        (line,) = jaxgpu.explain(lambda x: jaxgpu.scan(step, x[0], x), like(9, 4, 8), gpu="H100")
        self.assertIn("lax.scan, because its kernel would have more than 3000 operations", line)


@harness.needs_extension
class RoutingTest(harness.TestCase):
    @parameterized.parameters("T4", "A100", "RTX4090", "H100", "B200", "RTX5090")
    def test_a_typical_cell_is_fused_both_ways(self, card):
        train = jax.grad(lambda w, x: elman(jaxgpu.scan, w, x).sum())
        lines = jaxgpu.explain(train, *TYPICAL, gpu=card)
        self.assertLen(lines, 2)
        for line in lines:
            self.assertRegex(line, r"^scan loop: a generated kernel with .* at \S*test_scan_api.py")

    def test_a_cell_that_would_not_gain(self):
        arguments = like(4096, 4096), like(16, 2048, 4096)
        (line,) = jaxgpu.explain(functools.partial(elman, jaxgpu.scan), *arguments, gpu="H100")
        self.assertIn("lax.scan, because", line)
        self.assertEmpty(harness.custom_calls(functools.partial(elman, jaxgpu.scan), *arguments))

    def test_a_head_that_would_take_too_much_memory(self):
        def run(w, x, head):
            def step(state, x):
                h = jnp.tanh(state[0] @ w + x)
                return (h, state[1] + jax.nn.logsumexp(h @ head, 1).sum()), None

            return jaxgpu.scan(step, (x[0], 0.0), x)

        (line,) = jaxgpu.explain(run, *TYPICAL, like(128, 200_000), gpu="H100")
        self.assertIn("would hold an array of 4.8 GiB for all steps at once", line)

    def test_jax_is_lax_scan(self):
        run = functools.partial(elman, fused.by_kernels("jax"))
        (line,) = jaxgpu.explain(run, *TYPICAL, gpu="H100")
        self.assertStartsWith(line, "scan loop: lax.scan, because implementation='jax' asks")
        self.assertEmpty(harness.custom_calls(run, *TYPICAL))

    @parameterized.parameters(("A100", "cuda"), ("H100", "portable"))
    def test_without_clusters_blocks_are_linked_through_l2(self, card, implementation):
        for cell, link in (chained, "linked through L2"), (elman, "linked through L2|wide kernel"):
            run = functools.partial(cell, fused.by_kernels(implementation))
            (line,) = jaxgpu.explain(run, like(1024, 1024), like(200, 8, 1024), gpu=card)
            self.assertRegex(line, link)

    @parameterized.parameters(elman, chained)
    def test_the_workspace_is_what_the_call_is_given(self, cell):
        run, arguments = (
            functools.partial(cell, fused.by_kernels("portable")),
            (like(1024, 1024), like(9, 8, 1024)),
        )
        (line,) = harness.custom_calls(run, *arguments)[calls.LOOP]
        self.assertIn(f"tensor<{jaxgpu.workspace_bytes(run, *arguments)}xui8>", line)

    def test_scan_leaves_inner_loops_and_fuse_scans_takes_them(self):
        def layers(scan, ws, x):
            return scan(lambda x, w: (elman(lax.scan, w, x), None), x, ws)[0]

        arguments = like(3, 128, 128), TYPICAL[1]
        self.assertEmpty(harness.custom_calls(functools.partial(layers, jaxgpu.scan), *arguments))
        everywhere = jaxgpu.fuse_scans(functools.partial(layers, lax.scan))
        outer, inner = jaxgpu.explain(everywhere, *arguments, gpu="H100")
        self.assertStartsWith(outer, "fuse_scans loop: lax.scan, because")
        self.assertStartsWith(inner, "fuse_scans loop: a generated kernel")

    @parameterized.named_parameters(
        ("default", lambda fn: jaxgpu.fuse_scans(fn), "Mma"),
        ("argument", lambda fn: jaxgpu.fuse_scans(fn, precision="highest"), "Tf32x3"),
        ("ieee", lambda fn: jaxgpu.fuse_scans(fn, precision="ieee"), "Fma"),
        ("narrow", lambda fn: jaxgpu.fuse_scans(fn, precision="bf16"), "Mma"),
        (
            "setting",
            lambda fn: jax.default_matmul_precision("highest")(jaxgpu.fuse_scans(fn)),
            "Tf32x3",
        ),
        ("outside", lambda fn: jaxgpu.with_precision(jaxgpu.fuse_scans(fn), "ieee"), "Fma"),
        ("inside", lambda fn: jaxgpu.fuse_scans(jaxgpu.with_precision(fn, "ieee")), "Fma"),
    )
    def test_precision_reaches_both_passes(self, wrap, sums):
        flags = f"split = {sums == 'Tf32x3'},.* tensor_cores = {sums != 'Fma'}".lower()
        in_source = rf"using T = float;\S* +using Sums = {sums}Sums"
        for cell, wanted in (chained, in_source), (elman, f"{flags}|{in_source}"):
            run = wrap(functools.partial(cell, lax.scan))
            train = jax.grad(lambda *arguments, run=run: run(*arguments).sum())
            lines = harness.custom_calls(train, *TYPICAL)[calls.LOOP]
            self.assertLen(lines, 2)
            for line in lines:
                self.assertRegex(line, wanted)

    def test_names_never_reach_the_source(self):
        def run(w, x):
            with jax.named_scope("unheard_of"):
                return jax.jit(functools.partial(elman, lax.scan))(w, x)

        (line,) = harness.custom_calls(jaxgpu.fuse_scans(run), *TYPICAL)[calls.LOOP]
        self.assertNotRegex(
            line.partition("source = ")[2].partition("steps =")[0], "unheard_of|elman"
        )

    def test_symbolic_sizes_are_exported_as_a_scan(self):
        x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("t, b, 16"), np.float32)
        exported = jax.export.export(jax.jit(functools.partial(elman, jaxgpu.scan)))(
            like(16, 16), x
        )
        self.assert_close(exported.call(*small()), elman(lax.scan, *small()), 1e-6)


class MeaningTest(harness.TestCase):
    """On a GPU these run the kernels, and elsewhere the cell as plain JAX."""

    def setUp(self):
        super().setUp()
        self.enter_context(jax.default_matmul_precision("highest"))

    def check(self, fn, *arguments, tolerance=2e-5):
        actual, expected = jax.jit(fused.fuse_anywhere(fn))(*arguments), jax.jit(fn)(*arguments)
        self.assertEqual(*(jax.tree.map(jax.typeof, x) for x in (actual, expected)))
        self.assertLessEqual(fused.largest_error(actual, expected), tolerance)

    @parameterized.parameters({"reverse": True}, {"unroll": 4}, {"unroll": True, "length": 9})
    def test_it_takes_what_lax_takes(self, **options):
        self.assert_close(
            elman(jaxgpu.scan, *small(), **options), elman(lax.scan, *small(), **options), 1e-5
        )

    def test_no_steps_and_no_rows(self):
        w, x = small()
        last, ys = jaxgpu.scan(lambda h, x: (h @ w + x,) * 2, x[0], x[:0])
        self.assert_equal(last, x[0])
        self.assertEqual(ys.shape, (0, 4, 16))
        self.assertEqual(elman(jaxgpu.scan, w, x[:, :0]).shape, (9, 0, 16))

    def test_a_counter_and_no_inputs(self):
        def run(w, x):
            def step(state, _):
                t, h = state
                return (t + 1, jnp.tanh(h @ w + jnp.sin(t.astype(h.dtype)))), {"t": t, "h": h}

            return lax.scan(step, (0, x[0]), None, 7)

        self.check(run, *small())

    def test_noise_from_a_carried_key_has_the_same_bits(self):
        def run(w, x):
            def step(state, x):
                key, own = jax.random.split(state[0])
                bits = jax.random.bits(own, x.shape) >> 12
                return (key, jnp.tanh(state[1] @ w + bits.astype(x.dtype) / 2**20)), bits

            (key, h), bits = lax.scan(step, (jax.random.key(5), x[0]), x)
            return (jax.random.key_data(key), bits), h

        actual, expected = (jax.jit(fn)(*small()) for fn in (fused.fuse_anywhere(run), run))
        self.assert_same_bits(actual[0], expected[0])
        self.assert_close(actual[1], expected[1], 1e-5)

    def test_samples_are_fed_back(self):
        def run(w, x):
            def step(state, key):
                h = jnp.tanh(state[0] @ w + w[state[1]])
                return (h, token := jax.random.categorical(key, 3 * h @ w.T)), token

            return lax.scan(step, (x[0], jnp.arange(4)), jax.random.split(jax.random.key(0), 20))

        self.check(run, *small())

    @parameterized.product(op=("argmax", "argmin"), dtype=("float32", "int32"), width=(2, 70))
    def test_the_first_extreme_wins_and_a_nan_beats_it(self, op, dtype, width):
        values = [0, -0.0, 1, -1] + [np.inf, -np.inf, np.nan] * (dtype == "float32")
        rng = np.random.default_rng(0)
        x = [rng.choice(values[: 2 + t % 6], (5, width)) for t in range(12)]

        def run(x):
            def step(last, x):
                return (getattr(jnp, op)(jnp.where(last[:, None] < 0, 0, x), 1),) * 2

            return lax.scan(step, jnp.zeros(5, int), x)[1]

        # NumPy is the oracle, since on a GPU XLA may pick any of several NaNs.
        x = np.array(x).astype(dtype)
        self.assert_equal(jax.jit(fused.fuse_anywhere(run))(x), getattr(np, op)(x, 2))

    def test_the_step_functions_of_jaxgpu(self):
        weights = jaxgpu.RNNWeights.init(jax.random.key(0), "gru", 16, 16)

        def run(weights, x):
            return lax.scan(lambda h, x: jaxgpu.gru_step(x, weights, h)[::-1], x[0], x)

        self.check(functools.partial(fused.with_gradients, run), weights, small()[1])

    def test_a_checkpointed_step(self):
        def run(w, x):
            return lax.scan(jax.checkpoint(lambda h, x: (jnp.tanh(h @ w + x),) * 2), x[0], x)

        self.check(functools.partial(fused.with_gradients, run), *small())

    def test_a_loop_in_a_custom_rule(self):
        @jax.custom_jvp
        def layer(w, x):
            return elman(lax.scan, w, x)

        layer.defjvp(functools.partial(jax.jvp, functools.partial(elman, lax.scan)))
        actual = jax.jit(functools.partial(fused.with_gradients, fused.fuse_anywhere(layer)))(
            *small()
        )
        self.assert_close(actual, fused.with_gradients(layer, *small()), 1e-5)

    def test_nan_and_infinity_stay_in_their_rows(self):
        w, x = small()
        x[3, 1, 5], x[4, 2, 7] = np.nan, np.inf

        def run(w, x):
            return lax.scan(lambda h, x: (jnp.maximum(h @ w + x, -1),) * 2, x[0], x)[1]

        actual, expected = jax.jit(fused.fuse_anywhere(run))(w, x), run(w, x)
        np.testing.assert_allclose(actual, expected, atol=1e-5)
        self.assertTrue(np.isfinite(np.asarray(actual)[:, [0, 3]]).all())

    def test_checkify_looks_inside(self):
        def run(x):
            return jaxgpu.scan(lambda h, x: (jnp.log(h + x),) * 2, x[0], x)

        error, _ = checkify.checkify(run, checkify.nan_checks)(small()[1])
        self.assertIn("nan generated by primitive: log", error.get())

    @parameterized.parameters(
        (ValueError, "implementation must be", {"implementation": "fast"}),
        (ValueError, "precision must be one of", {"precision": "exact"}),
    )
    def test_bad_options(self, kind, message, options):
        arguments = {"f": lambda h, x: (h, x), "init": 0.0, "length": 3}
        self.assert_bad_argument(kind, message, jaxgpu.scan, arguments | options)
        self.assert_bad_argument(kind, message, jaxgpu.fuse_scans, {"fn": jnp.sin} | options)

    def test_fuse_scans_needs_a_function(self):
        self.assert_bad_argument(TypeError, "must be a function", jaxgpu.fuse_scans, {"fn": 3})

    def test_forcing_needs_a_gpu(self):
        traced = jax.jit(functools.partial(elman, fused.by_kernels())).trace(*small())
        with self.assertRaisesRegex(ValueError, "no NVIDIA GPU"):
            traced.lower(lowering_platforms=("cpu",))


if __name__ == "__main__":
    absltest.main()
