"""Classifies equations: which a rewriter may enter, and which hide work that no jaxpr shows."""

import functools
import re
import sys
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core
from jax.interpreters import batching
from jax.interpreters import partial_eval as pe

from jaxgpu.ffi.primitive import Op

# Why a rewriter does not enter each of these primitives of JAX's.
_CLOSED = {
    **dict.fromkeys(
        ("pallas_call", "core_map", "mpmd_map", "mosaic_gpu_p"), "it is a kernel of its own"
    ),
    **dict.fromkeys(("pure_callback", "io_callback", "buffer_callback"), "it runs on the host"),
    **dict.fromkeys(("call_exported", "ffi_call"), "it is compiled already"),
    "custom_partitioning": "XLA's partitioner traces it",
}
OWN_LOWERING = "it has a lowering of its own"

_MARK = "not_entered_by_"


def why_closed(equation: core.JaxprEqn) -> str | None:
    """Why a rewriter must not enter the equation, or None if its jaxprs may be rewritten.

    Another library may compile its primitive's jaxprs itself, or compare them by identity as
    Equinox does.
    """
    if is_of_jax(equation.primitive):
        return _CLOSED.get(equation.primitive.name)
    return OWN_LOWERING if any(core.jaxprs_in_params(equation.params)) else None


def marked(equation: core.JaxprEqn, rewriter_name: str) -> Any:
    """Marks an equation that the rewriter left alone, so that `explain` can report it.

    The mark is a named scope, which every transformation keeps and which changes no result.
    """
    if marked_by(equation):
        return equation
    source = equation.source_info
    scopes = source.name_stack.extend(_MARK + rewriter_name)
    return equation.replace(source_info=source.replace(name_stack=scopes))


def marked_by(equation: core.JaxprEqn) -> str | None:
    can_be_marked = why_closed(equation) or equation.primitive is core.primitives.scan_p
    match = can_be_marked and re.search(rf"{_MARK}(\w+)", str(equation.source_info.name_stack))
    return match[1] if match else None


def shows_its_work(equation: core.JaxprEqn) -> bool:
    return not why_closed(equation) and not may_hide_work(equation)


def may_hide_work(equation: core.JaxprEqn) -> bool:
    """Whether its derivatives or its lowering may be programs that no jaxpr shows yet.

    That is so in linear algebra, and for other libraries' primitives. But only one that is a pure
    function of arrays can be deferred.
    """
    primitive = equation.primitive
    if isinstance(primitive, Op) or (is_of_jax(primitive) and not _is_linear_algebra(primitive)):
        return False
    avals: list[Any] = [v.aval for v in (*equation.invars, *equation.outvars)]
    return (
        not equation.effects
        and primitive not in pe.custom_partial_eval_rules
        and all(isinstance(aval, jax.core.ShapedArray) for aval in avals)
        and any(jnp.issubdtype(aval.dtype, jnp.inexact) for aval in avals)
    )


def can_be_mapped(primitive: core.Primitive, params: dict[str, Any]) -> bool:
    """Whether `vmap` is sure to take such an equation, and all that it holds."""
    site = params.get("site")  # Only a deferred equation has a site.
    if site is not None:
        return can_be_mapped(site.primitive, site.params)
    is_known = primitive in batching.fancy_primitive_batchers and primitive.name not in _CLOSED
    inner = (equation for jaxpr in core.jaxprs_in_params(params) for equation in jaxpr.eqns)
    return is_known and all(can_be_mapped(e.primitive, e.params) for e in inner)


@functools.cache
def is_of_jax(primitive: core.Primitive) -> bool:
    """A primitive does not know where it was defined, so this searches JAX's modules for it."""
    modules = [name for name in list(sys.modules) if name.startswith("jax._src.")]
    return primitive.name in _CLOSED or any(_is_in(name, primitive) for name in modules)


@functools.cache
def _is_linear_algebra(primitive: core.Primitive) -> bool:
    return _is_in(lax.linalg.qr.__module__, primitive)


def _is_in(module: str, primitive: core.Primitive) -> bool:
    return any(value is primitive for value in list(vars(sys.modules[module]).values()))
