"""A weight that is split and packed once, and then reused."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxgpu import _checks, _precision, _sharding
from jaxgpu._gemm import op, parts, spec
from jaxgpu._gemm.broadcast import per_matrix
from jaxgpu._precision import PrecisionLike
from jaxgpu.ffi.call import Arrays
from jaxgpu.ffi.gemm import MAX_DIMENSION, Operand


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Prepared:
    """A weight in the form that the kernels read. It stands in for `b` in `matmul`, or for `w`
    in `conv2d`.

    It is a pytree, made by `prepare` or `Prepared.empty`. Checkpoint and optimize the weight,
    not this: a change to the leaf `w` does not reach `packed`.

    Attributes:
        w: The weight itself, which gradients use.
        packed: Opaque bytes.
        ready: A boolean on the device. While it is false, products with this weight are NaN.
        precision: The name of the mode that it was packed for.
        packed_from: The name of the dtype that `w` had then, which gives a cast away.
        packed_filter: The opaque bytes that `conv2d` reads, if `w` has four axes or more.
    """

    w: jax.Array
    packed: jax.Array = dataclasses.field(repr=False)
    ready: jax.Array
    precision: str = dataclasses.field(metadata={"static": True})
    packed_from: str = dataclasses.field(metadata={"static": True}, repr=False)
    packed_filter: jax.Array | None = dataclasses.field(default=None, repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.w.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.w.dtype

    @classmethod
    def empty(
        cls, shape: Sequence[int], dtype: DTypeLike, precision: PrecisionLike = None
    ) -> Prepared:
        """A cache that is not yet ready, for `prepare(w, cache=...)` to fill."""
        name = "Prepared.empty"
        sizes = shape if isinstance(shape, Sequence | np.ndarray) else [shape]
        shape = tuple(_checks.size(name, "each size in shape", n, least=0) for n in sizes)
        _check_rank(name, "shape", shape)
        mode = _precision.resolve(name, precision, default="highest")
        is_complex = _checks.is_complex64(dtype)
        dtype = _checks.COMPLEX if is_complex else _checks.requested_dtype(name, "dtype", dtype)
        w = jnp.zeros(shape, dtype)
        leaves = {
            leaf: jnp.zeros(form.packed_shape, jnp.uint8)
            for leaf, form in _forms(name, w, mode).items()
        }
        return cls(w, ready=jnp.zeros((), bool), precision=mode, packed_from=w.dtype.name, **leaves)

    def invalidate(self, when: ArrayLike = True) -> Prepared:
        """The same cache, with `ready` cleared if `when` is true. `when` may be traced."""
        name = "Prepared.invalidate"
        flag = _checks.array(name, "when", when)
        if flag.dtype != np.bool_ and not jnp.issubdtype(flag.dtype, jnp.integer):
            raise TypeError(f"{name}: when must be a boolean, got {flag.dtype}.")
        if flag.shape != ():
            _checks.shape(name, "when", flag, "a scalar, or shaped like ready", self.ready.shape)
        return dataclasses.replace(self, ready=self.ready & ~jnp.asarray(flag.astype(bool)))


def prepare(
    w: ArrayLike, *, precision: PrecisionLike = None, cache: Prepared | None = None
) -> Prepared:
    """Splits and packs a weight once, for any number of products. The results keep their bits.

    >>> p = prepare(jnp.ones((64, 8)))
    >>> matmul(jnp.ones((3, 64)), p).shape
    (3, 8)

    Args:
        w: [*batch, K, N] or [K]: what `matmul` takes as `b`. Or [KH, KW, C, O], for `conv2d`.
        precision: As in `matmul`. With a cache, None means the cache's.
        cache: A `Prepared` of the same shape and dtype. If it is ready it comes back as it is,
            old weight included; if not, it is filled from `w`. The device decides, so this works
            under `jit` and in `scan`, and in place if the cache is donated or loop-carried. `w`
            cannot be differentiated through a cache.
    """
    name = "prepare"
    if isinstance(w, Prepared):
        raise ValueError(f"{name}: w must be an array, got a Prepared. Pass its weight, w.w.")
    w = _checks.factor(name, "w", w)
    _check_rank(name, "w", w.shape)
    if cache is None:
        mode = _precision.resolve(name, precision, default="highest")
    elif not isinstance(cache, Prepared):
        raise ValueError(f"{name}: cache must be a Prepared or None, got {type(cache).__name__}.")
    else:
        mode = check(name, "cache", cache, precision, filter_too=True)
        _checks.shape(name, "w", w, "the shape of the cache", cache.shape)
        if w.dtype != cache.dtype:
            raise ValueError(f"{name}: w must be {cache.dtype}, like the cache, got {w.dtype}.")

    config = spec.Config(name, mode, _checks.implementation(name, None, w.dtype))
    leaves = _pack(w, config) if cache is None else _fill(w, cache, config)
    return Prepared(precision=mode, packed_from=w.dtype.name, **leaves)


def check(
    op_name: str,
    name: str,
    prepared: Prepared,
    precision: PrecisionLike,
    *,
    filter_too: bool = False,
) -> str:
    """Returns the mode, having checked that the leaves still belong together."""
    mode = prepared.precision
    if precision is not None and (asked := _precision.resolve(op_name, precision, mode)) != mode:
        raise ValueError(
            f"{op_name}: {name} was prepared for precision {mode!r}, got precision {asked!r}."
        )
    w = _checks.factor(op_name, f"{name}.w", prepared.w)
    _check_rank(op_name, f"{name}.w", w.shape)
    packed, ready = (_checks.array(op_name, name, a) for a in (prepared.packed, prepared.ready))
    forms = _forms(op_name, w, mode)

    def fits(leaf: str) -> bool:
        form, value = forms.get(leaf), _checks.array(op_name, name, getattr(prepared, leaf))
        return form is not None and value.dtype == np.uint8 and value.shape == form.packed_shape

    if (
        w.dtype.name != prepared.packed_from
        or ready.dtype != np.bool_
        or ready.shape != w.shape[:-2][: ready.ndim]
        or not all(map(fits, _packed_leaves(prepared) if filter_too else ["packed"]))
    ):
        raise ValueError(
            f"{op_name}: the leaves of {name} do not belong together: w is {w.dtype}{list(w.shape)}"
            f", packed is {packed.dtype}{list(packed.shape)} and ready is {ready.dtype}"
            f"{list(ready.shape)}.\nA Prepared cannot be cast or sliced. Call prepare on the new w."
        )
    return mode


def _check_rank(op_name: str, name: str, shape: tuple[int, ...]) -> None:
    if not shape:
        raise ValueError(f"{op_name}: {name} must be [*batch, K, N] or [K], got ().")


class _Form(NamedTuple):
    """One way to read a weight as a batch of matrices, and pack it."""

    batch: tuple[int, ...]
    operand: Operand

    @property
    def packed_shape(self) -> tuple[int, ...]:
        return *self.batch, self.operand.prepared_bytes()


def _forms(op_name: str, w: jax.Array, mode: str) -> dict[str, _Form]:
    """The packed forms of `w`, by the name of the leaf of `Prepared` that holds each.

    A 4-D weight may go to `matmul` or to `conv2d`, and they sum over different axes.
    """

    def form(batch: tuple[int, ...], depth: int, lines: int) -> _Form:
        return _Form(batch, Operand(mode, dtype, math.prod(batch), lines, depth, k_major=False))

    dtype, shape = w.dtype, (*w.shape, 1) if w.ndim == 1 else w.shape
    if parts.is_complex(w):
        dtype, shape = np.dtype(np.float32), parts.right_shape(shape)
    forms = {"packed": form(shape[:-2], *shape[-2:])}
    spec.check_sizes(op_name, forms["packed"].operand)
    depth = math.prod(shape[-4:-1])
    is_a_filter = w.ndim >= 4 and not parts.is_complex(w)
    if is_a_filter and not jax.export.is_symbolic_dim(depth) and depth <= MAX_DIMENSION:
        forms["packed_filter"] = form(shape[:-4], depth, shape[-1])
    return forms


def _packed_leaves(prepared: Prepared) -> list[str]:
    """The packed leaves present. A `w` that is 4-D only through `vmap` has no `packed_filter`."""
    return ["packed"] if prepared.packed_filter is None else ["packed", "packed_filter"]


def _real(w: jax.Array) -> jax.Array:
    return parts.right(w) if parts.is_complex(w) else w


@functools.partial(jax.jit, static_argnames="config")
def _pack(w: jax.Array, config: spec.Config) -> Arrays:
    def run(form: _Form, _: _sharding.Cuts, w: jax.Array) -> jax.Array:
        packed = op.prepare({"w": w.reshape(form.operand.shape)}, ["prepared"], config)["prepared"]
        return packed.reshape(form.packed_shape)

    leaves = {
        leaf: _sharding.by_shards(functools.partial(run, form), _real(w), "", "")
        for leaf, form in _forms(config.op, w, config.precision).items()
    }
    # A copy, so that donating the result does not delete the caller's array.
    return leaves | {"w": jnp.copy(w), "ready": jnp.ones((), bool)}


@functools.partial(jax.jit, static_argnames="config")
def _fill(w: jax.Array, cache: Prepared, config: spec.Config) -> Arrays:
    """Fills a cache, with one call a leaf so that XLA drops the leaves that are never read."""
    forms = _forms(config.op, w, config.precision)

    def run(leaf: str, _: _sharding.Cuts, arrays: tuple[jax.Array, ...]) -> jax.Array:
        w, ready, old = arrays
        batch, operand = forms["packed" if leaf == "w" else leaf]
        ready = ready.all(range(len(batch), ready.ndim))
        operands = {"w": w.reshape(operand.shape), "ready": per_matrix(ready, batch)}
        result = "kept" if leaf == "w" else "prepared"
        shape = operand.shape if leaf == "w" else (operand.matrices, old.shape[-1])
        operands = _sharding.vary_together(operands | {f"old_{result}": old.reshape(shape)})
        return op.prepare(operands, [result], config)[result].reshape(old.shape)

    leaves = {"ready": jnp.ones_like(cache.ready)}
    for leaf in "w", *_packed_leaves(cache):
        old = getattr(cache, leaf)
        # A filter spans several matrices, and those whose own flag is ready keep their old values.
        # So it is packed from the updated leaf w.
        source = leaves["w"] if leaf == "packed_filter" else w
        arrays = _real(source), cache.ready, _real(old)
        new = _sharding.by_shards(functools.partial(run, leaf), arrays, "", "")
        new = parts.from_right(new, old.shape) if parts.is_complex(old) else new
        leaves[leaf] = _sharding.laid_out(new, _sharding.spec_of(old))
    return leaves
