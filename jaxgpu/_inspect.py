"""Questions about the jaxgpu calls in a function, answered by tracing it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import numpy as np
from jax.extend import core

from jaxgpu import _cards, _source
from jaxgpu._rewrite import deferred, kinds, tracing
from jaxgpu._rewrite.loops import LoopSite
from jaxgpu._scan import routing as scans
from jaxgpu.ffi import loader
from jaxgpu.ffi.primitive import Call

if TYPE_CHECKING:
    from _jaxgpu_cuda import Device

Path: TypeAlias = tuple[core.JaxprEqn, ...]  # Nested equations, the outermost first.


def workspace_bytes(fn: Callable[..., Any], *args: Any) -> int:
    """The largest scratch buffer that a jaxgpu call in `fn(*args)` asks of XLA on CUDA.

    Arguments may be `jax.ShapeDtypeStruct`s, and no GPU is needed.
    """
    jaxpr, device = _trace(fn, args), _default_device()
    target = _target(jaxpr, _cards.of_backend(device.client), _cards.gpu_of(device.client))
    calls = [
        call for *_, equation in _walk(jaxpr, target=target) for call in _calls(equation, target)
    ]
    facts = _facts_if_built(target)
    loops = (equation for call in calls for equation in _loops_of(call, facts))
    calls += [inner for equation in loops for inner in _calls(equation, target)]
    return max((call.workspace_bytes(facts) for call in calls), default=0)


def residual_bytes(fn: Callable[..., Any], *args: Any) -> int:
    """What the jaxgpu calls in `fn(*args)` would keep on CUDA for a backward pass.

    This is cuDNN's reserve space: it leaves out the calls' own arguments. A call in a `scan`
    counts once for each iteration, and a `cond` as its largest branch. If `fn` takes gradients
    itself, only the calls that it differentiates count. Arguments may be `jax.ShapeDtypeStruct`s,
    and no GPU is needed.
    """
    jaxpr = _trace(fn, args)
    calls = filter(None, (Call.of(equation) for *_, equation in _walk(jaxpr)))
    return _kept(jaxpr, every_call=not any(call.is_differentiated() for call in calls))


def explain(fn: Callable[..., Any], *args: Any, gpu: str | None = None) -> list[str]:
    """One line for each jaxgpu call in `fn(*args)`: what runs it, its shapes and its source line.

    Under `with_precision` every product has a line, and so has whatever could not be entered. Under
    `scan` and `fuse_scans` every loop has one. Where XLA runs something, the line says why.
    Recurrent layers with `implementation="jax"` or in float64 are ordinary JAX code, and are not
    listed.

    >>> jaxgpu.explain(jaxgpu.with_precision(jnp.dot), a, b, gpu="A100")  # doctest: +SKIP
    ['dot_general product: highest on the mma.sync kernel; float32[8192,512], ... at my.py:7']

    Args:
        args: Arrays or `jax.ShapeDtypeStruct`s. Other leaves reach `fn` as they are.
        gpu: The card to answer for, which need not be here: "T4", "A100", "RTX3090", "L4",
            "RTX4090", "H100", "B200" or "RTX5090". None means the default device.
    """
    card: _cards.Card | None
    facts: Callable[[], Device | None]
    device = None
    if gpu is None:
        device = _default_device()
        card = _cards.like(device) if _cards.is_nvidia(device) else None
        facts = functools.partial(loader.query, device)
    else:
        card = _cards.named("explain: gpu", gpu)
        facts = functools.partial(loader.facts_of, card)
    jaxpr = _trace(fn, args)
    target = _target(jaxpr, card, device if card else None)
    return [
        f"{what}; {_operands(path[-1])} at {_source.line_of(path)}"
        for path in _walk(jaxpr, target=target)
        if (what := _what_runs(path[-1], target, facts))
    ]


def _what_runs(
    equation: core.JaxprEqn, target: deferred.Target, facts: Callable[[], Device | None]
) -> str | None:
    name = equation.primitive.name
    if rewriter := kinds.marked_by(equation):
        if equation.primitive is core.primitives.scan_p:
            return scans.why_left(equation, rewriter)
        return f"{rewriter} {name}: not entered, because {kinds.why_closed(equation)}"
    if equation.primitive is deferred.primitive and (route := _route(equation, target)).reason:
        return None if _is_plumbing(equation) else f"{route.subject}: {route.reason}"
    if not (calls := _calls(equation, target)):
        return None
    kernels = " and ".join(dict.fromkeys(call.explain(facts()) for call in calls))
    loops = (_what_runs(own, target, facts) for own in _loops_of(calls[0], facts()))
    inner = (f", in {line.partition(': ')[2]}" for line in dict.fromkeys(loops) if line)
    function = getattr(calls[0].config, "function", calls[0].config.op)
    return f"{function} {calls[0].op.role}: {kernels}{''.join(inner)}"


def _loops_of(call: Call, device: Device | None) -> list[core.JaxprEqn]:
    equations = [path[-1] for path in _walk(jaxpr)] if (jaxpr := call.loops(device)) else []
    return [own for own in equations if isinstance(own.params.get("site"), LoopSite)]


def _facts_if_built(target: deferred.Target) -> Device | None:
    return loader.facts_for(target.gpu, target.card) if loader.is_built() else None


def _is_plumbing(equation: core.JaxprEqn) -> bool:
    """Whether it is another library's primitive that only selects or passes on its operands."""
    site = equation.params["site"]
    if kinds.is_of_jax(site.primitive):
        return False
    try:
        run = functools.partial(site.primitive.impl, **site.params)
        jaxpr = jax.make_jaxpr(run)(*(v.aval for v in equation.invars)).jaxpr
    except Exception:  # The primitive may have no eager rule, or one that cannot be traced.
        return False
    rewriter = equation.params["rewriter"]
    return all(not rewriter.replace(e) and kinds.shows_its_work(e) for *_, e in _walk(jaxpr))


