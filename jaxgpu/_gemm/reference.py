"""The product in plain JAX. It rounds operands as each mode says, on any back end."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpu._gemm import spec
from jaxgpu.ffi.call import Arrays
from jaxgpu.ffi.primitive import Names


def product(operands: Arrays, results: Names, config: spec.Config) -> Arrays:
    a, b = (rounded(operands[name], config.precision) for name in "ab")
    a, b = a.mT if config.transpose_a else a, b.mT if config.transpose_b else b
    wide = jnp.float64 if a.dtype == jnp.float64 else jnp.float32
    c = jnp.matmul(a, b, precision=lax.Precision.HIGHEST, preferred_element_type=wide)
    if "ready" in operands:
        c = jnp.where(operands["ready"][:, None, None], c, jnp.nan)
    return {"c": c.astype(spec.product(operands, config).result.dtype)}


def rounded(x: jax.Array, precision: str) -> jax.Array:
    result = x
    if x.dtype == jnp.float32 and precision == "tf32":
        result = lax.reduce_precision(x, exponent_bits=8, mantissa_bits=10)
    elif x.dtype == jnp.float32 and precision in ("fp16", "bf16"):
        # Without the barrier, XLA on a GPU deletes the round trip.
        narrow = x.astype(jnp.float16 if precision == "fp16" else jnp.bfloat16)
        result = lax.optimization_barrier(narrow).astype(x.dtype)
    return result


def prepare(operands: Arrays, results: Names, config: spec.Config) -> Arrays:
    """Fills `prepared` with zeros, since the reference product reads only w.

    The zeros lack the seal that the packing kernel writes, so no GPU takes them for a packed w.
    """
    w = operands["w"]
    shape = spec.prepared_shapes(operands, config)["prepared"].shape
    fresh = {"prepared": jnp.zeros_like(w, jnp.uint8, shape), "kept": w}
    for name, value in fresh.items():
        if f"old_{name}" in operands:
            ready = jnp.expand_dims(operands["ready"], range(1, value.ndim))
            fresh[name] = jnp.where(ready, operands[f"old_{name}"], value)
    return fresh
