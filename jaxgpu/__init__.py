"""CUDA kernels for JAX, with the same maths in plain JAX on every other back end."""

from jaxgpu._conv.api import conv2d
from jaxgpu._gemm.api import matmul
from jaxgpu._gemm.prepared import Prepared, prepare
from jaxgpu._inspect import explain, residual_bytes, workspace_bytes
from jaxgpu._rnn.api import elman, elman_step, gru, gru_step, lstm, lstm_step
from jaxgpu._rnn.weights import LSTMState, RNNWeights
from jaxgpu._tokens.api import remove_padding, restore_padding, slice_layer_norm, slice_tokens

__version__ = "0.1.0"

__all__ = [
    "LSTMState",
    "Prepared",
    "RNNWeights",
    "conv2d",
    "elman",
    "elman_step",
    "explain",
    "gru",
    "gru_step",
    "lstm",
    "lstm_step",
    "matmul",
    "prepare",
    "remove_padding",
    "residual_bytes",
    "restore_padding",
    "slice_layer_norm",
    "slice_tokens",
    "workspace_bytes",
]
