"""Writes a strand's `Cell`, as cc/scan/device/strand.cuh takes it.

Each node is an array with a value for each of the thread's units. Its name starts with f if it is
fixed, with b in the opening half, and with a in the closing half.
"""

import functools
from collections.abc import Iterable, Iterator

import numpy as np

from jaxgpu._scan import ir
from jaxgpu._scan.kernel import spelling
from jaxgpu._scan.kernel.lines import Lines, Source
from jaxgpu._scan.kernel.spelling import arguments, held_type
from jaxgpu._scan.kernel.strand import Half, Strand

_SEAT = "const Seat& seat"
_WHEN = f"{_SEAT}, int step, int ahead"


@functools.lru_cache(64)
def source(strand: Strand) -> Source:
    name, text = _Writer(strand).write().in_namespace("cell")
    return Source(f"{name}::Cell", f'#include "scan/device/strand.cuh"\n{text}')


class _Writer(Lines):
    def __init__(self, strand: Strand) -> None:
        super().__init__()
        self.strand, self.cell = strand, strand.cell
        self.numbers = {node: i for i, node in enumerate(self.cell.nodes)}
        self.buffers = {array: i for i, array in enumerate(strand.buffers)}
        self.halves = {"b": strand.opening, "a": strand.closing}

    def write(self) -> Lines:
        strand = self.strand
        with self.block("struct Cell", ";"):
            width = strand.terms[0].width
            self.add(f"static constexpr int kGates = {strand.gates}, kOperandWidth = {width};")
            with self.block("template <int V> struct Step", ";"):
                self.add(
                    f"using Seat = scan::Seat<{spelling.arrays(self.cell)}, {strand.heads}, V>;"
                )
                self.declare()
                self.load_once()
                self.half("b", "opening", "opened")
                self.half("a", "closing", "closed")
                self.around_the_product()
                self.between_rounds()
        return self

    def name(self, side: str, node: ir.Node) -> str:
        return f"{'f' if node.is_fixed else side}{self.numbers[node]}"

    def buffer(self, array: ir.Array) -> str:
        return f"seat.buffers[{self.buffers[array]}]"

    def segment(self, array: ir.Array, places: ir.Lattice, node: ir.Node) -> str:
        lattice = places.start, places.step, places.run, places.jump
        form = arguments(self.buffers[array], spelling.array(array), node.width, *lattice)
        return f"Segment<Seat, {form}>"

    def method(self, head: str, lines: Iterable[str]) -> None:
        with self.block(f"__device__ __forceinline__ {head}"):
            self.add(*lines)

    def assign(self, name: str, value: str) -> str:
        return f'_Pragma("unroll") for (int v = 0; v < V; ++v) {name}[v] = {value};'

    def copy(self, to: str, side: str, node: ir.Node) -> str:
        return self.assign(to, f"{self.name(side, node)}[v]")

    def compute(self, side: str, nodes: Iterable[ir.Node]) -> Iterator[str]:
        for node in nodes:
            name = self.name(side, node)
            if isinstance(node, ir.Product):
                yield self.assign(name, f"sums[{self.strand.products.index(node)}][v]")
            elif isinstance(node, ir.Load) and node.is_fixed:
                yield f"{self.segment(node.array, node.places, node)}::load(seat, {name});"
            elif isinstance(node, ir.Load):
                yield self.assign(name, f"inputs.{name}[v]")
            else:
                values = [f"{self.name(side, operand)}[v]" for operand in node.operands]
                yield self.assign(name, spelling.elementwise(node, values, self.buffer))

    def store(self, side: str, stores: Iterable[ir.Store], when: str) -> Iterator[str]:
        for store in stores:
            segment = self.segment(store.array, store.places, store.node)
            yield f"{segment}::store(seat, {when}, {self.name(side, store.node)});"

    def declare(self) -> None:
        strand = self.strand
        with self.block("struct Inputs", ";"):
            for side, half in self.halves.items():
                for load in half.loads:
                    segment = self.segment(load.array, load.places, load)
                    self.add(f"{segment} {self.name(side, load)};")
        sides = {
            "f": [node for node in self.cell.nodes if node.is_fixed],
            "b": [*self.cell.updates, *strand.opening.nodes],
            "a": [*strand.carried, *strand.closing.nodes],
        }
        for side, nodes in sides.items():
            self.add(*(f"{held_type(node.dtype)} {self.name(side, node)}[V];" for node in nodes))

    def load_once(self) -> None:
        fixed, states = self.strand.fixed, list(self.cell.updates)
        of_row: list[ir.Node] = []
        for node in fixed:
            has_rows = isinstance(node, ir.Load) and node.array.has_rows
            if has_rows or any(operand in of_row for operand in node.operands):
                of_row.append(node)
        initial = [n for n in ir.ancestors(state.initial for state in states) if n not in fixed]
        self.method(f"void load_fixed({_SEAT})", self.compute("f", fixed))
        self.method(f"void load_fixed_of_row({_SEAT})", self.compute("f", of_row))
        starts = (self.copy(self.name("b", state), "f", state.initial) for state in states)
        self.method(f"void load_initial({_SEAT})", [*self.compute("f", initial), *starts])

    def half(self, side: str, doing: str, done: str) -> None:
        half = self.halves[side]
        fetches = (f"inputs.{self.name(side, n)}.fetch(seat, step, ahead);" for n in half.loads)
        self.method(f"static void fetch_{doing}(Inputs& inputs, {_WHEN})", fetches)
        # The closing half copies what it reads of the opening half, whose variables are about to
        # get the next step's values.
        kept = self.strand.carried if half is self.strand.closing else ()
        copies = (self.copy(self.name(side, node), "b", node) for node in kept)
        pins = (f"compute_now({self.name(side, node)});" for node in _awaited(half))
        self.method(
            f"void begin_{doing}({_SEAT}, const Inputs& inputs)",
            [*copies, *self.compute(side, [*half.loads, *half.ahead]), *pins],
        )
        self.method(
            f"void write_{done}({_WHEN})",
            [*self.compute(side, half.later), *self.store(side, half.stores, "step, ahead")],
        )

    def around_the_product(self) -> None:
        strand = self.strand
        self.method(f"void open({_SEAT})", self.compute("b", strand.opening.urgent))
        terms = enumerate(f"{self.name('b', term)}[v]" for term in strand.terms)
        choices = "".join(f"gate == {gate} ? float({term}) : " for gate, term in terms)
        self.method("float operand(int gate, int v) const", [f"return {choices}0.f;"])
        self.method(
            f"void close({_SEAT}, const Packed<float, V>* sums)",
            [
                *self.compute("a", strand.closing.urgent),
                *(self.copy(self.name("b", s), "a", new) for s, new in self.cell.updates.items()),
            ],
        )

    def between_rounds(self) -> None:
        prefetches = (
            f"{self.segment(n.array, n.places, n)}::prefetch(seat, step, ahead + {later});"
            for later, half in enumerate((self.strand.closing, self.strand.opening))
            for n in half.loads
        )
        self.method(f"static void prefetch({_WHEN})", prefetches)
        last = (store for store in self.cell.stores if not store.array.has_steps)
        self.method(f"void write_last({_SEAT}) const", self.store("b", last, "0, 0"))
        visits = (f"visit({i}, {self.name('b', n)});" for i, n in enumerate(self.strand.carried))
        self.add("template <class Visit>")
        self.method("void for_each_carried(Visit visit)", visits)


def _awaited(half: Half) -> list[ir.Node]:
    """The loads and `ahead` nodes that urgent nodes read. The compiler would put them off."""
    read = {operand for node in half.urgent for operand in node.operands}
    return [n for n in (*half.loads, *half.ahead) if n in read and n.dtype == np.float32]
