"""Two models that feed a sample back into their loop, each as written and as a tuned lax.scan.

The tuned forms draw all their noise before the loop. `jax.random.categorical` is the argmax of the
logits plus Gumbel noise, so both forms give the same samples.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid, silu

from scan_case import UNROLL, Arguments, Arrays, Case, Draw, Scan, lstm_gates, rms_norm, sizes_of


def gumbel_noise(keys: jax.Array, *shape: int) -> jax.Array:
    return jax.vmap(lambda key: jax.random.gumbel(key, shape, jnp.float32))(keys)


def sampler_arguments(
    draw: Draw, steps: int, batch: int, inputs: int, hidden: int, vocabulary: int
) -> Arguments:
    """There is no x. A batch of one has no batch axis."""
    w = {
        "embedding": draw.normal(vocabulary, inputs),
        "w_x": draw.matrix(inputs, 4 * hidden),
        "w_h": draw.matrix(hidden, 4 * hidden),
        "b": draw.bias(4 * hidden),
        "w_out": draw.normal(hidden, vocabulary),
        "b_out": draw.bias(vocabulary),
    }
    first = np.zeros(() if batch == 1 else batch, np.int32)
    return w, None, {"first": first, "key": draw.keys(steps)}


def sampler_start(w: Arrays, first: jax.Array) -> Any:
    zero = jnp.zeros((*first.shape, len(w["w_h"])), w["w_h"].dtype)
    return first, zero, zero


def next_logits(w: Arrays, from_token: jax.Array, h: jax.Array, c: jax.Array) -> Any:
    o, c = lstm_gates(from_token + h @ w["w_h"], c)
    h = o * jnp.tanh(c)
    return (h @ w["w_out"] + w["b_out"]).astype(jnp.float32), h, c


def sampler(scan: Scan, w: Arrays, x: None, extras: Arrays) -> jax.Array:
    """A character LSTM that writes text."""

    def step(state: Any, key: jax.Array) -> Any:
        token, h, c = state
        logits, h, c = next_logits(w, w["embedding"][token] @ w["w_x"] + w["b"], h, c)
        token = jax.random.categorical(key, logits).astype(jnp.int32)
        return (token, h, c), token

    return scan(step, sampler_start(w, extras["first"]), extras["key"])[1]


def tuned_sampler(w: Arrays, x: None, extras: Arrays) -> jax.Array:
    table = w["embedding"] @ w["w_x"] + w["b"]

    def step(state: Any, noise: jax.Array) -> Any:
        token, h, c = state
        logits, h, c = next_logits(w, table[token], h, c)
        token = jnp.argmax(logits + noise, axis=-1).astype(jnp.int32)
        return (token, h, c), token

    noise = gumbel_noise(extras["key"], *extras["first"].shape, len(table))
    return jax.lax.scan(step, sampler_start(w, extras["first"]), noise, unroll=UNROLL)[1]


# The recurrent state-space model of "Mastering Diverse Domains through World Models" (DreamerV3).
# Its state is h, which is deterministic, and z, a sample of several categorical latents. The prior
# and the decoders need no loop, and are left out.
BLOCKS = 8
UNIFORM_SHARE = 0.01  # Of each categorical distribution, so that no class is ever impossible.


def world_arguments(
    draw: Draw,
    steps: int,
    batch: int,
    inputs: int,
    hidden: int,
    latents: int,
    classes: int,
    actions: int,
) -> Arguments:
    """x is the encoder's output. Each hidden layer is as wide as one block of h."""
    width = hidden // BLOCKS

    def layer(*shape: int, normed: bool = True) -> Arrays:
        gain = {"gain": draw.gain(np.prod(shape[:-2], dtype=int) * shape[-1])} if normed else {}
        return {"w": draw.matrix(*shape), "b": draw.bias(*shape[:-2], shape[-1]), **gain}

    w = {
        "from_h": layer(hidden, width),
        "from_z": layer(latents * classes, width),
        "from_action": layer(actions, width),
        "mix": layer(BLOCKS, 4 * width, width),
        "gates": layer(BLOCKS, width, 3 * width, normed=False),
        "posterior": layer(hidden + inputs, width),
        "logits": {"w": draw.matrix(width, latents * classes), "b": draw.bias(latents, classes)},
    }
    extras = {
        "action": draw.uniform(-1, 1, steps, batch, actions),
        "reset": draw.flags(steps, batch),
        "key": draw.keys(steps),
    }
    return w, draw.normal(steps, batch, inputs), extras


