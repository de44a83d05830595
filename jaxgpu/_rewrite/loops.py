"""A deferred `lax.scan`, which needs more rules than an equation without a body.

JAX differentiates a scan into one loop, and then parts that into a loop of values and a loop of
tangents. The parting cannot be intercepted. So here the derivative is two loops from the start.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

import jax
from jax.extend import core
from jax.interpreters import ad
from jax.interpreters import partial_eval as pe

from jaxgpu._rewrite import deferred
from jaxgpu.ffi import tools

if TYPE_CHECKING:
    from jaxgpu._rewrite.rewriter import Rewriter

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class LoopSite(deferred.Site):
    consts: int  # How many of the operands are the same in every step.
    carries: int

    @classmethod
    def of(cls, equation: core.JaxprEqn) -> Self:
        operands, results = ([v.aval for v in own] for own in (equation.invars, equation.outvars))
        return cls.counted(equation.primitive, equation.params, operands, results)

    @classmethod
    def counted(
        cls,
        primitive: core.Primitive,
        params: dict[str, Any],
        operands: Sequence[Any],
        results: Sequence[Any],
    ) -> Self:
        """Counts consts and carries by rank, since JAX's names for the counts vary by version."""
        body = params["jaxpr"]

        def unstacked(outside: Sequence[Any], inside: Sequence[Any]) -> int:
            return sum(len(a.shape) == len(b.shape) for a, b in zip(outside, inside, strict=True))

        carries = unstacked(results, body.out_avals)
        consts = unstacked(operands, body.in_avals) - carries
        return cls(primitive, tuple(params.items()), consts, carries)

    def parts(self, operands: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """The consts, the carries and the xs."""
        end = self.consts + self.carries
        return operands[: self.consts], operands[self.consts : end], operands[end:]

    def entered_by(self, rewriter: Rewriter) -> Self:
        body = rewriter.rewrite(self.params["jaxpr"])
        if body is self.params["jaxpr"]:
            return self
        return dataclasses.replace(self, items=tuple((self.params | {"jaxpr": body}).items()))

    def jvp(self, rewriter: Rewriter, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        given = _nonzero(tangents)
        rule = self.rule(ad.primitive_jvps, "Differentiation")
        changing = jax.eval_shape(lambda: _nonzero(rule(primals, tangents)[1]))

        def in_two_loops() -> Any:
            results, linear = jax.linearize(self._of(primals), {i: primals[i] for i in given})
            slopes = linear(given)
            return results, {i: slopes[i] for i in changing}

        results, slopes = rewriter.call(in_two_loops)
        zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
        return results, _replaced(zeros, slopes)

    def transpose(self, rewriter: Rewriter, cotangents: Sequence[Any], args: Sequence[Any]) -> Any:
        arrived = _nonzero(cotangents)
        linear = {i: arg.aval for i, arg in enumerate(args) if ad.is_undefined_primal(arg)}

        def forward(operands: dict[int, Any]) -> dict[int, Any]:
            results = self._of(args)(operands)
            return {i: results[i] for i in arrived}

        (found,) = rewriter.call(lambda: jax.linear_transpose(forward, linear)(arrived))
        return [found.get(i) for i in range(len(args))]

    def without_unused(self, used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
        *between, equation = rest
        plain = equation.replace(primitive=self.primitive, params=self.params)
        rule: Any = pe.dce_rules[self.primitive]
        needed, smaller = rule(used, *between, plain)
        rewriter = equation.params["rewriter"]
        return needed, smaller and deferred.defer(smaller, rewriter, LoopSite.of(smaller))

    def results_without(self, missing: Sequence[bool], avals: Sequence[Any]) -> list[bool]:
        jaxpr = jax.make_jaxpr(self.bind)(*avals).jaxpr
        count = len(jaxpr.outvars)
        needs = (pe.dce_jaxpr(jaxpr, [i == j for j in range(count)])[1] for i in range(count))
        return [not any(a and b for a, b in zip(own, missing, strict=True)) for own in needs]

    def checkify(self, rewriter: Rewriter, *args: Any) -> Any:
        """Falls back to a plain loop, since the checks go inside the step."""
        return self.rule(tools.checkify_rules, "checkify")(*args)

    def _of(self, operands: Sequence[Any]) -> Any:
        """The loop as a function of some of its operands."""
        return lambda some: self.bind(*_replaced(operands, some))


def _nonzero(values: Sequence[Any]) -> dict[int, Any]:
    return {
        i: value
        for i, value in enumerate(values)
        if not isinstance(value, ad.Zero) and value.dtype != jax.dtypes.float0
    }


def _replaced(values: Sequence[Any], some: dict[int, Any]) -> list[Any]:
    return [some.get(i, value) for i, value in enumerate(values)]
