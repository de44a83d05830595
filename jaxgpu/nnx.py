"""Recurrent layers for Flax NNX."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, ParamSpec, Self, TypeVar

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import ArrayLike, DTypeLike

try:
    from flax import nnx
    from flax.errors import TraceContextError
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("jaxgpu.nnx needs Flax: pip install flax") from error

from jaxgpu._checks import Implementation
from jaxgpu._drop_in import api as drop_in
from jaxgpu._precision import PrecisionLike
from jaxgpu._rewrite.rewriter import Rewriter
from jaxgpu._rnn import stack
from jaxgpu._rnn.api import Activation
from jaxgpu._rnn.weights import Layers, RNNWeights
from jaxgpu._scan import api as scans

__all__ = ["GRU", "LSTM", "Elman", "fuse_scans", "with_precision"]

P = ParamSpec("P")
R = TypeVar("R")


class _Recurrent(nnx.Module):
    cell: ClassVar[str]

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        dropout: float = 0.0,
        use_bias: bool = True,
        proj_size: int | None = None,
        time_major: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        implementation: Implementation = None,
        kernel_init: Initializer | None = None,
        recurrent_kernel_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        op = type(self).__name__
        if not hasattr(rngs, "params"):
            raise TypeError(f"{op}: rngs must be an nnx.Rngs, got {type(rngs).__name__}.")
        sizes = stack.Sizes(
            self.cell, in_features, hidden_features, num_layers, bidirectional, use_bias, proj_size
        )
        arrays = stack.by_name(sizes.init(op, rngs.params(), param_dtype))
        for name, array in arrays.items():
            if make := stack.initializer_of(name, kernel_init, recurrent_kernel_init, bias_init):
                array = make(rngs.params(), array.shape, array.dtype)
            setattr(self, name, nnx.Param(array))
        self.names = tuple(arrays)
        rate = stack.dropout_rate(op, dropout, num_layers)
        self.dropout = nnx.Dropout(rate, rngs=rngs if rate else None)
        self.time_major, self.dtype = time_major, dtype
        self.precision, self.implementation = precision, implementation

    @classmethod
    def from_weights(cls, weights: Layers | RNNWeights, **options: Any) -> Self:
        """A layer with these weights, which give its sizes. The options are the constructor's."""
        op = f"{cls.__name__}.from_weights"
        layers, sizes = stack.checked(op, weights, cls.cell)
        if options.get("dropout") and "rngs" not in options:
            raise ValueError(f"{op}: dropout needs rngs=nnx.Rngs(seed).")
        options.setdefault("rngs", nnx.Rngs(0))
        module = cls(sizes.input_size, sizes.hidden_size, **stack.with_sizes(op, sizes, options))
        for name, array in stack.by_name(layers).items():
            setattr(module, name, nnx.Param(array.astype(options.get("param_dtype", array.dtype))))
        return module

    @property
    def weights(self) -> Layers:
        return stack.from_names({name: getattr(self, name)[...] for name in self.names})

    def __call__(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        reset_state: Any = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> tuple[jax.Array, Any]:
        """Returns the last layer's `y`, and every layer's final state.

        The arguments are those of `jaxgpu.lstm`, but each state array is
        [num_layers * directions, *batch, H]. The last two are those of `nnx.Dropout`.
        """
        return stack.run(
            type(self).__name__,
            self.cell,
            self.weights,
            x,
            state,
            between=lambda y: self.dropout(y, deterministic=deterministic, rngs=rngs),
            dtype=self.dtype,
            lengths=lengths,
            resets=resets,
            reset_state=reset_state,
            time_major=self.time_major,
            precision=self.precision,
            implementation=self.implementation,
            **self._cell_options(),
        )

    def step(
        self,
        x: ArrayLike,
        state: Any,
        *,
        reset: ArrayLike | None = None,
        reset_state: Any = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> tuple[jax.Array, Any]:
        """One time step of the whole stack: `x` is [*batch, D], and `y` is [*batch, H].

        `state` is as a call returns it, or None for zeros. Rows where `reset` [*batch] is true
        start from `reset_state` instead.
        """
        return stack.step(
            f"{type(self).__name__}.step",
            functools.partial(self, deterministic=deterministic, rngs=rngs),
            x,
            state,
            reset,
            reset_state,
            time_major=self.time_major,
            bidirectional="w_hh_l0_reverse" in self.names,
        )

    def _cell_options(self) -> dict[str, Any]:
        return {}


class LSTM(_Recurrent):
    """A stack of LSTM layers, like PyTorch's. Its state is an `LSTMState(h, c)`.

    >>> layer = LSTM(16, 64, num_layers=2, bidirectional=True, rngs=nnx.Rngs(0))
    >>> y, (h, c) = layer(jnp.ones((8, 100, 16)))
    >>> y.shape, h.shape
    ((8, 100, 128), (4, 8, 64))

    Args:
        dropout: The rate between layers, so none follows the last. `eval()` turns it off.
        dtype: What `x` is cast to, and so the layer computes in. None leaves it as it is.
        kernel_init, recurrent_kernel_init, bias_init: For `w_ih` and `w_hr`, for `w_hh`, and for
            each bias. Each makes a whole array, with all its gates. None is uniform on ±1/sqrt(H).
        proj_size, cell_clip, time_major, precision, implementation: As for `RNNWeights.init` and
            `jaxgpu.lstm`.
    """

    cell = "lstm"

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        cell_clip: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(in_features, hidden_features, **options)
        self.cell_clip = cell_clip

    def _cell_options(self) -> dict[str, Any]:
        return {"cell_clip": self.cell_clip}


class GRU(_Recurrent):
    """A stack of GRU layers. It is made and called like `LSTM`, but its state is `h` alone."""

    cell = "gru"


class Elman(_Recurrent):
    """A stack of Elman layers: like `GRU`, with an `activation` of "tanh" or "relu"."""

    cell = "elman"

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        activation: Activation = "tanh",
        **options: Any,
    ) -> None:
        super().__init__(in_features, hidden_features, **options)
        self.activation = activation

    def _cell_options(self) -> dict[str, Any]:
        return {"activation": self.activation}


def with_precision(
    fn: Callable[P, R],
    precision: PrecisionLike = "highest",
    *,
    implementation: Implementation = None,
) -> Callable[P, R]:
    """`jaxgpu.with_precision` for modules that update themselves, as Dropout and BatchNorm do.

    NNX forbids that under a transformation other than its own. Here `fn` may be such a module or
    its method, and so may an argument. Whatever `fn` does to them is carried back, as under
    `nnx.jit`: new values, new or deleted attributes, and flags such as those that `eval()` sets. A
    module that `fn` only closes over cannot be changed.
    """
    return _with_updates(drop_in.rewriter_for(fn, precision, implementation), fn)


def fuse_scans(
    fn: Callable[P, R], *, precision: PrecisionLike = None, implementation: Implementation = None
) -> Callable[P, R]:
    """`jaxgpu.fuse_scans` for modules that update themselves, under `with_precision`'s rules."""
    return _with_updates(scans.rewriter_for(fn, precision, implementation), fn)


def _with_updates(rewriter: Rewriter, fn: Callable[..., R]) -> Callable[..., R]:
    """Passes modules in and out of the rewriter's trace as plain state, as NNX's `jit` does."""
    if inspect.ismethod(fn):
        return functools.partial(_with_updates(rewriter, fn.__func__), fn.__self__)
    if isinstance(fn, functools.partial):
        return functools.partial(_with_updates(rewriter, fn.func), *fn.args, **fn.keywords)

    def is_node(value: object) -> bool:
        return nnx.graph.is_graph_node(value) or isinstance(value, nnx.Variable)

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> R:
        tag = object()
        # Check first that the modules can be updated: NNX would fail only after emptying them.
        try:
            given = nnx.List(filter(is_node, jax.tree.leaves((fn, args, kwargs), is_node)))
            nnx.update(given, nnx.state(given))
        except TraceContextError:  # The modules belong to an outer trace, so they are read-only.
            read_only: R = rewriter.wrap(fn)(*args, **kwargs)
            return read_only

        def on_state(state: Any) -> Any:
            own_fn, own_args, own_kwargs = given = nnx.from_tree(state, ctxtag=tag, is_inner=True)
            nodes = list(filter(is_node, jax.tree.leaves(given, is_node)))
            return nnx.to_tree((nodes, own_fn(*own_args, **own_kwargs)), ctxtag=tag)

        with nnx.update_context(tag):
            after = rewriter.wrap(on_state)(nnx.to_tree((fn, args, kwargs), ctxtag=tag))
            result: R = nnx.from_tree(after, ctxtag=tag, is_inner=False)[1]
        return result

    return wrapped
