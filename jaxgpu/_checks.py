"""Argument checks that all ops share. Each error names the op, the rule and what arrived."""

import inspect
import math
import warnings
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, TypeGuard, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

Implementation: TypeAlias = Literal["cuda", "portable", "jax"] | None

FLOATS = tuple(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64)))
COMPLEX = np.dtype(np.complex64)

T = TypeVar("T")

_BETWEEN_CALLER_AND_OP = ("jaxgpu", "jax", "flax", "equinox", "contextlib")


def warn(op: str, message: str) -> None:
    """Warns at the caller's own line, however many layers and frameworks lie between."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").split(".")[0] in _BETWEEN_CALLER_AND_OP:
        frame, level = frame.f_back, level + 1
    warnings.warn(f"{op}: {message}", stacklevel=level)


def one_of(op: str, name: str, value: T, choices: Sequence[object]) -> T:
    if not isinstance(value, str | None) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"{op}: {name} must be one of {listed}, got {value!r}.")
    return value


def flag(op: str, name: str, value: object) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise ValueError(f"{op}: {name} must be a Python bool, got {value!r}.{static_hint(value)}")
    return bool(value)


def function(op: str, name: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{op}: {name} must be a function, got {type(value).__name__}.")


def is_integer(value: object) -> TypeGuard[int]:
    """Whether `value` is a Python or NumPy integer. A bool does not count."""
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def size(op: str, name: str, value: object, least: int) -> int:
    if jax.export.is_symbolic_dim(cast(int, value)):
        return cast(int, value)
    if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, jax.core.Tracer):
        value = value.item() if value.ndim == 0 else value  # Such as lengths.sum().
    if not is_integer(value) or value < least:
        raise ValueError(
            f"{op}: {name} must be an integer of at least {least}, got {value!r}."
            + static_hint(value)
        )
    return int(value)


def real(value: object) -> float:
    """`value`, if it is a number known while tracing. Otherwise NaN, which fails range checks."""
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        value = value.item() if value.ndim == 0 and not isinstance(value, jax.core.Tracer) else None
    return value if isinstance(value, int | float) and not isinstance(value, bool) else math.nan


def static_hint(value: object) -> str:
    traced = isinstance(value, jax.core.Tracer)
    return " It shapes the program, so under jit it must be static." if traced else ""


def known_implementation(op: str, value: Implementation) -> None:
    one_of(op, "implementation", value, (None, "cuda", "portable", "jax"))


def implementation(op: str, value: Implementation, dtype: np.dtype[Any]) -> Implementation:
    """The implementation to use: float64 has only the reference."""
    known_implementation(op, value)
    if dtype != np.float64:
        return value
    if value in ("cuda", "portable"):
        raise ValueError(
            f"{op}: implementation={value!r} needs float16, bfloat16 or float32 data, got float64."
        )
    return "jax"


def array(op: str, name: str, value: object) -> jax.Array | np.ndarray:
    """`value` as an array, left on the host and in its own dtype if it is not yet JAX's."""
    if isinstance(value, jax.Array):
        return value
    try:
        if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
            return jnp.asarray(value)
        converted = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{op}: {name} must be an array: {error}") from None
    if converted.dtype.kind in "OSU":
        raise TypeError(f"{op}: {name} must be an array of numbers, got {type(value).__name__}.")
    return converted


def float_dtype(op: str, name: str, dtype: object) -> None:
    if not isinstance(dtype, np.dtype) or dtype not in FLOATS:
        raise TypeError(f"{op}: {name} must be float16, bfloat16, float32 or float64, got {dtype}.")


def _named_dtype(value: Any) -> np.dtype[Any] | None:
    try:
        return None if value is None else np.dtype(value)
    except TypeError:
        return None


def requested_dtype(op: str, name: str, value: Any) -> np.dtype[Any]:
    """The float dtype that an argument names."""
    dtype = _named_dtype(value)
    float_dtype(op, name, repr(value) if dtype is None else dtype)
    return np.dtype(dtype)


def is_complex64(value: Any) -> bool:
    """Whether `value` names a dtype that JAX holds as complex64."""
    dtype = _named_dtype(value)
    return (
        dtype is not None and dtype.kind == "c" and jax.dtypes.canonicalize_dtype(dtype) == COMPLEX
    )


def floats(op: str, name: str, value: object) -> jax.Array:
    converted = array(op, name, value)
    float_dtype(op, name, converted.dtype)
    return converted if isinstance(converted, jax.Array) else jnp.asarray(converted)


def factor(op: str, name: str, value: object) -> jax.Array:
    """An operand of a matrix product, which may also be complex64."""
    converted = array(op, name, value)
    if not jnp.issubdtype(converted.dtype, jnp.complexfloating):
        return floats(op, name, converted)
    if not is_complex64(converted.dtype):
        raise TypeError(f"{op}: a complex {name} must be complex64, got {converted.dtype}.")
    return jnp.asarray(converted)


def as_dtype(value: jax.Array | np.ndarray, dtype: DTypeLike) -> jax.Array:
    """Casts only if needed: outside jit, even a no-op cast costs at least as much as a small op."""
    if isinstance(value, jax.Array) and value.dtype == dtype:
        return value
    return jnp.asarray(value.astype(dtype))


def promoted(
    op: str, a: jax.Array, b: jax.Array, preferred_element_type: object
) -> tuple[np.dtype[Any], np.dtype[Any]]:
    """The dtype in which two operands are multiplied, and that of the result."""
    dtype = jnp.result_type(a, b)
    if preferred_element_type is None:
        return dtype, dtype
    asked = requested_dtype(op, "preferred_element_type", preferred_element_type)
    result = np.dtype(jax.dtypes.canonicalize_dtype(asked))
    return result if result == np.float64 else dtype, result


def shape(
    op: str,
    name: str,
    value: jax.Array | np.ndarray,
    axes: str,
    expected: tuple[int, ...],
    hint: str = "",
) -> None:
    """Checks that `value` has the expected shape. `axes` names it in the error, as "[H, 4*H]"."""
    if value.shape != expected:
        message = f"{op}: {name} must be {axes} = {expected}, got {value.shape}."
        raise ValueError(f"{message}\n{hint}" if hint else message)


def integers(op: str, name: str, value: object, batch: tuple[int, ...]) -> jax.Array:
    """An int32 for each sequence, clamped first so that narrowing cannot wrap it around."""
    given = array(op, name, value)
    if given.size == 0:  # An empty list has no dtype of its own.
        given = given.astype(np.int32)
    if not jnp.issubdtype(given.dtype, jnp.integer):
        raise TypeError(f"{op}: {name} must be integers, got {given.dtype}.")
    shape(op, name, given, "[*batch]", batch)
    if not np.can_cast(given.dtype, np.int32):
        given = given.clip(max(jnp.iinfo(given.dtype).min, -(2**31)), 2**31 - 1)
    return as_dtype(given, np.int32)
