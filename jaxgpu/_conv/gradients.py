"""Both gradients of a convolution, as further convolutions or products in canonical form."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpu._conv import spec
from jaxgpu._gemm import spec as gemm_spec
from jaxgpu._gemm.op import product
from jaxgpu.ffi.conv import Sweep
from jaxgpu.ffi.sizes import ceil_div

Sweeps: TypeAlias = tuple[Sweep, Sweep]
Convolve: TypeAlias = Callable[[jax.Array, jax.Array, Sweeps], jax.Array]

# Limits for computing the gradient of x as one product and a sum of planes (`_by_a_product`).
_FEW_CHANNELS = 16
_MOST_GROWTH = 3  # How many times as many values as d_y that product may have.
_MOST_SHIFTS = 100  # Each shifted plane is a few more operations for XLA to compile.


def of_filter(
    convolve: Convolve, x: jax.Array, d_y: jax.Array, sweeps: Sweeps, taps: tuple[int, ...]
) -> jax.Array:
    """The gradient of w, as a convolution of x with d_y as its filter.

    The batch and the channels change places, and so do stride and dilation.
    """
    d_w = convolve(jnp.swapaxes(x, 1, 4), jnp.moveaxis(d_y, 1, 3), spec.exchanged(sweeps, taps))
    return jnp.moveaxis(d_w, 1, 3)


def of_input(
    convolve: Convolve,
    config: gemm_spec.Config,
    d_y: jax.Array,
    w: jax.Array,
    sweeps: Sweeps,
    pixels: tuple[int, ...],
) -> jax.Array | None:
    """The gradient of x, or None if no pixel is read. It may be float32 for 16-bit operands.

    With a stride, a pixel meets only some of the taps. Each such phase is convolved with just its
    own, which spares the zeros that would otherwise be put between the values of d_y.
    """
    phases = list(itertools.product(*map(_phases, sweeps, w.shape[1:3], pixels)))
    if _suits_a_product(d_y, w, phases):
        return _by_a_product(config, d_y, w, sweeps, pixels)
    parts = []
    for down, across in phases:
        groups, _, _, channels, outputs = w.shape
        own = down.select(across.select(w, axis=2), axis=1).transpose(0, 1, 3, 6, 2, 4, 5)
        columns = down.count * across.count * channels
        own = own.reshape(groups, down.taps, across.taps, outputs, columns)
        d_x = convolve(d_y, own, (down.sweep, across.sweep))
        d_x = d_x.reshape(*d_x.shape[:4], down.count, across.count, channels).swapaxes(3, 4)
        parts.append(down.place(across.place(d_x, axis=4), axis=2))
    return functools.reduce(operator.add, parts) if parts else None


class _Phases(NamedTuple):
    """Along one axis, `count` neighbouring phases that have equally many taps.

    Phase r, from `first` on, has the taps r, r + period, ... The results of their `sweep` over d_y
    belong `stride` pixels apart, from `start` on, with each phase's one pixel after the last's.
    """

    first: int
    count: int  # type: ignore[assignment]
    period: int
    taps: int
    sweep: Sweep
    start: int
    stride: int
    pixels: int

    def select(self, w: jax.Array, axis: int) -> jax.Array:
        """Replaces an axis of the filter with [taps, count], the taps in reverse."""
        length = self.taps * self.period
        w = _window(w, axis, -self.first, length)
        w = w.reshape(*w.shape[:axis], self.taps, self.period, *w.shape[axis + 1 :])
        return jnp.flip(lax.slice_in_dim(w, 0, self.count, axis=axis + 1), axis)

    def place(self, d_x: jax.Array, axis: int) -> jax.Array:
        """Replaces the axes [outputs, count] with one of pixels, zero at other phases' pixels."""
        spaced = lax.collapse(_window(d_x, axis + 1, 0, self.stride), axis, axis + 2)
        return _window(spaced, axis, self.start, self.pixels)


def _phases(sweep: Sweep, taps: int, pixels: int) -> list[_Phases]:
    _, stride, dilation, before = spec.simplified(sweep, taps)
    common = math.gcd(stride, dilation)
    period, step = stride // common, dilation // common

    def kind(phase: int) -> tuple[int, int]:
        """A key that is equal for phases that can share a convolution.

        They must have equally many taps and be neighbours, which they are only with no dilation.
        """
        return ceil_div(taps - phase, period), 0 if dilation == 1 else phase

    found = []
    for (own_taps, _), members in itertools.groupby(range(min(period, taps)), kind):
        first, *others = members
        count = 1 + len(others)
        # Output q, through the first tap of the first phase, reads pixel q * stride + offset.
        offset = first * dilation - before
        least, most = ceil_div(1 - count - offset, stride), (pixels - 1 - offset) // stride
        if least <= most:
            own = Sweep(most - least + 1, 1, step, before=(own_taps - 1) * step - least)
            start = least * stride + offset
            found.append(_Phases(first, count, period, own_taps, own, start, stride, pixels))
    return found


