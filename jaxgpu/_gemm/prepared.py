"""A weight that is split and packed once, and then reused."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jaxgpu import _checks, _precision, _sharding
from jaxgpu._gemm import op, spec
from jaxgpu._gemm.broadcast import per_matrix
from jaxgpu._precision import PrecisionLike
from jaxgpu.ffi.gemm import Operand


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Prepared:
    """A weight in the form that the kernels read. It stands in for `b` in `matmul`.

    It is a pytree, made by `prepare` or `Prepared.empty`. Checkpoint and optimize the weight,
    not this: a change to the leaf `w` does not reach `packed`.

    Attributes:
        w: The weight itself, which gradients use.
        packed: Opaque bytes.
        ready: A boolean on the device. While it is false, products with this weight are NaN.
        precision: The name of the mode that it was packed for.
        packed_from: The name of the dtype that `w` had then, which gives a cast away.
    """

    w: jax.Array
    packed: jax.Array = dataclasses.field(repr=False)
    ready: jax.Array
    precision: str = dataclasses.field(metadata={"static": True})
    packed_from: str = dataclasses.field(metadata={"static": True}, repr=False)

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
        w = jnp.zeros(shape, _checks.requested_dtype(name, "dtype", dtype))
        packed = jnp.zeros(_packed_shape(name, w, mode), jnp.uint8)
        return cls(w, packed, jnp.zeros((), bool), mode, w.dtype.name)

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
        w: [*batch, K, N] or [K]: what `matmul` takes as `b`.
        precision: As in `matmul`. With a cache, None means the cache's.
        cache: A `Prepared` of the same shape and dtype. If it is ready it comes back as it is,
            old weight included; if not, it is filled from `w`. The device decides, so this works
            under `jit` and in `scan`, and in place if the cache is donated or loop-carried. `w`
            cannot be differentiated through a cache.
    """
    name = "prepare"
    if isinstance(w, Prepared):
        raise ValueError(f"{name}: w must be an array, got a Prepared. Pass its weight, w.w.")
    w = _checks.floats(name, "w", w)
    _check_rank(name, "w", w.shape)
    if cache is None:
        mode = _precision.resolve(name, precision, default="highest")
    elif not isinstance(cache, Prepared):
        raise ValueError(f"{name}: cache must be a Prepared or None, got {type(cache).__name__}.")
    else:
        mode = check(name, "cache", cache, precision)
        _checks.shape(name, "w", w, "the shape of the cache", cache.shape)
        if w.dtype != cache.dtype:
            raise ValueError(f"{name}: w must be {cache.dtype}, like the cache, got {w.dtype}.")

    config = spec.Config(name, mode, _checks.implementation(name, None, w.dtype))
    if cache is None:
        kept, packed, ready = _pack(w, config)
    else:
        kept, packed, ready = _fill(w, cache, config)
    return Prepared(kept, packed, ready, mode, w.dtype.name)


def check(op_name: str, name: str, prepared: Prepared, precision: PrecisionLike) -> str:
    """Returns the mode, having checked that the leaves still belong together."""
    mode = prepared.precision
    if precision is not None and (asked := _precision.resolve(op_name, precision, mode)) != mode:
        raise ValueError(
            f"{op_name}: {name} was prepared for precision {mode!r}, got precision {asked!r}."
        )
    w = _checks.floats(op_name, f"{name}.w", prepared.w)
    _check_rank(op_name, f"{name}.w", w.shape)
    packed, ready = (_checks.array(op_name, name, a) for a in (prepared.packed, prepared.ready))
    if (
        w.dtype.name != prepared.packed_from
        or packed.dtype != np.uint8
        or packed.shape != _packed_shape(op_name, w, mode)
        or ready.dtype != np.bool_
        or ready.shape != w.shape[:-2][: ready.ndim]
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


def _canonical_shape(w: jax.Array) -> tuple[int, ...]:
    return (1, *w.shape, 1) if w.ndim == 1 else (math.prod(w.shape[:-2]), *w.shape[-2:])


def _packed_shape(op_name: str, w: jax.Array, mode: str) -> tuple[int, ...]:
    matrices = jax.ShapeDtypeStruct(_canonical_shape(w), w.dtype)
    operand = Operand.of(matrices, mode, k_major=False)
    spec.check_sizes(op_name, operand)
    return (*w.shape[:-2], operand.prepared_bytes())


@functools.partial(jax.jit, static_argnames="config")
def _pack(w: jax.Array, config: spec.Config) -> tuple[jax.Array, ...]:
    shape = _packed_shape(config.op, w, config.precision)

    def run(w: jax.Array) -> jax.Array:
        operands = {"w": w.reshape(_canonical_shape(w))}
        return op.prepare(operands, ["prepared"], config)["prepared"].reshape(shape)

    # A copy, so that donating the result does not delete the caller's array.
    return jnp.copy(w), _sharding.partitioned_by_xla(run, PartitionSpec(), w), jnp.ones((), bool)


@functools.partial(jax.jit, static_argnames="config")
def _fill(w: jax.Array, cache: Prepared, config: spec.Config) -> tuple[jax.Array, ...]:
    def run(w: jax.Array, cache: Prepared) -> tuple[jax.Array, ...]:
        shape = _canonical_shape(w)
        operands = {
            "w": w.reshape(shape),
            "old_kept": cache.w.reshape(shape),
            "old_prepared": cache.packed.reshape(shape[0], cache.packed.shape[-1]),
            "ready": per_matrix(cache.ready, w.shape[:-2]),
        }
        new = op.prepare(_sharding.vary_together(operands), ["kept", "prepared"], config)
        return new["kept"].reshape(w.shape), new["prepared"].reshape(cache.packed.shape)

    specs = tuple(PartitionSpec(*_sharding.spec_of(leaf)) for leaf in (cache.w, cache.packed))
    return *_sharding.partitioned_by_xla(run, specs, w, cache), jnp.ones_like(cache.ready)
