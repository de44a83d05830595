"""Every op as a function of an input and weights, beside the same function in NumPy.

Derivatives of the NumPy function are central differences in float64, so they owe JAX nothing.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import fused
import harness
import jaxgpu
import oracle
from jaxgpu._drop_in.routing import Products
from jaxgpu.ffi import conv, gemm, rnn, scan, tokens
from rnn_problem import GATES, LAYERS, STEPS

ROWS = 4  # The first axis of every input.
TOLERANCE = 2e-5
LENGTHS = np.int32([3, 0, 1, 2])


@dataclasses.dataclass(frozen=True)
class Op:
    fn: Callable
    by_numpy: Callable
    shapes: tuple  # Of x, and of the weights.
    targets: tuple[str, ...]  # Of the forward pass, and of the backward one. None if XLA runs it.
    rows_are_apart: bool = True

    def draw(self, seed, *leading):
        rng = np.random.default_rng(seed)
        return jax.tree.map(
            lambda s: rng.uniform(-0.7, 0.7, (*leading, *s.shape)).astype(np.float32), self.shapes
        )

    def value(self, *args):
        return self.by_numpy(*jax.tree.map(harness.wide, args))

    def weighting(self, shape):
        return np.cos(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape)

    def loss(self, x, w):
        """The square gives even a linear op a second derivative."""
        y = self.fn(x, w)
        return (self.weighting(y.shape) * (y + 0.5) ** 2).sum()

    def gradient(self, *args):
        args = jax.tree.map(harness.wide, args)

        def loss():
            y = self.by_numpy(*args)
            return (self.weighting(y.shape) * (y + 0.5) ** 2).sum()

        def slope(array, index):
            middle, values = array[index], []
            for array[index] in middle + 1e-5, middle - 1e-5:
                values.append(loss())
            array[index] = middle
            return (values[0] - values[1]) / 2e-5

        return jax.tree.map(
            lambda a: np.reshape([slope(a, i) for i in np.ndindex(a.shape)], a.shape), args
        )


def along(fn, args, direction, step):
    """The derivative of a float64 function in one direction."""
    ahead, behind = (
        fn(*jax.tree.map(lambda a, v, s=s: harness.wide(a) + s * harness.wide(v), args, direction))
        for s in (step, -step)
    )
    return jax.tree.map(lambda a, b: (a - b) / (2 * step), ahead, behind)


@functools.cache
def gradient(name):
    return OPS[name].gradient(*OPS[name].draw(0))


def like(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def recurrent(cell, step=False, projection=None):
    hidden, outputs, columns = 3, projection or 3, 3 * GATES[cell]
    w_hr = projection and like(hidden, outputs)
    weights = jaxgpu.RNNWeights(like(2, columns), like(outputs, columns), like(columns), None, w_hr)
    state = [np.full(n, 0.25, np.float32) for n in (outputs, hidden)[: 1 + (cell == "lstm")]]

    def fn(x, w):
        start = tuple(state) if cell == "lstm" else state[0]
        return (STEPS if step else LAYERS)[cell](x, w, start, precision="highest")[0]

    def by_numpy(x, w):
        named = {name: a for name, a in w._asdict().items() if a is not None}
        rows = [oracle.run_segment(cell, np.atleast_2d(r), named, state, np.inf)[0] for r in x]
        return np.reshape(rows, (*x.shape[:-1], outputs))

    x = like(ROWS, 2) if step else like(ROWS, 3, 2)
    return Op(fn, by_numpy, (x, weights), (rnn.FORWARD, rnn.BACKWARD))


def stacked():
    """Two layers, with enough steps for them to be one op."""
    weights = jaxgpu.Layers(jaxgpu.RNNWeights(like(n, 2), like(2, 2), like(2)) for n in (1, 2))

    def by_numpy(x, layers):
        for w in layers:
            named = {name: a for name, a in w._asdict().items() if a is not None}
            x = np.array([oracle.run_segment("tanh", r, named, [np.zeros(2)], 0)[0] for r in x])
        return x

    def fn(x, w):
        return jaxgpu.elman(x, w, precision="highest")[0]

    return Op(fn, by_numpy, (like(ROWS, 8, 1), weights), (rnn.FORWARD, rnn.BACKWARD))


def cell(fuse):
    """A leaky cell with a norm, over the middle axis."""

    def step(xp, w, h, x):
        w_x, w_h, leak = w
        mixed = xp.tanh(xp.matmul(x, w_x) + xp.matmul(h, w_h))
        return leak[None] * h + mixed / xp.sqrt(1 + (mixed * mixed).sum(-1, keepdims=True))

    def fn(x, w):
        with jax.default_matmul_precision("highest"):
            first = jnp.zeros_like(x[:, 0] @ w[0])
            _, ys = lax.scan(lambda h, x: (step(jnp, w, h, x),) * 2, first, x.swapaxes(0, 1))
        return ys.swapaxes(0, 1)

    def by_numpy(x, w):
        states = itertools.accumulate(
            x.swapaxes(0, 1), functools.partial(step, np, w), initial=np.zeros((len(x), 3))
        )
        return np.stack([*states][1:], 1)

    shapes = like(ROWS, 3, 2), (like(2, 3), like(3, 3), like(3))
    return Op(fuse(fn), by_numpy, shapes, (scan.LOOP,) * 2)


class Unrouted(Products):
    """Treats small products as it would large ones, and on any back end."""

    def reason_for_xla(self, site, avals, target):
        return Products(self.name, self.mode, "cuda").reason_for_xla(site, avals, target)


on_the_kernels = Unrouted("with_precision", "highest", None).wrap


def on_xla(op):
    return dataclasses.replace(op, targets=())


def product(fn):
    return Op(fn, np.matmul, (like(ROWS, 2, 48), like(48, 8)), (gemm.MATMUL,) * 2)


def convolution(fn):
    def by_numpy(x, w):
        patches = np.lib.stride_tricks.sliding_window_view(x, w.shape[:2], (1, 2))
        return np.einsum("nyxcij,ijco->nyxo", patches[:, ::2], w)

    return Op(fn, by_numpy, (like(ROWS, 4, 3, 4), like(2, 2, 4, 4)), (conv.CONV2D,) * 2)


def copy(fn, by_numpy, x, target, **options):
    """A copy has no weights, so its input is scaled by one."""
    scaled = (lambda x, w, f=f: f(x * w) for f in (fn, by_numpy))
    return Op(*scaled, (x, like()), (target,) * 2, **options)


def layer_norm(x, w):
    token = x[:, -1] - x[:, -1].mean(-1, keepdims=True)
    return token / np.sqrt(token.var(-1, keepdims=True) + 1e-6) * w[0] + w[1]


def restored(packed):
    x = np.zeros((ROWS, 3, 5))
    x[np.arange(3) < LENGTHS[:, None]] = np.concatenate([packed, np.zeros((2, 5))])
    return x


def by_lax(x, w):
    return lax.conv_general_dilated(x, w, (2, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC"))


OPS = {
    "lstm": recurrent("lstm"),
    "projected_lstm": recurrent("lstm", projection=2),
    "gru": recurrent("gru"),
    "elman": recurrent("tanh"),
    "stacked_elman": stacked(),
    "lstm_step": on_xla(recurrent("lstm", step=True)),
    "projected_lstm_step": on_xla(recurrent("lstm", step=True, projection=2)),
    "gru_step": on_xla(recurrent("gru", step=True)),
    "elman_step": on_xla(recurrent("tanh", step=True)),
    "scan": cell(fused.fuse_anywhere),
    "fuse_scans": on_xla(cell(functools.partial(jaxgpu.fuse_scans, precision="highest"))),
    "matmul": product(jaxgpu.matmul),
    "prepare": product(lambda x, w: jaxgpu.matmul(x, jaxgpu.prepare(w))),
    "dot_general": product(
        on_the_kernels(lambda x, w: lax.dot_general(x, w.T, (((2,), (1,)), ((), ()))))
    ),
    "einsum": on_xla(product(functools.partial(jaxgpu.einsum, "bsk,kn->bsn"))),
    "conv2d": convolution(functools.partial(jaxgpu.conv2d, strides=(2, 1), padding="VALID")),
    "conv_general_dilated": convolution(on_the_kernels(by_lax)),
    "with_precision": on_xla(convolution(jaxgpu.with_precision(by_lax))),
    "slice_tokens": copy(
        functools.partial(jaxgpu.slice_tokens, index=slice(1, None)),
        lambda x: x[:, 1:],
        like(ROWS, 3, 5),
        tokens.SLICE,
    ),
    "slice_layer_norm": Op(
        lambda x, w: jaxgpu.slice_layer_norm(x, *w, -1),
        layer_norm,
        (like(ROWS, 3, 5), (like(5), like(5))),
        (tokens.LAYER_NORM_FORWARD, tokens.LAYER_NORM_BACKWARD),
    ),
    "remove_padding": copy(
        lambda x: jaxgpu.remove_padding(x, LENGTHS, ROWS),
        lambda x: x[np.arange(3) < LENGTHS[:, None]][:ROWS],
        like(ROWS, 3, 5),
        tokens.PADDING,
        rows_are_apart=False,
    ),
    "restore_padding": copy(
        lambda packed: jaxgpu.restore_padding(packed, LENGTHS, 3),
        restored,
        like(ROWS, 5),
        tokens.PADDING,
        rows_are_apart=False,
    ),
}
