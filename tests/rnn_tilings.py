"""Small, awkward problems that between them reach every tiling of the resident kernel."""

import itertools

import jax.numpy as jnp

from jaxgpu.ffi import loader
from rnn_problem import DTYPES, EVERYTHING, Problem

COUNT = 13
BATCHES = (3, 13, 29, 61, 127, 253, 509, 1021)
WIDTHS = (27, 61, 123, 250, 379, 509)


def problems(device):
    """For each tiling, a problem whose forward pass uses it and one whose backward pass does."""
    kinds = list(itertools.product(("lstm", "gru", "tanh"), DTYPES))
    found = [[] for _ in range(COUNT)]
    for tiling, backward in itertools.product(range(COUNT), (False, True)):
        first = (4 * tiling + 5 * backward) % len(kinds)  # So that cells and dtypes take turns.
        for (cell, dtype), batch, hidden in itertools.product(
            kinds[first:] + kinds[:first], BATCHES, WIDTHS
        ):
            problem = Problem(cell, dtype, 9, batch, 16, hidden, pair=True, **EVERYTHING)
            if _tiling(device, problem, backward) == tiling:
                found[tiling].append(problem)
                break
    return found


def _tiling(device, problem, backward):
    plan = loader.extension().plan_rnn(
        device,
        cell=problem.cell,
        itemsize=jnp.dtype(problem.dtype).itemsize,
        layers=2,
        steps=problem.steps,
        batch=problem.batch,
        hidden=problem.hidden,
        backward=backward,
        portable=False,
        tensor_cores=True,
    )
    return plan.resident and plan.resident.tiling
