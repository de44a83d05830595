"""Compiles a case, compares it with its reference, and times it."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpu
from jaxgpu._selftest.case import Case, Function, Input
from jaxgpu._timing import UNTUNED, by_the_clock

# Tuning products takes most of XLA's time. What is timed is tuned, but without XLA's own check of
# each candidate's results.
_TUNED: dict[str, Any] = {"xla_gpu_autotune_level": 2}


class Programs(NamedTuple):
    ours: jax.stages.Compiled
    plain: jax.stages.Compiled
    errors: jax.stages.Compiled


class ArrayError(NamedTuple):
    array: str  # Such as "y", or "d_weights.w_hh" for a gradient.
    error: float
    limit: float

    @property
    def is_wrong(self) -> bool:
        return not self.error <= self.limit  # A NaN is wrong too.

    @property
    def share_of_limit(self) -> float:
        if math.isnan(self.error):
            return math.inf
        return self.error / self.limit if self.limit else math.inf if self.error else 0


@dataclasses.dataclass(frozen=True)
class Measurement:
    kernels: str
    errors: list[ArrayError]
    our_microseconds: float
    plain_microseconds: float


def train(
    function: Function, arguments: dict[str, Any], indices: dict[str, Any], cotangents: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The results, and the gradient of every argument."""
    results, back = jax.vjp(lambda arguments: function(**arguments, **indices), arguments)
    (gradients,) = back(jax.tree.map(lambda c, r: c.astype(r.dtype), cotangents, results))
    return results, {f"d_{name}": gradient for name, gradient in gradients.items()}


def inputs_of(case: Case) -> Any:
    """The `Input`s for `train`: arguments, indices and cotangents."""
    results = jax.eval_shape(case.ours, **shapes_of(case.arguments | case.indices))
    return case.arguments, case.indices, jax.tree.map(lambda r: Input(r.shape, r.dtype), results)


def shapes_of(inputs: Any) -> Any:
    return jax.tree.map(lambda i: jax.ShapeDtypeStruct(i.shape, i.dtype), inputs)


def compile_case(case: Case) -> Programs:
    """Compiles a case's programs from its shapes alone. Any thread may call this."""
    shapes = shapes_of(inputs_of(case))
    ours, plain = (
        jax.jit(functools.partial(train, function)).lower(*shapes).compile(_TUNED)
        for function in (case.ours, case.plain)
    )
    actual = shapes_of(ours.out_info)
    with jax.enable_x64():
        errors = jax.jit(functools.partial(_errors, case.plain)).lower(actual, *shapes)
        return Programs(ours, plain, errors.compile(UNTUNED))


def _errors(plain: Function, actual: Any, arguments: Any, indices: Any, cotangents: Any) -> Any:
    """Each array's relative Frobenius error. Only these numbers need leave the device."""

    def error(actual: jax.Array, exact: jax.Array) -> jax.Array:
        distance = jnp.linalg.norm((actual.astype(jnp.float64) - exact).ravel())
        relative = jnp.where(distance == 0, 0, distance / jnp.linalg.norm(exact.ravel()))
        return relative.astype(jnp.float32)

    wide = jax.tree.map(lambda array: array.astype(jnp.float64), arguments)
    return jax.tree.map(error, actual, train(plain, wide, indices, cotangents))


def measure(case: Case, programs: Programs) -> Measurement:
    """Checks and times a case. Nothing else may use the device meanwhile."""
    rng = np.random.default_rng(0)
    data = jax.tree.map(
        lambda i: jax.device_put(i.draw(rng, i.shape).astype(jnp.dtype(i.dtype))), inputs_of(case)
    )
    of_results, of_gradients = programs.errors(programs.ours(*data), *data)
    errors = _named(of_results, case.result_limit) + _named(of_gradients, case.gradient_limit)
    ours, plain = (
        by_the_clock(functools.partial(program, *data), runs=3)
        for program in (programs.ours, programs.plain)
    )
    lines = jaxgpu.explain(functools.partial(train, case.ours), *data)
    return Measurement(kernel_names(lines), errors, ours, plain)


def _named(errors: Any, limit: float) -> list[ArrayError]:
    return [
        ArrayError(jax.tree_util.keystr(path, simple=True, separator="."), float(error), limit)
        for path, error in jax.tree.leaves_with_path(errors)
    ]


def kernel_names(lines: Iterable[str]) -> str:
    """The kinds of kernel in the lines of `explain`, without their tiles, operands or sources."""

    def name(line: str) -> str:
        call, _, what = line.partition(";")[0].partition(": ")
        if kernel := re.search(r"(\S+)(?: Hopper)? kernel\b", what):
            return kernel[1] + (" FMA" if "by FMA" in what else "")
        return "XLA" if "XLA" in what else call.split()[-1]  # Its role, such as "packing".

    return ", ".join(dict.fromkeys(map(name, lines)))
