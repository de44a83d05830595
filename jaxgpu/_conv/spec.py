"""The convolution in its canonical form, which the reference and the kernels both implement.

    x          [A, N, H, W, C]                             y   [max(A, B), N, OH, OW, O]
    w          [B, KH, KW, C, O]
    prepared?  [B, bytes], w as the kernels read it
    ready?     [B], bool; where it is false, y is NaN

A and B count the groups that vmap makes. They are equal, or one of them is 1. x is zero outside its
edges, and a `Sweep` for each axis says where the filter goes. Both gradients have this form too.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpu import _precision
from jaxgpu._checks import Implementation
from jaxgpu.ffi.call import Arrays, Shapes
from jaxgpu.ffi.conv import MAX_REACH, Convolution, FilterGradient, Sweep
from jaxgpu.ffi.gemm import MAX_DIMENSION, Operand
from jaxgpu.ffi.primitive import Avals

# In the accurate modes, FMA computes a filter's gradient of at most this many rows (KH * KW * C).
# That takes less time than cutting the cotangent into pieces for the tensor cores.
_MOST_ROWS_BY_FMA = 100
_MULTIPROCESSORS = 132  # Fixed, as the splits size the workspace and so cannot depend on the GPU.


@dataclasses.dataclass(frozen=True)
class Config:
    op: str  # The public function, for messages.
    precision: str
    implementation: Implementation
    sweeps: tuple[Sweep, Sweep]
    float32_result: bool = False  # Whether 16-bit operands give a float32 result.
    # Whether the sum may be cut into parts to fill the GPU, so that its bits depend on the shapes.
    may_split: bool = False


def convolution(operands: Avals, config: Config) -> Convolution:
    x, (groups, *window, outputs) = operands["x"], operands["w"].shape
    depth = math.prod(window)
    rows = x.shape[1] * math.prod(sweep.outputs for sweep in config.sweeps)
    return Convolution(
        x_shape=x.shape,
        w=Operand(config.precision, np.dtype(x.dtype), groups, outputs, depth, k_major=False),
        taps=tuple(window[:2]),
        sweeps=config.sweeps,
        is_prepared="prepared" in operands,
        float32_result=config.float32_result,
        splits=_splits(max(groups, x.shape[0]), rows, outputs, depth) if config.may_split else 1,
        portable=config.implementation == "portable",
    )


def call(operands: Avals, config: Config) -> Convolution:
    """The custom call to run. Where a kernel can, a filter's gradient reads x and d_y in place."""
    plain, (x, w) = convolution(operands, config), (operands[name].shape for name in "xw")
    if not config.may_split or any(map(jax.export.is_symbolic_dim, x + w)) or 0 in x + w:
        return plain
    fields: dict[str, Any] = {
        "x_shape": (x[0], x[4], *x[2:4], x[1]),
        "taps": tuple(sweep.outputs for sweep in config.sweeps),
        "sweeps": exchanged(config.sweeps, plain.taps),
    }
    own = FilterGradient(**vars(plain) | fields)
    groups, *rows, outputs = plain.result.shape
    if math.prod(rows) <= _MOST_ROWS_BY_FMA and plain.w.mode in _precision.ACCURATE_MODES:
        splits = max(min(2048 // (groups * math.ceil(outputs / 64)), plain.w.depth // 256), 1)
        own = dataclasses.replace(
            own, w=dataclasses.replace(own.w, precision="ieee"), splits=splits
        )
    elif own.w.by_fma or not own.suits_tma or own.w.piece.itemsize != 2:
        return plain  # Tensor cores transpose only 16-bit values.
    return own if math.prod(own.x_shape[1:4]) <= MAX_DIMENSION and x[1] <= MAX_REACH else plain


def run(operands: Arrays, config: Config) -> Arrays:
    check_sizes(operands, config)
    own = call(operands, config)
    if not isinstance(own, FilterGradient):
        return own.run(operands)
    # Undo the transpositions of `gradients.of_filter`, so that XLA is left with none to run.
    lying = {"x": jnp.swapaxes(operands["x"], 1, 4), "w": jnp.moveaxis(operands["w"], 3, 1)}
    return {"y": jnp.moveaxis(own.run(operands | lying)["y"], 3, 1)}


def _splits(*sizes: int) -> int:
    """How many parts to cut K into: enough to fill the waves of tiles, if worth the extra sums."""
    if any(map(jax.export.is_symbolic_dim, sizes)):
        return 1
    groups, m, n, k = sizes
    tiles = max(groups * math.ceil(m / 128) * math.ceil(n / 128), 1)

    def stages(splits: int) -> float:
        waves = math.ceil(tiles * splits / _MULTIPROCESSORS)
        return waves * (k / splits / 64 + 3) + (splits > 1) * (3 + tiles * splits / 20)

    return min(range(1, max(min(512 // tiles, k // 512), 1) + 1), key=stages)


def shapes(operands: Avals, config: Config) -> Shapes:
    return {"y": convolution(operands, config).result}


def check_sizes(operands: Avals, config: Config) -> None:
    """Checks the limits on sizes that the kernels have and the reference does not."""
    x, w = operands["x"].shape[1:], operands["w"].shape[1:]
    got = f"got images of shape {x} and a filter of shape {w}, as the kernels read them."
    if config.may_split:
        got += "\nFor the gradient of w they are x as [C, H, W, N], and [OH, OW, N, O]."
    if any(map(jax.export.is_symbolic_dim, x[1:] + w)):
        rule = (
            "the gradient of w needs known sizes" if config.may_split else "only N may be symbolic"
        )
        raise ValueError(f"{config.op}: with the kernels {rule}, {got}")

    images = 1 if jax.export.is_symbolic_dim(x[0]) else x[0]
    outputs = [sweep.outputs for sweep in config.sweeps]
    for sizes in (images, *x[1:3]), (images, *outputs), w[:3], w[3:]:
        if math.prod(max(size, 1) for size in sizes) > MAX_DIMENSION:
            raise ValueError(
                f"{config.op}: N * H * W, of x and of the result, and KH * KW * C must each be at "
                f"most {MAX_DIMENSION}, {got}"
            )
    for sweep, taps in zip(config.sweeps, w[:2], strict=True):
        last_start = (sweep.outputs - 1) * sweep.stride - sweep.before
        if max(*map(abs, sweep), last_start, (taps - 1) * sweep.dilation, x[3]) > MAX_REACH:
            raise ValueError(
                f"{config.op}: sizes, strides, padding and the dilated filter must each be at most "
                f"{MAX_REACH}, {got}"
            )


def exchanged(sweeps: tuple[Sweep, Sweep], taps: tuple[int, ...]) -> tuple[Sweep, Sweep]:
    """The sweeps of the filter's gradient, whose outputs are the taps. Stride and dilation swap."""
    down, across = (
        Sweep(outputs=n, stride=s.dilation, dilation=s.stride, before=s.before)
        for s, n in zip(sweeps, taps, strict=True)
    )
    return down, across


def simplified(sweep: Sweep, taps: int) -> Sweep:
    """The same sweep. A stride or dilation that is never used becomes the most convenient one."""
    if any(map(jax.export.is_symbolic_dim, (*sweep, taps))):
        return sweep
    dilation = sweep.dilation if taps > 1 else 1
    stride = sweep.stride if sweep.outputs > 1 else max(taps, 1) if dilation == 1 else 1
    return sweep._replace(stride=stride, dilation=dilation)
