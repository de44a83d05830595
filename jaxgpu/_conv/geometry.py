"""From a convolution's shapes, strides, padding and dilation to where its filter goes."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxgpu import _checks
from jaxgpu._conv import spec
from jaxgpu.ffi.conv import Sweep

_PADDINGS = ("SAME", "SAME_LOWER", "VALID")


def sweeps(
    op: str, x: tuple[int, ...], w: tuple[int, ...], strides: Any, padding: Any, dilation: Any
) -> tuple[Sweep, Sweep]:
    got = f"got x of shape {x} and w of shape {w}."
    _check_shapes(op, x, w, got)
    strides, dilation = (
        _for_each_axis(op, "strides", strides),
        _for_each_axis(op, "dilation", dilation),
    )
    window = tuple((taps - 1) * d + 1 for taps, d in zip(w[:2], dilation, strict=True))
    edges = _edges(op, padding, x[1:3], window, strides)
    padded = tuple(n + sum(pair) for n, pair in zip(x[1:3], edges, strict=True))
    spare = [n - reach for reach, n in zip(window, padded, strict=True)]
    if any(not jax.export.is_symbolic_dim(n) and n < 0 for n in spare):
        raise ValueError(
            f"{op}: the filter must fit in the padded input, {got}\nWith dilation {dilation} it "
            f"covers {window} pixels, and with padding {edges} the input has {padded}."
        )

    def sweep(axis: int) -> Sweep:
        outputs = spare[axis] // strides[axis] + 1
        return spec.simplified(
            Sweep(outputs, strides[axis], dilation[axis], edges[axis][0]), w[axis]
        )

    return sweep(0), sweep(1)


def _check_shapes(op: str, x: tuple[int, ...], w: tuple[int, ...], got: str) -> None:
    if len(x) != 4 or len(w) != 4:
        hint = "\nFor one image, pass x[None]." if len(x) == 3 else ""
        raise ValueError(f"{op}: x must be [N, H, W, C] and w [KH, KW, C, O], {got}{hint}")
    if x[3] != w[2]:
        hint = ""
        if w[1] in (x[1], x[3]) and w[2] == w[3]:
            hint = "\nThis looks like PyTorch's layout: pass w.transpose(2, 3, 1, 0), and NHWC x."
        raise ValueError(f"{op}: x [N, H, W, C] and w [KH, KW, C, O] must have one C, {got}{hint}")
    if 0 in w[:2]:
        raise ValueError(f"{op}: the filter must have at least one row and one column, {got}")


def _is_pair(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0 and len(value) == 2
    return isinstance(value, tuple | list) and len(value) == 2


def _for_each_axis(op: str, name: str, value: Any) -> tuple[int, ...]:
    pair = value if _is_pair(value) else (value, value)
    if not all(_checks.is_integer(n) and n >= 1 for n in pair):
        raise ValueError(
            f"{op}: {name} must be a positive integer, or a pair of them, got {value!r}."
            + _checks.static_hint(pair[0])
        )
    return tuple(map(int, pair))


def _edges(
    op: str, padding: Any, size: Sequence[int], window: Sequence[int], strides: Sequence[int]
) -> tuple[tuple[int, int], ...]:
    if isinstance(padding, str) and padding.upper() in _PADDINGS:
        pairs = lax.padtype_to_pads(size, window, strides, padding.upper())
        return tuple((low, high) for low, high in pairs)
    pairs = [(padding, padding)] * 2 if _checks.is_integer(padding) else padding
    if not (
        _is_pair(pairs) and all(_is_pair(p) and all(map(_checks.is_integer, p)) for p in pairs)
    ):
        raise ValueError(
            f"{op}: padding must be one of {', '.join(map(repr, _PADDINGS))}, an integer, or "
            f"((top, bottom), (left, right)), got {padding!r}.{_checks.static_hint(padding)}"
        )
    return tuple((int(low), int(high)) for low, high in pairs)
