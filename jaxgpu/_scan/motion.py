"""Moves work out of a loop. What needs no carry goes before it, and what no carry needs, after.

Cheap elementwise work stays inside, because moving it would cost a pass over memory.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxgpu._rewrite import kinds
from jaxgpu._scan import operations, totals
from jaxgpu._scan.graph import Graph
from jaxgpu._scan.loop import (
    Equation,
    Level,
    Loop,
    NotACell,
    NothingToFuse,
    Value,
    equations_of,
    evaluate,
    is_float,
    is_key,
)

_CHEAP = {"add", "add_any", "convert_element_type", "logistic", "mul", "neg", "not", "sub", "tanh"}


@dataclasses.dataclass(frozen=True)
class Motion:
    """`loop` with work moved out, which leaves `inner`.

    Each use of a value from outside `inner` has an input of its own.
    """

    loop: Loop
    inner: Loop
    sources: dict[Value, Value]  # The value of `loop` behind each of `inner`'s consts and xs.
    states: tuple[int, ...]  # The indices of the carries that `inner` keeps.
    summed: tuple[Value, ...]  # The values that `inner` adds up, in carries after the states.
    stored: tuple[Value, ...]  # The values of `loop` that `inner` gives as its ys.
    sums: dict[int, Value]
    moved: list[Equation]

    def run(
        self,
        consts: Sequence[Any],
        init: Sequence[Any],
        xs: Sequence[Any],
        run_inner: Callable[..., Any],
    ) -> tuple[list[Any], list[Any]]:
        """Like `Loop.run`. `run_inner` is called in place of `inner.run`."""
        loop, inner = self.loop, self.inner
        known = dict(zip((*loop.consts, *loop.xs), (*consts, *xs), strict=True))

        def at_every_step(value: Value) -> Any:
            return evaluate([value], known, _over_steps)[0]

        def stacked(value: Value) -> Any:
            array = at_every_step(value)
            is_fixed = value.level is Level.FIXED
            return jnp.broadcast_to(array, (loop.length, *value.shape)) if is_fixed else array

        last, stored = run_inner(
            [at_every_step(self.sources[v]) for v in inner.consts],
            [
                *(init[i] for i in self.states),
                *(jnp.zeros(v.shape, np.float32) for v in self.summed),
            ],
            [at_every_step(self.sources[v]) for v in inner.xs],
        )
        known.update(zip(self.stored, stored, strict=True))
        final = dict(zip(self.states, last, strict=False))
        summed = dict(zip(self.summed, last[len(self.states) :], strict=True))
        for i, update in enumerate(loop.updates):
            if i in self.sums:
                final[i] = totals.total(init[i], self.sums[i], loop.length, at_every_step, summed)
            elif i not in final:
                final[i] = stacked(update)[0 if loop.reverse else -1]
        return [final[i] for i in range(len(init))], list(map(stacked, loop.ys))

    def moved_products(self) -> int:
        def count(loop: Loop) -> int:
            dots = (e for e in loop.equations if e.name == operations.PRODUCT)
            return len({dot.origin[-1] for dot in dots if dot.result.level is not Level.FIXED})

        return count(self.loop) - count(self.inner)

    def largest_stack_bytes(self) -> int:
        """The size of the largest array that moving work makes exist for all steps at once."""
        values = [v for equation in self.moved for v in equation.results] + list(self.stored)
        sizes = (v.size * v.dtype.itemsize for v in values if v.level is not Level.FIXED)
        return self.loop.length * int(max(sizes, default=0))


def _over_steps(equation: Equation, *arrays: Any) -> Sequence[Any]:
    axes = [None if v.level is Level.FIXED else 0 for v in equation.operands]
    run = jax.vmap(equation.run, axes) if 0 in axes else equation.run
    return run(*arrays)


def states_of(loop: Loop) -> list[int]:
    """The carries that a step reads, other than to add to them."""
    sums = totals.find(loop)
    return [i for i, carry in enumerate(loop.carries) if carry in loop.uses and i not in sums]


def autonomous(loop: Loop) -> list[int]:
    """The keys, counters and clocks among the states, if they need no other kind of state."""

    def needs(i: int) -> set[int]:
        update = loop.updates[i]
        read = {update} | {v for equation in equations_of([update]) for v in equation.operands}
        return {j for j, carry in enumerate(loop.carries) if carry in read}

    states, carries = states_of(loop), loop.carries
    found = {i: needs(i) for i in states if not is_float(carries[i]) or carries[i].size == 1}
    while dependent := [i for i in found if not found[i] <= found.keys()]:
        del found[dependent[0]]
    return list(found) if len(found) < len(states) else []


def move(loop: Loop, keep_cheap_work: bool = True) -> Motion:
    states, sums = states_of(loop), totals.find(loop)
    if not states:
        raise NothingToFuse("no step needs the one before")
    updates = [loop.updates[i] for i in states]
    inside = {e for e in equations_of(updates) if any(v.is_carried for v in e.operands)}
    for equation in sorted(inside, key=lambda equation: equation.serial):
        _check_inside(equation)
    unread = [v for i, v in enumerate(loop.updates) if i not in states and i not in sums]
    terms = list(sums.values())
    summed: list[Value] = []
    if keep_cheap_work:
        _keep_outputs([*loop.ys, *totals.needs(terms)], inside)
        _keep_inputs(updates, inside)
        summed = [v for v in totals.plain_ends(terms) if v.equation in inside and v.is_carried]

    at_hand = {v for e in inside for v in e.results if v.is_carried}
    at_hand |= {loop.carries[i] for i in states}
    wanted = [*loop.ys, *unread, *totals.needs(terms, summed)]
    after = equations_of(wanted, at_hand)
    stored = [v for v in (*wanted, *(v for e in after for v in e.operands)) if v in at_hand]
    stored = list(dict.fromkeys(stored))

    inner, sources = _extract(loop, states, inside, summed, stored)
    moved = equations_of([*sources.values(), *wanted], at_hand)
    for equation in moved:
        _check_moved(equation)
    return Motion(loop, inner, sources, tuple(states), tuple(summed), tuple(stored), sums, moved)


def _check_inside(equation: Equation) -> None:
    name = equation.name
    if name == operations.PRODUCT and all(v.level is not Level.FIXED for v in equation.operands):
        raise NotACell("its weights change from step to step", equation)
    others = {*operations.REGROUPING, *operations.REDUCTIONS}
    others |= {operations.PRODUCT, operations.LOOK_UP}
    if name not in others and not operations.is_elementwise(equation):
        raise NotACell("its step has an operation that no cell may have", equation)
    for value in (*equation.operands, *equation.results):
        if value.dtype not in operations.DTYPES:
            raise NotACell(f"its step computes in {value.dtype}", equation)


def _check_moved(equation: Equation) -> None:
    site = equation.params.get("site", equation)
    held: list[Any] = [v.aval for jaxpr in core.jaxprs_in_params(site.params) for v in jaxpr.invars]
    if any(aval.sharding.mesh.explicit_axes for aval in held):
        raise NotACell("its step holds a loop or a branch with explicit shardings", equation)
    if all(v.level is Level.FIXED for v in equation.operands):
        return
    # Under vmap, only the default generator gives the bits that it gives for each key alone.
    draws = equation.name == "rng_bit_generator" or any(
        is_key(v) and "rbg" in str(v.dtype) for v in equation.operands
    )
    if draws or not kinds.can_be_mapped(equation.primitive, equation.params):
        raise NotACell("its step has an operation that cannot take all steps at once", equation)


def _keep_outputs(wanted: Sequence[Value], inside: set[Equation]) -> None:
    """Adds to `inside` the elementwise work, pads and concatenations from states to `wanted`."""
    for equation in equations_of(wanted):
        carried = [v for v in equation.operands if v.is_carried]
        if not carried or not all(v.equation is None or v.equation in inside for v in carried):
            continue
        is_cheap = equation.name in ("concatenate", "pad") or (
            operations.is_elementwise(equation)
            and any(v.size == equation.result.size for v in carried)
        )
        if is_cheap and operations.has_known_dtypes(equation):
            inside.add(equation)


def _keep_inputs(updates: Sequence[Value], inside: set[Equation]) -> None:
    """Adds to `inside` the regrouping and the cheapest arithmetic between inputs and states."""
    pending = [*updates, *(v for equation in inside for v in _elements_read(equation))]
    while pending:
        value = pending.pop()
        equation = value.equation
        if not equation or equation in inside or not operations.has_known_dtypes(equation):
            continue
        is_cheap = equation.name in _CHEAP or equation.name in operations.REGROUPING
        if equation.name == "broadcast_in_dim" or (is_cheap and value.level is Level.PER_STEP):
            inside.add(equation)
            pending += equation.operands


def _elements_read(equation: Equation) -> Sequence[Value]:
    """The operands of `equation`, other than weights and look-up tables."""
    if equation.name in (operations.PRODUCT, operations.LOOK_UP):
        return [v for v in equation.operands if v.is_carried]
    return equation.operands


def _extract(
    loop: Loop,
    states: Sequence[int],
    inside: set[Equation],
    summed: Sequence[Value],
    stored: Sequence[Value],
) -> tuple[Loop, dict[Value, Value]]:
    own = {loop.carries[i]: loop.carries[i] for i in states}
    sources: dict[Value, Value] = {}

    def as_input(value: Value) -> Value:
        sources[new := Value(value.shape, value.dtype, value.level)] = value
        return new

    def read(value: Value) -> Value:
        if value.constant is not None and not value.shape:
            return value
        return own[value] if value in own else as_input(value)

    for equation in sorted(inside, key=lambda equation: equation.serial):
        elements = _elements_read(equation)
        operands = [read(v) if v in elements else as_input(v) for v in equation.operands]
        own[equation.result] = equation.on(operands, equation.results).result
    updates = tuple(read(loop.updates[i]) for i in states)
    ys = tuple(own[value] for value in stored)
    consts, xs = (
        tuple(v for v in sources if v.level is at) for at in (Level.FIXED, Level.PER_STEP)
    )
    carries = tuple(loop.carries[i] for i in states)
    for value in summed:
        assert value.equation
        carries += (Value(value.shape, np.dtype(np.float32), Level.CARRIED),)
        updates += (*Graph().call(jnp.add, carries[-1], own[value], instead_of=value.equation),)
    return Loop(consts, carries, xs, updates, ys, loop.length, loop.reverse), sources
