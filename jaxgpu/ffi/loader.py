"""Loads the CUDA extension and registers its handlers, or remembers why it could not.

This happens at import, because an exported program may name a handler that nothing has traced.
It starts no back end, touches no device and compiles nothing.
"""

from __future__ import annotations

import functools
import importlib
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
import jaxlib.version

from jaxgpu import _cards
from jaxgpu._versions import release
from jaxgpu.ffi import nvrtc

if TYPE_CHECKING:
    from _jaxgpu_cuda import Device

_MODULE = "_jaxgpu_cuda"


def _load() -> ModuleType | str:
    try:
        module = importlib.import_module(_MODULE)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == _MODULE:
            return (
                "this jaxgpu was installed without CUDA kernels. To build them, run "
                "`pip install .` in its source folder, on Linux and without JAXGPU_CUDA=0"
            )
        return f"the CUDA kernels failed to load ({error}). Rebuild them with `pip install .`"

    # A handler that is newer than the runtime can stop the whole back end once it is registered.
    built, running = module.JAXLIB_VERSION, jaxlib.version.__version__
    if release(running) < release(built):
        return (
            f"the CUDA kernels need jaxlib {built} or later, and this is {running}. Upgrade JAX, "
            "or rebuild them with `pip install .`"
        )
    module.set_nvrtc_candidates(nvrtc.candidates())
    pretended = _cards.PRETENDED and _facts(module, _cards.PRETENDED)
    module.configure(pretended=pretended)
    for name, stages in module.handlers().items():
        jax.ffi.register_ffi_target(name, stages, platform="CUDA")
    return module


def _facts(module: ModuleType, card: _cards.Card) -> Device:
    facts: Device = module.Device(
        card.compute_capability,
        card.multiprocessors,
        1024 * card.shared_kibibytes,
        card.clusters,
        is_geforce=card.is_geforce,
    )
    return facts


_loaded = _load()


def is_built() -> bool:
    return not isinstance(_loaded, str)


def extension(op: str | None = None) -> ModuleType:
    """The extension module. If it did not load, a RuntimeError says why, on behalf of `op`."""
    if not isinstance(_loaded, str):
        return _loaded
    if op is None:
        raise RuntimeError(_loaded)
    raise RuntimeError(f'{op}: {_loaded}. Or pass implementation="jax" to run without them.')


def query(device: Any) -> Device | None:
    """The facts that planners use about a JAX device, or None if it is not an NVIDIA GPU."""
    if not _cards.is_nvidia(device):
        return None
    facts: Device = extension().query_device(device.local_hardware_id)
    return facts


@functools.cache
def facts_for(gpu: Any, card: _cards.Card) -> Device:
    """The planners' facts about `gpu`, a JAX device, or about `card` if there is no GPU."""
    return (gpu and query(gpu)) or facts_of(card)


def facts_of(card: _cards.Card) -> Device:
    """The planners' facts about a known card, which need not be in this machine."""
    return _facts(extension(), card)