def world_start(w: Arrays, x: jax.Array) -> Any:
    return tuple(jnp.zeros((x.shape[1], len(w[n]["w"])), x.dtype) for n in ("from_h", "from_z"))


def dense(layer: Arrays, x: jax.Array) -> jax.Array:
    return silu(rms_norm(x @ layer["w"] + layer["b"], layer["gain"]))


def by_blocks(layer: Arrays, x: jax.Array) -> jax.Array:
    return jnp.einsum("bki,kio->bko", x, layer["w"]) + layer["b"]


def cleared(reset: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
    return [jnp.where(reset[..., None], 0, array) for array in arrays]


def advance(w: Arrays, h: jax.Array, z: jax.Array, from_action: jax.Array) -> jax.Array:
    """A GRU with block-diagonal weights. Each block also sees a summary of the whole state."""
    blocks = h.reshape(len(h), BLOCKS, -1)
    summary = jnp.concatenate([dense(w["from_h"], h), dense(w["from_z"], z), from_action], -1)
    x = jnp.concatenate([blocks, jnp.repeat(summary[:, None], BLOCKS, axis=1)], -1)
    x = silu(rms_norm(by_blocks(w["mix"], x).reshape(h.shape), w["mix"]["gain"]))
    gates = by_blocks(w["gates"], x.reshape(blocks.shape))
    reset, candidate, update = (gate.reshape(h.shape) for gate in jnp.split(gates, 3, axis=-1))
    update = sigmoid(update - 1)
    return update * jnp.tanh(sigmoid(reset) * candidate) + (1 - update) * h


def probabilities(w: Arrays, x: jax.Array) -> jax.Array:
    bias = w["logits"]["b"]
    logits = (x @ w["logits"]["w"]).reshape(len(x), *bias.shape) + bias
    softmax = jax.nn.softmax(logits.astype(jnp.promote_types(x.dtype, jnp.float32)))
    return (1 - UNIFORM_SHARE) * softmax + UNIFORM_SHARE / bias.shape[-1]


def straight_through(sample: jax.Array, p: jax.Array, dtype: Any) -> jax.Array:
    """The sample as one-hot vectors, with the gradient of its probabilities."""
    z = jax.nn.one_hot(sample, p.shape[-1], dtype=p.dtype) + (p - jax.lax.stop_gradient(p))
    return z.reshape(len(z), -1).astype(dtype)


def world_model(scan: Scan, w: Arrays, x: jax.Array, extras: Arrays) -> Any:
    """h, z, and the posterior's log-probabilities at each step."""

    def step(state: Any, inputs: Any) -> Any:
        x, extras = inputs
        h, z, action = cleared(extras["reset"], *state, extras["action"])
        h = advance(w, h, z, dense(w["from_action"], action))
        p = probabilities(w, dense(w["posterior"], jnp.concatenate([h, x], -1)))
        log_p = jnp.log(p)
        sample = jax.random.categorical(extras["key"], log_p.astype(jnp.float32))
        z = straight_through(sample, p, h.dtype)
        return (h, z), (h, z, log_p)

    return scan(step, world_start(w, x), (x, extras))[1]


def tuned_world_model(w: Arrays, x: jax.Array, extras: Arrays) -> Any:
    posterior = w["posterior"]
    w_h, w_x = jnp.split(posterior["w"], [len(w["from_h"]["w"])])

    def step(state: Any, inputs: Any) -> Any:
        from_x, from_action, reset, noise = inputs
        h = advance(w, *cleared(reset, *state), from_action)
        p = probabilities(w, silu(rms_norm(h @ w_h + from_x, posterior["gain"])))
        log_p = jnp.log(p)
        z = straight_through(jnp.argmax(log_p + noise, axis=-1), p, h.dtype)
        return (h, z), (h, z, log_p)

    inputs = (
        x @ w_x + posterior["b"],
        dense(w["from_action"], *cleared(extras["reset"], extras["action"])),
        extras["reset"],
        gumbel_noise(extras["key"], x.shape[1], *w["logits"]["b"].shape),
    )
    return jax.lax.scan(step, world_start(w, x), inputs, unroll=UNROLL)[1]


MODELS = [
    Case(
        "sampler",
        sizes_of(512, 1, 64, 256, vocabulary=96),
        sampler_arguments,
        sampler,
        {"scan": tuned_sampler},
        trains=False,
        discrete=True,
    ),
    Case(
        "world-model",
        sizes_of(64, 16, 1024, 2048, latents=32, classes=16, actions=18),
        world_arguments,
        world_model,
        {"scan": tuned_world_model},
        discrete=True,
    ),
]
