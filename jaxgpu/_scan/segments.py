"""Follows single units through a step, and cuts each value into segments.

A segment is a list of a value's units that threads compute side by side. The four gates of an LSTM
are four segments, so that one thread has all the gates of its unit. Any cut gives right results,
but a poor one makes threads trade values.
"""

import dataclasses
import math
from typing import Any, TypeAlias

import numpy as np

from jaxgpu._scan import operations
from jaxgpu._scan.axes import Axes
from jaxgpu._scan.loop import Equation, Loop, Value

Units: TypeAlias = np.ndarray[Any, np.dtype[np.int64]]  # Places in a flattened row.

MOST_SEGMENTS = 24


@dataclasses.dataclass(frozen=True)
class Read:
    """Which unit of `operand` each unit of a result comes from, or -1 if none."""

    operand: Value
    units: Units


def grid(shape: tuple[int, ...]) -> Units:
    return np.arange(math.prod(shape), dtype=np.int64).reshape(shape)


def reads(equation: Equation, axes: Axes) -> list[Read]:
    """For an equation that is elementwise, or that only regroups units."""
    name, params = equation.name, equation.params
    shape = axes.unit_shape(equation.result)
    operands = equation.operands[name == operations.LOOK_UP :]
    grids = [grid(axes.unit_shape(operand)) for operand in operands]
    first = grids[0]
    if name == "broadcast_in_dim":
        new = [axis for axis in range(len(shape)) if axis not in params["broadcast_dimensions"]]
        grids = [np.expand_dims(first, new)]
    elif name == "reshape":
        grids = [first.reshape(shape)]
    elif name == "transpose":
        grids = [first.transpose(params["permutation"])]
    elif name == "rev":
        grids = [np.flip(first, params["dimensions"])]
    elif name == "slice":
        strides = params["strides"] or [1] * first.ndim
        grids = [first[*map(slice, params["start_indices"], params["limit_indices"], strides)]]
    elif name == "concatenate":
        alone = [[g if g is own else np.full_like(g, -1) for g in grids] for own in grids]
        grids = [np.concatenate(parts, params["dimension"]) for parts in alone]
    elif name == "pad":
        for axis, (low, _, interior) in enumerate(params["padding_config"]):
            place, rest = np.divmod(np.arange(shape[axis]) - low, interior + 1)
            is_inside = (rest == 0) & (place >= 0) & (place < first.shape[axis])
            edged = np.insert(first, first.shape[axis], -1, axis)
            first = edged.take(np.where(is_inside, place, -1), axis)
        grids = [first, np.where(first < 0, 0, -1)]
    return [
        Read(x, np.broadcast_to(g, shape).ravel()) for x, g in zip(operands, grids, strict=True)
    ]


class Segments:
    """Units share a segment unless a slice or a concatenation anywhere in the loop parts them."""

    def __init__(self, loop: Loop, axes: Axes) -> None:
        self._axes = axes
        traded = operations.PRODUCT, *operations.REDUCTIONS
        self.reads = {e: reads(e, axes) for e in loop.equations if e.name not in traded}
        links = [(e.result, read) for e, own in self.reads.items() for read in own]
        for carry, update in zip(loop.carries, loop.updates, strict=True):
            links.append((carry, Read(update, np.arange(axes.units(carry)))))
        # If a step shifts its state, each round splits off a few more units, until every unit is
        # alone. So if there are too many segments, try without the links between steps, and then
        # with no links.
        for chosen in (links, links[: -len(loop.carries)], []):
            self._labels: dict[Value, Units] = {}
            if self._settle(chosen):
                break

    def of(self, value: Value) -> list[Units]:
        labels = self._of(value)
        return sorted((np.flatnonzero(labels == n) for n in range(labels.max() + 1)), key=min)

    def _of(self, value: Value) -> Units:
        if value not in self._labels:
            self._labels[value] = np.zeros(self._axes.units(value), np.int64)
        return self._labels[value]

    def _settle(self, links: list[tuple[Value, Read]]) -> bool:
        """Refines the segments until none changes. False if a value exceeds MOST_SEGMENTS."""
        # Cuts also pass back from a result to its operand, unless a unit is read several times: it
        # could not share a segment with all its readers.
        returning = [
            (y, read) for y, read in links if read.operand.is_carried and _once(read.units)
        ]
        has_changed = True
        while has_changed:
            has_changed = False
            for result, read in links:
                labels = np.append(self._of(read.operand), -1)[read.units]
                has_changed |= self._refine(result, labels)
            for result, read in reversed(returning):
                labels = np.full(self._axes.units(read.operand) + 1, -1)
                labels[read.units] = self._of(result)
                has_changed |= self._refine(read.operand, labels[:-1])
            if any(labels.max() >= MOST_SEGMENTS for labels in self._labels.values()):
                return False
        return True

    def _refine(self, value: Value, labels: Units) -> bool:
        if (labels == labels[0]).all():
            return False
        old = self._of(value)
        self._labels[value] = np.unique(old * (labels.max() + 2) + labels, return_inverse=True)[1]
        return bool(self._labels[value].max() > old.max())


def _once(units: Units) -> bool:
    return bool(np.bincount(units + 1)[1:].max(initial=0) <= 1)
