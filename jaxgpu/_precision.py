"""The one table of precision modes, and JAX's names for them."""

from typing import TypeAlias

import jax
from jax import lax

PrecisionLike: TypeAlias = lax.PrecisionLike

ACCURATE_MODES = ("highest", "ieee", "tf32x3", "fp16x3")  # float32-class.
MODES = (*ACCURATE_MODES, "tf32", "fp16", "bf16")  # From the most accurate to the least.

_ALIASES = {
    # lax.Precision and its strings, which mean what they do in JAX on a GPU.
    "default": "tf32",
    "fastest": "tf32",
    "high": "tf32",
    "bfloat16": "tf32",
    "bfloat16_3x": "tf32",
    "tensorfloat32": "tf32",
    "float32": "highest",
    # lax.DotAlgorithmPreset: the namesake, or else the next more accurate mode.
    "any_f8_any_f8_f32": "bf16",
    "any_f8_any_f8_f32_fast_accum": "bf16",
    "any_f8_any_f8_any": "bf16",
    "any_f8_any_f8_any_fast_accum": "bf16",
    "f8e4m3fn_f8e4m3fn_f32_x3": "tf32",
    "f8e4m3fn_f8e4m3fn_f32_x4": "tf32",
    "bf16_bf16_bf16": "bf16",
    "bf16_bf16_f32": "bf16",
    "f16_f16_f16": "fp16",
    "f16_f16_f32": "fp16",
    "tf32_tf32_f32": "tf32",
    "bf16_bf16_f32_x3": "tf32x3",
    "bf16_bf16_f32_x6": "tf32x3",
    "tf32_tf32_f32_x3": "tf32x3",
    "bf16_bf16_f32_x9": "highest",
    "f32_f32_f32": "ieee",
}


def resolve(op: str, precision: PrecisionLike, default: str) -> str:
    """The mode that `precision` names. None follows JAX's setting, and failing that `default`."""
    if precision is None:
        precision = jax.default_matmul_precision.value or default
        if precision == "F64_F64_F64":  # A setting meant for the program's float64 products.
            return "highest"
    if isinstance(precision, tuple) and len(precision) == 2:  # One for each operand.
        return min((resolve(op, side, default) for side in precision), key=MODES.index)

    name = precision
    if isinstance(precision, lax.Precision | lax.DotAlgorithmPreset):
        name = precision.name
    mode = _ALIASES.get(name.lower(), name.lower()) if isinstance(name, str) else None
    if mode not in MODES:
        raise ValueError(
            f"{op}: precision must be one of {', '.join(map(repr, MODES))}, a lax.Precision or "
            f"a lax.DotAlgorithmPreset of at most 32 bits, got {precision!r}."
        )
    return mode


def of_gradients(mode: str, *, widened: bool) -> str:
    """The mode of a backward product. `widened` is for 16-bit operands with a float32 result.

    float16 lacks the range of a float32 cotangent. TF32 has it, and holds either 16-bit type.
    """
    return "tf32" if widened or mode == "fp16" else mode
