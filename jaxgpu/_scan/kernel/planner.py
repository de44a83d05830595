"""Lists the plans that a device can run for a cell, each with its estimate."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeAlias

from jaxgpu._scan import ir
from jaxgpu._scan.kernel import cost, exchanges, phases, strand
from jaxgpu._scan.kernel.layout import GRANULE, Layout, power_of_two
from jaxgpu._scan.kernel.plan import Link, Plan, place
from jaxgpu.ffi import scan, schedules
from jaxgpu.ffi.sizes import ceil_div

if TYPE_CHECKING:
    from _jaxgpu_cuda import Device

AnyPlan: TypeAlias = Plan | strand.StrandPlan

MOST_STATEMENTS = 6000  # A kernel has a statement for each value that a thread has of each node.
_MOST_ROWS = 32


@functools.lru_cache(64)
def plans(cell: ir.Cell, device: Device) -> schedules.Priced[AnyPlan]:
    """The cell's plans with their cycles. There is none if the cell is too large for the device.

    A strand's plans come first, so that each has the index by which the handler knows it.
    """
    fitting = (p for p in _candidates(cell, device) if p and _can_be_launched(p))
    return [*strand.plans(cell, device), *((plan, cost.cycles(plan, device)) for plan in fitting)]


def _candidates(cell: ir.Cell, device: Device) -> Iterator[Plan | None]:
    widest = max(node.width for node in cell.nodes)
    if not cell.exchanges:
        yield place(cell, Layout.without_exchanges(widest), "block", [], device)
        return

    links: list[Link] = ["block", "l2", "cluster"] if any(device.clusters) else ["block", "l2"]
    depths = [phase.exchanged for phase in phases.phases_of(cell)[:-1]]
    widths = [node.width for node in cell.nodes]
    for blocks in _team_sizes(cell, widest, device):
        for rows in (2**n for n in range(min(power_of_two(cell.rows), _MOST_ROWS).bit_length())):
            layout = Layout.of_team(blocks, rows, widest)
            if sum(map(layout.values, widths)) > MOST_STATEMENTS:
                break
            for link in links:
                should_scatter = functools.partial(cost.should_scatter, link)
                arranged = [
                    exchanges.arrange(own, layout, device, should_scatter) for own in depths
                ]
                yield (plan := place(cell, layout, link, arranged, device))
                if plan and link == "block":
                    break


def _team_sizes(cell: ir.Cell, widest: int, device: Device) -> list[int]:
    """Powers of two, and the sizes that deal out the widest product's tiles evenly."""
    width = max((n.width for n in cell.nodes if isinstance(n, ir.Product)), default=widest)
    sizes = {2**n for n in range(8)} | {ceil_div(width, GRANULE * n) for n in (1, 2, 3, 4, 6, 8)}
    most = min(ceil_div(widest, GRANULE), device.multiprocessors)
    return sorted(size for size in sizes if size <= most)


def _can_be_launched(plan: Plan) -> bool:
    buffers = len(plan.cell.inputs) + len(plan.products) + len(plan.cell.outputs)
    sizes = plan.teams * plan.layout.blocks, plan.cell.rows, plan.cell.groups, plan.post_bytes
    return buffers <= scan.MAX_BUFFERS and max(*sizes, plan.cell.steps) <= scan.MAX_SIZE
