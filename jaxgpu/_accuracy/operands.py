"""Operands for the study: random ones, or the user's own."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Matrix: TypeAlias = NDArray[np.float32 | np.complex64]
_Draw: TypeAlias = Callable[[np.random.Generator, tuple[int, int]], Matrix]

DTYPES = ("float32", "complex64")


class InputError(Exception):
    """Something that the user can put right. The message says what, in one line."""


def _positive(rng: np.random.Generator, shape: tuple[int, int]) -> Matrix:
    return rng.random(shape, np.float32)


def _uniform(rng: np.random.Generator, shape: tuple[int, int]) -> Matrix:
    return rng.uniform(-1, 1, shape).astype(np.float32)


def _normal(rng: np.random.Generator, shape: tuple[int, int]) -> Matrix:
    return rng.standard_normal(shape, np.float32)


def _lognormal(rng: np.random.Generator, shape: tuple[int, int]) -> Matrix:
    return np.copysign(np.exp(2 * _normal(rng, shape)), _normal(rng, shape))


def _softmax(rng: np.random.Generator, shape: tuple[int, int]) -> Matrix:
    weights: Matrix = np.exp(8 * _normal(rng, shape))
    weights /= weights.sum(axis=1, keepdims=True)
    return weights


# name: (how a is drawn, how b is)
DISTRIBUTIONS: dict[str, tuple[_Draw, _Draw]] = {
    "uniform": (_uniform, _uniform),  # On [-1, 1].
    "positive": (_positive, _positive),  # Uniform on [0, 1).
    "normal": (_normal, _normal),
    "lognormal": (_lognormal, _lognormal),  # Sigma 2, with random signs.
    "softmax": (_softmax, _normal),  # Sharp attention weights, times values.
}


def draw(
    distribution: str, m: int, n: int, k: int, seed: int = 0, dtype: str = "float32"
) -> tuple[Matrix, Matrix]:
    """Random [M, K] and [K, N] operands. A complex value's two parts are drawn independently."""
    rng = np.random.default_rng(seed)
    draw_a, draw_b = DISTRIBUTIONS[distribution]
    a, b = draw_a(rng, (m, k)), draw_b(rng, (k, n))
    if dtype == "complex64":
        i = np.complex64(1j)
        return a + i * draw_a(rng, (m, k)), b + i * draw_b(rng, (k, n))
    return a, b


def load(a_path: Path, b_path: Path) -> tuple[Matrix, Matrix]:
    """Reads two .npy matrices. If either is complex, both are taken as complex64."""
    a, b = _load(a_path), _load(b_path)
    if a.shape[1] != b.shape[0]:
        raise InputError(
            f"the operands must be [M, K] and [K, N], but {a_path} is {a.shape} and {b_path} is "
            f"{b.shape}"
        )
    dtype = np.result_type(a, b)
    return a.astype(dtype, copy=False), b.astype(dtype, copy=False)


def _load(path: Path) -> Matrix:
    try:
        with path.open("rb") as file:
            if file.read(6) != np.lib.format.MAGIC_PREFIX:
                raise InputError(f"{path} is not a .npy file; write one with numpy.save")
            file.seek(0)
            array = np.lib.format.read_array(file, allow_pickle=False)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except InputError:
        raise
    except Exception as error:  # A damaged header can fail in any of NumPy's parsers.
        raise InputError(f"cannot read {path}: {' '.join(str(error).split())}") from None

    if array.dtype == "V2":
        raise InputError(f"{path} holds 2-byte values of no known type. Save bfloat16 as float32")
    if array.dtype.kind not in "fiuc":
        raise InputError(f"{path} must hold real or complex numbers, got {array.dtype}")
    if array.ndim != 2 or array.size == 0:
        raise InputError(f"{path} must be a matrix that is not empty, got shape {array.shape}")
    dtype = np.complex64 if array.dtype.kind == "c" else np.float32
    with np.errstate(over="ignore"):
        matrix: Matrix = np.ascontiguousarray(array, dtype)
    if not np.isfinite(matrix).all():
        raise InputError(f"{path} has inf, NaN or values beyond float32, so no error is defined")
    return matrix
