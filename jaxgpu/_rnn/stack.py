"""A stack of recurrent layers: all that the frameworks' modules and the converters share."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxgpu import _checks
from jaxgpu._rnn import api, checks, stacking
from jaxgpu._rnn.weights import (
    GATES_BY_FUNCTION,
    Layer,
    Layers,
    LSTMState,
    RNNWeights,
    draw,
    has_projection,
    layout,
    split_key,
    stacked_hint,
)


class Sizes(NamedTuple):
    cell: str
    input_size: int
    hidden_size: int
    num_layers: int = 1
    bidirectional: bool = False
    bias: bool = True
    proj_size: int | None = None

    def init(self, op: str, key: jax.Array, dtype: DTypeLike) -> Layers:
        shapes = list(map(directions, self.shapes(op, dtype)))
        keys = split_key(op, key, (len(shapes), len(shapes[0])))
        return Layers(
            as_layer([RNNWeights(**draw(op, k, own[0])) for k in own_keys])
            for own, own_keys in zip(shapes, keys, strict=True)
        )

    def shapes(self, op: str, dtype: DTypeLike) -> Layers:
        """The stack's `Layers`, with a `ShapeDtypeStruct` in place of each array."""
        count = _checks.size(op, "num_layers", self.num_layers, least=1)
        ways = 1 + _checks.flag(op, "bidirectional", self.bidirectional)
        shared = self.hidden_size, self.proj_size, self.bias, dtype
        first = layout(op, self.cell, self.input_size, *shared)
        later = layout(op, self.cell, ways * first.w_hh.shape[0], *shared)
        return Layers(as_layer([like] * ways) for like in [first] + [later] * (count - 1))


def directions(layer: Layer) -> tuple[RNNWeights, ...]:
    return (layer,) if isinstance(layer, RNNWeights) else tuple(layer)


def as_layer(own: list[RNNWeights]) -> Layer:
    return own[0] if len(own) == 1 else (own[0], own[1])


def checked(op: str, weights: Any, cell: str | None = None) -> tuple[Layers, Sizes]:
    """Checks that the weights make one stack, and returns them with their sizes.

    If any bias is given, the missing ones become zeros.
    """
    layers = Layers([weights]) if isinstance(weights, RNNWeights) else weights
    if not isinstance(layers, Layers) or not layers:
        raise ValueError(
            f"{op}: weights must be an RNNWeights, or Layers of at least one, got "
            f"{type(weights).__name__}.{_wrapping_hint(weights)}"
        )
    for layer in layers:
        if isinstance(layer, Layers):
            raise ValueError(f"{op}: Layers cannot hold Layers. To stack two, add them: a + b.")
        own = directions(layer) if isinstance(layer, tuple | list) else ()
        if len(own) not in (1, 2) or not all(isinstance(w, RNNWeights) for w in own):
            raise ValueError(f"{op}: each layer must be an RNNWeights or a pair of them.")

    given = {name: _checks.floats(op, name, a) for name, a in by_name(layers).items()}
    for name in {"w_ih_l0", "w_hh_l0"} - given.keys():
        raise ValueError(f"{op}: {name} is missing.")
    for name in "w_ih_l0", "w_hh_l0", "w_hr_l0":
        if name in given and (given[name].ndim != 2 or 0 in given[name].shape[1:]):
            raise not_a_matrix(op, name, given[name].shape)
    outputs, columns = given["w_hh_l0"].shape
    hidden = given.get("w_hr_l0", given["w_hh_l0"]).shape[0]
    kinds = [kind for kind, gates in GATES_BY_FUNCTION.items() if gates * hidden == columns]
    if not kinds or cell not in (None, *kinds):
        gates = GATES_BY_FUNCTION[cell] if cell else "4, 3 or 1"
        raise ValueError(
            f"{op}: w_hh_l0 must be [H, G*H] with G = {gates}, got {outputs, columns}."
        )
    sizes = Sizes(
        kinds[0],
        given["w_ih_l0"].shape[0],
        hidden,
        num_layers=len(layers),
        bidirectional=len(directions(layers[0])) == 2,
        bias=any(name.startswith("b_") for name in given),
        proj_size=outputs if "w_hr_l0" in given else None,
    )

    wanted = by_name(sizes.shapes(op, jnp.float32))
    for name in sorted(given.keys() - wanted.keys()):
        raise ValueError(f"{op}: every layer must be like the first, but there is a {name}.")
    for name, like in wanted.items():
        if name not in given and not name.startswith("b_"):
            raise ValueError(f"{op}: every layer must be like the first, but {name} is missing.")
        if name not in given:
            given[name] = jnp.zeros(like.shape, given["w_hh_l0"].dtype)
        _checks.shape(op, name, given[name], "what the first layer implies", like.shape)
    return from_names(given), sizes


def _wrapping_hint(weights: Any) -> str:
    if isinstance(weights, Mapping):
        return "\nRead it first, with a function of jaxgpu.convert or jaxgpu.linen.from_params."
    if isinstance(weights, tuple | list) and weights:
        return (
            "\nFor a stack, pass Layers([first, second]). For a bidirectional layer, pass "
            "Layers([(forward, backward)])."
        )
    return ""


