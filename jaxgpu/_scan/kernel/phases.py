"""Orders a step's nodes, so that little stands between one exchange and the next.

Phase n follows exchange n, and holds only what the next exchange waits for. All else goes into that
exchange's *shadow*: the time between sending and receiving.
"""

import collections
import dataclasses
import functools

from jaxgpu._scan import ir
from jaxgpu._scan.kernel.layout import Layout


@dataclasses.dataclass(frozen=True)
class Phase:
    urgent: list[ir.Node]
    exchanged: list[ir.Node]  # The products and reductions that follow.
    shadow: list[ir.Node]
    stores: list[ir.Store]


@functools.lru_cache(64)
def phases_of(cell: ir.Cell) -> list[Phase]:
    """The phases of a step.

    The last has no exchange after it, so its stores wait for the next step's first shadow.
    """
    changing = [n for n in cell.nodes if not n.is_fixed and not isinstance(n, ir.State | ir.Load)]
    found = []
    for depth in range(cell.exchanges + 1):
        own = [node for node in changing if node.depth == depth]
        exchanged = [node for node in changing if node.is_exchanged and node.depth == depth + 1]
        sent = [n for node in exchanged for n in _sent(node)]
        awaited = set(ir.ancestors(sent)) if exchanged else set(own)
        # An exchange's results must leave shared memory before the next exchange, so the nodes that
        # say which result to read are urgent too.
        awaited |= set(ir.ancestors(node for node in own if node.is_exchanged))
        stores = [s for s in cell.stores if s.array.has_steps and s.node.depth == depth]
        urgent, shadow = ([n for n in own if (n in awaited) == flag] for flag in (True, False))
        found.append(Phase(urgent, exchanged, shadow, stores))
    return found


def loads_of(cell: ir.Cell) -> list[ir.Load]:
    """The loads that every step makes, which are fetched ahead."""
    return [node for node in cell.nodes if isinstance(node, ir.Load) and not node.is_fixed]


def is_staged(cell: ir.Cell, layout: Layout) -> bool:
    """Whether loads start two steps early. After its lone exchange, a short step is nearly over."""
    return cell.exchanges == 1 and all(layout.values(n.width) <= 2 for n in loads_of(cell))


@functools.lru_cache(64)
def live_widths(cell: ir.Cell) -> list[collections.Counter[int]]:
    """For each exchange, how many nodes of each width are known before it and needed after."""
    *before, last = phases_of(cell)
    changing = [node for node in cell.nodes if not node.is_fixed]
    always = {operand for node in changing for operand in node.operands if operand.is_fixed}
    found = []
    for depth in range(len(before)):
        later = [node for node in changing if node.depth > depth]
        needed = {operand for node in later if not node.is_exchanged for operand in node.operands}
        needed |= {operand for node in before[depth].shadow for operand in node.operands}
        needed |= {*cell.updates.values(), *(store.node for store in before[depth].stores)}
        live = always | {node for node in needed if node.depth <= depth}
        # Until a state is replaced, it has a register beside its update's.
        live |= {state for state, update in cell.updates.items() if update.depth > depth}
        live |= {store.node for store in last.stores if depth == 0}
        found.append(collections.Counter(n.width for n in live if not isinstance(n, ir.Constant)))
    return found


def _sent(node: ir.Node) -> tuple[ir.Node, ...]:
    return (node.operand,) if isinstance(node, ir.Reduce) else node.operands
