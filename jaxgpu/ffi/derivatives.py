"""Derivatives of every order for an op that has a backward kernel.

The op's JVP asks it for residuals, and hands them to a linear *tangent* op. That op runs the
reference if it ever has to run, but reverse mode transposes it into the *backward* op, which has
the kernel. Both take the original operands too, so their own derivatives can use the reference.
(A `custom_vjp` would give first derivatives in reverse mode, and nothing else.)

Off CUDA, the reference of a `ResidualOp` fills the residuals, and both linear ops work from them.
So the forward pass runs once, whichever back end the program is lowered for.

The tangent or cotangent of `name` is called `d_name`. One that is zero is left out.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters import ad

from jaxgpu.ffi.call import Arrays, Shapes
from jaxgpu.ffi.primitive import Avals, Compute, Config, Kernel, Names, Op, named, pick

RESIDUALS = "jaxgpu_residuals"
"""The name of what a recurrent layer keeps for its backward pass, for a checkpoint's policy."""

T = TypeVar("T")


def d(name: str) -> str:
    return f"d_{name}"


def primal(name: str) -> str:
    return name.removeprefix("d_")


class ResidualOp(Op):
    """An op that writes or reads residuals off CUDA too, where it runs `off_cuda`."""

    def __init__(self, family: str, role: str, *, off_cuda: Compute, **parts: Any) -> None:
        super().__init__(family, role, **parts)
        self.off_cuda = off_cuda

    def _off_cuda(self, operands: Arrays, results: Names, config: Config) -> Arrays:
        compute = self.off_cuda if config.implementation is None else super()._off_cuda
        return compute(operands, results, config)


def define_derivatives(
    forward: Op, backward_kernel: Kernel, from_residuals: Compute | None = None
) -> None:
    """Registers the derivative rules of `forward`.

    `from_residuals` is the tangent op in plain JAX, for a `forward` that is a `ResidualOp`.
    """

    def shapes(operands: Avals, config: Config) -> Shapes:
        both = {**operands, **forward.shapes(operands, config)}
        return {d(name): jax.ShapeDtypeStruct(s.shape, s.dtype) for name, s in both.items()}

    def push_forward(operands: Arrays, results: Names, config: Config) -> Arrays:
        tangents = {primal(name): t for name, t in operands.items() if name != primal(name)}
        wanted = tuple(map(primal, results))
        fn, at = _as_function_of(tangents, forward, operands, wanted, config)
        return named(results, jax.jvp(fn, (at,), (tangents,))[1])

    def pull_back(operands: Arrays, results: Names, config: Config) -> Arrays:
        cotangents = {primal(name): t for name, t in operands.items() if name != primal(name)}
        fn, at = _as_function_of(map(primal, results), forward, operands, (*cotangents,), config)
        (gradients,) = jax.vjp(fn, at)[1](list(cotangents.values()))
        return {d(name): gradient for name, gradient in gradients.items()}

    linear_op = functools.partial(ResidualOp, forward.family, shapes=shapes, batch=forward.batch)
    tangent = linear_op(
        "tangent", reference=push_forward, off_cuda=from_residuals or push_forward, kernel=None
    )
    backward = linear_op(
        "backward",
        reference=pull_back,
        off_cuda=functools.partial(_transposed, from_residuals) if from_residuals else pull_back,
        kernel=backward_kernel,
        partitioning=forward.partitioning,
    )

    ad.primitive_jvps[forward] = functools.partial(_jvp_with_residuals, forward, tangent)
    for op, transposed in (tangent, backward), (backward, tangent):
        ad.primitive_jvps[op] = functools.partial(_jvp_by_reference, op)
        ad.primitive_transposes[op] = functools.partial(_transpose, transposed)


def recomputed(linear: Callable[..., T]) -> Callable[..., T]:
    """Wraps a linear function so that its transpose recomputes the coefficients JAX would store."""
    if jax.config.values.get("jax_remat3"):  # remat3's checkpoint cannot be transposed.
        return linear
    return jax.checkpoint(linear, prevent_cse=False)


def _transposed(tangent: Compute, operands: Arrays, results: Names, config: Config) -> Arrays:
    """The backward op, as the transpose of a function that is linear in its tangents."""
    fixed = {name: value for name, value in operands.items() if name == primal(name)}
    arrived = tuple(name for name in operands if name not in fixed)

    def linear(tangents: Arrays) -> list[jax.Array]:
        return pick(arrived, tangent(fixed | tangents, arrived, config))

    like = {name: fixed[primal(name)] for name in results}
    gradients: Arrays = jax.linear_transpose(linear, like)(pick(arrived, operands))[0]
    return gradients


def _as_function_of(
    names: Any, op: Op, operands: Arrays, results: Names, config: Config
) -> tuple[Any, Arrays]:
    """The op's reference as a function of some operands, and their present values."""

    def fn(some: Arrays) -> list[jax.Array]:
        return pick(results, op.reference(operands | some, results, config))

    return fn, {name: operands[name] for name in names}


def nonzero(names: Names, tangents: Sequence[Any]) -> Arrays:
    return {
        name: tangent
        for name, tangent in named(names, tangents).items()
        if not isinstance(tangent, ad.Zero) and jnp.issubdtype(tangent.dtype, jnp.floating)
    }


def _jvp_with_residuals(
    forward: Op,
    tangent: Op,
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    operands: Names,
    results: Names,
    config: Config,
) -> tuple[list[Any], list[Any]]:
    given = named(operands, primals)
    residuals = forward.residuals(given, config)
    visible = [name for name in results if name not in residuals]
    outputs = forward(given, [*visible, *residuals], config)

    # Residuals are a cache of what the operands determine, so they need no tangents of their own.
    d_outputs = {d(name): ad.Zero(jax.typeof(outputs[name]).to_tangent_aval()) for name in results}
    d_operands = {d(name): t for name, t in nonzero(operands, tangents).items()}
    if d_operands and visible:
        saved = {name: checkpoint_name(outputs[name], RESIDUALS) for name in residuals}
        d_outputs |= tangent(given | saved | d_operands, map(d, visible), config)  # type: ignore[arg-type]
    return pick(results, outputs), pick(map(d, results), d_outputs)


def _jvp_by_reference(
    op: Op,
    primals: Sequence[Any],
    tangents: Sequence[Any],
    *,
    operands: Names,
    results: Names,
    config: Config,
) -> Any:
    moving = nonzero(operands, tangents)
    fn, at = _as_function_of(moving, op, named(operands, primals), results, config)
    return jax.jvp(fn, (at,), (moving,))


def _transpose(
    transposed: Op,
    cotangents: Sequence[Any],
    *args: Any,
    operands: Names,
    results: Names,
    config: Config,
) -> list[Any]:
    given = named(operands, args)
    wanted = [name for name, arg in given.items() if ad.is_undefined_primal(arg)]
    fixed = {name: arg for name, arg in given.items() if name == primal(name)}
    arrived = nonzero(results, cotangents)
    outputs = transposed(fixed | arrived, wanted, config) if arrived else {}
    return [outputs.get(name) for name in operands]
