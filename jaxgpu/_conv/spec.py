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

import jax
import numpy as np

from jaxgpu._checks import Implementation
from jaxgpu.ffi.call import Shapes
from jaxgpu.ffi.conv import MAX_REACH, Convolution, Sweep
from jaxgpu.ffi.gemm import MAX_DIMENSION, Operand
from jaxgpu.ffi.primitive import Avals


@dataclasses.dataclass(frozen=True)
class Config:
    op: str  # The public function, for messages.
    precision: str
    implementation: Implementation
    sweeps: tuple[Sweep, Sweep]
    float32_result: bool = False  # For 16-bit operands.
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


def _splits(*sizes: int) -> int:
    """About two tiles for each multiprocessor of a large GPU, if each is left a fair run of K."""
    if any(map(jax.export.is_symbolic_dim, sizes)):
        return 1
    groups, m, n, k = sizes
    tiles = groups * math.ceil(m / 128) * math.ceil(n / 128)
    return max(min(256 // max(tiles, 1), k // 512), 1)


def shapes(operands: Avals, config: Config) -> Shapes:
    return {"y": convolution(operands, config).result}


def check_sizes(operands: Avals, config: Config) -> None:
    """What the kernels need beyond what the reference does."""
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


def simplified(sweep: Sweep, taps: int) -> Sweep:
    """The same sweep. A stride or dilation that is never used becomes the most convenient one."""
    if any(map(jax.export.is_symbolic_dim, (*sweep, taps))):
        return sweep
    dilation = sweep.dilation if taps > 1 else 1
    stride = sweep.stride if sweep.outputs > 1 else max(taps, 1) if dilation == 1 else 1
    return sweep._replace(stride=stride, dilation=dilation)
