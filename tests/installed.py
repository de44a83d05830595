"""Checks an installed jaxgpu, which must not be this checkout. It needs nothing but JAX."""

import functools
import os
from importlib import metadata
from pathlib import Path

import jax
import numpy as np

import jaxgpu
from jaxgpu.ffi import loader

assert not Path(jaxgpu.__file__).is_relative_to(Path(__file__).resolve().parents[1])
files = {file.name for file in metadata.files("jaxgpu")}
assert files >= {"py.typed", "LICENSE"}, files


@jax.jit
@functools.partial(jax.value_and_grad, argnums=1)
def train(x, weights):
    y, _ = jaxgpu.elman(x, weights, activation="relu")
    return jaxgpu.with_precision(lambda y: y.T @ y)(y)[0, 0]


args = np.float32([[1], [2]]), jaxgpu.RNNWeights(*np.ones((2, 1, 1), np.float32))
loss, gradient = train(*args)  # y is [1, 3].
assert (loss, gradient.w_ih, gradient.w_hh) == (10, 20, 6), (loss, gradient)

# The real handlers check the CUDA program's buffers, on the CPU.
if os.environ.get("JAXGPU_CUDA") != "0":
    assert "_jaxgpu_cuda.pyi" in files, files
    for name, checker in loader.extension().checkers().items():
        jax.ffi.register_ffi_target(name, checker, platform="cpu")
    with jax.default_device("cpu"):
        program = train.trace(*args).lower(lowering_platforms=("cuda",))
        assert "jaxgpu_rnn_backward_v1" in program.as_text()
        jax.block_until_ready(program.compile()(*args))
print(f"{Path(jaxgpu.__file__).parent} works on JAX {jax.__version__}")
