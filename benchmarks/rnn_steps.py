"""Times single steps in a lax.scan beside the same steps in plain JAX, in one run on one GPU.

Each input depends on the last output, as in an environment, so no work can leave the loop.
"""

import argparse
import concurrent.futures
import os
import statistics
from typing import Any, NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp

import jaxgpu
import rnn_contenders as contenders
import timing
from rnn_contenders import Workload

STEPS = 100


class Case(NamedTuple):
    cell: str
    layers: int
    batch: int
    hidden: int
    seeds: int = 0  # Under a vmap over the weights, if there are any.
    projection: int = 0

    def arguments(self, dtype: str) -> Any:
        width = self.projection or self.hidden
        sizes = STEPS, self.batch, width, self.hidden, self.layers, self.projection
        xs, layers, _ = Workload(self.cell, 1, *sizes).data(dtype)
        arguments = jax.device_put((xs, [weights for (weights,) in layers]))
        return jax.tree.map(lambda a: jnp.stack([a] * self.seeds) if self.seeds else a, arguments)

    def program(self, step: Any) -> Any:
        def run(xs: jax.Array, layers: list[jaxgpu.RNNWeights]) -> Any:
            def body(carry: Any, x: jax.Array) -> Any:
                y, states = x + carry[0], []
                for weights, state in zip(layers, carry[1], strict=True):
                    y, state = step(self.cell, y, weights, state)
                    states.append(state)
                return (y, states), None

            start = [weights.zero_state(self.batch) for weights in layers]
            return jax.lax.scan(body, (xs[0], start), xs)[0]

        return jax.jit(jax.vmap(run) if self.seeds else run)


CASES = [
    Case("gru", 1, 1, 128),
    Case("lstm", 3, 1, 512),
    Case("lstm", 2, 32, 256),
    Case("lstm", 1, 8, 1024),
    Case("gru", 2, 64, 100),
    Case("gru", 1, 1024, 128),
    Case("lstm", 2, 256, 512),
    Case("lstm", 1, 1024, 512),
    Case("gru", 1, 16, 128, seeds=64),
    Case("lstm", 2, 4, 64, seeds=64),
    Case("lstm", 1, 8, 4096, projection=512),
]


def ours(cell: str, x: jax.Array, weights: jaxgpu.RNNWeights, state: Any) -> Any:
    return getattr(jaxgpu, f"{cell}_step")(x, weights, state)


def plain(cell: str, x: jax.Array, weights: jaxgpu.RNNWeights, state: Any) -> Any:
    """Its state is float32, as ours is."""
    h, c = state if cell == "lstm" else (state, None)
    h, c = contenders.plain_step(cell, weights, contenders.project(cell, weights, x), h, c)
    h = h.astype(jnp.float32)
    return h.astype(x.dtype), jaxgpu.LSTMState(h, c) if cell == "lstm" else h


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", default=["float16", "float32"])
    parser.add_argument("--profile", action="store_true", help="add the time in kernels alone")
    options = timing.parse_on_a_gpu(parser)

    def compiled(case: Case, step: Any, arguments: Any) -> Any:
        program = case.program(step).lower(*arguments).compile()
        jax.block_until_ready(program(*arguments))
        return program

    rows = [(case, dtype, case.arguments(dtype)) for case in CASES for dtype in options.dtypes]
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [[pool.submit(compiled, c, step, a) for step in (ours, plain)] for c, _, a in rows]

    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; microseconds a step\n")
    print("| " + " | ".join([*Case._fields, "dtype", "jaxgpu", "plain", "speed-up", "runs"]) + " |")
    speedups = []
    for (case, dtype, arguments), pair in zip(rows, jobs, strict=True):
        programs = [(job.result(), *arguments) for job in pair]
        times = timing.side_by_side(programs, host_bound=0, turn_seconds=0.01)
        speedups.append(times[1] / times[0])
        route = jaxgpu.explain(case.program(ours), *arguments)[0].partition(": ")[2].split(",")[0]
        cells = [*map(str, case), dtype, *(f"{time / STEPS:.1f}" for time in times)]
        cells += [f"{speedups[-1]:.2f}", route]
        if options.profile:
            cells += [f"{timing.on_the_device(*program) / STEPS:.1f}" for program in programs]
        print("| " + " | ".join(cells) + " |", flush=True)
    print(f"\n{statistics.geometric_mean(speedups):.2f}x plain JAX, at least {min(speedups):.2f}x")


if __name__ == "__main__":
    main()
