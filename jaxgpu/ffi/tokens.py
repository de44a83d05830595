"""The token ops' custom calls. The sizes here repeat those in cc/tokens/problem.h and handler.cc.

Stored programs name these targets, so their meaning is fixed: a change that an old program would
notice needs a new name, beside the old one.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxgpu.ffi.call import Arrays, Shapes, custom_call
from jaxgpu.ffi.primitive import Avals
from jaxgpu.ffi.sizes import ceil_div

SLICE = "jaxgpu_slice_tokens_v1"
PADDING = "jaxgpu_padding_v1"
LAYER_NORM_FORWARD = "jaxgpu_layer_norm_forward_v1"
LAYER_NORM_BACKWARD = "jaxgpu_layer_norm_backward_v1"

MAX_SIZE = 2**31 - 2**16  # The limit on D, and on the number of tokens in an array.


@dataclasses.dataclass(frozen=True)
class Selection:
    """Picks `count` of each sequence's `tokens`. An `index` operand gives each its own start."""

    tokens: int
    count: int = 1
    start: int = 0
    step: int = 1


@dataclasses.dataclass(frozen=True)
class Concatenation:
    """Sequences that are padded to `tokens`, or lie end to end in `total` rows."""

    tokens: int
    total: int


def _attributes(rows: Selection | Concatenation) -> dict[str, Any]:
    return {name: np.int64(value) for name, value in vars(rows).items()}


def gather(
    rows: Selection | Concatenation, expand: bool, operands: Arrays, results: Shapes
) -> Arrays:
    target = SLICE if isinstance(rows, Selection) else PADDING
    attributes = _attributes(rows) | {"expand": expand}
    return custom_call(target, operands, results, attributes, gather_workspace_bytes(operands))


def gather_workspace_bytes(operands: Avals) -> int:
    """Room for an int32 offset where each sequence starts, and one where the last ends."""
    if "lengths" not in operands:
        return 0
    shape: tuple[int, int] = operands["lengths"].shape
    groups, batch = shape
    return 4 * groups * (batch + 1)


def layer_norm(rows: Selection, epsilon: float, operands: Arrays, results: Shapes) -> Arrays:
    attributes = _attributes(rows) | {"epsilon": np.float32(epsilon)}
    return custom_call(LAYER_NORM_FORWARD, operands, results, attributes)


def layer_norm_backward(
    rows: Selection, epsilon: float, operands: Arrays, results: Shapes
) -> Arrays:
    attributes = _attributes(rows) | {"epsilon": np.float32(epsilon)}
    read = {name: value for name, value in operands.items() if name != "bias"}
    has_sums = "d_scale" in results or "d_bias" in results
    workspace_bytes = backward_workspace_bytes(operands["d_y"].shape) if has_sums else 0
    return custom_call(LAYER_NORM_BACKWARD, read, results, attributes, workspace_bytes)


def backward_workspace_bytes(y_shape: tuple[int, ...]) -> int:
    """Room for each block's partial sums of d_scale and d_bias, in float32."""
    groups, batch, count, width = y_shape
    parts: int = jax.core.min_dim(ceil_div(batch * count, 4), 512)
    return 4 * groups * parts * 2 * width
