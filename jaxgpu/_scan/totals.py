"""Carries that only add up a term from each step, such as a loss or a weight's gradient.

Their sums are taken in float32, and mostly after the loop. A sum passes through linear operations,
so a weight's gradient is one product over all steps, and no step's share of it is ever stored.
"""

import collections
import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpu._scan.loop import Equation, Level, Loop, Value, evaluate, is_float

_BUSY_RESULT = 128 * 128**2  # A tile for each multiprocessor of a large GPU.
_LEAST_DEPTH, _MOST_PARTS = 512, 64

_SUMS = "add", "add_any"
_LINEAR = {
    *_SUMS,
    *("broadcast_in_dim", "concatenate", "convert_element_type", "neg", "pad", "psum_invariant"),
    *("reduce_sum", "reshape", "rev", "slice", "sub", "transpose"),
}


def find(loop: Loop) -> dict[int, list[Value]]:
    """The carries that are such sums, each with the terms that a step adds."""
    readers: dict[Value, list[Equation | None]] = collections.defaultdict(list)
    for equation in loop.equations:
        for operand in equation.operands:
            readers[operand].append(equation)
    for value in (*loop.updates, *loop.ys):
        readers[value].append(None)

    found = {}
    for i, (value, update) in enumerate(zip(loop.carries, loop.updates, strict=True)):
        terms: list[Value] = []
        while len(readers[value]) == 1 and (sum_ := readers[value][0]) and sum_.name in _SUMS:
            terms += [operand for operand in sum_.operands if operand is not value]
            value = sum_.result
        if value is update and len(readers[value]) == 1:
            found[i] = terms
    return found


def _passes_through(value: Value) -> bool:
    """Whether its sum over the steps is the same operation on the sums of its operands."""
    equation = value.equation
    if not equation or value.level is Level.FIXED:
        return False
    if not all(map(is_float, (value, *equation.operands))):
        return False
    changing = [operand.level is not Level.FIXED for operand in equation.operands]
    is_scaled = equation.name == "mul" and sum(changing) == 1
    return equation.name in _LINEAR or is_scaled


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
    """Its equation, if that can take all steps at once and sum over them by itself."""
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
    terms: Sequence[Value],
    length: int,
    at_every_step: Callable[[Value], Any],
    summed: Mapping[Value, jax.Array],
) -> jax.Array:
    """`at_every_step` gives a value stacked over the steps, or once if it is fixed."""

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
            if operand.level is Level.FIXED:  # A factor counts once, and a term in every step.
                array = (
                    _widened(at_every_step(operand)) if equation.name == "mul" else start(operand)
                )
            arrays.append(array)
        dtype = np.result_type(*(array.dtype for array in arrays))
        return equation.run(*(array.astype(dtype) for array in arrays))

    known = {end: start(end) for end in _ends(terms)}
    evaluate([term for term in terms if term not in known], known, linear)
    return sum((known[term] for term in terms), _widened(init)).astype(init.dtype)


def _widened(array: jax.Array) -> jax.Array:
    return array.astype(np.float32) if is_float(array) and array.dtype.itemsize < 4 else array


def _product(dot: Equation, a: jax.Array, b: jax.Array) -> Any:
    """A small result would leave most of a GPU idle, so parts of the steps are summed apart."""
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
