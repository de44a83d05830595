"""The product's CUDA program, its workspace and its planner. None of it needs a GPU."""

import functools
import math
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import harness
import jaxgpu
from jaxgpu.ffi import gemm, loader, schedules
from matmul_problem import KINDS, MODES, normal, train


def specs(*shapes, dtype="float32"):
    return [jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)) for shape in shapes]


@harness.needs_extension
class ProgramTest(harness.TestCase):
    def test_training_is_three_calls_and_no_transpose(self):
        data = specs((5, 70, 64), (64, 48), (5, 70, 48))
        self.assertLen(harness.custom_calls(train, *data)[gemm.MATMUL], 3)
        self.assertNotRegex(
            harness.lower_for_cuda(train, *data).as_text(), r"stablehlo\.(transp|dot)"
        )

    @parameterized.parameters(
        (lambda w, x: jax.vmap(functools.partial(jaxgpu.matmul, w))(x), (512, 512), (300, 512)),
        (jaxgpu.matmul, (512, 512), (40, 512, 64)),
        (jax.vmap(jaxgpu.matmul, (None, 0)), (2, 512, 512), (40, 2, 512, 64)),
    )
    def test_a_shared_operand_is_never_repeated(self, product, a_shape, b_shape):
        gradient = jax.grad(lambda a, b: jnp.sin(product(a, b)).sum(), (0, 1))
        text = harness.lower_for_cuda(gradient, *specs(a_shape, b_shape)).as_text()
        shapes = re.findall(r"tensor<([\dx]+)xf32>", text)
        largest = max(math.prod(map(int, shape.split("x"))) for shape in shapes)
        self.assertEqual(largest, max(math.prod(a_shape), math.prod(b_shape)))

    def test_sizes_that_the_kernels_lack(self):
        with self.assertRaisesRegex(ValueError, "matmul: .* must each be at most 2147418112"):
            harness.lower_for_cuda(jaxgpu.matmul, *specs((2**31,), (2**31,)))
        (k,) = jax.export.symbolic_shape("k")
        with self.assertRaisesRegex(ValueError, "matmul: the kernels need a K and an N that are"):
            jax.export.export(jax.jit(jaxgpu.matmul), platforms=["cuda"])(*specs((4, k), (k, 4)))

    def test_reference_has_no_custom_call_and_no_workspace(self):
        product = functools.partial(jaxgpu.matmul, implementation="jax")
        self.assertEmpty(harness.custom_calls(product, *specs((64, 64), (64, 64))))
        self.assertEqual(jaxgpu.workspace_bytes(product, *specs((64, 64), (64, 64))), 0)

    def test_a_cache_is_filled_without_control_flow(self):
        (w,) = normal((64, 48))
        fill, cache = lambda p: jaxgpu.prepare(w, cache=p), jaxgpu.Prepared.empty(w.shape, w.dtype)
        lines = harness.custom_calls(fill, cache)[gemm.PREPARE]
        self.assertEqual([line.count("output_operand_alias<") for line in lines], [1, 1])
        self.assertNotRegex(harness.lower_for_cuda(fill, cache).as_text(), r"stablehlo\.(case|if)")

    @parameterized.parameters(*KINDS)
    def test_python_and_the_handlers_agree_on_every_size(self, mode, dtype):
        def everything(a, b, d_c):
            p = jaxgpu.prepare(b, cache=jaxgpu.prepare(b, precision=mode))
            return train(a, b, d_c, precision=mode), jaxgpu.matmul(a, p)

        for m, n, k in (
            (1, 1, 1),
            (16, 24, 64),
            (49, 7, 1025),
            (5, 130, 4500),
            (40, 70, 17000),
            (9, 9, 0),
        ):
            harness.dry_run(everything, *normal((2, m, k), (2, k, n), (2, m, n), dtype=dtype))

    @parameterized.parameters(("highest", 131), ("tf32x3", 3000), ("bf16", 77))
    def test_one_byte_less_is_refused(self, mode, k):
        a, b = normal((5, k), (k, 130))
        needed = jaxgpu.workspace_bytes(functools.partial(jaxgpu.matmul, precision=mode), a, b)
        jax.clear_caches()  # The patch changes a lowering, which JAX remembers.
        self.addCleanup(jax.clear_caches)
        with (
            mock.patch.object(gemm.Product, "workspace_bytes", return_value=needed - 1),
            self.assertRaisesRegex(Exception, f"must hold {needed} bytes, got {needed - 1}"),
        ):
            harness.dry_run(functools.partial(jaxgpu.matmul, precision=mode), a, b)


