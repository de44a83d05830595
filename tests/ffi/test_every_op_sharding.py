"""Every op on a mesh of CPU devices. Its CUDA program is partitioned there too, and run dry."""

import dataclasses
import functools
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import every_op
import harness
import jaxgpu
from every_op import OPS, TOLERANCE
from jaxgpu.ffi import partition
from rnn_problem import EVERYTHING, Problem

AXES = (AxisType.Auto, AxisType.Explicit)
MOVES = "all-gather|all-to-all|collective-permute"
SEPARABLE = [name for name, op in OPS.items() if op.rows_are_apart]
ONE_OF_EACH = "gru", "scan", "matmul", "conv2d", "slice_layer_norm"


ON_MOCK_GPUS = """
import jax
jax.config.update("jax_mock_gpu_topology", "4x1x1")
from every_op import OPS
mesh = jax.sharding.Mesh(jax.devices(), ("rows",))
shardings = tuple(jax.NamedSharding(mesh, spec) for spec in (jax.P("rows"), jax.P()))
for name in "lstm", "matmul", "conv2d", "slice_layer_norm":
    train = jax.jit(jax.grad(OPS[name].loss, (0, 1)), in_shardings=shardings)
    print(train.lower(*OPS[name].shapes).compile().as_text())
"""


def mesh_of(axes, **sizes):
    types = axes if isinstance(axes, tuple) else (axes,) * len(sizes)
    return jax.make_mesh(
        (*sizes.values(),),
        (*sizes,),
        types,
        devices=jax.devices("cpu")[: np.prod([*sizes.values()])],
    )


def place(mesh, args, specs):
    return jax.device_put(args, jax.tree.map(functools.partial(NamedSharding, mesh), specs))


class TestCase(harness.TestCase):
    def run_in_place(self, fn, args, targets=(), **options):
        """The results, having checked that no device is sent another's rows."""
        traced = jax.jit(fn, **options).trace(*args)
        program = traced.lower().compile()
        self.assertNotRegex(program.as_text(), MOVES)
        if targets and harness.HAS_EXTENSION:
            harness.register_checkers()
            for_cuda = traced.lower(lowering_platforms=("cuda",)).compile()
            self.assertNotRegex(for_cuda.as_text(), MOVES)
            self.assertContainsSubset(targets, re.findall(r'"(jaxgpu_\w+)"', for_cuda.as_text()))
            jax.block_until_ready(for_cuda(*args))
        return program(*args)


