"""A plan says where everything is: units among threads, and weights and parcels in the chip."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from jaxgpu._scan import ir
from jaxgpu._scan.kernel import phases
from jaxgpu._scan.kernel.exchanges import Exchange
from jaxgpu._scan.kernel.layout import Layout
from jaxgpu._scan.kernel.parcels import Parcel
from jaxgpu._scan.kernel.products import Multiplication, Ragged
from jaxgpu.ffi.sizes import ceil_div, round_up

if TYPE_CHECKING:
    from _jaxgpu_cuda import Device

Link = Literal["block", "cluster", "l2"]

_REGISTERS = 255
_WORKING_REGISTERS = 24  # Registers set aside for addresses and temporary values.
_MOST_WEIGHT_REGISTERS = 192
_MOST_PINNED_REGISTERS = 32
_POLLING_REGISTERS = 40
# Registers for the addresses of each multiplication beyond the first three.
_MULTIPLIER_REGISTERS = 20


class ParcelPlaces(NamedTuple):
    inbox: int
    slot_bytes: int  # Zero if there is one slot.
    posts: int


class WeightPlaces(NamedTuple):
    held_rounds: int
    shared_rounds: int
    store: int  # The offset of the weights that are kept in shared memory.


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    cell: ir.Cell
    layout: Layout
    link: Link
    exchanges: Sequence[Exchange]
    span: int  # How many blocks wait for each other.
    at_once: int  # How many teams the device runs at once.
    parcels: dict[Parcel, ParcelPlaces]
    sums: dict[Multiplication, int]
    weights: dict[Multiplication, WeightPlaces]
    cleared_bytes: int
    shared_bytes: int
    post_bytes: int  # The bytes of L2 through which one team's blocks trade parcels.

    @property
    def teams(self) -> int:
        return self.cell.groups * ceil_div(self.cell.rows, self.layout.rows)

    @property
    def launch_teams(self) -> int:
        return min(self.teams, self.at_once) if self.link == "l2" else self.teams

    @property
    def products(self) -> list[Multiplication | Ragged]:
        """The products that each take one buffer of weights."""
        return [*self.weights, *(r for exchange in self.exchanges for r in exchange.ragged)]

    @property
    def pins_places(self) -> bool:
        return _pinned_registers(self.exchanges) > 0

    def streamed_rounds(self, m: Multiplication) -> int:
        return m.tiling.rounds - self.weights[m].held_rounds - self.weights[m].shared_rounds

    @property
    def streamed_bytes(self) -> int:
        """The weights that a block reads again in every step."""
        return sum(self.streamed_rounds(m) * m.round_bytes for m in self.weights)

    def __str__(self) -> str:
        blocks, rows = self.layout.blocks, self.layout.rows
        if not self.exchanges:
            return "a thread for each unit"
        linked = {"block": "", "cluster": " linked in a cluster", "l2": " linked through L2"}
        team = f"{blocks} blocks{linked[self.link]}" if blocks > 1 else "one block"
        streamed = ", with weights read again at every step" if self.streamed_bytes else ""
        return f"{team} for every {f'{rows} rows' if rows > 1 else 'row'}{streamed}"


def place(
    cell: ir.Cell, layout: Layout, link: Link, exchanges: Sequence[Exchange], device: Device
) -> Plan | None:
    """Places the parcels, sums and weights of a layout. None if the device cannot run it."""
    span = math.lcm(*(parcel.reach for exchange in exchanges for parcel in exchange.parcels))
    at_once = _teams_at_once(layout, link, span, device)
    if not at_once:
        return None

    # Shared memory is the mbarriers, the parcels, the sums, and then weights.
    end, posts, parcels = round_up(16 * len(exchanges), 128), 0, {}
    for exchange in exchanges:
        others = {p.reach for other in exchanges if other is not exchange for p in other.parcels}
        for parcel in exchange.parcels:
            size = round_up(parcel.inbox_bytes, 128)
            has_one_slot = any(reach % parcel.reach == 0 for reach in others)
            parcels[parcel] = ParcelPlaces(end, 0 if has_one_slot else size, posts)
            end += size * (1 if has_one_slot else 2)
            if link == "l2" and parcel.reach > 1:  # Two slots, and a tag for each word.
                chunks = layout.blocks * (parcel.reach if parcel.is_scattered else 1)
                posts += round_up(4 * chunks * parcel.chunk_bytes, 128)

    cleared, sums = end, {}
    for exchange in exchanges:
        start = cleared
        for m in exchange.multiplications:
            sums[m] = start
            start += 0 if m.scattered else round_up(4 * m.tiling.parts * layout.rows * m.pitch, 128)
        end = max(end, start)
    if end > device.shared_bytes:
        return None

    registers, weights = _weight_registers(cell, layout, link, exchanges), {}
    for m in sums:
        # Held weights take twice the registers where the compiler also keeps TF32x3's low pieces,
        # or widens 16-bit weights for FMA.
        is_doubled = m.arithmetic.sums == "Tf32x3" or (
            m.arithmetic.sums == "Fma" and m.arithmetic.dtype.itemsize == 2
        )
        each = m.round_registers * (2 if is_doubled else 1)
        held = min(m.tiling.rounds, registers // each) if m.tiling.passes == 1 else 0
        shared = min(m.tiling.rounds - held, (device.shared_bytes - end) // m.round_bytes)
        weights[m] = WeightPlaces(held, shared, end)
        registers, end = registers - held * each, end + shared * m.round_bytes
    places = parcels, sums, weights, cleared, end, posts
    return Plan(cell, layout, link, exchanges, span, at_once, *places)


def _teams_at_once(layout: Layout, link: Link, span: int, device: Device) -> int:
    if (link == "block") != (span == 1):
        return 0
    if link == "cluster":
        clusters = device.clusters[span] if span < len(device.clusters) else 0
        return max(clusters * span // layout.blocks, min(clusters, 1))
    fitting = device.multiprocessors // layout.blocks
    return fitting * device.can_cooperate if link == "l2" else max(fitting, 1)


def live_values(cell: ir.Cell, layout: Layout) -> int:
    """About the most values that a thread keeps across an exchange."""
    fetched = phases.loads_of(cell) * (1 + phases.is_staged(cell, layout))
    counts = [
        sum(layout.values(width) * n for width, n in live.items())
        for live in phases.live_widths(cell)
    ]
    return sum(layout.values(node.width) for node in fetched) + max(counts, default=0)


def _pinned_registers(exchanges: Sequence[Exchange]) -> int:
    """The registers that pin a thread's shared-memory addresses. With too many, none is pinned."""
    count = sum(3 * len(e.multiplications) + len(e.parcels) + 2 * len(e.sent) for e in exchanges)
    return count if count <= _MOST_PINNED_REGISTERS else 0


def _weight_registers(
    cell: ir.Cell, layout: Layout, link: Link, exchanges: Sequence[Exchange]
) -> int:
    multiplications = [m for exchange in exchanges for m in exchange.multiplications]
    sums = (m.tiling.tiles * m.arithmetic.sum_registers(layout.rows) for m in multiplications)
    taken = _WORKING_REGISTERS + live_values(cell, layout) + max(sums, default=0)
    taken += _MULTIPLIER_REGISTERS * max(0, len(multiplications) - 3)
    taken += _pinned_registers(exchanges) + _POLLING_REGISTERS * (link == "l2")
    return max(0, min(_REGISTERS - taken, _MOST_WEIGHT_REGISTERS))
