"""Sends every product in a function through jaxgpu.

The function is traced, and each dot and convolution in its jaxpr is exchanged for a call with the
same types. Whatever holds a jaxpr (jit, scan, cond, ...) is left as it is around the new one.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.core import primitives

from jaxgpu import _precision
from jaxgpu._conv.op import convolution
from jaxgpu._drop_in import custom_derivatives, fallback
from jaxgpu._drop_in.conv import conv_general_dilated
from jaxgpu._drop_in.dot import dot_general
from jaxgpu._gemm.op import product
from jaxgpu._precision import PrecisionLike

P = ParamSpec("P")
R = TypeVar("R")

_OURS: dict[core.Primitive, Callable[..., jax.Array]] = {
    primitives.dot_general_p: dot_general,
    primitives.conv_general_dilated_p: conv_general_dilated,
}
# Their jaxprs are compiled by something that cannot call us.
_KERNELS = ("pallas_call", "core_map", "mpmd_map", "custom_partitioning")


def with_precision(fn: Callable[P, R], precision: PrecisionLike = "highest") -> Callable[P, R]:
    """`fn`, with all its float dots and convolutions sent through jaxgpu at `precision`.

    It reaches through `jit`, control flow, `checkpoint`, `shard_map` and custom derivatives, and
    gradients take the same mode. `fn` is traced, so it must be pure, as under `jit`; but leaves
    that are not arrays, among its arguments and results, stay as they are.

    >>> accurate = with_precision(lambda x, w: jnp.tanh(x @ w))
    >>> accurate(jnp.ones((8, 64)), jnp.ones((64, 3))).shape
    (8, 3)
    """
    if not callable(fn):
        raise TypeError(f"with_precision: fn must be a function, got {type(fn).__name__}.")
    mode = _precision.resolve("with_precision", precision, default="highest")

    # Nothing is copied from the __dict__ of a callable object, such as a model.
    @functools.wraps(fn, updated=())
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        leaves: list[Any] = []
        trees = []
        # Outside the trace, so that a library which forbids updates inside one still sees them.
        own_args, own_kwargs = list(map(_for_jax, args)), {k: _for_jax(kwargs[k]) for k in kwargs}

        def arrays() -> list[jax.Array]:
            found, tree = jax.tree.flatten(fn(*own_args, **own_kwargs))
            leaves.extend(_ARRAY if isinstance(leaf, jax.Array) else leaf for leaf in found)
            trees.append(tree)
            return [leaf for leaf in found if isinstance(leaf, jax.Array)]

        # The setting covers what is out of reach, and calls of jaxgpu's own that name no mode.
        is_accurate = mode in _precision.ACCURATE_MODES
        with jax.default_matmul_precision("highest") if is_accurate else contextlib.nullcontext():
            jaxpr = _trace(arrays)
        values = iter(core.jaxpr_as_fun(_rewrite(jaxpr, mode))())
        result: R = jax.tree.unflatten(
            trees[0], [next(values) if x is _ARRAY else x for x in leaves]
        )
        return result

    return wrapped


def _trace(fn: Callable[[], Any]) -> Any:
    try:
        return jax.make_jaxpr(fn)()
    except Exception as error:
        if type(error).__name__ == "TraceContextError":  # Flax's, which may not be installed.
            error.add_note("For modules that update themselves, use jaxgpu.nnx.with_precision.")
        raise


def _for_jax(argument: Any) -> Any:
    """As under jit, NumPy's floats become JAX's. Otherwise NumPy might take their product."""

    def is_numpy(leaf: Any) -> bool:
        return isinstance(leaf, np.ndarray) and fallback.are_floats(leaf.dtype)

    if not any(map(is_numpy, jax.tree.leaves(argument))):
        return argument
    return jax.tree.map(lambda leaf: jnp.asarray(leaf) if is_numpy(leaf) else leaf, argument)


_ARRAY = object()

# jit knows a program by its jaxpr, so an eager call would otherwise compile anew each time. None
# stands for the key itself, which a value must not keep alive.
_rewritten: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


def _rewrite(value: Any, mode: str) -> Any:
    """A jaxpr, or any parameter of an equation. It is the same object if nothing changes."""
    if isinstance(value, tuple):
        parts = [_rewrite(part, mode) for part in value]
        if _are_same(parts, value):
            return value
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    if not isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return value

    known = _rewritten.setdefault(value, {})
    if mode not in known:
        equations = [_rewrite_equation(equation, mode) for equation in value.eqns]
        if _are_same(equations, value.eqns):
            known[mode] = None
        elif isinstance(value, core.Jaxpr):
            known[mode] = value.replace(eqns=equations)
        else:
            known[mode] = value.replace(jaxpr=value.jaxpr.replace(eqns=equations))
    return known[mode] or value


def _are_same(new: Any, old: Any) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))


def _rewrite_equation(equation: core.JaxprEqn, mode: str) -> Any:
    primitive, params = equation.primitive, equation.params
    if primitive in _OURS:
        result: Any = equation.outvars[0].aval
        typed = params | {"preferred_element_type": result.dtype}
        kept = tuple(item for item in typed.items() if item[0] != "precision")
        return _exchanged(equation, functools.partial(_multiply, _OURS[primitive], mode, kept))
    if primitive in custom_derivatives.REBUILDERS:
        wrap = functools.partial(with_precision, precision=mode)
        return _exchanged(equation, custom_derivatives.REBUILDERS[primitive](equation, wrap))
    if primitive.name in _KERNELS:
        return equation

    changed = dict(params)

    def rewrite_params() -> None:
        changed.update({name: _rewrite(value, mode) for name, value in params.items()})

    if primitive.name == "shard_map":  # Only inside one does JAX know which values vary.
        options = {"axis_names": params["newly_manual_axes"], "check_vma": params["check_vma"]}
        inside = jax.shard_map(
            rewrite_params, mesh=params["mesh"], in_specs=(), out_specs=None, **options
        )
        with equation.ctx.manager:
            jax.make_jaxpr(inside)()
    else:
        rewrite_params()
    if _are_same(changed.values(), params.values()):
        return equation
    if primitive is primitives.remat_p and params["policy"]:
        changed["policy"] = _Policy(params["policy"])
    return equation.replace(params=changed)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _multiply(
    ours: Callable[..., jax.Array], mode: str, params: Any, lhs: jax.Array, rhs: jax.Array
) -> jax.Array:
    return ours(lhs, rhs, precision=mode, **dict(params))


def _exchanged(equation: core.JaxprEqn, fn: Callable[..., Any]) -> Any:
    """`fn` in the equation's place. It must trace to one equation, as a jit or custom rule does."""
    with equation.ctx.manager, jax.disable_jit(False):
        traced = jax.make_jaxpr(lambda *args: fn(*args))(*(v.aval for v in equation.invars))
    (new,) = traced.eqns
    assert list(new.invars) == list(traced.jaxpr.invars), traced
    return equation.replace(primitive=new.primitive, params=new.params)


@dataclasses.dataclass(frozen=True)
class _Policy:
    """A checkpoint's policy, which takes our products for the ones that they replace."""

    policy: Callable[..., Any]

    def __call__(self, primitive: core.Primitive, *avals: Any, **params: Any) -> Any:
        if primitive is product:
            batch = () if avals[1].shape[0] == 1 else (0,)
            numbers = ((2,), (1,)), (batch, batch)
            return self.policy(primitives.dot_general_p, *avals[:2], dimension_numbers=numbers)
        if primitive is convolution:
            return self.policy(primitives.conv_general_dilated_p, *avals[:2])
        return self.policy(primitive, *avals, **params)
