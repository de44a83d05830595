"""Estimates whether a fused loop beats `lax.scan`, in time and in memory."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from jaxgpu._cards import Card
from jaxgpu._scan import ir, operations
from jaxgpu._scan.kernel import planner
from jaxgpu._scan.kernel.plan import Plan
from jaxgpu._scan.motion import Motion
from jaxgpu._scan.program import Program
from jaxgpu.ffi.sizes import ceil_div

if TYPE_CHECKING:
    from _jaxgpu_cuda import Device

# What each of XLA's small kernels adds to an unrolled loop. A reduction often shares one.
_KERNEL_MICROSECONDS, _REDUCTION_MICROSECONDS = 1.8, 1.1
# What each array with steps adds to a step, beyond one input and one output.
_STACKING_MICROSECONDS = 0.3
_STREAMING_DOUBT = 1.5  # Plans that stream weights took from 0.8 to 2.2 times their estimates.
_SHARE_OF_PEAK = 0.6  # The share of the peak rate that XLA's large products and copies reach.
_SHARE_FROM_CACHE = 1.5  # Weights in L2 are read at this multiple of memory's peak rate.
# A fused loop may take this share of the scan's time, since the estimates are rough.
_MOST_TIME = 0.8
_CACHE_BYTES = 24 * 2**20  # Weights up to this size are taken to stay in L2.

# Fusing may hold an array for all steps if it is within FREE_STACK_BYTES for each device, or within
# STACK_FACTOR times the size of the loop's xs and ys.
FREE_STACK_BYTES, STACK_FACTOR = 2**30, 4


def why_not(
    program: Program, stacked_bytes: int, card: Card, device: Device, devices: int
) -> str | None:
    """Why not to fuse the loop, or None. `stacked_bytes` is the size of the scan's xs and ys."""
    largest = max(loop.motion.largest_stack_bytes() for loop in program.loops)
    if largest > max(FREE_STACK_BYTES * devices, STACK_FACTOR * stacked_bytes):
        return f"fusing it would hold an array of {largest / 2**30:.1f} GiB for all steps at once"
    cells = [cell.resized(cell.groups, ceil_div(cell.rows, devices)) for cell in program.cells]
    ours = sum(fused_microseconds(cell, card, device) for cell in cells)
    theirs = sum(scan_microseconds(cell, card) for cell in cells)
    theirs += sum(_moved_microseconds(loop.motion) for loop in program.loops)
    if ours <= _MOST_TIME * theirs:
        return None
    return f"the kernel would not gain (an estimated {ours:.0f} µs, beside the scan's {theirs:.0f})"


def fused_microseconds(cell: ir.Cell, card: Card, device: Device) -> float:
    plan, cycles = min(planner.plans(cell, device), key=lambda priced: priced[1])
    # A strand's estimate already includes the weights that it reads again.
    streamed, matrices = 0, 1
    if isinstance(plan, Plan):
        streamed = plan.streamed_bytes * plan.layout.blocks * cell.groups
        matrices = len(plan.products)
    from_memory = _array_bytes(cell) + cell.steps * streamed * (streamed > _CACHE_BYTES)
    cycles *= _STREAMING_DOUBT if streamed else 1
    # XLA lays out the weights first.
    preparing = matrices * _KERNEL_MICROSECONDS + _moving(3 * _weight_bytes(cell), card)
    return preparing + max(cycles / (1e3 * card.gigahertz), _moving(from_memory, card))


def scan_microseconds(cell: ir.Cell, card: Card) -> float:
    """The time of an unrolled `lax.scan`, with the same work moved out of it as out of our loop."""
    products = [node for node in cell.nodes if isinstance(node, ir.Product)]
    stages = len({node.depth for node in products})
    # A stage has a kernel for its products and one for the rest. With one row, XLA fuses the two.
    kernels = max(1, stages * (2 if cell.rows > 1 else 1))
    stacked = sum(array.has_steps for array in (*cell.inputs, *cell.outputs))
    starting = kernels * _KERNEL_MICROSECONDS + max(0, stacked - 2) * _STACKING_MICROSECONDS
    starting += (cell.exchanges - stages) * _REDUCTION_MICROSECONDS
    rates = {"fp16": 1, "bf16": 1, "tf32": 1 / 2}
    multiplying = 0.0
    for node in products:
        terms = cell.groups * cell.rows * sum(w.width for w in node.weights)
        rate = rates.get(node.mode, 0) * card.half_teraflops or card.fma_teraflops
        multiplying += 2 * terms / (1e6 * rate * _SHARE_OF_PEAK)
    weights = _weight_bytes(cell)
    share = _SHARE_OF_PEAK if weights > _CACHE_BYTES else _SHARE_FROM_CACHE
    reading = weights / (1e6 * card.terabytes_per_second * share)
    maps = (node for node in cell.nodes if isinstance(node, ir.Map))
    instructions = sum(node.width * operations.ELEMENTWISE.get(node.operation, 2) for node in maps)
    computing = 2 * instructions * cell.groups * cell.rows / (1e6 * card.fma_teraflops)
    # The states go to memory and back in every step.
    states = 8 * cell.groups * cell.rows * sum(state.width for state in cell.updates)
    elementwise = max(computing, _moving(states + _array_bytes(cell) / cell.steps, card))
    return cell.steps * (starting + max(multiplying, reading) + elementwise)


def _moved_microseconds(motion: Motion) -> float:
    """In every step, the scan starts a kernel for each product that has been moved."""
    return motion.loop.length * motion.moved_products() * _KERNEL_MICROSECONDS


def _moving(count: float, card: Card) -> float:
    return count / (1e6 * card.terabytes_per_second * _SHARE_OF_PEAK)


def _size(cell: ir.Cell, array: ir.Array) -> int:
    return math.prod(cell.shape_of(array)) * array.dtype.itemsize


def _array_bytes(cell: ir.Cell) -> int:
    return sum(_size(cell, array) for array in (*cell.inputs, *cell.outputs) if array.has_steps)


def _weight_bytes(cell: ir.Cell) -> int:
    products = (node for node in cell.nodes if isinstance(node, ir.Product))
    return sum(_size(cell, array) for array in {w for node in products for w in node.weights})
