"""Times jaxgpu's matmul beside XLA's `highest` on many shapes and kinds of data, to find cliffs.

A problem with a transposed operand, such as a.T @ a, runs as `jaxgpu.einsum` with
implementation="cuda", so that the operand reaches the kernels without a copy. Every other one runs
as `jaxgpu.matmul`. A time is the sum of a call's kernels, and XLA is timed once for each shape.
A sample of each result is checked, and the exit status is 1 if any is wrong or any problem fails.
"""

import argparse
import collections
import concurrent.futures
import csv
import functools
import importlib.util
import math
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpu
import sweep_cases
import timing
from sweep_cases import Case, Problem

CALLS = 3
THREADS = min(os.cpu_count() or 1, 16)  # Also the number of cases whose data is held at once.
TRANSPOSED_IMPLEMENTATION = "cuda"
WORST_SHOWN = 15

Product = Callable[[jax.Array, jax.Array], jax.Array]


class Programs(NamedTuple):
    ours: jax.stages.Compiled
    xla: jax.stages.Compiled
    sample: jax.stages.Compiled  # Takes from a result the values that are checked.
    explanation: str


class Row(NamedTuple):
    name: str
    group: str
    batch: int
    m: int
    n: int
    k: int
    layout: str
    dtype: str
    data: str
    jaxgpu_us: float = math.nan
    xla_us: float = math.nan
    error_over_bound: float = math.nan
    explain: str = ""
    kernels: str = ""
    failure: str = ""

    @property
    def speedup(self) -> float:
        return self.xla_us / self.jaxgpu_us


def contenders(problem: Problem) -> tuple[Product, Product]:
    """Ours and XLA's."""
    ours, xla = jaxgpu.matmul, jnp.matmul
    if problem.layout != "mk,kn":
        options = {"implementation": TRANSPOSED_IMPLEMENTATION}
        ours = functools.partial(jaxgpu.einsum, problem.subscripts, **options)
        xla = functools.partial(jnp.einsum, problem.subscripts)
    return functools.partial(ours, precision="highest"), functools.partial(xla, precision="highest")


def specs(problem: Problem) -> list[jax.ShapeDtypeStruct]:
    """Of a, b and the result."""
    return [jax.ShapeDtypeStruct(shape, jnp.dtype(problem.dtype)) for shape in problem.shapes]


def compile_problem(problem: Problem) -> Programs:
    def sample(c: jax.Array) -> jax.Array:
        return c.reshape(problem[:3])[np.ix_(*sweep_cases.sample(problem))]

    (ours, xla), (a, b, c) = contenders(problem), specs(problem)
    program = jax.jit(ours).lower(a, b).compile()
    # A kernel is compiled when it first runs.
    jax.block_until_ready(program(*(np.zeros(x.shape, x.dtype) for x in (a, b))))
    lines = (line.rpartition(" at ")[0] for line in jaxgpu.explain(ours, a, b))
    others = jax.jit(xla).lower(a, b).compile(), jax.jit(sample).lower(c).compile()
    return Programs(program, *others, " / ".join(lines))


def compile_all(problems: Iterable[Problem]) -> dict[Problem, Future[Programs]]:
    """It returns when all are done. One that failed raises when its result is asked for."""
    with concurrent.futures.ThreadPoolExecutor(THREADS) as threads:
        return {p: threads.submit(compile_problem, p) for p in dict.fromkeys(problems)}


def with_data(cases: Iterable[Case]) -> Iterator[tuple[Case, Future[tuple[np.ndarray, ...]]]]:
    """Each case with its (a, b, exact, bound), which threads make a few cases ahead."""

    def make(case: Case) -> tuple[np.ndarray, ...]:
        a, b = sweep_cases.operands(case)
        return a, b, *sweep_cases.oracle(case.problem, a, b)

    with concurrent.futures.ThreadPoolExecutor(THREADS) as threads:
        ahead = collections.deque()
        for case in cases:
            ahead.append((case, threads.submit(make, case)))
            if len(ahead) > THREADS:
                yield ahead.popleft()
        yield from ahead


def short_name(kernel: str) -> str:
    """Without its return type, namespaces, template arguments and parameters."""
    if kernel.startswith("_Z"):  # Mangled: each part of the name follows its length.
        rest = kernel.lstrip("_ZNL")
        while length := re.match(r"\d+", rest):
            end = length.end() + int(length[0])
            kernel, rest = rest[length.end() : end], rest[end:]
    kernel = kernel.replace("(anonymous namespace)::", "").removeprefix("void ")
    return re.split(r"[<(]", kernel)[0].rpartition("::")[2][:60]


def measure(cases: Sequence[Case], compiled: dict[Problem, Future[Programs]]) -> Iterator[Row]:
    """Only the calling thread uses the GPU, so that nothing disturbs the profiler."""
    xla_times: dict[Problem, float] = {}

    def complete(row: Row, problem: Problem, data: tuple[np.ndarray, ...]) -> Row:
        programs, (a, b, exact, bound) = compiled[problem].result(), data
        x = jax.device_put(a)
        y = x if b is a else jax.device_put(b)
        actual = np.asarray(programs.sample(programs.ours(x, y)))
        kernels = timing.kernels(programs.ours, x, y, calls=CALLS)
        if problem not in xla_times:
            xla_times[problem] = timing.on_the_device(programs.xla, x, y, calls=CALLS)
        error = sweep_cases.error_over_bound(actual, exact, bound)
        return row._replace(
            jaxgpu_us=round(sum(us for _, us in kernels), 2),
            xla_us=round(xla_times[problem], 2),
            error_over_bound=float(f"{error:.3g}"),
            explain=programs.explanation,
            kernels="; ".join(f"{short_name(name)} {us:.1f}" for name, us in kernels),
            failure="" if error <= 1 else f"wrong, by {error:.3g} times the bound",
        )

    for case, data in with_data(cases):
        row = Row(case.name, case.group, *case.problem, case.data)
        try:
            row = complete(row, case.problem, data.result())
        except Exception as error:
            row = row._replace(failure=" ".join(f"{type(error).__name__}: {error}".split()))
        if row.failure:
            print(f"FAILED: {row.name}, {row.data}: {row.failure}", file=sys.stderr, flush=True)
        yield row


