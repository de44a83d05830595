from collections.abc import Sequence
from typing import Literal, TypeAlias

JAXLIB_VERSION: str  # Whose FFI headers the handlers were built with.
CUDA_VERSION: int  # 1000 * major + 10 * minor
RNN_TILINGS: int

def handlers() -> dict[str, object]:
    """Each custom call's handler, by target name."""

def checkers() -> dict[str, object]:
    """Handlers for the CPU that validate a call as the real ones do, and compute nothing."""

class Device:
    def __init__(
        self,
        compute_capability: int,
        multiprocessors: int,
        shared_bytes: int,
        clusters: Sequence[int],
    ) -> None: ...
    @property
    def compute_capability(self) -> int: ...
    @property
    def multiprocessors(self) -> int: ...
    @property
    def shared_bytes(self) -> int: ...
    @property
    def clusters(self) -> list[int]: ...

def query_device(ordinal: int, /) -> Device: ...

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

class StepwiseSchedule:
    kernel: Literal["stepwise"]
    @property
    def rows(self) -> int: ...
    @property
    def tensor_cores(self) -> bool: ...

RnnPlan: TypeAlias = (
    TinySchedule | ResidentSchedule | WideSchedule | StreamingSchedule | StepwiseSchedule
)

def plan_rnn(
    device: Device,
    *,
    cell: str,
    itemsize: int,
    layers: int,
    steps: int,
    batch: int,
    hidden: int,
    backward: bool,
    portable: bool,
    tensor_cores: bool,
    split: bool,
    has_ring: bool,
    may_stream: bool,
) -> RnnPlan: ...

class GemmPlan:
    @property
    def kernel(self) -> str: ...  # "fma", "mma" or "wgmma". Only the last has a tile.
    @property
    def rows(self) -> int: ...
    @property
    def columns(self) -> int: ...
    @property
    def stages(self) -> int: ...
    @property
    def cluster(self) -> int: ...

def plan_gemm(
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
) -> GemmPlan: ...
