"""Builds a flat graph from jaxprs. Calls are inlined, and rules may replace each equation."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend import core

from jaxgpu import _sharding
from jaxgpu._rewrite import deferred
from jaxgpu._scan.loop import Equation, Level, NotACell, Value

MOST_EQUATIONS = 20_000

# A rule returns the values that replace an equation's results, or None to keep the equation.
Rule: TypeAlias = Callable[["Graph", Equation], Sequence[Value] | None]

# Primitives that only call a jaxpr, and the parameter that holds it. Derivatives have been taken by
# the time that a loop is compiled, so custom derivative rules can be ignored.
_CALLS = {
    **dict.fromkeys(
        ("jit", "composite", "remat2", "checkpoint", "eval_jaxpr"), ("jaxpr", "call_jaxpr")
    ),
    **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call"), ("call_jaxpr",)),
}
_IDENTITIES = {"copy", "name", "optimization_barrier", "pvary", "stage", "stop_gradient"}
# XLA shards a fused loop by its inputs and results, so what the step says of shardings is dropped.
_IDENTITIES |= {"reshard", "sharding_constraint"}
_SHARDINGS = "sharding", "out_sharding"


class Graph:
    def __init__(self, rules: Callable[[str], Sequence[Rule]] = lambda name: ()) -> None:
        """`rules` maps a primitive's name to the rules to try on its equations."""
        self._rules = rules
        self._made: dict[Any, Sequence[Value]] = {}
        self._count = 0

    def inline(
        self, jaxpr: Any, operands: Sequence[Value], within: Equation | None = None
    ) -> list[Value]:
        """The results of a jaxpr that the equation `within` calls."""
        return self._inline(jaxpr, operands, within, is_the_users=True)

    def call(self, fn: Callable[..., Any], *operands: Value, instead_of: Equation) -> list[Value]:
        """Inlines a function of ours. Messages blame its equations on `instead_of`."""
        types = [jax.ShapeDtypeStruct(v.shape, v.dtype) for v in operands]
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            jaxpr = jax.make_jaxpr(fn)(*types)
        return self._inline(jaxpr, operands, instead_of, is_the_users=False)

    def constant(self, array: Any, like: Any) -> Value:
        if like.shape or jax.dtypes.issubdtype(like.dtype, jax.dtypes.extended):
            return Value(tuple(like.shape), like.dtype, Level.FIXED, constant=array)
        scalar = np.asarray(array, like.dtype)
        new = Value((), like.dtype, Level.FIXED, constant=scalar)
        return self._made.setdefault((like.dtype, scalar.tobytes()), [new])[0]

    def _inline(
        self, jaxpr: Any, operands: Sequence[Value], outer: Equation | None, is_the_users: bool
    ) -> list[Value]:
        consts = getattr(jaxpr, "consts", ())
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip(jaxpr.invars, operands, strict=True))
        values |= {
            v: self.constant(c, v.aval) for v, c in zip(jaxpr.constvars, consts, strict=True)
        }

        def read(atom: Any) -> Value:
            is_literal = isinstance(atom, core.Literal)
            return self.constant(atom.val, atom.aval) if is_literal else values[atom]

        for given in jaxpr.eqns:
            origin = (*(outer.origin if outer else ()), *([given] if is_the_users else []))
            equation = Equation(given.primitive, (), given.params, origin)
            equation.products = outer.products if outer and given.primitive.name in _DOTS else None
            if given.primitive is deferred.primitive and _is_a_dot(site := given.params["site"]):
                equation = Equation(site.primitive, (), site.params, origin)
                equation.products = given.params["rewriter"]
            equation.params = {
                k: None if k in _SHARDINGS else v for k, v in equation.params.items()
            }
            avals = [v.aval for v in given.outvars]
            if not all(map(is_plain_array, avals)):
                raise NotACell("its step has a value that is no plain array", equation)
            results = self._add(equation.on(list(map(read, given.invars)), avals), is_the_users)
            values.update(zip(given.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _add(self, equation: Equation, is_the_users: bool) -> Sequence[Value]:
        self._count += 1
        if self._count > MOST_EQUATIONS:
            raise NotACell(f"its step has more than {MOST_EQUATIONS} equations")
        if equation.name in _IDENTITIES:
            return equation.operands
        for name in _CALLS.get(equation.name, ()):
            if name in equation.params:
                return self._inline(
                    equation.params[name], equation.operands, equation, is_the_users
                )

        params = ((name, _frozen(value)) for name, value in equation.params.items())
        key = equation.primitive, equation.operands, equation.products, *params
        if key not in self._made:
            replaced = (rule(self, equation) for rule in self._rules(equation.name))
            self._made[key] = next(filter(None, replaced), equation.results)
        return self._made[key]


_DOTS = "dot_general", "jit"  # A rule may make its products through a jitted function.


def _frozen(param: Any) -> Any:
    return tuple(map(_frozen, param)) if isinstance(param, list | tuple) else param


def _is_a_dot(site: deferred.Site) -> bool:
    return site.primitive.name == "dot_general"


def is_plain_array(aval: Any) -> bool:
    """Whether `aval` is an array of known sizes, and neither float0 nor a partial sum."""
    return (
        isinstance(aval, jax.core.ShapedArray)
        and aval.dtype != jax.dtypes.float0
        and not any(map(jax.export.is_symbolic_dim, aval.shape))
        and not _sharding.is_partly_summed(aval)
    )
