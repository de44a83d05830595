"""The matrix products around the recurrence: the input projection, and the gradients that follow.

They are XLA's, except where ours are known to be better. `_is_ours` has the cases.
"""

import re
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpu.ffi.call import Arrays
from jaxgpu.ffi.gemm import MAX_DIMENSION, Operand, Product
from jaxgpu.ffi.rnn import Recurrence

CUBLAS_WORKSPACE_BYTES = 32 * 2**20
_MOST_MEMORY_BOUND_PITCH = 512
_SHORTEST_PART, _LONGEST_SUM = 2**11, 2**16  # In tokens.

_OF_WEIGHTS = ("d_w_ih", "d_w_hh")


def project(rnn: Recurrence, x: jax.Array, w_ih: jax.Array, *, by_xla: bool) -> jax.Array:
    return _multiply("projection", rnn, x.shape[-1], x, w_ih, by_xla)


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
    factors = {
        "d_x": (d_projection, w_ih),
        "d_w_ih": (x, d_projection),
        "d_w_hh": (h_before, d_recurrent),
    }
    return {name: _multiply(name, rnn, x.shape[-1], *two, by_xla) for name, two in factors.items()}


def workspace_bytes(rnn: Recurrence, features: int, *, backward: bool) -> int:
    names = ("d_x", *_OF_WEIGHTS) if backward else ("projection",)
    ours = [_product(name, rnn, features) for name in names if _is_ours(name, rnn, features)]
    return max((product.workspace_bytes() for product in ours), default=0)


def _multiply(
    name: str, rnn: Recurrence, features: int, a: jax.Array, b: jax.Array, by_xla: bool
) -> jax.Array:
    """Sums are float32 whatever the result's dtype."""
    groups, gates = rnn.tokens[0], (rnn.directions, rnn.gates, rnn.pitch)
    shape = {
        "projection": (*rnn.tokens, *gates),
        "d_x": (*rnn.tokens, features),
        "d_w_ih": (groups, features, *gates),
        "d_w_hh": (groups, rnn.directions, rnn.pitch, *gates[1:]),
    }[name]
    if by_xla or not _is_ours(name, rnn, features):
        return _by_xla(name, rnn, a, b).reshape(shape)

    product = _product(name, rnn, features)
    c = product.run({"a": a.reshape(product.a.shape), "b": b.reshape(product.b.shape)})["c"]
    if name != "d_w_hh":
        return c.reshape(shape)
    # The product paired every direction's h with every direction's gradient, which costs less than
    # separating them first. Keep the matching pairs.
    pairs = c.reshape(*shape[:3], *gates)
    return jnp.stack([pairs[:, r, :, r] for r in range(rnn.directions)], axis=1)


def _by_xla(name: str, rnn: Recurrence, a: jax.Array, b: jax.Array) -> jax.Array:
    is_accurate = rnn.tf32x3 or not rnn.tensor_cores
    precision = lax.Precision.HIGHEST if is_accurate else lax.Precision.DEFAULT
    if name in _OF_WEIGHTS:
        subscripts = "d,rgh->drgh" if name == "d_w_ih" else "rp,rgh->rpgh"
        return summed_over_tokens(subscripts, a, b, precision)
    if name == "projection":
        return jnp.einsum("nijd,ndrgh->nijrgh", a, b, precision=precision)
    # einsum would put r, g and h in another order, at the price of a transpose.
    return jnp.einsum("nijk,ndk->nijd", lax.collapse(a, 3), lax.collapse(b, 2), precision=precision)


def summed_over_tokens(
    subscripts: str, a: jax.Array, b: jax.Array, precision: lax.Precision
) -> jax.Array:
    """XLA's product of two [N, T, B, ...] or [N, B, T, ...], in float32, with N in front.

    The subscripts are for the other axes. Tensor cores round toward zero as they add, so a long
    sum is cut into parts, which are added outside them.
    """
    of_a, of_b, of_result = re.split(",|->", subscripts)
    options: dict[str, Any] = {"precision": precision, "preferred_element_type": jnp.float32}
    tokens = a.shape[1] * a.shape[2]
    if jax.export.is_symbolic_dim(tokens) or tokens <= _LONGEST_SUM:
        return jnp.einsum(f"nij{of_a},nij{of_b}->n{of_result}", a, b, **options)

    # The parts' results should be small beside b. Padding would copy both operands.
    wanted = min(max(_SHORTEST_PART, 32 * a.shape[-1]), _LONGEST_SUM // 2)
    size = next((n for n in range(wanted, _LONGEST_SUM + 1) if tokens % n == 0), wanted)

    def in_parts(x: jax.Array) -> jax.Array:
        x = lax.collapse(x, 1, 3)
        x = jnp.pad(x, [(0, 0), (0, -tokens % size)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(len(x), -1, size, *x.shape[2:])

    parts = jnp.einsum(f"nij{of_a},nij{of_b}->ni{of_result}", in_parts(a), in_parts(b), **options)
    # Without the barrier, XLA might merge this sum back into the product.
    total: jax.Array = lax.optimization_barrier(parts).sum(1)
    return total


def _sizes(rnn: Recurrence) -> tuple[int, int, int, int]:
    """The number of groups, and one group's numbers of tokens, units and gate columns."""
    units = rnn.directions * rnn.pitch
    return rnn.tokens[0], rnn.steps * rnn.batch, units, rnn.gates * units


def _is_ours(name: str, rnn: Recurrence, features: int) -> bool:
    groups, tokens, units, gates = sizes = _sizes(rnn)
    if any(jax.export.is_symbolic_dim(n) or n > MAX_DIMENSION for n in (*sizes, features)):
        return False
    if rnn.tf32x3:  # XLA has nothing as accurate on tensor cores, but its FMA kernel beats ours.
        return name != "projection" or not _product(name, rnn, features).by_fma
    if name == "projection" or not rnn.tensor_cores:
        return False
    # Our kernels read 16-bit operands in place. XLA may first copy them, to pad them.
    if rnn.dtype.itemsize == 2 and rnn.pitch <= _MOST_MEMORY_BOUND_PITCH:
        return True
    # XLA may turn to cuBLAS, whose workspace would be most of a small layer's peak memory.
    widest = max(features, units)
    largest = max(tokens * gates, tokens * widest, gates * widest)
    return 4 * groups * largest <= CUBLAS_WORKSPACE_BYTES


def _product(name: str, rnn: Recurrence, features: int) -> Product:
    groups, tokens, units, gates = _sizes(rnn)
    m, n, k = {
        "projection": (tokens, gates, features),
        "d_x": (tokens, features, gates),
        "d_w_ih": (features, gates, tokens),
        "d_w_hh": (units, gates, tokens),
    }[name]
    mode, of_weights = "highest" if rnn.tf32x3 else "tf32", name in _OF_WEIGHTS
    return Product(
        Operand(mode, rnn.dtype, groups, m, k, k_major=not of_weights),
        Operand(mode, rnn.dtype, groups, n, k, k_major=name == "d_x"),
        split_columns=min(m, n) if of_weights else n,
        is_prepared=False,
        float32_result=of_weights,
        stages=None,
        portable=rnn.portable,
    )
