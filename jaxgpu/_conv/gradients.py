"""Both gradients of a convolution, as further convolutions in the canonical form."""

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
from jaxgpu.ffi.conv import Sweep
from jaxgpu.ffi.sizes import ceil_div

Sweeps: TypeAlias = tuple[Sweep, Sweep]
Convolve: TypeAlias = Callable[[jax.Array, jax.Array, Sweeps], jax.Array]


def of_filter(
    convolve: Convolve, x: jax.Array, d_y: jax.Array, sweeps: Sweeps, taps: tuple[int, ...]
) -> jax.Array:
    """Batch and channels change places, and so do stride and dilation. d_y is the filter."""
    down, across = (
        Sweep(outputs=n, stride=s.dilation, dilation=s.stride, before=s.before)
        for s, n in zip(sweeps, taps, strict=True)
    )
    d_w = convolve(jnp.swapaxes(x, 1, 4), jnp.moveaxis(d_y, 1, 3), (down, across))
    return jnp.moveaxis(d_w, 1, 3)


def of_input(
    convolve: Convolve, d_y: jax.Array, w: jax.Array, sweeps: Sweeps, pixels: tuple[int, ...]
) -> jax.Array | None:
    """None if no pixel is ever read.

    With a stride, a pixel meets only some of the taps. Each such phase is convolved with just its
    own, which spares the zeros that would otherwise be put between the values of d_y.
    """
    parts = []
    for down, across in itertools.product(*map(_phases, sweeps, w.shape[1:3], pixels)):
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
        """Replaces the axes [outputs, count] with one of pixels. Other phases' are zero."""
        spaced = lax.collapse(_window(d_x, axis + 1, 0, self.stride), axis, axis + 2)
        return _window(spaced, axis, self.start, self.pixels)


def _phases(sweep: Sweep, taps: int, pixels: int) -> list[_Phases]:
    _, stride, dilation, before = spec.simplified(sweep, taps)
    common = math.gcd(stride, dilation)
    period, step = stride // common, dilation // common

    def kind(phase: int) -> tuple[int, int]:
        """Its taps. Phases are neighbours, and can share a convolution, only with no dilation."""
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


def _window(a: jax.Array, axis: int, start: int, size: int) -> jax.Array:
    """Moves an axis's first element to `start`, and crops it or pads it with zeros to `size`."""
    edges = [(0, 0, 0)] * a.ndim
    edges[axis] = (start, size - start - a.shape[axis], 0)
    return lax.pad(a, jnp.zeros_like(a, shape=()), edges)
