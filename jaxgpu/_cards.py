"""The NVIDIA cards that jaxgpu knows by name, their nominal rates, and which one to plan for."""

import dataclasses
import os
from typing import Any


@dataclasses.dataclass(frozen=True)
class Card:
    name: str
    compute_capability: int  # 10 * major + minor
    multiprocessors: int
    shared_kibibytes: int  # The most that one block may ask for.
    gigahertz: float  # The clock that the FMA rate is given for.
    fma_teraflops: float
    half_teraflops: float  # Dense float16 products with float32 sums.
    terabytes_per_second: float
    # clusters[n] is how many clusters of n blocks run at once.
    clusters: tuple[int, ...] = (0,) * 17

    @property
    def is_geforce(self) -> bool:
        return self.name.startswith("RTX")

    @property
    def has_wgmma(self) -> bool:
        return self.compute_capability == 90


def _clusters(groups: list[int], most_blocks: int) -> tuple[int, ...]:
    """`Card.clusters` for a chip whose processing groups have these numbers of multiprocessors."""
    return tuple(sum(g // n for g in groups) if 0 < n <= most_blocks else 0 for n in range(17))


# An H100 gave these counts. Blackwell's groups are guesses, as they differ from chip to chip.
_H100_CLUSTERS = (0, 132, 66, 39, 30, 22, 17, 15, 15, 9, 7, 7, 7, 7, 7, 7, 7)
H100 = Card("H100", 90, 132, 227, 1.98, 67, 989, 3.35, _H100_CLUSTERS)

# Of two cards with the same compute capability, the kernels gain less on the one listed later.
CARDS = (
    Card("T4", 75, 40, 64, 1.59, 8.1, 65, 0.32),
    Card("A100", 80, 108, 163, 1.41, 19.5, 312, 1.555),
    Card("RTX3090", 86, 82, 99, 1.695, 35.6, 71, 0.936),
    Card("L4", 89, 58, 99, 2.04, 30.3, 121, 0.3),
    Card("RTX4090", 89, 128, 99, 2.52, 82.6, 165, 1.008),
    H100,
    Card("B200", 100, 148, 227, 1.98, 75, 2250, 8.0, _clusters([18] * 6 + [20] * 2, 16)),
    Card("RTX5090", 120, 170, 99, 2.407, 104.8, 210, 1.792, _clusters([16] * 8 + [14] * 3, 8)),
)


def named(what: str, name: object) -> Card:
    for card in CARDS:
        if isinstance(name, str) and name.upper() == card.name:
            return card
    names = ", ".join(repr(card.name) for card in CARDS)
    raise ValueError(f"{what} must be one of {names}, or be left out, got {name!r}.")


# The variable is read once, since compiled programs and loaded kernels depend on it.
_pretended_name = os.environ.get("JAXGPU_PRETEND")
PRETENDED = named("JAXGPU_PRETEND", _pretended_name) if _pretended_name else None


def is_nvidia(device: Any) -> bool:
    return device.platform == "gpu" and "cuda" in device.client.platform_version.lower()


def like(device: Any) -> Card:
    """The known card nearest to one of JAX's NVIDIA devices, or the one in JAXGPU_PRETEND."""
    if PRETENDED:
        return PRETENDED
    major, minor = map(int, device.compute_capability.split("."))
    no_newer = [card for card in CARDS if card.compute_capability <= 10 * major + minor]
    namesakes = [card for card in no_newer if card.name in device.device_kind.split()]
    return (namesakes or no_newer or CARDS[:1])[-1]


def gpu_of(backend: Any) -> Any:
    """The back end's first local device, or None if that is not an NVIDIA GPU."""
    devices = backend.local_devices() if backend else []
    return devices[0] if devices and is_nvidia(devices[0]) else None


def of_backend(backend: Any) -> Card:
    """The card to plan a CUDA program for: an H100 if it is exported, or lowered without a GPU."""
    return like(gpu) if (gpu := gpu_of(backend)) else H100
