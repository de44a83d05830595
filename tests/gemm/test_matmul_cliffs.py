"""The paths for shapes and data off the easy one: thin products, few rows, and vast lines."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import harness
import jaxgpu
import matmul_problem
from jaxgpu.ffi import loader, schedules
from matmul_problem import KINDS, MODES, exact, normal

LAYOUTS = "bmk,bkn", "bkm,bkn", "bmk,bnk", "bkm,bnk"


def integers(*shapes, dtype="float32"):
    """Every mode multiplies and adds these exactly, so one term too few or too many shows."""
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(jnp.dtype(dtype)) for shape in shapes]


def gaussian(rows, columns):
    return np.exp(-0.5 * ((rows[:, None] - columns) / 0.06) ** 2).astype(np.float32)


class TestCase(matmul_problem.TestCase):
    def laid_out(self, layout, a, b, mode=None):
        """The product of [B, M, K] and [B, K, N], each stored as the layout says."""
        a, b = a.mT if layout[1] == "k" else a, b.mT if layout[-1] == "k" else b
        options = {"precision": mode, "implementation": self.implementation or "jax"}
        return jax.jit(functools.partial(jaxgpu.einsum, f"{layout}->bmn", **options))(a, b)


@harness.each_implementation
class ThinTest(TestCase):
    @parameterized.parameters(
        (1, 1, 1, 2**20 + 3),
        (1, 3, 2, 40000),
        (3, 1, 1, 17000),
        (700, 1, 1, 2100),
        (1, 64, 64, 20000),
        (1, 70, 130, 70000),
        (1, 70, 128, 17000),
        (1, 900, 1, 3000),
        (5000, 3, 3, 3),
        (333, 16, 16, 16),
        (1, 70001, 3, 3),
    )
    def test_every_term_is_added_once(self, batch, m, n, k):
        a, b = integers((batch, m, k), (batch, k, n))
        self.assert_equal(self.matmul(a, b), exact(a, b))

    @parameterized.product(kind=KINDS, shapes=[((40, 3, 9), (40, 9, 2)), ((8, 2**18), (2**18, 8))])
    def test_every_mode(self, kind, shapes):
        a, b = normal(*shapes, dtype=kind[1])
        error = harness.relative_error(self.matmul(a, b, kind[0]), exact(a, b))
        tolerance = matmul_problem.tolerance(*kind)
        least = 0 if kind[0] in matmul_problem.ACCURATE else tolerance / 3  # The others must round.
        self.assertBetween(error, least, (1.3 if self.uses_kernels else 8) * tolerance)

    @parameterized.product(mode=("highest", "ieee", "tf32x3"), n=(8, 136))
    def test_inf_and_nan_in_a_long_sum(self, mode, n):
        a, b = integers((70, 20000), (20000, n))
        a[3, 5], a[40, 19999], a[41, 100], a[41, 15000] = np.nan, np.inf, np.inf, -np.inf
        self.assert_equal(self.matmul(a, b, mode), exact(a, b))


@harness.needs_gpu
class KernelTest(TestCase):
    implementation = "cuda"

    def tilings(self, fn):
        """Its result with each tiling of the FMA kernel."""
        device = loader.query(jax.devices()[0])
        for tiling in itertools.count():
            try:
                with schedules.forced("gemm", device, lambda plan, t=tiling: plan.tiling == t):
                    yield fn()
            except LookupError:
                return

    @parameterized.parameters(
        (LAYOUTS[0], 70, 5, 6, 37),
        (LAYOUTS[1], 1, 131, 36, 4700),
        (LAYOUTS[2], 9, 18, 3, 2050),
        (LAYOUTS[3], 2, 3, 64, 2600),
    )
    def test_every_tiling_gives_the_same_bits(self, layout, batch, m, n, k):
        a, b = normal((batch, m, k), (batch, k, n))
        a[0, 0], b[0, :, 0] = -1e-30, 1e-30  # Its sum underflows to a zero with a sign.
        first = self.matmul(a, b)
        self.assert_close(first, exact(a, b), 1e-6)
        results = list(self.tilings(lambda: np.asarray(self.laid_out(layout, a, b))))
        self.assertGreater(len(results), 10)
        self.assert_same_bits(results, [first] * len(results))

    def test_short_ieee_is_a_plain_loop(self):
        a, b = (np.float32(np.float16(x)) for x in normal((5, 2047), (2047, 3)))  # Exact terms.
        total = np.zeros((5, 3), np.float32)
        for k in range(2047):
            total += a[:, k, None] * b[k]
        self.assert_same_bits(self.matmul(a, b, "ieee"), total)

    @parameterized.parameters((1, 1100), (3, 300))
    def test_vectors_side_by_side_are_made_in_bands(self, batch, m):
        a, b = normal((batch, m, 16384), (2000, batch, 16384, 1))
        product = jax.vmap(self.matmul, (None, 0))
        self.assertLess(jaxgpu.workspace_bytes(product, a, b), 1.01 * 2**27)
        self.assert_same_bits(product(a, b)[1999], self.matmul(a, b[1999]))

    @parameterized.product(
        mode=[mode for mode in MODES if mode != "ieee"],
        problem=[
            (LAYOUTS[0], 3, 16, 136, 200),
            (LAYOUTS[1], 1, 17, 131, 1101),
            (LAYOUTS[2], 2, 32, 130, 4499),
            (LAYOUTS[3], 1, 2, 160, 20000),
        ],
    )
    def test_few_rows_have_the_bits_of_many(self, mode, problem):
        layout, batch, m, n, k = problem
        a, b = normal((batch, 70, k), (batch, k, n))
        b *= np.float32(2.0) ** np.random.default_rng(0).integers(-9, 9, n).astype(np.float32)
        a[0, 1, 0], b[0, 0] = (2.0**40 if mode != "fp16" else 1), 0
        few = self.laid_out(layout, a[:, :m], b, mode)
        self.assert_same_bits(few, self.matmul(a, b, mode)[:, :m])

    @parameterized.product(layout=LAYOUTS, sizes=((1100, 1500, 1501), (40, 130, 17000)))
    def test_a_gaussian_kernel_keeps_the_bound(self, layout, sizes):
        rows, columns, points = (np.random.default_rng(n).random(n) for n in sizes)
        a, b = gaussian(rows, points), gaussian(points, columns)
        c, expected = harness.wide(self.laid_out(layout, a[None], b[None])[0]), exact(a, b)
        self.assertLess(expected.min(), 1e-20 * expected.max())
        self.assertLess(np.abs(c / expected - 1).max(), 4e-6)

    def test_vast_lines_beside_others(self):
        rng = np.random.default_rng(0)
        rows, columns, points = (rng.random(n) for n in (700, 1400, 1600))
        a, b = gaussian(rows, points), gaussian(points, columns)
        all_vast = np.asarray(self.matmul(a, b))
        a[1::3], b[:, 700::2] = normal(a[1::3].shape, b[:, 700::2].shape)
        a[2], a[5, 7], b[7, :900] = 0, 2.0**45, 0
        c = np.asarray(self.matmul(a, b))
        self.assert_within_bound(c, a, b)
        self.assert_same_bits(c[::3, :7], self.matmul(a[::3], b)[:, :7])
        self.assert_same_bits(c[::3, 901::2], all_vast[::3, 901::2])
        self.assert_same_bits(self.matmul(a[:9], b), c[:9])
        self.assert_same_bits(self.matmul(a, jaxgpu.prepare(b)), c)

    def test_vast_lines_keep_their_subnormals_and_largest_values(self):
        a, b = np.zeros((3, 2048), np.float32), np.zeros((2048, 1024), np.float32)
        a[:, 0], b[1], a[:, 2], b[2] = 2.0**22, 2.0**22, 1e-44, 2.0**22 - 1
        a[2, 3:], b[3:, 9], b[3] = 2.0**23 - 1, 2.0**23 - 1, 1e-30
        self.assert_within_bound(self.matmul(a, b), a, b)
        self.assertTrue(np.isnan(self.matmul(a, jaxgpu.prepare(b).invalidate(True))).all())


class PortableKernelTest(KernelTest):
    implementation = "portable"
    test_every_tiling_gives_the_same_bits = None  # Their source is the same.
    test_vectors_side_by_side_are_made_in_bands = None


@harness.needs_extension
class ChoiceTest(harness.TestCase):
    def sizes(self, m, n, k):
        return [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((m, k), (k, n))]

    @parameterized.parameters((1, 10**6, True), (64, 999, True), (128, 128, True), (65, 129, False))
    def test_only_n_and_k_make_a_product_thin(self, n, k, is_thin):
        for m, card in itertools.product((1, 33, 5000), ("T4", "H100")):
            (line,) = jaxgpu.explain(jaxgpu.matmul, *self.sizes(m, n, k), gpu=card)
            self.assertEqual("since it is thin" in line, is_thin, line)

    @parameterized.parameters(*MODES)
    def test_few_rows_need_no_copy_of_the_weight(self, mode):
        product = functools.partial(jaxgpu.matmul, precision=mode)
        self.assertLess(jaxgpu.workspace_bytes(product, *self.sizes(16, 4096, 4096)), 2**20)


if __name__ == "__main__":
    absltest.main()
