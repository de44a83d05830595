"""Times work that is queued on a device."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

# XLA's options for a program that should compile quickly.
UNTUNED: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def by_the_clock(
    call: Callable[[], Any],
    wait: Callable[[Any], Any] = jax.block_until_ready,
    *,
    runs: int = 5,
    run_seconds: float = 0.02,
) -> float:
    """Microseconds a call: the median over runs of calls that are queued back to back."""

    def run(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls

    run(1)
    calls = max(3, round(run_seconds / run(3)))
    return statistics.median(run(calls) for _ in range(runs)) * 1e6
