"""Which products go to the kernels, that the rest lose nothing on XLA, and `explain`."""

import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import harness
import jaxgpu
from every_op import like
from jaxgpu.ffi.conv import CONV2D
from jaxgpu.ffi.gemm import MATMUL
from matmul_problem import normal

LARGE = like(4096, 4096)
ON_XLA = "^(dot_general product|conv_general_dilated convolution): XLA, because "


def conv(x, w, stride=1):
    numbers = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, w, (stride, stride), "SAME", dimension_numbers=numbers)


def conv3d(x, w):
    numbers = "NDHWC", "DHWIO", "NDHWC"
    return lax.conv_general_dilated(x, w, (1, 1, 1), "SAME", dimension_numbers=numbers)


def on_an_h100(fn, *args, **options):
    return jaxgpu.explain(jaxgpu.with_precision(fn, **options), *args, gpu="H100")


def operations(fn, *args):
    """Those of the CUDA program, without their names."""
    text = harness.lower_for_cuda(fn, *args).as_text()
    return sorted(re.sub(r"%\w+", "", op) for op in re.findall(r"stablehlo\..*", text))


class RoutingTest(harness.TestCase):
    @parameterized.parameters(
        (jnp.matmul, (2**24,), (2**24,)),
        (jnp.matmul, (8192, 8192), (8192,)),
        (jnp.matmul, (16, 4096), (4096, 4096)),
        (jnp.matmul, (64, 2**19), (2**19, 64)),
        (jnp.matmul, (2**22, 3), (3, 3)),
        (jnp.matmul, (2**16, 16, 16), (2**16, 16, 16)),
        (jnp.matmul, (256, 256), (256, 256)),
        (functools.partial(jnp.einsum, "nd,nd->n"), (2**20, 64), (2**20, 64)),
        (conv, (1, 2048, 2048, 1), (3, 3, 1, 1)),
    )
    def test_what_is_left_to_xla_is_the_program_of_plain_jax(self, fn, *shapes):
        def training(fn):
            return jax.value_and_grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1))

        args = [like(*shape) for shape in shapes]
        self.assertRegex(*on_an_h100(fn, *args), ON_XLA + "the kernels would not gain")
        wrapped = operations(training(jaxgpu.with_precision(fn)), *args)
        with jax.default_matmul_precision("highest"):
            self.assertEqual(wrapped, operations(training(fn), *args))

    @harness.needs_extension
    @parameterized.parameters(
        (jnp.matmul, MATMUL, (4096, 4096), (4096, 4096)),
        (jnp.matmul, MATMUL, (16, 1024, 1024), (16, 1024, 1024)),
        (conv, CONV2D, (64, 14, 14, 256), (3, 3, 256, 256)),
        (functools.partial(conv, stride=2), CONV2D, (256, 28, 28, 256), (3, 3, 256, 512)),
    )
    def test_large_products_and_their_gradients_take_the_kernels(self, fn, target, *shapes):
        def training(fn):
            return jax.grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1))

        args = [like(*shape) for shape in shapes]
        for train in training(jaxgpu.with_precision(fn)), jaxgpu.with_precision(training(fn)):
            text = harness.lower_for_cuda(train, *args).as_text()
            self.assertIn(target, text)
            self.assertNotRegex(text, r"hlo\.(dot|convolution)")
            self.assertGreater(jaxgpu.workspace_bytes(train, *args), 0)

    @harness.needs_extension
    def test_complex_products_are_routed_by_their_size(self):
        large, small = (jax.ShapeDtypeStruct((n, n), np.complex64) for n in (2048, 128))
        self.assertIn("wgmma kernel", *on_an_h100(jnp.matmul, large, large))
        self.assertRegex(*on_an_h100(jnp.matmul, small, small), ON_XLA + "the kernels would not")
        lines = jaxgpu.explain(jaxgpu.with_precision(jnp.matmul), large, large, gpu="RTX4090")
        self.assertIn("tensor cores take longer", *lines)

    @harness.needs_extension
    def test_volumes_are_routed_by_their_size(self):
        large = like(2, 48, 48, 48, 64), like(3, 3, 3, 64, 64)
        self.assertIn("wgmma kernel", *on_an_h100(conv3d, *large))
        small = like(1, 8, 8, 8, 4), like(3, 3, 3, 4, 4)
        self.assertRegex(*on_an_h100(conv3d, *small), ON_XLA + "the kernels would not")

    @harness.needs_extension
    def test_the_choice_is_made_after_vmap(self):
        one_row = jaxgpu.with_precision(jnp.matmul)
        self.assertEmpty(harness.custom_calls(one_row, like(4096), LARGE))
        self.assertIn(MATMUL, harness.custom_calls(jax.vmap(one_row, (0, None)), LARGE, LARGE))

    @harness.needs_extension
    def test_the_choice_allows_for_sharding(self):
        mesh = jax.sharding.Mesh(jax.devices("cpu"), ("rows",))
        fn, a = jaxgpu.with_precision(jnp.matmul), like(896, 896)
        self.assertIn(MATMUL, harness.custom_calls(fn, a, a))
        cut = jax.ShapeDtypeStruct(
            a.shape, a.dtype, sharding=jax.NamedSharding(mesh, jax.P("rows"))
        )
        self.assertEmpty(harness.custom_calls(fn, cut, a))

    def test_no_gain_is_possible(self):
        half = jax.ShapeDtypeStruct(LARGE.shape, jnp.bfloat16)
        self.assertRegex(*on_an_h100(jnp.matmul, half, half), ON_XLA)
        self.assertRegex(*on_an_h100(jnp.matmul, LARGE, LARGE, precision="ieee"), ON_XLA)

    @parameterized.parameters(
        ("T4", ON_XLA),
        ("RTX3090", ON_XLA + "the RTX3090's tensor cores take longer"),
        ("rtx4090", ON_XLA + "the RTX4090's tensor cores take longer"),
        ("RTX5090", ON_XLA + "the RTX5090's tensor cores take longer"),
        ("A100", "highest on the mma.sync kernel"),
    )
    @harness.needs_extension
    def test_three_products_must_beat_the_cards_fma(self, gpu, expected):
        fn = jaxgpu.with_precision(jnp.matmul)
        self.assertRegex(*jaxgpu.explain(fn, LARGE, LARGE, gpu=gpu), expected)

    def test_symbolic_sizes_can_be_exported(self):
        (n,) = jax.export.symbolic_shape("n")
        scores = jax.jit(jax.grad(lambda x: jaxgpu.einsum("qd,kd->qk", x, x).sum()))
        exported = jax.export.export(scores, platforms=("cpu", "cuda"))(like(n, 8))
        (x,) = normal((5, 8))
        self.assert_close(exported.call(x), np.tile(2 * harness.wide(x).sum(0), (5, 1)), 1e-6)


