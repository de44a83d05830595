"""Every op under every transformation: the values, and that the kernel is in the CUDA program."""

import itertools
import tempfile
from pathlib import Path

import jax
import numpy as np
from absl.testing import absltest, parameterized

import every_op
import harness
import jaxgpu
from every_op import OPS, TOLERANCE
from jaxgpu.ffi import loader, rnn

each_op = parameterized.named_parameters((name, name) for name in OPS)


class EveryOpTest(harness.TestCase):
    def check(self, fn, args, expected, targets):
        self.assert_close(jax.jit(fn)(*args), expected, TOLERANCE)
        if harness.HAS_EXTENSION:
            self.assertContainsSubset(targets, harness.custom_calls(fn, *args))

    def check_gradient(self, name, fn):
        self.check(fn, OPS[name].draw(0), every_op.gradient(name), OPS[name].targets)

    @each_op
    def test_jvp(self, name):
        op = OPS[name]
        args, direction = op.draw(0), op.draw(1)
        expected = op.value(*args), every_op.along(op.by_numpy, args, direction, 1e-6)
        self.check(lambda *a: jax.jvp(op.fn, *a), (args, direction), expected, op.targets[:1])

    @each_op
    def test_second_derivatives(self, name):
        op = OPS[name]
        args, direction = op.draw(0), op.draw(1)
        gradient = jax.grad(op.loss, (0, 1))

        def both_ways(args, direction):  # The Hessian is symmetric.
            return jax.jvp(gradient, args, direction)[1], jax.vjp(gradient, *args)[1](direction)

        expected = every_op.along(op.gradient, args, direction, 2e-4)
        self.check(both_ways, (args, direction), (expected, expected), op.targets[:1])

    @each_op
    def test_checkpoint(self, name):
        self.check_gradient(name, jax.grad(jax.checkpoint(OPS[name].loss), (0, 1)))

    @each_op
    def test_nested_vmap(self, name):
        op, patterns = OPS[name], [(0, None), (None, 0), (0, 0)]
        grid = op.draw(0, 2, 3)
        cases = list(itertools.product(patterns, patterns))

        def member(args, case, index):
            """What a pair of patterns leaves of each argument, at `index` on the mapped axes."""
            return [
                jax.tree.map(lambda a, at=at: a[at], arg)
                for arg, *axes in zip(args, *case, strict=True)
                for at in [tuple(0 if a is None else i for a, i in zip(axes, index, strict=True))]
            ]

        def every_pattern(*args):
            return [
                jax.vmap(jax.vmap(op.fn, inner), outer)(
                    *member(args, (outer, inner), [slice(None)] * 2)
                )
                for outer, inner in cases
            ]

        expected = [
            np.array([[op.value(*member(grid, case, (i, j))) for j in range(3)] for i in range(2)])
            for case in cases
        ]
        self.check(every_pattern, grid, expected, op.targets[:1])

    @each_op
    def test_per_example_gradients(self, name):
        op = OPS[name]
        (x, w), (other, _) = op.draw(0), op.draw(1)
        gradients = every_op.gradient(name), op.gradient(other, w)
        expected = jax.tree.map(lambda *each: np.stack(each), *gradients)
        each = jax.vmap(jax.grad(op.loss, (0, 1)), (0, None))
        self.check(each, (np.stack([x, other]), w), expected, op.targets)

    @each_op
    def test_disable_jit(self, name):
        gradient = jax.disable_jit()(jax.grad(OPS[name].loss, (0, 1)))
        self.assert_close(gradient(*OPS[name].draw(0)), every_op.gradient(name), TOLERANCE)
        if harness.HAS_EXTENSION and name != "scan":  # There lax.scan is a loop in Python.
            calls = harness.custom_calls(gradient, *OPS[name].draw(0))
            self.assertContainsSubset(OPS[name].targets, calls)

    @each_op
    def test_x64_mode(self, name):
        op = OPS[name]
        with jax.enable_x64():
            self.check_gradient(name, jax.grad(op.loss, (0, 1)))
            self.assertEqual(jax.eval_shape(op.fn, *op.draw(0)).dtype, np.float32)
            in_float64 = jax.jit(op.fn)(*jax.tree.map(harness.wide, op.draw(0)))
            self.assert_close(in_float64, op.value(*op.draw(0)), 1e-13)

    @each_op
    @harness.needs_extension
    def test_export(self, name):
        op, args = OPS[name], OPS[name].draw(0)
        export = jax.export.export(
            jax.jit(jax.grad(op.loss, (0, 1))),
            platforms=("cpu", "cuda"),
            disabled_checks=jaxgpu.EXPORT_CHECKS,
        )
        restored = jax.export.deserialize(export(*args).serialize())
        self.assert_close(restored.call(*args), every_op.gradient(name), TOLERANCE)
        for target in op.targets:
            self.assertIn(target, restored.mlir_module())

    @parameterized.named_parameters((name, name) for name in OPS if OPS[name].targets)
    @harness.needs_gpu
    def test_command_buffers(self, name):
        op, dump = OPS[name], Path(self.enter_context(tempfile.TemporaryDirectory()))
        options = {"xla_gpu_graph_min_graph_size": 1, "xla_dump_to": str(dump)}
        program = jax.jit(jax.grad(op.loss, (0, 1)), compiler_options=options)
        for seed in 1, 2, 0:  # It is recorded once, and then replayed on other buffers.
            actual = program(*op.draw(seed))
        self.assert_close(actual, every_op.gradient(name), TOLERANCE)
        (thunks,) = dump.glob("*thunk_sequence_after_thunk_passes.txt")
        outermost = [line for line in thunks.read_text().splitlines() if not line[:1].isspace()]
        self.assertRegex(thunks.read_text(), "(?s)kCommandBuffer.*kCustomCall")
        self.assertNotRegex("\n".join(outermost), "kCustomCall")


@harness.needs_extension
class NamesTest(harness.TestCase):
    def test_export_checks_cover_every_handler(self):
        targets = [check.is_custom_call() for check in jaxgpu.EXPORT_CHECKS]
        self.assertCountEqual(targets, loader.extension().handlers())

    @parameterized.parameters(([], 2), ([jaxgpu.RESIDUALS], 1))
    def test_a_policy_that_saves_residuals_spares_the_second_forward_pass(self, names, passes):
        op = OPS["gru"]
        layer = jax.checkpoint(op.fn, policy=jax.checkpoint_policies.save_only_these_names(*names))
        train = jax.value_and_grad(lambda x, w: layer(x, w).sum())
        self.assertLen(harness.custom_calls(train, *op.draw(0))[rnn.FORWARD], passes)


if __name__ == "__main__":
    absltest.main()
