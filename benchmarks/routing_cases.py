"""The products and the whole programs that routing.py times. All are ordinary JAX."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

NHWC = ("NHWC", "HWIO", "NHWC")


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    fn: Callable[..., Any]
    shapes: Any  # A tuple for each array, in lists and dicts.
    dtype: str = "float32"


def einsum(subscripts: str, a: tuple[int, ...], b: tuple[int, ...], dtype: str = "float32") -> Case:
    fn = functools.partial(jnp.einsum, subscripts)
    return Case(f"`{subscripts}`, {list(a)} by {list(b)}, {dtype}", fn, [a, b], dtype)


def conv(
    x: tuple[int, ...],
    w: tuple[int, ...],
    stride: int = 1,
    dtype: str = "float32",
    part: str = "convolution",
) -> Case:
    """`part` is "convolution", "x's gradient", "w's gradient" or "gradients"."""

    def forward(x: jax.Array, w: jax.Array) -> jax.Array:
        options = {"dimension_numbers": NHWC, "feature_group_count": x.shape[3] // w.shape[2]}
        return lax.conv_general_dilated(x, w, (stride, stride), "SAME", **options)

    def backward(x: jax.Array, w: jax.Array, d_y: jax.Array) -> Any:
        d_x, d_w = jax.vjp(forward, x, w)[1](d_y)
        return {"x's gradient": d_x, "w's gradient": d_w, "gradients": (d_x, d_w)}[part]

    name = f"{part}, {list(x)} by {list(w)}, stride {stride}, {dtype}"
    if part == "convolution":
        return Case(name, forward, [x, w], dtype)
    y = x[0], math.ceil(x[1] / stride), math.ceil(x[2] / stride), w[3]
    return Case(name, backward, [x, w, y], dtype)


def transposed(x: tuple[int, ...], w: tuple[int, ...], stride: int) -> Case:
    fn = functools.partial(lax.conv_transpose, strides=(stride, stride), padding="SAME")
    return Case(f"transposed convolution, {list(x)} by {list(w)}, stride {stride}", fn, [x, w])


def conv3d(x: tuple[int, ...], w: tuple[int, ...]) -> Case:
    options = {"padding": "SAME", "dimension_numbers": ("NDHWC", "DHWIO", "NDHWC")}
    fn = functools.partial(lax.conv_general_dilated, window_strides=(1, 1, 1), **options)
    return Case(f"3-D convolution, {list(x)} by {list(w)}", fn, [x, w])


PRODUCTS = [
    # Large.
    einsum("mk,kn->mn", (4096, 4096), (4096, 4096)),
    einsum("mk,kn->mn", (50432, 768), (768, 3072)),
    einsum("mk,kn->mn", (2048, 2048), (2048, 2048)),
    einsum("mk,kn->mn", (1024, 1024), (1024, 1024)),
    einsum("km,kn->mn", (65536, 1024), (65536, 1024)),
    einsum("bmk,bkn->bmn", (16, 1024, 1024), (16, 1024, 1024)),
    # Thin, tiny, batched, or bound by memory.
    einsum("mk,kn->mn", (512, 512), (512, 512)),
    einsum("mk,kn->mn", (64, 64), (64, 64)),
    einsum("mk,kn->mn", (16, 4096), (4096, 4096)),
    einsum("km,kn->mn", (2**19, 64), (2**19, 64)),
    einsum("k,k->", (2**24,), (2**24,)),
    einsum("mk,k->m", (8192, 8192), (8192,)),
    einsum("mk,kn->mn", (2**22, 3), (3, 3)),
    einsum("mk,kn->mn", (2**20, 64), (64, 64)),
    einsum("mk,kn->mn", (8192, 16), (16, 8192)),
    einsum("nd,nd->n", (2**20, 64), (2**20, 64)),
    einsum("bmk,bkn->bmn", (2**20, 3, 3), (2**20, 3, 3)),
    einsum("bmk,bkn->bmn", (2**16, 16, 16), (2**16, 16, 16)),
    einsum("bmk,bkn->bmn", (1024, 128, 128), (1024, 128, 128)),
    einsum("bqhd,bkhd->bhqk", (8, 1024, 16, 64), (8, 1024, 16, 64)),
    # Other dtypes.
    einsum("mk,kn->mn", (4096, 4096), (4096, 4096), "bfloat16"),
    einsum("mk,kn->mn", (16, 4096), (4096, 4096), "float16"),
    einsum("bmk,bkn->bmn", (1024, 128, 128), (1024, 128, 128), "float16"),
    einsum("mk,kn->mn", (2048, 2048), (2048, 2048), "complex64"),
    einsum("mk,kn->mn", (4096, 4096), (4096, 4096), "complex64"),
    # Convolutions.
    conv((64, 56, 56, 64), (3, 3, 64, 64)),
    conv((64, 14, 14, 256), (3, 3, 256, 256)),
    conv((64, 224, 224, 3), (16, 16, 3, 768), 16),
    conv((64, 224, 224, 3), (7, 7, 3, 64), 2),
    conv((1, 2048, 2048, 1), (3, 3, 1, 1)),
    conv((64, 56, 56, 128), (3, 3, 1, 128)),
    conv((64, 28, 28, 128), (3, 3, 128, 128), dtype="float16"),
    conv((64, 224, 224, 3), (16, 16, 3, 768), 16, dtype="float16"),
    transposed((32, 32, 32, 256), (4, 4, 256, 128), 2),
    conv3d((2, 48, 48, 48, 64), (3, 3, 3, 64, 64)),
    conv((64, 14, 14, 256), (3, 3, 256, 256), part="gradients"),
    conv((64, 56, 56, 64), (3, 3, 64, 128), 2, part="gradients"),
    conv((64, 224, 224, 3), (7, 7, 3, 64), 2, part="gradients"),
    conv((64, 56, 56, 64), (3, 3, 64, 64), dtype="float16", part="gradients"),
]


def at_random(count: int, seed: int) -> Iterator[Case]:
    """Products of 0.1 to 100 GFLOP, the range in which either side may win."""
    rng = np.random.default_rng(seed)

    def size(least: int, most: int) -> int:
        """Spread evenly on a log scale. Most are round, as in real models."""
        n = 2 ** rng.uniform(math.log2(least), math.log2(most))
        unit = 2 ** max(int(math.log2(n)) - 1, 0) if rng.random() < 0.85 else 1
        return max(round(n / unit) * unit, 1)

    while count:
        if rng.random() < 0.55:
            b = size(2, 1024) if rng.random() < 0.3 else 1
            sizes = {"b": b, "m": size(16, 2**17), "n": size(16, 2**13), "k": size(24, 2**16)}
            sides = [
                ("b" * (b > 1)) + side for side in rng.choice(["mk kn", "mk nk", "km kn"]).split()
            ]
            shapes = [tuple(sizes[axis] for axis in side) for side in sides]
            case = einsum(f"{','.join(sides)}->{'b' * (b > 1)}mn", *shapes)
            terms, results = math.prod(sizes.values()), b * sizes["m"] * sizes["n"]
        else:
            side, taps, stride = (
                size(4, 256),
                rng.choice([1, 3, 3, 3, 4, 5, 7]),
                rng.choice([1, 1, 2]),
            )
            x = size(1, 256), side, side, size(3, 1024)
            w = int(taps), int(taps), x[3], size(8, 1024)
            part = rng.choice(["convolution", "x's gradient", "w's gradient"])
            case = conv(x, w, int(stride), part=str(part))
            results = x[0] * (side / stride) ** 2 * w[3]
            terms = results * math.prod(w[:3])
        if 5e7 < terms < 5e10 and max(results, *map(math.prod, case.shapes)) < 2**27:
            count -= 1
            yield case


def conjugate_gradients(a: jax.Array, b: jax.Array) -> jax.Array:
    def times(x: jax.Array) -> jax.Array:
        return a.T @ (a @ x) + x

    return jax.scipy.sparse.linalg.cg(times, b, tol=0, maxiter=50)[0]


def _mlp(weights: list[jax.Array], x: jax.Array) -> jax.Array:
    for w in weights[:-1]:
        x = jnp.tanh(x @ w / math.sqrt(len(w)))
    return x @ weights[-1] / math.sqrt(len(weights[-1]))


def neural_ode(weights: list[jax.Array], y: jax.Array) -> Any:
    """The gradient through 20 steps of the classical Runge-Kutta method."""

    def loss(weights: list[jax.Array]) -> jax.Array:
        def step(y: jax.Array, _: None) -> tuple[jax.Array, None]:
            slopes = [_mlp(weights, y)]
            for fraction in 0.5, 0.5, 1:
                slopes.append(_mlp(weights, y + 0.05 * fraction * slopes[-1]))
            return y + 0.05 / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3]), None

        return (lax.scan(step, y, length=20)[0] ** 2).mean()

    return jax.grad(loss)(weights)


def _attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="xla")


def attention(*qkv: jax.Array) -> Any:
    return jax.grad(lambda qkv: (_attend(*qkv) ** 2).mean())(qkv)


def stencil(u: jax.Array) -> jax.Array:
    """50 steps of the heat equation."""
    weights = jnp.array([[0, 1, 0], [1, 4, 1], [0, 1, 0]], u.dtype) / 8
    return lax.fori_loop(0, 50, lambda _, u: jax.scipy.signal.convolve2d(u, weights, "same"), u)


def _descend(loss: Callable[..., jax.Array], weights: Any, x: jax.Array) -> Any:
    return jax.tree.map(lambda w, d_w: w - 0.01 * d_w, weights, jax.grad(loss)(weights, x))


def _transformer_loss(layers: list[dict[str, jax.Array]], x: jax.Array) -> jax.Array:
    def dense(x: jax.Array, w: jax.Array) -> jax.Array:
        return x @ w / math.sqrt(len(w))

    for w in layers:
        heads = dense(jax.nn.standardize(x), w["qkv"]).reshape(*x.shape[:2], -1, 64)
        x += dense(_attend(*jnp.split(heads, 3, axis=2)).reshape(x.shape), w["out"])
        x += dense(jax.nn.gelu(dense(jax.nn.standardize(x), w["up"])), w["down"])
    return (x**2).mean()


def _resnet_loss(weights: dict[str, Any], x: jax.Array) -> jax.Array:
    """ResNet-18, with batch statistics."""

    def layer(x: jax.Array, w: jax.Array, stride: int = 1) -> jax.Array:
        y = lax.conv_general_dilated(x, w, (stride, stride), "SAME", dimension_numbers=NHWC)
        return jax.nn.standardize(y, (0, 1, 2))

    x = jax.nn.relu(layer(x, weights["stem"], 2))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
    for first, second, *shortcut in weights["blocks"]:
        y = layer(jax.nn.relu(layer(x, first, 2 if shortcut else 1)), second)
        x = jax.nn.relu(y + (layer(x, *shortcut, 2) if shortcut else x))
    logits = x.mean((1, 2)) @ weights["head"] / 32
    return -jax.nn.log_softmax(logits)[jnp.arange(len(x)), jnp.arange(len(x))].mean()


def _unet_loss(weights: dict[str, Any], x: jax.Array) -> jax.Array:
    """The U-Net of Ronneberger, Fischer and Brox, with padded convolutions."""

    def layer(x: jax.Array, w: jax.Array) -> jax.Array:
        y = lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=NHWC)
        return y * math.sqrt(2 / math.prod(w.shape[:3]))

    def block(x: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
        return jax.nn.relu(layer(jax.nn.relu(layer(x, first)), second))

    skipped = [block(x, *weights["down"][0])]
    for pair in weights["down"][1:]:
        pooled = lax.reduce_window(skipped[-1], -jnp.inf, lax.max, *[(1, 2, 2, 1)] * 2, "VALID")
        skipped.append(block(pooled, *pair))
    y = skipped.pop()
    for up, *pair in weights["up"]:
        y = lax.conv_transpose(y, up, (2, 2), "VALID") / math.sqrt(up.shape[2])
        y = block(jnp.concatenate([skipped.pop(), y], -1), *pair)
    return ((layer(y, weights["head"]) - x) ** 2).mean()


_LAYER = {"qkv": (1024, 3072), "out": (1024, 1024), "up": (1024, 4096), "down": (4096, 1024)}
_WIDTHS = 64, 64, 64, 128, 128, 256, 256, 512, 512
_BLOCKS = [
    [(3, 3, c, o), (3, 3, o, o), *[(1, 1, c, o)] * (c != o)] for c, o in itertools.pairwise(_WIDTHS)
]
_LEVELS = list(itertools.pairwise((3, 64, 128, 256, 512, 1024)))
_UNET = {
    "down": [[(3, 3, c, o), (3, 3, o, o)] for c, o in _LEVELS],
    "up": [[(2, 2, o, c), (3, 3, o, c), (3, 3, c, c)] for c, o in _LEVELS[:0:-1]],
    "head": (1, 1, 64, 3),
}
PROGRAMS = [
    Case("conjugate gradients", conjugate_gradients, [(4096, 4096), (4096,)]),
    Case("neural ODE", neural_ode, [[(16, 256), (256, 256), (256, 16)], (512, 16)]),
    Case("attention", attention, [(8, 1024, 16, 64)] * 3),
    Case("stencil", stencil, [(2048, 2048)]),
    Case(
        "transformer step",
        functools.partial(_descend, _transformer_loss),
        [[_LAYER] * 4, (16, 512, 1024)],
    ),
    Case(
        "ResNet step",
        functools.partial(_descend, _resnet_loss),
        [{"stem": (7, 7, 3, 64), "blocks": _BLOCKS, "head": (512, 1000)}, (64, 224, 224, 3)],
    ),
    Case("U-Net step", functools.partial(_descend, _unet_loss), [_UNET, (8, 256, 256, 3)]),
]