class WorkspaceTest(harness.TestCase):
    def test_highest_needs_at_most_a_tenth_more_than_its_operands(self):
        for k in [*range(1, 200), *range(1020, 1100), 4099]:
            a, b = (gemm.Operand("highest", np.dtype("f4"), 1, n, k, True) for n in (33, 1000))
            product = gemm.Product(a, b, 1000, False, False, None, False)
            self.assertLessEqual(product.workspace_bytes(), 1.1 * 4 * 1033 * k, k)

    def test_aligned_16_bit_operands_need_none(self):
        data = specs((512, 256), (256, 128), (512, 128), dtype="float16")
        self.assertEqual(jaxgpu.workspace_bytes(train, *data), 0)

    def test_a_prepared_weight_needs_none(self):
        a, w = specs((16, 4096), (4096, 4096))
        p = jax.eval_shape(jaxgpu.prepare, w)
        self.assertLess(jaxgpu.workspace_bytes(jaxgpu.matmul, a, p), 1.1 * 4 * a.size)

    def test_sizes_are_64_bit(self):
        size = jaxgpu.workspace_bytes(jaxgpu.matmul, *specs((2**20, 4096), (4096, 4096)))
        self.assertBetween(size, 2**34, 1.1 * 2**34)


@harness.needs_extension
class PlannerTest(harness.TestCase):
    def plan(self, device=None, **changes):
        problem = {"mode": "highest", "batch": 1, "m": 4096, "n": 4096, "k": 4096}
        problem |= {
            "splits": 1,
            "result_itemsize": 4,
            "stages": 0,
            "portable": False,
            "gathers": False,
        }
        plans = loader.extension().gemm_plans(device or harness.card("H100"), **problem | changes)
        return schedules.cheapest(plans)

    @parameterized.parameters(*(mode for mode in MODES if mode != "ieee"))
    def test_every_allowed_depth_fits(self, mode):
        for stages in gemm.STAGES:
            plan = self.plan(mode=mode, stages=stages)
            self.assertEqual((plan.kernel, plan.stages), ("wgmma", stages))

    @parameterized.parameters(
        ("T4", {"highest", "fp16x3", "fp16"}),
        ("A100", {"highest", "fp16x3", "tf32x3", "tf32", "fp16", "bf16"}),
        ("L4", {"highest", "fp16x3", "tf32", "fp16", "bf16"}),
        ("RTX4090", {"tf32", "fp16", "bf16"}),
        ("RTX5090", {"tf32", "fp16", "bf16"}),
    )
    def test_other_gpus_take_the_tensor_cores_where_they_gain(self, name, modes):
        device = harness.card(name)
        for m in 1, 4096:  # The choice decides a row's bits.
            taken = {mode for mode in MODES if self.plan(device, mode=mode, m=m).kernel == "mma"}
            self.assertEqual(taken, modes)
        self.assertEqual(self.plan(device, splits=4).kernel, self.plan(device).kernel)

    def test_limits_are_obeyed(self):
        self.assertEqual(self.plan(portable=True).kernel, "mma")
        self.assertEqual(self.plan(mode="ieee").kernel, "fma")

    def test_a_short_sum_takes_short_steps(self):
        short, long = (self.plan(mode="ieee", m=2**22, n=3, k=k) for k in (3, 64))
        self.assertEqual((short.rows, long.rows), (256, 128))

    def test_tiles_shrink_to_fill_the_chip(self):
        plans = [self.plan(m=m, n=n) for m, n in ((4096, 4096), (1024, 1024), (16, 4096))]
        self.assertEqual([(p.rows, p.columns) for p in plans], [(128, 128), (128, 64), (64, 64)])


if __name__ == "__main__":
    absltest.main()
