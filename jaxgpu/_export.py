"""What `jax.export` must be told before it will store a program that calls the kernels."""

import jax

from jaxgpu.ffi import conv, gemm, rnn, scan, tokens

_TARGETS = (
    rnn.FORWARD,
    rnn.BACKWARD,
    gemm.MATMUL,
    gemm.PREPARE,
    conv.CONV2D,
    scan.LOOP,
    scan.FITS,
    tokens.SLICE,
    tokens.PADDING,
    tokens.LAYER_NORM_FORWARD,
    tokens.LAYER_NORM_BACKWARD,
)

EXPORT_CHECKS = tuple(map(jax.export.DisabledSafetyCheck.custom_call, _TARGETS))
"""Pass this to `jax.export.export` as `disabled_checks`."""
