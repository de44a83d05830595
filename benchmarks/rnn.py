"""Times jaxgpu's recurrent layers beside cuDNN and a tuned lax.scan, in one run on one GPU."""

import argparse
import concurrent.futures
import functools
import itertools
import os
import statistics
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
OURS = {
    "jaxgpu": contenders.jaxgpu_layer,
    "portable": functools.partial(contenders.jaxgpu_layer, implementation="portable"),
}
JAX_LAYERS = OURS | {"scan": contenders.scan_layer}
AGREEMENT = 1e-2  # A contender further than this from jaxgpu's y computes some other layer.


@functools.cache
def data(name: str, dtype: str) -> Any:
    return WORKLOADS[name].data(dtype)


def compile_program(name: str, dtype: str, mode: str, contender: str) -> jax.stages.Compiled:
    program = contenders.jax_program(JAX_LAYERS[contender], WORKLOADS[name].cell, mode == "train")
    return program.lower(*data(name, dtype)).compile()


def measure(case: tuple[str, str, str], programs: dict[str, Any], cudnn: bool) -> dict[str, float]:
    name, dtype, mode = case
    arguments = jax.device_put(data(name, dtype))
    outputs = {name: program(*arguments)[0] for name, program in programs.items()}
    times = {name: timing.microseconds(program, *arguments) for name, program in programs.items()}
    if cudnn:
        times["cudnn"], (y, _) = contenders.time_cudnn(
            WORKLOADS[name], data(name, dtype), mode == "train"
        )
        outputs["cudnn"] = y.cpu()

    first = next(iter(outputs))
    ours = np.asarray(outputs.pop(first), np.float64)
    for contender, y in outputs.items():
        difference = relative_error(y, ours)
        if not difference < AGREEMENT:
            raise SystemExit(f"{contender} and {first} differ by {difference:.1e} on {case}")
    return times


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for option, choices in {
        "--workloads": list(WORKLOADS),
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
                for group in "H <= 512" if WORKLOADS[case[0]].hidden <= 512 else "H > 512", "all":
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
