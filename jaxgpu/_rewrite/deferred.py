"""A primitive that stands for another equation, and keeps it under its rewriter until lowering.

Each of its rules is JAX's own rule for that equation, with the outcome rewritten. So `grad` and
`vmap` make just the program that they would have made, and the rewriter sees every equation of it.
It chooses what runs only at the end, when it knows the final shapes and the device.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir, xla
from jax.interpreters import partial_eval as pe

from jaxgpu import _cards
from jaxgpu.ffi import tools

if TYPE_CHECKING:
    from jaxgpu._rewrite.rewriter import Rewriter


@dataclasses.dataclass(frozen=True)
class Site:
    """An equation without its operands. `loops.LoopSite` is the subclass for a scan."""

    primitive: core.Primitive
    items: tuple[tuple[str, Any], ...]

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.items)

    def bind(self, *args: Any) -> list[Any]:
        return self.as_list(self.primitive.bind(*args, **self.params))

    def result_avals(self, *avals: Any) -> list[Any]:
        return self.as_list(self.primitive.abstract_eval(*avals, **self.params)[0])

    def as_list(self, results: Any) -> list[Any]:
        return list(results) if self.primitive.multiple_results else [results]

    def rule(self, rules: Any, kind: str) -> Callable[..., Any]:
        if self.primitive not in rules:
            raise NotImplementedError(f"{kind} rule for '{self.primitive}' not implemented")
        return functools.partial(rules[self.primitive], **self.params)

    def entered_by(self, rewriter: Rewriter) -> Self:
        """This site after an enclosing rewriter has seen it. The innermost rewriter decides."""
        return self

    def jvp(self, rewriter: Rewriter, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        rule = self.rule(ad.primitive_jvps, "Differentiation")
        return tuple(map(self.as_list, rewriter.call(rule, primals, tangents)))

    def transpose(self, rewriter: Rewriter, cotangents: Sequence[Any], args: Sequence[Any]) -> Any:
        rule = self.rule(ad.primitive_transposes, "Transpose")
        arrived = cotangents if self.primitive.multiple_results else cotangents[0]
        return rewriter.call(rule, arrived, *args)

    def without_unused(self, used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
        """The operands that are still needed, and what remains of the deferred equation."""
        equation = rest[-1]  # From JAX 0.12 on, another argument precedes the equation.
        return [any(used)] * len(equation.invars), equation if any(used) else None

    def results_without(self, missing: Sequence[bool], avals: Sequence[Any]) -> list[bool]:
        """Which results need none of the missing operands."""
        return [False] * len(self.result_avals(*avals))

    def checkify(self, rewriter: Rewriter, *args: Any) -> Any:
        check = tools.check_for_nans if tools.is_checked(self.primitive) else tools.check_nothing
        return check(primitive, self.primitive.name, *args, site=self, rewriter=rewriter)


class Target(NamedTuple):
    """What a program is lowered for."""

    card: _cards.Card | None  # None for anything but an NVIDIA GPU.
    devices: int = 1  # How many devices will share the work of each equation.
    gpu: Any = None  # JAX's device, if this machine has the card.
    for_export: bool = False


class Route(NamedTuple):
    run: Callable[..., Sequence[Any]]
    subject: str  # What `explain` calls the equation. `reason` is for `explain` too.
    reason: str | None = None  # Why no kernel runs. None if `run` calls jaxgpu's ops.


primitive = core.Primitive("jaxgpu_deferred")
primitive.multiple_results = True


def defer(equation: core.JaxprEqn, rewriter: Rewriter, site: Site | None = None) -> core.JaxprEqn:
    site = site or Site(equation.primitive, tuple(equation.params.items()))
    params = {"site": site, "rewriter": rewriter}
    deferred: core.JaxprEqn = equation.replace(primitive=primitive, params=params)
    return deferred


def _run(*args: Any, site: Site, rewriter: Rewriter) -> Any:
    """Runs eagerly. If JAX is looking for a NaN or an infinity, the plain equation runs first.

    JAX runs each equation alone to find the culprit, and should blame the plain one.
    """
    if jax.debug_nans.value or jax.debug_infs.value:
        site.bind(*args)
    return xla.apply_primitive(primitive, *args, site=site, rewriter=rewriter)


def _jvp(primals: Any, tangents: Any, *, site: Site, rewriter: Rewriter) -> Any:
    return site.jvp(rewriter, primals, tangents)


def _transpose(cotangents: Sequence[Any], *args: Any, site: Site, rewriter: Rewriter) -> Any:
    avals = [arg.aval if ad.is_undefined_primal(arg) else jax.typeof(arg) for arg in args]
    return site.transpose(rewriter.transposed(site, avals), cotangents, args)


def _drop_unused(used: list[bool], *rest: Any) -> Any:
    return rest[-1].params["site"].without_unused(used, *rest)


def _split_known(trace: Any, *tracers: Any, site: Site, rewriter: Rewriter) -> Any:
    """The rule for partial evaluation: a result that needs only known operands is known.

    While such results are computed, zeros stand in for the unknown operands.
    """
    params = {"site": site, "rewriter": rewriter}
    results = trace.default_process_primitive(primitive, tracers, params)
    given = [trace.to_jaxpr_tracer(tracer) for tracer in tracers]
    missing = [not tracer.is_known() for tracer in given]
    if not any(missing):
        return results
    with core.set_current_trace(trace.parent_trace):
        is_known = site.results_without(missing, [tracer.aval for tracer in given])
        if not any(is_known):
            return results
        args = [t.pval.get_known() if t.is_known() else ad.zeros_like_aval(t.aval) for t in given]
        known = primitive.bind(*args, site=site, rewriter=rewriter)
    return [a if chosen else b for chosen, a, b in zip(is_known, known, results, strict=True)]


def _batch(axis: Any, args: Any, mapped: Any, *, site: Site, rewriter: Rewriter) -> Any:
    if site.primitive not in batching.fancy_primitive_batchers and {*mapped} <= {None}:
        results = primitive.bind(*args, site=site, rewriter=rewriter)
        return results, [None] * len(results)
    rule = site.rule(batching.fancy_primitive_batchers, "Batching")
    results, axes = rewriter.call(rule, axis, args, mapped)
    results = site.as_list(results)
    return results, axes if isinstance(axes, Sequence) else [axes] * len(results)


def _split_for_checkpoint(policy: Any, unknown: Any, at_hand: Any, equation: Any) -> Any:
    """Asks a checkpoint's policy about the plain equation, since no policy knows a deferred one."""
    site, rewriter = equation.params["site"], equation.params["rewriter"]
    with equation.ctx.manager, jax.disable_jit(False):
        (call,) = jax.make_jaxpr(jax.jit(site.bind))(*(v.aval for v in equation.invars)).eqns
    call = equation.replace(primitive=call.primitive, params=call.params)
    split = pe.partial_eval_jaxpr_custom_rules[call.primitive]
    forward, backward, *rest = split(policy, unknown, at_hand, call)
    return rewriter.rewrite(forward), rewriter.rewrite(backward), *rest


