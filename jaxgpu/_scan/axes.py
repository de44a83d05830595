"""Finds which axes of a step's values count rows, by following each axis through the equations.

Sizes alone cannot tell, since a batch may be as large as a layer is wide. Axes that an equation
ties together form a class. A class is *mixed* if some equation lets its places meet, and is then
units. Rows are the classes that are never mixed.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxgpu._scan import operations, products
from jaxgpu._scan.loop import Equation, Loop, NotACell, Value

Axis: TypeAlias = tuple[Value, int]

MOST_UNITS = 2**18  # The most units in one row of one value.
_MOST_UNMIXED_UNITS = 2**14


@dataclasses.dataclass(frozen=True)
class Axes:
    """Which axes count groups and rows. Groups have their own weights, as in a `vmap` of models."""

    group_shape: tuple[int, ...]
    row_shape: tuple[int, ...]
    # For each axis of groups or rows, its index in (*group_shape, *row_shape).
    places: dict[Axis, int]

    def unit_shape(self, value: Value) -> tuple[int, ...]:
        """The shape of `value` in one row."""
        return tuple(1 if (value, a) in self.places else n for a, n in enumerate(value.shape))

    def units(self, value: Value) -> int:
        return math.prod(self.unit_shape(value))

    def is_units(self, value: Value, axis: int) -> bool:
        return (value, axis) not in self.places

    def order(self, value: Value) -> tuple[int | None, ...]:
        """For each axis of (*group_shape, *row_shape), the matching axis of `value`, or None."""
        own = {self.places.get((value, axis)): axis for axis in range(len(value.shape))}
        return tuple(map(own.get, range(len(self.group_shape) + len(self.row_shape))))

    def to_rows(self, value: Value, array: jax.Array) -> jax.Array:
        """From [steps, *value.shape] to [steps, groups, rows, units]. Groups and rows may be 1."""
        order, count = self.order(value), len(self.group_shape)
        rest = [axis for axis in range(len(value.shape)) if axis not in order]
        array = array.transpose(0, *(a + 1 for a in (*order, *rest) if a is not None))
        own = [1 if axis is None else value.shape[axis] for axis in order]
        groups = self.group_shape if math.prod(own[:count]) > 1 else own[:count]
        rows = self.row_shape if math.prod(own[count:]) > 1 else own[count:]
        steps, units = len(array), self.units(value)
        array = jnp.broadcast_to(array.reshape(steps, *own, units), (steps, *groups, *rows, units))
        return array.reshape(steps, math.prod(groups), math.prod(rows), units)

    def from_rows(self, value: Value, array: jax.Array) -> jax.Array:
        """The inverse of `to_rows`, for an array that has every group and row."""
        order = self.order(value)
        rest = [axis for axis in range(len(value.shape)) if axis not in order]
        shape = *self.group_shape, *self.row_shape, *(value.shape[axis] for axis in rest)
        chosen: list[Any] = [0 if axis is None else slice(None) for axis in order]
        array = array.reshape(len(array), *shape)[:, *chosen]
        present = [axis for axis in (*order, *rest) if axis is not None]
        return array.transpose(0, *(present.index(axis) + 1 for axis in range(len(present))))


class _Classes:
    """A union-find of the axes that equations tie together. Axes of size 1 belong to no class."""

    def __init__(self) -> None:
        self._parents: dict[Axis, Axis] = {}
        self.mixed: list[tuple[Axis, Equation]] = []

    def find(self, axis: Axis) -> Axis:
        while (parent := self._parents.setdefault(axis, axis)) != axis:
            self._parents[axis] = axis = self._parents[parent]
        return axis

    def of(self, value: Value, axes: Iterable[int] | None = None) -> list[Axis]:
        axes = range(len(value.shape)) if axes is None else axes
        return [self.find((value, axis)) for axis in axes if value.shape[axis] > 1]

    def tie(self, a: Value, b: Value, pairs: Iterable[tuple[int, int]]) -> None:
        for i, j in pairs:
            if a.shape[i] == b.shape[j] > 1:
                self._parents[self.find((a, i))] = self.find((b, j))

    def mix(self, value: Value, axes: Iterable[int], equation: Equation) -> None:
        self.mixed += [(axis, equation) for axis in self.of(value, axes)]


def find(loop: Loop) -> Axes:
    classes = _Classes()
    for equation in loop.equations:
        _follow(equation, classes)
    for carry, update in zip(loop.carries, loop.updates, strict=True):
        classes.tie(carry, update, _same(range(len(carry.shape))))
    dots = [e for e in loop.equations if e.name == operations.PRODUCT]
    firsts = [(dot, side.value, min(side.free)) for dot in dots if (side := _operand(dot)).free]
    for _, value, axis in firsts[1:]:  # Cells that never meet may still share their rows.
        if not set(classes.of(value)) & set(classes.of(firsts[0][1])):
            classes.tie(value, firsts[0][1], [(axis, firsts[0][2])])
    values = [*loop.carries, *loop.consts, *loop.xs, *(e.result for e in loop.equations)]
    for value in values:
        own = classes.of(value)
        if value.equation and (twice := [c for c in own if own.count(c) > 1]):
            classes.mixed.append((twice[0], _transposition(loop) or value.equation))

    blamed: dict[Axis, Equation] = {}
    for mixed, equation in sorted(classes.mixed, key=lambda pair: pair[1] in dots):
        blamed.setdefault(classes.find(mixed), equation)
    rows = _candidates(loop, classes)
    rows = [c for c in rows if c not in blamed and all(classes.of(v).count(c) < 2 for v in values)]
    for dot, value, axis in firsts:
        has_rows = any(c in rows for c in classes.of(value, _operand(dot).free))
        if not has_rows and (lost := classes.of(value, [axis])):
            if lost[0] in blamed:
                raise NotACell("its step mixes rows", blamed[lost[0]])
            raise NotACell("its step's products and sums do not all have the same rows", dot)

    batched = {c for dot in dots for c in classes.of(_operand(dot).value, _operand(dot).batch)}
    groups, rows = [c for c in rows if c in batched], [c for c in rows if c not in batched]
    order = {c: place for place, c in enumerate(groups + rows)}
    every_axis = ((value, axis) for value in values for axis in range(len(value.shape)))
    places = {axis: order[c] for axis in every_axis if (c := classes.find(axis)) in order}
    group_shape, row_shape = (tuple(v.shape[a] for v, a in part) for part in (groups, rows))
    axes = Axes(group_shape, row_shape, places)
    for value in (*loop.carries, *(e.result for e in loop.equations)):
        if not 0 < axes.units(value) <= MOST_UNITS or not value.size:
            raise NotACell(f"its step has a value with {axes.units(value)} units", value.equation)
    return axes


def _operand(dot: Equation) -> products.Side:
    return products.sides(dot)[0]


def _transposition(loop: Loop) -> Equation | None:
    """An equation that may have exchanged two axes of one size."""
    turns = (e for e in loop.equations if e.name == "transpose")
    return next((e for e in turns if e.result.shape == e.operands[0].shape), None)


def _candidates(loop: Loop, classes: _Classes) -> list[Axis]:
    """The classes that may be rows: the largest carry's, if every product and reduction has them.

    A product or a reduction that lacked such a class would be repeated in every row.
    """
    traded = [_operand(e).value for e in loop.equations if e.name == operations.PRODUCT]
    traded += [e.operands[0] for e in loop.equations if e.name in operations.REDUCTIONS]
    largest = classes.of(max(loop.carries, key=lambda carry: carry.size))
    if not traded and largest and (last := largest[-1])[0].shape[last[1]] <= _MOST_UNMIXED_UNITS:
        # Keep the last axis as units, so that neighbouring threads have neighbouring values.
        largest.pop()
    return [c for c in dict.fromkeys(largest) if all(c in classes.of(v) for v in traded)]


def _same(axes: Iterable[int]) -> list[tuple[int, int]]:
    return [(axis, axis) for axis in axes]


def _follow(equation: Equation, classes: _Classes) -> None:
    name, params, y = equation.name, equation.params, equation.result
    x = equation.operands[0]
    if name == operations.PRODUCT:
        operand, weights = products.sides(equation)
        for side in operand, weights:
            classes.tie(
                side.value, y, [*side.free.items(), *((a, i) for i, a in enumerate(side.batch))]
            )
            classes.mix(side.value, side.contracted, equation)
        classes.mix(weights.value, weights.free, equation)
    elif name in operations.REDUCTIONS:
        kept = [axis for axis in range(len(x.shape)) if axis not in params["axes"]]
        classes.tie(y, x, enumerate(kept))
        classes.mix(x, params["axes"], equation)
    elif name == "broadcast_in_dim":
        classes.tie(x, y, enumerate(params["broadcast_dimensions"]))
    elif name == "transpose":
        classes.tie(y, x, enumerate(params["permutation"]))
    elif name == "reshape":
        pairs = _untouched_by_reshape(x.shape, y.shape)
        classes.tie(x, y, pairs)
        for i, value in enumerate((x, y)):
            classes.mix(value, set(range(len(value.shape))) - {p[i] for p in pairs}, equation)
    else:
        changed = _changed_axes(equation)
        for x in equation.operands[name == operations.LOOK_UP :]:
            if len(x.shape) == len(y.shape):
                classes.tie(x, y, _same(set(range(len(y.shape))) - changed))
                classes.mix(x, changed, equation)
        classes.mix(y, changed, equation)


def _changed_axes(equation: Equation) -> set[int]:
    params, shape = equation.params, equation.result.shape
    if equation.name == "slice":
        return {a for a, size in enumerate(equation.operands[0].shape) if size != shape[a]}
    if equation.name == "pad":
        return {axis for axis, amounts in enumerate(params["padding_config"]) if any(amounts)}
    if equation.name == "concatenate":
        return {params["dimension"]}
    return set(params["dimensions"]) if equation.name == "rev" else set()


def _untouched_by_reshape(before: Sequence[int], after: Sequence[int]) -> list[tuple[int, int]]:
    """Pairs the axes that a reshape keeps: those with the same size and as many elements behind."""

    def marks(shape: Sequence[int]) -> dict[tuple[int, int], int]:
        return {(size, math.prod(shape[axis:])): axis for axis, size in enumerate(shape)}

    theirs = marks(after)
    return [(axis, theirs[mark]) for mark, axis in marks(before).items() if mark in theirs]
