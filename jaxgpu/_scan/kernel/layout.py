"""Which thread has which unit of which row, as in cc/scan/device/team.cuh."""

import dataclasses
from typing import Self

from jaxgpu.ffi.sizes import ceil_div, round_up

WARP = 32
THREADS = 256
GRANULE = 16  # The side of a tile of weights.

# The block size for a cell without exchanges. Small blocks reach more multiprocessors.
_THREADS_ALONE = 64


@dataclasses.dataclass(frozen=True)
class Layout:
    """A team of `blocks` takes `rows` rows. In each block, every row has `lanes` threads."""

    blocks: int
    rows: int
    lanes: int
    threads: int = THREADS
    granule: int = GRANULE

    @classmethod
    def of_team(cls, blocks: int, rows: int, widest: int) -> Self:
        share = round_up(ceil_div(widest, blocks), GRANULE)
        return cls(blocks, rows, min(THREADS // rows, max(power_of_two(share), WARP // rows)))

    @classmethod
    def without_exchanges(cls, widest: int) -> Self:
        lanes = min(power_of_two(widest), _THREADS_ALONE)
        return cls(ceil_div(widest, lanes), _THREADS_ALONE // lanes, lanes, _THREADS_ALONE, lanes)

    def share(self, width: int) -> int:
        """The units of a vector that each block has. The last blocks may have fewer, or none."""
        return round_up(ceil_div(width, self.blocks), self.granule)

    def values(self, width: int) -> int:
        """How many units of a vector each thread has."""
        return ceil_div(min(self.share(width), width), self.lanes)

    def reach(self, heads: int, source: int, target: int) -> int:
        """How many blocks must trade, if each head of one vector reads that head of another."""
        (size, share), (other_size, other_share) = (
            (width // heads, self.share(width)) for width in (source, target)
        )
        if size * other_share == other_size * share:
            if share % size == 0:
                return 1
            if size % share == 0 and self.blocks % (size // share) == 0:
                return size // share
        return self.blocks


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
