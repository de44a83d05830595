"""Trains a two-layer character LSTM, and times it beside the same model on lax.scan.

With --cell, the layers are one of the plain-JAX cells in cells.py, which jaxgpu.scan compiles.
"""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import trange

import corpus
import jaxgpu
from cells import CELLS
from char_layers import Layers, ScannedCell, StockLSTM

Layer = Callable[[jax.Array, Any], jax.Array]  # [T, B, D] -> [T, B, H]

GPU_SIZES = {"steps": 1000, "hidden": 256, "batch": 64, "length": 256}
CPU_SIZES = {"steps": 300, "hidden": 64, "batch": 16, "length": 48}
EMBEDDING_SIZE = 64
SHORTEST_TEXT = 100

# A mean over thousands of characters has gradients too small for float16, so they are scaled up
# on the way through it. The weights and their gradients are float32.
LOSS_SCALE = 4096.0


class Model(NamedTuple):
    embedding: jax.Array
    layers: list[Any]  # Each one's weights.
    readout: jax.Array
    readout_bias: jax.Array


@functools.partial(jax.jit, static_argnames=("layers", "vocabulary", "hidden"))
def init_model(key: jax.Array, layers: Layers, vocabulary: int, hidden: int) -> Model:
    keys = jax.random.split(key, 4)
    return Model(
        embedding=jax.random.normal(keys[0], (vocabulary, EMBEDDING_SIZE)),
        layers=[layers.init(keys[1], EMBEDDING_SIZE, hidden), layers.init(keys[2], hidden, hidden)],
        readout=jax.random.normal(keys[3], (hidden, vocabulary)) * hidden**-0.5,
        readout_bias=jnp.zeros(vocabulary),
    )


def loss(model: Model, windows: jax.Array, layer: Layer, dtype: Any) -> jax.Array:
    """Nats a character, in predicting each of `windows` [T + 1, B] from those before it."""
    x = model.embedding[windows[:-1]].astype(dtype)
    for weights in model.layers:
        x = layer(x, weights)
    logits = jnp.dot(x, model.readout.astype(dtype), preferred_element_type=jnp.float32)
    logits += model.readout_bias[None, None]
    return optax.softmax_cross_entropy_with_integer_labels(logits, windows[1:]).mean()


def make_update(optimizer: optax.GradientTransformation, layer: Layer, dtype: Any) -> Any:
    @jax.jit
    def update(model: Model, moments: Any, windows: jax.Array) -> Any:
        value, back = jax.vjp(lambda model: loss(model, windows, layer, dtype), model)
        gradients = jax.tree.map(lambda g: g / LOSS_SCALE, back(jnp.float32(LOSS_SCALE))[0])
        changes, moments = optimizer.update(gradients, moments, model)
        return optax.apply_updates(model, changes), moments, value

    return update


@functools.partial(jax.jit, static_argnames=("count", "dtype", "layers"))
def generate(
    model: Model, key: jax.Array, first: int, count: int, dtype: Any, layers: Layers
) -> jax.Array:
    def step(carry: Any, key: jax.Array) -> Any:
        token, states = carry
        x, new_states = model.embedding[token].astype(dtype), []
        for weights, state in zip(model.layers, states, strict=True):
            x, state = layers.step(x, weights, state)
            new_states.append(state)
        logits = x.astype(jnp.float32) @ model.readout + model.readout_bias
        token = jax.random.categorical(key, logits / 0.7)
        return (token, new_states), token

    states = [layers.start(weights, dtype) for weights in model.layers]
    return layers.scan(step, (first, states), jax.random.split(key, count))[1]


