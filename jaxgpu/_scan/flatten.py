"""The first pass: from a scan's equation to a flat `Loop`."""

from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np

from jaxgpu._rewrite.loops import LoopSite
from jaxgpu._scan import keys, products, simplify, totals, windows
from jaxgpu._scan.graph import Graph, Rule, is_plain_array
from jaxgpu._scan.loop import Equation, Level, Loop, NotACell, NothingToFuse, Value


def _rules(name: str) -> list[Rule]:
    modules = simplify, windows, products, keys
    return [
        simplify.empty,
        simplify.own_op,
        *(rule for module in modules for rule in module.RULES.get(name, ())),
    ]


def unchanged(site: LoopSite) -> list[int]:
    """The carries that a step only passes on."""
    body = site.params["jaxpr"].jaxpr
    return [i for i, carry in enumerate(site.parts(body.invars)[1]) if body.outvars[i] is carry]


def flatten(site: LoopSite, avals: Sequence[Any], given: Collection[int] = ()) -> Loop:
    """The scan as a flat `Loop`, in which a carried random key is its two uint32 words.

    The carries that are `unchanged` become the last consts, and those that are `given` the last xs.
    """
    body = site.params["jaxpr"]
    if not all(map(is_plain_array, avals)):
        raise NotACell(
            "it has an input whose size is symbolic, or that is a partial sum over a mesh"
        )
    if site.params["length"] == 0:
        raise NothingToFuse("it has no steps")
    if not all(aval.size for aval in site.parts(avals)[1]):
        raise NothingToFuse("it carries an empty array")

    graph = Graph(_rules)
    const_types, carry_types, x_types = site.parts(body.in_avals)
    consts = [Value(a.shape, a.dtype, Level.FIXED) for a in const_types]
    xs = [Value(a.shape, a.dtype, Level.PER_STEP) for a in x_types]
    carries, operands, fixed = [], [], unchanged(site)
    # Wrapping and unwrapping keys needs an origin for messages. It cannot be at fault, so the
    # step's first equation serves.
    first = Equation(site.primitive, (), {}, tuple(body.eqns[:1]))
    if not first.origin:
        raise NothingToFuse("its step computes nothing")
    for i, aval in enumerate(carry_types):
        level = Level.FIXED if i in fixed else Level.PER_STEP if i in given else Level.CARRIED
        if keys.is_default(aval):
            carries.append(Value((*aval.shape, 2), np.dtype(np.uint32), level))
            operands += graph.call(keys.wrap, carries[-1], instead_of=first)
        else:
            carries.append(Value(aval.shape, aval.dtype, level))
            operands.append(carries[-1])

    results = graph.inline(body, [*consts, *operands, *xs])
    updates = [
        graph.call(jax.random.key_data, v, instead_of=first)[0] if keys.is_default(v) else v
        for v in results[: len(carries)]
    ]
    kept = [i for i in range(len(carries)) if i not in (*given, *fixed)]
    loop = Loop(
        (*consts, *(carries[i] for i in fixed)),
        tuple(carries[i] for i in kept),
        (*xs, *(carries[i] for i in given)),
        tuple(updates[i] for i in kept),
        tuple(results[len(carries) :]),
        site.params["length"],
        site.params["reverse"],
    )
    return totals.with_plain_sums(loop, graph)
