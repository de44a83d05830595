"""Keras's recurrent layers."""

from typing import Any

import numpy as np

from jaxgpu import _checks
from jaxgpu._rnn import stack
from jaxgpu._rnn.api import Activation
from jaxgpu._rnn.weights import Layers, RNNWeights
from jaxgpu.convert._cells import RELU_HINT, warn_of_compute_dtype, warn_of_unused_activation

_OP = "from_keras"
_CELLS = {"LSTM": "lstm", "GRU": "gru", "SimpleRNN": "elman"}

_ON_THE_LOSS = "Add its penalty to your loss"
_AFTER_UPDATES = "Apply it to the weights after each update"
# The options that weights do not record, and what to do in place of each.
_NOT_CONVERTED = {
    "stateful": "Pass each call's final state to the next call as state=",
    "dropout": "It acts only in training, where you can apply a dropout to x",
    "recurrent_dropout": "It acts only in training, where dropping entries of w_hh comes closest",
    "kernel_regularizer": _ON_THE_LOSS,
    "recurrent_regularizer": _ON_THE_LOSS,
    "bias_regularizer": _ON_THE_LOSS,
    "activity_regularizer": _ON_THE_LOSS,
    "kernel_constraint": _AFTER_UPDATES,
    "recurrent_constraint": _AFTER_UPDATES,
    "bias_constraint": _AFTER_UPDATES,
}


def from_keras(layer: Any, *, activation: Activation = "tanh") -> Layers:
    """The weights of a built `LSTM`, `GRU` or `SimpleRNN`, its cell, or a `Bidirectional` of one.

    `activation` is what you will give `elman`. A `SimpleRNN` that has another is refused.
    An option that weights cannot hold, such as `stateful` or a dropout, gets a warning.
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
        cells = (
            "each direction's cell, and run the first"
            if directions[1:]
            else "layer.cell and run it"
        )
        raise ValueError(
            f"{_OP}: weights do not record go_backwards=True.\nConvert {cells} with "
            "reverse=True, which leaves y in time order where Keras reverses it."
        )
    own = [_weights(keras, direction, activation) for direction in directions]
    layers, sizes = stack.checked(_OP, Layers([stack.as_layer(own)]))
    _warn_of_options([layer, *directions, *(getattr(way, "cell", way) for way in directions)])
    warn_of_unused_activation(_OP, sizes.cell, activation)
    return layers


def _warn_of_options(parts: list[Any]) -> None:
    """Warns of unconverted options. `parts` holds the layer and all it wraps, a cell last."""
    for option, advice in _NOT_CONVERTED.items():
        if any(getattr(part, option, None) for part in parts):
            _checks.warn(_OP, f"the layer's {option} option is not converted. {advice}.")
    if not all(part.trainable for part in parts):
        _checks.warn(
            _OP, "trainable=False is not converted. Leave these weights out of your optimizer."
        )
    warn_of_compute_dtype(_OP, parts[-1].compute_dtype, parts[-1].variable_dtype)


def _weights(keras: Any, layer: Any, activation: str) -> RNNWeights:
    """The weights of one direction. A subclass may compute anything, so it is refused."""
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
