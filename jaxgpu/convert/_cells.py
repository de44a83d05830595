"""The cells of Flax and Equinox."""

import inspect
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxgpu import _checks
from jaxgpu._rnn import stack
from jaxgpu._rnn.api import Activation
from jaxgpu._rnn.weights import Layers, RNNWeights

_FLAX_CELLS = {
    "LSTMCell": "lstm",
    "OptimizedLSTMCell": "lstm",
    "GRUCell": "gru",
    "SimpleCell": "elman",
}
# What linen puts before a class's name for scan, vmap, remat and jit. They leave a step as it is.
_LIFTS = ("Scan", "Vmap", "Checkpoint", "Jit")
_FUNCTIONS = {
    "sigmoid": (jax.nn.sigmoid, jax.lax.logistic),
    "tanh": (jnp.tanh, jax.lax.tanh),
    "relu": (jax.nn.relu,),
}


def from_linen(cell: Any, params: Mapping[str, Any], *, activation: Activation = "tanh") -> Layers:
    """The weights of linen's `LSTMCell`, `OptimizedLSTMCell`, `GRUCell` or `SimpleCell`.

    Args:
        cell: The module, which knows its activations. Its class may be lifted by `nn.scan`,
            `nn.vmap`, `nn.remat` or `nn.jit`.
        params: Its own params, or the variables that its `init` returned.
        activation: What you will give `elman`. A `SimpleCell` that has another is refused.
    """
    from flax import linen as nn

    op = "from_linen"
    kind = _flax_kind(op, nn, cell, activation)
    if not isinstance(params, Mapping):
        raise TypeError(f"{op}: params must be a mapping, got {type(params).__name__}.")
    params = nn.unbox(params.get("params", params))
    gates = {"lstm": "ifgo", "gru": "rzn", "elman": [""]}[kind]
    biased = {"lstm": ["hi", "hf", "hg", "ho"], "gru": ["ir", "iz", "in", "hn"], "elman": ["i"]}
    inputs, recurrent = ([side + gate for gate in gates] for side in "ih")
    for name in inputs + recurrent:
        for leaf in ("kernel", "bias") if name in biased[kind] else ("kernel",):
            if leaf not in params.get(name, {}):
                raise ValueError(
                    f"{op}: {name}/{leaf} is missing from the params, which hold {list(params)}."
                )
    if unused := sorted(params.keys() - {*inputs, *recurrent}):
        _checks.warn(op, f"the params hold {', '.join(unused)}, which this cell does not use.")
    dense = [
        {n: (params[n]["kernel"], params[n].get("bias")) for n in s} for s in (inputs, recurrent)
    ]
    return _from_dense(op, kind, cell, *dense)


def from_nnx(cell: Any, *, activation: Activation = "tanh") -> Layers:
    """The weights of one of the same four cells in NNX. `activation` is as in `from_linen`."""
    from flax import nnx

    op = "from_nnx"
    kind = _flax_kind(op, nnx, cell, activation)
    sides = [["dense_i"], ["dense_h"]]
    if type(cell) is nnx.LSTMCell:
        sides = [["ii", "if_", "ig", "io"], ["hi", "hf", "hg", "ho"]]

    def arrays(linear: Any) -> tuple[jax.Array, jax.Array | None]:
        if type(linear) is not nnx.Linear:
            raise ValueError(f"{op}: the cell's parts must be Linear, got {type(linear).__name__}.")
        return linear.kernel[...], None if linear.bias is None else linear.bias[...]

    dense = [{name: arrays(getattr(cell, name)) for name in side} for side in sides]
    return _from_dense(op, kind, cell, *dense)


def from_equinox(cell: Any) -> Layers:
    """The weights of an `eqx.nn.LSTMCell` or `eqx.nn.GRUCell`."""
    import equinox as eqx

    op = "from_equinox"
    kind = {eqx.nn.LSTMCell: "lstm", eqx.nn.GRUCell: "gru"}.get(type(cell))
    if kind is None:
        raise ValueError(f"{op}: cell must be an LSTMCell or a GRUCell, got {_name(type(cell))}.")
    if cell.weight_ih.ndim != 2:
        raise stack.not_a_matrix(op, "weight_ih", cell.weight_ih.shape)
    b_hh = None
    if kind == "gru" and cell.use_bias:
        b_hh = jnp.pad(cell.bias_n, (2 * cell.hidden_size, 0))
    weights = RNNWeights(cell.weight_ih.T, cell.weight_hh.T, cell.bias, b_hh)
    return stack.checked(op, weights, kind)[0]


