"""Estimates of a product's time in microseconds, on the kernels and on XLA.

The kernels' estimate follows their passes, and aims at the truth. XLA's is close to the best that
it ever does, since that depends on libraries which may improve. So a doubtful product stays on XLA.

Each constant is a time or a share of a card's nominal rate, fitted to the launches that
`benchmarks/routing.py --random N --implementation cuda --profile` lists on an H100 and an H200.
"""

import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from jax.extend import core

from jaxgpu import _precision
from jaxgpu._cards import Card
from jaxgpu._conv import op as conv_op
from jaxgpu._conv import spec as conv_spec
from jaxgpu._gemm import spec as gemm_spec
from jaxgpu.ffi.conv import Convolution, FilterGradient
from jaxgpu.ffi.gemm import MAX_DIMENSION, Operand, Product
from jaxgpu.ffi.primitive import Call
from jaxgpu.ffi.sizes import ceil_div, round_up

# The least estimated speed-up for which the kernels are chosen. It exceeds 1 since XLA can also
# fuse its own product with its neighbours.
_LEAST_GAIN = 1.1

_LAUNCH = 1.7  # The time of a kernel that does next to nothing.
_MEMORY_SHARE = 0.85

_XLA_MEMORY_SHARE = 0.93
_XLA_FMA_SHARE = 0.8
_XLA_TENSOR_SHARE = 0.8

# cuDNN's float32 convolutions. Winograd's method and the FFT spare it all but a few terms for each
# window, at the price of several passes over the data.
_CUDNN_START = 8.0
_CUDNN_FMA_SHARES = {"convolution": 0.62, "gradient": 0.48}
_TRANSFORMED_TERMS, _TRANSFORM_PASSES = 3, 8
_RELAYING_PASSES = 2.3  # With a stride, cuDNN first moves the channels in front of the pixels.

# For each size of a tile of results, the share of the tensor cores' rate that Hopper's kernel gets.
_TILE_SHARES = {(128, 128): 0.78, (128, 64): 0.6, (64, 64): 0.42}
_MMA_SYNC_SHARE = 0.24  # The same share for other cards' kernel, whose tile is (128, 128).
_TILE_START = 0.8  # The time to fill the pipeline.
_TILE_STORE = 1.4  # The time to store 64 KiB of a tile's results,
_UNALIGNED_TILE_STORE = 6.0  # and the same if their rows are not multiples of 16 bytes.
_STAGE_BYTES = 128  # The bytes of each row and column in one stage of the pipeline.
# How much longer a stage takes if threads gather its patches, by the bytes in each of their loads.
_GATHERING = {16: 1.3, 8: 1.7, 4: 2.4, 2: 4.0}

_SQUARE = 64  # The survey and the packing take squares of this side.
_SURVEY_STEP = 0.72  # The time of each square that one block surveys in turn.
_REPAIR_TILE = 0.5  # The time for a multiprocessor to find that a tile needs no repair.
_FMA_SHARE, _FMA_START = 0.6, 8.0
_FMA_MEMORY_SHARE = 0.7
# The side of the FMA kernel's usual tile. Smaller tiles take as long for each row and column.
_FMA_TILE = 64
_FMA_GATHERING = 32  # Gathering one value takes as long as this many multiply-adds.
_FMA_DEPTH = 0.008  # The time of each k, in a sum that has the GPU to itself.

_FREE = {"reshape", "broadcast_in_dim", "squeeze", "jit", "pad", "slice", "rev", "imag", "neg"}


class Work(NamedTuple):
    """A product as XLA does it."""

    terms: float  # The number of multiply-adds.
    operand_values: int
    result_values: int
    cudnn_pass: Literal["convolution", "gradient"] | None = None
    # The filter's taps if Winograd or the FFT applies (no strides or dilations, not 3-D), else 0.
    transformable_taps: int = 0
    # Whether it is a convolution with strides or dilations, and no groups.
    is_strided: bool = False


def is_a_gain(ours: float, theirs: float) -> bool:
    return ours * _LEAST_GAIN < theirs


