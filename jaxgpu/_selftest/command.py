"""compare every op with its reference on this GPU, and time it beside plain JAX"""

import argparse
import collections
import os
import re
import sys
import textwrap
from collections.abc import Sequence
from concurrent import futures

import jax

from jaxgpu import _cards, _info
from jaxgpu._selftest import loops, measure, products, recurrent, tokens
from jaxgpu._selftest.case import Case, Setting

_MOST_THREADS = 6  # XLA tunes its products while it compiles, and that takes the GPU's memory.
_HOST_BOUND_MICROSECONDS = 100  # Below this, the clock may be measuring JAX's dispatch.
_LEGEND = f"""\
Each case computes an op's results and all its gradients. The error is the relative Frobenius error
against float64, of whichever array is nearest to its limit. Times are in microseconds, and ~ marks
a speed-up where one is under {_HOST_BOUND_MICROSECONDS}, so that JAX's dispatch may be much of it.\
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--only",
        type=_pattern,
        default="",
        metavar="REGEX",
        help="run only the cases with a match in their names, such as 'lstm|gru' or highest",
    )


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def every_case(setting: Setting) -> list[Case]:
    return [
        case for family in (recurrent, loops, products, tokens) for case in family.cases(setting)
    ]


def main(options: argparse.Namespace) -> int:
    cases = every_case(Setting())
    chosen = [case for case in cases if options.only.search(case.name)]
    if not chosen:
        names = "".join(f"\n  {case.name}" for case in cases)
        return _refuse(f"--only {options.only.pattern!r} matches none of the cases:{names}", 2)

    is_usable = _info.main() == 0
    if not _has_a_gpu():
        return _refuse("JAX finds no NVIDIA GPU, so nothing was checked.", 1)
    if not is_usable:
        return _refuse("the kernels cannot run, for the reason above, so nothing was checked.", 1)
    return run(chosen)


def _refuse(message: str, status: int) -> int:
    sys.stdout.flush()
    print(f"check: {message}", file=sys.stderr)
    return status


def _has_a_gpu() -> bool:
    try:
        return _cards.is_nvidia(jax.local_devices()[0])
    except RuntimeError:  # JAX cannot start, and the header has said why.
        return False


def run(cases: Sequence[Case]) -> int:
    """Prints the table. The status is 1 if any case is wrong or fails."""
    print(f"\n{_LEGEND}\n\nCompiling the cases...\n", flush=True)
    compiled = _compile(cases)

    width = max(len(case.name) for case in cases)
    headings = "what runs", "error", "limit", "jaxgpu", "plain JAX", "speed-up", "result"
    print(f"{'case':<{width}}  {_columns(*headings)}", flush=True)
    verdicts: collections.Counter[str] = collections.Counter()
    for case, programs in zip(cases, compiled, strict=True):
        try:
            verdict, row = _judge(measure.measure(case, programs.result()))
        except Exception as error:
            message = textwrap.indent(f"{type(error).__name__}: {error}".strip(), "    ")
            verdict, row = "FAILED", f"{_columns(*'-' * 6, 'FAILED')}\n{message}"
        verdicts[verdict] += 1
        print(f"{case.name:<{width}}  {row}", flush=True)

    print(f"\n{verdicts['ok']} ok, {verdicts['WRONG']} wrong, {verdicts['FAILED']} failed.")
    if verdicts["FAILED"] > 1:
        print("One CUDA error can fail every later case. Use --only to run a case alone.")
    return 0 if verdicts["ok"] == len(cases) else 1


def _compile(cases: Sequence[Case]) -> list[futures.Future[measure.Programs]]:
    """Compiles all cases and waits, since a compilation would disturb the other cases' times."""
    threads = futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS))
    try:
        compiled = [threads.submit(measure.compile_case, case) for case in cases]
        futures.wait(compiled)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)  # After Ctrl-C, start no more.
    return compiled


def _judge(measurement: measure.Measurement) -> tuple[str, str]:
    """The verdict, and the row without its name. Each wrong array adds a line."""
    worst = max(measurement.errors, key=lambda e: e.share_of_limit)
    wrong = [e for e in measurement.errors if e.is_wrong]
    verdict = "WRONG" if wrong else "ok"
    ours, plain = measurement.our_microseconds, measurement.plain_microseconds
    doubt = "~" if min(ours, plain) < _HOST_BOUND_MICROSECONDS else ""
    row = _columns(
        measurement.kernels,
        _two_digits(worst.error),
        _two_digits(worst.limit),
        f"{ours:.0f}",
        f"{plain:.0f}",
        f"{doubt}{plain / ours:.2f}",
        verdict,
    )
    for array, error, limit in wrong:
        row += f"\n    {array} has an error of {error:.2e}, and its limit is {_two_digits(limit)}"
    return verdict, row


def _two_digits(value: float) -> str:
    return f"{value:.1e}" if value else "0"


def _columns(*cells: str) -> str:
    return "{:<20}  {:>7}  {:>7}  {:>7}  {:>9}  {:>8}  {}".format(*cells)
