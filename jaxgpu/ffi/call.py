"""A custom call with named buffers: the Python side of cc/common/call.h."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

Arrays: TypeAlias = dict[str, jax.Array]
Shapes: TypeAlias = dict[str, jax.ShapeDtypeStruct]


def custom_call(
    target: str,
    operands: Arrays,
    results: Shapes,
    attributes: Mapping[str, Any],
    workspace_bytes: int = 0,
) -> Arrays:
    """Calls a handler. The workspace is one more result, which XLA allocates and nobody reads."""
    buffers = dict(results)
    if workspace_bytes:
        buffers["workspace"] = jax.ShapeDtypeStruct((workspace_bytes,), np.uint8)
    call = jax.ffi.ffi_call(target, list(buffers.values()))
    outputs = call(
        *operands.values(), operands=" ".join(operands), results=" ".join(buffers), **attributes
    )
    return dict(zip(results, outputs, strict=False))