def _checkify(*args: Any, site: Site, rewriter: Rewriter) -> Any:
    return site.checkify(rewriter, *args)


def _jet(primals: Any, series: Any, *, site: Site, rewriter: Rewriter) -> Any:
    rule = site.rule(tools.jet_rules, "jet")
    return tuple(map(site.as_list, rewriter.call(rule, primals, series)))


def _lower(on_cuda: bool, context: Any, *args: Any, site: Site, rewriter: Rewriter) -> Any:
    module = context.module_context
    card = _cards.of_backend(module.backend) if on_cuda else None
    devices, gpu = getattr(module.axis_context, "num_devices", 1), _cards.gpu_of(module.backend)
    target = Target(card, devices, gpu, module.lowering_parameters.for_export)
    route = rewriter.route(site, context.avals_in, target)
    # JAX reuses an equation's lowering, even one that was made under other settings.
    context = context.replace(module_context=module.replace(lowering_cache={}))
    # The equation may have been traced in a block that enabled 64-bit types.
    dtypes = [aval.dtype for aval in (*context.avals_in, *context.avals_out)]
    is_wide = any(jax.dtypes.canonicalize_dtype(d, allow_extended_dtype=True) != d for d in dtypes)
    with rewriter.settings(), jax.enable_x64(is_wide or jax.enable_x64.value):
        return mlir.lower_fun(route.run, multiple_results=True)(context, *args)


primitive.def_impl(_run)
primitive.def_abstract_eval(lambda *avals, site, rewriter: site.result_avals(*avals))
ad.primitive_jvps[primitive] = _jvp
ad.primitive_transposes[primitive] = _transpose
batching.fancy_primitive_batchers[primitive] = _batch
pe.dce_rules[primitive] = _drop_unused
pe.custom_partial_eval_rules[primitive] = _split_known
pe.partial_eval_jaxpr_custom_rules[primitive] = _split_for_checkpoint
tools.checkify_rules[primitive] = _checkify
tools.jet_rules[primitive] = _jet
mlir.register_lowering(primitive, functools.partial(_lower, False))
mlir.register_lowering(primitive, functools.partial(_lower, True), platform="cuda")
