"""Takes a scan through the passes that need no knowledge of a GPU."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxgpu import _sharding
from jaxgpu._rewrite.loops import LoopSite
from jaxgpu._scan import build, flatten, ir, keys, motion
from jaxgpu._scan.loop import Loop, NotACell
from jaxgpu._scan.memory import Written

RunCell = Callable[[ir.Cell, Written], Written]


@dataclasses.dataclass(frozen=True)
class Fused:
    """A loop as XLA's work before it, a cell, and XLA's work after it."""

    motion: motion.Motion
    built: build.Built

    def run(self, consts: Any, init: Any, xs: Any, run_cell: RunCell) -> Any:
        return self.motion.run(
            consts, init, xs, functools.partial(self.built.run, run_cell=run_cell)
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A scan as one or two fused loops.

    Keys and counters get a loop of their own, first, so that what is computed from them needs no
    carry in the main loop.
    """

    site: LoopSite
    autonomous: list[int]  # The indices of the carries that get a loop of their own.
    loops: tuple[Fused, ...]

    @property
    def cells(self) -> list[ir.Cell]:
        return [loop.built.cell for loop in self.loops]

    def run(self, run_cell: RunCell, *args: Any) -> list[Any]:
        """Takes and returns what the scan's equation does. XLA shards what lies between."""
        run = functools.partial(self._run, run_cell)
        likes = self.site.result_avals(*map(jax.typeof, args))
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return _sharding.without_explicit_axes(run, args, likes)

    def _run(self, run_cell: RunCell, *args: Any) -> list[Any]:
        consts, given, xs = self.site.parts(args)
        init = [jax.random.key_data(x) if keys.is_default(x) else x for x in given]
        final = {i: init[i] for i in flatten.unchanged(self.site)}
        consts = [*consts, *final.values()]
        rest = [i for i in range(len(init)) if i not in (*final, *self.autonomous)]
        if self.autonomous:
            last, stacked = self.loops[0].run(
                consts, [init[i] for i in self.autonomous], xs, run_cell
            )
            final |= dict(zip(self.autonomous, last, strict=True))
            xs = [*xs, *stacked]
        last, ys = self.loops[-1].run(consts, [init[i] for i in rest], xs, run_cell)
        final |= dict(zip(rest, last, strict=True))
        carries = [
            keys.wrap(final[i]) if keys.is_default(x) else final[i] for i, x in enumerate(given)
        ]
        return [*carries, *ys]


def fuse(loop: Loop) -> Fused:
    try:
        moved = motion.move(loop)
        return Fused(moved, build.build(moved.inner, moved.sources))
    except NotACell:  # The cheap work may be what mixes rows, or what makes the step too large.
        moved = motion.move(loop, keep_cheap_work=False)
        return Fused(moved, build.build(moved.inner, moved.sources))


@functools.lru_cache(256)
def analyse(site: LoopSite, avals: Sequence[Any]) -> Program | NotACell:
    try:
        loop = flatten.flatten(site, avals)
        if not (first := motion.autonomous(loop)):
            return Program(site, [], (fuse(loop),))
        carries, updates = (tuple(part[i] for i in first) for part in (loop.carries, loop.updates))
        alone = dataclasses.replace(loop, carries=carries, updates=updates, ys=carries)
        changing = [i for i in range(site.carries) if i not in flatten.unchanged(site)]
        first = [changing[i] for i in first]
        return Program(site, first, (fuse(alone), fuse(flatten.flatten(site, avals, first))))
    except NotACell as refusal:
        return refusal.with_traceback(None)
    except Exception as error:  # A step may hold any primitive, and lax.scan can still run it.
        return NotACell(f"its step could not be analysed ({type(error).__name__}: {error})")
