"""Divides products among a block's warps, and lays out their weights to match.

A product is *gathered* if every block gets the whole operand, and computes its own columns. It is
*scattered* if a block multiplies its own units by all columns, and sends out partial sums. That
moves less when the operand is the wider, as in most backward passes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpu._gemm import reference
from jaxgpu._scan import ir
from jaxgpu._scan.kernel.layout import GRANULE, THREADS, WARP, Layout
from jaxgpu._scan.kernel.parcels import Operand, Parcel
from jaxgpu.ffi.sizes import ceil_div

if TYPE_CHECKING:
    from _jaxgpu_cuda import Device

_MOST_SUM_REGISTERS = 48
_MOST_TILES = 8


def dtype_of(mode: str) -> np.dtype[Any]:
    """The type in which a product takes its operands."""
    dtype: np.dtype[Any] = np.dtype({"fp16": np.float16, "bf16": jnp.bfloat16}.get(mode, "f4"))
    return dtype


class Arithmetic(NamedTuple):
    dtype: np.dtype[Any]
    sums: str  # "Mma", "Tf32x3" or "Fma", as in cc/scan/device/accumulators.cuh.

    @classmethod
    def of(cls, mode: str, device: Device) -> Arithmetic:
        dtype = dtype_of(mode)
        if mode == "ieee" or (device.instructions == "turing" and mode != "fp16"):
            return cls(dtype, "Fma")
        return cls(dtype, "Tf32x3" if mode == "tf32x3" else "Mma")

    @property
    def is_tf32(self) -> bool:
        return self.sums == "Mma" and self.dtype.itemsize == 4

    def sum_registers(self, rows: int) -> int:
        """The registers that hold a thread's sums for one tile."""
        return {"Mma": 4, "Tf32x3": 8}.get(self.sums, 0) * ceil_div(rows, 8) or 2 * rows


class Member(NamedTuple):
    """A product, or some of its terms."""

    node: ir.Product
    weights: tuple[ir.Array, ...]


