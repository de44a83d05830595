"""One way of timing every contender."""

import argparse
import functools
import itertools
import statistics
from collections.abc import Sequence
from typing import Any

import jax

from jaxgpu._timing import by_the_clock

HOST_BOUND_MICROSECONDS = 300  # Below this, the clock may be measuring JAX's dispatch.
TURNS, TURN_SECONDS = 3, 0.08


def parse_on_a_gpu(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """The options. Without a GPU, only --help works."""
    options = parser.parse_args()
    if jax.default_backend() != "gpu":
        parser.error("this benchmark needs an NVIDIA GPU")
    return options


def kernels(program: jax.stages.Compiled, *args: Any, calls: int = 1) -> list[tuple[str, float]]:
    """The name and microseconds of each kernel in a call, from CUPTI: the median over `calls`."""
    from jax.experimental.mosaic.gpu import profiler

    _, measured = profiler.measure(program, aggregate=False, iterations=calls)(*args)
    by_kernel = zip(*([measured] if calls == 1 else measured), strict=True)
    return [(runs[0][0], statistics.median(ms for _, ms in runs) * 1e3) for runs in by_kernel]


def on_the_device(program: jax.stages.Compiled, *args: Any, calls: int = 1) -> float:
    return sum(time for _, time in kernels(program, *args, calls=calls))


def microseconds(program: jax.stages.Compiled, *args: Any) -> float:
    """By the clock, or for a quick program the sum of its kernels' times."""
    elapsed = by_the_clock(functools.partial(program, *args))
    return elapsed if elapsed >= HOST_BOUND_MICROSECONDS else on_the_device(program, *args)


def side_by_side(
    contenders: Sequence[tuple[Any, ...]],
    host_bound: float = HOST_BOUND_MICROSECONDS,
    turn_seconds: float = TURN_SECONDS,
) -> list[float]:
    """Microseconds for each (program, *arguments). They take turns, since power limits the card."""
    clocks = [functools.partial(by_the_clock, functools.partial(*c)) for c in contenders]
    turns = [[clock(runs=1, run_seconds=turn_seconds) for clock in clocks] for _ in range(TURNS)]
    times = [statistics.median(own) for own in zip(*turns, strict=True)]
    if min(times) < host_bound:
        return [on_the_device(*contender, calls=5) for contender in contenders]
    return times


def print_profile(program: jax.stages.Compiled, *args: Any) -> None:
    for name, launches in itertools.groupby(kernels(program, *args), key=lambda k: k[0][:80]):
        print(f"    {sum(time for _, time in launches):8.1f}  {name}")


def peak_bytes(program: jax.stages.Compiled) -> int:
    """All that XLA holds for one call: arguments, results and temporaries."""
    memory = program.memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
