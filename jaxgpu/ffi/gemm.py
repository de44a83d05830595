"""The product's two custom calls. The sizes here repeat those in cc/gemm/device/layout.h.

Stored programs name these targets, so their meaning is fixed: a change that an old program would
notice needs a new name, beside the old one.
"""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpu.ffi import loader, schedules
from jaxgpu.ffi.call import Arrays, custom_call
from jaxgpu.ffi.sizes import ALIGNMENT, carve, ceil_div, round_up

if TYPE_CHECKING:
    from _jaxgpu_cuda import Device, GemmPlan

MATMUL = "jaxgpu_matmul_v1"
PREPARE = "jaxgpu_prepare_v1"

STAGES = range(2, 7)
MAX_DIMENSION = 2**31 - 2**16

_TWO_PIECE_MODES = ("highest", "fp16x3", "tf32x3")
_PIECES = {"highest": "float16", "fp16x3": "float16", "fp16": "float16", "bf16": "bfloat16"}
_OWN_MODES = {"float16": "fp16", "bfloat16": "bf16"}
_SEAL_BYTES = 16
_FEW_ROWS = 32
_THIN_SPLIT_DEPTH = 512
# Tensor cores truncate as they add, and in a longer sum than this the bias shows.
_TENSOR_CORE_DEPTH = 2**14
_THIN_PARTIAL_BYTES = 2**27


