"""dot_general, einsum and conv_general_dilated, beside NumPy and beside lax in float64."""

import functools
import string

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import lax

import harness
import jaxgpu
from every_op import on_the_kernels
from fused import in_float64
from jaxgpu.ffi.conv import CONV2D
from jaxgpu.ffi.gemm import MATMUL
from matmul_problem import normal

NHWC = ("NHWC", "HWIO", "NHWC")


def train(fn, a, b):
    c, back = jax.vjp(fn, a, b)
    return c, back(jnp.cos(jnp.arange(c.size, dtype=c.dtype)).reshape(c.shape))


class TestCase(harness.TestCase):
    def check_beside_lax(self, name, a, b, target, **options):
        """On XLA, on the kernels, and on their reference, which reads the same canonical form."""
        ours, theirs = (functools.partial(getattr(m, name), **options) for m in (jaxgpu, lax))
        with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
            expected = jax.tree.map(np.asarray, train(theirs, harness.wide(a), harness.wide(b)))
        for implementation in None, "cuda" if harness.ON_GPU and target else "jax":
            own = functools.partial(ours, implementation=implementation)
            self.assert_close(jax.jit(functools.partial(train, own))(a, b), expected, 2e-6)
        self.assertIn("HIGHEST", harness.lower_for_cuda(ours, a, b).as_text())
        forced = functools.partial(ours, implementation="cuda")
        if not target:
            self.assertRaisesRegex(ValueError, "has no kernel for", jax.eval_shape, forced, a, b)
        elif harness.HAS_EXTENSION:
            self.assertIn(target, harness.custom_calls(forced, a, b))
            text = harness.lower_for_cuda(functools.partial(train, forced), a, b).as_text()
            self.assertNotRegex(text, r"hlo\.(dot|convolution)")


class DotTest(TestCase):
    @parameterized.parameters(*range(16))
    def test_random_dimension_numbers(self, seed):
        rng = np.random.default_rng(seed)
        letters = iter(string.ascii_lowercase)
        batch, summed, left, right = (
            [next(letters) for _ in range(rng.integers(3))] for _ in "bkmn"
        )
        sizes = {c: rng.integers(1, 12 if c in summed else 5) for c in string.ascii_lowercase}
        sides = [list(rng.permutation(batch + summed + own)) for own in (left, right)]
        numbers = [[[side.index(c) for c in axes] for side in sides] for axes in (summed, batch)]
        a, b = normal(*([sizes[c] for c in side] for side in sides))
        self.check_beside_lax("dot_general", a, b, MATMUL, dimension_numbers=numbers)

    @harness.needs_extension
    @parameterized.product(a=(0, 1), b=(0, 1))
    def test_matrices_are_read_where_they_lie(self, a, b):
        product = functools.partial(jaxgpu.dot_general, dimension_numbers=(([a], [b]), ([], [])))
        product = functools.partial(product, implementation="cuda")
        text = harness.lower_for_cuda(product, *normal((64, 64), (64, 64))).as_text()
        self.assertNotIn("stablehlo.transpose", text)

    @parameterized.parameters(
        ("bqhd,bkhd->bhqk", (2, 5, 3, 64), (2, 7, 3, 64)),
        ("ij,jk,kl", (3, 64), (64, 70), (70, 2)),
        ("...k,k", (2, 3, 50), (50,)),
        ("ii,ij->j", (60, 60), (60, 3)),
    )
    def test_einsum(self, subscripts, *shapes):
        operands = normal(*shapes)
        expected = np.einsum(subscripts, *map(harness.wide, operands))
        self.assert_close(jaxgpu.einsum(subscripts, *operands), expected, 1e-6)
        lines = jaxgpu.explain(functools.partial(jaxgpu.einsum, subscripts), *operands)
        self.assertLen(lines, len(operands) - 1)

    def test_precision_and_dtypes(self):
        a, one = np.float32([[1 + 3 * 2**-12]]), np.ones((1, 1), np.float32)
        dot = functools.partial(jaxgpu.dot_general, dimension_numbers=(([1], [0]), ([], [])))
        self.assert_equal(dot(a, one), a)
        self.assert_equal(dot(a, one, precision=lax.Precision.DEFAULT), [[1 + 2**-10]])
        self.assert_equal(jaxgpu.einsum("ij,jk", a, one, precision="tf32"), [[1 + 2**-10]])
        with jax.numpy_dtype_promotion("standard"):
            self.assertEqual(dot(a, one.astype(np.float16)).dtype, np.float32)
        terms = np.array([[256, 1]], jnp.bfloat16)
        self.assert_equal(dot(terms, np.ones_like(terms.T), preferred_element_type="f4"), [[257]])

    @parameterized.parameters((np.int32, 2**25 + 1), (np.complex64, 1 + 2**-20 + 2j))
    def test_other_dtypes_go_to_lax(self, dtype, value):
        a, b = np.full((2, 1), value, dtype), np.ones((1, 3), dtype)
        np.testing.assert_array_equal(jaxgpu.einsum("ij,jk", a, b), a @ b, strict=True)

    def test_no_kernel_takes_integers(self):
        with self.assertRaisesRegex(ValueError, "einsum: implementation='cuda' has no kernel"):
            jaxgpu.einsum("ij,jk", *np.ones((2, 3, 3), np.int32), implementation="cuda")

    def test_bad_arguments(self):
        a, b = normal((2, 3), (4, 5))
        call = {"lhs": a, "rhs": b, "dimension_numbers": (([1], [0]), ([], []))}
        self.assert_bad_argument(ValueError, "same shape", jaxgpu.dot_general, call)
        self.assert_bad_argument(TypeError, "rhs must be", jaxgpu.dot_general, call | {"rhs": "b"})
        self.assert_bad_argument(
            ValueError, "'best'", jaxgpu.dot_general, call | {"precision": "best"}
        )
        with self.assertRaisesRegex(ValueError, "^einsum: "):
            jaxgpu.einsum("ij,jk", a, b)


