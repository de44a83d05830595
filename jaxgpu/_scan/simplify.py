"""Rules that rewrite the many primitives of a step in terms of the few that later passes know."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxgpu._rewrite import deferred
from jaxgpu._rewrite.loops import LoopSite
from jaxgpu._scan.graph import Graph, Rule
from jaxgpu._scan.loop import Equation, Level, Value, is_float, is_key
from jaxgpu.ffi.primitive import Op, named, pick

MOST_INNER_STEPS = 16

# table[index] for a flat table, at each place of `index`. An index out of range is clamped.
look_up_p = core.Primitive("jaxgpu_look_up")
look_up_p.def_abstract_eval(lambda table, index: index.update(dtype=table.dtype))
look_up_p.def_impl(lambda table, index: jnp.take(table, index, mode="clip"))
jax.interpreters.mlir.register_lowering(
    look_up_p, jax.interpreters.mlir.lower_fun(look_up_p.impl, multiple_results=False)
)
jax.interpreters.batching.primitive_batchers[look_up_p] = lambda args, axes: (
    jax.vmap(look_up_p.impl, tuple(axes))(*args),
    0,
)


def _as(fn: Any, *, only_if_carried: bool = False) -> Rule:
    """The rule that replaces an equation by `fn(equation, *arrays)`."""

    def rule(graph: Graph, equation: Equation) -> Sequence[Value] | None:
        if only_if_carried and not any(v.is_carried for v in equation.operands):
            return None
        run = functools.partial(fn, equation)
        return graph.call(run, *equation.operands, instead_of=equation)

    return rule


def _changes_nothing(graph: Graph, equation: Equation) -> Sequence[Value] | None:
    (x,), y = equation.operands, equation.result
    is_same = (x.shape, x.dtype) == (y.shape, y.dtype) and not equation.params.get("dimensions")
    return [x] if is_same else None


def _reshape(equation: Equation, x: jax.Array) -> jax.Array:
    return lax.reshape(x, equation.result.shape)


def _transposing_reshape(graph: Graph, equation: Equation) -> Sequence[Value] | None:
    if (order := equation.params["dimensions"]) is None:
        return None
    return _as(lambda equation, x: _reshape(equation, lax.transpose(x, order)))(graph, equation)


def _split(equation: Equation, x: jax.Array) -> list[jax.Array]:
    sizes, axis = equation.params["sizes"], equation.params["axis"]
    ends = np.cumsum(sizes).tolist()
    return [
        lax.slice_in_dim(x, end - n, end, axis=axis) for n, end in zip(sizes, ends, strict=True)
    ]


def _without_empty_parts(graph: Graph, equation: Equation) -> Sequence[Value] | None:
    parts = [part for part in equation.operands if part.size]
    if len(parts) in (0, len(equation.operands)):
        return None
    axis = equation.params["dimension"]
    return graph.call(lambda *xs: lax.concatenate(xs, axis), *parts, instead_of=equation)


def _stack(equation: Equation, *xs: jax.Array) -> jax.Array:
    axis = equation.params["axis"]
    return lax.concatenate([lax.expand_dims(x, [axis]) for x in xs], axis)


def _unstack(equation: Equation, x: jax.Array) -> list[jax.Array]:
    axis = equation.params["axis"]
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


def _tile(equation: Equation, x: jax.Array) -> jax.Array:
    pairs = [n for pair in zip(equation.params["reps"], x.shape, strict=True) for n in pair]
    return _reshape(equation, lax.broadcast_in_dim(x, pairs, range(1, len(pairs), 2)))


def _integer_power(equation: Equation, x: jax.Array) -> jax.Array:
    exponent = equation.params.get("y", 2)
    power = None
    for bit in f"{abs(exponent):b}":
        power = power if power is None else power * power
        if bit == "1":
            power = x if power is None else power * x
    power = jnp.ones_like(x) if power is None else power
    return 1 / power if exponent < 0 else power


def _power(graph: Graph, equation: Equation) -> Sequence[Value] | None:
    if len({v.dtype for v in equation.operands}) == 1:
        return None
    return _as(lambda _, x, y: lax.pow(x, y.astype(x.dtype)))(graph, equation)


def _position_of_extreme(graph: Graph, equation: Equation) -> Sequence[Value] | None:
    """Rewrites a carried argmin or argmax as the one form that cells have: floats to int32."""
    (x,), (axis,), dtype = equation.operands, equation.params["axes"], equation.result.dtype
    if not x.is_carried or (equation.name == "argmax" and is_float(x) and dtype == np.int32):
        return None

    def position(x: jax.Array) -> jax.Array:
        if not is_float(x):
            extreme = (jnp.max if equation.name == "argmax" else jnp.min)(x, axis, keepdims=True)
            x = (x == extreme).astype(np.float32)
        elif equation.name == "argmin":
            x = -x
        return lax.argmax(x, axis, np.int32).astype(dtype)

    return graph.call(position, x, instead_of=equation)


def _is_a_look_up(equation: Equation) -> bool:
    table, *indices = equation.operands
    is_small = 0 < table.size < 2**31 and all(v.dtype == np.int32 for v in indices)
    return table.level is Level.FIXED and equation.result.is_carried and is_small


def _look_up(equation: Equation, table: jax.Array, starts: dict[int, Any], first: Any) -> Any:
    """`first` is each result's place in the flat table if every start is zero."""
    sizes = equation.params["slice_sizes"]
    inside = True
    for axis, start in starts.items():
        clamped = lax.clamp(np.int32(0), start, np.int32(table.shape[axis] - sizes[axis]))
        inside &= clamped == start
        first += clamped * np.int32(math.prod(table.shape[axis + 1 :]))
    found = look_up_p.bind(table.reshape(-1), first)
    if equation.params.get("mode") is not lax.GatherScatterMode.FILL_OR_DROP:
        return found
    return jnp.where(inside, found, np.asarray(equation.params["fill_value"], table.dtype))


