"""Seeded random recurrent cells in ordinary JAX, and loops that only look like cells.

A step feeds each state through a few pieces. A piece takes a scope and a value [..., n], and gives
a value [..., m]. It asks the scope for its sizes, parameters and inputs, and the scope makes the
same choices at every call.

Every piece is smooth, with a slope of about 1 or less, so rounding errors stay small. A maximum
has a clear winner, which an input picks. Custom rules are deliberately not the true derivative, so
that a program whose rule was dropped gives other gradients.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WIDTHS = (1, 2, 3, 5, 7, 8, 9, 12, 15, 16, 17, 20, 21, 24, 31, 32, 33, 35, 45, 48, 63, 64, 65, 70)


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    description: str
    params: Any
    init: Any
    xs: Any
    reverse: bool
    step: Callable[[Any, Any, Any], Any]  # (params, carry, x) -> (carry, y)
    features: frozenset[str] = frozenset()  # The names of its pieces, updates and outputs.

    @property
    def arguments(self):
        return self.params, self.init, self.xs

    def run(self, scan, params, init, xs):
        return scan(functools.partial(self.step, params), init, xs, reverse=self.reverse)

    def astype(self, dtype):
        """The same loop, with its floats converted."""
        params, init, xs = jax.tree.map(
            lambda a: a.astype(dtype) if jnp.issubdtype(a.dtype, jnp.floating) else a,
            self.arguments,
        )
        return dataclasses.replace(self, params=params, init=init, xs=xs)


class Scope:
    """One call of a step. Given `steps`, it also makes each array when it is first asked for."""

    def __init__(self, seed, without, params, carry, x, steps=None):
        self.choices, self.values = (np.random.default_rng([seed, i]) for i in (1, 2))
        self.without, self.steps = without, steps
        self.params, self.carry, self.x = params, carry, x
        self.rows = carry["h0"].shape[:-1]
        self.next, self.names, self.arrays = {}, [], 0

    def choose(self, *options):
        return options[self.choices.integers(len(options))]

    def width(self):
        return self.choose(*WIDTHS, *self.rows * 4)

    def divisor(self, n):
        return self.choose(*([d for d in range(2, n) if n % d == 0] or [1, n]))

    def apply(self, table, *arguments):
        name = self.choose(*(name for name in table if name not in self.without))
        self.names.append(name)
        return table[name](self, *arguments)

    def array(self, store, kind, make):
        self.arrays += 1
        name = f"{kind}{self.arrays}"
        if self.steps is None:
            return store[name]
        store[name] = np.asarray(make())
        return jnp.asarray(store[name][0] if store is self.x else store[name])

    def parameter(self, *shape, low=-0.5, high=0.5):
        return self.array(
            self.params, "p", lambda: np.float32(self.values.uniform(low, high, shape))
        )

    def weight(self, *shape, fan_in=None):
        bound = (2 / (fan_in or shape[-2])) ** 0.5
        return self.parameter(*shape, low=-bound, high=bound)

    def floats(self, *shape):
        size = self.steps, *shape
        return self.array(self.x, "x", lambda: np.float32(self.values.uniform(-1, 1, size)))

    def integers(self, limit, *shape):
        size = self.steps, *shape
        return self.array(self.x, "n", lambda: self.values.integers(limit, size=size, dtype="i4"))

    def flags(self):
        """One for each row, as [..., 1]."""
        size = self.steps, *self.rows
        return self.array(self.x, "flag", lambda: self.values.random(size) < 0.3)[..., None]

    def accumulator(self, shape, dtype):
        """The name and the value of one more leaf of the carry."""
        value = self.array(self.carry, "sum", lambda: np.ones(shape, dtype))
        return f"sum{self.arrays}", value

    def state(self):
        return self.carry[self.choose(*sorted(name for name in self.carry if name[0] == "h"))]

    def fit(self, v, width):
        """A value of that width, by a product only if it takes one."""
        return v if v.shape[-1] == width else v @ self.weight(v.shape[-1], width)

    def grouped(self, v):
        return v.reshape(*self.rows, self.divisor(v.shape[-1]), -1)

    def flat(self, v):
        return v.reshape(*self.rows, -1)


@jax.custom_jvp
def softsign(v):
    return v * lax.rsqrt(1 + v * v)


softsign.defjvp(lambda p, t: (softsign(p[0]), t[0] / (2 + p[0] ** 2)))


@jax.custom_vjp
def scaled_sine(v, scale):
    return scale * jnp.sin(v)


scaled_sine.defvjp(
    lambda v, scale: (scaled_sine(v, scale), (jnp.cos(v), scale)),
    lambda saved, d: (0.5 * d * saved[0] * saved[1], 0.25 * d * saved[0]),
)


def activation(s, v):
    functions = jnp.tanh, jnp.sin, jax.nn.sigmoid, jax.nn.softplus, jax.nn.silu, jax.nn.gelu
    return s.choose(*functions, jax.nn.log_sigmoid, lax.erf, lambda v: jnp.exp(-v * v))(v)


def counter(s, v):
    """Counts steps: for the whole batch, or for each row since its last flag."""
    shape = s.choose((), (*s.rows, 1))
    name, count = s.accumulator(shape, np.int32)
    s.next[name] = jnp.where(s.flags(), 0, count + 1) if shape else count + 1
    return jnp.where(count % 3 == 0, 0.5 * v, v) + 0.5 * jnp.sin(count.astype(v.dtype))


def embedding(s, v):
    entries = s.choose(2, 11, 40)
    return v + s.parameter(entries, v.shape[-1])[s.integers(entries, *s.rows)]


def input_product(s, v):
    inputs = s.width()
    return v + s.floats(*s.rows, inputs) @ s.weight(inputs, v.shape[-1])


def dense(s, v):
    width = s.width()
    return v @ s.weight(v.shape[-1], width) + s.parameter(width)


def weights_on_the_left(s, v):
    w = s.weight(s.width(), v.shape[-1], fan_in=v.shape[-1])
    return s.choose(lambda: (w @ v.T).T, lambda: v @ w.T, lambda: jnp.inner(v, w))()


def concatenated_operand(s, v):
    parts = [v, s.floats(*s.rows, s.width()), s.state()]
    operand = jnp.concatenate(s.choose(parts, parts[:2], parts[1::-1], parts[::2]), -1)
    return dense(s, operand)


def split_result(s, v):
    a, b, c = jnp.split(v @ s.weight(v.shape[-1], 3 * s.width()), 3, axis=-1)
    return jax.nn.sigmoid(a) * jnp.tanh(b) + 0.5 * c


def side_by_side(s, v):
    width, h = s.width(), s.state()
    a, b, c = (u @ s.weight(u.shape[-1], width) for u in (v, v, h))
    return jax.nn.sigmoid(a + c) * b


def computed_weights(s, v):
    """The weights are joined, scaled and sliced in the step, but never change."""
    n, width = v.shape[-1], s.width()
    w = jnp.concatenate([s.weight(n, width), s.weight(n, 3)], axis=1)
    return v @ (w * s.parameter(n, 1, low=0.5, high=1))[:, 2 : 2 + width]


def heads(s, v):
    v = s.grouped(v)
    count, size = v.shape[-2:]
    w = s.weight(count, size, max(1, s.width() // count))
    return s.flat(jnp.einsum("...hi,hio->...ho", v, w))


def norm(s, v, centred):
    v = v - v.mean(-1, keepdims=True) if centred and v.shape[-1] > 1 else v
    gain = s.parameter(v.shape[-1], low=0.4, high=0.8)
    return gain * v * lax.rsqrt((v * v).mean(-1, keepdims=True) + 0.25)


def with_a_winner(s, v, sign=1):
    """The same shape, with one element far from the others along the last axis."""
    winner = s.integers(v.shape[-1], *v.shape[:-1])
    return jnp.tanh(v) + 3 * sign * jax.nn.one_hot(winner, v.shape[-1], dtype=v.dtype)


def extreme(s, v):
    reduce, sign = s.choose((jnp.max, 1), (jnp.min, -1))
    return 0.5 * (v + reduce(with_a_winner(s, v, sign), -1, keepdims=True) - 3 * sign)


def pooled(s, v):
    v = s.grouped(v)
    return s.choose(
        lambda: with_a_winner(s, v).max(-1) - 3,
        lambda: with_a_winner(s, v, -1).min(-1) + 3,
        lambda: v.sum(-1) / v.shape[-1] ** 0.5,
    )()


def argmax_look_up(s, v):
    return v + s.parameter(v.shape[-1], v.shape[-1])[jnp.argmax(with_a_winner(s, v), -1)]


def sliced(s, v):
    start = s.choose(*range((v.shape[-1] + 1) // 2))
    return v[..., start :: s.choose(1, 1, 2)]


def rotated(s, v):
    return jnp.concatenate(jnp.split(v, [s.choose(*range(v.shape[-1]))], axis=-1)[::-1], -1)


ELEMENTWISE = {
    "activation": activation,
    "custom_jvp": lambda s, v: softsign(v),
    "custom_vjp": lambda s, v: scaled_sine(v, jnp.cos(v + s.parameter(v.shape[-1]))),
    "stop_gradient": lambda s, v: 0.5 * (v + lax.stop_gradient(jnp.tanh(v))),
    "unit_parameters": lambda s, v: v * s.parameter(v.shape[-1], low=0.5, high=1),
    "scalar_parameter": lambda s, v: v * jnp.exp(s.parameter(high=0)),
    "step_scalar": lambda s, v: v * jnp.cos(s.floats()),
    "step_units": lambda s, v: v + s.floats(v.shape[-1]),
    "row_scalar": lambda s, v: v * jnp.cos(s.floats(*s.rows))[..., None],
    "row_constant": lambda s, v: v + s.parameter(*s.rows, s.choose(1, v.shape[-1])),
    "row_flag": lambda s, v: jnp.where(s.flags(), s.parameter(v.shape[-1]), v),
    "row_integer": lambda s, v: v / (1 + s.integers(3, *s.rows)).astype(v.dtype)[..., None],
    "counter": counter,
    "embedding": embedding,
    "input_product": input_product,
}
PRODUCTS = {
    "dense": dense,
    "weights_on_the_left": weights_on_the_left,
    "concatenated_operand": concatenated_operand,
    "split_result": split_result,
    "side_by_side": side_by_side,
    "computed_weights": computed_weights,
    "heads": heads,
    "chained": lambda s, v: dense(s, jnp.tanh(dense(s, v))),
}
REDUCTIONS = {
    "layer_norm": lambda s, v: norm(s, v, centred=True),
    "rms_norm": lambda s, v: norm(s, v, centred=False),
    "group_norm": lambda s, v: s.flat(norm(s, s.grouped(v), centred=True)),
    "softmax": lambda s, v: jax.nn.softmax(v) + 0.5 * v,
    "group_softmax": lambda s, v: s.flat(jax.nn.softmax(s.grouped(v))),
    "extreme": extreme,
    "group_extreme": lambda s, v: s.flat(extreme(s, s.grouped(v))),
    "pooled": pooled,
    "argmax_look_up": argmax_look_up,
}
REGROUPINGS = {
    "transposed_groups": lambda s, v: s.flat(s.grouped(v).swapaxes(-1, -2)),
    "sliced": sliced,
    "rotated": rotated,
    "joined_to_a_state": lambda s, v: jnp.concatenate([v, s.state()], -1),
}


def mix(share, h, v):
    return share * h + (1 - share) * jnp.tanh(v)


UPDATES = {  # From the state h and a value v of its width.
    "replaced": lambda s, h, v: jnp.tanh(v),
    "leaky": lambda s, h, v: mix(s.parameter(h.shape[-1], low=0.2, high=0.8), h, v),
    "gated": lambda s, h, v: mix(jax.nn.sigmoid(v + s.parameter(h.shape[-1])), h, v),
    "reset": lambda s, h, v: mix(0.5, jnp.where(s.flags(), 0, h), v),
    "held": lambda s, h, v: jnp.where(s.flags(), h, jnp.tanh(v)),
}


def loss(s, v, per_row):
    """Adds to a sum in the carry, and has no output."""
    error = ((v - s.floats(*v.shape)) ** 2).mean(-1 if per_row else None)
    name, total = s.accumulator(error.shape, np.float32)
    s.next[name] = total + error


OUTPUTS = {
    "state": lambda s, v: v,
    "old_state": lambda s, v: (v, s.state()),
    "read_out": dense,
    "log_probabilities": lambda s, v: jax.nn.log_softmax(v @ s.weight(v.shape[-1], 5)),
    "batch_mean": lambda s, v: (v, v.mean()),
    "row_loss": lambda s, v: loss(s, v, per_row=True),
    "total_loss": lambda s, v: loss(s, v, per_row=False),
}
FEATURES = frozenset(ELEMENTWISE | PRODUCTS | REDUCTIONS | REGROUPINGS | UPDATES | OUTPUTS)


def take_step(s):
    kinds = ELEMENTWISE, ELEMENTWISE, PRODUCTS, PRODUCTS, REDUCTIONS, REGROUPINGS
    kinds = [table for table in kinds if table.keys() - s.without]
    states = sorted(name for name in s.carry if name[0] == "h")
    source = s.carry[states[-1]]  # Each state is fed by the one before it, so all are needed.
    for name in states:
        h, v = s.carry[name], source
        s.names.append(f"{name}:")
        for _ in range(s.choose(2, 3, 4) if len(states) == 1 else s.choose(1, 2)):
            v = s.apply(s.choose(*kinds), v)
        v = s.fit(v, h.shape[-1])
        if name == states[0]:
            v += s.floats(*h.shape)
        s.next[name] = s.apply(UPDATES, h, v)
        source = s.choose(h, s.next[name])
    s.names.append("y:")
    y = s.apply(OUTPUTS, s.next[states[-1]])
    return s.next, y


def random_cell(seed, dtype="float32", without=()):
    """A loop that is a cell. Its numbers are the same in every dtype, but for rounding.

    `without` names features to leave out, such as `REDUCTIONS`. A product still joins any two
    widths that differ.
    """
    rng, without = np.random.default_rng([seed, 0]), frozenset(without)
    steps, batch = int(rng.choice([1, 2, 3, 5, 6, 7, 9, 12])), int(rng.integers(1, 21))
    widths = [int(n) for n in rng.choice(WIDTHS, rng.choice([1, 1, 2, 2, 3, 4]))]
    layout = rng.choice(["any", "one width", "square", "no batch"], p=[0.45, 0.2, 0.2, 0.15])
    if layout in ("one width", "square"):
        widths = [batch if layout == "square" else widths[0]] * len(widths)
    rows = () if layout == "no batch" else (batch,)
    init = {f"h{i}": np.float32(rng.uniform(-1, 1, (*rows, n))) for i, n in enumerate(widths)}
    reverse = bool(rng.random() < 0.3)

    def call(scope):
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return take_step(scope)

    first = Scope(seed, without, {}, dict(init), {}, steps)

    def make_arrays(states):
        first.carry.update(states)
        call(first)

    jax.eval_shape(make_arrays, init)
    description = (
        f"seed {seed}, T={steps}, rows {rows}, widths {widths}{', reversed' * reverse}; "
        + " ".join(first.names)
    )
    return Loop(
        description,
        first.params,
        first.carry | init,
        first.x,
        reverse,
        lambda params, carry, x: call(Scope(seed, without, params, carry, x)),
        FEATURES.intersection(first.names),
    ).astype(jnp.dtype(dtype))


SIZE = 8  # T, B and H of the loops that are no cells, so that sizes tell no axis from another.


def square_loop(description, step, carries_weights=False):
    rng = np.random.default_rng(0)
    w, h, xs = (np.float32(rng.uniform(-0.5, 0.5, (SIZE,) * rank)) for rank in (2, 2, 3))
    return Loop(description, w, (h, w) if carries_weights else h, xs, False, step)


def through(description, function):
    """An Elman network whose state passes through `function`."""

    def step(w, h, x):
        h = jnp.tanh(function(h) @ w + x)
        return h, h

    return square_loop(description, step)


def batch_norm(h):
    return (h - h.mean(0, keepdims=True)) * lax.rsqrt(h.var(0, keepdims=True) + 0.25)


def hebbian(w, carry, x):
    h, fast = carry
    h = jnp.tanh(h @ (w + fast) + x)
    return (h, 0.9 * fast + 0.01 * h.T @ h), h


def decaying_weights(w, carry, x):
    h, current = carry
    h = jnp.tanh(h @ current + x)
    return (h, 0.9 * current + 0.1 * w * h.mean()), h


def prints(h):
    jax.debug.print("{}", h[0, 0])
    return h


def halved_until_small(h):
    return lax.while_loop(lambda h: jnp.abs(h).max() > 0.3, lambda h: h / 2, h)


def on_the_host(h):
    return lax.stop_gradient(h) + jax.pure_callback(np.sin, h, lax.stop_gradient(h))


def mixes_rows_going_back(h):
    identity = jax.custom_vjp(lambda h: h)
    identity.defvjp(lambda h: (h, None), lambda _, d: (d - d.mean(0, keepdims=True),))
    return identity(h)


NOT_CELLS = {
    "batch_norm": through("a mean over rows", batch_norm),
    "softmax_over_rows": through("a softmax over rows", lambda h: jax.nn.softmax(h, axis=0)),
    "global_norm": through("a sum over rows and units", lambda h: h / (1 + (h * h).sum())),
    "transposed": through("rows become units", lambda h: h.T),
    "plus_its_transpose": through("rows are added to units", lambda h: (h + h.T) / 2),
    "row_sums_as_units": through("row sums spread along rows", lambda h: h + h.mean(1)[None]),
    "reshaped": through(
        "a reshape and a transpose trade rows for units",
        lambda h: h.reshape(2, 4, 2, 4).transpose(0, 2, 1, 3).reshape(h.shape),
    ),
    "rolled_rows": through("each row reads its neighbour", lambda h: jnp.roll(h, 1, axis=0)),
    "reversed_rows": through("the rows are reversed", lambda h: h[::-1]),
    "first_row": through("every row reads the first", lambda h: h - h[:1] / 2),
    "attention_over_rows": through("a product of two states", lambda h: h @ h.T @ h / SIZE),
    "products_on_both_sides": square_loop(
        "one product mixes units, and one rows", lambda w, h, x: (jnp.tanh(w @ h @ w + x), h)
    ),
    "hebbian": square_loop("the weights learn in the carry", hebbian, carries_weights=True),
    "decaying_weights": square_loop("the weights change", decaying_weights, carries_weights=True),
    "weights_as_inputs": square_loop(
        "each step has weights of its own", lambda w, h, x: (jnp.tanh(h @ x + w), h)
    ),
    "debug_print": through("an effect", prints),
    "callback": through("a call to the host", on_the_host),
    "sort": through("a sort of the units", jnp.sort),
    "cumsum": through("a cumulative sum over units", lambda h: jnp.cumsum(h, axis=1) / 2),
    "while_loop": through(  # JAX has no reverse derivative of the loop itself.
        "a while loop", lambda h: h / 2 + halved_until_small(lax.stop_gradient(h))
    ),
    "fft": through("complex numbers", lambda h: jnp.fft.fft(h).real.astype(h.dtype) / 4),
    "float64": through("float64, so run it under jax.enable_x64", lambda h: h).astype(np.float64),
}

# Its forward pass is a cell, and its backward pass is not.
MIXES_ROWS_GOING_BACK = through("a custom_vjp takes a mean over rows", mixes_rows_going_back)
