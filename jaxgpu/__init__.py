"""CUDA kernels for JAX, with the same maths in plain JAX on every other back end."""

import importlib
from types import ModuleType

from jaxgpu import _versions  # noqa: F401

# isort: split
from jaxgpu import compat, convert
from jaxgpu._conv.api import conv2d
from jaxgpu._drop_in.api import conv_general_dilated, dot_general, einsum, with_precision
from jaxgpu._export import EXPORT_CHECKS
from jaxgpu._gemm.api import matmul
from jaxgpu._gemm.prepared import Prepared, prepare
from jaxgpu._inspect import explain, residual_bytes, workspace_bytes
from jaxgpu._rnn.api import elman, elman_step, gru, gru_step, lstm, lstm_step
from jaxgpu._rnn.weights import Layers, LSTMState, RNNWeights
from jaxgpu._scan.api import fuse_scans, scan
from jaxgpu._tokens.api import remove_padding, restore_padding, slice_layer_norm, slice_tokens
from jaxgpu.ffi.derivatives import RESIDUALS

__version__ = "0.1.0"

__all__ = [
    "EXPORT_CHECKS",
    "RESIDUALS",
    "LSTMState",
    "Layers",
    "Prepared",
    "RNNWeights",
    "compat",
    "conv2d",
    "conv_general_dilated",
    "convert",
    "dot_general",
    "einsum",
    "elman",
    "elman_step",
    "explain",
    "fuse_scans",
    "gru",
    "gru_step",
    "lstm",
    "lstm_step",
    "matmul",
    "prepare",
    "remove_padding",
    "residual_bytes",
    "restore_padding",
    "scan",
    "slice_layer_norm",
    "slice_tokens",
    "with_precision",
    "workspace_bytes",
]


def __getattr__(name: str) -> ModuleType:
    """The frameworks are optional, so their layers are imported on first use."""
    if name not in ("equinox", "linen", "nnx"):
        raise AttributeError(f"module 'jaxgpu' has no attribute {name!r}")
    return importlib.import_module(f"jaxgpu.{name}")
