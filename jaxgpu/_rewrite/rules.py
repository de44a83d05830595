"""Reaches the rules that an equation holds as Python, which no jaxpr shows until JAX calls them.

Each rule is wrapped where it stands, and is called with just what JAX passes. So it sees the same
symbolic zeros, refs and static arguments as it would have.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
from jax.extend import core, linear_util

from jaxgpu._rewrite import kinds

if TYPE_CHECKING:
    from jaxgpu._rewrite.rewriter import Rewriter

# A way to call a rule: (rule, rewriter, *the rule's arguments) -> the rule's result.
Way: TypeAlias = Callable[..., Any]


def _traced(rule: Callable[..., Any], rewriter: Rewriter, /, *args: Any, **kwargs: Any) -> Any:
    """Traces and rewrites a rule that computes arrays, and returns or accumulates them.

    No tracer may leave the rewriter's trace, so inside it the rule adds to fresh accumulators.
    """
    if _accumulators(args, "RefAccum"):  # A RefAccum may make its ref on first use.
        return _in_settings(rule, rewriter, *args, **kwargs)
    totals = _accumulators(args, "ValAccum")

    def run(*args: Any) -> Any:
        own = {id(total): type(total)(total.aval) for total in totals}
        result = rule(*jax.tree.map(lambda leaf: own.get(id(leaf), leaf), args), **kwargs)
        return result, [own[id(total)].freeze() for total in totals]

    result, parts = rewriter.call(run, *args)
    for total, part in zip(totals, parts, strict=True):
        total.accum(part)
    return result


def _accumulators(args: Any, kind: str) -> list[Any]:
    """The distinct accumulators of class `kind`. The oldest supported JAX does not export it."""
    return [*{id(x): x for x in jax.tree.leaves(args) if type(x).__name__ == kind}.values()]


def _in_settings(rule: Callable[..., Any], rewriter: Rewriter, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a rule under the rewriter's settings only, for one that cannot be traced on its own."""
    with rewriter.settings():
        return rule(*args, **kwargs)


def _thunk(rule: Callable[..., Any], rewriter: Rewriter, /, *args: Any) -> Any:
    """Calls a rule that traces something and returns the jaxpr, and rewrites that jaxpr."""
    return rewriter.rewrite(_in_settings(rule, rewriter, *args))


def _partition(rule: Callable[..., Any], rewriter: Rewriter, /, *args: Any) -> Any:
    """Calls a `custom_partitioning` rule. Its function for one shard gets the settings."""
    mesh, on_a_shard, *shardings = rule(*args)
    return mesh, functools.partial(_in_settings, on_a_shard, rewriter), *shardings


# The parameters in which JAX's own primitives hold rules.
_PARAMETERS: dict[str, Way] = {
    **dict.fromkeys(("jvp_jaxpr_fun", "fwd_jaxpr_thunk"), _thunk),
    **dict.fromkeys(("fun_jaxpr_thunk", "transpose_thunk"), _thunk),
    **dict.fromkeys(("bwd", "rule"), _traced),
    "partition": _partition,
}
# The methods that are a hijax primitive's rules.
_HIJAX_METHODS: dict[str, Way] = {
    **dict.fromkeys(("expand", "batch", "jvp", "lin", "linearized", "vjp_fwd"), _traced),
    **dict.fromkeys(("vjp_bwd", "vjp_bwd_retval", "vjp_bwd_retval_logs", "transpose"), _traced),
    "remat": _in_settings,
}
# The methods of a backward rule that takes accumulators. JAX knows such a rule by its class.
_ACCUMULATING_METHODS: dict[str, Way] = {"__call__": _traced, "call_with_accums": _traced}


def parameters_under(rewriter: Rewriter, equation: core.JaxprEqn) -> dict[str, Any]:
    """The equation's parameters, with each rule among them wrapped."""
    if _PARAMETERS.keys().isdisjoint(equation.params) or not kinds.is_of_jax(equation.primitive):
        return equation.params
    return {
        name: _rule_under(rewriter, value, _PARAMETERS[name]) if name in _PARAMETERS else value
        for name, value in equation.params.items()
    }


def _rule_under(rewriter: Rewriter, rule: Any, way: Way) -> Any:
    if not isinstance(rule, linear_util.WrappedFun):
        return _Rule(way, rule, rewriter) if callable(rule) else rule
    if not rule.transforms and hasattr(rule.f, "call_with_accums"):
        own = _with_methods_under(rewriter, rule.f, _ACCUMULATING_METHODS)
        return linear_util.wrap_init(own, debug_info=rule.debug_info)
    # Do not wrap twice: a rule's result is rewritten in its turn, and may hold a wrapped rule.
    if rule.transforms[:1] == ((way, (rewriter,)),):
        return rule
    return linear_util.transformation2(way)(rule, rewriter)


@dataclasses.dataclass(frozen=True)
class _Rule:
    """A wrapped rule. Unlike closures, two of these are equal if they wrap the same rule."""

    way: Way
    rule: Callable[..., Any]
    rewriter: Rewriter

    def __call__(self, *args: Any) -> Any:
        return self.way(self.rule, self.rewriter, *args)


def is_hijax(value: Any) -> bool:
    """Whether it is a primitive of `jax.experimental.hijax`, whose base class has had two names."""
    return hasattr(type(value), "expand") and hasattr(type(value), "vjp_fwd")


def hijax_under(rewriter: Rewriter, primitive: Any) -> Any:
    own = _with_methods_under(rewriter, primitive, _HIJAX_METHODS)
    if own is not primitive:
        own.params = {name: rewriter.rewrite(value) for name, value in primitive.params.items()}
        vars(own).update(own.params)
    return own


def _with_methods_under(rewriter: Rewriter, value: Any, ways: dict[str, Way]) -> Any:
    """A copy of `value`, in a subclass that wraps these methods."""
    if getattr(value, "_jaxgpu_rewriter", None) == rewriter:
        return value
    own = copy.copy(value)
    own.__class__ = _subclass(rewriter, value.__class__, tuple(ways.items()))
    return own


@functools.cache
def _subclass(rewriter: Rewriter, base: type, ways: tuple[tuple[str, Way], ...]) -> type:
    def wrapped(name: str, way: Way) -> Callable[..., Any]:
        return lambda *args, **kwargs: way(getattr(base, name), rewriter, *args, **kwargs)

    # JAX checks which of its base class's methods are overridden, so only those that already are
    # may be wrapped.
    overridden = {name for cls in base.__mro__[:-2] for name in vars(cls)}
    methods = {name: wrapped(name, way) for name, way in ways if name in overridden}
    return type(base.__name__, (base,), methods | {"_jaxgpu_rewriter": rewriter})
