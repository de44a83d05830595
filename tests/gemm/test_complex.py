"""complex64 products, against NumPy in complex128."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import harness
import jaxgpu
import matmul_problem
from every_op import on_the_kernels
from jaxgpu._gemm.parts import right
from jaxgpu.ffi import gemm
from matmul_problem import MODES, tolerance


def normal(*shapes):
    real, imaginary = (matmul_problem.normal(*shapes, seed=seed) for seed in range(2))
    return [np.complex64(a + 1j * b) for a, b in zip(real, imaginary, strict=True)]


def parts(tree):
    return jax.tree.map(lambda z: np.stack([np.real(z), np.imag(z)]), tree)


def wide(*arrays):
    return [np.asarray(a, np.complex128) for a in arrays]


@harness.each_implementation
class ComplexTest(matmul_problem.TestCase):
    @parameterized.parameters(*MODES)
    def test_a_product_and_its_gradients(self, mode):
        a, b, d_c = normal((3, 20, 70), (70, 33), (3, 20, 33))
        c, back = jax.vjp(lambda a, b: self.matmul(a, b.conj(), mode), a, b)
        x, y, d = wide(a, b.conj(), d_c)
        expected = x @ y, (d @ y.T, np.einsum("smk,smn->kn", x, d).conj())
        self.assertEqual(c.dtype, np.complex64)
        self.assert_close(parts((c, back(d_c))), parts(expected), tolerance(mode))

    @parameterized.parameters(
        ((40,), (40,)),
        ((40,), (2, 40, 3)),
        ((2, 5, 40), (40,)),
        ((2, 1, 5, 9), (3, 9, 4)),
        ((0, 4), (4, 0)),
    )
    def test_the_shapes_of_numpy(self, a_shape, b_shape):
        a, b = normal(a_shape, b_shape)
        self.assert_close(parts(self.matmul(a, b)), parts(np.matmul(*wide(a, b))), 1.5e-6)

    def test_a_real_operand_is_promoted(self):
        a, b = normal((5, 40), (40, 6))
        with jax.numpy_dtype_promotion("standard"):
            actual = self.matmul(a.real, b), self.matmul(a, jaxgpu.prepare(b.real))
        expected = np.matmul(*wide(a.real, b)), np.matmul(*wide(a, b.real))
        self.assert_close(parts(actual), parts(expected), 1.5e-6)

    @parameterized.parameters(((64, 8),), ((64,),), ((2, 1, 64, 8),))
    def test_a_prepared_weight_keeps_the_bits(self, shape):
        a, w = normal((5, 64), shape)
        cache = jaxgpu.prepare(w, cache=jaxgpu.Prepared.empty(shape, "complex64"))
        kept = jaxgpu.prepare(2 * w, cache=cache)
        self.assert_same_bits(kept.w, w)
        for prepared in jaxgpu.prepare(w), cache, kept:
            self.assert_same_bits(self.matmul(a, prepared), self.matmul(a, w))
        self.assertTrue(np.isnan(self.matmul(a, cache.invalidate())).all())


class FormsTest(harness.TestCase):
    @parameterized.parameters(
        ("km,nk->mn", (30, 5), (7, 30)),
        ("bqd,bkd->bqk", (2, 5, 30), (2, 7, 30)),
        ("ijk,kjl->li", (3, 4, 9), (9, 4, 5)),
    )
    def test_any_arrangement_of_axes(self, subscripts, *shapes):
        def train(a, b):
            c, back = jax.vjp(functools.partial(jnp.einsum, subscripts), a, b)
            return c, back(c)

        a, b = normal(*shapes)
        (of_a, of_b), of_c = subscripts.split("->")[0].split(","), subscripts.split("->")[1]
        c = np.einsum(subscripts, *(wide_ones := wide(a, b)))
        d_a = np.einsum(f"{of_c},{of_b}->{of_a}", c, wide_ones[1])
        d_b = np.einsum(f"{of_c},{of_a}->{of_b}", c, wide_ones[0])
        self.assert_close(
            parts(jax.jit(on_the_kernels(train))(a, b)), parts((c, (d_a, d_b))), 1.5e-6
        )
        if harness.HAS_EXTENSION:
            forced = jaxgpu.with_precision(train, implementation="cuda")
            self.assertLen(harness.custom_calls(forced, a, b)[gemm.MATMUL], 3)

    @harness.needs_extension
    @parameterized.product(a=(0, 1), b=(0, 1))
    def test_the_real_matrices_are_made_without_transposing(self, a, b):
        def product(x, y):
            return jaxgpu.dot_general(x, y, (([a], [b]), ([], [])), implementation="cuda")

        text = harness.lower_for_cuda(product, *normal((64, 64), (64, 64))).as_text()
        self.assertNotRegex(text, r"stablehlo\.(transpose|concatenate|multiply)")

    def test_the_layout_of_b_and_that_no_part_leaks_into_another(self):
        b = np.complex64([[complex(1, np.inf), complex(np.nan, 2)]])
        expected = [[1, np.inf, np.nan, 2], [-np.inf, 1, -2, np.nan]]
        self.assert_equal(right(jnp.asarray(b)), expected)

    @parameterized.product(
        kind=(jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit),
        specs=((("a",), (None, "b")), (("a", "b"), ("b",))),
    )
    def test_on_a_mesh_and_under_vmap(self, kind, specs):
        mesh = jax.make_mesh((2, 2), ("a", "b"), (kind,) * 2, devices=jax.devices("cpu"))
        data = normal((4, 6), (6, 8))
        x, y = wide(*data)
        expected = x @ y, (x @ y @ y.T, x.T @ x @ y)
        out_sharding = jax.P("a") if kind == jax.sharding.AxisType.Explicit else None
        dot = functools.partial(jnp.einsum, "mk,kn->mn", out_sharding=out_sharding)

        def train(product, a, b):
            c, back = jax.vjp(product, a, b)
            return c, back(c)

        with jax.set_mesh(mesh):
            a, b = (jax.device_put(z, jax.P(*s)) for z, s in zip(data, specs, strict=True))
            for product in jaxgpu.matmul, jaxgpu.with_precision(dot, implementation="jax"):
                mapped = jax.vmap(functools.partial(train, product), (None, 0))
                actual = jax.tree.map(lambda z: z[0], jax.jit(mapped)(a, b[None]))
                self.assert_close(parts(actual), parts(expected), 1.5e-6)

    def test_what_has_no_kernel_is_refused(self):
        a, b = normal((2, 3), (3, 4))
        call = {"a": a, "b": b}
        narrow = call | {"preferred_element_type": np.float32}
        self.assert_bad_argument(TypeError, "must be complex64", jaxgpu.matmul, narrow)
        with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
            double = call | {"a": np.complex128(a)}
            self.assert_bad_argument(TypeError, "must be complex64", jaxgpu.matmul, double)
            self.assert_bad_argument(
                TypeError, "complex128", jaxgpu.matmul, call | {"a": np.ones((2, 3))}
            )
        image = {"x": np.ones((1, 2, 2, 3), "f"), "w": jaxgpu.prepare(b[None, None])}
        self.assert_bad_argument(TypeError, "complex64", jaxgpu.conv2d, image)


if __name__ == "__main__":
    absltest.main()
