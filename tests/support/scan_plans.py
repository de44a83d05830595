"""Cells and plans that between them take every path through the pieces in cc/scan/device."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import fused
from jaxgpu.ffi import schedules


def normalised(x, groups):
    runs = x.reshape(len(x), groups, -1)
    runs -= runs.mean(-1, keepdims=True)
    return (runs * jax.lax.rsqrt((runs * runs).mean(-1, keepdims=True) + 0.5)).reshape(x.shape)


@dataclasses.dataclass(frozen=True)
class Case:
    """A gated cell, and the plan that both its passes must take."""

    link: str
    blocks: int
    rows: int
    batch: int
    hidden: int
    dtype: str = "float32"
    precision: str | None = None
    heads: int = 1
    norms: int = 0  # The groups of units that are normalised.
    steps: int = 5

    def __str__(self):
        return "_".join(str(value) for value in dataclasses.astuple(self))

    @property
    def tolerance(self):
        if self.dtype == "float32":
            return 1e-5 if self.precision else 3e-3
        return {"float16": 4e-3, "bfloat16": 3e-2}[self.dtype]

    def arguments(self):
        rng, size = np.random.default_rng(0), self.hidden // self.heads
        w = rng.uniform(-1, 1, (self.heads, size, 3, size)) / size**0.5
        x = rng.uniform(-1, 1, (self.steps, self.batch, 3, self.hidden))
        return [
            a.astype(jnp.dtype(self.dtype)) for a in (w, rng.uniform(0.5, 1, (1, self.hidden)), x)
        ]

    def run(self, scan, w, gain, x):
        def step(h, x):
            mixed = jnp.einsum("bhk,hkgu->bghu", h.reshape(len(h), self.heads, -1), w)
            r, z, n = jnp.unstack(mixed.reshape(x.shape) + x, axis=1)
            n = normalised(n, self.norms) if self.norms else n
            h += jax.nn.sigmoid(z) * (jnp.tanh(jax.nn.sigmoid(r) * n * gain) - h)
            return h, h

        return scan(step, x[0, :, 0], x)

    def train(self, scan=None):
        scan = scan or fused.by_kernels("portable" if self.link == "l2" else "cuda", self.precision)
        return functools.partial(fused.with_gradients, functools.partial(self.run, scan))

    def forced(self, device):
        def is_wanted(plan):
            sizes = self.blocks, self.rows
            return plan.link == self.link and (plan.layout.blocks, plan.layout.rows) == sizes

        return schedules.forced(
            "scan", device.portable() if self.link == "l2" else device, is_wanted
        )


def _linked(link):
    return [
        Case(link, 2, 1, 3, 40, precision="highest"),
        Case(link, 4, 2, 5, 64, "bfloat16", norms=1),
        Case(link, 8, 4, 9, 128, "float16"),
        Case(link, 8, 8, 11, 200, norms=5),
        Case(link, 4, 16, 20, 96, precision="ieee"),
        Case(link, 16, 32, 40, 256, "bfloat16", norms=1),
        Case(link, 8, 4, 6, 128, precision="highest", heads=2, norms=2),  # Four blocks to a head.
        Case(link, 2, 4, 6, 96, precision="highest", heads=3),  # A block's tiles span two heads.
        Case(link, 2, 2, 3, 60, precision="highest", heads=4, norms=4),  # Ragged heads.
        Case(link, 2, 2, 3, 640, precision="highest", steps=3),  # Weights are read at every step.
    ]


CASES = [
    Case("block", 1, 1, 3, 7, precision="highest", norms=1),
    Case("block", 1, 8, 13, 48, "bfloat16", norms=3),
    Case("block", 1, 32, 70, 33, precision="ieee"),
    Case("block", 1, 2, 3, 128, heads=4, norms=4),
    Case("block", 4, 2, 3, 128, precision="highest", heads=4),  # Heads never meet.
    Case("block", 1, 4, 5, 512, "float16", steps=3),  # A warp's tiles take several passes.
    *_linked("cluster"),
    *_linked("l2"),
    Case("l2", 8, 1, 40, 128, steps=3),  # More teams than one launch holds.
]