class EveryOpTest(TestCase):
    @parameterized.product(name=SEPARABLE, kind=("auto", "explicit", "shard_map"))
    def test_a_sharded_batch_stays_sharded(self, name, kind):
        op, specs = OPS[name], (P("rows"), P())
        mesh = mesh_of(AXES[kind == "explicit"], rows=4)
        if kind == "shard_map":
            op = dataclasses.replace(
                op, fn=jax.shard_map(op.fn, mesh=mesh, in_specs=specs, out_specs=P("rows"))
            )
        with jax.set_mesh(mesh):
            y, gradient = self.run_in_place(
                lambda *args: (op.fn(*args), jax.grad(op.loss, (0, 1))(*args)),
                place(mesh, op.draw(0), specs),
                op.targets,
            )
        self.assert_close(
            (y, gradient), (op.value(*op.draw(0)), every_op.gradient(name)), TOLERANCE
        )
        self.assertEqual([a.sharding.shard_shape(a.shape)[0] for a in (y, gradient[0])], [1, 1])

    @parameterized.product(name=list(OPS), axes=AXES)
    def test_any_sharding_gives_the_right_values(self, name, axes):
        op, mesh, rng = OPS[name], mesh_of(axes, a=2, b=2), np.random.default_rng(len(name))

        def at_random(array):
            even = [axis for axis, size in enumerate(array.shape) if size % 2 == 0]
            chosen = dict(zip(rng.permutation(even), "ab", strict=False))
            return jax.device_put(
                array, NamedSharding(mesh, P(*map(chosen.get, range(array.ndim))))
            )

        x, w = op.draw(0)
        refuses_like_lax = name in (
            "dot_general",
            "einsum",
            "with_precision",
            "conv_general_dilated",
            "scan",
            "fuse_scans",
        )
        if axes == AxisType.Explicit and refuses_like_lax:
            args = place(
                mesh, (x, w), (P("a"), P(None, "b") if getattr(w, "ndim", 0) == 2 else P())
            )
        else:
            args = jax.tree.map(at_random, (x, w))
        with jax.set_mesh(mesh):
            gradient = jax.jit(jax.grad(op.loss, (0, 1)))(*args)
        self.assert_close(gradient, every_op.gradient(name), TOLERANCE)

    @parameterized.product(name=ONE_OF_EACH, axes=AXES)
    def test_only_some_axes_manual(self, name, axes):
        op, mesh = OPS[name], mesh_of(axes, rows=2, other=2)
        specs = P("rows"), P()
        fn = jax.shard_map(op.fn, in_specs=specs, out_specs=P("rows"), axis_names={"rows"})
        loss = dataclasses.replace(op, fn=fn).loss
        with jax.set_mesh(mesh):
            gradient = self.run_in_place(jax.grad(loss, (0, 1)), place(mesh, op.draw(0), specs))
        self.assert_close(gradient, every_op.gradient(name), TOLERANCE)

    @parameterized.product(name=ONE_OF_EACH, axes=AXES)
    def test_per_example_gradients(self, name, axes):
        op, mesh = OPS[name], mesh_of(axes, examples=4)
        x, w = op.draw(0)
        each = jax.vmap(jax.grad(lambda x, w: op.loss(x, w), (0, 1)), (0, None))
        with jax.set_mesh(mesh):
            gradients = self.run_in_place(
                lambda x: each(x, w), place(mesh, [np.stack([x] * 4)], [P("examples")]), op.targets
            )
        last = jax.tree.map(lambda a: np.asarray(a)[-1], gradients)
        self.assert_close(last, every_op.gradient(name), TOLERANCE)

    @parameterized.product(name=ONE_OF_EACH, axes=AXES)
    def test_gradient_through_a_vmap_whose_axis_is_sharded(self, name, axes):
        op, mesh = OPS[name], mesh_of(axes, rows=4)
        by_rows = jax.vmap(lambda row, w: op.fn(row[None], w)[0], (0, None))
        loss = dataclasses.replace(op, fn=by_rows).loss
        with jax.set_mesh(mesh):
            args = place(mesh, op.draw(0), (P("rows"), P()))
            gradient = self.run_in_place(jax.grad(loss, (0, 1)), args, op.targets)
        self.assert_close(gradient, every_op.gradient(name), TOLERANCE)


