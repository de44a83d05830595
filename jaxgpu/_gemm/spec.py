"""The product in its canonical form, which the reference and the kernels both implement.

    a          [A, M, K], or [A, K, M] if transposed       c   [max(A, B), M, N]
    b          [B, K, N], or [B, N, K] if transposed
    prepared?  [B, bytes], b as the kernels read it
    ready?     [B], bool; where it is false, c is NaN

A and B are equal, or one of them is 1. a and b have one dtype, and so has c unless it is float32.

Preparing takes `w` [B, K, N] and gives `prepared`. With a cache it also takes `ready`, and
`old_prepared`, which it keeps where that is true. Given `old_kept` instead, it gives `kept`: w, or
old_kept where that was ready.
"""

import dataclasses

import jax
import numpy as np

from jaxgpu._checks import Implementation
from jaxgpu.ffi.call import Shapes
from jaxgpu.ffi.gemm import MAX_DIMENSION, Operand, Product
from jaxgpu.ffi.primitive import Avals


@dataclasses.dataclass(frozen=True)
class Config:
    op: str  # The public function, for messages.
    precision: str
    implementation: Implementation
    transpose_a: bool = False
    transpose_b: bool = False
    float32_result: bool = False  # Whether 16-bit operands give a float32 result.
    stages: int | None = None
    # If b is several matrices side by side, the N of one. It decides the order of the sums.
    split_columns: int | None = None


def product(operands: Avals, config: Config) -> Product:
    b = Operand.of(operands["b"], config.precision, k_major=config.transpose_b)
    return Product(
        a=Operand.of(operands["a"], config.precision, k_major=not config.transpose_a),
        b=b,
        split_columns=b.lines if config.split_columns is None else config.split_columns,
        is_prepared="prepared" in operands,
        float32_result=config.float32_result,
        stages=config.stages,
        portable=config.implementation == "portable",
    )


def side_by_side(config: Config, n: int) -> Config:
    """The config for a b made of several matrices of n columns. An earlier such n is kept."""
    is_first = config.split_columns is None
    return dataclasses.replace(config, split_columns=n) if is_first else config


def fills_no_tile(n: int) -> bool:
    """Whether matrices of n columns should lie side by side."""
    return not jax.export.is_symbolic_dim(n) and n < 64


def check_sizes(op: str, operand: Operand, *, is_a: bool = False) -> None:
    """Checks the limits on sizes that the kernels have and the reference does not."""
    if any(
        map(jax.export.is_symbolic_dim, [operand.depth] if is_a else [operand.depth, operand.lines])
    ):
        raise ValueError(
            f"{op}: the kernels need a K and an N that are known, got {operand.depth} and "
            f"{operand.lines}.\nIn the gradient of b, K is the number of rows of a."
        )
    for size in operand.matrices, operand.lines, operand.depth:
        if not jax.export.is_symbolic_dim(size) and size > MAX_DIMENSION:
            raise ValueError(
                f"{op}: K, N, the batch, and all the rows that share one b must each be at most "
                f"{MAX_DIMENSION}, got {size}."
            )


def weight(operands: Avals, config: Config) -> Operand:
    return Operand.of(operands["w"], config.precision, k_major=False)


def product_shapes(operands: Avals, config: Config) -> Shapes:
    return {"c": product(operands, config).result}


def prepared_shapes(operands: Avals, config: Config) -> Shapes:
    w = weight(operands, config)
    return {
        "prepared": jax.ShapeDtypeStruct((w.matrices, w.prepared_bytes()), np.uint8),
        "kept": jax.ShapeDtypeStruct(operands["w"].shape, w.dtype),
    }
