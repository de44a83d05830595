"""What the functions with JAX's signatures share: lax checks them, and runs what we lack."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpu import _checks, _precision, _sharding


def operands(op: str, lhs: Any, rhs: Any, preferred: Any) -> tuple[jax.Array, jax.Array, Any]:
    """Both as arrays, in one dtype if both are floats, and the dtype to ask of lax."""
    a, b = (
        jnp.asarray(x if isinstance(x, int | float) else _checks.array(op, name, x))
        for name, x in (("lhs", lhs), ("rhs", rhs))
    )
    if a.dtype == b.dtype or not are_floats(a.dtype, b.dtype):
        return a, b, preferred
    result = jnp.result_type(a, b) if preferred is None else preferred
    with jax.numpy_dtype_promotion("standard"):  # lax narrows neither, not even a weak one.
        dtype = jnp.promote_types(a.dtype, b.dtype)
    return a.astype(dtype), b.astype(dtype), result


def lacking(a: jax.Array, b: jax.Array, result: Any) -> dict[str, bool]:
    """For each form that no kernel takes, whether this call has it."""
    types = jax.typeof(a), jax.typeof(b), result
    dtypes = [like.dtype for like in types]
    return {
        "{} times {}, giving {}".format(*dtypes): not are_floats(*dtypes),
        "reduced or unreduced axes": any(map(_sharding.is_partly_summed, types)),
    }


def are_floats(*dtypes: Any) -> bool:
    return all(dtype in _checks.FLOATS for dtype in dtypes)


def precision_for_lax(mode: str) -> lax.Precision:
    """One that is no less accurate, on any back end."""
    return lax.Precision.HIGHEST if mode in _precision.ACCURATE_MODES else lax.Precision.HIGH


def result_type(op: str, by_lax: Callable[..., jax.Array], *args: jax.Array) -> Any:
    """What lax would return. It reports wrong shapes as a TypeError, and we as a ValueError."""
    try:
        return jax.make_jaxpr(by_lax)(*args).out_avals[0]
    except (TypeError, ValueError) as error:
        raise ValueError(f"{op}: {str(error).removeprefix(op).lstrip(': ')}") from None


def is_needed(op: str, implementation: _checks.Implementation, forms: dict[str, bool]) -> bool:
    """Whether lax must take the call. That is an error if it asked for the kernels by name."""
    _checks.known_implementation(op, implementation)
    form = next((form for form in forms if forms[form]), None)
    if form and implementation in ("cuda", "portable"):
        raise ValueError(
            f"{op}: implementation={implementation!r} has no kernel for {form}. "
            "Leave it as None, and lax takes this call."
        )
    return form is not None
