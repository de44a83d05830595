"""Turns a kernel and its plain-JAX reference into a JAX primitive."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import batching, mlir, xla
from jax.interpreters import partial_eval as pe

from jaxgpu import _cards
from jaxgpu.ffi import loader, partition, tools
from jaxgpu.ffi.call import Arrays, Shapes

if TYPE_CHECKING:
    from _jaxgpu_cuda import Device

Names: TypeAlias = tuple[str, ...]
Axes: TypeAlias = dict[str, int | None]
Avals: TypeAlias = Mapping[str, Any]  # Each value has a shape and a dtype.


class Config(Protocol):
    """An op's static arguments. It is hashable, and has at least these."""

    @property
    def op(self) -> str: ...  # The public function, for messages.
    @property
    def implementation(self) -> str | None: ...


# (operands, results wanted, config) -> at least those results
Compute: TypeAlias = Callable[[Arrays, Names, Any], Arrays]
# (op, operands, their mapped axes, results wanted, config) -> results, their mapped axes
BatchRule: TypeAlias = Callable[["Op", Arrays, Axes, Names, Any], tuple[Arrays, Axes]]


@dataclasses.dataclass(frozen=True)
class Kernel:
    """An op's CUDA side."""

    run: Compute
    explain: Callable[[Avals, Any, Device], str]
    workspace_bytes: Callable[[Avals, Any], int] = lambda operands, config: 0
    # The shapes of further results, which only the backward op reads.
    residuals: Callable[[Avals, Any], Shapes] = lambda operands, config: {}
    # Specializes this Kernel to a known device. Not used for an exported program, which must run on
    # any GPU.
    for_device: Callable[[Device], Kernel] | None = None
    # Whether `run` gives loops to the loop compiler.
    holds_loops: Callable[[Avals], bool] = lambda operands: False

    def on(self, device: Device | None) -> Kernel:
        return self.for_device(device) if self.for_device and device else self


class Op(core.Primitive):
    """A primitive with named operands and results.

    Optional operands are left out, and a caller names the results that it wants. Dead-code
    elimination shortens that list, so a call that feeds no backward pass writes no residuals.
    """

    multiple_results = True

    def __init__(
        self,
        family: str,
        role: str,
        *,
        shapes: Callable[[Avals, Any], Shapes],
        reference: Compute,
        kernel: Kernel | None,
        batch: BatchRule,
        partitioning: partition.Partitioning | None = None,
    ) -> None:
        super().__init__(f"jaxgpu_{family}_{role}")
        self.family, self.role = family, role
        self.shapes, self.reference, self.kernel, self.batch = shapes, reference, kernel, batch
        self.partitioning = partitioning

        self.def_impl(functools.partial(xla.apply_primitive, self))
        self.def_abstract_eval(self._result_avals)
        batching.primitive_batchers[self] = self._batch
        pe.dce_rules[self] = _drop_unused_results
        tools.checkify_rules[self] = self._checkify
        tools.jet_rules[self] = functools.partial(tools.taylor_series, self)
        mlir.register_lowering(self, functools.partial(self._lower, False))
        mlir.register_lowering(self, functools.partial(self._lower, True), platform="cuda")

    def __call__(self, operands: Arrays, results: Iterable[str], config: Config) -> Arrays:
        names = tuple(results)
        outputs = self.bind(
            *operands.values(), operands=tuple(operands), results=names, config=config
        )
        return named(names, outputs)

    def kernel_for(self, config: Config) -> Kernel | None:
        return None if config.implementation == "jax" else self.kernel

    def residuals(self, operands: Avals, config: Config) -> Shapes:
        kernel = self.kernel_for(config)
        return kernel.residuals(operands, config) if kernel else {}

    def _result_avals(
        self, *avals: Any, operands: Names, results: Names, config: Config
    ) -> list[Any]:
        given = named(operands, avals)
        shapes = self.shapes(given, config) | self.residuals(given, config)
        # Updating an operand's type keeps its mesh, and the mesh axes that it varies over.
        like = avals[0]
        whole = like.sharding.update(spec=jax.sharding.PartitionSpec())
        return [
            like.update(shape=s.shape, dtype=s.dtype, weak_type=False, sharding=whole)
            for s in pick(results, shapes)
        ]

    def _batch(
        self, args: Sequence[Any], axes: Sequence[int | None], *, operands: Names, **params: Any
    ) -> tuple[list[Any], list[Any]]:
        results, config = params["results"], params["config"]
        outputs, out_axes = self.batch(
            self, named(operands, args), named(operands, axes), results, config
        )
        return pick(results, outputs), pick(results, out_axes)

    def _checkify(self, *args: Any, **params: Any) -> Any:
        return tools.check_for_nans(self, params["config"].op, *args, **params)

    def _lower(
        self,
        on_cuda: bool,
        context: mlir.LoweringRuleContext,
        *args: Any,
        operands: Names,
        results: Names,
        config: Config,
    ) -> Any:
        compute = self._for_cuda(config, context.module_context) if on_cuda else self._off_cuda
        # Other back ends are partitioned alike, which lets a CPU test it.
        rule = self.partitioning if self.kernel_for(config) else None
        spread = partition.with_devices(context) if rule else None

        def run(*args: Any) -> list[Any]:
            given = named(operands, args)
            if rule and spread:
                wanted = named(results, context.avals_out)
                return partition.partitioned(compute, rule, spread, given, wanted, config)
            return pick(results, compute(given, results, config))

        return mlir.lower_fun(run, multiple_results=True)(spread or context, *args)

    def _for_cuda(self, config: Config, module: Any) -> Compute:
        if not (kernel := self.kernel_for(config)):
            return self.reference
        loader.extension(config.op)
        if not kernel.for_device or module.lowering_parameters.for_export:
            return kernel.run
        device = loader.facts_for(_cards.gpu_of(module.backend), _cards.of_backend(module.backend))
        return kernel.on(device).run

    def _off_cuda(self, operands: Arrays, results: Names, config: Config) -> Arrays:
        if config.implementation in ("cuda", "portable"):
            raise ValueError(
                f"{config.op}: implementation={config.implementation!r} needs an NVIDIA GPU, and "
                "this program is for another back end. Leave it as None to use the reference there."
            )
        return self.reference(operands, results, config)


