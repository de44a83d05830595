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
    in_place: Mapping[str, str] | None = None,
) -> Arrays:
    """Calls a handler. The workspace is one more result, which XLA allocates and nobody reads.

    `in_place` maps operands to the results that are the same buffers.
    """
    buffers = dict(results)
    if workspace_bytes:
        buffers["workspace"] = jax.ShapeDtypeStruct((workspace_bytes,), np.uint8)
    aliases = {
        list(operands).index(operand): list(buffers).index(result)
        for operand, result in (in_place or {}).items()
    }
    call = jax.ffi.ffi_call(target, list(buffers.values()), input_output_aliases=aliases)
    outputs = call(
        *operands.values(), operands=" ".join(operands), results=" ".join(buffers), **attributes
    )
    return dict(zip(results, outputs, strict=False))
