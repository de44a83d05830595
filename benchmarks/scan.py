"""Times jaxgpu.scan on cells as users write them, beside a tuned lax.scan, in one run on one GPU.

Training is the forward pass and the gradients of the input and of every weight. The error is the
largest relative one among the results, against the tuned scan's. A star marks a model in which
rounding may flip a spike or a sample, so that a large error need not be a fault.

Programs are compiled in threads, a few rows at a time, and timed while nothing compiles. "Compile"
is the seconds from tracing to the end of the first run, in which jaxgpu compiles its kernels.
Threads slow each other, so to measure it pass --jobs 1, with an empty JAXGPU_CACHE_DIR.
"""

import argparse
import concurrent.futures
import functools
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxgpu
import timing
from jaxgpu._accuracy.study import relative_error
from jaxgpu._timing import UNTUNED, by_the_clock
from scan_case import Case, Draw
from scan_cells import CELLS, STOCK
from scan_models import MODELS

CASES = {case.name: case for case in (*CELLS, *STOCK, *MODELS)}
IN_THE_MEAN = {case.name for case in CELLS} - {"mingru"}
IMPLEMENTATIONS = {"default": None, "cuda": "cuda", "portable": "portable", "jax": "jax"}
MODES = "forward", "train"

Row = tuple[str, str, str]  # The case's name, the dtype and the mode.


class Program(NamedTuple):
    compiled: jax.stages.Compiled
    arguments: Any
    results: Any
    compile_seconds: float


Programs = dict[str, concurrent.futures.Future[Program]]  # By peer or implementation.


def data(name: str, dtype: str) -> Any:
    """The model's arguments, and then the cotangent of its results if it trains."""
    case = CASES[name]
    arguments = case.data(dtype)
    results = jax.eval_shape(case.peers["scan"], *arguments) if case.trains else None
    d_y = jax.tree.map(lambda y: Draw(y.dtype).normal(*y.shape), results)
    return jax.device_put((*arguments, d_y))


def contender(case: Case, name: str) -> Callable[..., Any]:
    if name in case.peers:
        return case.peers[name]
    scan = functools.partial(jaxgpu.scan, implementation=IMPLEMENTATIONS[name])
    return functools.partial(case.model, scan)


def build(row: Row, who: str, arguments: concurrent.futures.Future[Any], quick: bool) -> Program:
    name, _, mode = row
    model, args = contender(CASES[name], who), arguments.result()

    def program(w: Any, x: Any, extras: Any, d_y: Any) -> Any:
        if mode == "forward":
            return model(w, x, extras)
        y, back = jax.vjp(lambda w, x: model(w, x, extras), w, x)
        return y, back(d_y)

    # Both of jaxgpu's contenders are treated alike, and every peer in plain JAX is autotuned.
    options = UNTUNED if quick and who in (*IMPLEMENTATIONS, "layer") else None
    start = time.perf_counter()
    compiled = jax.jit(program).lower(*args).compile(options)
    results = jax.block_until_ready(compiled(*args))
    return Program(compiled, args, results, time.perf_counter() - start)


def built(rows: list[Row], options: argparse.Namespace) -> Iterator[tuple[Row, Programs]]:
    """Each row with its programs. No thread is at work while the caller has one."""
    for first in range(0, len(rows), options.jobs):
        some = rows[first : first + options.jobs]
        with concurrent.futures.ThreadPoolExecutor(options.jobs) as pool:
            arguments = {key: pool.submit(data, *key) for key in {row[:2] for row in some}}
            programs = {
                row: {
                    who: pool.submit(build, row, who, arguments[row[:2]], options.quick)
                    for who in (*CASES[row[0]].peers, *options.implementation)
                }
                for row in some
            }
        yield from programs.items()


def microseconds(program: Program) -> float:
    """As `timing.microseconds`, in about 30 ms."""
    call = functools.partial(program.compiled, *program.arguments)
    elapsed = by_the_clock(call, runs=3, run_seconds=0.01)
    if elapsed >= timing.HOST_BOUND_MICROSECONDS:
        return elapsed
    return timing.on_the_device(program.compiled, *program.arguments)


