"""One way of timing every contender."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

BUDGET_SECONDS = 0.02  # For each of the runs.
RUNS = 5


def microseconds(call: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """The median time a call, over runs of calls that are queued back to back.

    Queueing hides the host's share, unless that is longer than the device's. Gaps between
    kernels count.
    """

    def run(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls

    run(2)
    calls = max(3, round(BUDGET_SECONDS / run(3)))
    return statistics.median(run(calls) for _ in range(RUNS)) * 1e6


def kernel_microseconds(fn: Callable[..., Any], *args: Any) -> list[tuple[str, float]]:
    """The device time of each kernel that one call launches."""
    from jax.experimental.mosaic.gpu import profiler

    _, kernels = profiler.measure(fn, aggregate=False)(*args)
    return [(name, milliseconds * 1e3) for name, milliseconds in kernels]


def peak_bytes(program: jax.stages.Compiled) -> int:
    """All that XLA holds for one call: arguments, results and temporaries."""
    memory = program.memory_analysis()
    return memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
