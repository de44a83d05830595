"""Writes the whole kernel of a cell, in the shape that its plan gives it."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from jaxgpu._scan import ir
from jaxgpu._scan.kernel import phases
from jaxgpu._scan.kernel.exchanges import Exchange
from jaxgpu._scan.kernel.lines import Lines, Source
from jaxgpu._scan.kernel.plan import Plan
from jaxgpu._scan.kernel.products import Multiplication
from jaxgpu._scan.kernel.spelling import Spelling, held_type, stored_type

# The loads that each thread keeps in flight, in a loop that has no exchange to hide them behind.
_LOADS_IN_FLIGHT = 32
_MOST_STEPS_AHEAD = 16
_MOST_UNROLLED_NODES = 1000
# A step is shorter than memory's latency, so values are prefetched to L2 this many fetches early.
_FETCHES_IN_L2 = 4


def buffers_of(plan: Plan) -> list[Any]:
    """The kernel's operands, which are arrays and the weights of products, and then its results."""
    weights = {w for node in plan.cell.nodes if isinstance(node, ir.Product) for w in node.weights}
    arrays = [array for array in plan.cell.inputs if array not in weights]
    return [*arrays, *plan.products, *plan.cell.outputs]


def source(plan: Plan) -> Source:
    name, text = _Writer(plan).write().in_namespace("loop")
    return Source(f"{name}::kernel", text)


