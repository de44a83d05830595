"""Kinds of fault that other libraries' products have shipped, each with its right answer."""

import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized

import harness
import matmul_problem
from matmul_problem import ACCURATE, KINDS, exact, normal

LARGEST = np.finfo(np.float32).max


def padded(a, b, k):
    """The same product with zeros up to this K, since a short one may take another kernel."""
    a, b = np.float32(a), np.float32(b)
    return np.pad(a, [(0, 0), (0, k - len(b))]), np.pad(b, [(0, k - len(b)), (0, 0)])


@harness.each_implementation
class FaultTest(matmul_problem.TestCase):
    @parameterized.product(mode=ACCURATE, k=(1, 64))
    def test_inf_stays_inf(self, mode, k):
        self.assert_equal(self.matmul(*padded([[np.inf], [3]], [[1]], k), mode), [[np.inf], [3]])

    @parameterized.product(mode=ACCURATE, n=(20, 140, 300))  # Thin; few to redo in a tile; many.
    def test_inf_and_nan_propagate_as_in_ieee(self, mode, n):
        a, b = normal((140, 96), (96, n))
        clean = np.asarray(self.matmul(a, b, mode))
        a[3, 5], a[135, 0], a[135, 1], b[5, 2] = np.inf, -np.inf, np.inf, 0
        a[137, 9] = np.nan
        c, expected = np.asarray(self.matmul(a, b, mode)), exact(a, b)
        self.assert_equal(c[[3, 135, 137]], expected[[3, 135, 137]])
        untouched = np.ix_(np.setdiff1d(range(140), [3, 135, 137]), np.setdiff1d(range(n), [2]))
        self.assert_same_bits(c[untouched], clean[untouched])

    @parameterized.product(k=(1, 64))
    def test_tf32_rounds_and_does_not_truncate(self, k):
        for a, b in ([[1 + 3 * 2**-12]], [[1]]), ([[1]], [[1 + 3 * 2**-12]]):
            self.skip_if_by_fma(*padded(a, b, k), "tf32")
            self.assert_equal(self.matmul(*padded(a, b, k), "tf32"), [[1 + 2**-10]])

    @parameterized.parameters(1, 64)
    def test_tf32_takes_a_tie_to_the_even_side(self, k):
        ties = np.float32([[1 + 2**-11], [1 + 3 * 2**-11], [-1 - 2**-11], [2 - 2**-11], [np.nan]])
        rounded = [[1], [1 + 2**-9], [-1], [2], [np.nan]]
        self.skip_if_by_fma(*padded(ties, [[1]], k), "tf32")
        self.assert_equal(self.matmul(*padded(ties, [[1]], k), "tf32"), rounded)
        self.assert_equal(self.matmul(*padded([[1]], ties.T, k), "tf32").T, rounded)

    def test_tf32_at_the_ends_of_its_range(self):
        unit = 2.0**-136  # Of its subnormals.
        values = [np.inf, -np.inf, LARGEST, -LARGEST, 2.0**127 * (2 - 2**-11 - 2**-23)]
        rounded = [np.inf, -np.inf, np.inf, -np.inf, 2.0**127 * (2 - 2**-10)]
        a, b = padded(np.float32(values)[:, None], [[1]], 64)
        self.skip_if_by_fma(a, b, "tf32")
        self.assert_equal(self.matmul(a, b, "tf32")[:, 0], rounded)
        if self.uses_kernels:  # XLA may flush subnormals.
            a, b = padded(unit * np.array([[0.5], [0.75], [1.5], [2.5]]), [[2.0**100]], 64)
            self.assert_equal(self.matmul(a, b, "tf32")[:, 0], 2.0**-36 * np.array([0, 1, 2, 2]))

    @parameterized.parameters("highest", "tf32x3", "fp16x3")
    def test_long_sums_do_not_stay_in_the_tensor_core(self, mode):
        rng = np.random.default_rng(0)
        a, b = rng.random((32, 65536), np.float32), rng.random((65536, 72), np.float32)
        self.skip_if_by_fma(a, b, mode)
        error, fma_error = (
            harness.relative_error(self.matmul(a, b, m), exact(a, b)) for m in (mode, "ieee")
        )
        self.assertLessEqual(error, min(fma_error, 5e-7) if self.uses_kernels else fma_error)

    @parameterized.parameters(*KINDS)
    def test_k_is_zero(self, mode, dtype):
        a, b = normal((3, 2, 0), (3, 0, 3), dtype=dtype)
        self.assert_equal(self.matmul(a, b, mode), np.zeros((3, 2, 3)))

    @parameterized.parameters(*KINDS[:-1])
    def test_odd_row_lengths(self, mode, dtype):
        c = self.matmul(np.ones((3, 511), dtype), np.ones((511, 1953), dtype), mode)
        self.assert_equal(c, np.full((3, 1953), 511))

    def test_partial_sums_are_not_stored_narrow(self):
        a = np.zeros((1, 8192), jnp.bfloat16)
        a[0, [0, 1, -1]] = 256, 1, -256
        self.assert_equal(self.matmul(a, np.ones((8192, 8), jnp.bfloat16)), np.ones((1, 8)))

    @parameterized.product(mode=ACCURATE, k=(1, 64))
    def test_large_finite_values(self, mode, k):
        c = self.matmul(*padded([[LARGEST]], [[0.5, 1]], k), mode)
        self.assert_equal(c, [[LARGEST / 2, LARGEST]])

    @parameterized.product(mode=("highest", "ieee", "tf32x3"), k=(2, 64))
    def test_scaling_does_not_lose_small_values(self, mode, k):
        a, b = padded([[2.0**60, 2.0**-60]], [[2.0**-60], [2.0**60]], k)
        self.assert_equal(self.matmul(a, b, mode), [[2]])

    def test_ieee_times_identity_is_exact(self):
        (x,) = normal((70, 130))
        self.assert_same_bits(self.matmul(x, np.eye(130, dtype=np.float32), "ieee"), x)


if __name__ == "__main__":
    absltest.main()
