"""The form of a product in a step, and rules that separate its carried work from the rest."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpu import _checks, _precision
from jaxgpu._scan.graph import Graph, Rule
from jaxgpu._scan.loop import Equation, Level, NotACell, Value, is_float


@dataclasses.dataclass(frozen=True)
class Side:
    """One operand of a dot_general, and what becomes of its axes."""

    position: int
    value: Value
    contracted: tuple[int, ...]
    batch: tuple[int, ...]  # These are the result's first axes.
    free: dict[int, int]  # Each remaining axis, mapped to its axis in the result.


def sides(dot: Equation) -> tuple[Side, Side]:
    """The two sides of a product: first the operand that changes more often, then the weights."""
    contracted, batch = dot.params["dimension_numbers"]
    found, next_axis = [], len(batch[0])
    for i, value in enumerate(dot.operands):
        free = [axis for axis in range(len(value.shape)) if axis not in (*contracted[i], *batch[i])]
        axes = {axis: next_axis + n for n, axis in enumerate(free)}
        found.append(Side(i, value, tuple(contracted[i]), tuple(batch[i]), axes))
        next_axis += len(free)
    left, right = found
    return (left, right) if left.value.level >= right.value.level else (right, left)


def mode(dot: Equation) -> str:
    """How its operands are multiplied: "fp16", "bf16", "tf32", "tf32x3" or "ieee"."""
    dtypes = {value.dtype for value in dot.operands}
    if not all(d in _checks.FLOATS and d != jnp.float64 for d in (*dtypes, dot.result.dtype)):
        raise NotACell("its step multiplies {!r} by {!r}".format(*dot.operands), dot)
    if len(dtypes) == 1 and dot.operands[0].dtype != jnp.float32:
        return "fp16" if dot.operands[0].dtype == jnp.float16 else "bf16"
    asked = getattr(dot.products, "mode", None) or dot.params["precision"] or "tf32"
    try:
        asked = _precision.resolve("scan", asked, default="tf32")
    except ValueError:
        raise NotACell(f"its step asks for the precision {asked}", dot) from None
    return asked if asked == "ieee" else "tf32x3" if asked in _precision.ACCURATE_MODES else "tf32"


def _multiply(dot: Equation, operand: jax.Array, weights: jax.Array) -> Any:
    ordered = (operand, weights) if sides(dot)[0].position == 0 else (weights, operand)
    return dot.primitive.bind(*ordered, **dot.params)


def _of_integers(graph: Graph, dot: Equation) -> Sequence[Value] | None:
    """If just one operand is a float, as in spikes times weights, converts the other to float."""
    if not is_float(dot.result) or sum(map(is_float, dot.operands)) != 1:
        return None
    (dtype,) = (value.dtype for value in dot.operands if is_float(value))
    if any(jnp.issubdtype(value.dtype, jnp.complexfloating) for value in dot.operands):
        return None

    def converted(*operands: jax.Array) -> Any:
        wide = jnp.promote_types(dtype, dot.result.dtype)
        return dot.primitive.bind(*(x.astype(wide) for x in operands), **dot.params)

    return graph.call(converted, *dot.operands, instead_of=dot)


def _of_two_vectors(graph: Graph, dot: Equation) -> Sequence[Value] | None:
    """Rewrites a product that has no weights as an elementwise product and a sum.

    That is a dot product of two of a row's vectors, or a scaling.
    """
    large, small = sorted(sides(dot), key=lambda side: -side.value.size)
    if small.free or (large.free and large.contracted) or not is_float(dot.result):
        return None
    if not dot.result.is_carried or any(v.level is Level.FIXED for v in dot.operands):
        return None

    def spelled_out(*operands: jax.Array) -> jax.Array:
        wide = jnp.promote_types(dot.result.dtype, jnp.float32)
        a = operands[large.position].transpose(*large.batch, *large.contracted, *large.free)
        b = operands[small.position].transpose(*small.batch, *small.contracted)
        terms = a.astype(wide) * lax.broadcast_in_dim(b.astype(wide), a.shape, range(b.ndim))
        return terms.sum(tuple(range(len(small.batch), b.ndim))).astype(dot.result.dtype)

    return graph.call(spelled_out, *dot.operands, instead_of=dot)


def _of_concatenation(graph: Graph, dot: Equation) -> Sequence[Value] | None:
    """[x, h] @ w is x @ w[:n] + h @ w[n:], and the first of those can leave the loop."""
    operand, weights = sides(dot)
    joined = operand.value.made_by("concatenate")
    if not joined or weights.value.level is not Level.FIXED or not operand.value.is_carried:
        return None
    axis = joined.params["dimension"]
    if axis not in operand.contracted or all(part.is_carried for part in joined.operands):
        return None

    def by_parts(w: jax.Array, *parts: jax.Array) -> Any:
        sizes = [part.shape[axis] for part in parts]
        blocks = lax.split(w, sizes, weights.contracted[operand.contracted.index(axis)])
        order = sorted(range(len(parts)), key=lambda i: joined.operands[i].level)
        first, *rest = (_multiply(dot, parts[i], blocks[i]) for i in order)
        return sum(rest, first)

    return graph.call(by_parts, weights.value, *joined.operands, instead_of=dot)


def _of_some_columns(graph: Graph, cut: Equation) -> Sequence[Value] | None:
    """(h @ w)[:, :n] is h @ w[:, :n]. Columns that no carry needs can then leave the loop."""
    dot = cut.operands[0].made_by("dot_general")
    if not dot or cut.params["strides"]:
        return None
    operand, weights = sides(dot)
    before, after = dot.result.shape, cut.result.shape
    axes = [axis for axis in range(len(before)) if before[axis] != after[axis]]
    is_of_columns = axes and all(axis in weights.free.values() for axis in axes)
    if not (is_of_columns and operand.value.is_carried and weights.value.level is Level.FIXED):
        return None

    def of_columns(x: jax.Array, w: jax.Array) -> Any:
        for own, axis in weights.free.items():
            start, limit = cut.params["start_indices"][axis], cut.params["limit_indices"][axis]
            w = lax.slice_in_dim(w, start, limit, axis=own)
        return _multiply(dot, x, w)

    return graph.call(of_columns, operand.value, weights.value, instead_of=dot)


RULES: dict[str, Sequence[Rule]] = {
    "dot_general": [_of_integers, _of_two_vectors, _of_concatenation],
    "slice": [_of_some_columns],
}
