"""Runs the layers of a stack side by side in one launch, each a few steps behind the one below.

That pays where one layer leaves most of the GPU idle. The product between two layers then runs in
the same kernel, as a *feed*: see cc/rnn/device/feed_strand.cuh.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import jax

from jaxgpu._rnn import cuda, in_turn, products, spec
from jaxgpu.ffi import schedules
from jaxgpu.ffi.call import Arrays
from jaxgpu.ffi.primitive import Avals, Names
from jaxgpu.ffi.rnn import MOST_LAYERS, Recurrence, named_for, of_layer

if TYPE_CHECKING:
    from _jaxgpu_cuda import Device

# Overlapped layers hold all their projections at once, where layers in turn hold one.
MOST_EXTRA_BYTES = 256 * 2**20
_LEAST_STEPS = 8
# Limits on a layer's rows * units, and on its w_hh. No GPU holds three larger stages.
_MOST_CELLS, _MOST_WEIGHTS = 2**16, 2**22

_RELAY_CYCLES = 2500  # The delay from one stage's step to the next stage's.


def most_layers(gates: int, steps: int, rows: int, hidden: int) -> int:
    """How many layers one op may hold. It is more than one only if they might overlap."""
    if any(map(jax.export.is_symbolic_dim, (steps, rows, hidden))) or steps < _LEAST_STEPS:
        return 1
    if not 0 < rows * hidden <= _MOST_CELLS or gates * hidden**2 > _MOST_WEIGHTS:
        return 1
    return MOST_LAYERS


def recurrence(operands: Avals, config: spec.Config) -> Recurrence:
    return dataclasses.replace(cuda.recurrence(operands, config), depth=spec.depth(operands))


def best_depth(operands: Avals, config: spec.Config, device: Device, *, backward: bool) -> int:
    """How many of the op's layers should overlap at a time."""
    whole = recurrence(operands, config)
    if schedules.is_forced("stack"):
        return whole.depth
    costs = {n: _cycles(whole, n, device, backward) for n in range(1, whole.depth + 1)}

    def total(depth: int) -> float:
        runs, rest = divmod(whole.depth, depth)
        return runs * costs[depth] + costs.get(rest, 0)

    return min(costs, key=total)


def _cycles(whole: Recurrence, depth: int, device: Device, backward: bool) -> float:
    """The estimated cycles of `depth` layers in one launch, plus one product on XLA."""
    rnn = dataclasses.replace(whole, depth=depth)
    plans = rnn.plans(device, backward=backward)
    plan, step = min(plans, key=lambda priced: priced[1])
    cells = rnn.layers * rnn.steps * rnn.batch * rnn.pitch
    handed = cells * (rnn.gates + 1) * rnn.dtype.itemsize
    if depth > 1 and (plan.kernel == "stepwise" or (depth - 1) * handed > MOST_EXTRA_BYTES):
        return float("inf")
    product = products.projection_cycles(rnn, rnn.pitch, device)
    filling = products.LAUNCH_CYCLES + products.moving_cycles(handed, device)
    lag = 2 * (_RELAY_CYCLES + step) + filling
    return product + products.LAUNCH_CYCLES + rnn.steps * step + (depth - 1) * lag


def forward(operands: Arrays, results: Names, config: spec.Config) -> Arrays:
    rnn, first = recurrence(operands, config), in_turn.own(operands, 0)
    inputs = cuda.forward_inputs(rnn, first, config) | cuda.projection(rnn, first, by_xla=False)
    for layer in range(1, rnn.depth):
        own = of_layer(operands, layer)
        given = cuda.forward_inputs(rnn, own | {"x": operands["x"]}, config) | _feed(rnn, own)
        inputs |= named_for(given, layer)
    save = any(name.startswith(tuple(rnn.residuals())) for name in results)
    outputs = rnn.forward(inputs, save=save)

    found: Arrays = {}
    for layer in range(rnn.depth):
        got = cuda.forward_results(rnn, of_layer(outputs, layer))
        y = got.pop("y")
        found |= named_for(got, layer)
        found |= named_for({"below": y}, layer + 1) if layer + 1 < rnn.depth else {"y": y}
    return found


def backward(operands: Arrays, results: Names, config: spec.Config) -> Arrays:
    rnn = recurrence(operands, config)
    layers = [in_turn.own(operands, layer) for layer in range(rnn.depth)]
    layers[-1] |= {name: value for name, value in operands.items() if name == "d_y"}
    inputs: Arrays = {}
    for layer, own in enumerate(layers):
        given = cuda.backward_inputs(rnn, own)
        if layer:
            given = {name: value for name, value in given.items() if name not in spec.MASKS}
            given |= _feed(rnn, of_layer(operands, layer))
        inputs |= named_for(given, layer)
    outputs = rnn.backward(inputs, **cuda.backward_options(results))

    gradients: Arrays = {}
    for layer, own in enumerate(layers):
        got, wanted = of_layer(outputs, layer), in_turn.wanted(results, layer)
        gradients |= named_for(cuda.gradients(rnn, own, got, wanted, config, by_xla=False), layer)
    return gradients


def _feed(rnn: Recurrence, own: Arrays) -> Arrays:
    """The operands of the feed into an upper layer, whose `w_ih` is laid out like a `w_hh`."""
    feed = {"w_ih": cuda.padded(rnn, own["w_ih"].swapaxes(1, 2).astype(rnn.dtype), 2, -1)}
    if "dropout" in own:
        feed["dropout"] = cuda.padded(rnn, own["dropout"], -1)
    return feed
