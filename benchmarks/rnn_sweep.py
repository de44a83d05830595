"""Times a float16 LSTM beside cuDNN over a grid of widths and batches, and plots the speed-up."""

import argparse
import concurrent.futures
import functools
import itertools
import os
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np

import jaxgpu
import rnn_contenders as contenders
import timing
from jaxgpu._timing import UNTUNED
from rnn_contenders import Workload

WIDTHS = (16, 32, 64, 128, 256, 512, 640, 1024, 1536, 2048, 2816)
BATCHES = (1, 16, 64, 512, 2048)
MODES = ("forward", "training")

BRIEFLY = {"runs": 3, "run_seconds": 0.003}


def workload(hidden: int, batch: int) -> Workload:
    """Small layers take more steps, so that dispatch does not count."""
    steps = np.clip(2**23 // (hidden * max(batch, 64)), 32, 1024)
    return Workload("lstm", 1, int(steps), batch, hidden, hidden)


def shapes(w: Workload) -> Any:
    def array(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, np.float16)

    tokens, matrix, bias = (
        array(w.steps, w.batch, w.hidden),
        array(w.hidden, 4 * w.hidden),
        array(4 * w.hidden),
    )
    return tokens, [jaxgpu.RNNWeights(matrix, matrix, bias, bias)], tokens


def compile_program(hidden: int, batch: int, mode: str) -> jax.stages.Compiled:
    program = contenders.jax_program(contenders.jaxgpu_layer, "lstm", mode == "training")
    # Tuning XLA's products for every shape would take minutes. Going without costs only jaxgpu.
    return program.lower(*shapes(workload(hidden, batch))).compile(UNTUNED)


def speedup(program: jax.stages.Compiled, w: Workload, train: bool) -> float:
    import torch

    def draw(array: jax.ShapeDtypeStruct) -> torch.Tensor:
        bound = 1 if array.ndim == 3 else w.hidden**-0.5
        return torch.empty(array.shape, dtype=torch.float16, device="cuda").uniform_(-bound, bound)

    data = jax.tree.map(draw, shapes(w))
    torch.cuda.synchronize()
    ours = functools.partial(program, *jax.tree.map(jax.dlpack.from_dlpack, data))
    theirs, (y, _) = contenders.time_cudnn(w, data, train, **BRIEFLY)
    difference = (torch.from_dlpack(ours()[0].block_until_ready()) - y).abs().max()
    if not difference < 1e-2:
        raise SystemExit(f"cuDNN and jaxgpu differ by {difference:.1e} on {w}")
    return theirs / timing.by_the_clock(ours, **BRIEFLY)


def plot(speedups: np.ndarray, title: str, path: Path) -> None:
    """`speedups` is [width, batch, mode]."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    for axes, mode, grid in zip(figure.subplots(1, 2), MODES, speedups.T, strict=True):
        axes.imshow(np.log2(grid), cmap="RdBu", vmin=-4, vmax=4, origin="lower", aspect="auto")
        for (row, column), value in np.ndenumerate(grid):
            colour = "white" if value > 6 else "black"
            axes.text(column, row, f"{value:.1f}", ha="center", va="center", color=colour)
        axes.set_xticks(range(len(WIDTHS)), map(str, WIDTHS))
        axes.set_yticks(range(len(BATCHES)), map(str, BATCHES))
        axes.set(xlabel="H", ylabel="B", title=mode)
    figure.suptitle(title)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="needs matplotlib")
    options = timing.parse_on_a_gpu(parser)

    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        cases = itertools.product(WIDTHS, BATCHES, MODES)
        compiled = {case: pool.submit(compile_program, *case) for case in cases}

    print("H,B,mode,speedup")
    speedups = []
    for (hidden, batch, mode), program in compiled.items():
        speedups.append(speedup(program.result(), workload(hidden, batch), mode == "training"))
        print(f"{hidden},{batch},{mode},{speedups[-1]:.2f}", flush=True)
    if options.plot:
        title = f"Speed-up of a float16 LSTM over cuDNN, {jax.devices()[0].device_kind}"
        plot(np.reshape(speedups, (len(WIDTHS), len(BATCHES), -1)), title, options.plot)


if __name__ == "__main__":
    main()
