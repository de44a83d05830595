"""Folds a layer's input projection into its time loop, so that it is never written to memory.

That pays in the streaming kernel, whose tensor cores are idle while a step's results travel. The
stepwise kernel can fold too, as the fallback that every call needs. A GRU cannot be folded, since
it keeps the two products of its third gate apart.
"""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING

import jax.numpy as jnp

from jaxgpu._rnn import cuda, products, spec
from jaxgpu.ffi import schedules
from jaxgpu.ffi.call import Arrays
from jaxgpu.ffi.primitive import Avals, Names
from jaxgpu.ffi.rnn import Recurrence, pitch_of

if TYPE_CHECKING:
    from _jaxgpu_cuda import Device


def recurrence(operands: Avals, config: spec.Config) -> Recurrence:
    inputs = pitch_of(operands["x"].shape[-1])
    return dataclasses.replace(cuda.recurrence(operands, config), inputs=inputs)


def pays(operands: Avals, config: spec.Config, device: Device) -> bool:
    apart, folded = cuda.recurrence(operands, config), recurrence(operands, config)
    if schedules.is_forced("folded") or schedules.is_forced("rnn"):
        return schedules.is_forced("folded")
    if not (folded.inputs and folded.may_stream) or folded.slots != folded.gates:
        return False
    plan, step = min(folded.plans(device, backward=False), key=lambda priced: priced[1])
    step_apart = min(cost for _, cost in apart.plans(device, backward=False))
    saved = products.projection_cycles(apart, folded.inputs, device)
    return plan.kernel == "streaming" and (step - step_apart) * apart.steps < saved


def forward(operands: Arrays, results: Names, config: spec.Config) -> Arrays:
    rnn, x = recurrence(operands, config), operands["x"]
    more = (0, rnn.inputs - x.shape[-1])
    factors = {
        "x": jnp.pad(x, [(0, 0)] * 3 + [more]),
        "w_ih": jnp.pad(cuda.w_ih(rnn, operands), [(0, 0), more] + [(0, 0)] * 3),
    }
    return cuda.run_forward(rnn, factors, operands, results, config)
