"""One way of timing every contender."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

RUNS = 5
RUN_SECONDS = 0.02
HOST_BOUND_MICROSECONDS = 300  # Below this, the clock may be measuring JAX's dispatch.


def by_the_clock(call: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """Microseconds a call: the median over runs of calls that are queued back to back."""

    def run(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls

    run(2)
    calls = max(3, round(RUN_SECONDS / run(3)))
    return statistics.median(run(calls) for _ in range(RUNS)) * 1e6


def kernels(program: jax.stages.Compiled, *args: Any) -> list[tuple[str, float]]:
    """The name and microseconds of each kernel in one call, from CUPTI."""
    from jax.experimental.mosaic.gpu import profiler

    _, launches = profiler.measure(program, aggregate=False)(*args)
    return [(name, milliseconds * 1e3) for name, milliseconds in launches]


def microseconds(program: jax.stages.Compiled, *args: Any) -> float:
    """By the clock, or for a quick program the sum of its kernels' times."""
    elapsed = by_the_clock(lambda: program(*args), jax.block_until_ready)
    if elapsed >= HOST_BOUND_MICROSECONDS:
        return elapsed
    return sum(time for _, time in kernels(program, *args))


def peak_bytes(program: jax.stages.Compiled) -> int:
    """All that XLA holds for one call: arguments, results and temporaries."""
    memory = program.memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