def not_a_matrix(op: str, name: str, shape: tuple[int, ...]) -> ValueError:
    hint = stacked_hint(op) if len(shape) > 2 else ""
    return ValueError(f"{op}: {name} must be a matrix, got {shape}.{hint}")


# These names are written into checkpoints, so they never change.
def by_name(layers: Layers) -> dict[str, Any]:
    """The arrays of a stack by name, such as "w_ih_l0" and "b_hh_l2_reverse"."""
    return {
        f"{field}_l{index}{suffix}": array
        for index, layer in enumerate(layers)
        for suffix, weights in zip(("", "_reverse"), directions(layer), strict=False)
        for field, array in weights._asdict().items()
        if array is not None
    }


def from_names(arrays: Mapping[str, Any]) -> Layers:
    """The inverse of `by_name`."""

    def weights(suffix: str) -> RNNWeights:
        fields: list[Any] = [arrays.get(field + suffix) for field in RNNWeights._fields]
        return RNNWeights(*fields)

    layers = []
    for index in itertools.takewhile(lambda i: f"w_hh_l{i}" in arrays, itertools.count()):
        suffixes = [s for s in (f"_l{index}", f"_l{index}_reverse") if "w_hh" + s in arrays]
        layers.append(as_layer(list(map(weights, suffixes))))
    return Layers(layers)


def with_sizes(op: str, sizes: Sizes, options: dict[str, Any]) -> dict[str, Any]:
    """A module's options, with those that its weights decide."""
    decided = {
        "num_layers": sizes.num_layers,
        "bidirectional": sizes.bidirectional,
        "use_bias": sizes.bias,
        "proj_size": sizes.proj_size,
    }
    if "proj_size" in options and not has_projection(options["proj_size"]):
        options = options | {"proj_size": None}
    for name, value in decided.items():
        if options.get(name, value) != value:
            raise ValueError(f"{op}: these weights have {name}={value}, got {options[name]!r}.")
    return options | decided


def dropout_rate(op: str, rate: Any, num_layers: int | None = None) -> float:
    """Checks a dropout rate.

    False is 0, as in JAX's own LSTM. True is refused, as it would drop everything.
    """
    number = 0.0 if rate is False or rate is np.False_ else _checks.real(rate)
    if not 0 <= number <= 1:
        raise ValueError(
            f"{op}: dropout must be a number from 0 to 1, got {rate!r}.{_checks.static_hint(rate)}"
        )
    if number and num_layers == 1:
        _checks.warn(
            op,
            f"dropout={rate} has no effect with one layer, as it acts only between layers. "
            "To drop some of y, apply a dropout to it.",
        )
    return float(number)


def run(
    op: str,
    cell: str,
    layers: Layers,
    x: Any,
    state: Any,
    *,
    between: stacking.Between | None = None,
    dtype: DTypeLike | None = None,
    lengths: Any = None,
    resets: Any = None,
    reset_state: Any = None,
    **options: Any,
) -> tuple[jax.Array, Any]:
    """Runs a module's stack. Each state is [layers * directions, *batch, H], as in PyTorch."""
    x = checks.inputs(op, x)
    w_ih = directions(layers[0])[0].w_ih
    if w_ih.ndim != 2:
        raise not_a_matrix(op, "w_ih_l0", w_ih.shape)
    if x.shape[-1:] != w_ih.shape[:1]:
        raise ValueError(
            f"{op}: x must have {w_ih.shape[0]} features on its last axis, got {x.shape}."
        )
    x = x if dtype is None else _checks.as_dtype(x, _checks.requested_dtype(op, "dtype", dtype))
    kind = api.elman_cell(op, options.pop("activation", "tanh")) if cell == "elman" else cell
    options = {"precision": None, "implementation": None, "time_major": False} | options
    x, config = api.configure(op, kind, x, **options, function=cell)
    y, final = stacking.run(config, x, layers, state, reset_state, lengths, resets, between)
    return y, LSTMState(*final) if cell == "lstm" else final[0]


def step(
    op: str,
    call: Callable[..., tuple[jax.Array, Any]],
    x: Any,
    state: Any,
    reset: Any,
    reset_state: Any,
    *,
    time_major: bool,
    bidirectional: bool,
) -> tuple[jax.Array, Any]:
    """One time step of a module, as a sequence of one through its `call`."""
    if bidirectional:
        raise ValueError(f"{op}: a bidirectional layer needs the whole sequence. Call it instead.")
    x = checks.inputs(op, x)
    reset = checks.step_flags(op, x, reset, reset_state)
    time = 0 if time_major else x.ndim - 1
    masks = {}
    if reset is not None:
        masks = {"resets": jnp.expand_dims(reset, time), "reset_state": reset_state}
    y, state = call(jnp.expand_dims(x, time), state, **masks)
    return jnp.squeeze(y, time), state


def initializer_of(name: str, kernel: Any, recurrent_kernel: Any, bias: Any) -> Any:
    """Which of Flax's three initializers makes the array of this name."""
    return bias if name.startswith("b_") else recurrent_kernel if "w_hh" in name else kernel
