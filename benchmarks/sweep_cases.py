"""The shapes and the data that sweep.py times, and the oracle that checks them. All is NumPy."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

KINDS = ("normal", "nan", "bumps", "worst")  # Of data, which any shape can take.
WIDTH = 0.05  # Across [0, 1], a Gaussian of this width falls through all of float32's exponents.
SAMPLE = 4, 8, 8  # The most matrices, rows and columns that are checked.


class Problem(NamedTuple):
    """What one compiled program serves."""

    batch: int
    m: int
    n: int
    k: int
    layout: str = "mk,kn"  # Or "km,kn" or "mk,nk", which have a transposed operand.
    dtype: str = "float32"

    @property
    def sizes(self) -> dict[str, int]:
        return {"b": self.batch, "m": self.m, "n": self.n, "k": self.k}

    @property
    def axes(self) -> list[str]:
        """Of a, b and the result. Without a batch, one row or one column is a vector."""
        absent = [axis for axis in "bmn" if self.sizes[axis] == self.batch == 1]
        sides = *self.layout.split(","), "mn"
        return ["".join(axis for axis in "b" + side if axis not in absent) for side in sides]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(self.sizes[axis] for axis in side) for side in self.axes]

    @property
    def subscripts(self) -> str:
        return "{},{}->{}".format(*self.axes)


class Case(NamedTuple):
    name: str
    group: str
    problem: Problem
    data: str = "normal"  # One of KINDS, or for square matrices "kernel-1d" or "kernel-2d".
    same: bool = False  # Whether one array is both operands.


def named(dtype: str = "float32") -> list[Case]:
    def case(name: str, *sizes: int, data: str = "normal", layout: str = "mk,kn") -> Case:
        group, same = "thin" if data == "normal" else "data", layout != "mk,kn" or "kernel" in data
        return Case(name, group, Problem(*sizes, layout, dtype), data, same)

    def gram(power: int, n: int, data: str) -> Case:
        name = f"a.T @ a, a of [2^{power}, {n}]"
        return case(name, 1, n, n, 2**power, data=data, layout="km,kn")

    return [
        case("two vectors of 2^24", 1, 1, 1, 2**24),
        case("2^20 products of 3x3", 2**20, 3, 3, 3),
        case("2^16 products of 16x16", 2**16, 16, 16, 16),
        case("1024 products of 128x128", 1024, 128, 128, 128),
        case("[8192, 8192] @ vector", 1, 8192, 1, 8192),
        case("[2^22, 3] @ [3, 3]", 1, 2**22, 3, 3),
        case("[2^20, 1, 64] @ [2^20, 64, 1]", 2**20, 1, 1, 64),
        gram(19, 64, "normal"),
        case("[16, 4096] @ [4096, 4096]", 1, 16, 4096, 4096),
        case("vector @ [8192, 8192]", 1, 1, 8192, 8192),
        case("[2^20, 64] @ [64, 64]", 1, 2**20, 64, 64),
        *(gram(*size, data) for size in ((19, 64), (17, 256)) for data in ("bumps", "nan")),
        case("[4096, 4096] times itself", 1, 4096, 4096, 4096, data="kernel-1d"),
        case("[4096, 4096] times itself", 1, 4096, 4096, 4096, data="kernel-2d"),
        case("[4096, 4096] @ [4096, 4096]", 1, 4096, 4096, 4096, data="worst"),
        case("[16, 4096] @ [4096, 4096]", 1, 16, 4096, 4096, data="worst"),
        case("[128, 2^18] @ [2^18, 128]", 1, 128, 128, 2**18, data="worst"),
    ]


# The range of the batch, M, N and K in each family of shapes, as powers of two.
FAMILIES = {
    "any": ((0, 10), (0, 16), (0, 16), (0, 16)),
    "vector": ((0, 0), (0, 20), (0, 0), (0, 24)),
    "tiny batched": ((6, 22), (0, 6), (0, 6), (0, 7)),
    "thin": ((0, 0), (12, 24), (0, 7), (0, 8)),
    "long K": ((0, 0), (0, 9), (0, 9), (13, 24)),
    "few rows": ((0, 0), (0, 6), (8, 15), (8, 14)),
    "large": ((0, 0), (8, 14), (8, 14), (6, 14)),
}


def at_random(count: int, seed: int, dtype: str = "float32") -> list[Case]:
    """`count` shapes, from each family in turn, each with every kind of data."""
    rng = np.random.default_rng(seed)

    def size(least: int, most: int) -> int:
        """Spread evenly on a log scale. Most are round, as in real programs."""
        n = 2 ** rng.uniform(least, most)
        unit = 2 ** max(int(math.log2(n)) - 1, 0) if rng.random() < 0.8 else 1
        return round(n / unit) * unit

    def problems(family: str) -> Iterator[Problem]:
        while True:
            batch, m, n, k = (size(*powers) for powers in FAMILIES[family])
            if family in ("vector", "thin") and rng.random() < 0.4:
                m, n = n, m
            layouts = [layout for layout, x in (("km,kn", m), ("mk,nk", n)) if min(x, k) > 1]
            layout = str(rng.choice(layouts)) if layouts and rng.random() < 0.36 else "mk,kn"
            values = batch * m * k, batch * k * n, batch * m * n
            if max(values) <= 2**26 and sum(values) >= 2**18 and batch * m * n * k <= 1e11:
                yield Problem(batch, m, n, k, layout, dtype)

    cases: list[Case] = []
    for family in itertools.islice(itertools.cycle(FAMILIES), count):
        problem = next(problems(family))
        name = "`{}`, {} by {}".format(problem.subscripts, *map(list, problem.shapes))
        cases += [Case(name, family, problem, data) for data in KINDS]
    return cases


@functools.cache
def _pool(distribution: str, side: int, dtype: str) -> np.ndarray:
    """Values to repeat, which is quicker than drawing more. Each side has its own prime period."""
    rng, shape = np.random.default_rng(side), (2, (1048573, 1048583)[side])
    x, y = rng.standard_normal(shape) if distribution == "normal" else rng.uniform(-1, 1, shape)
    return (x + 1j * y if dtype == "complex64" else x).astype(dtype)


def _gaussian(squared_distances: np.ndarray, dtype: str) -> np.ndarray:
    squared_distances *= -0.5 / WIDTH**2
    values = np.exp(squared_distances, out=squared_distances)
    return values * (0.6 + 0.8j) if dtype == "complex64" else values.astype(dtype, copy=False)


def _by_k(problem: Problem, side: int, x: np.ndarray) -> np.ndarray:
    """A view of an operand as [batch, M or N, K]."""
    axes = problem.layout.split(",")[side]
    x = x.reshape(problem.batch, *(problem.sizes[axis] for axis in axes))
    return x.swapaxes(1, 2) if axes[0] == "k" else x


def _operand(case: Case, side: int) -> np.ndarray:
    problem, rng = case.problem, np.random.default_rng(0)
    shape, k, dtype = problem.shapes[side], problem.k, problem.dtype
    if case.data == "bumps":  # K points, seen by a bump for each row of a and each column of b.
        points = rng.random((problem.batch, 1, k), np.float32)
        centres = np.linspace(0, 1, problem.sizes["mn"[side]], dtype=np.float32)
        distances = np.empty(shape, np.float32)
        np.subtract(points, centres[:, None], out=_by_k(problem, side, distances))
        return _gaussian(np.square(distances, out=distances), dtype)
    if case.data in ("kernel-1d", "kernel-2d"):
        x, y = rng.random((2, k), np.float32)
        coordinates = [np.sort(x)] if case.data == "kernel-1d" else [x, y]
        return _gaussian(sum((c[:, None] - c) ** 2 for c in coordinates), dtype)

    x = np.resize(_pool("uniform" if case.data == "worst" else "normal", side, dtype), shape)
    if case.data == "nan" and side == 0:
        _by_k(problem, side, x)[problem.batch // 2, problem.m // 2, k // 2] = np.nan
    # Each row of a has one huge value that meets only zeros, so "highest" must redo every result.
    # With K = 1 there is no other value for it to dwarf, and the data stays uniform.
    if case.data == "worst" and k > 1:
        huge = 2.0**15 if dtype == "float16" else 2.0**45
        _by_k(problem, side, x)[..., 0] = (huge, 0)[side]
    return x


def operands(case: Case) -> tuple[np.ndarray, np.ndarray]:
    a = _operand(case, 0)
    return a, a if case.same else _operand(case, 1)


def sample(problem: Problem) -> list[np.ndarray]:
    """The matrices, rows and columns to check: the first, the last, the NaN's and a few others."""
    rng = np.random.default_rng(0)
    return [
        np.unique([0, size // 2, size - 1, *rng.integers(size, size=most - 3)])
        for size, most in zip(problem[:3], SAMPLE, strict=True)
    ]


def oracle(problem: Problem, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sampled results in double precision, and the error that each may have."""
    matrices, *lines = sample(problem)
    wide = np.complex128 if problem.dtype == "complex64" else np.float64
    exact = magnitude = np.zeros(())
    for start in range(0, problem.k, 2**16):
        x, y = (
            _by_k(problem, side, z)[matrices[:, None], lines[side], start : start + 2**16]
            for side, z in enumerate((a, b))
        )
        x, y = x.astype(wide), y.astype(wide)
        exact = exact + np.einsum("bmk,bnk->bmn", x, y)
        magnitude = magnitude + np.einsum("bmk,bnk->bmn", abs(x), abs(y))

    # Each of a complex result's two parts is a real sum of 2K terms.
    terms, parts = (2 * problem.k, math.sqrt(2)) if wide is np.complex128 else (problem.k, 1)
    bound = parts * ((terms + 16) * 2.0**-24 * magnitude + terms * 2.0**-126)
    if (info := jnp.finfo(problem.dtype)).bits == 16:  # The sum is truncated, and then rounded.
        bound = 2 * bound + float(info.eps) * (abs(exact) / 2 + float(info.tiny))
    return exact, bound


def error_over_bound(actual: np.ndarray, exact: np.ndarray, bound: np.ndarray) -> float:
    """The largest. It is above 1 if a result is wrong, and inf if a NaN is missing or extra."""
    largest = float(jnp.finfo(actual.dtype).max)
    actual, is_nan = actual.astype(exact.dtype), np.isnan(exact)
    if (np.isnan(actual) != is_nan).any():
        return math.inf
    overflowed = np.isinf(actual) & (np.sign(actual.real) * exact.real + bound > largest)
    return float(np.max(abs(actual - exact) / bound, where=~is_nan & ~overflowed, initial=0))
