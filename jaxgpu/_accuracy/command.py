"""measure the error and speed of each matmul precision mode as K grows"""

import argparse
import csv
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax

from jaxgpu._accuracy import operands, study
from jaxgpu._accuracy.operands import InputError, Matrix
from jaxgpu._precision import MODES

_GPU_SIZE, _CPU_SIZE = 1024, 96
_DEPTHS = [2**power for power in range(2, 17)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--distribution", choices=operands.DISTRIBUTIONS, help="default: uniform, on [-1, 1]")
    add("--dtype", choices=operands.DTYPES, help="of the random operands (default: float32)")
    add("--size", type=_positive, help=f"M and N (default: {_GPU_SIZE}, or {_CPU_SIZE} on a CPU)")
    add("--k", type=_positive, nargs="+", help="default: powers of two from 4 to 65536")
    add(
        "--operands",
        type=Path,
        nargs=2,
        metavar=("A.npy", "B.npy"),
        help="your own [M, K] and [K, N] matrices instead, taken as float32 or complex64",
    )
    add("--modes", type=str.lower, choices=MODES, nargs="+", default=MODES, help="default: all")
    add("--csv", type=Path, metavar="FILE", help="write the figures here")
    add("--plot", type=Path, metavar="FILE", help="draw them here, as .png, .svg or .pdf")


def _positive(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 2**28:
        raise argparse.ArgumentTypeError(f"must be an integer from 1 to 2^28, got {text!r}")
    return int(text)


def main(options: argparse.Namespace) -> int:
    try:
        _run(options)
    except (InputError, OSError, MemoryError) as error:
        print(f"accuracy: {error}", file=sys.stderr)
        return 1
    return 0


def _run(options: argparse.Namespace) -> None:
    _check_outputs(options)
    data, dtype, pairs = _operands(options)
    oracle = study.oracle_dtype(dtype)
    title = f"{data}, on {jax.devices()[0].device_kind}"
    modes = list(dict.fromkeys(options.modes))

    print(f"{title}\nRelative Frobenius error against {oracle}, and TFLOP/s with dispatch\n")
    print(f"{'K':>7}" + "".join(f"{mode:>17}" for mode in modes))
    measurements = []
    for a, b in pairs:
        row = study.measure(a, b, modes)
        cells = (f"{m.relative_error:.2e} {_three_digits(m.tflops):>6}" for m in row)
        print(f"{len(b):>7}" + "".join(f"{cell:>17}" for cell in cells), flush=True)
        measurements += row
        if options.csv:  # After each row, so that an interrupted study keeps what it has.
            _write_csv(measurements, options.csv)
    if options.plot:
        from jaxgpu._accuracy import plot

        plot.save(measurements, title, oracle, options.plot)


def _three_digits(value: float) -> str:
    return f"{value:.3g}" if value >= 0.1 else f"{value:.3f}"


def _operands(options: argparse.Namespace) -> tuple[str, str, Iterator[tuple[Matrix, Matrix]]]:
    """A description of the operands, their dtype, and the pairs of them."""
    if options.operands:
        if options.distribution or options.dtype or options.size or options.k:
            raise InputError("--operands cannot go with --distribution, --dtype, --size or --k")
        a, b = operands.load(*options.operands)
        a_name, b_name = (path.name for path in options.operands)
        return f"{a_name} {a.shape} @ {b_name} {b.shape}", a.dtype.name, iter([(a, b)])
    distribution, dtype = options.distribution or "uniform", options.dtype or "float32"
    size = options.size or (_CPU_SIZE if jax.default_backend() == "cpu" else _GPU_SIZE)
    depths = sorted(set(options.k or _DEPTHS))
    pairs = (operands.draw(distribution, size, size, k, dtype=dtype) for k in depths)
    kind = distribution if dtype == "float32" else f"{distribution} {dtype}"
    return f"{kind} data, M = N = {size}", dtype, pairs


def _check_outputs(options: argparse.Namespace) -> None:
    """Checks the output paths up front, so that no study is wasted and no input overwritten."""
    taken = [path.resolve() for path in options.operands or ()]
    for path in filter(None, (options.csv, options.plot)):
        if path.is_dir() or not path.parent.is_dir():
            raise InputError(f"cannot write {path}: it is a folder, or its folder does not exist")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InputError(f"cannot write {path}: permission denied")
        if path.resolve() in taken:
            raise InputError(f"{path} is named twice, and would be overwritten")
        taken.append(path.resolve())
    if options.plot:
        try:
            from jaxgpu._accuracy import plot
        except ImportError:
            raise InputError("--plot needs matplotlib: pip install matplotlib") from None
        if options.plot.suffix[1:].lower() not in plot.FORMATS:
            raise InputError(f"--plot must end in .png, .jpg, .svg or .pdf, got {options.plot}")


def _write_csv(measurements: Sequence[study.Measurement], path: Path) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(study.Measurement._fields)
        for row in measurements:
            writer.writerow(f"{x:.4g}" if isinstance(x, float) else x for x in row)