def is_hopeless(dtype: np.dtype[Any], mode: str, card: Card) -> bool:
    """Whether no shape can gain: the mode needs three tensor-core products, and FMA is as quick."""
    needs_three = dtype.itemsize == 4 and mode in _precision.ACCURATE_MODES
    return needs_three and not is_a_gain(3 / card.half_teraflops, 1 / card.fma_teraflops)


def of_xla(work: Work, dtype: np.dtype[Any], mode: str, card: Card, devices: int) -> float:
    bandwidth = 1e6 * _XLA_MEMORY_SHARE * card.terabytes_per_second * devices
    by_memory = (work.operand_values + work.result_values) * dtype.itemsize / bandwidth

    def by_arithmetic(teraflops: float) -> float:
        return 2e-6 * work.terms / teraflops / devices

    on_tensor_cores = by_arithmetic(_XLA_TENSOR_SHARE * card.half_teraflops)
    by_fma = by_arithmetic(_XLA_FMA_SHARE * card.fma_teraflops)
    if dtype.itemsize == 2:
        return _LAUNCH + max(on_tensor_cores, by_memory)
    if mode not in _precision.ACCURATE_MODES:  # TF32, after a pass that rounds the operands.
        rounding = 2 * work.operand_values * dtype.itemsize / bandwidth
        return _LAUNCH + rounding + max(2 * on_tensor_cores, by_memory)
    if not work.cudnn_pass:
        return _LAUNCH + max(by_fma, by_memory)

    ways = [max(by_arithmetic(_CUDNN_FMA_SHARES[work.cudnn_pass] * card.fma_teraflops), by_memory)]
    if taps := work.transformable_taps:
        ways.append(by_fma * _TRANSFORMED_TERMS / taps + _TRANSFORM_PASSES * by_memory)
    return _CUDNN_START + min(ways) + work.is_strided * _RELAYING_PASSES * by_memory


def of_kernels(jaxpr: core.Jaxpr, card: Card, devices: int) -> float:
    """The time of `jaxpr`, which takes one product through the kernels. Its copies count too."""
    plans = {equation: _plan(call) for equation in jaxpr.eqns if (call := Call.of(equation))}
    undoes_transposes = any(isinstance(plan, FilterGradient) for plan in plans.values())
    total = 0.0
    for equation in jaxpr.eqns:
        if equation in plans:
            total += sum(_passes(plans[equation], card, devices))
        elif equation.primitive.name == "transpose" and undoes_transposes:
            continue
        elif _moves_data(equation):
            result: Any = equation.outvars[0].aval
            # The parts of a strided gradient are added in one pass, which reads each only once.
            trips = 0.7 if equation.primitive.name == "add" else 2
            total += _pass(trips * result.size * result.dtype.itemsize / devices, card)
        total += sum(of_kernels(j, card, devices) for j in core.jaxprs_in_params(equation.params))
    return total


def _moves_data(equation: core.JaxprEqn) -> bool:
    """Padding, slicing and reversing are left out, since XLA fuses them into a transposition."""
    if equation.primitive.name != "transpose":
        return equation.primitive.name not in _FREE
    operand: Any = equation.invars[0].aval
    order = [axis for axis in equation.params["permutation"] if operand.shape[axis] > 1]
    return order != sorted(order)


def _pass(moved_bytes: float, card: Card) -> float:
    return _LAUNCH + moved_bytes / (1e6 * _MEMORY_SHARE * card.terabytes_per_second)


def _plan(call: Call) -> Product | Convolution:
    config: Any = call.config
    if call.op is conv_op.convolution:
        return conv_spec.call(call.operands, config)
    return gemm_spec.product(call.operands, config)


