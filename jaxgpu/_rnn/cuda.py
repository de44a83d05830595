"""The recurrent op on CUDA: matrix products around one custom call a pass."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpu import _precision
from jaxgpu._rnn import products, spec
from jaxgpu.ffi.call import Arrays, Shapes
from jaxgpu.ffi.derivatives import primal
from jaxgpu.ffi.primitive import Avals, Kernel, Names
from jaxgpu.ffi.rnn import Recurrence

if TYPE_CHECKING:
    from _jaxgpu_cuda import Device


def _recurrence(operands: Avals, config: spec.Config) -> Recurrence:
    x = operands["x"]
    _, directions, _, _, hidden = operands["w_hh"].shape
    is_accurate = x.dtype.itemsize == 4 and config.precision in _precision.ACCURATE_MODES
    by_fma = is_accurate and config.precision == "ieee"
    return Recurrence(
        cell=config.cell,
        dtype=x.dtype,
        tokens=x.shape[:3],
        directions=directions,
        hidden=hidden,
        time_major=config.time_major,
        reverse=config.reverse,
        cell_clip=config.cell_clip,
        portable=config.implementation == "portable",
        tensor_cores=not by_fma,
        tf32x3=is_accurate and not by_fma,
    )


def _forward(operands: Arrays, results: Names, config: spec.Config, by_xla: bool = False) -> Arrays:
    rnn = _recurrence(operands, config)
    w_ih, w_hh = _kernel_weights(rnn, operands)
    projection = products.project(rnn, operands["x"], w_ih, by_xla=by_xla)
    inputs = {"projection": projection, "w_hh": w_hh}
    inputs |= _present(operands, *spec.MASKS)
    states = _present(operands, *_states("initial_", "reset_"))
    for name, value in (_biases(rnn, operands, config) | states | _first_h(rnn, operands)).items():
        inputs[name] = _pad(rnn, value, -1)

    residuals = rnn.residuals()
    outputs = rnn.forward(inputs, save=any(name in residuals for name in results))
    return {
        name: value if name in residuals else value[..., : rnn.hidden]
        for name, value in outputs.items()
    }


def _backward(
    operands: Arrays, results: Names, config: spec.Config, by_xla: bool = False
) -> Arrays:
    rnn = _recurrence(operands, config)
    w_ih, w_hh = _kernel_weights(rnn, operands)
    inputs = {"w_hh": w_hh} | _present(operands, *rnn.residuals(), *spec.MASKS)
    for name, value in _present(operands, "d_y", *_states("d_final_")).items():
        inputs[name] = _pad(rnn, value, -1)
    outputs = rnn.backward(
        inputs,
        d_bias="d_b_ih" in results or "d_b_hh" in results,
        d_reset=any(name in results for name in _states("d_reset_")),
    )

    d_projection = outputs.pop("d_projection")
    d_recurrent = outputs.pop("d_recurrent", d_projection)
    x = _zero_padding(operands, config)
    outputs |= products.gradients(
        rnn, x, w_ih, operands["h_before"], d_projection, d_recurrent, by_xla=by_xla
    )
    outputs["d_w_hh"] = outputs["d_w_hh"][:, :, : rnn.hidden]
    if "d_bias" in outputs:
        outputs["d_b_ih"] = outputs["d_b_hh"] = d_bias = outputs.pop("d_bias").sum(axis=2)
        if config.cell == "gru":
            outputs["d_b_ih"] = d_bias[:, :, :3]
            outputs["d_b_hh"] = jnp.concatenate([d_bias[:, :, :2], d_bias[:, :, 3:]], axis=2)

    gradients = {"d_x": outputs.pop("d_x")}
    gradients |= {name: value[..., : rnn.hidden] for name, value in outputs.items()}
    return {name: gradients[name].astype(operands[primal(name)].dtype) for name in results}


def _biases(rnn: Recurrence, operands: Arrays, config: spec.Config) -> Arrays:
    """A single step is bound by its launches, so there the kernel joins the two itself."""
    apart = _present(operands, "b_ih", "b_hh")
    dtypes = {bias.dtype for bias in apart.values()}
    if not apart or (rnn.steps == 1 and dtypes in ({rnn.dtype}, {jnp.dtype(jnp.float32)})):
        return apart
    return {"bias": spec.joined_bias(operands, config)}


def _first_h(rnn: Recurrence, operands: Arrays) -> Arrays:
    """What a single step multiplies. Otherwise the kernel's blocks would make it, and then meet."""
    if rnn.steps != 1 or rnn.reverse or rnn.directions != 1 or "initial_h" not in operands:
        return {}
    h = operands["initial_h"]
    if "resets" in operands:
        h = jnp.where(operands["resets"].reshape(*h.shape[:3], 1), operands.get("reset_h", 0), h)
    return {"first_h": h.astype(rnn.dtype)}


def _states(*stems: str) -> list[str]:
    return [stem + part for stem in stems for part in "hc"]


def _present(operands: Arrays, *names: str) -> Arrays:
    return {name: operands[name] for name in names if name in operands}


def _pad(rnn: Recurrence, array: jax.Array, *unit_axes: int) -> jax.Array:
    widths = [(0, 0)] * array.ndim
    for axis in unit_axes:
        widths[axis] = (0, rnn.pitch - rnn.hidden)
    return array if rnn.pitch == rnn.hidden else jnp.pad(array, widths)


def _kernel_weights(rnn: Recurrence, operands: Arrays) -> tuple[jax.Array, jax.Array]:
    w_ih, w_hh = (operands[name].astype(rnn.dtype) for name in ("w_ih", "w_hh"))
    return _pad(rnn, w_ih, -1), _pad(rnn, w_hh, 2, -1)


def _zero_padding(operands: Arrays, config: spec.Config) -> jax.Array:
    """x, with zero past each length. The gradient is zero there, but zero times NaN is not."""
    x = operands["x"]
    if "lengths" not in operands:
        return x
    time_axis = 1 if config.time_major else 2
    time = lax.broadcasted_iota(jnp.int32, x.shape, time_axis)
    return jnp.where(time < jnp.expand_dims(operands["lengths"], (time_axis, 3)), x, 0)


def _explain(operands: Avals, config: spec.Config, device: Device, *, backward: bool) -> str:
    rnn = _recurrence(operands, config)
    return rnn.explain(device, rnn.plan(device, backward=backward))


def _workspace_bytes(operands: Avals, config: spec.Config, *, backward: bool) -> int:
    rnn, features = _recurrence(operands, config), operands["x"].shape[-1]
    of_products = products.workspace_bytes(rnn, features, backward=backward)
    return max(rnn.workspace_bytes(backward=backward), of_products)


def _residuals(operands: Avals, config: spec.Config) -> Shapes:
    return _recurrence(operands, config).residuals()


FORWARD = Kernel(
    _forward,
    functools.partial(_explain, backward=False),
    functools.partial(_workspace_bytes, backward=False),
    _residuals,
    run_for_export=functools.partial(_forward, by_xla=True),
)
BACKWARD = Kernel(
    _backward,
    functools.partial(_explain, backward=True),
    functools.partial(_workspace_bytes, backward=True),
    run_for_export=functools.partial(_backward, by_xla=True),
)
