"""Rules for `h.at[2].set(x)` and its kin, which at a constant place only regroup units."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jaxgpu._rewrite.loops import LoopSite
from jaxgpu._scan.graph import Graph, Rule, is_plain_array
from jaxgpu._scan.loop import Equation, Level, Value, equations_of, evaluate

_MOST_CONSTANTS = 16  # The most elements in any value that a constant index is computed from.
# The primitives that JAX makes indices with.
_INDEXING = {
    "add",
    "broadcast_in_dim",
    "concatenate",
    "convert_element_type",
    "copy",
    "lt",
    "select_n",
}


def with_places_inside(equations: Sequence[core.JaxprEqn]) -> list[core.JaxprEqn]:
    """JAX's derivatives move a step's constant indices out of the loop. This copies them back."""
    makers: dict[Any, list[core.JaxprEqn]] = {}
    found = []
    for equation in equations:
        variables = [v for v in equation.invars if not isinstance(v, core.Literal)]
        if equation.primitive.name in _INDEXING and all(v in makers for v in variables):
            result: Any = equation.outvars[0]
            if (
                result.aval.dtype in (np.bool, np.int32)
                and is_plain_array(result.aval)
                and result.aval.size <= _MOST_CONSTANTS
            ):
                makers[result] = [*(maker for v in variables for maker in makers[v]), equation]
        is_a_scan = equation.primitive is core.primitives.scan_p
        needs_them = is_a_scan and not equation.effects and any(v in makers for v in variables)
        found.append(_with_makers(equation, makers) if needs_them else equation)
    return found


def _with_makers(scan: core.JaxprEqn, makers: dict[Any, list[core.JaxprEqn]]) -> Any:
    """Copies `makers` into the step, which then ignores the consts that they make.

    The scan keeps all its operands.
    """
    body = scan.params["jaxpr"]
    inputs = list(body.jaxpr.invars)
    added: dict[Any, core.JaxprEqn] = {}
    for i, given in enumerate(LoopSite.of(scan).parts(scan.invars)[0]):
        if not isinstance(given, core.Literal) and given in makers:
            added |= {maker.outvars[0]: maker for maker in makers[given]}
            copy: Any = {"primitive": core.primitives.copy_p, "params": {}}
            added[inputs[i]] = added[given].replace(invars=[given], outvars=[inputs[i]], **copy)
            inputs[i] = core.Var(inputs[i].aval)
    if not added:
        return scan
    step = body.jaxpr.replace(invars=inputs, eqns=[*added.values(), *body.eqns])
    step = step if isinstance(body, core.Jaxpr) else body.replace(jaxpr=step)
    return scan.replace(params=scan.params | {"jaxpr": step})


def _known(values: Sequence[Value]) -> list[int] | None:
    """The elements of `values` as integers, or None unless they follow from literals alone."""
    if any(value.level is not Level.FIXED for value in values):
        return None
    for value in (*values, *(v for equation in equations_of(values) for v in equation.operands)):
        if value.size > _MOST_CONSTANTS or (value.constant is None and not value.equation):
            return None
    with jax.ensure_compile_time_eval():
        return [int(n) for array in evaluate(values, {}, Equation.run) for n in np.ravel(array)]


def _clamped(starts: Sequence[int], sizes: Sequence[int], shape: Sequence[int]) -> list[int]:
    return [max(0, min(i, n - size)) for i, size, n in zip(starts, sizes, shape, strict=True)]


def _place(equation: Equation, axes: Sequence[int], sizes: Sequence[int]) -> list[int] | None:
    """Where the one window of a gather or a scatter starts, if that is known and in bounds."""
    x, indices = equation.operands[:2]
    if not x.is_carried and not equation.result.is_carried:
        return None
    if indices.size != len(axes) or equation.params["dimension_numbers"].operand_batching_dims:
        return None
    if (known := _known([indices])) is None:
        return None
    starts = [dict(zip(axes, known, strict=True)).get(axis, 0) for axis in range(len(x.shape))]
    return starts if starts == _clamped(starts, sizes, x.shape) else None


def _window(x: jax.Array, starts: Sequence[int], sizes: Sequence[int]) -> jax.Array:
    return lax.slice(x, starts, [start + size for start, size in zip(starts, sizes, strict=True)])


def _replaced(x: jax.Array, new: jax.Array, starts: Sequence[int], axis: int = 0) -> jax.Array:
    if x.shape == new.shape:
        return new
    sizes = starts[axis], new.shape[axis], x.shape[axis] - starts[axis] - new.shape[axis]
    before, middle, after = lax.split(x, sizes, axis)
    return lax.concatenate([before, _replaced(middle, new, starts, axis + 1), after], axis)


def _dynamic_slice(graph: Graph, equation: Equation) -> Sequence[Value] | None:
    (x, *indices), sizes = equation.operands, equation.result.shape
    if not x.is_carried or (known := _known(indices)) is None:
        return None
    starts = _clamped(known, sizes, x.shape)
    return graph.call(lambda x: _window(x, starts, sizes), x, instead_of=equation)


def _dynamic_update_slice(graph: Graph, equation: Equation) -> Sequence[Value] | None:
    x, new, *indices = equation.operands
    if not equation.result.is_carried or (known := _known(indices)) is None:
        return None
    starts = _clamped(known, new.shape, x.shape)
    return graph.call(lambda x, new: _replaced(x, new, starts), x, new, instead_of=equation)


def _gather(graph: Graph, equation: Equation) -> Sequence[Value] | None:
    sizes = equation.params["slice_sizes"]
    starts = _place(equation, equation.params["dimension_numbers"].start_index_map, sizes)
    if starts is None:
        return None

    def gather(x: jax.Array) -> jax.Array:
        return _window(x, starts, sizes).reshape(equation.result.shape)

    return graph.call(gather, equation.operands[0], instead_of=equation)


def _scatter(graph: Graph, equation: Equation) -> Sequence[Value] | None:
    (x, _, new), numbers = equation.operands, equation.params["dimension_numbers"]
    own = (new.shape[axis] for axis in numbers.update_window_dims)
    flat = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    sizes = [1 if axis in flat else next(own) for axis in range(len(x.shape))]
    if (starts := _place(equation, numbers.scatter_dims_to_operand_dims, sizes)) is None:
        return None

    def scatter(x: jax.Array, new: Any) -> jax.Array:
        new = new.reshape(sizes)
        if equation.name != "scatter":
            new = _UPDATES[equation.name](_window(x, starts, sizes), new)
        return _replaced(x, new, starts)

    return graph.call(scatter, x, new, instead_of=equation)


_UPDATES = {"scatter-add": lax.add, "scatter-sub": lax.sub, "scatter-mul": lax.mul}

RULES: dict[str, Sequence[Rule]] = {
    **dict.fromkeys(("scatter", *_UPDATES), (_scatter,)),
    "dynamic_slice": [_dynamic_slice],
    "dynamic_update_slice": [_dynamic_update_slice],
    "gather": [_gather],
}
