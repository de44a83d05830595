"""Carries that only add up a term from each step, such as a loss or a weight's gradient.

Their sums are taken in float32, and mostly after the loop. A sum passes through linear operations,
so a weight's gradient is one product over all steps, and no step's share of it is ever stored.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpu._scan.graph import Graph
from jaxgpu._scan.loop import Equation, Level, Loop, Value, equations_of, evaluate, is_float
from jaxgpu._scan.operations import SUMS

# A result this large has a tile for each multiprocessor of a large GPU.
_BUSY_RESULT = 128 * 128**2
_LEAST_DEPTH, _MOST_PARTS = 512, 64

_LINEAR = {
    *SUMS,
    *("broadcast_in_dim", "concatenate", "convert_element_type", "neg", "pad", "psum_invariant"),
    *("reduce_sum", "reshape", "rev", "slice", "sub", "transpose"),
}


def with_plain_sums(loop: Loop, graph: Graph) -> Loop:
    """Rewrites the update of each carry that only adds up as `carry + term`, with one term.

    A step may add and subtract several parts, and may select between sums.
    """
    updates = list(loop.updates)
    for i, carry in enumerate(loop.carries):
        tainted = {carry}
        for equation in loop.equations:
            if not tainted.isdisjoint(equation.operands):
                tainted.update(equation.results)
        others = (*loop.updates[:i], *loop.updates[i + 1 :], *loop.ys)
        steps = [e for e in equations_of([updates[i]]) if e.results[0] in tainted]
        if not steps or not tainted.isdisjoint(others) or not all(_adds(e, tainted) for e in steps):
            continue

        def call(fn: Callable[..., Any], *operands: Value, origin: Equation = steps[-1]) -> Value:
            return graph.call(fn, *operands, instead_of=origin)[0]

        zero = call(lambda like=carry: jnp.zeros(like.shape, like.dtype))
        terms = {carry: zero}
        for equation in steps:
            operands = [terms.get(operand, operand) for operand in equation.operands]
            terms[equation.result] = call(functools.partial(_rerun, equation), *operands)
        updates[i] = call(lax.add, carry, terms[updates[i]])
    return dataclasses.replace(loop, updates=tuple(updates))


def _adds(equation: Equation, tainted: Container[Value]) -> bool:
    """Whether the result is the carry plus something, given that each `tainted` operand is."""
    has_carry = [operand in tainted for operand in equation.operands]
    if equation.name == "select_n":
        return not has_carry[0] and all(has_carry[1:])
    is_a_sum = equation.name in SUMS or (equation.name == "sub" and has_carry[0])
    return (
        is_a_sum
        and sum(has_carry) == 1
        and all(v.shape == equation.result.shape for v in equation.operands if v in tainted)
    )


def _rerun(equation: Equation, *arrays: jax.Array) -> Any:
    return equation.primitive.bind(*arrays, **equation.params)


def find(loop: Loop) -> dict[int, Value]:
    """The carries that are plain sums, each with the term that a step adds."""
    return {
        i: sum_.operands[1]
        for i, (carry, update) in enumerate(zip(loop.carries, loop.updates, strict=True))
        if (sum_ := update.made_by("add")) and sum_.operands[0] is carry
        if loop.uses[carry] == loop.uses[update] == 1
    }


@functools.lru_cache(4096)
def _passes_through(value: Value) -> bool:
    """Whether `value` is summed over the steps by applying its operation to its operands' sums."""
    equation = value.equation
    if not equation or value.level is Level.FIXED:
        return False
    if not all(map(is_float, (value, *equation.operands))):
        return False
    changing = [operand for operand in equation.operands if operand.level is not Level.FIXED]
    if equation.name in (*SUMS, "sub") and not any(map(_is_zero, equation.operands)):
        # Two large sums would cancel, so the operands are summed apart only if that reaches a
        # product.
        return any(map(_whole, _ends(changing)))
    return equation.name in _LINEAR or (equation.name == "mul" and len(changing) == 1)


def _is_zero(value: Value) -> bool:
    while spread := value.made_by("broadcast_in_dim"):
        value = spread.operands[0]
    return not value.shape and value.constant is not None and not value.constant


def _ends(terms: Iterable[Value]) -> list[Value]:
    """Where sums start: the first values behind `terms` that a sum does not pass through."""
    seen: dict[Value, None] = {}
    pending = list(terms)
    while pending:
        if (value := pending.pop()) not in seen:
            seen[value] = None
            if value.equation and _passes_through(value):
                pending += value.equation.operands
    return [value for value in seen if not _passes_through(value)]