def _flax_kind(op: str, library: Any, cell: Any, activation: str) -> str:
    """Checks a Flax cell and returns its kind. A subclass may compute anything, so is refused."""
    _checks.one_of(op, "activation", activation, ("tanh", "relu"))
    stock, runs_in_reverse = _unlifted(op, type(cell))
    kind = {getattr(library, name): kind for name, kind in _FLAX_CELLS.items()}.get(stock)
    if kind is None:
        raise ValueError(
            f"{op}: cell must be one of {library.__name__}'s {', '.join(_FLAX_CELLS)}, got "
            f"{_name(stock)}.{_cell_hint(library, cell, stock)}"
        )
    if getattr(cell, "residual", False):
        raise ValueError(f"{op}: jaxgpu has no cell with residual=True.")
    wanted = {"gate_fn": "sigmoid", "activation_fn": "tanh"}
    for field, name in ({"activation_fn": activation} if kind == "elman" else wanted).items():
        if (fn := getattr(cell, field)) not in _FUNCTIONS[name]:
            hint = RELU_HINT if kind == "elman" and fn in _FUNCTIONS["relu"] else ""
            raise ValueError(f"{op}: {field} must be {name}, got {_name(fn)}.{hint}")
    if getattr(cell, "carry_init", None) not in (None, jax.nn.initializers.zeros):
        _checks.warn(
            op,
            "the cell's carry_init is not converted, and jaxgpu starts from zero. "
            "Pass the first state to the layer as state=.",
        )
    if runs_in_reverse:
        _checks.warn(op, "weights do not record the scan's direction. Run them with reverse=True.")
    warn_of_unused_activation(op, kind, activation)
    return kind


def _unlifted(op: str, cls: type) -> tuple[type, bool]:
    """The class under linen's lifted transformations, and whether one is a scan in reverse."""
    runs_in_reverse = False
    while cls.__module__ == "flax.linen.transforms":
        (inner,) = cls.__bases__
        if (lift := cls.__name__.removesuffix(inner.__name__)) not in _LIFTS:
            raise ValueError(
                f"{op}: nn.{lift.lower()} may change what the cell computes from its params.\n"
                "Pass the plain cell, with the params as it would see them."
            )
        runs_in_reverse |= bool(_lift_options(vars(cls).get("__call__")).get("reverse"))
        cls = inner
    return cls, runs_in_reverse


def _lift_options(method: Any) -> Mapping[str, Any]:
    """The keywords of a lifted transformation, which linen keeps only in the method's closure."""
    while inspect.isfunction(method):
        if "trafo_kwargs" in (closure := inspect.getclosurevars(method).nonlocals):
            return dict(closure["trafo_kwargs"])
        method = getattr(method, "__wrapped__", None)
    return {}


def _cell_hint(library: Any, cell: Any, cls: type) -> str:
    if isinstance(cell, type):
        return f"\nPass an instance of {cell.__name__}, and not the class."
    if hasattr(cell, "cell"):
        return "\nPass its .cell."
    if cls.__name__ in _FLAX_CELLS and not isinstance(cell, library.Module):
        return f"\nThis one is from {cls.__module__}, which has a converter of its own."
    return ""


def warn_of_unused_activation(op: str, kind: str, activation: str) -> None:
    if kind != "elman" and activation != "tanh":
        _checks.warn(op, f"activation={activation!r} has no effect, as it is for Elman cells only.")


def warn_of_compute_dtype(op: str, computed_in: Any, stored_in: Any) -> None:
    if computed_in is not None and (dtype := jnp.dtype(computed_in)) != jnp.dtype(stored_in):
        _checks.warn(
            op,
            f"weights do not record that the cell computes in {dtype}. jaxgpu computes in the "
            "dtype of x, so cast x, or give the layer that dtype.",
        )


RELU_HINT = '\nWeights do not record it, so pass activation="relu" both here and to the layer.'


def _name(value: Any) -> str:
    return str(getattr(value, "__name__", value))


def _from_dense(op: str, kind: str, cell: Any, *sides: dict[str, tuple[Any, Any]]) -> Layers:
    """Joins the gates' (kernel, bias or None) into a layer. `sides` has x's gates, and then h's."""

    def join(side: dict[str, tuple[Any, Any]]) -> tuple[jax.Array, jax.Array]:
        kernels: list[jax.Array] = []
        biases = []
        for name, (w, b) in side.items():
            w = _checks.floats(op, f"{name}/kernel", w)
            if w.ndim != 2:
                raise stack.not_a_matrix(op, f"{name}/kernel", w.shape)
            kernels.append(w)
            _checks.shape(op, f"{name}/kernel", w, "like the first gate's", kernels[0].shape)
            b = jnp.zeros_like(w, shape=w.shape[1]) if b is None else b
            biases.append(_checks.floats(op, f"{name}/bias", b))
            _checks.shape(op, f"{name}/bias", biases[-1], "as wide as its kernel", w.shape[1:])
        return jnp.concatenate(kernels, axis=-1), jnp.concatenate(biases)

    (w_ih, b_ih), (w_hh, b_hh) = map(join, sides)
    warn_of_compute_dtype(op, cell.dtype, w_hh.dtype)
    return stack.checked(op, RNNWeights(w_ih, w_hh, b_ih, b_hh), kind)[0]
