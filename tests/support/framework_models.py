"""Small recurrent models, written with each framework's own layers and nothing of jaxgpu's.

`MODELS[name](batch=..., steps=..., inputs=..., hidden=..., seed=...)` gives `(apply, params, x)`.
Every size has a default. `apply(params, x)` is pure, `params` holds only float32 arrays, and x is
float32 [batch, steps, inputs]. The result is the final state and the outputs.

A name begins with the package that its builder imports: see `package_of`.
"""

import jax
import jax.numpy as jnp
import numpy as np


def lengths_of(x):
    """The first row is whole, and the others are shorter."""
    batch, steps = x.shape[:2]
    return (steps - 2 * np.arange(batch, dtype=np.int32) - 1) % steps + 1


def linen(key, x, hidden, cell, lengths=False, bidirectional=False, **options):
    from flax import linen as nn

    def rnn():
        return nn.RNN(getattr(nn, cell)(hidden), return_carry=True, **options)

    model = nn.Bidirectional(rnn(), rnn(), return_carry=True) if bidirectional else rnn()

    def apply(params, x):
        return model.apply(params, x, seq_lengths=lengths_of(x) if lengths else None)

    return apply, jax.jit(model.init)(key, x)


def nnx(key, x, hidden, cell, lengths=False, bidirectional=False):
    from flax import nnx

    rngs = nnx.Rngs(key)

    def rnn():
        return nnx.RNN(getattr(nnx, cell)(x.shape[-1], hidden, rngs=rngs), return_carry=True)

    model = nnx.Bidirectional(rnn(), rnn(), return_carry=True) if bidirectional else rnn()
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def apply(params, x):
        model = nnx.merge(graph, params, rest, copy=True)
        return model(x, seq_lengths=lengths_of(x) if lengths else None)

    return apply, params


def haiku(key, x, hidden, cells, resets=False):
    import haiku as hk

    def forward(x):
        cores = [getattr(hk, cell)(hidden) for cell in cells]
        core = hk.DeepRNN(cores) if len(cores) > 1 else cores[0]
        batch, steps = x.shape[:2]
        if resets:
            core, x = hk.ResetCore(core), (x, np.arange(batch * steps).reshape(batch, -1) % 4 == 2)
        outputs, state = hk.dynamic_unroll(core, x, core.initial_state(batch), time_major=False)
        return state, outputs

    model = hk.without_apply_rng(hk.transform(forward))
    return model.apply, jax.jit(model.init)(key, x)


def equinox(key, x, hidden, cell):
    import equinox as eqx

    def one_sequence(model, x):
        def step(state, x):
            state = model(x, state)
            return state, jax.tree.leaves(state)[0]

        zero = jnp.zeros(hidden, x.dtype)
        return jax.lax.scan(step, (zero, zero) if cell == "LSTMCell" else zero, x)

    return jax.vmap(one_sequence, (None, 0)), getattr(eqx.nn, cell)(x.shape[-1], hidden, key=key)


def leniently(function):
    """Under JAX's default promotion rules, which the frameworks rely on and our tests tighten."""

    def call(*arguments, **options):
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*arguments, **options)

    return call


def builder(framework, *arguments, **options):
    def build(batch=3, steps=7, inputs=5, hidden=12, seed=0):
        rng = np.random.default_rng(seed)
        x = jnp.asarray(rng.standard_normal((batch, steps, inputs), np.float32))
        apply, params = leniently(framework)(jax.random.key(seed), x, hidden, *arguments, **options)
        # Biases start at zero, where one that was dropped would not show.
        params = jax.tree.map(lambda p: p + np.float32(rng.uniform(-0.1, 0.1, p.shape)), params)
        return leniently(apply), params, x

    return build


def package_of(name):
    """What a model needs installed, for `harness.has`."""
    framework = name.partition("_")[0]
    return "flax" if framework in ("linen", "nnx") else framework


MODELS = {
    "linen_lstm": builder(linen, "LSTMCell"),
    "linen_optimized_lstm": builder(linen, "OptimizedLSTMCell"),
    "linen_gru": builder(linen, "GRUCell"),
    "linen_mgu": builder(linen, "MGUCell"),
    "linen_simple": builder(linen, "SimpleCell"),
    "linen_lstm_lengths": builder(linen, "LSTMCell", lengths=True),
    "linen_gru_reversed": builder(linen, "GRUCell", reverse=True, keep_order=True),
    "linen_bidirectional": builder(linen, "OptimizedLSTMCell", lengths=True, bidirectional=True),
    "nnx_lstm": builder(nnx, "LSTMCell"),
    "nnx_optimized_lstm": builder(nnx, "OptimizedLSTMCell"),
    "nnx_gru": builder(nnx, "GRUCell"),
    "nnx_simple": builder(nnx, "SimpleCell"),
    "nnx_bidirectional": builder(nnx, "GRUCell", lengths=True, bidirectional=True),
    "haiku_lstm": builder(haiku, ["LSTM"]),
    "haiku_gru": builder(haiku, ["GRU"]),
    "haiku_reset_lstm": builder(haiku, ["LSTM"], resets=True),
    "haiku_reset_gru": builder(haiku, ["GRU"], resets=True),
    "haiku_deep": builder(haiku, ["LSTM", "GRU"]),
    "equinox_lstm": builder(equinox, "LSTMCell"),
    "equinox_gru": builder(equinox, "GRUCell"),
}
