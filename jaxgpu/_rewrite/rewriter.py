"""The rewriter: it finds every equation of a function, and a subclass says which to replace.

Nothing is rebuilt from its parts. An equation keeps its primitive and its parameters, and only a
parameter that holds more of the program is exchanged. So an option that is unknown here is kept.

    a jaxpr                   is rewritten now
    a rule written in Python  is wrapped, and rewritten whenever JAX calls it; see rules.py
    a primitive's own rules   are reached by deferring the equation; see deferred.py
    a kernel or a callback    cannot be entered, and is marked so that `explain` can say so
"""

import abc
import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxgpu._rewrite import deferred, kinds, rules, tracing

# Each jaxpr's rewritten forms. jit knows a program by its jaxpr, so without this cache an eager
# call would compile anew each time. None means unchanged: storing the jaxpr itself would keep the
# weak key alive.
_rewritten: weakref.WeakKeyDictionary[Any, dict["Rewriter", Any]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Rewriter(abc.ABC):
    name: str  # The public function, for messages.

    # Whether the rules of linear algebra, and of other libraries' primitives, are rewritten too.
    follows_hidden_work: ClassVar[bool] = True

    @abc.abstractmethod
    def replace(self, equation: core.JaxprEqn) -> core.JaxprEqn | None:
        """A replacement with the same operands and results, or None if none is wanted here."""

    def prepared(self, equations: Sequence[core.JaxprEqn]) -> Sequence[core.JaxprEqn]:
        """Lets a subclass see a jaxpr's equations together, and exchange them one for one."""
        return equations

    def settings(self) -> contextlib.AbstractContextManager[Any]:
        """JAX's options while the function, or any rule in it, is traced."""
        return contextlib.nullcontext()

    def route(self, site: deferred.Site, avals: Any, target: deferred.Target) -> deferred.Route:
        """What computes a deferred equation, now that its shapes and its device are known."""
        reason = f"not entered, because {kinds.OWN_LOWERING}"
        return deferred.Route(site.bind, f"{self.name} {site.primitive.name}", reason)

    def transposed(self, site: deferred.Site, avals: Any) -> Self:
        """The rewriter for the transpose of a deferred equation."""
        return self

    def wrap(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn`, rewritten. It gets the arrays among its arguments as it would under `jit`."""

        # Nothing is copied from the __dict__ of a callable object, such as a model.
        @functools.wraps(fn, updated=())
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return tracing.with_jax_arrays(functools.partial(self.call, fn), args, kwargs)

        return wrapped

    def wrap_users(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`wrap` for a user's function. It adds a hint if NNX refuses to let a module change."""
        rewritten = self.wrap(fn)

        @functools.wraps(fn, updated=())
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            try:
                return rewritten(*args, **kwargs)
            except Exception as error:
                if type(error).__name__ == "TraceContextError":  # Flax may not be installed.
                    error.add_note(
                        f"For modules that update themselves, use jaxgpu.nnx.{self.name}."
                    )
                raise

        return wrapped

    def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Traces `fn`, rewrites it and runs it."""
        # Products of NumPy arrays would run in NumPy, and never be traced.
        args, kwargs = tracing.converted((args, kwargs), jnp.inexact)
        with self.settings():
            jaxpr, to_result = tracing.trace(lambda: fn(*args, **kwargs))
        jaxpr = self.rewrite(jaxpr)
        values = jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts)
        # A jaxpr may give a constant as a NumPy or Python value.
        return to_result([v if tracing.is_array(v) else jnp.asarray(v) for v in values])

    def rewrite(self, value: Any) -> Any:
        """Rewrites the equations and jaxprs in `value`. Returns `value` itself if none changes."""
        if isinstance(value, core.JaxprEqn):
            return self.replace(value) or self._enter(value)
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return self._rewrite_jaxpr(value)
        if rules.is_hijax(value):
            return rules.hijax_under(self, value)
        if not isinstance(value, tuple):
            return value
        parts = list(map(self.rewrite, value))
        if _are_same(parts, value):
            return value
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)

    def _rewrite_jaxpr(self, jaxpr: Any) -> Any:
        known = _rewritten.setdefault(jaxpr, {})
        if self not in known:
            equations = list(map(self.rewrite, self.prepared(jaxpr.eqns)))
            if _are_same(equations, jaxpr.eqns):
                known[self] = None
            elif isinstance(jaxpr, core.Jaxpr):
                known[self] = jaxpr.replace(eqns=equations)
            else:
                known[self] = jaxpr.replace(jaxpr=jaxpr.jaxpr.replace(eqns=equations))
        return known[self] or jaxpr

    def _enter(self, equation: core.JaxprEqn) -> Any:
        if equation.primitive is deferred.primitive:
            site = equation.params["site"].entered_by(self)
            is_same = site is equation.params["site"]
            return (
                equation if is_same else equation.replace(params=equation.params | {"site": site})
            )
        if self.follows_hidden_work and kinds.may_hide_work(equation):
            return deferred.defer(equation, self)

        params = rules.parameters_under(self, equation)
        if kinds.why_closed(equation):
            return kinds.marked(equation.replace(params=params), self.name)
        params = {name: self.rewrite(value) for name, value in params.items()}
        if _are_same(params.values(), equation.params.values()):
            return equation
        return equation.replace(params=params)


def _are_same(new: Iterable[Any], old: Iterable[Any]) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))
