"""The C++ text for each part of a plan."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxgpu._scan import ir, operations
from jaxgpu._scan.kernel import products
from jaxgpu._scan.kernel.layout import GRANULE, WARP
from jaxgpu._scan.kernel.parcels import Operand, Parcel, Partials
from jaxgpu._scan.kernel.plan import Plan
from jaxgpu._scan.kernel.products import Multiplication, Ragged
from jaxgpu.ffi.sizes import ceil_div

_TYPES = {
    "float32": "float",
    "int32": "int32_t",
    "uint32": "uint32_t",
    "bool": "bool",
    "complex64": "lax::Ranked",
}
_MOST_READ_ALONE = 16  # With more partial results than this, lanes share the work of folding them.
_CHAINS = 4  # The independent chains of mma that a warp needs to keep its tensor core busy.


def held_type(dtype: np.dtype[Any]) -> str:
    return _TYPES[dtype.name]


def stored_type(dtype: np.dtype[Any]) -> str:
    return "uint8_t" if dtype == np.bool else _TYPES.get(dtype.name, dtype.name)


def _literal(value: Any) -> str:
    if value.dtype == np.bool:
        return arguments(bool(value))
    if value.dtype == operations.RANKED:
        return f"lax::complex_({_literal(value.real)}, {_literal(value.imag)})"
    bits = f"{int(value.view(np.uint32)):#x}u"
    return f"bit_cast<{held_type(value.dtype)}>({bits})"


def arguments(*values: Any) -> str:
    return ", ".join(str(v).lower() if isinstance(v, bool) else str(v) for v in values)


def arrays(cell: ir.Cell) -> str:
    largest = max(math.prod(cell.shape_of(own)) for own in (*cell.inputs, *cell.outputs))
    index = "uint32_t" if largest < 2**31 else "int64_t"
    return f"Arrays<{arguments(cell.groups, cell.rows, cell.reverse, index)}>"


def array(own: ir.Array) -> str:
    axes = own.has_steps, own.has_groups, own.has_rows
    return f"Array<{arguments(stored_type(own.dtype), own.width, *axes)}>"


def elementwise(node: ir.Node, operands: Sequence[str], buffer: Callable[[ir.Array], str]) -> str:
    """One value of a `Constant`, a `LookUp` or a `Map`."""
    if isinstance(node, ir.Constant):
        return _literal(node.value)
    if isinstance(node, ir.LookUp):
        table = f"static_cast<{stored_type(node.table.dtype)}*>({buffer(node.table)})"
        return f"load_constant({table} + std::clamp({operands[0]}, 0, {node.table.width - 1}))"
    assert isinstance(node, ir.Map)
    option = held_type(node.dtype) if "convert" in node.operation else node.option
    return f"lax::{node.operation}_{f'<{option}>' if option else ''}({arguments(*operands)})"


def _folded_as(partials: Partials) -> np.dtype[Any]:
    return np.dtype(np.int32) if partials.operand.dtype == np.bool else partials.operand.dtype


def _identity(partials: Partials) -> str:
    value = operations.identity(partials.operation, partials.operand.dtype)
    return _literal(value.astype(_folded_as(partials)))


class Spelling:
    def __init__(self, plan: Plan, buffers: Sequence[Any]) -> None:
        self.plan, self.layout = plan, plan.layout
        self.pins: dict[str, str] = {}  # The places that stay in registers, with their names.
        self.buffers = {buffer: i for i, buffer in enumerate(buffers)}
        self.partials = {n: p for e in plan.exchanges for n, p in e.reductions.items()}
        kinds: dict[str, Any] = {"n": plan.cell.nodes, "P": plan.parcels, "M": plan.weights}
        kinds["R"] = dict.fromkeys(self.partials.values())
        self.names = {x: f"{kind}{i}" for kind, own in kinds.items() for i, x in enumerate(own)}

        # Where each product's sums are: in a multiplication, from some column on, or in a `Ragged`,
        # which computes them when they are read.
        self.sums: dict[ir.Node, list[tuple[Multiplication | Ragged, int]]] = (
            collections.defaultdict(list)
        )
        for product in plan.products:
            if isinstance(product, Ragged):
                self.sums[product.node].append((product, 0))
                continue
            column = 0
            for member in product.members:
                self.sums[member.node].append((product, column))
                column += self.layout.share(member.node.width)

    def name(self, thing: Any) -> str:
        return self.names[thing]

    def pinned(self, place: str) -> str:
        return self.pins.setdefault(place, f"p{len(self.pins)}") if self.plan.pins_places else place

    def _by_values(self, node: ir.Node, v: int, place: Callable[[str], str], stride: int) -> str:
        """`place(unit in the block)` for value v. Values are `stride` apart, unless that is 0."""
        is_even = stride and self.layout.share(node.width) % self.layout.lanes == 0
        own = place(f"{self.units(node)}::in_block({0 if is_even else v})")
        return f"{self.pinned(own)} + {v * stride}" if is_even or v == 0 else own

    def value(self, node: ir.Node, v: int) -> str:
        return f"{self.names[node]}_{v}"

    def units(self, node: ir.Node) -> str:
        return f"U{node.width}"

    def types(self) -> Iterator[str]:
        plan, layout = self.plan, self.layout
        team = layout.blocks, layout.rows, layout.lanes, layout.threads
        yield f"using Blocks = Team<{arguments(*team, arrays(plan.cell))}>;"
        for width in sorted({node.width for node in plan.cell.nodes}):
            yield f"using U{width} = Units<Blocks, {width}, {layout.share(width)}>;"
        if plan.link == "cluster":
            yield f"using Link = ClusterLink<Blocks, {plan.span}, {len(plan.exchanges)}>;"
        if plan.link == "l2":
            yield f"using Link = L2Link<Blocks, {plan.post_bytes}>;"
        for parcel, (inbox, slot_bytes, posts) in plan.parcels.items():
            places = parcel.reach, parcel.chunk_bytes, inbox, slot_bytes, parcel.is_scattered, posts
            yield f"using {self.names[parcel]} = Parcel<Blocks, {arguments(*places)}>;"
        for p in dict.fromkeys(self.partials.values()):
            held = held_type(_folded_as(p))
            form = self.names[p.parcel], held, f"lax::{p.operation}_<{held}>", p.per_chunk
            yield f"using {self.names[p]} = Partials<Blocks, {arguments(*form)}>;"
        for m in plan.weights:
            yield from self._shape(m)

    def _shape(self, m: Multiplication) -> Iterator[str]:
        t, places, first = m.tiling, self.plan.weights[m], m.members[0].node
        chains = max(1, _CHAINS // (t.tiles * ceil_div(self.layout.rows, 8)))
        constants = {
            "Groups": t.groups,
            "Parts": t.parts,
            "Tiles": t.tiles,
            "Passes": t.passes,
            "Rounds": t.rounds,
            "HeldRounds": places.held_rounds,
            "SharedRounds": places.shared_rounds,
            "Store": places.store,
            "Granules": m.granules,
            "Columns": m.columns,
            "Run": m.run,
            "Pitch": m.pitch,
            "Heads": m.heads,
            "HeadColumns": first.width // first.heads,
            "Reach": m.operand.parcel.reach,
            "Share": self.layout.share(first.width),
        }
        yield f"struct {self.names[m]} {{"
        yield f"  using T = {stored_type(m.arithmetic.dtype)};"
        yield f"  using Sums = {m.arithmetic.sums}Sums<T, Blocks::kRows, {min(chains, t.rounds)}>;"
        yield f"  using Scattered = {self.names[m.scattered] if m.scattered else 'void'};"
        yield from (
            f"  static constexpr int k{name} = {value};" for name, value in constants.items()
        )
        yield "};"

    def multiplier(self, m: Multiplication) -> str:
        has_groups = any(w.has_groups for member in m.members for w in member.weights)
        given = f"a.buffers[{self.buffers[m]}], {'team.group()' if has_groups else 0}"
        form = arguments("Blocks", self.names[m], self.plan.pins_places)
        return f"const Multiplier<{form}> {self.names[m].lower()}({given});"

    def address(self, own: ir.Array, places: ir.Lattice, node: ir.Node, v: int, step: str) -> str:
        unit, start = f"{self.units(node)}::unit({v})", places.start
        place = f"{unit} * {places.step}"
        if places.run < node.width:
            place = f"{unit} / {places.run} * {places.jump} + {unit} % {places.run} * {places.step}"
        if min(places.step, places.jump) < 0:
            place, start = f"{start} + {place}", 0
        return f"team.at<{array(own)}>({self.buffers[own]}, {step}, {place}) + {start}"

    def route(self, parcel: Parcel) -> str:
        name = self.names[parcel]
        pin = arguments(self.plan.pins_places)
        return f"const auto route_{name} = Link::Route<{name}>::of<{pin}>(threadIdx.x);"

    def operand_writes(self, operand: Operand) -> Iterator[str]:
        parcel, dtype, lanes = (
            self.names[operand.parcel],
            stored_type(operand.dtype),
            self.layout.lanes,
        )
        unit_bytes = self.layout.rows * operand.dtype.itemsize
        write = f"write_operand<{arguments(dtype, operand.is_rounded)}>"

        def place(k: str) -> str:
            return f"{parcel}::own(0) + operand_offset<Blocks, {dtype}>({k})"

        for j, term in enumerate(operand.terms):
            start = f"{parcel}::slot(step) + {j * self.layout.share(term.width) * unit_bytes}"
            for v in range(self.layout.values(term.width)):
                own = self._by_values(term, v, place, lanes * unit_bytes * (lanes % GRANULE == 0))
                exists = f"{self.units(term)}::has({v})"
                yield f"{write}({exists}, {start} + {own}, {self.value(term, v)});"

    def expression(self, node: ir.Node, v: int) -> str:
        if isinstance(node, ir.Load):
            return f"load_constant({self.address(node.array, node.places, node, v, '0')})"
        if isinstance(node, ir.Product):
            return " + ".join(
                self._sum(product, column, node, v) for product, column in self.sums[node]
            )
        if isinstance(node, ir.Reduce):
            return self._reduced(node, v)
        operands = [self.value(operand, v) for operand in node.operands]
        return elementwise(node, operands, lambda table: f"a.buffers[{self.buffers[table]}]")

    def _sum(self, m: Multiplication | Ragged, column: int, node: ir.Product, v: int) -> str:
        if isinstance(m, Ragged):
            return self._ragged(m, v)
        lanes = self.layout.lanes
        if m.scattered:
            quads = f"quad_offset<{m.run}>(Blocks::row(), {{}})"
            place = self._by_values(node, v, quads.format, 8 * lanes * (lanes % GRANULE == 0))
            start = f"{self.names[m.scattered]}::inbox(step) + {8 * column}"
            return f"read_sums<{m.scattered.reach}, {m.scattered.chunk_bytes}>({start} + {place})"
        place = self._by_values(
            node, v, f"4 * (Blocks::row() * {m.pitch} + {{}})".format, 4 * lanes
        )
        start = f"{self.plan.sums[m] + 4 * column}"
        return f"read_sums<{m.tiling.parts}, {4 * self.layout.rows * m.pitch}>({start} + {place})"

    def _ragged(self, r: Ragged, v: int) -> str:
        node, parcel = r.node, self.names[r.operand.parcel]
        depth, units = node.terms[0].width // node.heads, self.units(node)
        column = f"{parcel}::me() * {self.layout.share(node.width)} + {units}::in_block({v})"
        last = products.heads_in_reach(node, r.operand.parcel.reach, self.layout) - 1
        first = f"std::min(({column}) / {node.width // node.heads}, {last}) * {depth}"
        form = array(ir.Array(np.dtype(np.float32), r.array.width, has_groups=r.array.has_groups))
        weights = f"team.at<{form}>({self.buffers[r]}, 0, {units}::unit({v}))"
        given = arguments(f"{parcel}::inbox(step)", first, weights)
        return f"multiply_alone<Blocks, {depth}, {node.width}>({given})"

    def _reduced(self, node: ir.Reduce, v: int) -> str:
        partials = self.partials[node]
        run_width = node.width // (node.operand.width // node.size)
        # Whether all of a block's units want the same run.
        is_shared = not node.which and (
            run_width == node.width or run_width % self.layout.share(node.width) == 0
        )
        if is_shared and v > 0:
            return self.value(node, 0)
        run = (
            self.value(node.which, v)
            if node.which
            else f"{self.units(node)}::unit({v}) / {run_width}"
        )
        name, count = self.names[partials], partials.per_run
        if is_shared and count > _MOST_READ_ALONE:
            lanes = min(self.layout.lanes, WARP)
            return f"{name}::read_together<{count}, {lanes}>(step, {run}, {_identity(partials)})"
        return f"{name}::read<{count}>(step, {run})"

    def partial_writes(self, partials: Partials) -> Iterator[str]:
        """The statements that make a block's partial results."""
        node, units, lanes = partials.operand, self.units(partials.operand), partials.lanes
        name = self.names[partials]
        write = f"{name}::write<{lanes}>"
        held = held_type(_folded_as(partials))
        values = [f"{held}({self.value(node, v)})" for v in range(self.layout.values(node.width))]
        if partials.is_whole:
            terms = (
                f"{units}::has({v}) ? {x} : {_identity(partials)}" for v, x in enumerate(values)
            )
            folded = functools.reduce(lambda a, b: f"lax::{partials.operation}_({a}, {b})", terms)
            place = self.pinned(f"{name}::own(Blocks::lane() / {lanes})")
            yield f"{write}(step, true, {place}, {folded});"
            return
        for v, value in enumerate(values):
            place = f"{name}::own({units}::in_block({v}) / {lanes})"
            yield f"{write}(step, {units}::has({v}), {place}, {value});"
