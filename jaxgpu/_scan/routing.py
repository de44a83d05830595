"""Finds a function's scans, and gives each to a generated kernel or back to `lax.scan`."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, Self

import jax
from jax import lax
from jax.extend import core

from jaxgpu._checks import Implementation
from jaxgpu._drop_in.routing import Products
from jaxgpu._rewrite import deferred, kinds
from jaxgpu._rewrite.deferred import Route, Site, Target
from jaxgpu._rewrite.loops import LoopSite
from jaxgpu._rewrite.rewriter import Rewriter
from jaxgpu._scan import gain, ir, op, steady, windows
from jaxgpu._scan.kernel import planner
from jaxgpu._scan.loop import Equation, NotACell, NothingToFuse
from jaxgpu._scan.program import Program, analyse
from jaxgpu.ffi import loader

_ON_REQUEST = "_on_request"  # The suffix of the mark on a loop under implementation="jax".


@dataclasses.dataclass(frozen=True)
class Scans(Rewriter):
    products: Products | None  # Rewrites the steps' products, if a precision was given.
    implementation: Implementation
    enters_steps: bool  # Whether loops within a step are fused too.
    is_derived: bool = False  # Whether the loops come from JAX's rules, applied to the user's loop.
    is_backward: bool = False

    follows_hidden_work = False

    @property
    def is_forced(self) -> bool:
        return self.implementation in ("cuda", "portable")

    def prepared(self, equations: Sequence[core.JaxprEqn]) -> Sequence[core.JaxprEqn]:
        if self.implementation == "jax":
            return equations
        return windows.with_places_inside(steady.as_constants(equations))

    def replace(self, equation: core.JaxprEqn) -> Any:
        """Defers a scan that is a cell. Any other stays JAX's own scan, marked for `explain`."""
        if equation.primitive is not core.primitives.scan_p:
            return None
        body = equation.params["jaxpr"]
        body = self.products.rewrite(body) if self.products else body
        body = self.rewrite(body) if self.enters_steps else body
        equation = equation.replace(params=equation.params | {"jaxpr": body})
        if self.implementation == "jax":
            return kinds.marked(equation, self.name + _ON_REQUEST)
        # A loop of tangents may hold operations that run only once transposed, so a derived loop is
        # not judged until lowering.
        if not self.is_derived and (refusal := _refusal(equation)):
            self._object(refusal)
            return kinds.marked(equation, self.name)
        return deferred.defer(equation, self._derived(), LoopSite.of(equation))

    def transposed(self, site: Site, avals: Any) -> Self:
        return dataclasses.replace(self, is_backward=not self.is_backward)

    def _derived(self) -> Self:
        return dataclasses.replace(self, products=None, enters_steps=False, is_derived=True)

    def _say(self, refusal: NotACell) -> str:
        return f"{refusal}{', going backward' * self.is_backward}"

    def _object(self, refusal: NotACell) -> None:
        if self.is_forced and not isinstance(refusal, NothingToFuse):
            raise ValueError(
                f"{self.name}: this loop cannot be fused: {self._say(refusal)}. Pass "
                "implementation=None to run it as lax.scan."
            )

    def route(self, site: Site, avals: Any, target: Target) -> Route:
        assert isinstance(site, LoopSite)
        subject, program = f"{self.name} loop", analyse(site, tuple(avals))
        if isinstance(program, NotACell):
            self._object(program)
            return Route(site.bind, subject, f"lax.scan, because {self._say(program)}")
        if reason := self.reason_for_lax(program, avals, target):
            self._object(NotACell(reason))
            return Route(site.bind, subject, f"lax.scan, because {reason}")
        configs = {cell: self.config(cell, target) for cell in program.cells}

        def fused(*args: Any) -> list[Any]:
            return program.run(lambda cell, arrays: op.run(configs[cell], arrays), *args)

        def fused_if_it_fits(*args: Any) -> Any:
            fits = functools.reduce(operator.and_, map(op.fits, configs.values()))
            return lax.cond(fits, fused, site.bind, *args)

        return Route(fused_if_it_fits if target.for_export and target.card else fused, subject)

    def config(self, cell: ir.Cell, target: Target) -> op.Config:
        return op.Config(
            self.name, self.implementation, cell, self._device(target), target.for_export
        )

    def reason_for_lax(self, program: Program, avals: Any, target: Target) -> str | None:
        if not target.card:
            return "the device is no NVIDIA GPU"
        if target.for_export and target.devices > 1:
            return "an exported kernel cannot be partitioned, other than by shard_map"
        device = self._device(target)
        if not all(planner.plans(cell, device) for cell in program.cells):
            return f"its step is too large for the {target.card.name}'s blocks"
        if self.is_forced:
            return None
        stacked = _stacked_bytes(program.site, avals)
        return gain.why_not(program, stacked, target.card, device, target.devices)

    def _device(self, target: Target) -> Any:
        loader.extension(self.name)
        return _facts(target.gpu, target.card, self.implementation == "portable")


def why_left(equation: core.JaxprEqn, mark: str) -> str:
    """The start of `explain`'s line for a scan that `Scans` marked."""
    reason: object = "implementation='jax' asks for it"
    if not mark.endswith(_ON_REQUEST):
        reason = _refusal(equation) or "it is part of a loop that is no cell"
    return f"{mark.removesuffix(_ON_REQUEST)} loop: lax.scan, because {reason}"


@functools.cache
def _facts(gpu: Any, card: Any, is_portable: bool) -> Any:
    device = loader.facts_for(gpu, card)
    return device.portable() if is_portable else device


def _refusal(equation: core.JaxprEqn) -> NotACell | None:
    if any(type(effect).__name__ != "NamedAxisEffect" for effect in equation.effects):
        culprit = next(e for e in equation.params["jaxpr"].eqns if e.effects)
        blamed = Equation(culprit.primitive, (), {}, (equation, culprit))
        return NotACell("its step has an effect", blamed)
    avals: Sequence[Any] = tuple(v.aval for v in equation.invars)
    is_plain = all(
        isinstance(v.aval, jax.core.ShapedArray) for v in (*equation.invars, *equation.outvars)
    )
    if not is_plain or equation.params["jaxpr"].is_high:
        return NotACell("its step has a value that is no plain array")
    with equation.ctx.manager:
        program = analyse(LoopSite.of(equation), avals)
    return program if isinstance(program, NotACell) else None


def _stacked_bytes(site: LoopSite, avals: Sequence[Any]) -> int:
    stacked = *site.parts(avals)[2], *site.result_avals(*avals)[site.carries :]
    return sum(aval.size * aval.dtype.itemsize for aval in stacked)
