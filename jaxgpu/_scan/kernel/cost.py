"""Estimates a plan's time, in cycles of one multiprocessor."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from jaxgpu._scan import ir
from jaxgpu._scan.kernel import phases
from jaxgpu._scan.kernel.exchanges import Exchange
from jaxgpu._scan.kernel.layout import GRANULE, WARP, Layout
from jaxgpu._scan.kernel.parcels import Parcel
from jaxgpu._scan.kernel.plan import Link, Plan, live_values
from jaxgpu._scan.kernel.products import Multiplication
from jaxgpu.ffi.sizes import ceil_div

if TYPE_CHECKING:
    from _jaxgpu_cuda import Device

# These come from an H200's times for the plans of the benchmark's cells: see docs/loop-compiler.md.
_SYNC = 40.0
_SHUFFLE = 30.0
_PART = 3.0  # Cycles for each partial sum or partial result that a thread reads.
_WRITE = 2.2  # Cycles for each tile of sums that a block writes.
_ISSUE = 4.0  # Cycles between a lone warp's instructions, each of which often waits for the last.
_CROWDED_ISSUE = 1.3  # Cycles for each instruction and each warp, if warps share a scheduler.
_MMA_SLOWDOWN = 0.95
_PRODUCT_LATENCY = 95.0
_CLUSTER_LATENCY, _PARTNER, _CLUSTER_RATE = 295.0, 6.0, 14.0  # Rates are a block's bytes a cycle.
_L2_LATENCY, _L2_RATE = 1080.0, 10.7
_SHARED_RATE, _STREAMING_RATE = 100.0, 32.0

# The constants below are estimates, and were not fitted.
_LAUNCH = 4000
_FIRST_LOAD_RATE = 20
_STREAMING_LATENCY = 400
_MEMORY_RATE = 24  # A block's bytes a cycle, for the arrays that a step reads and writes.
_ACCESS_INSTRUCTIONS = 4  # For a load or a store, with its address.
_SPILL = 150  # Cycles a step, for each live value that has no register.
_MOST_LIVE_VALUES = 170


def cycles(plan: Plan, device: Device) -> float:
    layout, cell = plan.layout, plan.cell
    blocks = plan.teams * layout.blocks
    if not plan.exchanges:  # Blocks are small, and share a multiprocessor's four schedulers.
        warps = ceil_div(blocks, device.multiprocessors) * layout.threads / WARP
        instructions = sum(sum(part.values()) for part in _instructions(cell)[0])
        return _LAUNCH + cell.steps * instructions * max(_ISSUE, warps / 4)

    def issue(instructions: collections.Counter[int]) -> float:
        count = sum(n * layout.values(width) for width, n in instructions.items())
        return count * max(_ISSUE, _CROWDED_ISSUE * layout.rows * layout.lanes / (4 * WARP))

    *before, (last, last_stores) = _instructions(cell)
    step = issue(last) + _SPILL * max(0, live_values(cell, layout) - _MOST_LIVE_VALUES)
    for i, (exchange, (urgent, shadow)) in enumerate(zip(plan.exchanges, before, strict=True)):
        waiting = link_cycles(plan.link, exchange.sent)
        step += issue(urgent) + max(waiting, issue(shadow) + (i == 0) * issue(last_stores))
        step += _SYNC + _reading(exchange, layout)
        step += sum(_multiplying(m, plan, device) for m in exchange.multiplications)
        step += _SYNC * any(not m.scattered for m in exchange.multiplications)
    moving = _step_bytes(cell, layout) / _MEMORY_RATE
    # Computing and memory traffic overlap, but not wholly.
    step = max(step, moving) + min(step, moving) / 4
    weights = sum(m.tiling.rounds * m.round_bytes for m in plan.weights) - plan.streamed_bytes
    waves = ceil_div(plan.teams, plan.at_once) * ceil_div(layout.blocks, device.multiprocessors)
    return waves * (_LAUNCH + weights / _FIRST_LOAD_RATE + cell.steps * step)


def link_cycles(link: Link, parcels: Sequence[Parcel]) -> float:
    if not (arriving := sum(parcel.arriving_bytes for parcel in parcels)):
        return 0
    if link == "l2":
        posted = sum(parcel.arriving_bytes for parcel in parcels if parcel.is_scattered)
        return _L2_LATENCY + (arriving + posted) / _L2_RATE
    partners = max(parcel.reach for parcel in parcels)
    return _CLUSTER_LATENCY + _PARTNER * partners + arriving / _CLUSTER_RATE


def should_scatter(link: Link, sums: Parcel, operand: Parcel) -> bool:
    """Whether sending partial sums is quicker than sending the operand.

    A block that gets partial sums must also add them, but needs no barrier first.
    """
    if link == "block":
        return False
    return link_cycles(link, [sums]) - _SYNC + _PART * sums.reach < link_cycles(link, [operand])


@functools.lru_cache(64)
def _instructions(cell: ir.Cell) -> list[tuple[collections.Counter[int], collections.Counter[int]]]:
    """For each phase, the counts of urgent and of shadow instructions, by their nodes' widths."""

    def count(nodes: Iterable[ir.Node], accessed: Iterable[ir.Node]) -> collections.Counter[int]:
        found: collections.Counter[int] = collections.Counter()
        for node in nodes:
            found[node.width] += (
                node.instructions if isinstance(node, ir.Map) else _ACCESS_INSTRUCTIONS
            )
        for node in accessed:
            found[node.width] += _ACCESS_INSTRUCTIONS
        return found

    counts = []
    for i, phase in enumerate(phases.phases_of(cell)):
        accessed = [
            *(store.node for store in phase.stores),
            *(phases.loads_of(cell) if i == 0 else ()),
        ]
        counts.append((count(phase.urgent, ()), count(phase.shadow, accessed)))
    return counts


