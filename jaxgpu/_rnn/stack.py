"""A stack of recurrent layers: all that the frameworks' modules and the converters share."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxgpu import _checks
from jaxgpu._rnn import api
from jaxgpu._rnn.weights import GATES_BY_FUNCTION, Layer, Layers, LSTMState, RNNWeights, draw

_FUNCTIONS: dict[str, Callable[..., Any]] = {"lstm": api.lstm, "gru": api.gru, "elman": api.elman}
_REALS = int, float, np.integer, np.floating


class Sizes(NamedTuple):
    cell: str
    input_size: int
    hidden_size: int
    num_layers: int = 1
    bidirectional: bool = False
    bias: bool = True
    proj_size: int | None = None

    def init(self, op: str, key: jax.Array, dtype: DTypeLike) -> Layers:
        count = _checks.size(op, "num_layers", self.num_layers, least=1)
        ways = 1 + _checks.flag(op, "bidirectional", self.bidirectional)
        shared = self.hidden_size, self.proj_size, self.bias, dtype
        inputs, layers = self.input_size, []
        for keys in jax.random.split(key, (count, ways)):
            own = [RNNWeights(**draw(op, k, self.cell, inputs, *shared)) for k in keys]
            layers.append(as_layer(own))
            inputs = ways * own[0].w_hh.shape[0]
        return Layers(layers)

    def shapes(self, op: str, dtype: DTypeLike) -> Layers:
        """With a `ShapeDtypeStruct` for each array."""
        shapes: Layers = jax.eval_shape(lambda: self.init(op, jax.random.key(0), dtype))
        return shapes


def directions(layer: Layer) -> tuple[RNNWeights, ...]:
    return (layer,) if isinstance(layer, RNNWeights) else tuple(layer)


def as_layer(own: list[RNNWeights]) -> Layer:
    return own[0] if len(own) == 1 else (own[0], own[1])


def checked(op: str, weights: Any, cell: str | None = None) -> tuple[Layers, Sizes]:
    """The weights, known to make one stack and with both biases or none, and their sizes."""
    layers = Layers([weights]) if isinstance(weights, RNNWeights) else weights
    if not isinstance(layers, Layers) or not layers:
        raise ValueError(
            f"{op}: weights must be an RNNWeights, or Layers of at least one, got "
            f"{type(weights).__name__}.\n"
            "For a bidirectional layer, pass Layers([(forward, backward)])."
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
            raise ValueError(f"{op}: {name} must be a matrix, got {given[name].shape}.")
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


# These names are written into checkpoints, so they never change.
def by_name(layers: Layers) -> dict[str, Any]:
    """As in "w_ih_l0" and "b_hh_l2_reverse"."""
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
    for name, value in decided.items():
        if options.get(name, value) != value:
            raise ValueError(f"{op}: these weights have {name}={value}, got {options[name]!r}.")
    return options | decided


def dropout_rate(op: str, rate: object) -> float:
    if isinstance(rate, bool) or not isinstance(rate, _REALS) or not 0 <= rate <= 1:
        raise ValueError(f"{op}: dropout must be a number from 0 to 1, got {rate!r}.")
    return float(rate)


def run(
    op: str,
    cell: str,
    layers: Layers,
    x: Any,
    state: Any,
    *,
    between: Callable[[jax.Array], jax.Array] = lambda y: y,
    dtype: DTypeLike | None = None,
    reset_state: Any = None,
    **options: Any,
) -> tuple[jax.Array, Any]:
    """Each state array is [layers * directions, *batch, H], as in PyTorch."""
    x = _checks.floats(op, "x", x)
    features = directions(layers[0])[0].w_ih.shape[0]
    if x.shape[-1:] != (features,):
        raise ValueError(f"{op}: x must have {features} features on its last axis, got {x.shape}.")
    x = x if dtype is None else x.astype(_checks.requested_dtype(op, "dtype", dtype))
    batch = x.shape[1:-1] if options.get("time_major") else x.shape[:-2]
    split = functools.partial(_for_each_layer, op, cell, layers, batch)
    starts = zip(split("state", state), split("reset_state", reset_state), strict=True)

    finals: list[Any] = []
    for layer, (start, restart) in zip(layers, starts, strict=True):
        x = between(x) if finals else x
        x, final = _FUNCTIONS[cell](x, layer, start, reset_state=restart, **options)
        finals.append(final)
    join = jnp.stack if isinstance(layers[0], RNNWeights) else jnp.concatenate
    return x, jax.tree.map(lambda *parts: join(parts), *finals)


def _for_each_layer(
    op: str, cell: str, layers: Layers, batch: tuple[int, ...], name: str, state: Any
) -> list[Any]:
    if state is None:
        return [None] * len(layers)
    if isinstance(state, tuple | list) != (cell == "lstm") or (cell == "lstm" and len(state) != 2):
        wanted = "an LSTMState(h, c)" if cell == "lstm" else "one array"
        raise ValueError(f"{op}: {name} must be {wanted}, got {type(state).__name__}.")
    ways = len(directions(layers[0]))

    def split(part: Any) -> list[jax.Array]:
        part = _checks.floats(op, name, part)
        full = (len(layers) * ways, *batch, *part.shape[-1:])
        if part.ndim == 1:
            return [part] * len(layers)
        if part.ndim != len(full) or part.shape[0] != full[0]:
            raise ValueError(
                f"{op}: each array of {name} must be [layers * directions, *batch, H] = {full}, "
                f"or [H], got {part.shape}."
            )
        return list(jnp.unstack(part)) if ways == 1 else jnp.split(part, len(layers))

    return list(map(LSTMState, *map(split, state))) if cell == "lstm" else split(state)
