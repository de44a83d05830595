"""Times precision="highest" beside cuDNN with TF32 off, and holds both to float64."""

import argparse
import concurrent.futures
import functools
import itertools
import os
import statistics
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
import torch

import rnn_contenders as contenders
import timing
from rnn import WORKLOADS, data

NAMES = [name for name, workload in WORKLOADS.items() if workload.hidden <= 512]


def compile_program(name: str, train: bool) -> jax.stages.Compiled:
    layer = functools.partial(contenders.jaxgpu_layer, precision="highest")
    program = contenders.jax_program(layer, WORKLOADS[name].cell, train)
    return program.lower(*data(name, "float32")).compile()


def worst_error(actual: list[torch.Tensor], exact: list[torch.Tensor]) -> float:
    """The largest relative Frobenius error among y and the gradients."""
    errors = [(a.double() - b).norm() / b.norm() for a, b in zip(actual, exact, strict=True)]
    return float(torch.stack(errors).max())


def as_pytorchs(results: Any) -> list[torch.Tensor]:
    tensors = map(torch.from_dlpack, jax.tree.leaves(jax.block_until_ready(results)))
    return [tensor.T if tensor.ndim == 2 else tensor for tensor in tensors]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true", help="list jaxgpu's kernels' times too")
    options = timing.parse_on_a_gpu(parser)

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        cases = itertools.product(NAMES, (False, True))
        compiled = {case: pool.submit(compile_program, *case) for case in cases}

    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; microseconds\n")
    print("| workload | forward | training | error | cuDNN's |\n| --- |" + " ---: |" * 4)
    speedups: dict[bool, list[float]] = {False: [], True: []}
    for name in NAMES:
        workload, given = WORKLOADS[name], data(name, "float32")
        arguments, cells = jax.device_put(given), []
        for train, values in speedups.items():
            program = compiled[name, train].result()
            ours = timing.microseconds(program, *arguments)
            theirs, (y, gradients) = contenders.time_cudnn(workload, given, train, tf32=False)
            values.append(theirs / ours)
            cells.append(f"{ours:.0f} / {theirs:.0f} = **{theirs / ours:.2f}**")

        in_float64 = jax.tree.map(lambda a: a.astype(np.float64), given)
        exact = jax.tree.leaves(contenders.cudnn_call(workload, in_float64, train=True)())
        for results in as_pytorchs(program(*arguments)), [y, *gradients]:
            cells.append(f"{worst_error(results, exact):.1e}")
        print("| " + " | ".join([name, *cells]) + " |", flush=True)
        if options.profile:
            timing.print_profile(program, *arguments)

    means = [f"**{statistics.geometric_mean(values):.2f}**" for values in speedups.values()]
    print("| " + " | ".join(["geometric mean", *means]) + " | | |")


if __name__ == "__main__":
    main()