class LayoutTest(TestCase):
    @parameterized.product(axes=AXES, time_major=(False, True), projection=(None, 6))
    def test_a_layer_with_every_feature(self, axes, time_major, projection):
        problem = Problem(batch=8, pair=True, time_major=time_major, projection=projection)
        problem, mesh = problem.but(precision="highest", **EVERYTHING), mesh_of(axes, rows=4)
        tokens, state = P(None, "rows") if time_major else P("rows"), P(None, "rows")
        specs = (
            {"x": tokens, "weights": P(), "state": state, "reset_state": state},
            {"lengths": P("rows"), "resets": tokens},
            (tokens, state),
        )
        with jax.set_mesh(mesh):
            actual = self.run_in_place(problem.train, place(mesh, problem.data, specs), ())
        self.assert_close(actual, problem.expected(), 5e-6)

    @parameterized.product(axes=AXES, name=("matmul", "prepare", "conv2d"))
    def test_rows_on_one_axis_and_columns_on_another(self, axes, name):
        op, mesh = OPS[name], mesh_of(axes, rows=2, columns=2)
        x, w = op.draw(0)
        args = place(mesh, (x, w), (P("rows"), P(*[None] * (w.ndim - 1), "columns")))
        with jax.set_mesh(mesh):
            y, gradient = self.run_in_place(
                lambda *args: (op.fn(*args), jax.grad(op.loss, (0, 1))(*args)), args, op.targets
            )
        self.assert_close((y, gradient), (op.value(x, w), every_op.gradient(name)), TOLERANCE)
        shard = y.sharding.shard_shape(y.shape)
        self.assertEqual((2 * shard[0], 2 * shard[-1]), (y.shape[0], y.shape[-1]))

    @parameterized.parameters(*AXES)
    def test_parts_of_a_sum_cross_devices_in_float32(self, axes):
        mesh = mesh_of(axes, k=4)
        a = np.array([[256, 1, 0, 0, 0, 0, 0, -256]], jnp.bfloat16)
        args = place(mesh, (a, np.ones((8, 2), a.dtype)), (P(None, "k"), P("k")))
        self.assert_equal(self.run_in_place(jaxgpu.matmul, args, OPS["matmul"].targets), [[1, 1]])

    @parameterized.parameters("auto", "shard_map")
    def test_so_do_parts_of_a_layers_gradient(self, kind):
        mesh, specs = mesh_of(AxisType.Auto, rows=4), (P("rows"), P())
        x = np.array([256, 1, 0, 0, 0, 0, 0, -256], jnp.bfloat16).reshape(8, 1, 1)
        weights = jaxgpu.RNNWeights(*np.zeros((2, 1, 1), x.dtype))

        def layer(x, weights):
            return jaxgpu.elman(x, weights)[0]

        if kind == "shard_map":
            layer = jax.shard_map(layer, mesh=mesh, in_specs=specs, out_specs=specs[0])
        gradient = jax.grad(lambda *args: layer(*args).sum(), 1)
        self.assert_equal(self.run_in_place(gradient, place(mesh, (x, weights), specs))[0], [[1]])

    @parameterized.product(axes=AXES, name=("gru", "matmul", "conv2d"))
    def test_weights_sharded_over_the_batch_axis_are_what_is_gathered(self, axes, name):
        op, mesh = OPS[name], mesh_of(axes, rows=2)
        x, w = op.draw(0)

        def along_the_last_even_axis(a):
            even = [axis for axis, size in enumerate(a.shape) if size % 2 == 0]
            return P(*[None] * even[-1], "rows") if even else P()

        specs = jax.tree.map(along_the_last_even_axis, w)
        args = place(mesh, (x, w), (P("rows"), specs))
        with jax.set_mesh(mesh):
            program = jax.jit(jax.grad(op.loss, (0, 1))).lower(*args).compile()
        self.assert_close(program(*args), every_op.gradient(name), TOLERANCE)
        gathered = re.findall(r"= f32\[([\d,]+)\]\S* all-gather", program.as_text())
        sizes = {np.prod([int(n) for n in shape.split(",")]) for shape in gathered}
        self.assertContainsSubset(sizes, [a.size for a in jax.tree.leaves(w)])

    @parameterized.product(axes=AXES, name=ONE_OF_EACH)
    def test_an_empty_batch(self, axes, name):
        op, mesh = OPS[name], mesh_of(axes, rows=4)
        x, w = op.draw(0)
        with jax.set_mesh(mesh):
            args = place(mesh, (x[:0], w), (P("rows"), P()))
            gradient = jax.jit(jax.grad(lambda *args: op.fn(*args).sum(), 1))(*args)
        self.assert_close(gradient, jax.tree.map(np.zeros_like, w), 0)

    @parameterized.parameters("conv2d", "conv_general_dilated", "with_precision")
    def test_images_that_are_sharded_by_height(self, name):
        op, mesh = OPS[name], mesh_of(AxisType.Auto, height=2, other=2)
        args = place(mesh, op.draw(0), (P(None, "height"), P()))
        gradient = jax.jit(jax.grad(op.loss, (0, 1)))(*args)
        self.assert_close(gradient, every_op.gradient(name), TOLERANCE)

    def test_unreduced_axes_go_to_lax_or_are_refused(self):
        mesh = mesh_of(AxisType.Explicit, k=4)
        x, w = OPS["matmul"].draw(0)
        with jax.set_mesh(mesh):
            args = place(mesh, (x[0], w), (P(None, "k"), P("k")))
            dot = functools.partial(jaxgpu.einsum, "mk,kn->mn", out_sharding=P(unreduced={"k"}))
            total = jax.jit(lambda *args: jax.sharding.reshard(dot(*args), P()))(*args)
            self.assert_close(total, harness.wide(x[0]) @ w, TOLERANCE)
            with self.assertRaisesRegex(ValueError, "no reduced or unreduced axes"):
                jax.eval_shape(lambda *args: jaxgpu.matmul(dot(*args), w.T), *args)

    def test_shardings_that_only_jit_is_told(self):
        op, mesh = OPS["gru"], mesh_of(AxisType.Auto, rows=4)
        shardings = NamedSharding(mesh, P("rows")), NamedSharding(mesh, P())
        train = jax.grad(op.loss, (0, 1))
        actual = self.run_in_place(train, op.draw(0), op.targets, in_shardings=shardings)
        self.assert_close(actual, every_op.gradient("gru"), TOLERANCE)

    def test_a_batch_that_does_not_divide(self):
        op, mesh = OPS["gru"], mesh_of(AxisType.Auto, rows=4)
        x, w = op.draw(0)
        y = jax.jit(lambda x, w: op.fn(x[:3], w))(*place(mesh, (x, w), (P("rows"), P())))
        self.assert_close(y, op.value(x[:3], w), TOLERANCE)

    def test_two_meshes_in_one_program(self):
        op = OPS["matmul"]
        x, w = op.draw(0)
        line, square = mesh_of(AxisType.Auto, rows=4), mesh_of(AxisType.Auto, a=2, b=2)
        y = jax.jit(op.fn)(place(line, x, P("rows")), place(square, w, P(None, "b")))
        self.assert_close(y, op.value(x, w), TOLERANCE)

    @harness.needs_extension
    def test_export_with_an_abstract_mesh(self):
        op, mesh = OPS["gru"], mesh_of(AxisType.Auto, rows=4)
        x, w = op.draw(0)
        like = jax.ShapeDtypeStruct(
            x.shape, x.dtype, sharding=NamedSharding(mesh.abstract_mesh, P("rows"))
        )
        options = {"platforms": ("cpu", "cuda"), "disabled_checks": jaxgpu.EXPORT_CHECKS}
        exported = jax.export.export(jax.jit(op.fn), **options)(like, w)
        y = exported.call(*place(mesh, (x, w), (P("rows"), P())))
        self.assert_close(y, op.value(x, w), TOLERANCE)

    @parameterized.parameters(((2, 3), 0), ((2, 3), 1), ((3, 4, 2), 1), ((5, 6), 1))
    def test_any_mesh_is_recognised(self, shape, axis):
        parts = np.indices(shape)[axis].ravel()
        primes, cuts = partition.best_cuts(parts.size, [("rows", parts)])
        coordinates = np.indices(primes).reshape(len(primes), -1)[list(cuts["rows"])]
        sizes = [primes[axis] for axis in cuts["rows"]]
        self.assert_equal(np.ravel_multi_index(tuple(coordinates), sizes), parts)


class ProcessesTest(harness.TestCase):
    @harness.needs_gpu
    def test_the_gpu_compiler_partitions_too(self):
        """For GPUs that JAX only pretends to have, so the values mean nothing."""
        done = subprocess.run(
            [sys.executable, "-c", ON_MOCK_GPUS],
            cwd=harness.ROOT / "tests",
            env=harness.with_our_path(),
            capture_output=True,
            text=True,
        )
        self.assertEqual(done.returncode, 0, done.stderr[-4000:])
        self.assertNotRegex(done.stdout, MOVES)
        for name in "lstm", "matmul", "conv2d", "slice_layer_norm":
            self.assertIn(OPS[name].targets[1], done.stdout)
        self.assertIn("all-reduce", done.stdout)

    def test_two_processes(self):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        command = [sys.executable, harness.ROOT / "tests/support/two_processes.py", str(port)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes = [subprocess.Popen([*command, str(rank)], **options) for rank in range(2)]
        for process in processes:
            self.addCleanup(process.kill)
        for process in processes:
            output, _ = process.communicate(timeout=300)
            self.assertEqual(process.returncode, 0, output[-4000:])
            self.assertEqual(output.count("agrees on 8 devices"), 12)


if __name__ == "__main__":
    absltest.main()