def _passes(plan: Product | Convolution, card: Card, devices: int) -> Iterator[float]:
    """The time of each kernel that a call launches."""
    if isinstance(plan, Convolution):
        b, packed, slowdown, by_fma = plan.w, [plan.w], _gathering(plan, card), plan.w.by_fma
    else:
        b, packed, slowdown, by_fma = plan.b, [plan.a, plan.b], 1.0, plan.by_fma
    matrices, *rows, n = plan.result.shape
    sizes = [matrices, math.prod(rows), n, b.depth]
    if max(sizes) > MAX_DIMENSION:
        yield math.inf
    # How XLA will shard the work is not known yet. Most often it cuts the longest axis.
    sizes[np.argmax(sizes)] = ceil_div(max(sizes), devices)
    matrices, m, n, k = sizes
    repair_tiles = matrices * ceil_div(m, 128) * ceil_div(n, 128)

    itemsize = plan.result.dtype.itemsize
    result_bytes = matrices * m * n * itemsize
    if plan.splits > 1:
        yield _pass(plan.splits * result_bytes, card) + _LAUNCH

    if by_fma or (card.compute_capability < 80 and b.piece != np.float16):
        gathering = _FMA_GATHERING * isinstance(plan, Convolution)
        rows, columns = (round_up(size, _FMA_TILE if size > 32 else 32) for size in (m, n))
        terms = matrices * rows * (columns + gathering) * round_up(k, 16)
        moved = matrices * (m * (not gathering) + n) * k * b.dtype.itemsize + result_bytes
        by_memory = moved / (1e6 * _FMA_MEMORY_SHARE * card.terabytes_per_second)
        by_arithmetic = 2e-6 * terms / (_FMA_SHARE * card.fma_teraflops)
        yield _FMA_START + _FMA_DEPTH * k / plan.splits + math.hypot(by_memory, by_arithmetic)
        return

    yield from _packing([x for x in packed if x.packed_bytes()], card, devices)
    if isinstance(plan, Convolution) and (image_parts := plan.image_parts()):
        image_bytes = 4 * math.prod(plan.x_shape) / devices
        yield _pass(image_bytes + image_parts[0] / devices, card)
        yield _pass(image_bytes, card) + _LAUNCH if b.has_two_pieces else 0

    # The multiplication takes the longer of two times: its waves of tiles, and its memory traffic.
    store = _UNALIGNED_TILE_STORE if n * itemsize % 16 else _TILE_STORE
    shares = _TILE_SHARES if card.has_wgmma else {(128, 128): _MMA_SYNC_SHARE}
    stages = ceil_div(ceil_div(k, plan.splits) * b.piece.itemsize, _STAGE_BYTES)
    rate = 1e6 * card.half_teraflops / card.multiprocessors  # TF32 takes as long for each byte.

    def by_tiles(down: int, across: int) -> float:
        tiles = matrices * plan.splits * ceil_div(m, down) * ceil_div(n, across)
        stage = (
            (3 if b.has_two_pieces else 1)
            * down
            * across
            * _STAGE_BYTES
            / shares[down, across]
            / rate
        )
        tile = _TILE_START + stages * stage * slowdown + store * down * across * itemsize / 2**16
        return float(ceil_div(tiles, card.multiprocessors) * tile)

    read = sum(
        x.matrices * x.lines * x.depth * x.piece.itemsize * (1 + x.has_two_pieces) for x in packed
    )
    by_memory = _pass(read / devices + result_bytes, card)
    yield max(_LAUNCH + min(by_tiles(*tile) for tile in shares), by_memory)
    if b.has_two_pieces:
        yield _LAUNCH + repair_tiles * _REPAIR_TILE / card.multiprocessors


def _packing(operands: list[Operand], card: Card, devices: int) -> Iterator[float]:
    """The times of the packing and the survey. A square costs the same even if partly filled."""
    if not operands:
        return
    first = operands[0]
    values = [
        x.matrices * round_up(x.lines, _SQUARE) * round_up(x.depth, _SQUARE) for x in operands
    ]
    own = sum(values) - max(values) + max(values) / devices
    yield _pass(
        own * (first.dtype.itemsize + first.piece.itemsize * (1 + first.has_two_pieces)), card
    )
    if first.has_two_pieces:
        steps = ceil_div(first.depth, _SQUARE * first.survey_blocks)
        yield max(_pass(4 * own, card), _LAUNCH + steps * _SURVEY_STEP)


def _gathering(convolution: Convolution, card: Card) -> float:
    if convolution.suits_tma and card.has_wgmma:
        return 1
    return _GATHERING[math.gcd(convolution.x_shape[-1] * convolution.w.piece.itemsize, 16)]
