"""Times conv2d, with a prepared filter, beside XLA's convolution, in one run on one GPU."""

import argparse
import functools
import os
import statistics
from typing import Any, NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxgpu
import timing
from jaxgpu._accuracy.study import relative_error

BATCH = 64


class Layer(NamedTuple):
    side: int
    channels: int
    outputs: int
    taps: int = 3
    stride: int = 1

    def __str__(self) -> str:
        shape = f"{self.side}², {self.channels} → {self.outputs}, {self.taps}²"
        return shape if self.stride == 1 else f"{shape} / {self.stride}"


LAYERS = {
    "3x3": [Layer(56, 64, 64), Layer(28, 128, 128), Layer(14, 256, 256), Layer(7, 512, 512)],
    "patches": [Layer(224, 3, 768, 16, 16)],
    "other": [Layer(28, 512, 128, 1), Layer(56, 64, 128, 3, 2), Layer(224, 3, 64, 7, 2)],
}
MODES = {  # The data's dtype, and the precision that XLA is given.
    "highest": ("float32", "highest"),
    "tf32": ("float32", "default"),
    "fp16": ("float16", "default"),
}


def by_xla(layer: Layer, precision: str, x: jax.Array, w: jax.Array) -> jax.Array:
    layout = "NHWC", "HWIO", "NHWC"
    strides = (layer.stride,) * 2
    return lax.conv_general_dilated(x, w, strides, "SAME", None, None, layout, precision=precision)


def by_reshape_and_dot(layer: Layer, precision: str, x: jax.Array, w: jax.Array) -> jax.Array:
    count = layer.side // layer.taps
    patches = x.reshape(-1, count, layer.taps, count, layer.taps, layer.channels)
    return jnp.einsum("nhiwjc,ijco->nhwo", patches, w, precision=precision)


@functools.cache
def data(layer: Layer, dtype: str) -> list[jax.Array]:
    """x, w and d_y."""
    rng, side = np.random.default_rng(0), layer.side // layer.stride
    shapes = (
        (BATCH, layer.side, layer.side, layer.channels),
        (layer.taps, layer.taps, layer.channels, layer.outputs),
        (BATCH, side, side, layer.outputs),
    )
    return [jnp.asarray(rng.standard_normal(shape, np.float32).astype(dtype)) for shape in shapes]


def compile_contenders(layer: Layer, mode: str, backward: bool) -> list[tuple[Any, ...]]:
    """Each is a program and its arguments."""
    dtype, precision = MODES[mode]
    x, w, d_y = data(layer, dtype)
    fns = [functools.partial(jaxgpu.conv2d, strides=layer.stride, precision=mode)]
    fns.append(functools.partial(by_xla, layer, precision))
    if layer.stride == layer.taps > 1:
        fns.append(functools.partial(by_reshape_and_dot, layer, precision))

    if backward:
        calls = [(lambda x, w, d_y, f=f: jax.vjp(f, x, w)[1](d_y), x, w, d_y) for f in fns]
    else:
        calls = [(f, x, w if i else jaxgpu.prepare(w, precision=mode)) for i, f in enumerate(fns)]
    return [(jax.jit(fn).lower(*args).compile(), *args) for fn, *args in calls]


def errors(layer: Layer, mode: str, contenders: list[tuple[Any, ...]]) -> list[float]:
    """On the last two images, against float64."""
    x, w, _ = (np.asarray(a) for a in data(layer, MODES[mode][0]))
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        exact = np.asarray(by_xla(layer, "highest", np.float64(x[-2:]), np.float64(w)))
    return [relative_error(np.asarray(program(*args))[-2:], exact) for program, *args in contenders]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--backward", action="store_true", help="time both gradients instead")
    parser.add_argument("--profile", action="store_true", help="list each kernel's time too")
    options = timing.parse_on_a_gpu(parser)

    cases = [(g, layer, m) for g in options.groups for m in options.modes for layer in LAYERS[g]]
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}; device microseconds\n")
    print("| layer | mode | jaxgpu | XLA | speed-up | reshape and dot | error | XLA's error |")
    print("| --- | --- |" + " ---: |" * 6)
    speedups: dict[str, list[float]] = {}
    for group, layer, mode in cases:
        # One at a time: with others compiling beside it, XLA's autotuner makes worse choices.
        contenders = compile_contenders(layer, mode, options.backward)
        ours, xla, *dot = (timing.on_the_device(*contender, calls=7) for contender in contenders)
        speedups.setdefault(f"{group}, {mode}", []).append(xla / ours)
        cells = [str(layer), mode, f"{ours:.0f}", f"{xla:.0f}", f"{xla / ours:.2f}"]
        cells.append(f"{dot[0]:.0f}" if dot else "")
        if not options.backward:
            cells += [f"{error:.1e}" for error in errors(layer, mode, contenders[:2])]
        print("| " + " | ".join(cells) + " |", flush=True)
        if options.profile:
            timing.print_profile(*contenders[0])
    print()
    for group, values in speedups.items():
        print(f"{group}: {statistics.geometric_mean(values):.2f}x XLA, at least {min(values):.2f}x")


if __name__ == "__main__":
    main()