def _whole(value: Value) -> Equation | None:
    """The product or scatter-add that makes `value`, if one such call can sum over all steps."""
    equation = value.made_by("dot_general", "scatter-add")
    if not equation or not is_float(value):
        return None
    first, *rest = (operand.level is not Level.FIXED for operand in equation.operands)
    return equation if all(rest) and first == (equation.name == "dot_general") else None


def plain_ends(terms: Iterable[Value]) -> list[Value]:
    """The floats whose own sums `total` needs. A loop can add those up as it goes."""
    return [end for end in _ends(terms) if is_float(end) and not _whole(end)]


def needs(terms: Iterable[Value], summed: Container[Value] = ()) -> list[Value]:
    """The values that `total` will ask for."""
    ends = (end for end in _ends(terms) if end not in summed)
    parts = (whole.operands if (whole := _whole(end)) else [end] for end in ends)
    return [value for part in parts for value in part]


def total(
    init: jax.Array,
    term: Value,
    length: int,
    at_every_step: Callable[[Value], Any],
    summed: Mapping[Value, jax.Array],
) -> jax.Array:
    """`init` plus the sum of `term` over all steps.

    `at_every_step` gives a value stacked over the steps, or once if it is fixed.
    """

    def start(value: Value) -> Any:
        if value in summed:
            return summed[value]
        if equation := _whole(value):
            arrays = map(at_every_step, equation.operands)
            return (_product if equation.name == "dot_general" else _scatter)(equation, *arrays)
        array = _widened(at_every_step(value))
        if value.level is Level.FIXED:
            return array * np.asarray(length).astype(array.dtype)
        return array.sum(0, dtype=array.dtype)

    def linear(equation: Equation, *sums: Any) -> Sequence[Any]:
        if equation.name == "convert_element_type":
            return sums
        arrays = []
        for operand, array in zip(equation.operands, sums, strict=True):
            # A fixed factor counts once, but a fixed term counts once for each step.
            if operand.level is Level.FIXED:
                array = (
                    _widened(at_every_step(operand)) if equation.name == "mul" else start(operand)
                )
            arrays.append(array)
        dtype = np.result_type(*(array.dtype for array in arrays))
        return equation.run(*(array.astype(dtype) for array in arrays))

    (summed_term,) = evaluate([term], {end: start(end) for end in _ends([term])}, linear)
    result: jax.Array = (_widened(init) + summed_term).astype(init.dtype)
    return result


def _widened(array: jax.Array) -> jax.Array:
    return array.astype(np.float32) if is_float(array) and array.dtype.itemsize < 4 else array


def _product(dot: Equation, a: jax.Array, b: jax.Array) -> Any:
    """Sums a product over all steps.

    A small result would leave most of a GPU idle, so then parts of the steps are summed apart.
    """
    contracted, batch = jax.tree.map(lambda axis: axis + 2, dot.params["dimension_numbers"])
    depth = len(a) * math.prod(a.shape[axis - 1] for axis in contracted[0])
    most = min(_BUSY_RESULT // max(dot.result.size, 1), depth // _LEAST_DEPTH, _MOST_PARTS)
    parts = max((n for n in range(1, most + 1) if len(a) % n == 0), default=1)
    numbers = tuple((1, *axes) for axes in contracted), tuple((0, *axes) for axes in batch)
    dtype = np.dtype(np.float64 if dot.result.dtype == np.float64 else np.float32)
    a, b = (x.reshape(parts, len(x) // parts, *x.shape[1:]) for x in (a, b))
    return dot.run(a, b, dimension_numbers=numbers, preferred_element_type=dtype)[0].sum(0)


def _scatter(scatter: Equation, into: jax.Array, indices: jax.Array, updates: jax.Array) -> Any:
    numbers = scatter.params["dimension_numbers"]
    later = {
        name: tuple(axis + 1 for axis in getattr(numbers, name))
        for name in ("update_window_dims", "scatter_indices_batching_dims")
    }
    start = _widened(into) * jnp.asarray(len(indices), _widened(into).dtype)
    mode = scatter.params["mode"]
    return lax.scatter_add(start, indices, _widened(updates), numbers._replace(**later), mode=mode)
