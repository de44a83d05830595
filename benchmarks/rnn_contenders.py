"""A layer or a stack three ways: jaxgpu, a tuned lax.scan, and cuDNN through PyTorch.

All take the same time-major data, with weights in its dtype, and include the input projection.
Training is the forward pass and the gradients of the input and of every weight.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpu
from jaxgpu._timing import by_the_clock

GATES = {"lstm": 4, "gru": 3, "relu": 1}

Weights = list[list[jaxgpu.RNNWeights]]


class Workload(NamedTuple):
    cell: str
    directions: int
    steps: int
    batch: int
    inputs: int
    hidden: int
    layers: int = 1
    projection: int = 0

    def data(self, dtype: str) -> tuple[np.ndarray, Weights, np.ndarray]:
        """x, the weights of each direction of each layer, and the cotangent of y."""
        rng = np.random.default_rng(0)
        columns, bound = GATES[self.cell] * self.hidden, self.hidden**-0.5
        outputs = self.projection or self.hidden

        def draw(inputs: int) -> jaxgpu.RNNWeights:
            shapes = [(inputs, columns), (outputs, columns), (columns,), (columns,)]
            shapes += [(self.hidden, outputs)] * bool(self.projection)
            return jaxgpu.RNNWeights(*(rng.uniform(-bound, bound, s).astype(dtype) for s in shapes))

        widths = [self.inputs] + [self.directions * outputs] * (self.layers - 1)
        weights = [[draw(width) for _ in range(self.directions)] for width in widths]
        x, d_y = (
            rng.standard_normal((self.steps, self.batch, width), np.float32).astype(dtype)
            for width in (self.inputs, self.directions * outputs)
        )
        return x, weights, d_y


def jaxgpu_layer(cell: str, x: jax.Array, weights: Weights, **options: Any) -> jax.Array:
    given = jaxgpu.Layers(tuple(own) if len(own) == 2 else own[0] for own in weights)
    if cell == "relu":
        return jaxgpu.elman(x, given, activation="relu", time_major=True, **options)[0]
    return getattr(jaxgpu, cell)(x, given, time_major=True, **options)[0]


def project(cell: str, w: jaxgpu.RNNWeights, x: jax.Array) -> jax.Array:
    return x @ w.w_ih + (w.b_ih if cell == "gru" else w.b_ih + w.b_hh)


def plain_step(cell: str, w: jaxgpu.RNNWeights, from_x: jax.Array, h: jax.Array, c: Any) -> Any:
    from_h = h.astype(from_x.dtype) @ w.w_hh
    if cell == "relu":
        return jax.nn.relu(from_x + from_h), None
    if cell == "gru":
        x_r, x_z, x_n = jnp.split(from_x, 3, axis=-1)
        h_r, h_z, h_n = jnp.split(from_h + w.b_hh, 3, axis=-1)
        n = jnp.tanh(x_n + jax.nn.sigmoid(x_r + h_r) * h_n)
        return n + jax.nn.sigmoid(x_z + h_z) * (h - n), None
    i, f, g, o = jnp.split(from_x + from_h, 4, axis=-1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    h = jax.nn.sigmoid(o) * jnp.tanh(c)
    return h if w.w_hr is None else h.astype(from_x.dtype) @ w.w_hr, c


def scan_layer(cell: str, x: jax.Array, weights: Weights) -> jax.Array:
    """The projection is hoisted, the loop unrolled by 8, and both directions share each step."""

    def direction(x: jax.Array, w: jaxgpu.RNNWeights) -> jax.Array:
        def step(state: Any, from_x: jax.Array) -> Any:
            state = plain_step(cell, w, from_x, *state)
            return state, state[0]

        zero = w.zero_state(x.shape[1], dtype=x.dtype)
        start = tuple(zero) if cell == "lstm" else (zero, None)
        return jax.lax.scan(step, start, project(cell, w, x), unroll=8)[1]

    for own in weights:
        if len(own) == 1:
            x = direction(x, own[0])
            continue
        both = jax.tree.map(lambda *pair: jnp.stack(pair), *own)
        y = jax.vmap(direction, (1, 0), 1)(jnp.stack([x, x[::-1]], 1), both)
        x = jnp.concatenate([y[:, 0], y[::-1, 1]], axis=-1)
    return x


def jax_program(layer: Callable[..., jax.Array], cell: str, train: bool) -> Any:
    def program(x: jax.Array, weights: Weights, d_y: jax.Array) -> Any:
        if not train:
            return layer(cell, x, weights), ()
        y, back = jax.vjp(lambda x, weights: layer(cell, x, weights), x, weights)
        return y, back(d_y)

    return jax.jit(program)


def cudnn_call(workload: Workload, data: Any, train: bool, depth: int = 1) -> Callable[[], Any]:
    """A call that returns y, and in training the gradients of x and of PyTorch's parameters.

    cuDNN is given `depth` layers at a time.
    """
    import torch

    x, d_y = (torch.as_tensor(a, device="cuda").detach() for a in (data[0], data[2]))
    kind = {"lstm": torch.nn.LSTM, "gru": torch.nn.GRU, "relu": torch.nn.RNN}[workload.cell]
    options = {"bidirectional": workload.directions == 2, "device": "cuda", "dtype": x.dtype}
    options |= {"nonlinearity": "relu"} if workload.cell == "relu" else {}
    options |= {"proj_size": workload.projection} if workload.projection else {}
    widths = [len(layer[0].w_ih) for layer in data[1][::depth]]
    parts = [kind(width, workload.hidden, depth, **options).train(train) for width in widths]
    parameters = [parameter for part in parts for parameter in part.parameters()]
    with torch.no_grad():
        for parameter, value in zip(parameters, jax.tree.leaves(data[1]), strict=True):
            parameter.copy_(torch.as_tensor(value, device="cuda").t())
    for part in parts:
        part.flatten_parameters()
    x.requires_grad_(train)

    def call() -> Any:
        with torch.set_grad_enabled(train):
            y = functools.reduce(lambda y, part: part(y)[0], parts, x)
        return y.detach(), train and torch.autograd.grad(y, [x, *parameters], d_y)

    return call


def time_cudnn(
    workload: Workload, data: Any, train: bool, tf32: bool = True, **clock: Any
) -> tuple[float, Any]:
    """The microseconds and results of one call or a call for each layer, whichever is quicker."""
    import torch

    torch.backends.cudnn.allow_tf32 = tf32
    calls = (cudnn_call(workload, data, train, depth) for depth in {1, workload.layers})
    return min((time_as_a_graph(call, **clock) for call in calls), key=lambda timed: timed[0])


def time_as_a_graph(call: Callable[[], Any], **clock: Any) -> tuple[float, Any]:
    import torch

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # Capture needs a warm-up, off the default stream.
        call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        results = call()
    return by_the_clock(graph.replay, lambda _: torch.cuda.synchronize(), **clock), results
