"""What is installed, and what will run on each device."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

import jax

import jaxgpu
from jaxgpu import _cards
from jaxgpu.ffi import loader

if TYPE_CHECKING:
    from _jaxgpu_cuda import Device


def main() -> int:
    """Prints the report. The status is 1 if there is a device that jaxgpu cannot use."""
    _print("jaxgpu", jaxgpu.__version__)
    _print("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    _print("jax", f"{jax.__version__}, jaxlib {metadata.version('jaxlib')}")
    _print("gpu plugin", _plugins())
    _print("kernels", _kernels())
    _print("compiler", _or_why_not(_compiler))
    _print("cache", _or_why_not(_cache))
    try:
        devices = jax.local_devices()
    except RuntimeError as error:
        _print("devices", f"JAX cannot start: {error}")
        return 1

    status = 0
    for device in devices:
        _print(f"device {device.id}", f"{device.device_kind} ({device.platform})")
        try:
            _print("  tier", _tier(device))
        except RuntimeError as error:
            _print("  tier", f"none: {error}")
            status = 1
    return status


def _print(label: str, value: str) -> None:
    print(f"{label:<12}{value}")


def _plugins() -> str:
    found = []
    for name in ("jax-cuda13-plugin", "jax-cuda12-plugin"):
        found += [f"{name} {plugin.version}" for plugin in metadata.distributions(name=name)]
    if not found and Path("/proc/driver/nvidia/version").exists():
        return 'none, though there is an NVIDIA driver: pip install "jax[cuda13]" (or cuda12)'
    return ", ".join(found) or "none"


def _kernels() -> str:
    try:
        extension = loader.extension()
    except RuntimeError as error:
        return str(error)
    return f"loaded; built against jaxlib {extension.JAXLIB_VERSION}"


def _compiler() -> str:
    version, path = loader.extension().nvrtc()
    return f"NVRTC {version // 100}.{version % 100}, at {path}"


def _cache() -> str:
    folder = loader.extension().cache_folder()
    if folder is None:
        return "none, so every process compiles again: set JAXGPU_CACHE_DIR"
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK):
        return str(folder)
    return f"{folder}, which cannot be written: set JAXGPU_CACHE_DIR"


def _or_why_not(answer: Callable[[], object]) -> str:
    try:
        return str(answer())
    except RuntimeError as error:
        return f"none: {error}"


def _tier(device: jax.Device) -> str:
    facts = loader.query(device)
    if facts is None:
        return "reference (plain JAX), as this is not an NVIDIA GPU"
    _compiler()  # Without one, no kernel can run.
    if facts.compute_capability < 75:
        raise RuntimeError(
            f"the kernels need sm_75 or later, and this is sm_{facts.compute_capability}"
        )
    kind = "hopper" if facts.instructions == "hopper" else "portable"
    notes = [f"{kind} (sm_{facts.compute_capability}): {_kernels_of(facts)}"]
    if _cards.PRETENDED:
        notes.append(f"pretending to be the {_cards.PRETENDED.name}")
    if not facts.can_cooperate:
        notes.append("no cooperative launches, as under MPS")
    return "; ".join(notes)


def _kernels_of(facts: Device) -> str:
    if facts.instructions == "hopper":
        return "every kernel, on tensor cores"
    cores = "float16 tensor cores" if facts.instructions == "turing" else "tensor cores"
    return f"all but the wgmma kernels, on {cores}"
