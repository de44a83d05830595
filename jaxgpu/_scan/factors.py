"""Spares a sum its wait for an earlier reduction, by taking what that gives out of the sum.

A norm's backward pass sums a + s * b, where s comes from another sum and is the same for all units.
That is sum(a) + s * sum(b), and so all three sums can share one exchange. A square such as
(x - mean) ** 2 is never multiplied out, since that would cancel.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxgpu._scan import ir, operations

if TYPE_CHECKING:
    from jaxgpu._scan.nodes import Nodes

_MOST_TERMS = 24
_MOST_LEVELS = 16
# The operations that can be expanded, with the sign of each argument in the result.
_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,), "mul": ()}


class Term(NamedTuple):
    """A product of nodes."""

    factors: tuple[ir.Node, ...]  # Each is the same for all units of a run.
    rest: tuple[ir.Node, ...]  # Each is known an exchange earlier than the whole.


class Expansion:
    def __init__(self, nodes: Nodes, whole: ir.Node, runs: int) -> None:
        self._nodes, self._whole, self._runs = nodes, whole, runs
        self._uniform: dict[ir.Node, bool] = {}

    def terms(self) -> list[Term] | None:
        """The terms that add up to the whole, or None if it cannot be expanded so."""
        if self._whole.dtype != np.float32 or not self._whole.depth:
            return None
        for node in ir.ancestors([self._whole]):
            self._uniform[node] = self._is_uniform(node)
        return self._of(self._whole, _MOST_LEVELS)

    def _is_uniform(self, node: ir.Node) -> bool:
        if isinstance(node, ir.Reduce):
            return not node.which and node.operand.width // node.size in (1, self._runs)
        if isinstance(node, ir.Load):
            return node.places.step == node.places.jump == 0
        if isinstance(node, ir.Map):
            return all(self._uniform[argument] for argument in node.arguments)
        return isinstance(node, ir.Constant)

    def _of(self, node: ir.Node, levels: int) -> list[Term] | None:
        if node.depth < self._whole.depth:
            return [Term((), (node,))]
        if self._uniform[node]:
            return [Term((node,), ())]
        if not isinstance(node, ir.Map) or not levels:
            return None
        # Leaving out a rounding to 16 bits only adds accuracy.
        if node.operation in operations.NARROWING.values():
            return self._of(node.arguments[0], levels - 1)
        if node.operation not in _SIGNS:
            return None
        parts = []
        for argument in node.arguments:
            if not (terms := self._of(argument, levels - 1)):
                return None
            parts.append(terms)

        if node.operation == "mul":
            first, second = sorted(parts, key=len)
            if len(first) > 1:
                return None
            return [Term(first[0].factors + t.factors, first[0].rest + t.rest) for t in second]
        minus = self._nodes.constant(node.width, np.float32(-1))
        found = [
            term if sign > 0 else term._replace(rest=(*term.rest, minus))
            for sign, terms in zip(_SIGNS[node.operation], parts, strict=True)
            for term in terms
        ]
        return found if len(found) <= _MOST_TERMS else None
