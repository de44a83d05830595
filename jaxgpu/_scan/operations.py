"""The primitives that a cell may have, by kind."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxgpu._scan.loop import Equation, is_float

# Each has a function in cc/scan/device/math.cuh, with this name and a trailing underscore. The
# number is roughly how many instructions it takes.
ELEMENTWISE = {
    **dict.fromkeys(("abs", "add", "and", "mul", "neg", "not", "or", "sub", "xor"), 1),
    **dict.fromkeys(("eq", "ge", "gt", "is_finite", "le", "lt", "ne", "select_n"), 1),
    **dict.fromkeys(("bitcast_convert_type", "convert_element_type", "ceil", "floor"), 1),
    **dict.fromkeys(("max", "min", "shift_left", "shift_right_arithmetic"), 2),
    **dict.fromkeys(("clamp", "reduce_precision", "round", "shift_right_logical", "sign"), 3),
    **dict.fromkeys(("div", "exp2", "logistic", "rsqrt"), 5),
    **dict.fromkeys(("exp", "sqrt"), 8),
    **dict.fromkeys(("atan", "cbrt", "erf", "expm1", "log", "log1p", "tanh"), 20),
    **dict.fromkeys(("acos", "asin", "atan2", "cos", "cosh", "erf_inv", "sin", "sinh"), 30),
    **dict.fromkeys(("acosh", "asinh", "atanh", "erfc", "lgamma", "pow", "rem", "tan"), 50),
}
# These have a quicker form, for results that are meant to have 16 bits.
COARSE = {"exp", "tanh"}
# Operations that only the compiler adds. They round a float32 to a 16-bit type, and hold the result
# as float32.
NARROWING = {"bfloat16": "round_to_bfloat16", "float16": "round_to_float16"}
# An argmax is a maximum of pairs: a value, and what breaks a tie. Complex numbers order like that.
RANKED = np.dtype(np.complex64)
SUMS = "add", "add_any"
REGROUPING = {"broadcast_in_dim", "concatenate", "pad", "reshape", "rev", "slice", "transpose"}
# Each reduction, with the elementwise operation that it repeats.
REDUCTIONS = {
    "argmax": "max",
    "reduce_and": "and",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_or": "or",
    "reduce_prod": "mul",
    "reduce_sum": "add",
}
# The primitives that read the whole of a fixed array: weights, or a table.
PRODUCT, LOOK_UP = "dot_general", "jaxgpu_look_up"

DTYPES = tuple(map(np.dtype, (np.float32, np.float16, jnp.bfloat16, np.int32, np.uint32, np.bool)))


def is_elementwise(equation: Equation) -> bool:
    name, values = equation.name, (*equation.operands, *equation.results)
    if name == "bitcast_convert_type":
        return all(value.dtype.itemsize == 4 for value in values)
    if name == "reduce_precision":  # Fewer bits of exponent would have to overflow and flush.
        bits = jnp.finfo(equation.result.dtype).nexp
        return bool(equation.params["exponent_bits"] >= bits)
    return name in ELEMENTWISE or name in SUMS


def has_known_dtypes(equation: Equation) -> bool:
    return all(value.dtype in DTYPES for value in (*equation.operands, *equation.results))


def held_as(dtype: Any) -> np.dtype[Any]:
    """The type in which a kernel computes with such values."""
    return np.dtype(np.float32 if is_float(np.empty(0, dtype)) else dtype)


def identity(operation: str, dtype: np.dtype[Any]) -> Any:
    """The value that changes no result of a reduction."""
    if operation not in ("max", "min"):
        return np.asarray({"add": 0, "or": 0, "mul": 1, "and": -1}[operation]).astype(dtype)
    if dtype == RANKED:
        return np.asarray(complex(-np.inf, -np.inf), dtype)
    if dtype.kind in "iu":
        return np.asarray(np.iinfo(dtype).min if operation == "max" else np.iinfo(dtype).max, dtype)
    least, most = (-np.inf, np.inf) if dtype.kind == "f" else (False, True)
    return np.asarray(least if operation == "max" else most, dtype)
