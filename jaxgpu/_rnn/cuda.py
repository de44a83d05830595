"""One layer on CUDA: matrix products around one custom call a pass."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpu import _precision
from jaxgpu._rnn import products, spec
from jaxgpu.ffi.call import Arrays
from jaxgpu.ffi.derivatives import primal
from jaxgpu.ffi.primitive import Avals, Names
from jaxgpu.ffi.rnn import Recurrence


def recurrence(operands: Avals, config: spec.Config) -> Recurrence:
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


def forward(operands: Arrays, results: Names, config: spec.Config, by_xla: bool) -> Arrays:
    rnn = recurrence(operands, config)
    return run_forward(rnn, projection(rnn, operands, by_xla), operands, results, config)


def run_forward(
    rnn: Recurrence, from_x: Arrays, operands: Arrays, results: Names, config: spec.Config
) -> Arrays:
    """Calls the forward kernel. `from_x` holds the input projection, or its two factors."""
    inputs = from_x | forward_inputs(rnn, operands, config)
    inputs |= {name: padded(rnn, h, -1) for name, h in _first_h(rnn, operands).items()}
    save = any(name in rnn.residuals() for name in results)
    return forward_results(rnn, rnn.forward(inputs, save=save))


def projection(rnn: Recurrence, operands: Arrays, by_xla: bool) -> Arrays:
    return {"projection": products.project(rnn, operands["x"], w_ih(rnn, operands), by_xla=by_xla)}


def forward_inputs(rnn: Recurrence, operands: Arrays, config: spec.Config) -> Arrays:
    """The forward kernel's operands, except for the input projection and `first_h`."""
    inputs = {"w_hh": _w_hh(rnn, operands)} | _present(operands, *spec.MASKS)
    states = _present(operands, *_states("initial_", "reset_"))
    for name, value in (_biases(rnn, operands, config) | states).items():
        inputs[name] = padded(rnn, value, -1)
    return inputs


def forward_results(rnn: Recurrence, outputs: Arrays) -> Arrays:
    residuals = rnn.residuals()
    return {
        name: value if name in residuals else value[..., : rnn.hidden]
        for name, value in outputs.items()
    }


def backward(operands: Arrays, results: Names, config: spec.Config, by_xla: bool) -> Arrays:
    rnn = recurrence(operands, config)
    outputs = rnn.backward(backward_inputs(rnn, operands), **backward_options(results))
    return gradients(rnn, operands, outputs, results, config, by_xla)


def backward_inputs(rnn: Recurrence, operands: Arrays) -> Arrays:
    inputs = {"w_hh": _w_hh(rnn, operands)} | _present(operands, *rnn.residuals(), *spec.MASKS)
    for name, value in _present(operands, "d_y", *_states("d_final_")).items():
        inputs[name] = padded(rnn, value, -1)
    return inputs


def backward_options(results: Names) -> dict[str, bool]:
    stems = {"d_bias": "d_b_", "d_reset": "d_reset_"}
    return {own: any(name.startswith(stem) for name in results) for own, stem in stems.items()}


def gradients(
    rnn: Recurrence,
    operands: Arrays,
    outputs: Arrays,
    results: Names,
    config: spec.Config,
    by_xla: bool,
) -> Arrays:
    """The gradients named in `results`, from the `outputs` of the backward kernel."""
    d_projection = outputs.pop("d_projection")
    d_recurrent = outputs.pop("d_recurrent", d_projection)
    x, weights = _zero_padding(operands, config), w_ih(rnn, operands)
    outputs |= products.gradients(
        rnn, x, weights, operands["h_before"], d_projection, d_recurrent, by_xla=by_xla
    )
    outputs["d_w_hh"] = outputs["d_w_hh"][:, :, : rnn.hidden]
    if "d_bias" in outputs:
        outputs["d_b_ih"] = outputs["d_b_hh"] = d_bias = outputs.pop("d_bias").sum(axis=2)
        if config.cell == "gru":
            outputs["d_b_ih"] = d_bias[:, :, :3]
            outputs["d_b_hh"] = jnp.concatenate([d_bias[:, :, :2], d_bias[:, :, 3:]], axis=2)

    found = {"d_x": outputs.pop("d_x")}
    found |= {name: value[..., : rnn.hidden] for name, value in outputs.items()}
    return {name: found[name].astype(operands[primal(name)].dtype) for name in results}


def workspace_bytes(rnn: Recurrence, operands: Avals, *, backward: bool) -> int:
    if rnn.inputs:
        return rnn.workspace_bytes(backward=backward)
    widths = {operands["x"].shape[-1], rnn.hidden} if rnn.depth > 1 else operands["x"].shape[-1:]
    of_products = (products.workspace_bytes(rnn, n, backward=backward) for n in widths)
    return max(rnn.workspace_bytes(backward=backward), *of_products)


def _biases(rnn: Recurrence, operands: Arrays, config: spec.Config) -> Arrays:
    """The biases joined into one, or apart for a single step, whose kernel can add them itself.

    That saves a launch, and launches are what limit the speed of a single step.
    """
    apart = _present(operands, "b_ih", "b_hh")
    dtypes = {bias.dtype for bias in apart.values()}
    if not apart or (rnn.steps == 1 and dtypes in ({rnn.dtype}, {jnp.dtype(jnp.float32)})):
        return apart
    return {"bias": spec.joined_bias(operands, config)}


def _first_h(rnn: Recurrence, operands: Arrays) -> Arrays:
    """For a single step, the h that it multiplies by `w_hh`, after any reset.

    Without this operand the kernel's blocks would compute it, and then wait for each other.
    """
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


def padded(rnn: Recurrence, array: jax.Array, *unit_axes: int) -> jax.Array:
    widths = [(0, 0)] * array.ndim
    for axis in unit_axes:
        widths[axis] = (0, rnn.pitch - rnn.hidden)
    return array if rnn.pitch == rnn.hidden else jnp.pad(array, widths)


def w_ih(rnn: Recurrence, operands: Arrays) -> jax.Array:
    return padded(rnn, operands["w_ih"].astype(rnn.dtype), -1)


def _w_hh(rnn: Recurrence, operands: Arrays) -> jax.Array:
    return padded(rnn, operands["w_hh"].astype(rnn.dtype), 2, -1)


def _zero_padding(operands: Arrays, config: spec.Config) -> jax.Array:
    """x, with zero past each length. The gradient is zero there, but zero times NaN is not."""
    x = operands["x"]
    if "lengths" not in operands:
        return x
    time_axis = 1 if config.time_major else 2
    time = lax.broadcasted_iota(jnp.int32, x.shape, time_axis)
    return jnp.where(time < jnp.expand_dims(operands["lengths"], (time_axis, 3)), x, 0)
