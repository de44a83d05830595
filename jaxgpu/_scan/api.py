"""`scan` and `fuse_scans`."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from jax import lax

from jaxgpu import _checks, _precision
from jaxgpu._checks import Implementation
from jaxgpu._drop_in.routing import Products
from jaxgpu._precision import PrecisionLike
from jaxgpu._scan.routing import Scans

P = ParamSpec("P")
R = TypeVar("R")
Carry = TypeVar("Carry")

# A step's float32 products keep float32's range, so the modes with 16-bit operands do not apply.
_MODES = {"fp16": "tf32", "bf16": "tf32", "fp16x3": "highest"}


def scan(
    f: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[Carry, Any]:
    """`lax.scan`, as one kernel if the loop is a recurrent cell. The backward pass is fused too.

    `f` is ordinary JAX code. Any other loop, and every loop on another back end, is `lax.scan`.
    `explain` says which it is, and why.

    >>> w = jnp.eye(16)
    >>> def step(h, x):
    ...     return (jnp.tanh(x + h @ w),) * 2
    >>> last, ys = scan(step, jnp.zeros((4, 16)), jnp.ones((100, 4, 16)))
    >>> ys.shape
    (100, 4, 16)

    Args:
        unroll: It matters only where the loop stays `lax.scan`.
        precision: The mode of the step's float32 products, as in `lstm`. With None each product
            gets what it asks of lax, and at least "tf32".
        implementation: None fuses a cell where that should gain. "cuda" and "portable" fuse it in
            any case, and raise a ValueError for a loop that is no cell. "jax" is `lax.scan`.
    """
    rewriter = _scans("scan", precision, implementation, enters_steps=False)
    result: tuple[Carry, Any] = rewriter.call(
        lambda: lax.scan(f, init, xs, length, reverse, unroll)
    )
    return result


def fuse_scans(
    fn: Callable[P, R], *, precision: PrecisionLike = None, implementation: Implementation = None
) -> Callable[P, R]:
    """`fn`, with each `lax.scan` in it as `scan`. A model needs no change, and keeps its weights.

    `fn` is traced, and means what it would under `jit`. But leaves that are not arrays, among its
    arguments and results, stay as they are.

    >>> y = fuse_scans(flax_model.apply)(variables, x)  # doctest: +SKIP
    """
    return rewriter_for(fn, precision, implementation).wrap_users(fn)


def rewriter_for(fn: object, precision: PrecisionLike, implementation: Implementation) -> Scans:
    """Checks the arguments of a `fuse_scans`."""
    _checks.function("fuse_scans", "fn", fn)
    return _scans("fuse_scans", precision, implementation, enters_steps=True)


def _scans(
    op: str, precision: PrecisionLike, implementation: Implementation, enters_steps: bool
) -> Scans:
    _checks.known_implementation(op, implementation)
    products = None
    if precision is not None:
        mode = _precision.resolve(op, precision, default="tf32")
        products = Products(op, _MODES.get(mode, mode), None)
    return Scans(op, products, implementation, enters_steps)