def _suits_a_product(d_y: jax.Array, w: jax.Array, phases: list[tuple[_Phases, ...]]) -> bool:
    """Whether the phases' convolutions would be thin, and gather each value of d_y many times."""
    if any(map(jax.export.is_symbolic_dim, d_y.shape + w.shape)) or 0 in d_y.shape + w.shape:
        return False
    *taps, channels, outputs = w.shape[1:]
    shifts = max((down.taps * across.taps for down, across in phases), default=0)
    return (
        channels < _FEW_CHANNELS
        and math.prod(taps) * channels <= _MOST_GROWTH * outputs
        and 1 < shifts <= _MOST_SHIFTS
        and any(
            gemm_spec.fills_no_tile(down.count * across.count * channels) for down, across in phases
        )
    )


def _by_a_product(
    config: gemm_spec.Config, d_y: jax.Array, w: jax.Array, sweeps: Sweeps, pixels: tuple[int, ...]
) -> jax.Array | None:
    """One product gives a plane of terms for each tap and channel, and XLA shifts and adds them."""
    own = dataclasses.replace(config, transpose_b=True, float32_result=w.dtype.itemsize == 2)
    # An image's result then has the same bits whatever the size of the batch.
    own = gemm_spec.side_by_side(own, math.prod(d_y.shape[2:4]))
    terms = product({"a": lax.collapse(w, 1, 4), "b": lax.collapse(d_y, 1, 4)}, ["c"], own)["c"]
    terms = terms.reshape(d_y.shape[0], *w.shape[1:4], *d_y.shape[1:4])

    # Each part is [groups, phases down, phases across, C, N, rows, columns].
    parts, whole = [], (0, 0, 0)
    for down, across in itertools.product(*map(_shifts, sweeps, w.shape[1:3], pixels)):
        edges = [whole, down.to_phases, across.to_phases, whole, whole, down.edges, across.edges]
        parts.append(
            lax.pad(terms[:, down.taps, across.taps], jnp.zeros_like(w, terms.dtype, ()), edges)
        )
    if not parts:
        return None
    d_x: jax.Array = functools.reduce(operator.add, parts)

    # The barrier keeps XLA from moving the transposition up to `terms`, a far larger array.
    d_x = lax.optimization_barrier(lax.collapse(lax.collapse(d_x, 4), 1, 4)).reshape(d_x.shape)
    d_x = lax.collapse(lax.collapse(d_x.transpose(0, 4, 5, 1, 6, 2, 3), 4, 6), 2, 4)
    return d_x[:, :, : pixels[0], : pixels[1]]


class _Shift(NamedTuple):
    """Along one axis, the taps through which output i reads a phase of the same whole stride."""

    taps: slice
    to_phases: tuple[int, int, int]  # Pads those taps to one for each phase.
    edges: tuple[int, int, int]  # Pads the outputs to one for each whole stride in the pixels.


def _shifts(sweep: Sweep, taps: int, pixels: int) -> list[_Shift]:
    outputs, stride, dilation, before = spec.simplified(sweep, taps)
    strides = ceil_div(pixels, stride)
    found = []
    for shift, members in itertools.groupby(
        range(taps), lambda t: (t * dilation - before) // stride
    ):
        own = list(members)
        first, last = ((tap * dilation - before) % stride for tap in (own[0], own[-1]))
        if -outputs < shift < strides:
            to_phases = first, stride - 1 - last, dilation - 1 if first < last else 0
            edges = shift, strides - shift - outputs, 0
            found.append(_Shift(slice(own[0], own[-1] + 1), to_phases, edges))
    return found


def _window(a: jax.Array, axis: int, start: int, size: int) -> jax.Array:
    """Moves an axis's first element to `start`, and crops it or pads it with zeros to `size`."""
    edges = [(0, 0, 0)] * a.ndim
    edges[axis] = (start, size - start - a.shape[axis], 0)
    return lax.pad(a, jnp.zeros_like(a, shape=()), edges)