def windows_at(tokens: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    return tokens[np.arange(length + 1)[:, None] + starts]


def milliseconds(update: Any, *arguments: Any) -> float:
    """The median over several runs of five queued steps."""
    arguments = jax.device_put(arguments)
    times = []
    for _ in range(6):
        start = time.perf_counter()
        jax.block_until_ready([update(*arguments) for _ in range(5)])
        times.append((time.perf_counter() - start) / 5 * 1e3)
    return statistics.median(times[1:])  # The first includes compiling.


def what_runs(fn: Callable[..., Any], *arguments: Any) -> list[str]:
    """What `jaxgpu.explain` says, without shapes or repeats."""
    return list(dict.fromkeys(line.partition(";")[0] for line in jaxgpu.explain(fn, *arguments)))


def train(text: str, options: argparse.Namespace) -> None:
    dtype = jnp.float16 if jax.default_backend() == "gpu" else jnp.float32
    alphabet, tokens = np.unique(
        np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True
    )
    training, held_out = np.split(tokens.astype(np.int32), [len(tokens) * 9 // 10])
    length = min(options.length, len(held_out) - 1)
    starts = np.unique(np.linspace(0, len(held_out) - length - 1, 256).astype(int))
    held_out = windows_at(held_out, starts, length)

    layers: Layers = StockLSTM(options.implementation)
    if options.cell:
        layers = ScannedCell(options.cell, options.implementation)
    schedule = optax.cosine_decay_schedule(min(1.0 / options.hidden, 0.02), options.steps, 0.05)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, weight_decay=0.1))
    optimizer = optax.apply_if_finite(optimizer, 100)  # Skips a step that overflows float16.
    update = make_update(optimizer, layers.run, dtype)
    evaluate = jax.jit(lambda model, windows: loss(model, windows, layers.run, dtype))

    init_key, sample_key = jax.random.split(jax.random.key(options.seed))
    model = init_model(init_key, layers, len(alphabet), options.hidden)
    moments = jax.jit(optimizer.init)(model)
    print(f"Model: 2 x {options.hidden} {layers.name} in {dtype.dtype}, {len(alphabet)} characters")
    print(f"Device: {jax.devices()[0].device_kind}")
    before = float(evaluate(model, held_out))

    rng = np.random.default_rng(options.seed)
    progress = trange(options.steps, desc="Training", unit="step")
    for step in progress:
        windows = windows_at(
            training, rng.integers(len(training) - length, size=options.batch), length
        )
        model, moments, value = update(model, moments, windows)
        if step % 20 == 0:
            progress.set_postfix(loss=f"{value:.3f}", refresh=False)
    after = float(evaluate(model, held_out))
    print(f"Held-out loss: {after:.3f} nats a character ({before:.3f} before training)")

    write = functools.partial(generate, first=training[0], count=400, dtype=dtype, layers=layers)
    sample = write(model, sample_key)
    print("\nSample:\n" + "".join(map(chr, alphabet[np.asarray(sample)])) + "\n")

    calls = what_runs(update, model, moments, windows)
    for call in calls or [f"{layers.name.lower()}: plain-JAX reference"]:
        print(f"Implementation: {call}")
    if options.cell:
        for call in what_runs(write, model, sample_key):
            print(f"Sampling: {call}")
    ours = milliseconds(update, model, moments, windows)
    peer = make_update(optimizer, layers.run_on_lax_scan, dtype)
    scan = milliseconds(peer, model, moments, windows)
    print(f"Step time: {ours:.2f} ms with jaxgpu, {scan:.2f} ms with lax.scan ({scan / ours:.1f}x)")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def seed(text: str) -> int:
    return int(text) % 2**32


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="text (default: Python's help pages)")
    parser.add_argument("--encoding", help="default: a guess, which is printed. Name an 8-bit one.")
    parser.add_argument("--cell", choices=CELLS, help="default: jaxgpu.lstm")
    parser.add_argument("--implementation", choices=("cuda", "portable", "jax"))
    parser.add_argument("--seed", type=seed, default=1)
    on_gpu = jax.default_backend() == "gpu"
    for name, default in (GPU_SIZES if on_gpu else CPU_SIZES).items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default: {default}")
    options = parser.parse_args()
    if options.implementation in ("cuda", "portable") and not on_gpu:
        parser.error(f"--implementation {options.implementation} needs an NVIDIA GPU")

    sys.stdout.reconfigure(errors="replace")  # The terminal may lack some of the characters.
    if options.file is None:
        text, source = corpus.python_help(), "Python's help pages"
    else:
        try:
            text, encoding = corpus.read(options.file, options.encoding)
        except corpus.CorpusError as error:
            sys.exit(f"char_lstm: {error}")
        source = f"{options.file} ({encoding})"
    if len(text) < SHORTEST_TEXT:
        sys.exit(f"char_lstm: {source} has {len(text)} characters; it needs {SHORTEST_TEXT}")
    print(f"Text: {source}, {len(text):,} characters, of which the last tenth is held out")
    train(text, options)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
