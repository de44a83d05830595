"""Stacks of layers, which overlap in time where that pays."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import harness
import jaxgpu
import launches
import rnn_problem
from jaxgpu.ffi import loader, schedules
from jaxgpu.ffi.rnn import BACKWARD, FORWARD
from rnn_problem import CELLS, EVERYTHING, Problem
from stack_problem import FORCED, LONG, Stack


def on(kernel, device):
    return schedules.forced("stack", device, lambda plan: plan.kernel == kernel)


def shapes_of(depth, steps, batch, hidden, dtype="float16"):
    like = functools.partial(launches.like, dtype)
    weights = jaxgpu.RNNWeights(like(hidden, 4 * hidden), like(hidden, 4 * hidden))
    return like(batch, steps, hidden), jaxgpu.Layers([weights] * depth)


class MeaningTest(rnn_problem.TestCase):
    def run_and_check(self, stack):
        self.check(stack, jax.jit(stack.train)(*stack.data))

    @parameterized.product(cell=CELLS, steps=(1, 9))
    def test_against_the_oracle(self, cell, steps):
        options = {"precision": "highest", "reverse": cell == "gru", "time_major": cell == "tanh"}
        self.run_and_check(Stack(Problem(cell, steps=steps, **EVERYTHING, **options), 3))

    @parameterized.parameters(("float16", 2), ("float32", 10))
    def test_dropout(self, dtype, depth):
        problem = Problem("lstm", dtype, hidden=9, precision="highest", **EVERYTHING)
        self.run_and_check(Stack(problem, depth, dropout=True))

    def test_only_some_layers_are_differentiated(self):
        stack = Stack(Problem("gru", precision="highest"), 3)
        (arguments, masks, cotangents), (_, expected) = stack.data, stack.expected()
        layers = arguments["weights"]

        def of_the_middle(middle):
            weights = jaxgpu.Layers([layers[0], middle, layers[2]])
            return stack.forward(arguments | {"weights": weights}, masks)

        (gradient,) = jax.jit(lambda w: jax.vjp(of_the_middle, w)[1](cotangents))(layers[1])
        self.assert_close(gradient, expected["weights"][1], 1e-5)

    def test_steps_agree_with_the_sequence(self):
        stack = Stack(Problem(precision="highest", time_major=True, **EVERYTHING), 2)
        stack = Stack(stack.first.but(lengths=False), 2)
        arguments, masks, _ = stack.data
        options = {"reset_state": arguments["reset_state"], "precision": "highest"}

        def step(state, inputs):
            x, reset = inputs
            return jaxgpu.lstm_step(x, arguments["weights"], state, reset=reset, **options)[::-1]

        outputs = jax.lax.scan(step, arguments["state"], (arguments["x"], masks["resets"]))
        self.assert_close(outputs[::-1], stack.expected()[0], 3e-6)

    def test_bidirectional_layers(self):
        first, second = (
            Problem("gru", inputs=n, pair=True, seed=n).data[0]["weights"] for n in (7, 40)
        )
        x = Problem().data[0]["x"]
        below, lower = jaxgpu.gru(x, first)
        y, upper = jaxgpu.gru(below, second)
        expected = y, jnp.concatenate([lower, upper])
        self.assert_close(jaxgpu.gru(x, jaxgpu.Layers([first, second])), expected, 1e-3)

    @parameterized.parameters(
        ("layer 1 has 1 of w_hh (9, 27)", {"hidden": 9}, {}),
        ("layer 1's w_ih must be [D, 3*H] = (20, 60)", {"inputs": 7}, {}),
        ("layer 1 has 2 of w_hh", {"pair": True}, {}),
        ("[layers * directions, *batch, H] = (2, 5, 20)", {}, {"state": np.zeros((5, 20), "f4")}),
    )
    def test_layers_that_do_not_fit(self, message, upper, more):
        arguments = Problem("gru").data[0]
        second = Problem("gru", inputs=20).but(**upper).data[0]["weights"]
        arguments = arguments | {"weights": jaxgpu.Layers([arguments["weights"], second])}
        self.assert_bad_argument(ValueError, message, jaxgpu.gru, arguments | more)


@harness.needs_extension
class LoweringTest(harness.TestCase):
    @parameterized.named_parameters((f"{s}_{k}", s, k, p) for s, k, p in FORCED)
    def test_handlers_accept_what_the_lowering_sends(self, stack, kernel, portable):
        train = functools.partial(stack.train, implementation="portable" if portable else "cuda")
        with on(kernel, harness.card("H100")):
            calls = harness.custom_calls(train, *stack.data)
            harness.dry_run(lambda *data: train(*data), *stack.data)
        self.assertEqual([len(calls[name]) for name in (FORWARD, BACKWARD)], [1, 1])

    @parameterized.parameters(
        ("H100", (3, 192, 64, 40), "for 3 layers at once;"),
        ("H100", (2, 750, 16, 512), "for 2 layers at once;"),
        ("H100", (4, 750, 32, 512), "for 2 layers at once, over 4 layers;"),
        ("H100", (2, 100, 128, 512), "a cluster, over 2 layers;"),
        ("H100", (2, 100_000, 16, 128), ", over 2 layers;"),  # It would take too much memory.
        ("T4", (2, 200, 8, 64), "for 2 layers at once;"),
    )
    def test_they_overlap_where_the_gpu_has_room(self, card, sizes, wanted):
        (line,) = jaxgpu.explain(jaxgpu.lstm, *shapes_of(*sizes), gpu=card)
        self.assertIn(wanted, line)

    def test_a_dropout_that_widens_its_input(self):
        stack = FORCED[0][0]
        arguments, masks, _ = stack.data
        masks = masks | {"factors": masks["factors"].astype(np.float32)}
        with on("tiny", harness.card("H100")), jax.numpy_dtype_promotion("standard"):
            y, _ = harness.dry_run(lambda *data: stack.forward(*data), arguments, masks)
        self.assertEqual(y.dtype, np.float16)

    def test_runs_of_layers_are_lowered_in_turn(self):
        train = jax.grad(lambda x, w: jaxgpu.lstm(x, w)[0].sum(), 1)
        with launches.lowering_for("H100"):
            calls = launches.calls_of(train, *shapes_of(5, 750, 32, 512))
        depths = [call[3].get("layers", 1) for call in calls if "rnn" in call[0]]
        self.assertEqual(depths, [2, 2, 1, 1, 2, 2])
        for call in calls:
            self.assertNotEmpty(launches.planned(call, harness.card("H100")))

    def test_a_launch_that_is_refused_falls_back_on_stages_in_turn(self):
        with launches.lowering_for("H100"):
            (call,) = launches.calls_of(jaxgpu.lstm, *shapes_of(2, 99, 8, 128))
        kernels = [launch.kernel for launch in launches.planned(call, harness.card("H100"))]
        self.assertRegex(kernels[0], "resident_kernel.*StackArgs")
        self.assertRegex(" ".join(kernels[1:]), "stepwise.*ForwardArgs.*stepwise.*FeedArgs")

    def test_an_exported_stack_runs_on_any_gpu(self):
        export = jax.export.export(
            jax.jit(jaxgpu.lstm), platforms=["cuda"], disabled_checks=jaxgpu.EXPORT_CHECKS
        )
        text = export(*shapes_of(2, 99, 8, 128)).mlir_module()
        self.assertEqual((text.count(f"@{FORWARD}"), text.count("layers =")), (2, 0))

    def test_the_workspace_is_what_the_call_is_given(self):
        arguments = shapes_of(3, 99, 8, 128)
        (line,) = harness.custom_calls(jaxgpu.lstm, *arguments)[FORWARD]
        self.assertIn(f"tensor<{jaxgpu.workspace_bytes(jaxgpu.lstm, *arguments)}xui8>", line)


@harness.needs_gpu
class KernelsTest(rnn_problem.TestCase):
    def compiled(self, kernel, fn, *arguments):
        try:
            with on(kernel, loader.query(jax.devices()[0])):
                return jax.jit(fn).lower(*arguments).compile()
        except LookupError:
            if harness.ON_HOPPER:
                raise
            self.skipTest("this card has no such plan")

    @parameterized.named_parameters((f"{s}_{k}", s, k, p) for s, k, p in FORCED)
    def test_a_kernel(self, stack, kernel, portable):
        train = functools.partial(stack.train, implementation="portable" if portable else "cuda")
        self.check(stack, self.compiled(kernel, train, *stack.data)(*stack.data))

    @parameterized.parameters("resident", "wide")
    def test_long_runs_give_the_same_bits(self, kernel):
        data = jax.device_put(LONG.data)
        program = self.compiled(kernel, lambda *data: LONG.train(*data), *data)
        self.check(LONG, first := program(*data))
        for _ in range(50):
            self.assert_same_bits(program(*data), first)

    @parameterized.product(kernel=("tiny", "resident"), dtype=("float16", "float32"))
    def test_a_nan_of_all_ones_is_not_taken_for_a_value_to_come(self, kernel, dtype):
        stack = Stack(Problem("relu", dtype, hidden=16, state=True), 3)
        arguments, masks, cotangents = jax.tree.map(np.copy, stack.data)
        for array in arguments["x"], cotangents[0]:
            array[1].view(np.uint8)[...] = 255
        for array in arguments["state"], cotangents[1]:
            array[:, 1].view(np.uint8)[...] = 255
        data = arguments, masks, cotangents
        (y, _), _ = self.compiled(kernel, lambda *data: stack.train(*data), *data)(*data)
        self.assertEqual(np.isnan(y).all((1, 2)).tolist(), [False, True, False, False, False])

    def test_models_under_vmap(self):
        stacks = [Stack(Problem(hidden=48, seed=seed, **EVERYTHING), 2) for seed in (0, 5)]
        data = jax.tree.map(lambda *both: np.stack(both), *(stack.data for stack in stacks))
        results = self.compiled("resident", jax.vmap(stacks[0].train), *data)(*data)
        for i, stack in enumerate(stacks):
            self.check(stack, jax.tree.map(lambda a, i=i: a[i], results))


if __name__ == "__main__":
    absltest.main()
