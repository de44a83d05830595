"""A seeded stack of layers, which runs on jaxgpu or on the oracle and gives the same tree."""

import dataclasses
import functools

import jax
import numpy as np

import harness
import jaxgpu
from jaxgpu._rnn import stack
from rnn_problem import EVERYTHING, LAYERS, Problem

_STATES = "state", "reset_state"


def _stacked(states):
    return jax.tree.map(lambda *parts: np.stack(parts), *states)


@dataclasses.dataclass(frozen=True)
class Stack:
    """Each layer is like `first`, with a seed of its own. Padding holds NaN."""

    first: Problem
    depth: int = 2
    dropout: bool = False

    def __str__(self):
        sizes = self.depth, self.first.hidden, self.first.batch
        return "_".join(map(str, (self.first.cell, self.first.dtype, *sizes)))

    @functools.cached_property
    def layers(self):
        seeds = range(1, self.depth)
        return [self.first, *(self.first.but(inputs=self.first.hidden, seed=i) for i in seeds)]

    @functools.cached_property
    def data(self):
        """As `Problem.data`. The masks have the factors of dropout too."""
        each = [layer.data for layer in self.layers]
        first, masks, (d_y, _) = each[0]
        arguments = {"x": first["x"], "weights": jaxgpu.Layers(a["weights"] for a, *_ in each)}
        arguments |= {n: _stacked([a[n] for a, *_ in each]) for n in _STATES if n in first}
        if self.dropout:
            kept = np.random.default_rng(0).random((self.depth - 1, *d_y.shape)) < 0.8
            masks = masks | {"factors": (1.25 * kept).astype(d_y.dtype)}
        return arguments, masks, (d_y, _stacked([cotangents[1] for *_, cotangents in each]))

    def forward(self, arguments, masks, implementation=None):
        first, masks = self.first, dict(masks)
        options = {"time_major": first.time_major, "precision": first.precision}
        options |= {"implementation": implementation}
        if not self.dropout:
            return LAYERS[first.cell](**arguments, **masks, **options, reverse=first.reverse)
        factors, given = list(masks.pop("factors"))[::-1], dict(arguments)
        layers, x, state = given.pop("weights"), given.pop("x"), given.pop("state", None)
        cell = first.cell if first.cell in ("lstm", "gru") else "elman"
        options |= {"between": lambda y: y * factors.pop()}
        return stack.run("Stack", cell, layers, x, state, **given, **masks, **options)

    def train(self, arguments, masks, cotangents, implementation=None):
        outputs, back = jax.vjp(lambda a: self.forward(a, masks, implementation), arguments)
        return outputs, back(cotangents)[0]

    def expected(self):
        arguments, masks, (d_y, _) = self.data
        factors = harness.wide(masks.get("factors", np.ones(self.depth)))

        def of_layer(i, x, d_y):
            own, _, (_, d_final) = self.layers[i].data
            return self.layers[i].expected((own | {"x": x}, masks, (d_y, d_final)))

        inputs = [arguments["x"]]
        for i in range(self.depth - 1):
            inputs.append(of_layer(i, inputs[i], d_y)[0][0] * factors[i])
        results = []
        for i in reversed(range(self.depth)):
            results.insert(0, of_layer(i, inputs[i], d_y))
            d_y = results[0][1]["x"] * factors[i - 1] if i else None

        outputs, each = zip(*results, strict=True)
        gradients = {"x": each[0]["x"], "weights": jaxgpu.Layers(g["weights"] for g in each)}
        gradients |= {n: _stacked([g[n] for g in each]) for n in _STATES if n in arguments}
        return (outputs[-1][0], _stacked([final for _, final in outputs])), gradients

    def tolerances(self, kernels):
        """The layers' errors are independent, so they add up as a square root."""
        return [bound * self.depth**0.5 for bound in self.first.tolerances(kernels)]


def _stack(cell, dtype, depth, hidden, batch, dropout=False, **options):
    problem = Problem(cell, dtype, 11, batch, 9, hidden, **EVERYTHING | options)
    return Stack(problem, depth, dropout)


# Each with the kernel that it is forced onto, and whether that is the portable one.
FORCED = [
    (_stack("lstm", "float16", 3, 20, 5, dropout=True), "tiny", False),
    (_stack("gru", "float32", 8, 7, 3, precision="ieee", reverse=True), "tiny", True),
    (_stack("tanh", "bfloat16", 2, 32, 9, time_major=True), "tiny", False),
    (_stack("lstm", "float32", 3, 40, 19, dropout=True, time_major=True), "resident", False),
    (_stack("gru", "float16", 4, 123, 7, dropout=True), "resident", True),
    (_stack("lstm", "float32", 2, 250, 5, precision="highest"), "resident", False),
    (_stack("gru", "bfloat16", 2, 500, 11, reverse=True), "resident", False),
    (_stack("lstm", "float16", 2, 290, 13, dropout=True), "wide", True),
    (_stack("gru", "float32", 3, 135, 37, dropout=True, time_major=True), "wide", False),
    (_stack("tanh", "float16", 2, 650, 3, reverse=True), "wide", False),
    (_stack("lstm", "float16", 3, 37, 21, dropout=True), "stepwise", False),
    (_stack("gru", "float32", 2, 70, 5, precision="ieee", reverse=True), "stepwise", True),
]
LONG = Stack(Problem("gru", "float16", 300, 6, 8, 64), 3)
