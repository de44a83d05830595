"""Turns an input that is the same at every step back into a constant.

From JAX 0.12 on, a forward pass stacks even what it computes from the weights alone, such as a
slice of them. Its backward pass would then seem to have weights that change.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval as pe

from jaxgpu._rewrite.loops import LoopSite
from jaxgpu._scan.graph import is_plain_array


class _Recipe(NamedTuple):
    """A jaxpr and its operands, which compute the value that a stacked result has at each step."""

    jaxpr: core.Jaxpr
    operands: list[Any]


def as_constants(equations: Sequence[core.JaxprEqn]) -> list[core.JaxprEqn]:
    stacked: dict[Any, tuple[core.JaxprEqn, int]] = {}
    found = []
    for equation in equations:
        if equation.primitive is core.primitives.scan_p and _is_plain(equation):
            site = LoopSite.of(equation)
            xs = enumerate(site.parts(equation.invars)[2])
            made = {i: stacked[x] for i, x in xs if isinstance(x, core.Var) and x in stacked}
            recipes = {i: recipe for i, maker in made.items() if (recipe := _recipe(*maker))}
            stacked |= {
                y: (equation, i) for i, y in enumerate(equation.outvars) if i >= site.carries
            }
            equation = _with_recipes(equation, recipes) if recipes else equation
        found.append(equation)
    return found


def _is_plain(scan: core.JaxprEqn) -> bool:
    body = scan.params["jaxpr"]
    is_pure = not scan.effects and not body.is_high
    return is_pure and all(is_plain_array(v.aval) for v in (*scan.invars, *scan.outvars))


def _recipe(scan: core.JaxprEqn, result: int) -> _Recipe | None:
    """The recipe for the scan's result with this index, or None if that depends on the step."""
    wanted = [i == result for i in range(len(scan.outvars))]
    jaxpr, used = pe.dce_jaxpr(scan.params["jaxpr"].jaxpr, wanted)
    if any(used[LoopSite.of(scan).consts :]) or jaxpr.constvars:
        return None
    return _Recipe(jaxpr, [v for v, is_used in zip(scan.invars, used, strict=True) if is_used])


def _with_recipes(scan: core.JaxprEqn, recipes: dict[int, _Recipe]) -> Any:
    """A call of the same loop, in which the xs that have recipes are computed once, as consts."""
    site, params = LoopSite.of(scan), scan.params
    consts, init, xs = site.parts(scan.invars)
    changing = {i: x for i, x in enumerate(xs) if i not in recipes}
    given = list(consts), list(init), changing, {i: r.operands for i, r in recipes.items()}
    variables, tree = jax.tree.flatten(given)

    def loop(*arrays: Any) -> list[Any]:
        consts, init, changing, operands = jax.tree.unflatten(tree, arrays)
        fixed = {i: jax.core.eval_jaxpr(r.jaxpr, (), *operands[i])[0] for i, r in recipes.items()}

        def step(carries: Any, x: Any) -> Any:
            inputs = (value for _, value in sorted((fixed | x).items()))
            results = core.jaxpr_as_fun(params["jaxpr"])(*consts, *carries, *inputs)
            return results[: site.carries], results[site.carries :]

        options = params["length"], params["reverse"], params["unroll"]
        carries, ys = lax.scan(step, init, changing, *options)
        return [*carries, *ys]

    with scan.ctx.manager, jax.disable_jit(False):
        (call,) = jax.make_jaxpr(jax.jit(loop))(*(v.aval for v in variables)).eqns
    if len(call.invars) != len(variables) or len(call.outvars) != len(scan.outvars):
        return scan  # JAX has forwarded a result, or has found constants.
    return scan.replace(invars=variables, primitive=call.primitive, params=call.params)