@dataclasses.dataclass(frozen=True)
class Operand:
    """A batch of matrices, each of `lines` lines (rows of A, or columns of B) of `depth` values."""

    precision: str
    dtype: np.dtype[Any]
    matrices: int
    lines: int
    depth: int
    k_major: bool

    @classmethod
    def of(cls, array: Any, precision: str, k_major: bool) -> Operand:
        matrices, rows, columns = array.shape
        lines, depth = (rows, columns) if k_major else (columns, rows)
        return cls(precision, np.dtype(array.dtype), matrices, lines, depth, k_major)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrices, *(
            (self.lines, self.depth) if self.k_major else (self.depth, self.lines)
        )

    @property
    def mode(self) -> str:
        """What the handler is told: 16-bit operands are multiplied as they are."""
        return _OWN_MODES.get(self.dtype.name, self.precision)

    @property
    def piece(self) -> np.dtype[Any]:
        """What the tensor cores read. float32 stands for TF32."""
        return jnp.dtype(_PIECES.get(self.mode, "float32"))

    @property
    def has_two_pieces(self) -> bool:
        return self.mode in _TWO_PIECE_MODES

    @property
    def by_fma(self) -> bool:
        is_short = self.depth < 48 or 16 * self._packed_depth > 17 * self.depth
        return self.mode == "ieee" or self.depth == 0 or (self.mode == "highest" and is_short)

    @property
    def _packed_depth(self) -> int:
        return round_up(self.depth, 8 if self.depth < 1024 else 64)

    def packed_bytes(self) -> int:
        """The bytes of one packed matrix, or zero if the kernels can read it where it is."""
        piece, split = self.piece, self.has_two_pieces
        pitch = (self.depth if self.k_major else self.lines) * self.dtype.itemsize
        readable = pitch % ALIGNMENT == 0 and (self.k_major or piece.itemsize == 2)
        if self.by_fma or (readable and self.dtype == piece and not split):
            return 0
        plane = self.lines * self._packed_depth * piece.itemsize
        return (2 if split else 1) * plane + self.scale_bytes(self.lines)

    def scale_bytes(self, scales: int) -> int:
        return round_up(4 * scales, ALIGNMENT) if self.has_two_pieces else 0

    def prepared_bytes(self) -> int:
        """The bytes of one prepared matrix: its packed copy and seal, or 0 if it needs no copy."""
        packed = 0 if self.dtype == np.float64 else self.packed_bytes()
        return packed and packed + _SEAL_BYTES

    @property
    def survey_parts(self) -> int:
        """How many words the survey of a line has room for."""
        return min(ceil_div(self.depth, 256), 32)

    @property
    def survey_blocks(self) -> int:
        return min(self.depth // 256, 512) if self.depth > 16384 else self.survey_parts

    def survey_bytes(self) -> int:
        if self.by_fma or not self.has_two_pieces:
            return 0
        return 4 * self.matrices * self.lines * self.survey_parts

    def packing_parts(self) -> list[int]:
        """The workspace bytes for packing this operand: the packed copy, and then its survey."""
        return [self.matrices * self.packed_bytes(), self.survey_bytes()]


@dataclasses.dataclass(frozen=True)
class Product:
    """One call: c = a b, where either operand may be one matrix that the whole batch shares."""

    a: Operand
    b: Operand
    split_columns: int  # The N that decides how K is split.
    is_prepared: bool
    float32_result: bool
    stages: int | None
    portable: bool

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        batch = self.b.matrices if self.a.matrices == 1 else self.a.matrices
        dtype = np.float32 if self.float32_result else self.a.dtype
        return jax.ShapeDtypeStruct((batch, self.a.lines, self.b.lines), dtype)

    @property
    def is_thin(self) -> bool:
        """Whether FMA takes the product. This sets the order of sums, so only N and K count.

        Cutting an operand into pieces moves it four times, and FMA does about a hundred columns in
        that time. In the other modes, tensor cores lose only if their tiles are nearly empty.
        """
        n, k = self.split_columns, self.a.depth
        if self.a.has_two_pieces or self.a.mode == "ieee":
            return n <= 64 or (n <= 128 and not 128 < k < 2**14)
        return k <= 16 or (n <= 32 and k <= 64) or (n <= 16 and k >= 2**18)

    @property
    def by_fma(self) -> bool:
        """Whether the FMA kernel takes the product on every GPU, whatever its tensor cores."""
        return self.is_thin or self.a.by_fma

    @property
    def has_few_rows(self) -> bool:
        """Whether the kernel for few rows applies.

        It converts b as it reads it, with the same bits, so b needs no packed copy.
        """
        is_few = not jax.export.is_symbolic_dim(self.a.lines) and self.a.lines <= _FEW_ROWS
        would_pack = not self.by_fma and not self.is_prepared and self.b.packed_bytes() > 0
        return is_few and would_pack and self.b.dtype == np.float32

    @property
    def splits(self) -> int:
        """How many parts K is cut into.

        This must not depend on M, so the partial sums are kept small compared with a.
        """
        depth = self.a.depth
        if self.is_thin:
            return 1 if depth < 2048 else ceil_div(depth, _THIN_SPLIT_DEPTH)
        least = 4096 if self.a.mode == "ieee" else 1024
        # Narrow matrices often lie side by side in one b.
        most = 256 if self.split_columns >= 128 else 64
        if self.a.mode not in (*_TWO_PIECE_MODES, "ieee"):
            most = max(most, depth // _TENSOR_CORE_DEPTH)
        return min(max(depth // max(8 * self.split_columns, least), 1), most)

    def workspace_bytes(self) -> int:
        """The packed operands, their surveys, and the partial sums if K is split."""
        if self.result.size == 0:
            return 0
        partial_sums = partial_sums_bytes(self.result.size, self.a.depth, self.splits)
        if self.is_thin:
            band = partial_sums_bytes(128 * self.b.lines, self.a.depth, self.splits)
            least: int = jax.core.min_dim(partial_sums, max(band, _THIN_PARTIAL_BYTES))
            return least
        of_b = [] if self.is_prepared else self.b.packing_parts()
        if self.has_few_rows:
            of_b[0] = self.b.matrices * self.b.scale_bytes(self.b.lines)
        return carve(*self.a.packing_parts(), *of_b, partial_sums)

    def run(self, operands: Arrays) -> Arrays:
        attributes = {
            "mode": self.a.mode,
            "transpose_a": not self.a.k_major,
            "transpose_b": self.b.k_major,
            "float32_result": self.float32_result,
            "split_columns": np.int64(self.split_columns),
            "splits": np.int64(self.splits),
            "thin": self.is_thin,
            "few_rows": self.has_few_rows,
            "stages": np.int64(self.stages or 0),
            "portable": self.portable,
        } | schedules.attributes("gemm", self.plans)
        return custom_call(MATMUL, operands, {"c": self.result}, attributes, self.workspace_bytes())

    def explain(self, device: Device) -> str:
        plans = self.plans(device)
        if self.has_few_rows and schedules.cheapest(plans).kernel != "fma":
            return f"{self.a.mode} on the mma.sync kernel for few rows"
        return explain_plan(self.a.mode, plans) + ", since it is thin" * self.is_thin

    def plans(self, device: Device) -> schedules.Priced[GemmPlan]:
        options = {"portable": self.portable, "thin": self.is_thin}
        return plans(device, self.b, self.result, self.splits, stages=self.stages, **options)


def partial_sums_bytes(results: int, depth: int, splits: int) -> int:
    """The workspace bytes for the float32 partial sums, if K is cut into at most `splits` runs."""
    runs = depth and ceil_div(depth, round_up(ceil_div(depth, splits), 64))
    return 4 * results * runs if runs > 1 else 0


def plans(
    device: Device,
    b: Operand,
    result: jax.ShapeDtypeStruct,
    splits: int,
    *,
    portable: bool,
    stages: int | None = None,
    gathers: bool = False,
    thin: bool = False,
    a_k_major: bool = True,
) -> schedules.Priced[GemmPlan]:
    priced: schedules.Priced[GemmPlan] = loader.extension().gemm_plans(
        device,
        mode=b.mode,
        batch=result.shape[0],
        m=math.prod(result.shape[1:-1]),
        n=b.lines,
        k=b.depth,
        splits=splits,
        result_itemsize=result.dtype.itemsize,
        stages=stages or 0,
        portable=portable,
        gathers=gathers,
        thin=thin,
        itemsize=b.dtype.itemsize,
        a_k_major=a_k_major,
    )
    return priced


def explain_plan(mode: str, priced: schedules.Priced[GemmPlan]) -> str:
    plan = schedules.cheapest(priced)
    if plan.kernel == "mma":
        return f"{mode} on the mma.sync kernel"
    if plan.kernel == "stencil":
        return f"{mode} on the FMA kernel for stencils"
    if plan.kernel == "fma":
        return f"{mode} on the FMA kernel, {plan.rows}x{plan.columns} tiles"
    return (
        f"{mode} on the wgmma kernel, {plan.rows}x{plan.columns} tiles in clusters of "
        f"{plan.cluster}, {plan.stages} stages"
    )


def prepare(w: Operand, operands: Arrays, result: str) -> Arrays:
    """Packs operands["w"] as "prepared", or copies it as "kept".

    Given `ready` and the old result, it updates that in place, and only where the flag is false.
    """
    packs = result == "prepared"
    shape = ((w.matrices, w.prepared_bytes()), np.uint8) if packs else (w.shape, w.dtype)
    in_place = {f"old_{result}": result} if "ready" in operands else {}
    results, scratch = {result: jax.ShapeDtypeStruct(*shape)}, w.survey_bytes() if packs else 0
    return custom_call(PREPARE, operands, results, {"mode": w.mode}, scratch, in_place)
