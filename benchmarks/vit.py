"""Images a second of the ViT example's model, beside the same code on plain JAX's ops."""

import argparse
import concurrent.futures
import functools
import os
import statistics
import sys
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
sys.path.append(str(Path(__file__).resolve().parent.parent / "examples"))

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

import jaxgpu
import timing
import vit_checkpoint
import vit_model
from vit_config import Config, ModelError, Preprocessing
from vit_model import Affine, Block, Linear, Weights

# How far apart the contenders' features may be, relative to each image's own.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2}

# The card is limited by power, so the two take turns, each long enough to reach a steady state.
TURNS, TURN_SECONDS = 3, 0.2

VIT_B16 = Config(
    "vit",
    width=768,
    mlp_width=3072,
    layers=12,
    heads=12,
    eps=1e-12,
    qkv_bias=True,
    patch=(16, 16),
    trained_size=(224, 224),
    preprocessing=Preprocessing((224, 224), 2, (224, 224), 1 / 255, (0.5,) * 3, (0.5,) * 3),
)


class PlainJax:
    """The five jaxgpu functions that the model calls, as XLA does them at the same accuracy."""

    @staticmethod
    def prepare(w: jax.Array, precision: str) -> jax.Array:
        return w

    @staticmethod
    def matmul(a: jax.Array, b: jax.Array, preferred_element_type: DTypeLike) -> jax.Array:
        return jnp.matmul(
            a, b, precision=precision_for(a), preferred_element_type=preferred_element_type
        )

    @staticmethod
    def conv2d(
        x: jax.Array,
        w: jax.Array,
        strides: tuple[int, int],
        padding: str,
        preferred_element_type: DTypeLike,
    ) -> jax.Array:
        # Widened afterwards, so that XLA is free to use cuDNN's float16 convolution.
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(
            x, w, strides, padding, dimension_numbers=layout, precision=precision_for(x)
        ).astype(preferred_element_type)

    @staticmethod
    def slice_tokens(x: jax.Array, index: slice) -> jax.Array:
        return x[:, index]

    @staticmethod
    def slice_layer_norm(
        x: jax.Array, scale: jax.Array, bias: jax.Array, index: int, eps: float
    ) -> jax.Array:
        return vit_model.layer_norm(x[:, index], Affine(scale, bias), eps)


CONTENDERS = (jaxgpu, PlainJax)


def precision_for(x: jax.Array) -> str:
    return "highest" if x.dtype == jnp.float32 else "default"


def random_weights(config: Config) -> Weights:
    rng, width = np.random.default_rng(0), config.width

    def draw(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32) * 0.02

    def block(*stack: int) -> Block:
        def linear(inputs: int, outputs: int) -> Linear:
            return Linear(draw(*stack, inputs, outputs), draw(*stack, outputs))

        return Block(
            attention_norm=Affine(1 + draw(*stack, width), draw(*stack, width)),
            query=linear(width, width),
            key_value=linear(width, 2 * width),
            attention_out=linear(width, width),
            attention_gain=1 + draw(*stack, width),
            mlp_norm=Affine(1 + draw(*stack, width), draw(*stack, width)),
            mlp_in=linear(width, config.mlp_width),
            mlp_out=linear(config.mlp_width, width),
            mlp_gain=1 + draw(*stack, width),
        )

    rows, columns = config.grid(config.preprocessing.size)
    return Weights(
        pixel_norm=Affine(np.full(3, 2 / 255, np.float32), np.full(3, -1, np.float32)),
        patches=Linear(draw(*config.patch, 3, width), draw(width)),
        cls_token=draw(width),
        positions=draw(1 + rows * columns, width),
        blocks=block(config.layers - 1),
        last_block=block(),
        final_norm=Affine(1 + draw(width), draw(width)),
    )


def build(
    config: Config, weights: Weights, pixels: jax.Array, dtype: str, ops: Any
) -> tuple[jax.stages.Compiled, Weights, jax.Array]:
    """A compiled program, followed by its arguments."""
    weights = vit_model.prepare(weights, dtype, ops)
    lowered = vit_model.features.lower(weights, pixels, heads=config.heads, eps=config.eps, ops=ops)
    return lowered.compile(), weights, pixels


def difference(actual: jax.Array, expected: jax.Array) -> float:
    """The largest relative distance between the features of an image. NaN if either has one."""
    a, b = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return float(np.max(np.linalg.norm(a - b, axis=1) / np.linalg.norm(b, axis=1)))


def microseconds(calls: list[functools.partial]) -> list[float]:
    clock = functools.partial(timing.by_the_clock, runs=1, run_seconds=TURN_SECONDS)
    turns = [[clock(call) for call in calls] for _ in range(TURNS)]
    return [statistics.median(own) for own in zip(*turns, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a name or a folder (default: ViT-B/16, random weights)")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--dtypes", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    parser.add_argument("--profile", action="store_true", help="list each kernel's time too")
    options = parser.parse_args()
    if options.batch < 1:
        parser.error(f"--batch must be positive, got {options.batch}")
    if options.profile and jax.default_backend() != "gpu":
        parser.error("--profile needs an NVIDIA GPU")

    if options.model is None:
        config, weights = VIT_B16, random_weights(VIT_B16)
    else:
        config, weights = vit_checkpoint.load(options.model)
    shape = (options.batch, *config.preprocessing.size, 3)
    pixels = np.random.default_rng(1).integers(256, size=shape, dtype=np.uint8)
    compile_one = functools.partial(build, config, *jax.device_put((weights, pixels)))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        builds = {
            dtype: [pool.submit(compile_one, dtype, ops) for ops in CONTENDERS]
            for dtype in options.dtypes
        }

    model = options.model or "ViT-B/16 with random weights"
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; {model}")
    print(f"Images a second, in batches of {options.batch} that are already on the device\n")
    print("| dtype | jaxgpu | plain JAX | speed-up | difference |")
    print("| --- |" + " ---: |" * 4)
    for dtype, futures in builds.items():
        calls = [functools.partial(*future.result()) for future in futures]
        apart = difference(*(call() for call in calls))
        if not apart <= TOLERANCES[dtype]:
            sys.exit(f"vit: in {dtype} the two differ by {apart:.1e}, over {TOLERANCES[dtype]:.0e}")
        ours, plain = (options.batch * 1e6 / time for time in microseconds(calls))
        print(f"| {dtype} | {ours:.0f} | {plain:.0f} | {ours / plain:.2f} | {apart:.1e} |")
        if options.profile:
            for ops, call in zip(CONTENDERS, calls, strict=True):
                print(f"  {ops.__name__}, microseconds a batch")
                print_totals(timing.kernels(call.func, *call.args))


def print_totals(launches: list[tuple[str, float]]) -> None:
    """By kernel, since every block launches the same ones."""
    totals = {name: sum(t for other, t in launches if other == name) for name, _ in launches}
    for name in sorted(totals, key=totals.get, reverse=True):
        print(f"    {totals[name]:8.1f}  {name[:80]}")


if __name__ == "__main__":
    try:
        main()
    except ModelError as error:
        sys.exit(f"vit: {error}")
