"""The recurrent op in its canonical form, which the reference and the kernels both implement.

N groups are independent layers with weights of their own; `vmap` over weights makes them. R is 1,
or 2 when a second set of weights runs in reverse. "..." is [N, T, B] or [N, B, T]. An LSTM with
a projection has outputs P wide; otherwise P is H. Those marked ? are optional.

    x           [..., D]                  y        [..., R, P]
    w_ih        [N, D, R, G, H]           final_h  [N, R, B, P]
    w_hh        [N, R, P, G, H]           final_c  [N, R, B, H]
    w_hr?       [N, R, H, P]
    b_ih?, b_hh?  [N, R, G, H]            both or neither
    lengths?    [N, B], int32; T or more means all steps
    resets?     [...], bool
    initial_h?, initial_c?, reset_h?, reset_c?, shaped like the final state

An op may hold a stack of layers of one size, with one direction and no projection. Each layer above
the first has its own weights and states, whose names end in "_l" and its number. `y` is the top
layer's. Such a layer may have `dropout`, a factor for each value of the `y` below it, and keeps
that `y` as the residual `below`.

The states are in `state_dtype`. Weights keep the dtype that they came in.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpu._checks import Implementation
from jaxgpu.ffi.call import Arrays, Shapes
from jaxgpu.ffi.primitive import Avals, Names
from jaxgpu.ffi.rnn import layer_of, named_for, stem_of

_WEIGHTS = ("w_ih", "w_hh", "w_hr", "b_ih", "b_hh")
MASKS = ("lengths", "resets")
# With more rows, the two exchanges of a fused LSTM with a projection cost more than they save.
MOST_CHAINED_ROWS = 32


@dataclasses.dataclass(frozen=True)
class Config:
    op: str  # The public function or layer, for messages.
    function: str  # The public function that `op` comes down to, which `explain` names.
    cell: str  # "lstm", "gru", "tanh" or "relu"
    time_major: bool
    reverse: bool
    cell_clip: float | None
    precision: str
    implementation: Implementation

    @property
    def state_parts(self) -> tuple[str, ...]:
        return ("h", "c") if self.cell == "lstm" else ("h",)


def state_dtype(x: Any) -> np.dtype[Any]:
    return np.dtype(np.float64 if x.dtype == np.float64 else np.float32)


def joined_bias(operands: Arrays, config: Config) -> jax.Array:
    """b_ih + b_hh, as [N, R, S, H] in `state_dtype`. A GRU's two biases for gate n stay apart."""
    b_ih, b_hh = (operands[name].astype(state_dtype(operands["x"])) for name in ("b_ih", "b_hh"))
    if config.cell != "gru":
        return b_ih + b_hh
    return jnp.concatenate([(b_ih + b_hh)[:, :, :2], b_ih[:, :, 2:], b_hh[:, :, 2:]], axis=2)


def depth(operands: Avals) -> int:
    """How many layers the op holds."""
    return 1 + max(map(layer_of, operands))


def weight_names(operands: Avals) -> list[str]:
    return [name for name in operands if stem_of(name) in _WEIGHTS]


def residual_names(config: Config) -> Names:
    """What is kept of each step for its derivatives. `Recurrence.residuals` has the shapes."""
    return ("preactivations", *(f"{part}_before" for part in config.state_parts))


def batch_axis(name: str, config: Config) -> int | None:
    """Where B lies in an operand, result or residual. None for weights."""
    if stem_of(name) in _WEIGHTS:
        return None
    if name == "lengths":
        return 1
    if name.startswith(("initial_", "reset_", "final_")):
        return 2
    return 2 if config.time_major else 1


def result_shapes(operands: Avals, config: Config) -> Shapes:
    x = operands["x"]
    groups, directions, outputs, _, hidden = operands["w_hh"].shape
    rows = (groups, directions, x.shape[batch_axis("x", config)])
    widths = {"h": outputs, "c": hidden}
    finals = {
        f"final_{part}": jax.ShapeDtypeStruct((*rows, widths[part]), state_dtype(x))
        for part in config.state_parts
    }
    shapes = {"y": jax.ShapeDtypeStruct((*x.shape[:3], directions, outputs), x.dtype)}
    for layer in range(depth(operands)):
        shapes |= named_for(finals, layer)
    return shapes