def _operands(equation: core.JaxprEqn) -> str:
    avals: list[Any] = [v.aval for v in equation.invars]
    if call := Call.of(equation):  # Later operands are states, masks and residuals.
        return ", ".join(f"{name} {_type(a)}" for name, a in [*call.operands.items()][:3])
    return ", ".join(_type(aval) for aval in avals if hasattr(aval, "shape"))


def _type(aval: Any) -> str:
    return f"{aval.dtype}[{','.join(map(str, aval.shape))}]"


def _default_device() -> Any:
    device = jax.default_device.value
    is_named = device is None or isinstance(device, str)
    return jax.local_devices(backend=device)[0] if is_named else device


def _target(jaxpr: Any, card: _cards.Card | None, gpu: Any) -> deferred.Target:
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [v.aval.sharding.mesh for v in jaxpr.invars if hasattr(v.aval, "sharding")]
    return deferred.Target(card, max(1, *(mesh.size for mesh in meshes)), gpu)


def _trace(fn: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """The jaxpr of `fn`. Arguments reach it as in `with_precision`, but every array is traced."""

    def trace(*args: Any) -> Any:
        leaves, tree = jax.tree.flatten(args)
        arrays = {i: leaf for i, leaf in enumerate(leaves) if _is_traced(leaf)}

        def of_arrays(traced: dict[int, Any]) -> Any:
            return fn(*jax.tree.unflatten(tree, (dict(enumerate(leaves)) | traced).values()))

        jaxpr, _ = tracing.trace(of_arrays, arrays)
        if jaxpr.jaxpr.is_high:  # A hijax primitive shows its equations only once it is expanded.
            jaxpr = jax.jit(core.jaxpr_as_fun(jaxpr)).trace(*arrays.values()).lojax.jaxpr
        return jaxpr.jaxpr

    return tracing.with_jax_arrays(trace, args, {})


def _is_traced(leaf: Any) -> bool:
    if isinstance(leaf, int | float | complex | np.generic | np.ndarray):
        return False
    try:
        jax.typeof(leaf)
    except TypeError:
        return False
    return True


def _walk(
    jaxpr: core.Jaxpr, outer: Path = (), target: deferred.Target | None = None
) -> Iterator[Path]:
    """The path to every equation. Given a target, it also enters what deferred loops lower to."""
    for equation in jaxpr.eqns:
        yield (path := (*outer, equation))
        for inner in _bodies(equation):
            yield from _walk(inner, path, target)
        if target and isinstance(equation.params.get("site"), LoopSite):
            inside = _walk(_routed(equation, _route(equation, target)), path, target)
            yield from (p for p in inside if not _is_the_loop(p[-1], len(p) - len(path)))


def _is_the_loop(equation: core.JaxprEqn, depth: int) -> bool:
    """Whether this is a deferred loop's lowered form, which would list the same loop twice."""
    call = Call.of(equation)
    return call.op.family == "scan" if call else depth == 1 and equation.primitive.name == "scan"


def _bodies(equation: core.JaxprEqn) -> Iterator[core.Jaxpr]:
    """The jaxprs that an equation runs. A linear solve's other three only serve its derivatives."""
    is_a_solve = equation.primitive is core.primitives.linear_solve_p
    params = {"solve": equation.params["jaxprs"].solve} if is_a_solve else equation.params
    return core.jaxprs_in_params(params)


def _route(equation: core.JaxprEqn, target: deferred.Target) -> deferred.Route:
    avals = [v.aval for v in equation.invars]
    with equation.ctx.manager:
        if jax.sharding.get_abstract_mesh().manual_axes:  # The shapes are those of one device.
            target = target._replace(devices=1)
        route: deferred.Route = equation.params["rewriter"].route(
            equation.params["site"], avals, target
        )
    return route


def _calls(equation: core.JaxprEqn, target: deferred.Target) -> list[Call]:
    """The op that an equation is, or the ops that a deferred one will become."""
    if call := Call.of(equation):
        return [call]
    if equation.primitive is not deferred.primitive or (route := _route(equation, target)).reason:
        return []
    calls = [call for *_, inner in _walk(_routed(equation, route)) if (call := Call.of(inner))]
    is_a_loop = isinstance(equation.params["site"], LoopSite)
    return [call for call in calls if call.op.family == "scan" or not is_a_loop]


def _routed(equation: core.JaxprEqn, route: deferred.Route) -> Any:
    with equation.ctx.manager:
        return jax.make_jaxpr(route.run)(*(v.aval for v in equation.invars)).jaxpr


def _kept(jaxpr: core.Jaxpr, every_call: bool) -> int:
    total = 0
    for equation in jaxpr.eqns:
        if (call := Call.of(equation)) and (every_call or call.is_differentiated()):
            total += call.residual_bytes()
        inner = [_kept(inner, every_call) for inner in _bodies(equation)]
        if equation.primitive is core.primitives.cond_p:
            total += max(inner)
        elif equation.primitive is core.primitives.scan_p:
            total += sum(inner) * equation.params["length"]
        else:
            total += sum(inner)
    return total