class _Writer(Lines):
    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan, self.cell, self.layout = plan, plan.cell, plan.layout
        self.spell = Spelling(plan, buffers_of(plan))
        self.phases, self.loads = phases.phases_of(self.cell), phases.loads_of(self.cell)
        self.is_staged = phases.is_staged(self.cell, self.layout)
        ahead = (
            _LOADS_IN_FLIGHT // max(len(self.loads), 1),
            _MOST_UNROLLED_NODES // len(self.cell.nodes),
        )
        self.ahead = 1 if plan.exchanges else max(1, min(*ahead, _MOST_STEPS_AHEAD))

    def write(self) -> Lines:
        self.add(*self.spell.types(), "")
        head = f"__global__ void __launch_bounds__({self.layout.threads}, 1) kernel"
        with self.block(f"{head}(const __grid_constant__ Arguments a)"):
            self.prologue()
            if self.plan.exchanges:
                start = len(self.lines)
                self.loop_with_exchanges()
                pins = self.spell.pins.items()
                self.lines[start:start] = [
                    f"  const int {name} = pinned<true>({x});" for x, name in pins
                ]
            else:
                self.loop_without_exchanges()
            with self.block("if (team.works())"):
                if self.plan.exchanges:
                    self.store(self.phases[-1].stores, "a.steps - 1")
                self.store((s for s in self.cell.stores if not s.array.has_steps), "0")
            if self.plan.link != "block":
                self.add("link.close();")
        return self

    def each(self, nodes: Iterable[ir.Node]) -> Iterator[tuple[Any, int, str]]:
        """Every value that a thread has of these nodes, with its variable."""
        for node in nodes:
            for v in range(self.layout.values(node.width)):
                yield node, v, self.spell.value(node, v)

    def for_each_load(self, statement: str) -> None:
        self.add(*(statement.format(name) for *_, name in self.each(self.loads)))

    def declare(self, lasting: bool) -> None:
        """Declares the variables that must outlast a step, or else all the others.

        The others are declared inside the loop, so that they hold no register through the next
        step.
        """
        waiting = {store.node for store in self.phases[-1].stores}
        for node in self.cell.nodes:
            if lasting == (node.is_fixed or node in waiting or node in self.cell.updates):
                names = ", ".join(name for *_, name in self.each([node]))
                self.add(f"{held_type(node.dtype)} {names};")

    def compute(self, nodes: Iterable[ir.Node]) -> None:
        self.add(*(f"{name} = {self.spell.expression(n, v)};" for n, v, name in self.each(nodes)))

    def store(self, stores: Iterable[ir.Store], step: str, condition: str = "") -> None:
        for store in stores:
            for node, v, name in self.each([store.node]):
                exists = f"{condition}team.has_row() && {self.spell.units(node)}::has({v})"
                to = self.spell.address(store.array, store.places, node, v, step)
                self.add(f"if ({exists}) *({to}) = {stored_type(store.array.dtype)}({name});")

    def prologue(self) -> None:
        plan = self.plan
        self.add("const Blocks team(a);")
        self.declare(lasting=True)
        for node, _, name in self.each(self.loads):
            names = f"next_{name}[{self.ahead}]" + f", staged_{name}" * self.is_staged
            self.add(f"Fetched<{stored_type(node.array.dtype)}> {names};")
        self.define_fetch()
        with self.block("if (team.works())"):
            self.add("fetch(0);")
            self.compute(node for node in self.cell.nodes if node.is_fixed)
            for state, v, name in self.each(self.cell.updates):
                self.add(f"{name} = {self.spell.value(state.initial, v)};")
            if self.is_staged:
                self.fetch_after("-1")
        self.add(*map(self.spell.multiplier, plan.weights))
        if plan.exchanges:
            self.add(f"clear_shared<{plan.cleared_bytes}>();")
        if plan.link != "block":
            self.add("const Link link(a);")
        if plan.link == "cluster":
            self.add(*(self.spell.route(p) for exchange in plan.exchanges for p in exchange.sent))

    def define_fetch(self) -> None:
        early = _FETCHES_IN_L2 * self.ahead
        with self.block("const auto fetch = [&](int first)", ";"):
            self.add("#pragma unroll")
            with self.block(f"for (int i = 0; i < {self.ahead}; ++i)"):
                self.add("const int step = std::min(first + i, a.steps - 1);")
                for node, v, name in self.each(self.loads):
                    stride = math.prod(self.cell.shape_of(node.array)[1:])
                    later = f"{'-' if self.cell.reverse else '+'} {early * stride}"
                    address = self.spell.address(node.array, node.places, node, v, "step")
                    self.add(
                        f"const auto* from_{name} = {address};",
                        f"next_{name}[i].load(from_{name});",
                        f"prefetch_to_l2_if(step + {early} < a.steps, from_{name} {later});",
                    )

    def fetch_after(self, step: str) -> None:
        if self.is_staged:
            self.for_each_load("staged_{0} = next_{0}[0];")
        self.add(f"fetch({step} + {1 + self.is_staged});")

    def update_states(self, condition: str = "") -> None:
        """Replaces all the states at once, since one state's update may be another state."""
        states = list(self.each(self.cell.updates))
        for state, v, name in states:
            self.add(f"const auto new_{name} = {self.spell.value(self.cell.updates[state], v)};")
        self.add(*(f"{condition}{name} = new_{name};" for *_, name in states))

    def loop_without_exchanges(self) -> None:
        (phase,) = self.phases
        with self.block(f"for (int first = 0; first < a.steps; first += {self.ahead})"):
            self.for_each_load("decltype(next_{0}) now_{0};")
            self.for_each_load("memcpy(now_{0}, next_{0}, sizeof(now_{0}));")
            self.add(f"fetch(first + {self.ahead});", "#pragma unroll")
            with self.block(f"for (int i = 0; i < {self.ahead}; ++i)"):
                self.add("const int step = first + i;")
                self.declare(lasting=False)
                self.for_each_load("{0} = now_{0}[i].value();")
                self.compute(phase.urgent)
                self.store(phase.stores, "step", "step < a.steps && ")
                self.update_states("if (step < a.steps) ")

    def loop_with_exchanges(self) -> None:
        self.add("#pragma unroll 1")
        with self.block("for (int step = 0; step < a.steps; ++step)"):
            self.declare(lasting=False)
            for i, exchange in enumerate(self.plan.exchanges):
                with self.block("if (team.works())"):
                    if i == 0:
                        fetched = "staged_{0}" if self.is_staged else "next_{0}[0]"
                        self.for_each_load(f"{{0}} = {fetched}.value();")
                    self.compute(self.phases[i].urgent)
                    self.hand_over(exchange)
                self.exchange(i, exchange)
            with self.block("if (team.works())"):
                self.compute(self.phases[-1].urgent)
                self.update_states()

    def hand_over(self, exchange: Exchange) -> None:
        for operand in exchange.operands:
            self.add(*self.spell.operand_writes(operand))
        for partials in exchange.partials:
            self.add(*self.spell.partial_writes(partials))

    def exchange(self, i: int, exchange: Exchange) -> None:
        def multiply(m: Multiplication, how: str, *arguments: Any) -> None:
            operand = f"{self.spell.name(m.operand.parcel)}::inbox(step)"
            rest = ", ".join(map(str, arguments))
            self.add(f"{self.spell.name(m).lower()}.{how}({operand}, {rest});")

        names = list(map(self.spell.name, exchange.sent))
        sent = ", ".join(names)
        self.add("__syncthreads();")
        if sent:
            routes = "".join(f", route_{name}" for name in names if self.plan.link == "cluster")
            self.add(f"link.send<{sent}>({i}, step{routes});")
        for m in exchange.multiplications:
            if m.scattered:
                multiply(m, "scatter", "link", i, "step")
        with self.block("if (team.works())"):
            if i == 0:
                self.fetch_after("step")
                self.store(self.phases[-1].stores, "step - 1", "step > 0 && ")
            self.compute(self.phases[i].shadow)
            self.store(self.phases[i].stores, "step")
        if sent:
            self.add(f"link.receive<{sent}>({i}, step);")
        if gathered := [m for m in exchange.multiplications if not m.scattered]:
            for m in gathered:
                multiply(m, "gather", self.plan.sums[m])
            self.add("__syncthreads();")
