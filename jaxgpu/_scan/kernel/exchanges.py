"""Gathers the products and reductions of one depth into an exchange, for a given layout."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxgpu._scan import ir
from jaxgpu._scan.kernel import parcels, products
from jaxgpu._scan.kernel.layout import GRANULE, Layout
from jaxgpu._scan.kernel.parcels import Operand, Parcel, Partials
from jaxgpu._scan.kernel.products import Arithmetic, Member, Multiplication, Ragged, Tiling

if TYPE_CHECKING:
    from _jaxgpu_cuda import Device

# Given a parcel of partial sums and a parcel of the operand, whether to send the sums.
ShouldScatter = Callable[[Parcel, Parcel], bool]


@dataclasses.dataclass(frozen=True)
class Exchange:
    multiplications: list[Multiplication]
    ragged: list[Ragged]
    reductions: dict[ir.Reduce, Partials]

    @functools.cached_property
    def operands(self) -> list[Operand]:
        users: list[Multiplication | Ragged] = [*self.multiplications, *self.ragged]
        return list(dict.fromkeys(user.operand for user in users))

    @functools.cached_property
    def partials(self) -> list[Partials]:
        return list(dict.fromkeys(self.reductions.values()))

    @functools.cached_property
    def parcels(self) -> list[Parcel]:
        found = [operand.parcel for operand in self.operands] + [p.parcel for p in self.partials]
        return found + [m.scattered for m in self.multiplications if m.scattered]

    @property
    def sent(self) -> list[Parcel]:
        return [parcel for parcel in self.parcels if parcel.reach > 1]


def arrange(
    nodes: Sequence[ir.Node], layout: Layout, device: Device, should_scatter: ShouldScatter
) -> Exchange:
    @functools.cache
    def operand(terms: tuple[ir.Node, ...], arithmetic: Arithmetic, reach: int) -> Operand:
        values = len(terms) * layout.share(terms[0].width) * layout.rows
        parcel = Parcel(reach, values * arithmetic.dtype.itemsize)
        return Operand(terms, arithmetic.dtype, arithmetic.is_tf32, parcel)

    ragged, together = [], collections.defaultdict(list)
    for node in (node for node in nodes if isinstance(node, ir.Product)):
        arithmetic = Arithmetic.of(node.mode, device)
        reach = layout.reach(node.heads, node.terms[0].width, node.width)
        heads = products.heads_in_reach(node, reach, layout)
        if heads == 1:
            together[operand(node.terms, arithmetic, reach), arithmetic, 1, 0].append(
                Member(node, node.weights)
            )
            continue
        for term, array in zip(node.terms, node.weights, strict=True):
            if products.is_ragged(node):
                plain = Arithmetic(np.dtype(np.float32), "Fma")
                ragged.append(Ragged(node, array, operand((term,), plain, reach)))
            else:
                form: Any = node.heads, node.width
                key = operand((term,), arithmetic, reach), arithmetic, heads, form
                together[key].append(Member(node, (array,)))

    multiplications = []
    for (own, arithmetic, heads, _), members in together.items():
        run = sum(layout.share(member.node.width) for member in members)
        reach, source = own.parcel.reach, own.terms[0].width
        sums = Parcel(reach, 4 * run * max(layout.rows, 2), is_scattered=True)
        scatters = heads == 1 and reach > 1 and should_scatter(sums, own.parcel)
        own = operand(own.terms, arithmetic, 1) if scatters else own
        depth = own.parcel.reach * len(own.terms) * layout.share(source)
        granules = (depth if heads == 1 else source // members[0].node.heads) // GRANULE
        registers = arithmetic.sum_registers(layout.rows)
        tiling = Tiling.of(run * (reach if scatters else 1), granules, registers, not scatters)
        multiplications.append(
            Multiplication(
                tuple(members),
                own,
                arithmetic,
                heads,
                run,
                granules,
                tiling,
                sums if scatters else None,
            )
        )

    partials = functools.cache(parcels.partials)
    reductions = {
        node: partials(
            node.operation, node.operand, node.size, parcels.reach_of(node, layout), layout
        )
        for node in nodes
        if isinstance(node, ir.Reduce)
    }
    return Exchange(multiplications, ragged, reductions)
