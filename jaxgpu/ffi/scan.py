"""The custom calls that run a generated loop. The limits repeat those in cc/scan.

Stored programs name these targets, so their attributes are fixed. The source that a call holds is
run only by a release with the same headers, so those are free to change.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgpu.ffi.call import Arrays, Shapes, custom_call

LOOP = "jaxgpu_scan_v1"
FITS = "jaxgpu_scan_fits_v1"

MAX_BUFFERS = 250
MAX_SIZE = 2**30


class Needs(NamedTuple):
    headers: str  # Their digest.
    needs_ampere: bool
    shared_bytes: int
    cluster_blocks: int  # 0 for a launch without clusters.
    waiting_blocks: int  # 0 for a launch that is not cooperative.


class Launch(NamedTuple):
    name: str
    source: str
    portable: bool
    team_blocks: int
    threads: int
    teams: int
    launch_teams: int  # The most in one launch.
    steps: int
    is_guarded: bool  # Whether it stands in a branch that is taken only if it `fits`.


def attributes(*parts: Needs | Launch) -> dict[str, Any]:
    items = (item for part in parts for item in part._asdict().items())
    return {name: np.int64(value) if type(value) is int else value for name, value in items}


def fits(needs: Needs) -> jax.Array:
    """Whether the GPU and the release that run the program can run such a loop."""
    return custom_call(FITS, {}, {"fits": jax.ShapeDtypeStruct((), np.bool)}, attributes(needs))[
        "fits"
    ]


def loop(
    needs: Needs, launch: Launch, operands: Sequence[jax.Array], results: Shapes, post_bytes: int
) -> Arrays:
    """The kernel knows its buffers by their order."""
    named = {f"operand{i}": operand for i, operand in enumerate(operands)}
    return custom_call(LOOP, named, results, attributes(needs, launch), post_bytes)
