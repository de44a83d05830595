"""The matrix products around the recurrence: the input projection, and the gradients that follow.

They are XLA's, except where ours are known to be better. `_is_ours` has the cases.
"""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpu.ffi.call import Arrays
from jaxgpu.ffi.gemm import MAX_DIMENSION, Operand, Product
from jaxgpu.ffi.rnn import Recurrence
from jaxgpu.ffi.sizes import ceil_div

if TYPE_CHECKING:
    from _jaxgpu_cuda import Device

CUBLAS_WORKSPACE_BYTES = 32 * 2**20
_MOST_MEMORY_BOUND_PITCH = 512
_MOST_PAIRED_PITCH = 256
_SHORTEST_PART, _LONGEST_UNCUT, _LONGEST_SUM = 2**11, 2**14, 2**16  # In tokens.
_EVEN_TOKENS = 256  # XLA can split a sum over a multiple of this without padding it.

LAUNCH_CYCLES = 4000
_MEMORY_RATE = 12  # Bytes a cycle, for each multiprocessor.
_PRODUCT_FACTOR = 1.2  # The rate of XLA's large products, over that of mma.sync.

_OF_WEIGHTS = ("d_w_ih", "d_w_hh")


def project(rnn: Recurrence, x: jax.Array, w_ih: jax.Array, *, by_xla: bool) -> jax.Array:
    return _multiply("projection", rnn, x.shape[-1], x, w_ih, by_xla)


def projection_cycles(rnn: Recurrence, features: int, device: Device) -> float:
    """An estimate for one layer's projection, with its launch."""
    groups, tokens, _, gates = _sizes(rnn)
    size = rnn.dtype.itemsize
    rate = _PRODUCT_FACTOR * device.mma_rate * device.multiprocessors * 2 / size
    multiplying = groups * tokens * gates * features * (3 if rnn.tf32x3 else 1) / rate
    moving = moving_cycles(groups * tokens * (features + gates) * size, device)
    return LAUNCH_CYCLES + max(multiplying, moving)


def moving_cycles(size: int, device: Device) -> float:
    """An estimate for reading or writing `size` bytes of the GPU's memory."""
    return size / (_MEMORY_RATE * device.multiprocessors)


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
    if not by_xla and _is_ours(name, rnn, features):
        product = _product(name, rnn, features)
        c = product.run({"a": a.reshape(product.a.shape), "b": b.reshape(product.b.shape)})["c"]
    elif not by_xla and name == "d_w_hh" and _pairs_directions(rnn):
        c = summed_over_tokens("qp,rgh->qprgh", a, b, lax.Precision.DEFAULT)
        c = lax.optimization_barrier(c)  # Otherwise XLA might slice the operands after all.
    else:
        return _by_xla(name, rnn, a, b).reshape(shape)

    if name != "d_w_hh":
        return c.reshape(shape)
    # The product paired every direction's h with every direction's gradient, which costs less than
    # separating them first. Keep the matching pairs.
    pairs = c.reshape(*shape[:3], *gates)
    return jnp.stack([pairs[:, r, :, r] for r in range(rnn.directions)], axis=1)


def _pairs_directions(rnn: Recurrence) -> bool:
    """Whether twice the arithmetic takes XLA less time than a transposed copy of both operands."""
    is_quick = xla_precision(rnn) == lax.Precision.DEFAULT
    return rnn.directions == 2 and is_quick and rnn.pitch <= _MOST_PAIRED_PITCH


def xla_precision(rnn: Recurrence) -> lax.Precision:
    return lax.Precision.HIGHEST if rnn.tf32x3 or not rnn.tensor_cores else lax.Precision.DEFAULT


def _by_xla(name: str, rnn: Recurrence, a: jax.Array, b: jax.Array) -> jax.Array:
    precision = xla_precision(rnn)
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
    if jax.export.is_symbolic_dim(tokens) or (size := _part_size(tokens, a.shape[-1])) == tokens:
        return jnp.einsum(f"nij{of_a},nij{of_b}->n{of_result}", a, b, **options)

    def in_parts(x: jax.Array) -> jax.Array:
        x = lax.collapse(x, 1, 3)
        x = jnp.pad(x, [(0, 0), (0, -tokens % size)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(x.shape[0], ceil_div(tokens, size), size, *x.shape[2:])

    parts = jnp.einsum(f"nij{of_a},nij{of_b}->ni{of_result}", in_parts(a), in_parts(b), **options)
    # Without the barrier, XLA might merge this sum back into the product.
    total: jax.Array = lax.optimization_barrier(parts).sum(1)
    return total


def _part_size(tokens: int, width: int) -> int:
    """How many tokens each part of a sum has.

    Padding copies both operands, so this prefers a size that divides the tokens. For that reason
    it cuts a shorter sum of an uneven length too, which XLA would pad in order to cut it itself.
    """
    if tokens <= (_LONGEST_UNCUT if tokens % _EVEN_TOKENS else _LONGEST_SUM):
        return tokens
    # The parts' results should be small beside the operands.
    enough = _LONGEST_SUM if jax.export.is_symbolic_dim(width) else max(_SHORTEST_PART, 32 * width)
    wanted = min(enough, _LONGEST_SUM // 2, tokens)
    return next((n for n in range(wanted, _LONGEST_SUM + 1) if tokens % n == 0), wanted)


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
