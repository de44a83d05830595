"""Connects the inputs and results of a loop to the arrays that its cell reads and writes."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpu._scan import ir, operations, products
from jaxgpu._scan.axes import Axes
from jaxgpu._scan.loop import Level, Value
from jaxgpu._scan.segments import Units

Given: TypeAlias = Mapping[Value, jax.Array]
Written: TypeAlias = Mapping[ir.Array, jax.Array]


class Memory:
    def __init__(self, axes: Axes, sources: Mapping[Value, Value]) -> None:
        """Inputs with the same source are the same array."""
        self._axes, self._sources = axes, sources
        self._arrays: dict[Any, ir.Array] = {}
        self._makers: dict[ir.Array, Callable[[Given], jax.Array]] = {}
        self.stores: list[ir.Store] = []

    def make(self, array: ir.Array, given: Given) -> jax.Array:
        """An input of the cell, from the loop's consts, initial carries and stacked xs."""
        return self._makers[array](given)

    def load(self, value: Value, units: Units) -> tuple[ir.Array, ir.Lattice]:
        """The array and the places from which to load these units.

        If the units form no lattice, XLA gathers them beforehand.
        """
        axes, lattice = self._axes, ir.Lattice.of(units)
        order, count = axes.order(value), len(axes.group_shape)
        has_steps = value.level is Level.PER_STEP

        def make(given: Given) -> jax.Array:
            array = axes.to_rows(value, given[value] if has_steps else given[value][None])
            return array if lattice else _take(array, units, 3)

        width = axes.units(value) if lattice else len(units)
        has = (any(axis is not None for axis in part) for part in (order[:count], order[count:]))
        key = self._sources.get(value, value), order, lattice is None and units.tobytes()
        array = self._add(key, ir.Array(value.dtype, width, has_steps, *has), make)
        return array, lattice or ir.Lattice()

    def constant(self, values: Any) -> ir.Array:
        array = ir.Array(values.dtype, len(values))
        key = values.dtype, values.tobytes()
        return self._add(key, array, lambda given: jnp.asarray(values).reshape(1, 1, 1, -1))

    def table(self, value: Value) -> ir.Array:
        array = ir.Array(value.dtype, value.size)
        return self._add(value, array, lambda given: given[value].reshape(1, 1, 1, -1))

    def weights(self, side: products.Side, heads: Units, columns: Units, depths: Units) -> ir.Array:
        """The weights whose row i is column `columns[i]` of head `heads[i]`, at `depths` only."""
        axes, value = self._axes, side.value
        groups = axes.order(value)[: len(axes.group_shape)]
        has_groups = any(axis is not None for axis in groups)
        own_heads = [axis for axis in side.batch if axes.is_units(value, axis)]
        order = [a for a in (*groups, *own_heads, *side.free, *side.contracted) if a is not None]
        column_count = math.prod(value.shape[axis] for axis in side.free)
        depth = math.prod(value.shape[axis] for axis in side.contracted)

        def make(given: Given) -> jax.Array:
            sizes = [1 if axis is None else value.shape[axis] for axis in groups]
            w = given[value].transpose(order).reshape(*sizes, -1, depth)
            if has_groups:
                w = jnp.broadcast_to(w, (*axes.group_shape, *w.shape[-2:]))
            w = w.reshape(-1, *w.shape[-2:])
            w = _take(_take(w, heads * column_count + columns, 1), depths, 2)
            return w.reshape(1, len(w), 1, -1)

        array = ir.Array(value.dtype, len(columns) * len(depths), has_groups=has_groups)
        return self._add(array, array, make)

    def store(
        self, value: Value, parts: Sequence[tuple[Units, ir.Node]], has_steps: bool
    ) -> Callable[[Written], jax.Array]:
        """Has the cell write a value's segments. Returns a function that reads the value back."""
        assert value.dtype in operations.DTYPES
        array = ir.Array(value.dtype, self._axes.units(value), has_steps, True, True)
        order = np.arange(array.width)
        lattices = [ir.Lattice.of(units) for units, _ in parts]
        if not all(lattices):  # The segments lie end to end, and XLA sorts their units.
            order = np.argsort(np.concatenate([units for units, _ in parts]))
            starts = np.cumsum([0, *(len(units) for units, _ in parts)])
            lattices = [ir.Lattice(int(start)) for start in starts[:-1]]
        for (_, node), lattice in zip(parts, filter(None, lattices), strict=True):
            self.stores.append(ir.Store(node, array, lattice))
        return functools.partial(self._read_back, value, array, order)

    def _read_back(self, value: Value, array: ir.Array, order: Any, written: Written) -> jax.Array:
        result = self._axes.from_rows(value, _take(written[array], order, 3))
        return result if array.has_steps else result[0]

    def _add(self, key: Any, array: ir.Array, make: Callable[[Given], jax.Array]) -> ir.Array:
        array = self._arrays.setdefault(key, array)
        self._makers.setdefault(array, make)
        return array


def _take(array: jax.Array, places: Units, axis: int) -> jax.Array:
    start = int(places[0])
    if np.array_equal(places, start + np.arange(len(places))):
        return lax.slice_in_dim(array, start, start + len(places), axis=axis)
    return jnp.take(array, places.astype(np.int32), axis, mode="clip")
