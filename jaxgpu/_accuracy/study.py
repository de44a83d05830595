"""Measures each mode's error and speed on one pair of operands."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike
from numpy.typing import DTypeLike

import jaxgpu
from jaxgpu._accuracy.operands import Matrix
from jaxgpu._timing import by_the_clock


class Measurement(NamedTuple):
    mode: str
    m: int
    n: int
    k: int
    relative_error: float
    microseconds: float
    tflops: float


def oracle_dtype(dtype: DTypeLike) -> str:
    return np.result_type(dtype, np.float64).name


def relative_error(actual: ArrayLike, exact: np.ndarray) -> float:
    """The error of `actual` relative to `exact`, in the Frobenius norm."""
    error = float(np.linalg.norm(np.asarray(actual, oracle_dtype(exact.dtype)) - exact))
    size = float(np.linalg.norm(exact))
    return error / size if size else math.inf if error else 0.0


def measure(a: Matrix, b: Matrix, modes: Sequence[str]) -> list[Measurement]:
    (m, k), n = a.shape, b.shape[1]
    exact = a.astype(oracle_dtype(a.dtype)) @ b.astype(oracle_dtype(b.dtype))
    flops = (8 if np.iscomplexobj(exact) else 2) * m * n * k  # A complex term is four real ones.
    on_device = jax.device_put((a, b))
    measurements = []
    for mode in modes:
        matmul = jax.jit(functools.partial(jaxgpu.matmul, precision=mode))
        product = functools.partial(matmul, *on_device)
        error = relative_error(product(), exact)
        time = by_the_clock(product, runs=3, run_seconds=0.004)
        measurements.append(Measurement(mode, m, n, k, error, time, 1e-6 * flops / time))
    return measurements