class AccuracyTest(harness.TestCase):
    """These shapes all go to XLA."""

    SHAPES = ((64,), (64,)), ((8, 64), (64,)), ((8, 64), (64, 8)), ((9, 2, 4), (9, 4, 2))

    @parameterized.product(shapes=SHAPES, mode=("tf32", "fp16", "bf16"))
    def test_the_rounding_modes_still_round(self, shapes, mode):
        a, b = np.full(shapes[0], 1 + 2**-12, np.float32), np.ones(shapes[1], np.float32)
        product = jax.jit(jaxgpu.with_precision(jnp.matmul, mode))(a, b)
        self.assert_equal(product, np.full(product.shape, a.shape[-1]))

    @parameterized.parameters(*SHAPES, ((2, 4), (4, 2)), ((64, 2, 512), (64, 512, 2)))
    def test_sums_of_float16_terms_are_float32(self, *shapes):
        """No term fits in float16."""
        a, b = (np.full(shape, 300, np.float16) for shape in shapes)
        a[..., 1::2] *= -1
        product = jax.jit(jaxgpu.with_precision(jnp.matmul))(a, b)
        self.assert_equal(product, np.zeros(product.shape))

    def test_the_gradients_of_fp16_keep_their_range(self):
        fn, one = jaxgpu.with_precision(jnp.matmul, "fp16"), np.ones((1, 1), np.float32)
        self.assert_equal(jax.vjp(fn, one, one)[1](one * 2**40), [one * 2**40] * 2)

    def test_a_narrow_result_narrows_no_operand(self):
        a, b = np.float32([[257, -256]]), np.ones((2, 2), jnp.bfloat16)
        dot = functools.partial(lax.dot, preferred_element_type=jnp.bfloat16)
        self.assert_equal(jaxgpu.with_precision(dot)(a, b), [[1, 1]])


def here():
    return f"test_routing.py:{inspect.currentframe().f_back.f_lineno}"


