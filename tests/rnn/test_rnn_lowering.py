"""The CUDA program, its memory, and the handlers' own checks. None of it needs a GPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import harness
import jaxgpu
from jaxgpu.ffi import loader
from jaxgpu.ffi.call import custom_call
from jaxgpu.ffi.gemm import MATMUL
from jaxgpu.ffi.rnn import BACKWARD, FORWARD
from rnn_problem import CELLS, DTYPES, EVERYTHING, GATES, Problem

PROBLEM = Problem("lstm", "float16", pair=True, **EVERYTHING)


def launches(fn, *args):
    calls = harness.custom_calls(fn, *args)
    return {target: len(lines) for target, lines in calls.items() if target != MATMUL}


def export(fn, *args, also=()):
    checks = [jax.export.DisabledSafetyCheck.custom_call(t) for t in (FORWARD, BACKWARD, *also)]
    return jax.export.export(fn, platforms=["cuda"], disabled_checks=checks)(*args)


@harness.needs_extension
class ProgramTest(harness.TestCase):
    def test_targets_are_registered(self):
        self.assertContainsSubset({FORWARD, BACKWARD}, loader.extension().handlers())

    def test_training_is_one_launch_a_pass(self):
        self.assertEqual(launches(PROBLEM.train, *PROBLEM.data), {FORWARD: 1, BACKWARD: 1})

    @parameterized.parameters("x", "weights")
    def test_vmap_is_one_launch_a_pass(self, name):
        arguments, *rest = PROBLEM.data
        train = jax.vmap(lambda value: PROBLEM.train(arguments | {name: value}, *rest))
        stacked = jax.tree.map(lambda a: np.stack([a] * 3), arguments[name])
        self.assertEqual(launches(train, stacked), {FORWARD: 1, BACKWARD: 1})
        self.assertNotIn("while", harness.lower_for_cuda(train, stacked).as_text())

    def test_inference_keeps_no_residuals(self):
        (line,) = harness.custom_calls(PROBLEM.forward, *PROBLEM.data[:2])[FORWARD]
        self.assertIn('results = "y final_h final_c workspace"', line)

    def test_checkpoint_saves_only_when_it_recomputes(self):
        def train(arguments, masks, cotangents):
            outputs, back = jax.vjp(jax.checkpoint(lambda a: PROBLEM.forward(a, masks)), arguments)
            return outputs, back(cotangents)

        lines = harness.custom_calls(train, *PROBLEM.data)[FORWARD]
        self.assertCountEqual(["preactivations" in line for line in lines], [False, True])

    def test_reference_has_no_custom_call(self):
        self.assertEmpty(
            launches(functools.partial(PROBLEM.train, implementation="jax"), *PROBLEM.data)
        )

    @parameterized.parameters(
        ("float32", None, "true", "false", ["tf32"] * 3),
        ("float32", "highest", "true", "true", ["highest"] * 4),
        ("float32", "tf32x3", "true", "true", ["highest"] * 4),
        ("float32", "ieee", "false", "false", []),
        ("float16", "highest", "true", "false", ["fp16"] * 3),
    )
    def test_precision_reaches_kernels_and_products(self, dtype, precision, cores, split, modes):
        problem = PROBLEM.but(dtype=dtype, precision=precision, inputs=64)
        text = harness.lower_for_cuda(problem.train, *problem.data).as_text()
        self.assertEqual(
            re.findall(r"split = (\w+), tensor_cores = (\w+)", text), [(split, cores)] * 2
        )
        self.assertEqual(re.findall(r'mode = "(\w+)"', text), modes)
        by_xla = ["HIGHEST" in line for line in text.splitlines() if "dot_general" in line]
        self.assertEqual(by_xla, [precision == "ieee"] * (4 - len(modes)))
        harness.dry_run(problem.train, *problem.data)

    @parameterized.parameters((5, "f4", 3), (50_000, "f4", 0), (50_000, "f2", 3))
    def test_which_gradients_take_our_products(self, batch, dtype, products):
        weights = Problem("gru").data[0]["weights"]
        train = jax.grad(lambda x, w: jaxgpu.gru(x, w)[0].sum(), (0, 1))
        calls = harness.custom_calls(train, jax.ShapeDtypeStruct((batch, 9, 7), dtype), weights)
        self.assertLen(calls.get(MATMUL, []), products)

    @parameterized.parameters(
        ({}, True),
        ({"inputs": 29, "pair": True}, True),
        ({"cell": "gru"}, False),
        ({"batch": 16}, False),
        ({"hidden": 2816, "inputs": 2816, "batch": 32}, False),  # L2 cannot hold both weights.
        ({"cell": "tanh", "hidden": 512, "inputs": 8192, "batch": 256}, False),  # Too few blocks.
    )
    def test_which_layers_fold_their_projection(self, changes, folds):
        problem = Problem("lstm", "float16", 40, 1000, 32, 384).but(**changes)
        columns = GATES[problem.cell] * problem.hidden
        like = functools.partial(jax.ShapeDtypeStruct, dtype=np.float16)
        weights = jaxgpu.RNNWeights(*(like((n, columns)) for n in (problem.inputs, problem.hidden)))
        x = like((problem.batch, problem.steps, problem.inputs))
        args = {"x": x, "weights": (weights, weights) if problem.pair else weights}, {}

        (line,) = harness.custom_calls(problem.forward, *args)[FORWARD]
        self.assertIn('operands = "x w_ih w_hh' if folds else 'operands = "projection', line)
        (story,) = jaxgpu.explain(problem.forward, *args, gpu="H100")
        self.assertEqual("projects the input" in story, folds)
        self.assertNotIn("projects", jaxgpu.explain(problem.forward, *args, gpu="A100")[0])
        self.assertIn(
            'operands = "projection', export(jax.jit(problem.forward), *args).mlir_module()
        )

    @parameterized.parameters((1, 2), (2, 0))
    def test_a_single_step_updates_its_state_in_place(self, steps, aliases):
        problem = PROBLEM.but(steps=steps)
        forward = functools.partial(problem.forward, implementation="cuda")
        (line,) = harness.custom_calls(forward, *problem.data[:2])[FORWARD]
        self.assertEqual(line.count("#stablehlo.output_operand_alias"), aliases)

    def test_export_with_symbolic_sizes(self):
        weights = Problem("gru").data[0]["weights"]
        batch, steps = jax.export.symbolic_shape("batch, steps")
        exported = export(
            jax.jit(lambda x, n: jaxgpu.gru(x, weights, weights.zero_state(batch), lengths=n)),
            jax.ShapeDtypeStruct((batch, steps, 7), np.float16),
            jax.ShapeDtypeStruct((batch,), np.int32),
        )
        self.assertEqual(exported.out_avals[0].shape, (batch, steps, 20))

    @parameterized.product(batch=(200, 1000), sizes=("models, 7", "3, inputs"))
    def test_export_of_a_long_sum_with_other_sizes_symbolic(self, batch, sizes):
        models, inputs = jax.export.symbolic_shape(sizes)
        shapes = (models, batch, 100, inputs), (inputs, 8), (8, 8)
        x, *weights = (jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)
        train = jax.grad(lambda w, x: jaxgpu.elman(x, jaxgpu.RNNWeights(*w))[0].sum())
        exported = export(jax.jit(jax.vmap(train, (None, 0))), weights, x)
        self.assertEqual([a.shape for a in exported.out_avals], [(models, *s) for s in shapes[1:]])

    @parameterized.parameters(None, "highest")
    def test_an_exported_layer_names_only_its_own_two_targets(self, precision):
        problem = PROBLEM.but(dtype="float32", precision=precision)
        self.assertIn(MATMUL, harness.custom_calls(train := jax.jit(problem.train), *problem.data))
        text = export(train, *problem.data).mlir_module()
        self.assertNotIn(MATMUL, text)
        self.assertEqual(text.count("[HIGHEST, HIGHEST]"), 4 if precision else 0)

    def test_export_of_a_projections_gradient_with_symbolic_sizes(self):
        weights = Problem(projection=4).data[0]["weights"]
        x = jax.ShapeDtypeStruct((*jax.export.symbolic_shape("batch, steps"), 7), np.float32)
        train = jax.jit(jax.grad(lambda w, x: jaxgpu.lstm(x, w)[0].sum()))
        exported = export(train, weights, x, also=[MATMUL])
        self.assertEqual([a.shape for a in exported.out_avals], [w.shape for w in weights])

    @parameterized.product(cell=("gru", "relu"), batch=(1, 33, 200), hidden=(330, 520))
    def test_handlers_accept_a_large_layers_workspace(self, cell, batch, hidden):
        problem = Problem(cell, "float16", steps=2, batch=batch, hidden=hidden, pair=cell == "gru")
        (y, _), _ = harness.dry_run(problem.train, *problem.data)
        self.assertEqual(y.shape, problem.data[2][0].shape)

    @parameterized.parameters("float16", "float32")
    def test_a_single_step_hands_its_biases_and_operand_to_the_kernel(self, weight_dtype):
        problem = Problem("gru", "float16", steps=1, weight_dtype=weight_dtype, state=True)
        train = functools.partial(problem.train, implementation="cuda")
        (line,) = harness.custom_calls(train, *problem.data)[FORWARD]
        self.assertIn("b_ih b_hh initial_h first_h", line)
        harness.dry_run(train, *problem.data)

    def test_a_projection_runs_on_the_kernels(self):
        problem = Problem(projection=4, **EVERYTHING)
        self.assertEqual(launches(problem.train, *problem.data), {FORWARD: 1, BACKWARD: 1})
        self.assertNotIn("while", harness.lower_for_cuda(problem.train, *problem.data).as_text())
        harness.dry_run(problem.train, *problem.data)

    @parameterized.product(cell=CELLS, everything=(False, True))
    def test_handlers_accept_what_the_lowering_sends(self, cell, everything):
        features = dict.fromkeys([*EVERYTHING, "pair", "time_major"], everything)
        problem = Problem(cell, DTYPES[len(cell) % 3], **features)
        results = harness.dry_run(problem.train, *problem.data)
        shapes = functools.partial(jax.tree.map, np.shape)
        self.assertEqual(shapes(results), shapes(problem.expected()))


class MemoryTest(harness.TestCase):
    def specs(self, steps=10, batch=3, hidden=13, dtype=jnp.float16, cell="lstm"):
        init = functools.partial(jaxgpu.RNNWeights.init, jax.random.key(0), cell, 4, hidden)
        return jax.ShapeDtypeStruct((batch, steps, 4), dtype), jax.eval_shape(init)

    def test_workspace_is_two_copies_of_h(self):
        self.assertEqual(jaxgpu.workspace_bytes(jaxgpu.lstm, *self.specs()), 2 * 3 * 16 * 2)
        self.assertEqual(jaxgpu.workspace_bytes(jnp.sin, 1.0), 0)

    def test_arguments_need_not_be_arrays(self):
        def model(layer, name, *args):
            return {name: layer(*args), "layer": layer}

        self.assertEqual(jaxgpu.workspace_bytes(model, jaxgpu.lstm, "y", *self.specs()), 192)

    @harness.needs_extension
    def test_workspace_is_what_the_program_asks_for(self):
        accurate = PROBLEM.but(dtype="float32", precision="highest", inputs=64, steps=16)
        for problem in PROBLEM, PROBLEM.but(dtype="float32"), accurate:
            text = harness.lower_for_cuda(problem.train, *problem.data).as_text()
            largest = max(map(int, re.findall(r"tensor<(\d+)xui8>\)$", text, re.MULTILINE)))
            self.assertEqual(jaxgpu.workspace_bytes(problem.train, *problem.data), largest)

    def test_sizes_are_64_bit(self):
        specs = self.specs(batch=2**25, hidden=64)
        self.assertEqual(jaxgpu.workspace_bytes(jaxgpu.lstm, *specs), 2**33)
        self.assertEqual(jaxgpu.residual_bytes(jaxgpu.lstm, *specs), 2**31 * 10 * 14)

    @parameterized.parameters(("lstm", 4 * 2 + 2 + 4), ("gru", 4 * 2 + 2), ("elman", 2 + 2))
    def test_residuals_count_once_with_or_without_grad(self, cell, unit_bytes):
        def loss(x, weights):
            return getattr(jaxgpu, cell)(x, weights)[0].sum()

        for fn in loss, jax.jit(jax.grad(loss, 1)), jax.grad(jax.checkpoint(loss)):
            self.assertEqual(
                jaxgpu.residual_bytes(fn, *self.specs(cell=cell)), 30 * 16 * unit_bytes
            )

    def test_a_projection_keeps_one_set_of_residuals_outside_jit(self):
        def kept(implementation):
            layer = functools.partial(jaxgpu.lstm, implementation=implementation)
            back = jax.eval_shape(lambda *a: jax.vjp(layer, *a)[1], x, weights)
            return sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(back))

        x, _ = self.specs(steps=200)
        weights = Problem(inputs=4, hidden=64, projection=16).data[0]["weights"]
        self.assertLess(kept(None), 1.2 * kept("cuda"))

    def test_control_flow(self):
        def once(x, weights):
            return jaxgpu.lstm(x, weights)[0].sum()

        def looped(x, weights):
            return jax.lax.map(lambda x: once(x, weights), jnp.stack([x] * 5))

        def mapped(x, weights):
            return jax.vmap(once, (0, None))(jnp.stack([x] * 5), weights)

        def branched(x, weights):
            return jax.lax.cond(x.sum() > 0, once, once, x, weights)

        for fn, kept, scratch in (looped, 5, 1), (mapped, 5, 5), (branched, 1, 1):
            for measure, times in (jaxgpu.residual_bytes, kept), (jaxgpu.workspace_bytes, scratch):
                self.assertEqual(measure(fn, *self.specs()), times * measure(once, *self.specs()))


@harness.needs_extension
class HandlerTest(harness.TestCase):
    """Calls made by hand, as a damaged or foreign program might. On a GPU they really run."""

    WORKSPACE = 2 * 3 * 8 * 2

    def call(self, workspace=WORKSPACE, attributes=(), **changes):
        harness.register_checkers()
        operands = {
            "projection": np.ones((1, 5, 3, 1, 1, 8), np.float16),
            "w_hh": np.eye(8, dtype=np.float16).reshape(1, 1, 8, 1, 8),
        }
        operands = {name: a for name, a in (operands | changes).items() if a is not None}
        results = {
            "y": jax.ShapeDtypeStruct((1, 5, 3, 1, 8), np.float16),
            "final_h": jax.ShapeDtypeStruct((1, 1, 3, 8), np.float32),
        }
        fixed = {"cell": "relu", "hidden": np.int64(8), "cell_clip": np.float32(np.inf)}
        fixed |= {"time_major": True, "reverse": False, "portable": True, "tensor_cores": True}
        outputs = custom_call(FORWARD, operands, results, fixed | dict(attributes), workspace)
        return np.asarray(outputs["final_h"])

    def assert_refused(self, message, **changes):
        with self.assertRaisesRegex(Exception, f"{FORWARD}: {re.escape(message)}"):
            self.call(**changes)

    @parameterized.parameters(0, 1, 3)
    def test_workspace_is_counted_in_bytes(self, spare):
        self.assert_refused("workspace must hold 96 bytes, got 95", workspace=self.WORKSPACE - 1)
        h = self.call(self.WORKSPACE + spare)
        if harness.ON_GPU:
            self.assert_equal(h, np.full((1, 1, 3, 8), 5))

    def test_bad_buffers(self):
        self.assert_refused("w_hh is missing", w_hh=None)
        self.assert_refused("unexpected buffer extra", extra=np.zeros(4, np.float32))
        self.assert_refused("projection must have 6 axes", projection=np.zeros(4, np.float16))
        self.assert_refused("lengths must be S32[1, 3], got S32[2]", lengths=np.int32([1, 2]))
        self.assert_refused("w_hh must be F16, BF16 or F32", w_hh=np.zeros((1, 1, 8, 1, 8), "i4"))

    def test_x_and_w_ih_may_stand_for_the_projection(self):
        x, w_ih = np.ones((1, 5, 3, 16), np.float16), np.full((1, 16, 1, 1, 8), 0.125, np.float16)
        h = self.call(projection=None, x=x, w_ih=w_ih)
        if harness.ON_GPU:
            self.assert_equal(h, np.full((1, 1, 3, 8), 10))
        self.assert_refused("unexpected buffer projection", x=x, w_ih=w_ih)
        self.assert_refused(
            "w_ih must be F16[1, 8, 1, 1, 8]", projection=None, x=x[..., :8], w_ih=w_ih
        )
        self.assert_refused("x's width must be a positive multiple of 8, got 3", x=x[..., :3])
        self.assert_refused("neither a stack nor a GRU takes x", x=x, attributes={"cell": "gru"})

    def test_bad_attributes(self):
        self.assert_refused("cell must be lstm, gru, tanh or relu", attributes={"cell": "mgu"})
        self.assert_refused("w_hh must hold 9 units", attributes={"hidden": np.int64(9)})
        self.assert_refused("split needs w_hh to be F32", attributes={"split": True})
        self.assert_refused("attribute reverse is missing or has", attributes={"reverse": "yes"})


if __name__ == "__main__":
    absltest.main()
