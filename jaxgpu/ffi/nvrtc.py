"""Says where NVRTC may be. The extension loads the first that serves, when it needs one."""

import os
from importlib import metadata
from pathlib import Path

# For each major version of CUDA, the name of NVRTC's wheel and the library's folder in it.
_WHEELS = {
    13: ("nvidia-cuda-nvrtc", "nvidia/cu13/lib"),
    12: ("nvidia-cuda-nvrtc-cu12", "nvidia/cuda_nvrtc/lib"),
}


def candidates() -> list[str]:
    """The paths to try, in order. JAX's CUDA extras bring a wheel; -local ones use a toolkit."""
    if chosen := os.environ.get("JAXGPU_NVRTC"):
        return [chosen]
    toolkits = [os.environ.get(name) for name in ("CUDA_ROOT", "CUDA_HOME", "CUDA_PATH")]
    in_wheels, elsewhere = [], []
    for major, (wheel, folder) in _WHEELS.items():
        name = f"libnvrtc.so.{major}"
        in_wheels += [
            str(d.locate_file(f"{folder}/{name}")) for d in metadata.distributions(name=wheel)
        ]
        paths = [Path(root, "lib64", name) for root in (*toolkits, "/usr/local/cuda") if root]
        elsewhere += [name, *(str(path) for path in paths if os.path.exists(path))]
    return in_wheels + elsewhere
