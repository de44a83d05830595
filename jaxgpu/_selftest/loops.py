"""The cases of `scan` and `fuse_scans`: a cell with two chained products and a norm."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jaxgpu
from jaxgpu._selftest.case import Case, Input, Setting, dtype_and_mode, lax_precision, uniform
from jaxgpu._selftest.recurrent import LIMITS


def cases(setting: Setting) -> list[Case]:
    """The first case fits one block or a small cluster. The second needs the link through L2."""
    return [
        _case(setting, "scan", "highest", steps=128, batch=32, hidden=64),
        _case(setting, "fuse_scans", "highest", steps=64, batch=4, hidden=1024),
    ]


def _case(setting: Setting, op: str, kind: str, steps: int, batch: int, hidden: int) -> Case:
    name = f"{op} {kind} T{steps} B{batch} H{hidden}"
    if setting.small:
        steps, batch, hidden = 2, 8, 24
    dtype, mode = dtype_and_mode(kind)
    options: dict[str, Any] = {"precision": mode, "implementation": setting.implementation}
    layer = functools.partial(_layer, lax_precision(mode))

    def ours(**inputs: Any) -> dict[str, Any]:
        if op == "scan":
            return layer(functools.partial(jaxgpu.scan, **options), **inputs)
        return jaxgpu.fuse_scans(functools.partial(layer, lax.scan), **options)(**inputs)

    plain = functools.partial(layer, functools.partial(lax.scan, unroll=1 if setting.small else 8))
    weights = (Input((hidden, hidden), dtype, uniform(hidden**-0.5)),) * 2
    arguments = {"x": Input((steps, batch, hidden), dtype), "weights": weights}
    return Case(name, ours, plain, arguments, {}, *LIMITS[kind])


def _layer(precision: str, scan: Callable[..., Any], x: jax.Array, weights: Any) -> dict[str, Any]:
    def step(h: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        gate = jax.nn.sigmoid(x + jnp.dot(h, weights[0], precision=precision))
        new = x + jnp.dot(gate * h, weights[1], precision=precision)
        h += gate * (jnp.tanh(new * lax.rsqrt(1 + (new * new).mean(1, keepdims=True))) - h)
        return h, h

    final, y = scan(step, jnp.zeros_like(x[0]), x)
    return {"y": y, "final": final}