def largest_error(actual: Any, expected: Any) -> float:
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    return float(np.max([relative_error(a, np.asarray(b, np.float64)) for a, b in pairs]))


def report(row: Row, programs: Programs, profile: bool) -> dict[str, float]:
    """Prints a line for each of our implementations, and returns the speed-up of those that ran."""
    case, speedups = CASES[row[0]], {}
    try:
        peers = {name: microseconds(programs[name].result()) for name in case.peers}
        scan, scan_time = programs["scan"].result(), peers.pop("scan")
    except Exception as error:
        print_row(*row, "a peer", failure(error))
        return {}

    for ours in (name for name in programs if name not in case.peers):
        try:
            program = programs[ours].result()
            worst = largest_error(program.results, scan.results)
            elapsed = microseconds(program)
            print_row(
                *row,
                ours,
                f"{elapsed:.0f}",
                f"{scan_time:.0f}",
                f"{scan_time / elapsed:.2f}",
                f"{worst:.1e}" + "*" * case.discrete,
                *(f"{timing.peak_bytes(each.compiled) / 1e6:.1f}" for each in (program, scan)),
                *(f"{each.compile_seconds:.1f}" for each in (program, scan)),
                ", ".join(f"{name} {t:.0f} ({t / elapsed:.2f}x)" for name, t in peers.items()),
            )
            if profile:
                timing.print_profile(program.compiled, *program.arguments)
            speedups[ours] = scan_time / elapsed
        except Exception as error:
            print_row(*row, ours, failure(error))
    return speedups


def failure(error: Exception) -> str:
    return f"failed: {type(error).__name__}: {' '.join(str(error).split())[:600]}"


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    dtypes = ["float32", "bfloat16"]
    parser.add_argument("--only", default="", metavar="REGEX", help="of " + ", ".join(CASES))
    parser.add_argument("--dtype", nargs="+", choices=[*dtypes, "float16"], default=dtypes)
    parser.add_argument("--implementation", nargs="+", choices=IMPLEMENTATIONS, default=["default"])
    parser.add_argument("--mode", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="threads that compile")
    parser.add_argument("--quick", action="store_true", help="autotune only the plain-JAX peers")
    parser.add_argument("--profile", action="store_true", help="list jaxgpu's kernels' times too")
    options = timing.parse_on_a_gpu(parser)
    try:
        options.cases = [case for name, case in CASES.items() if re.search(options.only, name)]
    except re.error as error:
        parser.error(f"--only is no regular expression: {error}")
    if not options.cases:
        parser.error(f"--only matches none of {', '.join(CASES)}")
    if options.jobs < 1:
        parser.error(f"--jobs must be at least 1, got {options.jobs}")
    return options


def main() -> None:
    options = parse_options()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; times in microseconds\n")
    rows = [
        (case.name, dtype, mode)
        for dtype in options.dtype
        for case in options.cases
        for mode in options.mode
        if mode == "forward" or case.trains
    ]
    columns = "time", "scan", "speed-up", "error", "MB", "scan's MB", "compile", "scan's compile"
    print_row("case", "dtype", "mode", "ours", *columns, "other peers")
    print_row(*["---"] * 4, *["---:"] * len(columns), "---")
    groups: dict[tuple[str, ...], list[float]] = {}
    failed = False
    for row, programs in built(rows, options):
        speedups = report(row, programs, options.profile)
        failed |= speedups.keys() != set(options.implementation)
        if row[0] in IN_THE_MEAN:
            for ours, speedup in speedups.items():
                groups.setdefault((ours, *row[1:]), []).append(speedup)

    print()
    for group, values in sorted(groups.items()):
        print(
            f"{', '.join(group)}: {statistics.geometric_mean(values):.2f}x the tuned scan, "
            f"at least {min(values):.2f}x, over {len(values)} of {len(IN_THE_MEAN)} cells"
        )
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