def _step_bytes(cell: ir.Cell, layout: Layout) -> int:
    """The bytes that a block loads and stores in one step."""
    accesses = [(node, node.array) for node in phases.loads_of(cell)]
    return layout.rows * sum(
        min(layout.share(node.width), node.width) * array.dtype.itemsize
        for node, array in (
            *accesses,
            *((s.node, s.array) for s in cell.stores if s.array.has_steps),
        )
    )


def _reading(exchange: Exchange, layout: Layout) -> float:
    """An exchange's cycles for reading sums, for ragged products and for reductions."""
    total = 0.0
    for m in exchange.multiplications:
        parts = m.scattered.reach if m.scattered else m.tiling.parts
        total += _PART * parts * sum(layout.values(member.node.width) for member in m.members)
    for ragged in exchange.ragged:
        depth = ragged.node.terms[0].width // ragged.node.heads
        total += 10 * depth * layout.values(ragged.node.width)
    for node, partials in exchange.reductions.items():
        alone = partials.per_run * layout.values(node.width)
        total += _PART * (min(partials.per_run, 48) if partials.is_whole else alone)
    shuffles = max((p.lanes.bit_length() - 1 for p in exchange.partials), default=0)
    return total + _SHUFFLE * shuffles


def _multiplying(m: Multiplication, plan: Plan, device: Device) -> float:
    t, rows, size = m.tiling, plan.layout.rows, m.arithmetic.dtype.itemsize
    fragments = t.passes * t.rounds * t.tiles  # The fragments of weights that one warp multiplies.
    warps = max(t.warps, 4)  # Each of the four schedulers has its own units.
    operand_loads = t.passes * t.rounds * t.warps * (t.tiles if m.heads > 1 else 1)
    if m.arithmetic.sums == "Fma":
        issue = 1.3 * fragments * warps * GRANULE**2 * rows / device.fma_rate
        issue += _SHUFFLE * t.passes * t.tiles * rows / 2
        operand_cycles = operand_loads * rows * size / 2
    else:
        each = ceil_div(rows, 8) * size / 2 * (3 if m.arithmetic.sums == "Tf32x3" else 1)
        issue = _MMA_SLOWDOWN * fragments * each * warps * GRANULE**2 * 8 / device.mma_rate
        operand_cycles = operand_loads * ceil_div(rows, 8) * size
    shared = plan.weights[m].shared_rounds * m.round_bytes / _SHARED_RATE + operand_cycles
    streamed = plan.streamed_rounds(m) * m.round_bytes / _STREAMING_RATE
    writing = _WRITE * t.passes * t.tiles * t.warps * ceil_div(rows, 8)
    latency = t.passes * _PRODUCT_LATENCY + _STREAMING_LATENCY * bool(streamed)
    return latency + max(issue, shared) + streamed + writing
