"""The op that runs a cell. It exists only while a loop is lowered, so it has no derivatives."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax

from jaxgpu import _sharding
from jaxgpu._checks import Implementation
from jaxgpu._scan import interpret, ir
from jaxgpu._scan.kernel import emit, planner
from jaxgpu._scan.kernel.plan import Plan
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
    device: Device  # The one to plan for.
    for_export: bool = False

    @functools.cached_property
    def names(self) -> dict[ir.Array, str]:
        inputs = {array: f"in{i}" for i, array in enumerate(self.cell.inputs)}
        return inputs | {array: f"out{i}" for i, array in enumerate(self.cell.outputs)}

    def cell_for(self, operands: Avals) -> ir.Cell:
        """A shard has fewer groups or rows. The first states have them all."""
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
    """Whether whatever runs an exported program can run this cell's kernel."""
    return scan.fits(_needs_of(_plan_of(config.cell, config), config.device))


def _needs_of(plan: Plan, device: Device) -> scan.Needs:
    return scan.Needs(
        headers=loader.extension().HEADERS,
        needs_ampere=device.instructions != "turing",
        shared_bytes=plan.shared_bytes,
        cluster_blocks=plan.span if plan.link == "cluster" else 0,
        waiting_blocks=plan.launch_teams * plan.layout.blocks if plan.link == "l2" else 0,
    )


def _launch_of(plan: Plan, config: Config) -> scan.Launch:
    grid = plan.layout.blocks, plan.layout.threads, plan.teams, plan.launch_teams
    is_portable = config.implementation == "portable"
    return scan.Launch(*emit.source(plan), is_portable, *grid, plan.cell.steps, config.for_export)


def _plan_of(cell: ir.Cell, config: Config) -> Plan:
    return schedules.chosen("scan", config.device, functools.partial(planner.plans, cell))


def _plan(operands: Avals, config: Config) -> Plan:
    return _plan_of(config.cell_for(operands), config)


def _by_kernel(operands: Arrays, results: Names, config: Config) -> Arrays:
    plan, arrays = _plan(operands, config), config.by_array(operands)
    buffers = [
        arrays[buffer] if isinstance(buffer, ir.Array) else buffer.weights(arrays, plan.layout)
        for buffer in emit.buffers_of(plan)[: -len(plan.cell.outputs)]
    ]
    call = _needs_of(plan, config.device), _launch_of(plan, config)
    return scan.loop(*call, buffers, _shapes(operands, config), _workspace_bytes_of(plan))


def _workspace_bytes_of(plan: Plan) -> int:
    return plan.launch_teams * plan.post_bytes


def _explain(operands: Avals, config: Config, device: Device) -> str:
    kind = "portable generated" if config.implementation == "portable" else "generated"
    return f"a {kind} kernel with {_plan(operands, config)}"


def _never_mapped(*args: Any) -> Any:
    raise NotImplementedError("a loop is mapped before it is fused")


_LOOP = Op(
    "scan",
    "loop",
    shapes=_shapes,
    reference=_reference,
    kernel=Kernel(_by_kernel, _explain, lambda *args: _workspace_bytes_of(_plan(*args))),
    batch=_never_mapped,
    partitioning=partition.Partitioning(lambda name, config: {"rows": 2, "groups": 1}),
)
