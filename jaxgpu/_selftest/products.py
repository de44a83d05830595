"""The cases of matrix products and convolutions.

In "highest" and "tf32x3" no sum has more than 4096 terms, in the result or in a gradient. Beyond
about 7000, the rounding of plain FMA, which sm_75 uses for every mode, would itself pass the limit.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

import jaxgpu
from jaxgpu._selftest.case import Case, Input, Setting, Shape, dtype_and_mode, lax_precision

Product: TypeAlias = Callable[..., jax.Array]

# The error limits, for results and gradients alike, as in the tests of the products.
_LIMITS = {"highest": 1.5e-6, "tf32x3": 1.5e-6, "tf32": 3.5e-4, "float16": 2.5e-4, "bfloat16": 2e-3}
_ALIGNED, _ODD = (4096, 2048, 2048), (3001, 2047, 2501)  # M, K and N
_LAYOUTS = "NHWC", "HWIO", "NHWC"


def cases(setting: Setting) -> list[Case]:
    matmul = functools.partial(_matmul, setting, "matmul", jaxgpu.matmul)
    conv2d = functools.partial(_conv, setting, "conv2d", jaxgpu.conv2d)
    return [
        matmul("highest", _ALIGNED),
        matmul("highest", _ODD),
        matmul("tf32x3", _ALIGNED),
        matmul("tf32", _ODD),
        matmul("float16", (4096, 4096, 4096)),
        _matmul(setting, "matmul prepare", _prepared, "highest", _ALIGNED),
        _matmul(setting, "dot_general", _dot_general, "bfloat16", _ODD),
        _matmul(setting, "with_precision", _wrapped, "tf32", _ALIGNED),
        _einsum(setting, "highest", batch=32, tokens=1024, width=128),
        conv2d("highest", (16, 14, 14, 384), outputs=384, stride=1),
        conv2d("float16", (64, 28, 28, 256), outputs=256, stride=1),
        _conv(setting, "conv_general_dilated", _general, "tf32", (16, 31, 31, 500), 600, stride=2),
    ]


def _prepared(a: jax.Array, b: jax.Array, *, precision: str, **options: Any) -> jax.Array:
    return jaxgpu.matmul(a, jaxgpu.prepare(b, precision=precision), **options)


def _dot_general(a: jax.Array, b: jax.Array, **options: Any) -> jax.Array:
    return jaxgpu.dot_general(a, b, (((1,), (0,)), ((), ())), **options)


def _wrapped(a: jax.Array, b: jax.Array, **options: Any) -> jax.Array:
    return jaxgpu.with_precision(jnp.matmul, **options)(a, b)


def _general(x: jax.Array, w: jax.Array, *, strides: Shape, **options: Any) -> jax.Array:
    return jaxgpu.conv_general_dilated(x, w, strides, "SAME", dimension_numbers=_LAYOUTS, **options)


def _matmul(setting: Setting, op: str, ours: Product, kind: str, sizes: Shape) -> Case:
    name = f"{op} {kind} {'x'.join(map(str, sizes))}"
    m, k, n = (32 + size % 8 for size in sizes) if setting.small else sizes
    return _case(setting, name, kind, ours, jnp.matmul, {"a": (m, k), "b": (k, n)})


def _einsum(setting: Setting, kind: str, batch: int, tokens: int, width: int) -> Case:
    name = f"einsum {kind} {batch}x{tokens}x{width}x{tokens}"
    shape = (2, 24, 32) if setting.small else (batch, tokens, width)
    ours, plain = (functools.partial(f, "bqd,bkd->bqk") for f in (jaxgpu.einsum, jnp.einsum))
    return _case(setting, name, kind, ours, plain, {"a": shape, "b": shape})


def _conv(
    setting: Setting, op: str, ours: Product, kind: str, images: Shape, outputs: int, stride: int
) -> Case:
    name = f"{op} {kind} {'x'.join(map(str, images))}"
    if setting.small:
        images, outputs = (2, 7, 7, 16), 16
    strides = stride, stride
    plain = functools.partial(
        lax.conv_general_dilated, window_strides=strides, padding="SAME", dimension_numbers=_LAYOUTS
    )
    shapes = {"x": images, "w": (3, 3, images[-1], outputs)}
    return _case(setting, name, kind, functools.partial(ours, strides=strides), plain, shapes)


def _case(
    setting: Setting, name: str, kind: str, ours: Product, plain: Product, shapes: dict[str, Shape]
) -> Case:
    dtype, mode = dtype_and_mode(kind)

    def by_name(product: Product, **options: Any) -> Callable[..., dict[str, jax.Array]]:
        return lambda **operands: {"y": product(*(operands[n] for n in shapes), **options)}

    return Case(
        name,
        by_name(ours, precision=mode, implementation=setting.implementation),
        by_name(plain, precision=lax_precision(mode)),
        arguments={operand: Input(shape, dtype) for operand, shape in shapes.items()},
        indices={},
        result_limit=_LIMITS[kind],
        gradient_limit=_LIMITS[kind],
    )