class ConvTest(TestCase):
    def check(self, x, w, target, window_strides=(1, 1), padding="SAME", **options):
        options |= {"window_strides": window_strides, "padding": padding}
        self.check_beside_lax("conv_general_dilated", *normal(x, w), target, **options)

    def test_the_default_layout(self):
        self.check((2, 3, 9, 8), (4, 3, 3, 2), CONV2D, (2, 1))

    def test_an_odd_layout(self):
        numbers = "WCNH", "OHIW", "CHWN"
        options = {"rhs_dilation": (1, 2), "lhs_dilation": (1, 1), "dimension_numbers": numbers}
        self.check((9, 3, 2, 8), (4, 2, 3, 3), CONV2D, (1, 2), [(1, -1), (0, 2)], **options)

    @parameterized.parameters("SAME_LOWER", "VALID", ([(3, 0)],))
    def test_one_spatial_axis(self, padding):
        options = {"rhs_dilation": (3,), "dimension_numbers": ("NWC", "WIO", "NWC")}
        self.check((2, 20, 8), (2, 8, 5), CONV2D, (2,), padding, **options)

    def test_groups(self):
        self.check(
            (2, 6, 6, 4), (3, 3, 2, 6), CONV2D, feature_group_count=2, dimension_numbers=NHWC
        )
        self.check((2, 4, 5, 5), (6, 4, 3, 3), CONV2D, batch_group_count=2)

    def test_a_filter_that_covers_the_image_is_a_product(self):
        self.check((2, 3, 5, 4), (3, 5, 4, 6), MATMUL, padding="VALID", dimension_numbers=NHWC)

    def test_four_spatial_axes_go_to_lax(self):
        with jax.default_device(jax.devices("cpu")[0]):  # For a GPU, XLA aborts as it compiles.
            self.check((1, 2, 3, 3, 3, 3), (3, 2, 2, 2, 2, 2), None, (1, 1, 1, 1))

    @parameterized.parameters(
        ((2, 4, 6, 5, 5), (6, 4, 3, 2, 3), (1, 1, 1), {}),
        ((2, 4, 7, 5, 4), (6, 2, 2, 2, 2), (2, 1, 2), {"feature_group_count": 2}),
        (
            (2, 3, 4, 4, 4),
            (2, 3, 3, 2, 2),
            (1, 2, 1),
            {"lhs_dilation": (2, 1, 2), "rhs_dilation": (2, 1, 1)},
        ),
        (
            (2, 5, 4, 4, 3),
            (2, 3, 2, 3, 4),
            (3, 1, 1),
            {"dimension_numbers": ("NDHWC", "DHWIO", "CWNHD")},
        ),
    )
    def test_three_spatial_axes(self, x, w, strides, options):
        convolve = functools.partial(
            lax.conv_general_dilated,
            window_strides=strides,
            padding=[(2, -1), (1, 1), (0, 1)],
            **options,
        )
        fn, arguments = functools.partial(train, convolve), normal(x, w)
        self.assert_close(jax.jit(on_the_kernels(fn))(*arguments), in_float64(fn, *arguments), 2e-6)
        if harness.HAS_EXTENSION:
            forced = jaxgpu.with_precision(fn, implementation="cuda")
            self.assertNotIn(
                "stablehlo.convolution", harness.lower_for_cuda(forced, *arguments).as_text()
            )

    @parameterized.parameters(*range(18))
    def test_random_transposed_and_three_dimensional_geometry(self, seed):
        rng = np.random.default_rng(seed)
        axes, groups = (1, 2, 3, 3, 2, 3)[seed % 6], int(rng.integers(1, 3))
        strides, spacing, dilation, taps = rng.integers(1, 4, (4, axes)).tolist()
        grouping = "batch_group_count" if seed % 4 == 3 else "feature_group_count"
        inputs, outputs = rng.permutation([2, 24]).tolist()  # So some have few channels.
        x = [2, inputs, *rng.integers(4, 7, axes)]
        x[grouping == "feature_group_count"] *= groups
        convolve = functools.partial(
            lax.conv_general_dilated,
            window_strides=strides,
            padding=[(int(rng.integers(-1, 4)), 4) for _ in range(axes)],
            lhs_dilation=spacing,
            rhs_dilation=dilation,
            **{grouping: groups},
        )
        fn = functools.partial(train, convolve)
        arguments = normal(x, (outputs * groups, inputs, *taps))
        self.assert_close(jax.jit(on_the_kernels(fn))(*arguments), in_float64(fn, *arguments), 2e-6)

    @harness.needs_extension
    def test_channels_last_volumes_are_not_transposed(self):
        numbers = "NDHWC", "DHWIO", "NDHWC"

        def convolve(x, w):
            options = {"dimension_numbers": numbers, "implementation": "cuda"}
            return jaxgpu.conv_general_dilated(x, w, (1, 1, 1), "SAME", **options)

        program = harness.lower_for_cuda(convolve, *normal((2, 6, 7, 7, 8), (3, 3, 3, 8, 8)))
        self.assertNotRegex(program.as_text(), r"stablehlo\.transpose.*7x7")

    @harness.needs_extension
    def test_a_transposed_convolution_to_few_channels_is_a_product(self):
        def convolve(x, w):
            options = {"lhs_dilation": (2, 2), "dimension_numbers": NHWC, "implementation": "cuda"}
            return jaxgpu.conv_general_dilated(x, w, (1, 1), [(2, 2)] * 2, **options)

        calls = harness.custom_calls(convolve, *normal((2, 8, 8, 64), (4, 4, 64, 3)))
        self.assertEqual(list(calls), [MATMUL])

    @parameterized.product(
        kind=(jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit),
        specs=((("a",), (None, None, None, None, "b")), (("a", "b"), ()), ((("a", "b"),), ())),
    )
    def test_three_spatial_axes_on_a_mesh(self, kind, specs):
        mesh = jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2, devices=jax.devices("cpu"))

        def fn(x, w, **options):
            options["dimension_numbers"] = "NDHWC", "DHWIO", "NDHWC"
            convolve = functools.partial(
                lax.conv_general_dilated, window_strides=(2, 1, 1), padding="SAME", **options
            )
            y, back = jax.vjp(convolve, x, w)
            return y, back(y)

        data = normal((4, 6, 4, 5, 4), (3, 2, 2, 4, 6))
        expected = in_float64(fn, *data)
        is_explicit = kind == jax.sharding.AxisType.Explicit
        with jax.set_mesh(mesh):
            data = [jax.device_put(a, jax.P(*s)) for a, s in zip(data, specs, strict=True)]
            own = functools.partial(fn, out_sharding=jax.P("a") if is_explicit else None)
            wrapped = jaxgpu.with_precision(own, implementation="jax")
            self.assert_close(jax.jit(wrapped)(*data), expected, 2e-6)

    @parameterized.parameters(*range(12))
    def test_random_geometry(self, seed):
        """Its gradients are further convolutions, whose strides and dilations change places."""
        rng = np.random.default_rng(seed)
        axes, groups = rng.integers(1, 3, 2).tolist()
        strides, spacing, dilation, taps = rng.integers(1, 4, (4, axes)).tolist()
        self.check(
            (2, 2 * groups, *rng.integers(7, 10, axes)),
            (3 * groups, 2, *np.add(taps, 1).tolist()),
            CONV2D,
            strides,
            [(int(rng.integers(-1, 4)), 4) for _ in range(axes)],
            lhs_dilation=spacing,
            rhs_dilation=dilation,
            feature_group_count=groups,
        )

    def test_a_filter_that_does_not_fit_gives_nothing(self):
        y = jaxgpu.conv_general_dilated(*normal((2, 3, 2, 2), (4, 3, 3, 3)), (1, 1), "VALID")
        self.assertEqual(y.shape, (2, 4, 0, 0))

    def test_bad_arguments(self):
        x, w = normal((2, 3, 5, 5), (4, 2, 3, 3))
        call = {"lhs": x, "rhs": w, "window_strides": (1, 1), "padding": "SAME"}
        self.assert_bad_argument(ValueError, "feature", jaxgpu.conv_general_dilated, call)


@harness.needs("flax")
class HookTest(harness.TestCase):
    def test_flax_layers_take_them(self):
        from flax import linen, nnx

        (x,), key = normal((2, 6, 6, 8)), jax.random.key(0)
        for layer in (
            linen.Dense(4, dot_general=jaxgpu.dot_general),
            linen.DenseGeneral((2, 3), axis=(1, 3), dot_general=jaxgpu.dot_general),
            linen.Conv(4, (3, 3), conv_general_dilated=jaxgpu.conv_general_dilated),
        ):
            self.assertLen(jaxgpu.explain(layer.apply, layer.init(key, x), x), 1)
        rngs = nnx.Rngs(0)
        for layer in (
            nnx.Linear(8, 4, dot_general=jaxgpu.dot_general, rngs=rngs),
            nnx.Einsum("nhwc,co->no", (8, 4), einsum_op=jaxgpu.einsum, rngs=rngs),
            nnx.Conv(8, 4, (3, 3), conv_general_dilated=jaxgpu.conv_general_dilated, rngs=rngs),
        ):
            self.assertLen(jaxgpu.explain(layer, x), 1)


if __name__ == "__main__":
    absltest.main()
