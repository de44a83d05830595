"""Times the training of two Flax models, before and after the one line that adopts jaxgpu."""

import argparse
import concurrent.futures
import functools
import os
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

import jaxgpu
import timing
from jaxgpu._accuracy.study import relative_error

OPTIMIZER = optax.adam(1e-3)
CLASSES = 32


class Tagger(nn.Module):
    """Three bidirectional LSTM layers of 256 units, and a class for each step."""

    layer: str
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if self.layer == "jaxgpu":
            x, _ = jaxgpu.linen.LSTM(256, num_layers=3, bidirectional=True, dtype=self.dtype)(x)
        else:
            unroll = 8 if self.layer == "Flax, unrolled by 8" else 1
            for _ in range(3):
                cells = (nn.OptimizedLSTMCell(256, dtype=self.dtype) for _ in range(2))
                x = nn.Bidirectional(*(nn.RNN(cell, unroll=unroll) for cell in cells))(x)
        return nn.Dense(CLASSES, dtype=self.dtype)(x).astype(jnp.float32)


class Mlp(nn.Module):
    """Its activation is smooth, so that no rounding flips a gradient on or off."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(4):
            x = nn.gelu(nn.Dense(4096)(x))
        return nn.Dense(CLASSES)(x)


def gradient(apply: Any, variables: Any, x: jax.Array, labels: jax.Array) -> Any:
    def loss(variables: Any) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(apply(variables, x), labels).mean()

    return jax.grad(loss)(variables)


def training(model: nn.Module, apply: Any, *shape: int) -> tuple[jax.stages.Compiled, Any]:
    """One step of Adam, and its arguments."""

    def step(variables: Any, state: Any, x: jax.Array, labels: jax.Array) -> Any:
        change, state = OPTIMIZER.update(gradient(apply, variables, x, labels), state)
        return optax.apply_updates(variables, change), state

    rng = np.random.default_rng(0)
    x, labels = rng.standard_normal(shape, np.float32), rng.integers(CLASSES, size=shape[:-1])
    variables = jax.jit(model.init)(jax.random.key(0), x)
    arguments = jax.device_put((variables, jax.jit(OPTIMIZER.init)(variables), x, labels))
    return jax.jit(step).lower(*arguments).compile(), arguments


def gradient_errors(applies: dict[str, Any], variables: Any, *data: Any) -> dict[str, float]:
    """The largest relative error of any parameter's gradient, against float64."""
    with jax.enable_x64():
        wide = jax.tree.map(lambda a: a.astype(jnp.float64), (variables, data[0]))
        exact = jax.device_get(jax.jit(functools.partial(gradient, Mlp().apply))(*wide, data[1]))

    def error(apply: Any) -> float:
        actual = jax.device_get(jax.jit(functools.partial(gradient, apply))(variables, *data))
        return max(jax.tree.leaves(jax.tree.map(relative_error, actual, exact)))

    return {name: error(apply) for name, apply in applies.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true", help="list jaxgpu's kernels' times too")
    options = timing.parse_on_a_gpu(parser)

    mlp = Mlp()
    applies = {
        "with_precision": jaxgpu.with_precision(mlp.apply),
        "JAX's highest": jax.default_matmul_precision("highest")(mlp.apply),
        "JAX's default, TF32": mlp.apply,
    }
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = {
            f"BiLSTM, {dtype}": {
                layer: pool.submit(training, model, model.apply, 32, 500, 256)
                for layer in ("jaxgpu", "Flax", "Flax, unrolled by 8")
                for model in [Tagger(layer, jnp.dtype(dtype))]
            }
            for dtype in ("float32", "bfloat16")
        }
        jobs["MLP"] = {n: pool.submit(training, mlp, f, 8192, 4096) for n, f in applies.items()}
    variables, _, *data = jobs["MLP"]["with_precision"].result()[1]
    errors = gradient_errors(applies, variables, *data)

    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print("| model | with | ms a step | over jaxgpu's | gradients' error |")
    print("| --- | --- | ---: | ---: | ---: |")
    for model, contenders in jobs.items():
        programs = {name: job.result() for name, job in contenders.items()}
        times = {name: timing.microseconds(p, *args) / 1e3 for name, (p, args) in programs.items()}
        ours = next(iter(times))
        for name, time in times.items():
            error = f"{errors[name]:.1e}" if name in errors else ""
            print(f"| {model} | {name} | {time:.2f} | {time / times[ours]:.2f} | {error} |")
        if options.profile:
            timing.print_profile(programs[ours][0], *programs[ours][1])


if __name__ == "__main__":
    main()
