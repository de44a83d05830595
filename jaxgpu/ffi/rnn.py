"""The recurrence's two custom calls. cc/rnn/problem.h describes the buffers.

Stored programs name these targets, so their meaning is fixed: a change that an old program would
notice needs a new name, beside the old one.
"""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxgpu.ffi import loader
from jaxgpu.ffi.call import Arrays, Shapes, custom_call
from jaxgpu.ffi.sizes import round_up

if TYPE_CHECKING:
    from _jaxgpu_cuda import Device

FORWARD = "jaxgpu_rnn_forward_v1"
BACKWARD = "jaxgpu_rnn_backward_v1"

GATES = {"lstm": 4, "gru": 3, "tanh": 1, "relu": 1}  # Column blocks in the weights.
SLOTS = GATES | {"gru": 4}  # Pre-activations: a GRU keeps the halves of its third gate apart.

_UNIT_ALIGNMENT = 8


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """One launch: N groups of R directions, each B rows of T steps with H units."""

    cell: str
    dtype: np.dtype[Any]
    tokens: tuple[int, ...]  # [N, T, B] or [N, B, T]
    directions: int
    hidden: int
    time_major: bool
    reverse: bool
    cell_clip: float | None
    portable: bool
    tensor_cores: bool

    @property
    def steps(self) -> int:
        return self.tokens[1 if self.time_major else 2]

    @property
    def batch(self) -> int:
        return self.tokens[2 if self.time_major else 1]

    @property
    def pitch(self) -> int:
        """H as the buffers hold it."""
        return round_up(self.hidden, _UNIT_ALIGNMENT)

    def workspace_bytes(self) -> int:
        """The stepwise forward kernel keeps two copies of h. No other kernel needs any."""
        return 2 * math.prod(self._per_row(self.pitch).shape) * self.dtype.itemsize

    def residuals(self) -> Shapes:
        shapes = {
            "preactivations": self._per_token(self.pitch, SLOTS[self.cell]),
            "h_before": self._per_token(self.pitch),
        }
        if self.cell == "lstm":
            shapes["c_before"] = self._per_token(self.pitch).update(dtype=np.float32)
        return shapes

    def forward(self, operands: Arrays, *, save: bool) -> Arrays:
        results = {"y": self._per_token(self.pitch)} | self._states("final_")
        if save:
            results |= self.residuals()
        return custom_call(FORWARD, operands, results, self._attributes(), self.workspace_bytes())

    def backward(self, operands: Arrays, *, d_bias: bool, d_reset: bool) -> Arrays:
        results = {"d_projection": self._per_token(GATES[self.cell], self.pitch)}
        if self.cell == "gru":
            results["d_recurrent"] = results["d_projection"]
        results |= self._states("d_initial_")
        if d_bias:
            results["d_bias"] = self._per_row(SLOTS[self.cell], self.pitch)
        if d_reset:
            results |= self._states("d_reset_")
        return custom_call(BACKWARD, operands, results, self._attributes())

    def explain(self, device: Device, *, backward: bool) -> str:
        plan = loader.extension().plan_rnn(
            device,
            cell=self.cell,
            itemsize=self.dtype.itemsize,
            layers=self.tokens[0] * self.directions,
            steps=self.steps,
            batch=self.batch,
            hidden=self.hidden,
            backward=backward,
            portable=self.portable,
            tensor_cores=self.tensor_cores,
        )
        if schedule := plan.resident:
            return (
                f"resident Hopper kernel, {schedule.block_units} units a block, "
                f"{schedule.tiles * schedule.rows} rows a cluster"
            )
        return f"stepwise kernel, {'on tensor cores' if plan.tensor_cores else 'by FMA'}"

    def _per_token(self, *tail: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*self.tokens, self.directions, *tail), self.dtype)

    def _per_row(self, *tail: int) -> jax.ShapeDtypeStruct:
        shape = (self.tokens[0], self.directions, self.batch, *tail)
        return jax.ShapeDtypeStruct(shape, np.float32)

    def _states(self, stem: str) -> Shapes:
        parts = "hc" if self.cell == "lstm" else "h"
        return {stem + part: self._per_row(self.pitch) for part in parts}

    def _attributes(self) -> dict[str, Any]:
        return {
            "cell": self.cell,
            "hidden": np.int64(self.hidden),
            "time_major": self.time_major,
            "reverse": self.reverse,
            "cell_clip": np.float32(math.inf if self.cell_clip is None else self.cell_clip),
            "portable": self.portable,
            "tensor_cores": self.tensor_cores,
        }
