"""The convolution's custom call. The sizes here repeat those in cc/gemm/device/layout.h.

Stored programs name this target, so its meaning is fixed: a change that an old program would
notice needs a new name, beside the old one.
"""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxgpu.ffi import schedules
from jaxgpu.ffi.call import Arrays, custom_call
from jaxgpu.ffi.gemm import Operand, explain_plan, partial_sums_bytes, plans
from jaxgpu.ffi.sizes import ALIGNMENT, carve, ceil_div, round_up

if TYPE_CHECKING:
    from _jaxgpu_cuda import Device, GemmPlan

CONV2D = "jaxgpu_conv2d_v1"

MAX_REACH = 2**30 - 1  # The limit on any coordinate, and on the distance between two.


class Sweep(NamedTuple):
    """How a filter moves along one axis. Output i reads i * stride + tap * dilation - before."""

    outputs: int
    stride: int
    dilation: int
    before: int


@dataclasses.dataclass(frozen=True)
class Convolution:
    """One call: y = x * w, where either operand may be one that all the groups share."""

    x_shape: tuple[int, ...]  # [groups, N, H, W, C]
    w: Operand  # [groups, KH * KW * C, O]
    taps: tuple[int, ...]  # KH, KW
    sweeps: tuple[Sweep, Sweep]
    is_prepared: bool
    float32_result: bool
    splits: int
    portable: bool

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        groups = self.w.matrices if self.x_shape[0] == 1 else self.x_shape[0]
        shape = groups, *self.rows, self.w.lines
        return jax.ShapeDtypeStruct(shape, np.float32 if self.float32_result else self.w.dtype)

    @property
    def rows(self) -> tuple[int, ...]:
        return self.x_shape[1], *(sweep.outputs for sweep in self.sweeps)

    def workspace_bytes(self) -> int:
        """The packed images and filter, their surveys, and the partial sums if K is split."""
        if self.result.size == 0:
            return 0
        parts = self.image_parts()
        if not self.is_prepared:
            parts += self.w.packing_parts()
        return carve(*parts, partial_sums_bytes(self.result.size, self.w.depth, self.splits))

    @property
    def suits_tma(self) -> bool:
        """Whether Hopper's copy engine can gather the patches."""

        def fits(s: Sweep, inputs: int, taps: int) -> bool:
            overhang = (s.outputs - 1) * s.stride - s.before - (inputs - 1)
            is_near = (taps - 1) * s.dilation < 256 and max(abs(s.before), abs(overhang)) < 128
            return inputs > 0 and (s.stride <= 8 or s.outputs == 1) and is_near

        groups, _, *pixels, channels = self.x_shape
        whole_stages = channels * self.w.piece.itemsize % 128 == 0
        return groups == 1 and whole_stages and all(map(fits, self.sweeps, pixels, self.taps))

    def image_parts(self) -> list[int]:
        """What packing x takes from a workspace: the packed copy, and then its survey."""
        if (
            self.w.by_fma
            or self.w.dtype != np.float32
            or (self.w.mode == "tf32" and self.suits_tma)
        ):
            return []
        groups, images, values = *self.x_shape[:2], math.prod(self.x_shape[2:])
        plane = round_up(images * values * self.w.piece.itemsize, ALIGNMENT)
        if not self.w.has_two_pieces:
            return [groups * plane]
        survey = 4 * images * min(max(ceil_div(values, 4096), 1), 1024)
        return [groups * (2 * plane + self.w.scale_bytes(images)), groups * survey]

    def run(self, operands: Arrays) -> Arrays:
        results, scratch = {"y": self.result}, self.workspace_bytes()
        return custom_call(CONV2D, operands, results, self.attributes(), scratch)

    def attributes(self) -> dict[str, Any]:
        attributes = {
            "mode": self.w.mode,
            "float32_result": self.float32_result,
            "splits": np.int64(self.splits),
            "portable": self.portable,
        } | schedules.attributes("gemm", self.plans)
        for axis, sweep in zip("hw", self.sweeps, strict=True):
            attributes |= {f"{name}_{axis}": np.int64(n) for name, n in sweep._asdict().items()}
        return attributes

    def explain(self, device: Device) -> str:
        plan = explain_plan(self.w.mode, self.plans(device))
        return f"{plan}, gathering by TMA" if self.suits_tma and "wgmma" in plan else plan

    def plans(self, device: Device) -> schedules.Priced[GemmPlan]:
        options = {
            "portable": self.portable,
            "gathers": self.w.by_fma or not self.suits_tma,
            "a_k_major": not isinstance(self, FilterGradient),
        }
        return plans(device, self.w, self.result, self.splits, stages=None, **options)


@dataclasses.dataclass(frozen=True)
class FilterGradient(Convolution):
    """One call: the patches of x, transposed, times the cotangent of y. Both are read as they lie.

    The field `w` is the cotangent, [groups, N * OH * OW, O]. The result is [groups, KH, KW, C, O].
    """

    @property
    def rows(self) -> tuple[int, ...]:
        return *self.taps, self.x_shape[4]

    @property
    def channels(self) -> Operand:
        """x as it is surveyed and packed: each channel is a line."""
        groups, *pixels, channels = self.x_shape
        return dataclasses.replace(self.w, matrices=groups, lines=channels, depth=math.prod(pixels))

    def image_parts(self) -> list[int]:
        if self.w.by_fma or self.w.dtype != np.float32:
            return []
        x, pieces = self.channels, 1 + self.w.has_two_pieces
        packed = pieces * x.lines * x.depth * x.piece.itemsize + x.scale_bytes(x.lines)
        return [x.matrices * packed, 4 * x.matrices * x.lines * x.survey_parts * (pieces - 1)]

    def attributes(self) -> dict[str, Any]:
        taps = {f"taps_{axis}": np.int64(n) for axis, n in zip("hw", self.taps, strict=True)}
        return super().attributes() | taps | {"of_filter": True}
