"""The recurrence's two custom calls. cc/rnn/device/problem.h describes the buffers.

Stored programs name these targets, so their meaning is fixed: a change that an old program would
notice needs a new name, beside the old one.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.core import max_dim, min_dim

from jaxgpu.ffi import loader, schedules
from jaxgpu.ffi.call import Arrays, Shapes, custom_call
from jaxgpu.ffi.sizes import ceil_div, round_up

if TYPE_CHECKING:
    from _jaxgpu_cuda import Device, RnnPlan

FORWARD = "jaxgpu_rnn_forward_v1"
BACKWARD = "jaxgpu_rnn_backward_v1"

GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}  # Column blocks in the weights.
SLOTS = GATES | {"gru": 4}  # Pre-activations: a GRU keeps the halves of its third gate apart.
MOST_GATES, MOST_LAYERS = 4, 8

T = TypeVar("T")

_LAYER = re.compile(r"_l(\d+)$")
_UNIT_ALIGNMENT = 8
_WIDE_PITCHES = range(33, 2561)
# The wide kernel also works with 4 slots, as in stored programs, but then takes more fences.
_RING_SLOTS = 8
_LEAST_STREAMED_PITCH, _LEAST_STREAMED_CELLS = 256, 2**16


def pitch_of(hidden: int) -> int:
    """H rounded up to the width that it has in the kernels' buffers."""
    return round_up(hidden, _UNIT_ALIGNMENT)


def named_for(values: Mapping[str, T], layer: int) -> dict[str, T]:
    """Above a stack's first layer, a buffer's name ends in "_l" and its layer."""
    return {f"{name}_l{layer}" if layer else name: value for name, value in values.items()}


def layer_of(name: str) -> int:
    return int(found[1]) if (found := _LAYER.search(name)) else 0


def stem_of(name: str) -> str:
    return _LAYER.sub("", name)


def of_layer(values: Mapping[str, T], layer: int) -> dict[str, T]:
    """The inverse of `named_for`."""
    return {stem_of(name): value for name, value in values.items() if layer_of(name) == layer}


