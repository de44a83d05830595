"""Questions about the jaxgpu calls in a function, answered by tracing it."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core

from jaxgpu.ffi import loader
from jaxgpu.ffi.primitive import Call


def workspace_bytes(fn: Callable[..., Any], *args: Any) -> int:
    """The largest scratch buffer that a jaxgpu call in `fn(*args)` asks of XLA on CUDA.

    Arguments may be `jax.ShapeDtypeStruct`s, and no GPU is needed.
    """
    return max((call.workspace_bytes() for call in _calls(_trace(fn, args))), default=0)


def residual_bytes(fn: Callable[..., Any], *args: Any) -> int:
    """What the jaxgpu calls in `fn(*args)` would keep on CUDA for a backward pass.

    This is cuDNN's reserve space: it leaves out the calls' own arguments. A call in a `scan`
    counts once for each iteration, and a `cond` as its largest branch. If `fn` takes gradients
    itself, only the calls that it differentiates count. Arguments may be `jax.ShapeDtypeStruct`s,
    and no GPU is needed.
    """
    jaxpr = _trace(fn, args)
    return _kept(jaxpr, every_call=not any(call.is_differentiated() for call in _calls(jaxpr)))


def explain(fn: Callable[..., Any], *args: Any) -> list[str]:
    """One line for each jaxgpu call in `fn(*args)`, with what runs it on the default device.

    Recurrent layers with `implementation="jax"` or in float64 are ordinary JAX code, and are not
    listed.

    >>> jaxgpu.explain(jaxgpu.gru, x, weights)  # doctest: +SKIP
    ['gru forward: resident Hopper kernel, 128 units a block, 4 rows a cluster']
    """
    device = jax.default_device.value
    if device is None or isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    facts = loader.query(device)
    return [call.explain(facts) for call in _calls(_trace(fn, args))]


def _trace(fn: Callable[..., Any], args: tuple[Any, ...]) -> core.Jaxpr:
    """Leaves that JAX cannot trace, such as an Equinox model's activations, stay as they are."""
    leaves, tree = jax.tree.flatten(args)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if _is_array(leaf)}

    def of_arrays(traced: dict[int, Any]) -> list[Any]:
        result = fn(*jax.tree.unflatten(tree, (dict(enumerate(leaves)) | traced).values()))
        return list(filter(_is_array, jax.tree.leaves(result)))

    jaxpr: core.Jaxpr = jax.make_jaxpr(of_arrays)(arrays).jaxpr
    return jaxpr


def _is_array(leaf: Any) -> bool:
    try:
        jax.typeof(leaf)
    except TypeError:
        return False
    return True


def _calls(jaxpr: core.Jaxpr) -> Iterator[Call]:
    for equation in jaxpr.eqns:
        if call := Call.of(equation):
            yield call
        for inner in core.jaxprs_in_params(equation.params):
            yield from _calls(inner)


def _kept(jaxpr: core.Jaxpr, every_call: bool) -> int:
    total = 0
    for equation in jaxpr.eqns:
        if (call := Call.of(equation)) and (every_call or call.is_differentiated()):
            total += call.residual_bytes()
        inner = [_kept(inner, every_call) for inner in core.jaxprs_in_params(equation.params)]
        if equation.primitive is core.primitives.cond_p:
            total += max(inner)
        elif equation.primitive is core.primitives.scan_p:
            total += sum(inner) * equation.params["length"]
        else:
            total += sum(inner)
    return total
