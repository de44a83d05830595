"""Makes a cell's nodes, each distinct one once."""

import collections
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from jaxgpu._scan import factors, ir, operations
from jaxgpu._scan.loop import NotACell, Value
from jaxgpu._scan.memory import Memory
from jaxgpu._scan.segments import Units

N = TypeVar("N", bound=ir.Node)

MOST_NODES = 3000  # NVRTC takes a few seconds to compile this many.
_LAST = 2**22 - 1  # Beyond any position in a row. A float32 holds twice this exactly.


class Nodes:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._made: dict[Any, Any] = {}

    def make(self, kind: type[N], width: int, dtype: Any, *fields: Any) -> N:
        dtype = operations.held_as(dtype)
        key = kind, width, dtype, *(f.tobytes() if isinstance(f, np.ndarray) else f for f in fields)
        if key not in self._made:
            if len(self._made) == MOST_NODES:
                raise NotACell(f"its kernel would have more than {MOST_NODES} operations")
            self._made[key] = kind(width, dtype, *fields)
        node: N = self._made[key]
        return node

    def constant(self, width: int, scalar: Any) -> ir.Node:
        held = np.asarray(scalar).astype(operations.held_as(scalar.dtype))
        return self.make(ir.Constant, width, held.dtype, held)

    def table(self, values: Any) -> ir.Node:
        """A constant for each unit."""
        array = self._memory.constant(values)
        return self.make(ir.Load, len(values), values.dtype, array, ir.Lattice())

    def load(self, value: Value, units: Units) -> ir.Node:
        return self.make(ir.Load, len(units), value.dtype, *self._memory.load(value, units))

    def map(self, operation: str, dtype: Any, *arguments: ir.Node, option: int = 0) -> ir.Node:
        return self.make(ir.Map, arguments[0].width, dtype, operation, arguments, option)

    def fold(self, operation: str, nodes: Sequence[ir.Node]) -> ir.Node:
        """Combines nodes by `operation`, the deepest last. A sum omits zeros, such as a pad's."""
        if operation == "add":
            nodes = [n for n in nodes if not isinstance(n, ir.Constant) or n.value] or nodes[:1]
        result, *rest = sorted(nodes, key=lambda node: node.depth)
        for node in rest:
            result = self.map(operation, result.dtype, result, node)
        return result

    def merge(self, parts: Sequence[tuple[Any, ir.Node]]) -> ir.Node:
        """Selects each node where its mask is true, and the first wherever no other mask is."""
        (_, result), *rest = parts
        for mask, node in rest:
            result = self.map("select_n", node.dtype, self.table(mask), result, node)
        return result

    def reduce(self, operation: str, operand: ir.Node, size: int, which: Units) -> ir.Node:
        width, runs = len(which), operand.width // size
        is_regular = np.array_equal(which, np.repeat(np.arange(runs), width // runs))
        if is_regular and size == 1 and width == runs:
            return operand
        is_plain_sum = operation == "add" and is_regular and size > 1 and width == operand.width
        if is_plain_sum and (terms := factors.Expansion(self, operand, runs).terms()):
            return self._sum_of_terms(terms, size, width)
        table = None if is_regular else self.table(which.astype(np.int32))
        return self.make(ir.Reduce, width, operand.dtype, operation, operand, size, table)

    def _sum_of_terms(self, terms: Sequence[factors.Term], size: int, width: int) -> ir.Node:
        one, alike = self.constant(width, np.float32(1)), collections.defaultdict(list)
        for term in terms:
            alike[term.factors].append(self.fold("mul", term.rest or [one]))
        sums = []
        for own, rests in alike.items():
            total = self.make(
                ir.Reduce, width, np.float32, "add", self.fold("add", rests), size, None
            )
            sums.append(self.fold("mul", [total, *own]))
        return self.fold("add", sums)

    def ranked(self, node: ir.Node, positions: Units) -> ir.Node:
        """(value, tie-breaker) pairs whose maximum is at the argmax.

        The first of equal values wins, and a NaN beats every number.
        """
        is_nan = self.map("ne", np.bool, node, node)
        value = self.map(
            "select_n", np.float32, is_nan, node, self.constant(node.width, np.float32(np.inf))
        )
        ties = (
            self.table((start - positions).astype(np.float32)) for start in (_LAST, 2 * _LAST + 1)
        )
        return self.map(
            "complex", operations.RANKED, value, self.map("select_n", np.float32, is_nan, *ties)
        )

    def position_in(self, ranked: ir.Node) -> ir.Node:
        tie = self.map("convert_element_type", np.int32, self.map("imag", np.float32, ranked))
        return self.map(
            "and",
            np.int32,
            self.map("not", np.int32, tie),
            self.constant(tie.width, np.int32(_LAST)),
        )

    def rearranged(self, parts: Sequence[tuple[Units, ir.Node]], units: Units) -> ir.Node:
        """A node with these `units` of a value, given the value's segments and their nodes."""
        moved = []
        for own, node in parts:
            if (mask := np.isin(units, own)).any():
                moved.append(
                    (mask, self.reduce("add", node, 1, positions(own, filled(units, mask))))
                )
        return self.merge(moved)


def filled(units: Units, mask: Any) -> Units:
    """Where the mask is false any unit would do, so this repeats one that is wanted anyway."""
    return np.where(mask, units, units[mask][0])


def positions(among: Units, units: Units) -> Units:
    order = np.argsort(among)
    return order[np.searchsorted(among, units, sorter=order)]
