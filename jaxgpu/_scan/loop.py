"""A loop as a flat graph of JAX's primitives: the form that the first passes work on."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend import core

from jaxgpu import _sharding, _source
from jaxgpu._rewrite.rewriter import Rewriter

_serials = itertools.count()


class Level(enum.IntEnum):
    """What a value depends on. A result has the highest level among its operands."""

    FIXED = 0  # It is the same in every step.
    PER_STEP = 1  # It follows from the loop's inputs, so all steps can be computed at once.
    CARRIED = 2  # It needs the step before.


@dataclasses.dataclass(eq=False, repr=False)
class Value:
    shape: tuple[int, ...]
    dtype: Any
    level: Level
    equation: Equation | None = None
    constant: Any = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_carried(self) -> bool:
        return self.level is Level.CARRIED

    def made_by(self, *names: str) -> Equation | None:
        return self.equation if self.equation and self.equation.name in names else None

    def __repr__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


@dataclasses.dataclass(eq=False, repr=False)
class Equation:
    primitive: core.Primitive
    operands: tuple[Value, ...]
    params: dict[str, Any]
    # The calls that held the user's equation, outermost first, and then that equation.
    origin: tuple[core.JaxprEqn, ...]
    products: Rewriter | None = None  # The rewriter of the `with_precision` around it, if any.
    results: tuple[Value, ...] = ()
    serial: int = dataclasses.field(default_factory=_serials.__next__)

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    def on(self, operands: Sequence[Value], like: Sequence[Any]) -> Equation:
        """The same operation on other operands, with results that are shaped like `like`."""
        new = Equation(self.primitive, tuple(operands), self.params, self.origin, self.products)
        level = max((operand.level for operand in operands), default=Level.FIXED)
        new.results = tuple(Value(tuple(x.shape), x.dtype, level, new) for x in like)
        return new

    def run(self, *arrays: Any, **changes: Any) -> list[Any]:
        """Applies the primitive to `arrays` in plain JAX. `changes` override its parameters."""
        arrays = tuple(_sharding.vary_together({str(i): x for i, x in enumerate(arrays)}).values())
        bind = functools.partial(self.primitive.bind, **(self.params | changes))
        mesh = jax.sharding.get_abstract_mesh()
        with self.origin[-1].ctx.manager, jax.sharding.use_abstract_mesh(mesh):
            if self.name == "psum_invariant":
                arrays = tuple(_sharding.vary_over(x, self.params["axes"]) for x in arrays)
            results = self.products.call(bind, *arrays) if self.products else bind(*arrays)
        return list(results) if self.primitive.multiple_results else [results]

    def describe(self) -> str:
        """Names the equation for a message, as in "the reduce_sum over axis 0 at model.py:41"."""
        axes = self.origin[-1].params.get("axes", ())
        over = f" over {'axis' if len(axes) == 1 else 'axes'} {', '.join(map(str, axes))}"
        name = self.origin[-1].params.get("site", self.origin[-1]).primitive.name
        return f"the {name}{over if axes else ''} at {_source.line_of(self.origin)}"


class NotACell(Exception):
    """Why a loop cannot be fused. The message continues "because ..."."""

    def __init__(self, reason: str, equation: Equation | None = None) -> None:
        super().__init__(reason)
        self.reason, self.equation = reason, equation

    def __str__(self) -> str:
        return f"{self.reason}, in {self.equation.describe()}" if self.equation else self.reason


class NothingToFuse(NotACell):
    """The loop is empty, or no step needs another. That is no error, even if kernels are forced."""


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    consts: tuple[Value, ...]
    carries: tuple[Value, ...]
    xs: tuple[Value, ...]
    updates: tuple[Value, ...]  # The next step's carries.
    ys: tuple[Value, ...]
    length: int
    reverse: bool

    @functools.cached_property
    def equations(self) -> list[Equation]:
        return equations_of((*self.updates, *self.ys))

    @functools.cached_property
    def uses(self) -> collections.Counter[Value]:
        """How often each value is an operand, an update or one of the ys."""
        operands = (operand for equation in self.equations for operand in equation.operands)
        return collections.Counter((*operands, *self.updates, *self.ys))

    def run(self, consts: Sequence[Any], init: Sequence[Any], xs: Sequence[Any]) -> Any:
        """Runs the loop by `lax.scan`, and returns the last carries and the stacked ys."""

        def step(carries: Any, x: Any) -> Any:
            inputs = (*self.consts, *self.carries, *self.xs)
            known = dict(zip(inputs, (*consts, *carries, *x), strict=True))
            results = evaluate((*self.updates, *self.ys), known, Equation.run)
            return results[: len(init)], results[len(init) :]

        return lax.scan(step, list(init), list(xs), self.length, self.reverse)

    def __str__(self) -> str:
        names: dict[Value, str] = {}

        def show(values: Iterable[Value], typed: bool = False) -> str:
            def name(v: Value) -> str:
                if v.constant is not None:
                    return repr(v) if v.shape else str(v.constant)
                return names.setdefault(v, f"v{len(names)}") + (f": {v!r}" if typed else "")

            return ", ".join(map(name, values))

        lines = [
            f"{role} {show(getattr(self, role), True)}" for role in ("consts", "carries", "xs")
        ]
        lines += [
            f"  {show(e.results, True)} = {e.name} {show(e.operands)}" for e in self.equations
        ]
        return "\n".join([*lines, f"updates {show(self.updates)}", f"ys {show(self.ys)}"])


def equations_of(values: Iterable[Value], known: Container[Value] = ()) -> list[Equation]:
    """The equations that compute `values` from the inputs and `known`, in a runnable order."""
    found: set[Equation] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        if value.equation and value not in known and value.equation not in found:
            found.add(value.equation)
            pending += value.equation.operands
    return sorted(found, key=lambda equation: equation.serial)


def evaluate(
    values: Sequence[Value], known: dict[Value, Any], run: Callable[..., Sequence[Any]]
) -> list[Any]:
    """The arrays of `values`. `run(equation, *arrays)` computes each, and `known` keeps them."""

    def read(value: Value) -> Any:
        return known[value] if value.constant is None else jax.numpy.asarray(value.constant)

    for equation in equations_of(values, known):
        results = run(equation, *map(read, equation.operands))
        known.update(zip(equation.results, results, strict=True))
    return [read(value) for value in values]


def is_key(value: Any) -> bool:
    return bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


def is_float(value: Any) -> bool:
    return bool(jax.dtypes.issubdtype(value.dtype, np.floating))
