"""Reaches the rules of `custom_jvp` and `custom_vjp`, which are Python and so are in no jaxpr.

Each call becomes a new custom function, whose rule differentiates the old one under `wrap`. It
moves only the arguments that it must, since a rule may refuse those that it closes over.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend import core
from jax.interpreters import ad

Function: TypeAlias = Callable[..., Any]
Wrap: TypeAlias = Callable[[Function], Function]


def _as_function_of_some(equation: core.JaxprEqn, args: Sequence[Any]) -> Function:
    def call(some: dict[int, Any]) -> list[Any]:
        params = equation.primitive.get_bind_params(equation.params)
        return list(equation.primitive.bind(*(dict(enumerate(args)) | some).values(), **params))

    return call


def _primal(equation: core.JaxprEqn, wrap: Wrap) -> Function:
    return wrap(lambda *args: list(core.jaxpr_as_fun(equation.params["call_jaxpr"])(*args)))


def _with_jvp(equation: core.JaxprEqn, wrap: Wrap) -> Function:
    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        at = {i: primals[i] for i in moving}
        return wrap(jax.jvp)(_as_function_of_some(equation, primals), (at,), (moving,))

    fn: Any = jax.custom_jvp(_primal(equation, wrap))
    fn.defjvp(rule, symbolic_zeros=True)
    return fn  # type: ignore[no-any-return]


def _with_vjp(equation: core.JaxprEqn, wrap: Wrap) -> Function:
    count = len(equation.invars)

    def forward(*args: Any) -> Any:
        at = {i: arg.value for i, arg in enumerate(args) if arg.perturbed}
        return wrap(jax.vjp)(_as_function_of_some(equation, [arg.value for arg in args]), at)

    def backward(pull_back: Function, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        dense = [
            ad.zeros_like_aval(c.aval) if isinstance(c, SymbolicZero) else c for c in cotangents
        ]
        (gradients,) = wrap(pull_back)(dense)
        return tuple(map(gradients.get, range(count)))

    fn: Any = jax.custom_vjp(_primal(equation, wrap))
    fn.defvjp(forward, backward, symbolic_zeros=True)
    return fn  # type: ignore[no-any-return]


REBUILDERS = {
    core.primitives.custom_jvp_call_p: _with_jvp,
    core.primitives.custom_vjp_call_p: _with_vjp,
}
