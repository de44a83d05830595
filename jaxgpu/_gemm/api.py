"""The public matrix product."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxgpu import _checks, _precision
from jaxgpu._checks import Implementation
from jaxgpu._gemm import broadcast, parts, prepared, spec
from jaxgpu._gemm.prepared import Prepared
from jaxgpu._precision import PrecisionLike
from jaxgpu.ffi.call import Arrays
from jaxgpu.ffi.gemm import STAGES


def matmul(
    a: ArrayLike,
    b: ArrayLike | Prepared,
    *,
    precision: PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    stages: int | None = None,
    implementation: Implementation = None,
) -> jax.Array:
    """`a @ b`, by default with float32's accuracy on tensor cores.

    With the kernels, a row's bits do not depend on the other rows, `stages`, `prepare` or the run.

    >>> matmul(jnp.ones((2, 3, 64)), jnp.ones((64, 5))).shape
    (2, 3, 5)

    Args:
        a: [*batch, M, K] or [K].
        b: [*batch, K, N] or [K], or a `Prepared` of it. Batch axes broadcast, as in `jnp.matmul`.
        precision: How float32 and complex64 operands are multiplied: "highest", "ieee", "tf32x3",
            "fp16x3", "tf32", "fp16" or "bf16". None means a prepared `b`'s own mode, or else
            follows `jax.default_matmul_precision`, or else is "highest". 16-bit operands are always
            multiplied as they are, with float32 sums.
        preferred_element_type: The result's dtype. By default that of the promoted operands.
        stages: The depth of the kernel's pipeline, from 2 to 6. None lets the planner choose.
        implementation: None for the best on the device, "cuda" for the kernels or an error,
            "portable" for those that need no Hopper instruction, "jax" for the reference.
    """
    op = "matmul"
    if isinstance(a, Prepared):
        raise ValueError(f"{op}: only b may be a Prepared, got one for a. Pass a.w instead.")
    operands = {"a": _checks.factor(op, "a", a)}
    if isinstance(b, Prepared):
        mode = prepared.check(op, "b", b, precision)
        operands |= {"b": jnp.asarray(b.w), "prepared": b.packed, "ready": b.ready}
    else:
        mode = _precision.resolve(op, precision, default="highest")
        operands["b"] = _checks.factor(op, "b", b)
    _check_shapes(op, operands["a"].shape, operands["b"].shape)
    if stages is not None and not (_checks.is_integer(stages) and stages in STAGES):
        raise ValueError(
            f"{op}: stages must be from {STAGES[0]} to {STAGES[-1]}, or None, got {stages!r}."
            + _checks.static_hint(stages)
        )

    if parts.is_complex(operands["a"]) or parts.is_complex(operands["b"]):
        dtype = result_dtype = _complex_dtype(op, operands, preferred_element_type)
    else:
        factors = operands["a"], operands["b"]
        dtype, result_dtype = _checks.promoted(op, *factors, preferred_element_type)
    if operands["b"].dtype != dtype:  # It was packed in another type.
        operands.pop("prepared", None)

    config = spec.Config(
        op,
        mode,
        _checks.implementation(op, implementation, dtype),
        float32_result=dtype.itemsize == 2 and result_dtype != dtype,
        stages=None if stages is None else int(stages),
    )
    c: jax.Array = broadcast.matmul(operands, dtype, result_dtype, config)
    return c


def _complex_dtype(op: str, operands: Arrays, asked: DTypeLike | None) -> np.dtype[Any]:
    a, b = operands["a"], operands["b"]
    if not _checks.is_complex64(jnp.result_type(a, b)):
        raise TypeError(f"{op}: {a.dtype} times {b.dtype} needs complex128, which no kernel takes.")
    if asked is not None and not _checks.is_complex64(asked):
        raise TypeError(
            f"{op}: a complex product's preferred_element_type must be complex64, got {asked!r}."
        )
    return _checks.COMPLEX


def _check_shapes(op: str, a: tuple[int, ...], b: tuple[int, ...]) -> None:
    got = f"got a of shape {a} and b of shape {b}."
    if not a or not b:
        raise ValueError(f"{op}: a and b must each have at least one axis, {got}")
    if a[-1] != b[-2:][0]:
        hint = "\nIf b is [N, K], pass b.mT." if a[-1] == b[-1] else ""
        raise ValueError(f"{op}: a [..., M, K] and b [..., K, N] must have one K, {got}{hint}")
    try:
        jnp.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"{op}: the batch axes must broadcast, {got}") from None
