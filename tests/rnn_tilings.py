"""Small, awkward problems that between them reach every tiling of the kernels that have several."""

import functools
import itertools
from typing import NamedTuple

import jax.numpy as jnp

from jaxgpu.ffi.rnn import Recurrence
from rnn_problem import DTYPES, EVERYTHING, GATES, Problem

RESIDENT = tuple(range(13))
RESIDENT_WITH_SPLIT = (0, 1, 3, 5, 6, 7, 9, 10, 11)
STEPWISE_ROWS = (16, 32, 64, 128)

CELLS = ("lstm", "gru", "tanh")
BATCHES = (3, 13, 29, 61, 127, 253, 509, 1021, 2039, 4093, 8191)
WIDTHS = (27, 61, 123, 250, 379, 509)
GROUPS = (1, 9, 14, 31, 51)
STREAMED_BATCHES = (29, 61, 127, 253, 509, 1021)
STREAMED_WIDTHS = (531, 763, 1099, 1531, 2203)


class Case(NamedTuple):
    problem: Problem
    groups: int = 1  # Sets of weights under vmap. Some tilings are chosen only for many.


def resident(device, tiling, split=False):
    def is_wanted(plan):
        return plan.kernel == "resident" and plan.tiling == tiling

    return _for_each_pass(device, is_wanted, turn=tiling, steps=9, split=split, portable=False)


def stepwise(device, rows, split=False):
    def is_wanted(plan):
        return plan.kernel == "stepwise" and plan.rows == rows

    return _for_each_pass(device, is_wanted, rows.bit_length(), steps=3, split=split, portable=True)


def streaming(device):
    """The least problems that between them take each tile and cluster, and a band, in each pass."""
    kinds = itertools.cycle(itertools.product(DTYPES, CELLS))
    sizes = itertools.product(STREAMED_BATCHES, STREAMED_WIDTHS, (False, True), range(3))
    found, seen = [], set()
    for batch, hidden, pair, _ in sorted(sizes, key=lambda s: s[0] * s[1] ** 2 * (1 + s[2])):
        dtype, cell = next(kinds)
        problem = Problem(cell, dtype, 4, batch, 16, hidden, pair=pair, **EVERYTHING)
        problem = problem.but(time_major=len(found) % 2 == 0, reverse=not pair and batch % 4 == 1)
        traits = set()
        for backward in False, True:
            plan = recurrence(problem, portable=False).plan(device, backward=backward)
            if plan.kernel == "streaming":
                width = plan.units * (1 if backward else GATES[cell])
                own = ("tile", plan.rows, width), ("splits", plan.splits), ("band", plan.band > 1)
                traits |= {(backward, *trait) for trait in own}
        if traits - seen:
            found.append(problem)
            seen |= traits
    return found


def _for_each_pass(device, is_wanted, turn, steps, split, portable):
    """A case whose forward pass has such a plan, and one whose backward pass has."""
    kinds = list(itertools.product(CELLS, ["float32"] if split else DTYPES))
    sizes = sorted(itertools.product(BATCHES, WIDTHS), key=lambda size: size[0] * size[1])
    make = functools.partial(Problem, precision="highest" if split else None, pair=True)
    found = []
    for backward in False, True:
        first = (4 * turn + 5 * backward) % len(kinds)  # So that cells and dtypes take turns.
        for groups, length, (cell, dtype), (batch, hidden) in itertools.product(
            GROUPS, (steps, 3), kinds[first:] + kinds[:first], sizes
        ):
            problem = make(cell, dtype, length, batch, 16, hidden, **EVERYTHING)
            plan = recurrence(problem, portable, groups).plan(device, backward=backward)
            if groups * batch * hidden <= 2**20 and is_wanted(plan):
                found.append(Case(problem, groups))
                break
    return found


def recurrence(problem, portable, groups=1):
    tokens = (problem.steps, problem.batch)[:: 1 if problem.time_major else -1]
    return Recurrence(
        problem.cell,
        jnp.dtype(problem.dtype),
        (groups, *tokens),
        directions=1 + problem.pair,
        hidden=problem.hidden,
        time_major=problem.time_major,
        reverse=problem.reverse,
        cell_clip=problem.cell_clip,
        portable=portable,
        tensor_cores=problem.precision != "ieee",
        split=problem.precision == "highest",
    )
