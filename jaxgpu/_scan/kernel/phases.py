"""Orders a step's nodes, so that little stands between one exchange and the next.

Phase n follows exchange n, and holds only what the next exchange waits for. All else goes into that
exchange's *shadow*: the time between sending and receiving.
"""

import dataclasses
import functools

from jaxgpu._scan import ir


@dataclasses.dataclass(frozen=True)
class Phase:
    urgent: list[ir.Node]
    exchanged: list[ir.Node]  # The products and reductions that follow.
    shadow: list[ir.Node]
    stores: list[ir.Store]


@functools.lru_cache(64)
def phases_of(cell: ir.Cell) -> list[Phase]:
    """The last has no exchange after it. Its stores wait for the next step's first shadow."""
    changing = [n for n in cell.nodes if not n.is_fixed and not isinstance(n, ir.State | ir.Load)]
    found = []
    for depth in range(cell.exchanges + 1):
        own = [node for node in changing if node.depth == depth]
        exchanged = [node for node in changing if node.is_exchanged and node.depth == depth + 1]
        sent = [n for node in exchanged for n in _sent(node)]
        awaited = set(ir.ancestors(sent)) if exchanged else set(own)
        # Results must leave shared memory before the next exchange, with all that says which.
        awaited |= set(ir.ancestors(node for node in own if node.is_exchanged))
        stores = [s for s in cell.stores if s.array.has_steps and s.node.depth == depth]
        urgent, shadow = ([n for n in own if (n in awaited) == flag] for flag in (True, False))
        found.append(Phase(urgent, exchanged, shadow, stores))
    return found


def loads_of(cell: ir.Cell) -> list[ir.Load]:
    """Those of every step, which are fetched ahead."""
    return [node for node in cell.nodes if isinstance(node, ir.Load) and not node.is_fixed]


def is_staged(cell: ir.Cell) -> bool:
    """Whether loads start two steps early. After a lone exchange, too little of a step is left."""
    return cell.exchanges == 1


def _sent(node: ir.Node) -> tuple[ir.Node, ...]:
    return (node.operand,) if isinstance(node, ir.Reduce) else node.operands
