"""Times jaxgpu's recurrent layers where libraries tend to do worst, in one run on one GPU."""

import argparse
import concurrent.futures
import functools
import os
from typing import Any, NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np

import rnn_contenders as contenders
import timing
from rnn import WORKLOADS
from rnn_contenders import Workload


class Case(NamedTuple):
    name: str
    peer: str
    ours: Any
    theirs: Any
    arguments: Any


def beside_the_scan(name: str, workload: Workload, seeds: int | None = None) -> Case:
    """Training in float16."""
    data = workload.data("float16")
    layers = contenders.jaxgpu_layer, contenders.scan_layer
    programs = [contenders.jax_program(layer, workload.cell, train=True) for layer in layers]
    if seeds:
        programs = list(map(jax.vmap, programs))
        data = jax.tree.map(lambda a: np.stack([a] * seeds), data)
    return Case(name, "the scan", *programs, data)


def with_masks(name: str, halved: bool = False) -> Case:
    """Training in float16. Unless they are halved, lengths are full and no work can be skipped."""
    workload = WORKLOADS[name]
    resets = np.random.default_rng(0).random((workload.steps, workload.batch)) < 0.02
    lengths = np.full(workload.batch, workload.steps // (1 + halved), np.int32)
    masks = {"lengths": lengths, "resets": resets}

    def train(masked: bool, x: jax.Array, weights: Any, d_y: jax.Array, masks: Any) -> Any:
        layer = functools.partial(contenders.jaxgpu_layer, **masks if masked else {})
        return contenders.jax_program(layer, workload.cell, train=True)(x, weights, d_y)

    programs = (functools.partial(train, masked) for masked in (True, False))
    arguments = *workload.data("float16"), masks
    title = f"{name}, {'lengths of T / 2' if halved else 'lengths and resets'}"
    return Case(title, "no masks", *programs, arguments)


def ten_times_as_long(name: str, workload: Workload) -> Case:
    """Training in float16. If time is linear in T, the speed-up is a tenth."""
    program = contenders.jax_program(contenders.jaxgpu_layer, workload.cell, train=True)
    both = [workload._replace(steps=n * workload.steps).data("float16") for n in (10, 1)]
    programs = (lambda *both, i=i: program(*both[i]) for i in range(2))
    return Case(f"{name}, T = {10 * workload.steps}", f"T = {workload.steps}", *programs, both)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true", help="list jaxgpu's kernels' times too")
    options = timing.parse_on_a_gpu(parser)

    cases = [
        *map(with_masks, ("rl-policy", "hydrology", "rnnt")),
        with_masks("hydrology", halved=True),
        ten_times_as_long("amp-model", WORKLOADS["amp-model"]._replace(steps=20_000)),
        ten_times_as_long("rl-policy", WORKLOADS["rl-policy"]),
        beside_the_scan("rl-policy, `vmap` over 64 seeds", WORKLOADS["rl-policy"], seeds=64),
        beside_the_scan("LSTM of 1024, T = 64, B = 512", Workload("lstm", 1, 64, 512, 1024, 1024)),
        beside_the_scan("GRU of 2816, T = 64, B = 32", Workload("gru", 1, 64, 32, 2816, 2816)),
    ]

    def compiled(fn: Any, arguments: Any) -> jax.stages.Compiled:
        return jax.jit(fn).lower(*arguments).compile()

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [
            [pool.submit(compiled, fn, c.arguments) for fn in (c.ours, c.theirs)] for c in cases
        ]

    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; microseconds\n")
    print(
        "| case | beside | jaxgpu | that | speed-up | MB | that's MB |\n| --- | --- |"
        + " ---: |" * 5
    )
    for case, pair in zip(cases, jobs, strict=True):
        arguments = jax.device_put(case.arguments)
        ours, theirs = (timing.microseconds(job.result(), *arguments) for job in pair)
        cells = [case.name, case.peer, f"{ours:.0f}", f"{theirs:.0f}", f"{theirs / ours:.2f}"]
        cells += [f"{timing.peak_bytes(job.result()) / 1e6:.0f}" for job in pair]
        print("| " + " | ".join(cells) + " |", flush=True)
        if options.profile:
            timing.print_profile(pair[0].result(), *arguments)


if __name__ == "__main__":
    main()
