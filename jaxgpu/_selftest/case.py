"""What a case is: one function written with jaxgpu and in plain JAX, its inputs and its limits."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jax.typing import DTypeLike
from numpy.typing import NDArray

from jaxgpu._checks import Implementation

Shape: TypeAlias = tuple[int, ...]
Draw: TypeAlias = Callable[[np.random.Generator, Shape], NDArray[Any]]
Function: TypeAlias = Callable[..., dict[str, Any]]  # Its inputs and its results go by name.


def normal(rng: np.random.Generator, shape: Shape) -> NDArray[Any]:
    return rng.standard_normal(shape, np.float32)


def uniform(bound: float) -> Draw:
    return lambda rng, shape: rng.uniform(-bound, bound, shape)


def integers(lowest: int, highest: int) -> Draw:
    return lambda rng, shape: rng.integers(lowest, highest + 1, shape)


@dataclasses.dataclass(frozen=True)
class Input:
    """An array that is not drawn until its case runs, so that one case at a time takes memory."""

    shape: Shape
    dtype: DTypeLike
    draw: Draw = normal


class Setting(NamedTuple):
    """How cases are built. The command uses the defaults, and tests change them to run on a CPU."""

    small: bool = False
    implementation: Implementation = "cuda"  # None would let XLA take some of the products.


@dataclasses.dataclass(frozen=True)
class Case:
    """Both functions are called as `function(**arguments, **indices)`.

    Attributes:
        name: The op, then its dtype or mode, then its sizes.
        ours: The function, by jaxgpu's public ops.
        plain: The same without jaxgpu. It is the rival for time, and in float64 the reference.
        arguments: Trees of floating-point `Input`s. The gradient of each is checked.
        indices: The `Input`s that have no gradient, such as lengths.
        result_limit, gradient_limit: The most relative Frobenius error that an array may have.
    """

    name: str
    ours: Function
    plain: Function
    arguments: dict[str, Any]
    indices: dict[str, Input]
    result_limit: float
    gradient_limit: float


def dtype_and_mode(kind: str) -> tuple[str, str]:
    """A case's kind is a 16-bit dtype, on which a mode has no effect, or a mode for float32."""
    return (kind, "tf32") if kind in ("float16", "bfloat16") else ("float32", kind)


def lax_precision(mode: str) -> str:
    """What plain JAX must be asked for, to be as accurate as this mode."""
    return "default" if mode == "tf32" else "highest"