def _places(table: jax.Array) -> jax.Array:
    return jnp.arange(table.size, dtype=np.int32).reshape(table.shape)


def _gather(graph: Graph, equation: Equation) -> Sequence[Value] | None:
    def gather(equation: Equation, table: jax.Array, indices: jax.Array) -> Any:
        numbers, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
        first = lax.gather(_places(table), jnp.zeros_like(indices), numbers, sizes, mode="clip")
        starts = {
            axis: lax.expand_dims(lax.index_in_dim(indices, i, -1, False), numbers.offset_dims)
            for i, axis in enumerate(numbers.start_index_map)
        }
        return _look_up(equation, table, starts, first)

    return _as(gather)(graph, equation) if _is_a_look_up(equation) else None


def _dynamic_slice(graph: Graph, equation: Equation) -> Sequence[Value] | None:
    def dynamic_slice(equation: Equation, table: jax.Array, *starts: jax.Array) -> Any:
        first = lax.slice(_places(table), [0] * table.ndim, equation.result.shape)
        return _look_up(equation, table, dict(enumerate(starts)), first)

    return _as(dynamic_slice)(graph, equation) if _is_a_look_up(equation) else None


def _cond(graph: Graph, equation: Equation) -> Sequence[Value] | None:
    """A cond on carried values computes every branch and selects, as under `vmap`."""
    if not any(v.is_carried for v in equation.operands):
        return None
    which, *operands = equation.operands
    branches = [graph.inline(jaxpr, operands, equation) for jaxpr in equation.params["branches"]]
    return [
        graph.call(lax.select_n, which, *cases, instead_of=equation)[0]
        for cases in zip(*branches, strict=True)
    ]


def _short_loop(graph: Graph, equation: Equation) -> Sequence[Value] | None:
    """Unrolls a short scan within a step, such as an integrator's."""
    site = equation.params.get("site", equation)
    if site.primitive.name != "scan" or not any(v.is_carried for v in equation.operands):
        return None
    body, length = site.params["jaxpr"], site.params["length"]
    if not 0 < length <= MOST_INNER_STEPS:
        return None
    consts, carries, xs = LoopSite.counted(
        site.primitive, site.params, equation.operands, equation.results
    ).parts(equation.operands)

    def of_step(t: int, *arrays: jax.Array) -> list[jax.Array]:
        return [lax.index_in_dim(x, t, keepdims=False) for x in arrays]

    ys = {}
    for t in range(length)[:: -1 if site.params["reverse"] else 1]:
        x = graph.call(functools.partial(of_step, t), *xs, instead_of=equation)
        results = graph.inline(body, [*consts, *carries, *x], equation)
        carries, ys[t] = results[: len(carries)], results[len(carries) :]
    stacks = zip(*(ys[t] for t in range(length)), strict=True)
    return [
        *carries,
        *(graph.call(lambda *y: jnp.stack(y), *y, instead_of=equation)[0] for y in stacks),
    ]


def empty(graph: Graph, equation: Equation) -> Sequence[Value] | None:
    """Replaces empty results by constants, so that they depend on nothing."""
    if any(value.size or is_key(value) for value in equation.results):
        return None
    return [graph.constant(np.zeros(value.shape, value.dtype), value) for value in equation.results]


def own_op(graph: Graph, equation: Equation) -> Sequence[Value] | None:
    """Replaces one of jaxgpu's ops on carried values by its plain-JAX reference."""
    op, params = equation.primitive, equation.params
    if not isinstance(op, Op):
        return None

    def reference(equation: Equation, *arrays: jax.Array) -> list[Any]:
        operands = named(params["operands"], arrays)
        return pick(params["results"], op.reference(operands, params["results"], params["config"]))

    return _as(reference, only_if_carried=True)(graph, equation)


RULES: dict[str, Sequence[Rule]] = {
    **dict.fromkeys(("convert_element_type", "slice"), (_changes_nothing,)),
    **dict.fromkeys(("argmax", "argmin"), (_position_of_extreme,)),
    **dict.fromkeys(("integer_pow", "square"), (_as(_integer_power),)),
    **dict.fromkeys(("scan", deferred.primitive.name), (_short_loop,)),
    "concatenate": [_without_empty_parts],
    "cond": [_cond],
    "dynamic_slice": [_dynamic_slice],
    "gather": [_gather],
    "log2": [_as(lambda _, x: jnp.log(x) * (1 / math.log(2)))],
    "one_minus_square": [_as(lambda _, x: (1 + x) * (1 - x))],
    "pow": [_power],
    "reshape": [_changes_nothing, _transposing_reshape],
    "split": [_as(_split)],
    "squeeze": [_as(_reshape)],
    "stack": [_as(_stack)],
    "tile": [_as(_tile)],
    "unstack": [_as(_unstack)],
}
