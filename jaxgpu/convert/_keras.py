"""Keras's recurrent layers."""

from typing import Any

import numpy as np

from jaxgpu import _checks
from jaxgpu._rnn import stack
from jaxgpu._rnn.api import Activation
from jaxgpu._rnn.weights import Layers, RNNWeights
from jaxgpu.convert._cells import RELU_HINT

_OP = "from_keras"
_CELLS = {"LSTM": "lstm", "GRU": "gru", "SimpleRNN": "elman"}


def from_keras(layer: Any, *, activation: Activation = "tanh") -> Layers:
    """The weights of a built `LSTM`, `GRU` or `SimpleRNN`, its cell, or a `Bidirectional` of one.

    `activation` is what you will give `elman`. A `SimpleRNN` that has another is refused.
    """
    import keras

    _checks.one_of(_OP, "activation", activation, ("tanh", "relu"))
    if type(layer) is keras.layers.Bidirectional:
        if layer.merge_mode != "concat":
            raise ValueError(f"{_OP}: merge_mode must be 'concat', got {layer.merge_mode!r}.")
        directions = [layer.forward_layer, layer.backward_layer]
    else:
        directions = [layer]
    if getattr(directions[0], "go_backwards", False):
        raise ValueError(
            f"{_OP}: weights do not record go_backwards=True.\nConvert layer.cell and run it with "
            "reverse=True, which leaves y in time order where Keras reverses it."
        )
    own = [_weights(keras, direction, activation) for direction in directions]
    return stack.checked(_OP, Layers([stack.as_layer(own)]))[0]


def _weights(keras: Any, layer: Any, activation: str) -> RNNWeights:
    """A subclass may compute anything, so it is refused."""
    is_layer = type(layer) in [getattr(keras.layers, name) for name in (*_CELLS, "RNN")]
    cell = layer.cell if is_layer else layer
    kind = {getattr(keras.layers, f"{name}Cell"): k for name, k in _CELLS.items()}.get(type(cell))
    if kind is None:
        raise ValueError(
            f"{_OP}: layer must be one of Keras's {', '.join(_CELLS)}, their cells or a "
            f"Bidirectional, got {type(cell).__name__}."
        )
    if not cell.built:
        raise ValueError(f"{_OP}: the layer has no weights yet. Call or build it first.")
    if kind == "gru" and not cell.reset_after:
        raise ValueError(f"{_OP}: jaxgpu has no GRU with reset_after=False, which is another cell.")
    wanted = {"activation": "tanh", "recurrent_activation": "sigmoid"}
    for field, name in ({"activation": activation} if kind == "elman" else wanted).items():
        if (fn := getattr(cell, field)) is not keras.activations.get(name):
            hint = RELU_HINT if kind == "elman" and fn is keras.activations.relu else ""
            got = getattr(fn, "__name__", type(fn).__name__)
            raise ValueError(f"{_OP}: {field} must be {name}, got {got}.{hint}")

    def read(variable: Any) -> Any:
        array = np.array(keras.ops.convert_to_numpy(variable))
        if kind != "gru":
            return array
        z, r, n = np.split(array, 3, axis=-1)
        return np.concatenate([r, z, n], axis=-1)

    biases = np.atleast_2d(read(cell.bias)) if cell.use_bias else ()
    return RNNWeights(read(cell.kernel), read(cell.recurrent_kernel), *biases)
