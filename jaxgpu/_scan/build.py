"""From a loop that holds only a cell's operations to the typed form of `ir.py`.

It works backwards from what a step must produce. Each request names a value and some of its units,
and is answered by one node. A slice or a reshape only changes which units are asked for, so
regrouping costs nothing in the kernel.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpu._scan import axes, ir, operations, products
from jaxgpu._scan.loop import Equation, Loop, NotACell, Value, is_float
from jaxgpu._scan.memory import Memory, Written
from jaxgpu._scan.nodes import Nodes, filled, positions
from jaxgpu._scan.segments import Segments, Units, grid

# A generator that yields requests for operands, is sent their nodes, and returns its own node.
# Recursion would overflow the stack in a long step.
Answer: TypeAlias = Generator[tuple[Value, Units], ir.Node, ir.Node]

# Up to this many repeated weights, repeating columns is cheaper than an exchange.
_MOST_REPEATED_WEIGHTS = 2**16
# A reduction of at most this many scattered units is written out term by term.
_MOST_SPELLED_TERMS = 8


@dataclasses.dataclass(frozen=True)
class Built:
    loop: Loop
    cell: ir.Cell
    memory: Memory
    # These read the results from the cell's outputs: the last carries, and then the ys.
    readers: list[Callable[[Written], jax.Array]]

    def run(
        self,
        consts: Sequence[Any],
        init: Sequence[Any],
        xs: Sequence[Any],
        run_cell: Callable[[ir.Cell, Written], Written],
    ) -> tuple[list[Any], list[Any]]:
        """Like `Loop.run`."""
        inputs = (*self.loop.consts, *self.loop.carries, *self.loop.xs)
        given = dict(zip(inputs, map(jnp.asarray, (*consts, *init, *xs)), strict=True))
        written = run_cell(self.cell, {a: self.memory.make(a, given) for a in self.cell.inputs})
        results = [read(written) for read in self.readers]
        return results[: len(init)], results[len(init) :]


def build(loop: Loop, sources: Mapping[Value, Value]) -> Built:
    for carry in loop.carries:
        if carry.dtype not in operations.DTYPES:
            raise NotACell(f"it carries {carry.dtype}")
    return _Builder(loop, sources).build()


class _Builder:
    def __init__(self, loop: Loop, sources: Mapping[Value, Value]) -> None:
        self.loop, self.axes = loop, axes.find(loop)
        self.segments, self.memory = Segments(loop, self.axes), Memory(self.axes, sources)
        self.nodes = Nodes(self.memory)
        self.answers: dict[tuple[Value, bytes], ir.Node] = {}
        self.pending: list[tuple[ir.State, Value, Units]] = []  # States that lack their update.
        self.states = {
            carry: [(units, self._state(carry, units)) for units in self.segments.of(carry)]
            for carry in loop.carries
        }

    def build(self) -> Built:
        updates: dict[ir.State, ir.Node] = {}
        loop, readers = self.loop, []
        for carry in loop.carries:
            self.pending += [(state, carry, units) for units, state in self.states[carry]]
            readers.append(self.memory.store(carry, self.states[carry], has_steps=False))
        for y in loop.ys:
            parts = [(units, self.ask(y, units)) for units in self.segments.of(y)]
            readers.append(self.memory.store(y, parts, has_steps=True))
        for state, carry, units in self.pending:  # `ask` may append to this list.
            updates[state] = self.ask(loop.updates[loop.carries.index(carry)], units)
        sizes = loop.length, math.prod(self.axes.group_shape), math.prod(self.axes.row_shape)
        cell = ir.Cell(updates, tuple(self.memory.stores), *sizes, loop.reverse)
        return Built(loop, cell, self.memory, readers)

    def ask(self, value: Value, units: Units) -> ir.Node:
        pending = [((value, units.tobytes()), self._answer(value, units))]
        node: Any = None
        while pending:
            key, answer = pending[-1]
            try:
                value, units = answer.send(node)
            except StopIteration as done:
                node = self.answers[key] = done.value
                pending.pop()
                continue
            key = value, units.tobytes()
            if (node := self.answers.get(key)) is None:
                pending.append((key, self._answer(value, units)))
        return self.answers[key]

    def _state(self, carry: Value, units: Units) -> ir.State:
        return self.nodes.make(ir.State, len(units), carry.dtype, self.nodes.load(carry, units))

    def _answer(self, value: Value, units: Units) -> Answer:
        equation = value.equation
        if value in self.states and self.axes.units(value) == 1:
            # If a carry is one number a row, every thread that reads it keeps a copy, which spares
            # an exchange.
            state = self._state(value, units)
            self.pending.append((state, value, units))
            return state
        if value in self.states:
            return self.nodes.rearranged(self.states[value], units)
        if value.constant is not None:
            return self.nodes.constant(len(units), value.constant)
        if not equation:
            return self.nodes.load(value, units)
        if equation.name == operations.PRODUCT:
            return (yield from self._product(equation, units))
        if equation.name in operations.REDUCTIONS:
            node = yield from self._reduction(equation, units)
            return self.nodes.position_in(node) if equation.name == "argmax" else node
        if equation.name in operations.SUMS:
            return (yield from self._sum(equation, units))

        parts = []
        for read in self.segments.reads[equation]:
            if (mask := read.units[units] >= 0).any():
                parts.append((mask, (yield read.operand, filled(read.units[units], mask))))
        if equation.name in operations.REGROUPING:
            return self.nodes.merge(parts)
        return self._elementwise(equation, [node for _, node in parts])

    def _elementwise(self, equation: Equation, arguments: list[ir.Node]) -> ir.Node:
        name, dtype, first = equation.name, equation.result.dtype, arguments[0]
        if name == operations.LOOK_UP:
            table = self.memory.table(equation.operands[0])
            return self.nodes.make(ir.LookUp, first.width, dtype, table, first)
        if name == "convert_element_type":
            if first.dtype != operations.held_as(dtype):
                first = self.nodes.map(name, dtype, first)
            narrowing = operations.NARROWING.get(dtype.name)
            return self.nodes.map(narrowing, dtype, first) if narrowing else first

        option = equation.params.get("mantissa_bits", equation.params.get("rounding_method", 0))
        if name in operations.COARSE:
            option = is_float(equation.result) and dtype.itemsize == 2
        return self.nodes.map(name, dtype, *arguments, option=int(option))

    def _sum(self, equation: Equation, units: Units) -> Answer:
        """A sum of products is one product with several terms."""
        pending, terms = [(equation, units)], []
        joined: dict[Any, list[ir.Product]] = collections.defaultdict(list)
        while pending:
            equation, units = pending.pop()
            for read in self.segments.reads[equation]:
                value, own = read.operand, read.units[units]
                is_ours = self.loop.uses[value] == 1 and value.is_carried
                if is_ours and (inner := value.made_by(*operations.SUMS)):
                    pending.append((inner, own))
                    continue
                node = yield value, own
                if is_ours and isinstance(node, ir.Product):
                    joined[node.depth, node.terms[0].width, node.heads, node.mode].append(node)
                else:
                    terms.append(node)
        for (*_, heads, mode), parts in joined.items():
            fields = (sum((getattr(p, name) for p in parts), ()) for name in ("terms", "weights"))
            terms.append(
                self.nodes.make(ir.Product, parts[0].width, np.float32, *fields, heads, mode)
            )
        return self.nodes.fold("add", terms)

    def _labels(self, value: Value, along: Sequence[int]) -> tuple[Units, int]:
        """Each unit's place among the axes `along`, and how many places there are."""
        shape = self.axes.unit_shape(value)
        order = [*along, *(axis for axis in range(len(shape)) if axis not in along)]
        count = math.prod(shape[axis] for axis in along)
        labels = grid(tuple(shape[axis] for axis in order)) // (math.prod(shape) // count)
        return labels.transpose(np.argsort(order)).ravel(), count

    def _product(self, dot: Equation, units: Units) -> Answer:
        operand, weights = products.sides(dot)
        x, y, batch = operand.value, dot.result, range(len(operand.batch))
        # A free axis of the operand that does not count rows is taken as heads that share weights.
        head, heads = self._labels(y, [*batch, *operand.free.values()])
        head_in, _ = self._labels(x, [*operand.batch, *operand.free])
        depth, depths = self._labels(x, operand.contracted)

        repeats = (len(units) - len(np.unique(units))) * depths
        if not _is_by_runs(head[units], heads) or repeats > _MOST_REPEATED_WEIGHTS:
            parts = []
            for own in self._by_runs(y, head, heads):
                parts.append((own, (yield y, own)))
            return self.nodes.rearranged(parts, units)

        segments = self._by_runs(x, head_in, heads)
        if any(np.ptp(depth[own].reshape(heads, -1), axis=0).any() for own in segments):
            segments = [np.lexsort((depth, head_in))]
        matrix = (
            self._labels(y, batch)[0][units],
            self._labels(y, [*weights.free.values()])[0][units],
        )
        by_width = collections.defaultdict(list)
        for own in segments:
            array = self.memory.weights(weights, *matrix, depth[own[: len(own) // heads]])
            by_width[len(own)].append(((yield x, own), array))
        form = heads, products.mode(dot)
        return self.nodes.fold(
            "add",
            [
                self.nodes.make(
                    ir.Product, len(units), np.float32, *zip(*pairs, strict=True), *form
                )
                for pairs in by_width.values()
            ],
        )

    def _by_runs(self, value: Value, labels: Units, count: int) -> list[Units]:
        """The segments of `value`, each sorted into one equal run for every label.

        If some segment has no such order, the result is one segment with all the units.
        """
        found = [own[np.argsort(labels[own], stable=True)] for own in self.segments.of(value)]
        is_even = all(_is_by_runs(labels[own], count) for own in found)
        return found if is_even else [np.argsort(labels, stable=True)]

    def _reduction(self, equation: Equation, units: Units) -> Answer:
        operation, (x,) = operations.REDUCTIONS[equation.name], equation.operands
        kept = [axis for axis in range(len(x.shape)) if axis not in equation.params["axes"]]
        target, count = self._labels(x, kept)
        members = np.argsort(target, stable=True).reshape(count, -1)
        is_scattered = (np.diff(target) < 0).any()

        def values_at(own: Units) -> Answer:
            node = yield x, own
            if equation.name != "argmax":
                return node
            return self.nodes.ranked(node, self._labels(x, equation.params["axes"])[0][own])

        if members.shape[1] <= (_MOST_SPELLED_TERMS if is_scattered else 2):
            terms = []
            for member in members.T:
                terms.append((yield from values_at(member[units])))
            return self.nodes.fold(operation, terms)

        # Segments that have the same runs are folded before they are reduced.
        segments = [own[np.argsort(target[own], stable=True)] for own in self.segments.of(x)]
        if any(np.ptp(np.unique(target[own], return_counts=True)[1]) for own in segments):
            segments = [members.ravel()]
        alike = collections.defaultdict(list)
        for own in segments:
            if np.isin(units, target[own]).any():
                alike[target[own].tobytes()].append((yield from values_at(own)))
        terms = []
        for key, nodes in alike.items():
            targets = np.unique(np.frombuffer(key, np.int64))
            mask, folded = np.isin(units, targets), self.nodes.fold(operation, nodes)
            which = positions(targets, filled(units, mask))
            node = self.nodes.reduce(operation, folded, folded.width // len(targets), which)
            if not mask.all():
                nothing = self.nodes.constant(
                    len(units), operations.identity(operation, node.dtype)
                )
                node = self.nodes.merge([(~mask, nothing), (mask, node)])
            terms.append(node)
        return self.nodes.fold(operation, terms)


def _is_by_runs(labels: Units, count: int) -> bool:
    return np.array_equal(labels, np.repeat(np.arange(count), len(labels) // count))