class ExplainTest(harness.TestCase):
    def check_lines(self, fn, *args, expected):
        lines = jaxgpu.explain(fn, *args)
        self.assertEqual([re.search(r"\w+\.py:\d+$", line)[0] for line in lines], expected)

    @harness.needs_extension
    def test_a_line_has_the_kernel_the_shapes_and_the_source(self):
        lines, where = on_an_h100(lambda a, b: a @ b @ b[0], LARGE, LARGE), here()
        self.assertStartsWith(lines[0], "dot_general product: highest on the wgmma kernel")
        self.assertRegex(lines[0], rf"; float32\[4096,4096\], float32\[4096,4096\] at .*{where}$")
        self.assertRegex(lines[1], rf"{ON_XLA}.*; float32\[4096,4096\], float32\[4096\] at")
        (line,) = jaxgpu.explain(jaxgpu.matmul, LARGE, LARGE, gpu="a100")
        self.assertStartsWith(line, "matmul product: highest on the mma.sync kernel; a float32[")

    def test_each_call_of_a_cached_function_has_its_own_line(self):
        places = []

        def fn(x):
            x = jnp.einsum("ij,jk", x, x), places.append(here())
            x = jnp.einsum("ij,jk", x[0], x[0]), places.append(here())
            x = jaxgpu.matmul(x[0], x[0]), places.append(here())
            x = jaxgpu.matmul(x[0], x[0]), places.append(here())
            x = jaxgpu.einsum("ij,jk", x[0], x[0]), places.append(here())
            x = jaxgpu.einsum("ij,jk", x[0], x[0]), places.append(here())
            return x[0]

        self.check_lines(jaxgpu.with_precision(fn), like(3, 3), expected=places)

    def test_a_gradient_has_the_line_of_its_product(self):
        square, where = jax.jit(lambda x, _: (x @ x, None)), here()
        fn = jaxgpu.with_precision(lambda x: lax.scan(square, x, length=2)[0].sum())
        self.check_lines(jax.grad(fn), like(3, 3), expected=[where] * 3)

    @harness.needs("flax")
    def test_the_line_is_the_users_and_not_the_frameworks(self):
        from flax import linen as nn

        layer, x = nn.Dense(2, use_bias=False), np.ones((1, 2), np.float32)
        apply, where = lambda v: layer.apply(v, x), here()
        variables = layer.init(jax.random.key(0), x)
        self.check_lines(jaxgpu.with_precision(apply), variables, expected=[where])

    def test_with_no_line_of_the_users_inside_it_is_the_line_that_asked(self):
        lines, where = jaxgpu.explain(jaxgpu.with_precision(jnp.dot), LARGE, LARGE), here()
        self.assertEndsWith(*lines, where)

    def test_python_numbers_stay_as_they_are(self):
        def fn(x, rows, scale):
            return x.reshape(rows, -1) @ x[:2] if scale > 0 else x

        self.assertLen(jaxgpu.explain(jaxgpu.with_precision(fn), like(6), 3, 0.5), 1)
        self.assertEqual(jaxgpu.workspace_bytes(fn, like(6), 3, 0.5), 0)

    def test_reasons(self):
        ints = jax.ShapeDtypeStruct((2, 2), np.int32)
        self.assertIn("no kernel takes int32 times int32", *on_an_h100(jnp.dot, ints, ints))
        self.assertIn("nothing to multiply", *on_an_h100(jnp.dot, like(2, 0), like(0, 2)))
        reference = on_an_h100(jnp.dot, LARGE, LARGE, implementation="jax")
        self.assertIn("reference on XLA, because implementation='jax'", *reference)
        ragged = on_an_h100(lax.ragged_dot, like(4, 2), like(2, 2, 2), np.int32([2, 2]))
        self.assertIn("no kernel takes ragged products", *ragged)
        with jax.default_device(jax.devices("cpu")[0]):
            for fn in jaxgpu.matmul, jaxgpu.with_precision(jnp.dot):
                self.assertIn("no NVIDIA GPU", *jaxgpu.explain(fn, LARGE, LARGE))

    def test_an_unknown_card(self):
        with self.assertRaisesRegex(ValueError, "explain: gpu must be one of 'T4', .*'H900'"):
            jaxgpu.explain(jnp.dot, LARGE, LARGE, gpu="H900")


if __name__ == "__main__":
    absltest.main()
