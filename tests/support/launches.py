"""Finds the kernels that programs would launch on any card, with no GPU."""

import contextlib
import functools
import itertools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import harness
import jaxgpu
from jaxgpu import _cards, _precision
from jaxgpu.ffi import conv, gemm, loader, rnn

DTYPES = ("float16", "bfloat16", "float32")
XLA_TYPES = {
    "uint32": 8,
    "bool": 1,
    "int32": 4,
    "uint8": 6,
    "float16": 10,
    "float32": 11,
    "bfloat16": 16,
}


def like(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def calls_of(fn, *args):
    """The custom calls in `fn`'s CUDA program, as `launches` takes them."""
    found, real = [], jax.ffi.ffi_call

    def spy(target, results, **options):
        def call(*operands, **attributes):
            buffers = [
                [(XLA_TYPES[x.dtype.name], x.shape) for x in xs] for xs in (operands, results)
            ]
            plain = {name: np.asarray(value).item() for name, value in attributes.items()}
            found.append((target, *buffers, plain))
            return real(target, results, **options)(*operands, **attributes)

        return call

    with mock.patch("jax.ffi.ffi_call", spy):
        harness.lower_for_cuda(lambda *args: fn(*args), *args)
    return found


@contextlib.contextmanager
def lowering_for(card):
    """Loops are planned as they are lowered. This plans them for a card that need not be here."""
    with (
        mock.patch.object(_cards, "of_backend", lambda _: _cards.named("card", card)),
        mock.patch.object(_cards, "gpu_of", lambda _: None),
    ):
        yield


def planned(call, device, **attributes):
    target, operands, results, own = call
    return loader.extension().launches(
        device, target, operands, results, [*(own | attributes).items()]
    )


def of_every_schedule(call, device):
    yield from planned(call, device)
    if call[0] in (rnn.FORWARD, rnn.BACKWARD, gemm.MATMUL, conv.CONV2D):
        with contextlib.suppress(RuntimeError):  # There is no further schedule.
            for index in itertools.count():
                yield from planned(call, device, schedule=index)


def training(fn):
    return jax.value_and_grad(lambda *args: jax.tree.leaves(fn(*args))[0].sum(), (0, 1))


def recurrences():
    kinds = [(dtype, None) for dtype in DTYPES] + [("float32", "highest"), ("float32", "ieee")]
    for cell, (dtype, mode) in itertools.product(("lstm", "gru", "elman"), kinds):
        # One of up to 32 units may take any resident tiling, and the last two any other kernel.
        for hidden in (8, 16, 24, 32, 136, 640) if mode != "ieee" else (32,):
            weights = jax.eval_shape(
                lambda c=cell, h=hidden: jaxgpu.RNNWeights.init(jax.random.key(0), c, 8, h)
            )
            layer = functools.partial(getattr(jaxgpu, cell), precision=mode)
            yield training(layer), like(dtype, 256, 4, 8), weights

    # Resets, a clip, inference and a folded projection are compiled in.
    def clipped(x, weights, resets):
        return jaxgpu.lstm(x, weights, resets=resets, cell_clip=3.0)

    for dtype, (batch, hidden) in itertools.product(
        DTYPES[::2], ((256, 32), (256, 136), (1000, 384))
    ):
        weights = jaxgpu.RNNWeights(like(dtype, 8, 4 * hidden), like(dtype, hidden, 4 * hidden))
        yield training(clipped), like(dtype, batch, 40, 8), weights, like("bool", batch, 40)
        yield jaxgpu.lstm, like(dtype, batch, 40, 8), weights


def stacks():
    for cell, (dtype, mode), hidden in [
        ("lstm", ("float16", None), 24),
        ("gru", ("float32", "highest"), 32),
        ("elman", ("bfloat16", None), 136),
        ("lstm", ("float32", None), 136),
    ]:
        gates = like(dtype, hidden, {"lstm": 4, "gru": 3, "elman": 1}[cell] * hidden)
        weights = jaxgpu.RNNWeights(gates, gates)
        layer = functools.partial(getattr(jaxgpu, cell), precision=mode)
        yield training(layer), like(dtype, 2, 500, hidden), jaxgpu.Layers([weights] * 2)


def products():
    kinds = [("float32", mode) for mode in _precision.MODES] + [(d, None) for d in DTYPES[:2]]
    for dtype, mode in kinds:
        options = {"precision": mode, "implementation": "cuda"}
        for k, numbers in itertools.product((128, 4096), ("mk,kn", "km,nk")):
            fn = functools.partial(jaxgpu.einsum, numbers, **options)
            shapes = (512, k), (k, 136)
            yield (
                training(fn),
                *(like(dtype, *s[:: 1 if numbers[0] == "m" else -1]) for s in shapes),
            )
        yield (
            functools.partial(jaxgpu.matmul, **options),
            like(dtype, 512, 99),
            like(dtype, 99, 199),
        )
        for m, n, k in (9, 2048, 1024), (32, 136, 200), (512, 4, 16), (1024, 2048, 1024):
            for numbers in "mk,kn", "km,nk":
                shapes = [s[:: 1 if numbers[0] == "m" else -1] for s in ((m, k), (k, n))]
                fn = functools.partial(jaxgpu.einsum, numbers, **options)
                yield fn, *(like(dtype, *shape) for shape in shapes)
        fn = training(functools.partial(jaxgpu.conv2d, **options))
        yield fn, like(dtype, 2, 16, 16, 64), like(dtype, 3, 3, 64, 64)
        for channels, outputs in (8, 64), (64, 64), (136, 7), (1, 1), (3, 3):
            fn = functools.partial(jaxgpu.conv2d, **options)
            yield fn, like(dtype, 2, 16, 16, channels), like(dtype, 3, 3, channels, outputs)
    cache = jax.eval_shape(lambda: jaxgpu.Prepared.empty((64, 64), "float32"))
    yield lambda w, cache: jaxgpu.prepare(w, cache=cache), like("float32", 64, 64), cache


def tokens():
    for width in 1, 2, 4, 8:
        x = like("float16", 2, 4, width)
        yield functools.partial(jaxgpu.slice_tokens, index=slice(1, None)), x
        yield lambda x, lengths: jaxgpu.remove_padding(x, lengths, 4), x, like("int32", 2)
    for dtype, is_wide, width in itertools.product(DTYPES, (False, True), (64, 65)):
        parameter = like("float32" if is_wide else dtype, width)
        fn = functools.partial(jaxgpu.slice_layer_norm, index=0)
        yield training(fn), like(dtype, 2, 4, width), parameter, parameter


@functools.cache
def every_call():
    return [c for p in (*recurrences(), *stacks(), *products(), *tokens()) for c in calls_of(*p)]


def device(card, portable):
    whole = harness.card(card)
    return whole.portable() if portable else whole


@functools.cache
def every_launch(card, portable):
    """For each kernel that a planner can choose on this card, its largest launch."""
    facts, largest = device(card, portable), {}
    for launch in (launch for call in every_call() for launch in of_every_schedule(call, facts)):
        largest[launch.kernel] = max(
            launch, largest.get(launch.kernel, launch), key=lambda x: x.shared_bytes
        )
    return dict(sorted(largest.items()))


def covering(kernels):
    """A few of them, among which each template has every value of each of its arguments."""

    def traits(kernel):
        words = re.findall(r"[\w:]+", kernel)
        return {(*words[:2], place, word) for place, word in enumerate(words)}

    kernels = {kernel: traits(kernel) for kernel in kernels}
    missing, chosen = set().union(*kernels.values()), []
    while missing:
        chosen.append(max(kernels, key=lambda kernel: len(kernels[kernel] & missing)))
        missing -= kernels[chosen[-1]]
    return chosen
