"""The typed form of a cell, which a kernel is generated from.

It describes one row. A node is a vector of `width` units of float32, int32, uint32 or bool.
Elementwise nodes pair up units by their position. Only a `Product` or a `Reduce` reads units at
other positions, so those are where threads must exchange values.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxgpu._scan import operations

_serials = itertools.count()


@dataclasses.dataclass(frozen=True)
class Lattice:
    """Evenly spaced runs of evenly spaced places."""

    start: int = 0
    step: int = 1
    run: int = 2**30
    jump: int = 0

    def places(self, count: int, arange: Callable[[int], Any] = np.arange) -> Any:
        runs, within = divmod(arange(count), self.run)
        return self.start + runs * self.jump + within * self.step

    @classmethod
    def of(cls, places: Any) -> Lattice | None:
        start, steps = int(places[0]), np.diff(places)
        found = cls(start, int(steps[0]) if steps.size else 0)
        if (breaks := np.flatnonzero(steps != found.step)).size:
            run = int(breaks[0]) + 1
            found = cls(start, found.step, run, int(places[run]) - start)
        return found if np.array_equal(found.places(len(places)), places) else None


@dataclasses.dataclass(frozen=True, eq=False)
class Array:
    """An array in memory, [steps, groups, rows, width]. Any of the first three may have size 1."""

    dtype: np.dtype[Any]
    width: int
    has_steps: bool = False
    has_groups: bool = False
    has_rows: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    width: int
    dtype: np.dtype[Any]
    serial: int = dataclasses.field(default_factory=_serials.__next__, kw_only=True)
    # `depth` is how many exchanges a step needs before the node's value is known. `is_fixed` says
    # that the value is the same in every step.
    depth: int = dataclasses.field(init=False)
    is_fixed: bool = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        depth = max((node.depth for node in self.operands), default=0)
        changes = isinstance(self, State) or (isinstance(self, Load) and self.array.has_steps)
        is_fixed = not (changes or self.is_exchanged) and all(n.is_fixed for n in self.operands)
        object.__setattr__(self, "depth", depth + self.is_exchanged)
        object.__setattr__(self, "is_fixed", is_fixed)

    @property
    def operands(self) -> tuple[Node, ...]:
        return ()

    @property
    def is_exchanged(self) -> bool:
        return isinstance(self, Product | Reduce)


@dataclasses.dataclass(frozen=True, eq=False)
class Constant(Node):
    value: Any


@dataclasses.dataclass(frozen=True, eq=False)
class Load(Node):
    array: Array
    places: Lattice


@dataclasses.dataclass(frozen=True, eq=False)
class State(Node):
    initial: Node


@dataclasses.dataclass(frozen=True, eq=False)
class Map(Node):
    operation: str
    arguments: tuple[Node, ...]
    option: int = 0  # What math.cuh takes as this operation's template argument.

    @property
    def operands(self) -> tuple[Node, ...]:
        return self.arguments

    @property
    def instructions(self) -> int:
        """Roughly how many instructions it takes for one unit."""
        is_coarse = self.operation in operations.COARSE and self.option
        return 3 if is_coarse else operations.ELEMENTWISE.get(self.operation, 2)


@dataclasses.dataclass(frozen=True, eq=False)
class LookUp(Node):
    table: Array
    index: Node

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.index,)


@dataclasses.dataclass(frozen=True, eq=False)
class Product(Node):
    """The sum of each term times its weights. The terms have one width.

    Terms and result fall into equal heads, and a head of the result reads the same head of each
    term. So each array of weights is a matrix of [width, a term's width / heads].
    """

    terms: tuple[Node, ...]
    weights: tuple[Array, ...]
    heads: int
    mode: str

    @property
    def operands(self) -> tuple[Node, ...]:
        return self.terms


@dataclasses.dataclass(frozen=True, eq=False)
class Reduce(Node):
    """Reduces each run of `size` units of `operand`. With a size of 1 it only moves units.

    `which` names a run for each unit of the result. Without it, the runs get equal shares in order.
    """

    operation: str
    operand: Node
    size: int
    which: Node | None

    @property
    def operands(self) -> tuple[Node, ...]:
        return (self.operand, self.which) if self.which else (self.operand,)


@dataclasses.dataclass(frozen=True)
class Store:
    """Writes a node: at every step if the array has steps, and otherwise after the last step."""

    node: Node
    array: Array
    places: Lattice


@dataclasses.dataclass(frozen=True, eq=False)
class Cell:
    updates: dict[State, Node]
    stores: tuple[Store, ...]
    steps: int
    groups: int
    rows: int
    reverse: bool

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """All the cell's nodes, each after its operands."""
        roots = (*self.updates, *self.updates.values(), *(store.node for store in self.stores))
        return ancestors((*roots, *(state.initial for state in self.updates)))

    @functools.cached_property
    def exchanges(self) -> int:
        return max(node.depth for node in self.nodes)

    @functools.cached_property
    def inputs(self) -> list[Array]:
        found = [node.array for node in self.nodes if isinstance(node, Load)]
        found += [node.table for node in self.nodes if isinstance(node, LookUp)]
        found += [w for node in self.nodes if isinstance(node, Product) for w in node.weights]
        return list(dict.fromkeys(found))

    @functools.cached_property
    def outputs(self) -> list[Array]:
        return list(dict.fromkeys(store.array for store in self.stores))

    def resized(self, groups: int, rows: int) -> Cell:
        is_same = (groups, rows) == (self.groups, self.rows)
        return self if is_same else dataclasses.replace(self, groups=groups, rows=rows)

    def shape_of(self, array: Array) -> tuple[int, int, int, int]:
        return (
            self.steps if array.has_steps else 1,
            self.groups if array.has_groups else 1,
            self.rows if array.has_rows else 1,
            array.width,
        )

    def __str__(self) -> str:
        names: dict[Any, str] = {node: f"n{i}" for i, node in enumerate(self.nodes)}

        def show(value: Any) -> str:
            if isinstance(value, tuple):
                return f"({', '.join(map(show, value))})"
            if isinstance(value, Array):
                return names.setdefault(value, f"a{len(names) - len(self.nodes)}")
            if isinstance(value, Lattice):
                return f"from {value.start}"
            return names[value] if isinstance(value, Node) else str(value)

        def line(node: Node) -> str:
            own = dataclasses.fields(node)[len(dataclasses.fields(Node)) :]
            fields = " ".join(show(getattr(node, field.name)) for field in own)
            return f"{names[node]}: {node.dtype}[{node.width}] = {type(node).__name__} {fields}"

        lines = [*map(line, self.nodes)]
        lines += [f"{show(s.array)} {show(s.places)} <- {show(s.node)}" for s in self.stores]
        return "\n".join(lines + [f"{show(s)} <- {show(n)}" for s, n in self.updates.items()])


def ancestors(nodes: Iterable[Node]) -> list[Node]:
    """The nodes, and all that they are computed from within a step."""
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.operands
    return sorted(found, key=lambda node: node.serial)