def _drop_unused_results(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    equation = rest[-1]  # From JAX 0.12 on, another argument comes before the equation.
    if not any(used):
        return [False] * len(equation.invars), None
    kept = [i for i, is_used in enumerate(used) if is_used]
    results = tuple(equation.params["results"][i] for i in kept)
    return [True] * len(equation.invars), equation.replace(
        outvars=[equation.outvars[i] for i in kept], params=equation.params | {"results": results}
    )


@dataclasses.dataclass(frozen=True)
class Call:
    """An op as it stands in a jaxpr."""

    op: Op
    operands: Avals
    results: Names
    config: Config

    @classmethod
    def of(cls, equation: core.JaxprEqn) -> Call | None:
        if not isinstance(equation.primitive, Op):
            return None
        params = equation.params
        operands = named(params["operands"], [v.aval for v in equation.invars])
        return cls(equation.primitive, operands, params["results"], params["config"])

    def workspace_bytes(self, device: Device | None) -> int:
        kernel = self.op.kernel_for(self.config)
        return kernel.on(device).workspace_bytes(self.operands, self.config) if kernel else 0

    def loops(self, device: Device | None) -> Any:
        """The jaxpr that the call lowers to, or None if that has no loops for the loop compiler."""
        kernel = self.op.kernel_for(self.config)
        if not (kernel and device and kernel.holds_loops(self.operands)):
            return None
        run = kernel.on(device).run
        return jax.make_jaxpr(lambda own: run(own, self.results, self.config))(self.operands).jaxpr

    def residual_bytes(self) -> int:
        """The bytes of residuals that the call keeps if it is differentiated."""
        shapes = self.op.residuals(self.operands, self.config).values()
        return sum(math.prod(s.shape) * s.dtype.itemsize for s in shapes)

    def is_differentiated(self) -> bool:
        return not self.op.residuals(self.operands, self.config).keys().isdisjoint(self.results)

    def explain(self, device: Device | None) -> str:
        """Names the kernel that runs the call, or says why the reference does."""
        kernel = self.op.kernel_for(self.config)
        if kernel and device:
            return kernel.on(device).explain(self.operands, self.config, device)
        reason = "the device is no NVIDIA GPU"
        if self.config.implementation == "jax":
            is_wide = any(aval.dtype == jnp.float64 for aval in self.operands.values())
            reason = "no kernel takes float64" if is_wide else "implementation='jax' asks for it"
        elif not kernel:
            reason = "it has no kernel"
        return f"plain-JAX reference on XLA, because {reason}"


def named(names: Iterable[str], values: Iterable[Any]) -> dict[str, Any]:
    return dict(zip(names, values, strict=True))


def pick(names: Iterable[str], values: Mapping[str, Any]) -> list[Any]:
    return [values[name] for name in names]
