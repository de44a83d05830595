"""Small, awkward problems, each forced onto one tiling of the kernels that have several."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp

from jaxgpu.ffi import loader, schedules
from jaxgpu.ffi.rnn import Recurrence, pitch_of
from rnn_problem import DTYPES, EVERYTHING, Problem

RESIDENT_WIDTHS = (32, 64, 64, 128, 128, 128, 128, 256, 256, 256, 384, 512, 512)
RESIDENT_WITH_TF32X3 = (0, 1, 3, 5, 6, 7, 9, 10, 11)
STEPWISE_ROWS = (16, 32, 64, 128)
CELLS = ("lstm", "gru", "tanh")


@dataclasses.dataclass
class Case:
    problem: Problem
    wanted: dict  # The values that each of a plan's fields may have.
    portable: bool = False
    folds: bool = False

    def is_wanted(self, plan):
        return all(getattr(plan, name, None) in values for name, values in self.wanted.items())

    def has_both_passes(self, device):
        own = recurrence(self.problem, self.portable, self.folds)
        passes = (
            own.plans(device, backward=b) for b in ((False,) if self.folds else (False, True))
        )
        return all(any(self.is_wanted(plan) for plan, _ in plans) for plans in passes)

    def forced(self):
        family = "folded" if self.folds else "rnn"
        return schedules.forced(family, loader.query(jax.devices()[0]), self.is_wanted)


def _problems(turn, tf32x3, *sizes):
    """Every cell and dtype. They take turns at being first."""
    kinds = list(itertools.product(CELLS, ["float32"] if tf32x3 else DTYPES))
    options = {"precision": "highest" if tf32x3 else None, "pair": True, **EVERYTHING}
    first = 4 * turn % len(kinds)
    return [Problem(*kind, *sizes, **options) for kind in kinds[first:] + kinds[:first]]


def resident(device, tiling, tf32x3=False, by_fma=False):
    """With one tile in a cluster, and with several if any cell has room for that."""
    found = []
    for turn, tiles in enumerate(([1], [2, 3, 4])):
        wanted = {"kernel": ["resident"], "tiling": [tiling], "tiles": tiles}
        wanted["tensor_cores"] = [not by_fma]
        problems = _problems(tiling + 5 * turn, tf32x3, 9, 29, 16, RESIDENT_WIDTHS[tiling] - 5)
        cases = (Case(problem, wanted) for problem in problems)
        found += itertools.islice((case for case in cases if case.has_both_passes(device)), 1)
    return found


def wide():
    """Narrow layers, where a block has more warps than slabs, in teams of each size."""
    cases = []
    for turn, (rows, hidden) in enumerate(itertools.product((8, 16, 32), (37, 135, 290))):
        problem = _problems(turn, False, 6, 2 * rows + 29, 16, hidden)[0]
        cases.append(Case(problem, {"kernel": ["wide"], "rows": [rows]}, portable=True))
    return cases


def stepwise(rows, tf32x3=False, cooperative=True):
    problem = _problems(rows.bit_length(), tf32x3, 3, 2 * rows + 13, 16, 123)[0]
    wanted = {"kernel": ["stepwise"], "rows": [rows], "cooperative": [cooperative]}
    return Case(problem, wanted | {"tensor_cores": [True]}, portable=True)


def streaming():
    """Each shape of tile and each size of cluster, and a band."""
    # Forward, a tile is as wide as its units' gates. So the two passes have different choices.
    tiles = [("lstm", 64, [16, 64], 1), ("gru", 128, [16, 128], 2), ("gru", 64, [16, 128], 1)]
    tiles += [("lstm", 128, [16, 64], 1), ("lstm", 128, [32], 4), ("lstm", 64, [32], 1)]
    tiles += [("gru", 64, [32], 2), ("gru", 128, [32], 1), ("tanh", 128, [64], 8)]
    tiles += [("tanh", 64, [32], 1), ("tanh", 128, [32], 2), ("tanh", 64, [128], 4)]
    cases = []
    for i, ((cell, rows, units, splits), dtype) in enumerate(zip(tiles, itertools.cycle(DTYPES))):
        options = {"pair": i % 4 == 1, "reverse": i % 4 == 2, "time_major": i % 2 == 0}
        problem = Problem(cell, dtype, 4, 253, 16, 763, **EVERYTHING).but(**options)
        wanted = {"kernel": ["streaming"], "rows": [rows], "units": units, "splits": [splits]}
        cases.append(Case(problem, wanted | {"keeps_weights": [False]}))
    large = Problem("lstm", "float32", 4, 253, 16, 1403, **EVERYTHING)
    # With the larger batch, a block takes several tiles in each round.
    for cell, dtype, batch, pair, splits in [
        ("lstm", "float16", 125, True, 1),
        ("gru", "float32", 1500, False, 2),
        ("tanh", "bfloat16", 1500, False, 4),
    ]:
        problem = Problem(cell, dtype, 4, batch, 16, 523 if pair else 267, pair=pair, **EVERYTHING)
        wanted = {"kernel": ["streaming"], "keeps_weights": [True], "splits": [splits]}
        cases.append(Case(problem, wanted))
    return [*cases, Case(large, {"kernel": ["streaming"], "band": [2, 4]})]


def folded():
    """x is narrower than a stage of k, ends within one, or has more of them than h."""
    stepwise = {"kernel": ["stepwise"], "cooperative": [False]}
    cases = []
    for i, (cell, dtype, inputs, splits) in enumerate(
        [
            ("lstm", "float16", 5, 1),
            ("tanh", "bfloat16", 100, 2),
            ("lstm", "float32", 333, 4),
            ("lstm", "float16", 64, 2),
        ]
    ):
        options = {"pair": i % 3 == 0, "reverse": i % 3 == 1, "time_major": i % 2 == 0}
        problem = Problem(cell, dtype, 5, 253, inputs, 267, **EVERYTHING).but(**options)
        streaming = {"kernel": ["streaming"], "splits": [splits], "keeps_weights": [i != 1]}
        for wanted in streaming, stepwise | {"rows": [STEPWISE_ROWS[i]]}:
            cases.append(Case(problem, wanted, folds=True))
    by_fma = cases[2].problem.but(dtype="float32", precision="ieee")
    return [*cases, Case(by_fma, {"kernel": ["stepwise"], "cooperative": [True]}, folds=True)]


def recurrence(problem, portable, folds=False):
    tokens = (problem.steps, problem.batch)[:: 1 if problem.time_major else -1]
    return Recurrence(
        problem.cell,
        jnp.dtype(problem.dtype),
        (1, *tokens),
        directions=1 + problem.pair,
        hidden=problem.hidden,
        time_major=problem.time_major,
        reverse=problem.reverse,
        cell_clip=problem.cell_clip,
        portable=portable,
        tensor_cores=problem.precision != "ieee",
        tf32x3=problem.precision == "highest",
        inputs=pitch_of(problem.inputs) * folds,
    )
