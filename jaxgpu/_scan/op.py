"""The op that runs a cell. It exists only while a loop is lowered, so it has no derivatives."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax

from jaxgpu import _sharding
from jaxgpu._checks import Implementation
from jaxgpu._scan import interpret, ir
from jaxgpu._scan.kernel import emit, planner, strand_source
from jaxgpu._scan.kernel.planner import AnyPlan
from jaxgpu._scan.kernel.strand import StrandPlan
from jaxgpu._scan.memory import Written
from jaxgpu.ffi import loader, partition, scan, schedules
from jaxgpu.ffi.call import Arrays, Shapes
from jaxgpu.ffi.primitive import Avals, Kernel, Names, Op

if TYPE_CHECKING:
    from _jaxgpu_cuda import Device


@dataclasses.dataclass(frozen=True, eq=False)
class Config:
    op: str
    implementation: Implementation
    cell: ir.Cell
    device: Device  # The device to plan for.
    for_export: bool = False

    @property
    def is_portable(self) -> bool:
        return self.implementation == "portable"

    @functools.cached_property
    def names(self) -> dict[ir.Array, str]:
        inputs = {array: f"in{i}" for i, array in enumerate(self.cell.inputs)}
        return inputs | {array: f"out{i}" for i, array in enumerate(self.cell.outputs)}

    def cell_for(self, operands: Avals) -> ir.Cell:
        """The cell, resized for a shard's operands. The initial states have every group and row."""
        groups, rows = (max(x.shape[axis] for x in operands.values()) for axis in (1, 2))
        return self.cell.resized(groups, rows)

    def by_array(self, operands: Arrays) -> Written:
        return {array: operands[self.names[array]] for array in self.cell.inputs}


def run(config: Config, arrays: Written) -> Written:
    names, outputs = config.names, config.cell.outputs
    operands = _sharding.vary_together(
        {names[array]: arrays[array] for array in config.cell.inputs}
    )
    results = _LOOP(operands, [names[array] for array in outputs], config)
    return {array: results[names[array]] for array in outputs}


def _shapes(operands: Avals, config: Config) -> Shapes:
    cell = config.cell_for(operands)
    return {config.names[a]: jax.ShapeDtypeStruct(cell.shape_of(a), a.dtype) for a in cell.outputs}


def _reference(operands: Arrays, results: Names, config: Config) -> Arrays:
    written = interpret.run(config.cell_for(operands), config.by_array(operands))
    return {config.names[array]: value for array, value in written.items()}


def fits(config: Config) -> jax.Array:
    """Whether the library and the GPU that run an exported program can run this cell's kernel."""
    return scan.fits(_needs_of(_plan_of(config.cell, config), config.device))


def _needs_of(plan: AnyPlan, device: Device) -> scan.Needs:
    if isinstance(plan, StrandPlan):  # A strand is planned again on the GPU that runs it.
        return scan.Needs(loader.extension().HEADERS)
    return scan.Needs(
        headers=loader.extension().HEADERS,
        needs_ampere=device.instructions != "turing",
        shared_bytes=plan.shared_bytes,
        cluster_blocks=plan.span if plan.link == "cluster" else 0,
        waiting_blocks=plan.launch_teams * plan.layout.blocks if plan.link == "l2" else 0,
    )


def _plan_of(cell: ir.Cell, config: Config) -> AnyPlan:
    return schedules.chosen("scan", config.device, functools.partial(planner.plans, cell))


def _plan(operands: Avals, config: Config) -> AnyPlan:
    return _plan_of(config.cell_for(operands), config)


def _by_kernel(operands: Arrays, results: Names, config: Config) -> Arrays:
    cell, arrays = config.cell_for(operands), config.by_array(operands)
    plan, shapes = _plan_of(cell, config), _shapes(operands, config)
    needs, read = _needs_of(plan, config.device), slice(-len(cell.outputs))
    if isinstance(plan, StrandPlan):
        strand, recurrence = plan.strand, plan.strand.recurrence(config.is_portable)
        return scan.strand(
            needs,
            scan.Code(*strand_source.source(strand), cell.steps, config.for_export),
            recurrence,
            strand.weights(arrays, recurrence),
            [arrays[array] for array in strand.buffers[read]],
            shapes,
            backward=strand.is_backward,
            **schedules.attributes("scan", functools.partial(planner.plans, cell)),
        )
    buffers = [
        arrays[buffer] if isinstance(buffer, ir.Array) else buffer.weights(arrays, plan.layout)
        for buffer in emit.buffers_of(plan)[read]
    ]
    code = scan.Code(*emit.source(plan), cell.steps, config.for_export)
    sizes = plan.layout.blocks, plan.layout.threads, plan.teams, plan.launch_teams
    grid = scan.Grid(config.is_portable, *sizes)
    return scan.loop(needs, code, grid, buffers, shapes, _workspace_bytes_of(plan, config))


def _workspace_bytes(operands: Avals, config: Config) -> int:
    return _workspace_bytes_of(_plan(operands, config), config)


def _workspace_bytes_of(plan: AnyPlan, config: Config) -> int:
    if isinstance(plan, StrandPlan):
        recurrence = plan.strand.recurrence(config.is_portable)
        return recurrence.workspace_bytes(backward=plan.strand.is_backward)
    return plan.launch_teams * plan.post_bytes


def _explain(operands: Avals, config: Config, device: Device) -> str:
    kind, plan = (
        "portable generated" if config.is_portable else "generated",
        _plan(operands, config),
    )
    if not isinstance(plan, StrandPlan):
        return f"a {kind} kernel with {plan}"
    stock = plan.strand.recurrence(config.is_portable).describe(device, plan.schedule)
    return f"a {kind} kernel with the time loop of the {stock}"


def _never_mapped(*args: Any) -> Any:
    raise NotImplementedError("a loop is mapped before it is fused")


_LOOP = Op(
    "scan",
    "loop",
    shapes=_shapes,
    reference=_reference,
    kernel=Kernel(_by_kernel, _explain, _workspace_bytes),
    batch=_never_mapped,
    partitioning=partition.Partitioning(lambda name, config: {"rows": 2, "groups": 1}),
)