class Tiling(NamedTuple):
    groups: int  # How many groups of warps there are. Each has its own tiles of columns.
    parts: int  # How many parts k is cut into. Each warp of a group takes one.
    tiles: int  # The tiles that a warp has in one pass.
    passes: int
    rounds: int  # The rounds in one pass. In each, a warp multiplies one granule of k.

    @classmethod
    def of(cls, columns: int, granules: int, sum_registers: int, may_split: bool) -> Tiling:
        def tiling(parts: int) -> Tiling:
            groups = min(THREADS // WARP // parts, columns // GRANULE)
            tiles = ceil_div(columns // GRANULE, groups)
            passes = ceil_div(tiles, min(_MOST_TILES, max(1, _MOST_SUM_REGISTERS // sum_registers)))
            return cls(groups, parts, ceil_div(tiles, passes), passes, ceil_div(granules, parts))

        # Each round loads the operand once, and each part is one more sum to write and to read.
        def work(t: Tiling) -> float:
            return t.passes * t.rounds * (t.tiles + 0.5) + 0.25 * t.parts * t.passes * t.tiles

        return min(map(tiling, (1, 2, 4, 8) if may_split else (1,)), key=work)

    @property
    def warps(self) -> int:
        return self.groups * self.parts


@dataclasses.dataclass(frozen=True, eq=False)
class Multiplication:
    """Products that share an operand, as in cc/scan/device/multiplier.cuh."""

    members: tuple[Member, ...]
    operand: Operand
    arithmetic: Arithmetic
    # The heads in the block's operand. With more than one, each tile reads its own head.
    heads: int
    run: int  # The columns that one block needs: its share of every member.
    granules: int  # The granules of k that one tile sums over.
    tiling: Tiling
    scattered: Parcel | None

    @property
    def columns(self) -> int:
        return self.run * (self.scattered.reach if self.scattered else 1)

    @property
    def pitch(self) -> int:
        """The floats in a row of gathered sums. Four of padding spread the rows over the banks."""
        return self.run + 4

    @property
    def round_registers(self) -> int:
        """The registers that a thread's weights take for one round."""
        return self.tiling.tiles * 2 * self.arithmetic.dtype.itemsize

    @property
    def round_bytes(self) -> int:
        """The bytes of a block's weights for one round of every pass."""
        return 4 * self.round_registers * self.tiling.warps * WARP * self.tiling.passes

    def weights(self, arrays: Mapping[ir.Array, jax.Array], layout: Layout) -> jax.Array:
        """The weights as [group][rank][pass][round][tile][vector][part][warp][lane][16 bytes]."""
        matrices = [
            [self._by_blocks(member.node, arrays[w], layout) for w in member.weights]
            for member in self.members
        ]
        groups = max(len(w) for own in matrices for w in own)
        terms = ([jnp.broadcast_to(w, (groups, *w.shape[1:])) for w in own] for own in matrices)
        # [group, run of blocks, receiver, column, sender, term, k]
        w = jnp.concatenate([jnp.stack(own, 5) for own in terms], 3)
        if self.scattered:
            w = w.transpose(0, 1, 4, 2, 3, 5, 6)
        w = w.reshape(groups, layout.blocks, self.columns, GRANULE * self.granules)

        t = self.tiling
        w = _padded(w, t.passes * t.tiles * t.groups * GRANULE, t.rounds * t.parts * GRANULE)
        # A column is (half, g), and k is (t, 2, 2).
        w = w.reshape(
            groups * layout.blocks, t.passes, t.tiles, t.groups, 2, 8, t.rounds, t.parts, 4, 2, 2
        )
        if self.arithmetic.dtype == np.float32:
            w = w.transpose(0, 1, 6, 2, 9, 7, 3, 5, 8, 10, 4)
        else:
            w = w.transpose(0, 1, 6, 2, 7, 3, 5, 8, 9, 4, 10)
        w = w.reshape(groups, -1)
        return reference.rounded(w, "tf32") if self.arithmetic.is_tf32 else w

    def _by_blocks(self, node: ir.Product, weights: jax.Array, layout: Layout) -> jax.Array:
        """One term's weights as [group, run of blocks, receiver, column, sender, k]."""
        reach = (self.scattered or self.operand.parcel).reach
        source = node.terms[0].width
        senders, depth = (reach, layout.share(source))
        if self.heads > 1:
            senders, depth = 1, source // node.heads
        w = weights.reshape(weights.shape[1], node.width, -1).astype(self.arithmetic.dtype)
        w = _padded(w, layout.blocks * layout.share(node.width), senders * depth)
        return w.reshape(len(w), layout.blocks // reach, reach, -1, senders, depth)


@dataclasses.dataclass(frozen=True, eq=False)
class Ragged:
    """One term of a product whose heads are no whole tiles. Each thread computes its own column."""

    node: ir.Product
    array: ir.Array
    operand: Operand

    def weights(self, arrays: Mapping[ir.Array, jax.Array], layout: Layout) -> jax.Array:
        """The weights as [group][k][column]."""
        w = arrays[self.array].astype(np.float32)
        return w.reshape(w.shape[1], self.node.width, -1).swapaxes(1, 2).reshape(w.shape[1], -1)


def heads_in_reach(node: ir.Product, reach: int, layout: Layout) -> int:
    size = node.width // node.heads
    return min(node.heads, ceil_div(reach * layout.share(node.width), size))


def is_ragged(node: ir.Product) -> bool:
    return any(width // node.heads % GRANULE for width in (node.width, node.terms[0].width))


def _padded(w: jax.Array, columns: int, depth: int) -> jax.Array:
    extra = [(0, 0)] * (w.ndim - 2) + [(0, columns - w.shape[-2]), (0, depth - w.shape[-1])]
    return jnp.pad(w, extra)
