"""The token ops in their canonical forms, which the reference and the kernels both implement.

Gathering is linear, and takes a padded array to a compact one. With `expand` it is the transpose:
x is the compact array, and y the padded one, zero in the rows that have no partner.

                     padded          compact         and
    a Selection      [B, S, D]       [B, n, D]       index? [B]
    a Concatenation  [G, B, S, D]    [G, total, D]   lengths [G, B]

LayerNorm takes x [G, B, S, D], scale and bias [G, D] and index? [G, B] to y [G, B, n, D]. Scale and
bias have one dtype: x's or float32, or for the reference alone float64.

The G groups are independent, and `vmap` makes them. Indices and lengths are int32, not yet clamped.
"""

import dataclasses
import math

import jax

from jaxgpu._checks import Implementation
from jaxgpu.ffi.call import Shapes
from jaxgpu.ffi.primitive import Avals
from jaxgpu.ffi.tokens import MAX_SIZE, Concatenation, Selection


@dataclasses.dataclass(frozen=True)
class Gather:
    op: str  # The public function, for messages.
    implementation: Implementation
    rows: Selection | Concatenation
    expand: bool = False


@dataclasses.dataclass(frozen=True)
class LayerNorm:
    op: str
    implementation: Implementation
    rows: Selection
    epsilon: float


def gather_shapes(operands: Avals, config: Gather) -> Shapes:
    x, rows = operands["x"], config.rows
    leading: tuple[int, ...]
    if isinstance(rows, Selection):
        leading = x.shape[0], rows.tokens if config.expand else rows.count
    elif config.expand:
        leading = *operands["lengths"].shape, rows.tokens
    else:
        leading = x.shape[0], rows.total
    return {"y": jax.ShapeDtypeStruct((*leading, x.shape[-1]), x.dtype)}


def layer_norm_shapes(operands: Avals, config: LayerNorm) -> Shapes:
    x = operands["x"]
    groups, batch, _, width = x.shape
    return {"y": jax.ShapeDtypeStruct((groups, batch, config.rows.count, width), x.dtype)}


def check_size(op: str, shape: tuple[int, ...]) -> None:
    """Tokens and columns are counted in 32 bits. The handler checks a size that is symbolic."""
    tokens, width = math.prod(shape[:-1]), shape[-1]
    if any(not jax.export.is_symbolic_dim(n) and n > MAX_SIZE for n in (tokens, width)):
        raise ValueError(
            f"{op}: the number of tokens and D must each be at most {MAX_SIZE}, got {tokens} and "
            f"{width}."
        )
