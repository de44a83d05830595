"""The custom calls that run a generated loop. The limits repeat those in cc/scan.

Stored programs name these targets, so their attributes are fixed. The source that a call holds is
run only by a release with the same headers, so those are free to change.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgpu.ffi.call import Arrays, Shapes, custom_call
from jaxgpu.ffi.rnn import GeneratedCell, Recurrence

LOOP = "jaxgpu_scan_v1"
FITS = "jaxgpu_scan_fits_v1"

MAX_BUFFERS = 250
MAX_STRAND_BUFFERS = 64
MAX_SIZE = 2**30


class Needs(NamedTuple):
    headers: str  # The digest of the headers that the source was generated for.
    needs_ampere: bool = False
    shared_bytes: int = 0
    cluster_blocks: int = 0  # 0 for a launch without clusters.
    waiting_blocks: int = 0  # 0 for a launch that is not cooperative.


class Code(NamedTuple):
    name: str
    source: str
    steps: int
    is_guarded: bool  # Whether the call is in a branch that is taken only if `fits` is true.


class Grid(NamedTuple):
    portable: bool
    team_blocks: int
    threads: int
    teams: int
    launch_teams: int  # The most teams in one launch.


def attributes(*parts: Needs | Code | Grid | GeneratedCell) -> dict[str, Any]:
    items = (item for part in parts for item in part._asdict().items())
    return {name: np.int64(value) if type(value) is int else value for name, value in items}


def fits(needs: Needs) -> jax.Array:
    """Whether the GPU and the jaxgpu release that run the program meet a loop's `needs`."""
    return custom_call(FITS, {}, {"fits": jax.ShapeDtypeStruct((), np.bool)}, attributes(needs))[
        "fits"
    ]


def loop(
    needs: Needs,
    code: Code,
    grid: Grid,
    operands: Sequence[jax.Array],
    results: Shapes,
    post_bytes: int,
) -> Arrays:
    """Runs a loop whose generated source is a whole kernel."""
    return custom_call(
        LOOP, _in_order(operands), results, attributes(needs, code, grid), post_bytes
    )


def strand(
    needs: Needs,
    code: Code,
    recurrence: Recurrence,
    w_hh: jax.Array,
    operands: Sequence[jax.Array],
    results: Shapes,
    *,
    backward: bool,
    **forced: Any,
) -> Arrays:
    """Runs a loop whose generated source is only a cell, inside one of the stock cells' kernels."""
    assert isinstance(recurrence.cell, GeneratedCell)
    own = attributes(needs, code, recurrence.cell) | recurrence.limits() | forced
    own |= {"rows": np.int64(recurrence.batch), "backward": backward}
    scratch = recurrence.workspace_bytes(backward=backward)
    return custom_call(LOOP, {"w_hh": w_hh} | _in_order(operands), results, own, scratch)


def _in_order(operands: Sequence[jax.Array]) -> Arrays:
    """Generated source knows its buffers by their order."""
    return {f"operand{i}": operand for i, operand in enumerate(operands)}
