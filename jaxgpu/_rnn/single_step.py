"""One step in one launch, with the input's product in it too."""

from __future__ import annotations

from typing import TYPE_CHECKING

from jaxgpu._rnn import cuda, spec
from jaxgpu.ffi.call import Arrays
from jaxgpu.ffi.primitive import Avals, Names
from jaxgpu.ffi.rnn import Recurrence, pitch_of
from jaxgpu.ffi.sizes import ceil_div

if TYPE_CHECKING:
    from _jaxgpu_cuda import Device

# A block reads the weights of 32 units, for up to 32 rows. XLA's products are quicker once a
# multiprocessor has to read more than this.
_BLOCK_UNITS = _BLOCK_ROWS = 32
_MOST_BYTES = 512 * 1024


def is_quicker(rnn: Recurrence, operands: Avals, device: Device) -> bool:
    """Weights that XLA would first have to pad or cast are better left to it altogether."""
    features = operands["x"].shape[-1]
    has_tensor_cores = device.instructions != "turing" or rnn.dtype.name == "float16"
    if not has_tensor_cores or not rnn.tensor_cores or rnn.tf32x3:
        return False
    if rnn.reverse or rnn.directions > 1 or "lengths" in operands:
        return False
    if any(pitch_of(size) != size for size in (features, rnn.hidden)):
        return False
    if any(operands[name].dtype != rnn.dtype for name in ("w_ih", "w_hh")):
        return False
    blocks = rnn.layers * ceil_div(rnn.batch, _BLOCK_ROWS) * ceil_div(rnn.hidden, _BLOCK_UNITS)
    each = (features + rnn.hidden) * rnn.gates * _BLOCK_UNITS * rnn.dtype.itemsize
    return bool(ceil_div(blocks, device.multiprocessors) * each <= _MOST_BYTES)


def forward(operands: Arrays, results: Names, config: spec.Config) -> Arrays:
    rnn = cuda.recurrence(operands, config)
    inputs = cuda.forward_inputs(rnn, operands, config)
    inputs |= {"x": operands["x"][..., None, None, :], "w_ih": operands["w_ih"].swapaxes(1, 2)}
    return rnn.forward(inputs, save=any(name in rnn.residuals() for name in results))
