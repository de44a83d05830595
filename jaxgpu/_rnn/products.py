"""The matrix products around the recurrence: the input projection, and the gradients that follow.

They are XLA's, except for the gradients of a small layer. XLA may give a product to cuBLAS, whose
workspace would be most of that layer's peak memory, so those take our own kernels.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxgpu.ffi.call import Arrays
from jaxgpu.ffi.gemm import Operand, Product
from jaxgpu.ffi.rnn import GATES, Recurrence

CUBLAS_WORKSPACE_BYTES = 32 * 2**20


def project(rnn: Recurrence, x: jax.Array, w_ih: jax.Array) -> jax.Array:
    return _einsum(rnn, "nijd,ndrgh->nijrgh", x, w_ih)


def gradients(
    rnn: Recurrence,
    x: jax.Array,
    w_ih: jax.Array,
    h_before: jax.Array,
    d_projection: jax.Array,
    d_recurrent: jax.Array,
    *,
    by_xla: bool,
) -> Arrays:
    """d_x, and d_w_ih and d_w_hh in float32. XLA drops whichever is not wanted."""
    own = _own_products(rnn, features=x.shape[-1])
    if by_xla or not own:
        summed = functools.partial(_einsum, rnn, dtype=jnp.float32)
        return {
            "d_x": _einsum(rnn, "nijrgh,ndrgh->nijd", d_projection, w_ih),
            "d_w_ih": summed("nijd,nijrgh->ndrgh", x, d_projection),
            "d_w_hh": summed("nijrp,nijrgh->nrpgh", h_before, d_recurrent),
        }

    def run(name: str, a: jax.Array, b: jax.Array) -> jax.Array:
        product = own[name]
        return product.run({"a": a.reshape(product.a.shape), "b": b.reshape(product.b.shape)})["c"]

    # Every direction against every other costs less, at this size, than moving them apart.
    groups, _, *gates = w_ih.shape
    pairs = run("d_w_hh", h_before, d_recurrent).reshape(groups, rnn.directions, rnn.pitch, *gates)
    return {
        "d_x": run("d_x", d_projection, w_ih).reshape(x.shape),
        "d_w_ih": run("d_w_ih", x, d_projection).reshape(w_ih.shape),
        "d_w_hh": jnp.stack([pairs[:, r, :, r] for r in range(rnn.directions)], axis=1),
    }


def gradients_workspace_bytes(rnn: Recurrence, features: int) -> int:
    return max((p.workspace_bytes() for p in _own_products(rnn, features).values()), default=0)


def _own_products(rnn: Recurrence, features: int) -> dict[str, Product]:
    """By gradient, or nothing if they are left to XLA."""
    groups, tokens, units = rnn.tokens[0], rnn.steps * rnn.batch, rnn.directions * rnn.pitch
    gates = GATES[rnn.cell] * units
    if not rnn.tensor_cores or any(map(jax.export.is_symbolic_dim, (groups, tokens, features))):
        return {}
    widest = max(features, units)
    if 4 * groups * max(tokens * gates, tokens * widest, gates * widest) > CUBLAS_WORKSPACE_BYTES:
        return {}

    def product(m: int, n: int, k: int, *, of_weights: bool) -> Product:
        a, b = (Operand("tf32", rnn.dtype, groups, i, k, k_major=not of_weights) for i in (m, n))
        return Product(
            a,
            b,
            split_columns=min(m, n) if of_weights else n,
            is_prepared=False,
            float32_result=of_weights,
            stages=None,
            portable=rnn.portable,
        )

    return {
        "d_x": product(tokens, features, gates, of_weights=False),
        "d_w_ih": product(features, gates, tokens, of_weights=True),
        "d_w_hh": product(units, gates, tokens, of_weights=True),
    }


def _einsum(
    rnn: Recurrence, subscripts: str, a: jax.Array, b: jax.Array, dtype: DTypeLike | None = None
) -> jax.Array:
    """Sums are float32 whatever the result's dtype, which is the operands' by default."""
    precision = lax.Precision.DEFAULT if rnn.tensor_cores else lax.Precision.HIGHEST
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=dtype)
