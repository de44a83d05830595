from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypeAlias

HEADERS: str
JAXLIB_VERSION: str  # Whose FFI headers the handlers were built with.
RNN_TILINGS: int
RNN_COSTS: list[float]  # The constants of cc/rnn/costs.h, in order.
GEMM_COSTS: list[float]  # Those of cc/gemm/costs.h.

def handlers() -> dict[str, dict[str, object]]:
    """Each custom call's handlers, by target name and then by stage."""

def checkers() -> dict[str, object]:
    """Handlers for the CPU that validate a call as the real ones do, and compute nothing."""

class Device:
    def __init__(
        self,
        compute_capability: int,
        multiprocessors: int,
        shared_bytes: int,
        clusters: Sequence[int],
        *,
        is_geforce: bool = False,
        can_cooperate: bool = True,
    ) -> None: ...
    @property
    def compute_capability(self) -> int: ...
    @property
    def multiprocessors(self) -> int: ...
    @property
    def shared_bytes(self) -> int: ...
    @property
    def clusters(self) -> list[int]: ...
    @property
    def can_cooperate(self) -> bool: ...
    @property
    def instructions(self) -> Literal["turing", "ampere", "blackwell", "hopper"]: ...
    @property
    def fma_rate(self) -> int: ...  # Terms a cycle, on one multiprocessor.
    @property
    def mma_rate(self) -> int: ...
    def portable(self) -> Device: ...
    def pretending(self, card: Device, /) -> Device: ...

def configure(*, pretended: Device | None) -> None:
    """Applies to each GPU that has not been used yet."""

def query_device(ordinal: int, /) -> Device: ...
def set_nvrtc_candidates(libraries: Sequence[str], /) -> None: ...
def nvrtc() -> tuple[int, Path]:
    """Loads the compiler. Returns its version, as 100 * major + minor, and its path."""

def cache_folder() -> Path | None: ...
def counts() -> dict[Literal["compiled", "read_from_disk", "loaded_late"], int]:
    """How many kernels this process has got in each way."""

class Launch:
    @property
    def kernel(self) -> str: ...
    @property
    def blocks(self) -> int: ...
    @property
    def is_cooperative(self) -> bool: ...
    @property
    def threads(self) -> int: ...
    @property
    def shared_bytes(self) -> int: ...
    def start_compiling(self, compute_capability: int, /) -> None: ...
    def compile(self, compute_capability: int, /) -> Binary:
        """Compiles the kernel, or finds it in the cache."""

class Binary:
    @property
    def log(self) -> str: ...
    @property
    def image(self) -> bytes: ...  # A cubin, or PTX for a GPU that is newer than the compiler.

def launches(
    device: Device,
    target: str,
    operands: Sequence[tuple[int, Sequence[int]]],
    results: Sequence[tuple[int, Sequence[int]]],
    attributes: Sequence[tuple[str, bool | int | float | str]],
    /,
) -> list[Launch]:
    """What a custom call would launch. A buffer is its XLA_FFI_DataType and its shape."""

class TinySchedule:
    kernel: Literal["tiny"]

class ResidentSchedule:
    kernel: Literal["resident"]
    @property
    def tiling(self) -> int: ...
    @property
    def tiles(self) -> int: ...
    @property
    def rows(self) -> int: ...
    @property
    def width(self) -> int: ...
    @property
    def block_units(self) -> int: ...
    @property
    def tensor_cores(self) -> bool: ...

class WideSchedule:
    kernel: Literal["wide"]
    @property
    def rows(self) -> int: ...
    @property
    def teams(self) -> int: ...

class StreamingSchedule:
    kernel: Literal["streaming"]
    @property
    def rows(self) -> int: ...
    @property
    def units(self) -> int: ...
    @property
    def splits(self) -> int: ...
    @property
    def band(self) -> int: ...
    @property
    def keeps_weights(self) -> bool: ...

class StepwiseSchedule:
    kernel: Literal["stepwise"]
    @property
    def rows(self) -> int: ...
    @property
    def cooperative(self) -> bool: ...
    @property
    def tensor_cores(self) -> bool: ...

RnnPlan: TypeAlias = (
    TinySchedule | ResidentSchedule | WideSchedule | StreamingSchedule | StepwiseSchedule
)

def rnn_plans(
    device: Device,
    *,
    cell: str,
    dtype: str,
    layers: int,
    steps: int,
    batch: int,
    hidden: int,
    backward: bool,
    portable: bool,
    tensor_cores: bool,
    tf32x3: bool,
    has_ring: bool,
    may_stream: bool,
    generated: Sequence[int] = ...,
    stages: int = 1,
    inputs: int = 0,
    costs: Sequence[float] = ...,
) -> list[tuple[RnnPlan, float]]:
    """Every way to run the recurrence, and its estimated cycles a step."""

class GemmPlan:
    @property
    def kernel(self) -> str: ...  # "fma" or "wgmma", which have tiles, or "mma" or "stencil".
    @property
    def tiling(self) -> int: ...  # Of the FMA kernel, or of the repair.
    @property
    def rows(self) -> int: ...
    @property
    def columns(self) -> int: ...
    @property
    def stages(self) -> int: ...
    @property
    def cluster(self) -> int: ...

def gemm_plans(
    device: Device,
    *,
    mode: str,
    batch: int,
    m: int,
    n: int,
    k: int,
    splits: int,
    result_itemsize: int,
    stages: int,
    portable: bool,
    gathers: bool,
    thin: bool = False,
    itemsize: int = 4,
    a_k_major: bool = True,
    costs: Sequence[float] = ...,
) -> list[tuple[GemmPlan, float]]:
    """Every way to run the product, and its estimated cycles."""