def write_csv(rows: Iterable[Row], path: Path) -> Iterator[Row]:
    """Passes each row on once it is written, so that an interrupted sweep keeps what it has."""
    with path.open("w", newline="", buffering=1) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(Row._fields)
        for row in rows:
            writer.writerow(row)
            yield row


def read_csv(path: Path) -> list[Row]:
    with path.open(newline="") as file:
        types = Row.__annotations__.items()
        return [Row(*(kind(row[name]) for name, kind in types)) for row in csv.DictReader(file)]


def report(rows: Sequence[Row]) -> None:
    timed = shown = [row for row in rows if row.speedup > 0]
    if any(row.group in sweep_cases.FAMILIES for row in rows):
        shown = sorted(timed, key=lambda row: row.speedup)[:WORST_SHOWN]
    print("| work | data | jaxgpu, µs | XLA, µs | speed-up | error / bound |")
    print("| --- | --- |" + " ---: |" * 4)
    for row in shown:
        times = f"{row.jaxgpu_us:.1f} | {row.xla_us:.1f} | {row.speedup:.3g}"
        print(f"| {row.name} | {row.data} | {times} | {row.error_over_bound:.2g} |")
    for field in "group", "data":
        print(f"\n| {field} | cases | geometric mean | least |\n| --- | ---: | ---: | ---: |")
        for value in dict.fromkeys(getattr(row, field) for row in timed):
            own = [row.speedup for row in timed if getattr(row, field) == value]
            mean = statistics.geometric_mean(own)
            print(f"| {value} | {len(own)} | {mean:.3g} | {min(own):.3g} |")
    print(f"\n{sum(bool(row.failure) for row in rows)} of {len(rows)} cases were wrong or failed.")


def plot(rows: Sequence[Row], path: Path) -> None:
    """A panel for each kind of data, and a colour for each group."""
    from matplotlib.figure import Figure

    rows = [row for row in rows if not row.failure]
    kinds, groups = (list(dict.fromkeys(getattr(r, f) for r in rows)) for f in ("data", "group"))
    figure = Figure(figsize=(max(3 * len(kinds), 6), 3.8), layout="constrained")
    panels = figure.subplots(1, len(kinds), sharex=True, sharey=True, squeeze=False)[0]
    for axes, kind in zip(panels, kinds, strict=True):
        for group, marker in zip(groups, "osD^v<>ph", strict=False):
            own = [row for row in rows if (row.data, row.group) == (kind, group)]
            points = [row.xla_us for row in own], [row.speedup for row in own]
            axes.scatter(*points, s=14, marker=marker, alpha=0.75, linewidths=0, label=group)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=kind, xscale="log", yscale="log", xlabel="XLA's time, µs")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("speed-up over XLA's highest")
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(groups), frameon=False)
    figure.savefig(path, dpi=110)


def run(cases: Sequence[Case], csv_path: Path | None = None) -> list[Row]:
    start = time.monotonic()
    compiled = compile_all(case.problem for case in cases)
    middle, measured = time.monotonic(), measure(cases, compiled)
    rows = list(write_csv(measured, csv_path) if csv_path else measured)
    seconds = f"{middle - start:.0f} s to compile, {time.monotonic() - middle:.0f} s to measure"
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; {seconds}\n")
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--named", action="store_true", help="time the known hard shapes and data")
    add("--random", type=int, metavar="N", help="time N seeded shapes, on each kind of data")
    add("--from-csv", type=Path, nargs="+", metavar="PATH", help="show saved rows; needs no GPU")
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--dtype", choices=("float32", "bfloat16", "float16", "complex64"), default="float32")
    add("--only", metavar="REGEX", default="", help="choose cases by 'group, name, data'")
    add("--csv", type=Path, metavar="PATH", help="write every row here")
    add("--plot", type=Path, metavar="PATH", help="draw speed-up against XLA's time here")
    options = parser.parse_args()
    if options.plot and not importlib.util.find_spec("matplotlib"):
        parser.error("--plot needs matplotlib. Or write --csv, and plot elsewhere with --from-csv")
    if options.csv and options.from_csv:
        parser.error("--csv cannot go with --from-csv")
    for path in filter(None, (options.csv, options.plot)):
        if not path.parent.is_dir():
            parser.error(f"cannot write {path}: its folder does not exist")

    def is_chosen(x: Case | Row) -> bool:
        return bool(re.search(options.only, f"{x.group}, {x.name}, {x.data}"))

    if options.from_csv:
        rows = [row for path in options.from_csv for row in read_csv(path) if is_chosen(row)]
    else:
        timing.parse_on_a_gpu(parser)
        cases = sweep_cases.named(options.dtype)
        if not options.named:
            cases = sweep_cases.at_random(options.random, options.seed, options.dtype)
        rows = run(list(filter(is_chosen, cases)), options.csv)
    report(rows)
    if options.plot and not all(row.failure for row in rows):
        plot(rows, options.plot)
    return int(any(row.failure for row in rows))


if __name__ == "__main__":
    sys.exit(main())
