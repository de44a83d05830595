"""What blocks hand each other, as in cc/scan/device/parcel.cuh, and the reductions that do so."""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxgpu._scan import ir
from jaxgpu._scan.kernel.layout import WARP, Layout
from jaxgpu.ffi.sizes import round_up


@dataclasses.dataclass(frozen=True, eq=False)
class Parcel:
    reach: int
    chunk_bytes: int
    is_scattered: bool = False

    @property
    def inbox_bytes(self) -> int:
        return self.reach * self.chunk_bytes

    @property
    def arriving_bytes(self) -> int:
        return (self.reach - (not self.is_scattered)) * self.chunk_bytes


@dataclasses.dataclass(frozen=True, eq=False)
class Operand:
    """Terms that products read. A chunk is [term][granule][row][16]."""

    terms: tuple[ir.Node, ...]
    dtype: np.dtype[Any]
    is_rounded: bool  # Whether the terms are rounded to TF32 as they are written.
    parcel: Parcel


@dataclasses.dataclass(frozen=True, eq=False)
class Partials:
    """The partial results of a reduction, as in cc/scan/device/reductions.cuh."""

    operation: str
    operand: ir.Node
    lanes: int  # How many neighbouring lanes fold their values into one partial result.
    # Whether all of a block's share is in one run. Then each thread first folds its own values.
    is_whole: bool
    per_chunk: int
    per_run: int
    parcel: Parcel


def reach_of(node: ir.Reduce, layout: Layout) -> int:
    if node.which:
        return layout.blocks
    return layout.reach(node.operand.width // node.size, node.operand.width, node.width)


def partials(operation: str, operand: ir.Node, size: int, reach: int, layout: Layout) -> Partials:
    share, lanes = layout.share(operand.width), min(layout.lanes, WARP)
    is_whole = size == operand.width or size % share == 0
    if is_whole:
        per_chunk = layout.lanes // lanes
        per_run = per_chunk * (reach if size == operand.width else size // share)
    else:
        lanes = math.gcd(lanes, size, share)
        per_chunk, per_run = share // lanes, size // lanes
    parcel = Parcel(reach, round_up(max(operand.dtype.itemsize, 4) * layout.rows * per_chunk, 16))
    return Partials(operation, operand, lanes, is_whole, per_chunk, per_run, parcel)
