"""Recurrent weights from other libraries, as `Layers`.

A variant that jaxgpu cannot represent is refused by name. No library is imported until it is used.
"""

from jaxgpu.convert._cells import from_equinox, from_linen, from_nnx
from jaxgpu.convert._flat import from_flat, to_flat
from jaxgpu.convert._keras import from_keras
from jaxgpu.convert._torch import from_torch, to_torch

__all__ = [
    "from_equinox",
    "from_flat",
    "from_keras",
    "from_linen",
    "from_nnx",
    "from_torch",
    "to_flat",
    "to_torch",
]
