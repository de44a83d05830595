"""Times jaxgpu's recurrent layers beside cuDNN and a tuned lax.scan, in one run on one GPU."""

import argparse
import concurrent.futures
import functools
import itertools
import os
import statistics
import sys
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs its share.

import jax
import numpy as np

import rnn_contenders as contenders
import timing
from jaxgpu._accuracy.study import relative_error
from rnn_contenders import Workload

WORKLOADS = {  # cell, directions, T, B, D, H
    "amp-model": Workload("lstm", 1, 8192, 2, 4, 24),
    "rl-policy": Workload("gru", 1, 128, 32, 128, 128),
    "hydrology": Workload("lstm", 1, 365, 256, 32, 128),
    "dprnn": Workload("lstm", 2, 250, 520, 128, 128),
    "deepspeech": Workload("lstm", 2, 500, 32, 512, 256),
    "bsrnn": Workload("lstm", 2, 263, 164, 128, 256),
    "gru-512": Workload("gru", 1, 256, 64, 512, 512),
    "flashrnn": Workload("lstm", 1, 1024, 16, 768, 768),
    "rnnt": Workload("lstm", 1, 256, 32, 1024, 1024),
    "awd-lstm": Workload("lstm", 1, 70, 80, 400, 1150),
    "deepbench-relu": Workload("relu", 1, 50, 32, 1760, 1760),
    "deepbench-gru": Workload("gru", 1, 187, 32, 2048, 2048),
}
STACKS = {  # And then the layers.
    "deepar": Workload("lstm", 1, 192, 64, 8, 40, 3),
    "pyannote": Workload("lstm", 2, 589, 32, 60, 128, 4),
    "fullsubnet": Workload("lstm", 1, 192, 1028, 32, 384, 2),
    "encodec": Workload("lstm", 1, 750, 16, 512, 512, 2),
    "char-rnn": Workload("lstm", 1, 100, 100, 128, 512, 3),
    "ptb-medium": Workload("lstm", 1, 35, 20, 650, 650, 2),
    "demucs": Workload("lstm", 1, 250, 16, 768, 768, 2),
    "gnmt": Workload("lstm", 1, 50, 128, 1024, 1024, 4),
}
PROJECTED = {"lstmp": Workload("lstm", 1, 200, 32, 512, 2048, projection=512)}
EVERY = WORKLOADS | STACKS | PROJECTED
OURS = {
    "jaxgpu": contenders.jaxgpu_layer,
    "portable": functools.partial(contenders.jaxgpu_layer, implementation="portable"),
}
JAX_LAYERS = OURS | {"scan": contenders.scan_layer}
AGREEMENT = 1e-2  # A contender further than this from jaxgpu's y computes some other layer.


@functools.cache
def data(name: str, dtype: str) -> Any:
    return EVERY[name].data(dtype)


def compile_program(name: str, dtype: str, mode: str, contender: str) -> jax.stages.Compiled:
    program = contenders.jax_program(JAX_LAYERS[contender], EVERY[name].cell, mode == "train")
    return program.lower(*data(name, dtype)).compile()


def measure(case: tuple[str, str, str], programs: dict[str, Any], cudnn: bool) -> dict[str, float]:
    name, dtype, mode = case
    arguments = jax.device_put(data(name, dtype))
    some_steps = slice(None, None, max(EVERY[name].steps // 16, 1))
    outputs = {
        name: np.asarray(program(*arguments)[0])[some_steps] for name, program in programs.items()
    }
    times = {name: timing.microseconds(program, *arguments) for name, program in programs.items()}
    if cudnn:
        times["cudnn"], (y, _) = contenders.time_cudnn(
            EVERY[name], data(name, dtype), mode == "train"
        )
        outputs["cudnn"] = y[some_steps].cpu()

    first = next(iter(outputs))
    ours = np.asarray(outputs.pop(first), np.float64)
    differences = {contender: relative_error(y, ours) for contender, y in outputs.items()}
    for contender, difference in differences.items():
        if not difference < AGREEMENT:
            message = f"{contender} and {first} differ by {difference:.1e} on {case}"
            if contender != "cudnn" or not differences.get("scan", 1) < AGREEMENT:
                raise SystemExit(message)
            print(f"{message}, and the scan agrees with {first}", file=sys.stderr)
    return times


def groups_of(name: str) -> list[str]:
    """The means that a workload counts in."""
    if name not in WORKLOADS:
        return ["stacks" if name in STACKS else "projected"]
    return ["one layer", "H <= 512" if WORKLOADS[name].hidden <= 512 else "H > 512"]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for option, choices in {
        "--workloads": list(EVERY),
        "--dtypes": ["float16", "float32"],
        "--modes": ["forward", "train"],
        "--ours": list(OURS),
    }.items():
        parser.add_argument(option, nargs="+", choices=choices, default=choices)
    parser.add_argument("--peers", nargs="*", choices=["cudnn", "scan"], default=["cudnn", "scan"])
    parser.add_argument("--profile", action="store_true", help="list jaxgpu's kernels' times too")
    options = timing.parse_on_a_gpu(parser)
    if "cudnn" in options.peers:
        try:
            import torch
        except ImportError:
            parser.error("cuDNN is timed through PyTorch: install it, or pass --peers scan")
        print(f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
    return options


def main() -> None:
    options = parse_options()
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; times in microseconds\n")
    cases = list(itertools.product(options.workloads, options.dtypes, options.modes))
    in_jax = [name for name in JAX_LAYERS if name in (*options.ours, *options.peers)]
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        compiled = {
            case: {name: pool.submit(compile_program, *case, name) for name in in_jax}
            for case in cases
        }

    print("| workload | dtype | mode | ours | time | cuDNN | scan | speed-up | MB | scan's MB |")
    print("| --- | --- | --- | --- |" + " ---: |" * 6)
    speedups: dict[tuple[str, ...], list[float]] = {}
    for case in cases:
        programs = {name: future.result() for name, future in compiled[case].items()}
        times = measure(case, programs, "cudnn" in options.peers)
        for ours in options.ours:
            cells = [f"{times[n]:.0f}" if n in times else "" for n in (ours, "cudnn", "scan")]
            cells.append("")
            if options.peers:
                speedup = min(times[peer] for peer in options.peers) / times[ours]
                for group in groups_of(case[0]):
                    speedups.setdefault((ours, *case[1:], group), []).append(speedup)
                cells[-1] = f"{speedup:.2f}"
            sizes = (timing.peak_bytes(programs[n]) for n in (ours, "scan") if n in programs)
            cells += [f"{size / 1e6:.1f}" for size in sizes]
            print("| " + " | ".join([*case, ours, *cells]) + " |", flush=True)
            if options.profile:
                timing.print_profile(programs[ours], *jax.device_put(data(*case[:2])))

    print()
    for group, values in sorted(speedups.items()):
        mean = statistics.geometric_mean(values)
        print(f"{', '.join(group)}: {mean:.2f}x the better peer, at least {min(values):.2f}x")


if __name__ == "__main__":
    main()
