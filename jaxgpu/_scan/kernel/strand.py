"""Fits a cell that has one product into the kernels of the stock cells.

Their round goes from one product's sums to the next one's operand. So the step is cut at its
product, and a round *closes* one step and then *opens* the next.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from jaxgpu._scan import ir
from jaxgpu._scan.kernel.products import dtype_of
from jaxgpu.ffi import rnn, scan, schedules
from jaxgpu.ffi.sizes import ceil_div

if TYPE_CHECKING:
    from _jaxgpu_cuda import Device, RnnPlan

# The most registers for one unit. A cell thread has two units, and about 100 registers.
_MOST_REGISTERS = 64
_LAUNCH_CYCLES = 2000
# Strands have a cost model of their own. At equal estimates, a strand whose weights stay on the
# chip takes about 0.8 of the time of a kernel from emit.py.
_SHARES = dict.fromkeys(("tiny", "resident", "wide"), 0.8)
_ACCESS_INSTRUCTIONS = 2  # A load or a store serves two units or more.


@dataclasses.dataclass(frozen=True)
class Half:
    """The nodes on one side of the product, by when they are computed."""

    loads: list[ir.Load]
    ahead: list[ir.Node]  # They need only loads, and are computed while the product runs.
    urgent: list[ir.Node]  # The next product waits for these.
    later: list[ir.Node]
    stores: list[ir.Store]

    @property
    def nodes(self) -> list[ir.Node]:
        return [*self.loads, *self.ahead, *self.urgent, *self.later]


@dataclasses.dataclass(frozen=True, eq=False)
class Strand:
    cell: ir.Cell
    products: list[ir.Product]  # Several products of one term, or one product of several terms.
    opening: Half
    closing: Half
    carried: list[ir.Node]  # The states and opening nodes that the closing half reads.

    @property
    def terms(self) -> tuple[ir.Node, ...]:
        return self.products[0].terms

    @property
    def heads(self) -> int:
        return self.products[0].heads

    @property
    def gates(self) -> int:
        return len(self.products) * len(self.terms)

    @property
    def is_backward(self) -> bool:
        """Whether the product has the shape of a stock cell's backward one."""
        return len(self.terms) > 1

    @property
    def buffers(self) -> list[ir.Array]:
        weights = {w for product in self.products for w in product.weights}
        return [*(a for a in self.cell.inputs if a not in weights), *self.cell.outputs]

    @functools.cached_property
    def fixed(self) -> list[ir.Node]:
        """The nodes that are the same in every step, except those that only initial states need."""
        read = [n for half in (self.opening, self.closing) for m in half.nodes for n in m.operands]
        read += [*self.cell.updates.values(), *(store.node for store in self.cell.stores)]
        return ir.ancestors(node for node in read if node.is_fixed)

    @functools.cached_property
    def counts(self) -> rnn.GeneratedCell:
        halves = self.opening, self.closing
        loaded = [load.array.dtype.itemsize for half in halves for load in half.loads]
        stored = [store.array.dtype.itemsize for half in halves for store in half.stores]
        maps = (node for half in halves for node in half.nodes if isinstance(node, ir.Map))
        held = sum(not isinstance(node, ir.Constant) for node in self.fixed) + len(self.carried)
        return rnn.GeneratedCell(
            gates=self.gates,
            carried=len(self.carried),
            registers=held + len(loaded) + ceil_div(sum(loaded), 4) + len(self.products),
            instructions=sum(node.instructions for node in maps)
            + _ACCESS_INSTRUCTIONS * len(loaded + stored),
            bytes=sum(loaded + stored),
        )

    def recurrence(self, portable: bool) -> rnn.Recurrence:
        """The problem as the stock kernels see it: each head of each group is a layer."""
        cell, mode = self.cell, self.products[0].mode
        return rnn.Recurrence(
            cell=self.counts,
            dtype=dtype_of(mode),
            tokens=(cell.groups * self.heads, cell.steps, cell.rows),
            directions=1,
            hidden=ceil_div(max(node.width for node in cell.nodes), self.heads),
            time_major=True,
            reverse=False,
            cell_clip=None,
            portable=portable,
            tensor_cores=mode != "ieee",
            tf32x3=mode == "tf32x3",
        )

    def weights(self, arrays: Mapping[ir.Array, jax.Array], like: rnn.Recurrence) -> jax.Array:
        """The weights, laid out as a stock cell's `w_hh`: [layers, 1, H, G, H]."""

        def matrix(product: ir.Product, array: ir.Array) -> jax.Array:
            w = arrays[array].astype(like.dtype)
            w = w.reshape(w.shape[1], self.heads, product.width // self.heads, -1)
            w = jnp.pad(w, [(0, 0), (0, 0), *((0, like.pitch - n) for n in w.shape[2:])])
            w = jnp.broadcast_to(w, (self.cell.groups, *w.shape[1:]))
            return w if self.is_backward else w.swapaxes(2, 3)

        w = jnp.stack([matrix(p, array) for p in self.products for array in p.weights], 3)
        return w.reshape(like.layers, 1, *w.shape[2:])


@dataclasses.dataclass(frozen=True, eq=False)
class StrandPlan:
    """One of the stock cells' schedules. The handler chooses again, on the device that runs."""

    strand: Strand
    schedule: RnnPlan

    @property
    def link(self) -> str:
        return self.schedule.kernel


def plans(cell: ir.Cell, device: Device) -> schedules.Priced[StrandPlan]:
    """The stock kernels' plans, in the handler's own order. Empty if the cell is no strand."""
    if not (strand := strand_of(cell)):
        return []
    listed = strand.recurrence(portable=False).plans(device, backward=strand.is_backward)
    return [
        (StrandPlan(strand, own), _LAUNCH_CYCLES + cell.steps * each * _SHARES.get(own.kernel, 1))
        for own, each in listed
    ]


@functools.lru_cache(64)
def strand_of(cell: ir.Cell) -> Strand | None:
    exchanged = [node for node in cell.nodes if node.is_exchanged]
    products = [node for node in exchanged if isinstance(node, ir.Product)]
    if len(products) != len(exchanged) or len({(p.terms, p.heads, p.mode) for p in products}) != 1:
        return None
    counts = len(products), len(products[0].terms)
    if min(counts) > 1 or max(counts) > rnn.MOST_GATES:
        return None

    strand = _cut(cell, products)
    sizes = cell.steps, cell.groups * strand.heads * cell.rows, 4 * max(n.width for n in cell.nodes)
    fits = len(strand.buffers) <= scan.MAX_STRAND_BUFFERS and max(sizes) <= scan.MAX_SIZE
    return strand if fits and strand.counts.registers <= _MOST_REGISTERS else None


def _cut(cell: ir.Cell, products: list[ir.Product]) -> Strand:
    recurrent: set[ir.Node] = set()  # The nodes that need a state or a product.
    for node in cell.nodes:
        if isinstance(node, ir.State | ir.Product) or not recurrent.isdisjoint(node.operands):
            recurrent.add(node)

    def half(own: list[ir.Node], awaited: Iterable[ir.Node], depth: int) -> Half:
        urgent = set(ir.ancestors(awaited))
        return Half(
            [n for n in own if isinstance(n, ir.Load)],
            [n for n in own if n not in recurrent and not isinstance(n, ir.Load)],
            [n for n in own if n in recurrent and n in urgent],
            [n for n in own if n in recurrent and n not in urgent],
            [s for s in cell.stores if s.array.has_steps and s.node.depth == depth],
        )

    terms = products[0].terms
    stored = (store.node for store in cell.stores if store.array.has_steps)
    early = ir.ancestors(n for n in (*terms, *recurrent, *stored) if n.depth == 0)
    early = [node for node in early if not node.is_fixed]
    placed = set(early)
    late = [node for node in cell.nodes if not node.is_fixed and node not in placed]
    read = {n for node in late if not node.is_exchanged for n in node.operands}
    read |= set(cell.updates.values())
    return Strand(
        cell,
        products,
        opening=half([node for node in early if not isinstance(node, ir.State)], terms, 0),
        closing=half(late, (*products, *cell.updates.values()), 1),
        carried=[node for node in early if node in read],
    )