class GeneratedCell(NamedTuple):
    """What the planner knows of a generated cell, as in cc/rnn/device/problem.h."""

    gates: int
    carried: int
    registers: int
    instructions: int
    bytes: int


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """One launch: N groups of R directions, each B rows of T steps with H units."""

    cell: str | GeneratedCell  # A generated one is called through ffi/scan.py.
    dtype: np.dtype[Any]
    tokens: tuple[int, ...]  # [N, T, B] or [N, B, T]
    directions: int
    hidden: int
    time_major: bool
    reverse: bool
    cell_clip: float | None
    portable: bool
    tensor_cores: bool
    tf32x3: bool = False  # For float32 on tensor cores: three TF32 products in place of one.
    depth: int = 1  # The layers of a stack, which overlap in time.
    inputs: int = 0  # The padded width of x, if the forward kernel is to project it.

    @property
    def steps(self) -> int:
        return self.tokens[1 if self.time_major else 2]

    @property
    def batch(self) -> int:
        return self.tokens[2 if self.time_major else 1]

    @property
    def pitch(self) -> int:
        return pitch_of(self.hidden)

    @property
    def layers(self) -> int:
        return self.tokens[0] * self.directions

    @property
    def stages(self) -> int:
        """A stack's layers, and the feeds between them."""
        return 2 * self.depth - 1

    @property
    def gates(self) -> int:
        return GATES[self.cell] if isinstance(self.cell, str) else self.cell.gates

    @property
    def slots(self) -> int:
        return SLOTS[self.cell] if isinstance(self.cell, str) else self.cell.gates

    # The wide and streaming kernels need scratch that stored programs may lack, so each runs only
    # if an attribute permits it.

    @property
    def _has_ring(self) -> bool:
        return self._may_use_either(self.hidden) and self.pitch in _WIDE_PITCHES

    @property
    def may_stream(self) -> bool:
        """Smaller steps never gain from the streaming kernel, and are spared its scratch."""
        if self.portable or not self._may_use_either(self.hidden, self.batch, self.steps):
            return False
        if self.steps < 2 or self.depth > 1:
            return False
        cells = max(self.batch, 32) * self.pitch
        return self.pitch >= _LEAST_STREAMED_PITCH and cells >= _LEAST_STREAMED_CELLS

    def _may_use_either(self, *sizes: int) -> bool:
        is_known = not any(map(jax.export.is_symbolic_dim, sizes))
        return is_known and self.tensor_cores and not self.tf32x3

    def workspace_bytes(self, *, backward: bool) -> int:
        """The most scratch that a permitted kernel needs, as the kernels' tiling headers sum it."""
        size, gates, pitch = self.dtype.itemsize, self.gates, self.pitch
        layers, units = self.layers * self.stages, self.layers * self.batch * pitch
        is_one_stock_layer = isinstance(self.cell, str) and self.depth == 1
        operands = (0 if is_one_stock_layer else gates) if backward else 1
        needed: int = 2 * operands * self.stages * units * size
        if self.may_stream:
            transposed_weights = 0 if backward else gates * pitch * (pitch + self.inputs) * size
            needed += layers * (transposed_weights + 32 * ceil_div(self.batch, 64))
        if self._has_ring:  # Slots of 32 rows for each team.
            most_teams = max(80 // ceil_div(pitch, 32), 4)
            teams = min_dim(layers * ceil_div(self.batch, 32), most_teams)
            slabs = ceil_div(pitch, 32) * (gates if backward else 1)
            needed = max_dim(needed, teams * _RING_SLOTS * 32 * slabs * (72 if size == 4 else 64))
        if self.depth > 1:  # The feeds' results.
            needed += (self.depth - 1) * self.steps * units * (1 if backward else gates) * size
        return needed if isinstance(self.cell, str) else needed + 4 * self.cell.carried * units

    def residuals(self) -> Shapes:
        shapes = {
            "preactivations": self._per_token(self.pitch, self.slots),
            "h_before": self._per_token(self.pitch),
        }
        if self.cell == "lstm":
            shapes["c_before"] = self._per_token(self.pitch).update(dtype=np.float32)
        return shapes

    def forward(self, operands: Arrays, *, save: bool) -> Arrays:
        results = {"y": self._per_token(self.pitch)} | self._states("final_")
        if save:
            results |= self.residuals()
        # Single steps come in loops, where XLA would otherwise copy the state after each.
        parts = [part for part in "hc" if self.steps == 1 and f"initial_{part}" in operands]
        in_place = {f"initial_{part}": f"final_{part}" for part in parts}
        # `first_h` may be the same buffer as `initial_h`.
        if "first_h" in operands and self.dtype == np.float32:
            del in_place["initial_h"]
        scratch = self.workspace_bytes(backward=False)
        attributes = self._attributes(backward=False)
        return custom_call(
            FORWARD, operands, self._for_each(results), attributes, scratch, in_place
        )

    def backward(self, operands: Arrays, *, d_bias: bool, d_reset: bool) -> Arrays:
        results = {"d_projection": self._per_token(self.gates, self.pitch)}
        if self.cell == "gru":
            results["d_recurrent"] = results["d_projection"]
        results |= self._states("d_initial_")
        if d_bias:
            results["d_bias"] = self._per_row(self.slots, self.pitch)
        if d_reset:
            results |= self._states("d_reset_")
        attributes, scratch = self._attributes(backward=True), self.workspace_bytes(backward=True)
        return custom_call(BACKWARD, operands, self._for_each(results), attributes, scratch)

    def plan(self, device: Device, *, backward: bool) -> RnnPlan:
        return schedules.cheapest(self.plans(device, backward=backward))

    def plans(self, device: Device, *, backward: bool) -> schedules.Priced[RnnPlan]:
        cell: Any = {"cell": self.cell}
        if not isinstance(self.cell, str):
            cell = {"cell": "generated", "generated": self.cell}
        plans: schedules.Priced[RnnPlan] = loader.extension().rnn_plans(
            device,
            **cell,
            dtype=self.dtype.name,
            layers=self.layers,
            steps=self.steps,
            batch=self.batch,
            hidden=self.hidden,
            backward=backward,
            portable=self.portable,
            tensor_cores=self.tensor_cores,
            tf32x3=self.tf32x3,
            has_ring=self._has_ring,
            may_stream=self.may_stream,
            stages=self.stages,
            inputs=self.inputs,
        )
        return plans

    def explain(self, device: Device, *, backward: bool) -> str:
        text = self.describe(device, self.plan(device, backward=backward))
        text += ", which also projects the input" if self.inputs else ""
        return text + (f", for {self.depth} layers at once" if self.depth > 1 else "")

    def describe(self, device: Device, plan: RnnPlan) -> str:
        arithmetic = ", in three TF32 products" if self.tf32x3 else ""
        of = "Hopper " if device.instructions == "hopper" and not self.portable else ""
        if plan.kernel == "tiny":
            return "tiny kernel, by FMA"
        if plan.kernel == "resident":
            holder = "cluster" if plan.block_units < plan.width else "block"
            arithmetic = arithmetic if plan.tensor_cores else ", by FMA"
            return (
                f"resident {of}kernel, {plan.block_units} units a block, "
                f"{plan.tiles * plan.rows} rows a {holder}{arithmetic}"
            )
        if plan.kernel == "wide":
            return f"wide {of}kernel, {plan.rows} rows a team, {plan.teams} at a time"
        if plan.kernel == "streaming":
            blocks = f", {plan.splits} blocks a tile" if plan.splits > 1 else ""
            kept = ", with the weights on chip" if plan.keeps_weights else ""
            return f"streaming Hopper kernel, tiles of {plan.rows} by {plan.units}{blocks}{kept}"
        launches = "" if plan.cooperative else ", with a launch for each step"
        if plan.tensor_cores:
            return (
                f"stepwise kernel, on tensor cores, {plan.rows} rows a tile{arithmetic}{launches}"
            )
        return f"stepwise kernel, by FMA{launches}"

    def _for_each(self, results: Shapes) -> Shapes:
        each = (named_for(results, layer) for layer in range(self.depth))
        return {name: shape for own in each for name, shape in own.items()}

    def _per_token(self, *tail: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*self.tokens, self.directions, *tail), self.dtype)

    def _per_row(self, *tail: int) -> jax.ShapeDtypeStruct:
        shape = (self.tokens[0], self.directions, self.batch, *tail)
        return jax.ShapeDtypeStruct(shape, np.float32)

    def _states(self, stem: str) -> Shapes:
        parts = "hc" if self.cell == "lstm" else "h"
        return {stem + part: self._per_row(self.pitch) for part in parts}

    def _attributes(self, *, backward: bool) -> dict[str, Any]:
        family = "stack" if self.depth > 1 else "rnn"
        if self.inputs and schedules.is_forced("folded"):
            family = "folded"
        forced = schedules.attributes(family, functools.partial(self.plans, backward=backward))
        forced |= {"layers": np.int64(self.depth)} if self.depth > 1 else {}
        return (
            forced
            | self.limits()
            | {
                "cell": self.cell,
                "hidden": np.int64(self.hidden),
                "time_major": self.time_major,
                "reverse": self.reverse,
                "cell_clip": np.float32(math.inf if self.cell_clip is None else self.cell_clip),
            }
        )

    def limits(self) -> dict[str, Any]:
        """The attributes that say which kernels the planner may choose."""
        return {
            "portable": self.portable,
            "tensor_cores": self.tensor_cores,
            "split": self.tf32x3,  # Stored programs fix this name.
            "has_ring": self._has_ring,
            "may_stream": self.may_stream,
        }
