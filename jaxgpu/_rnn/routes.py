"""Chooses how the recurrent op runs on CUDA, once its shapes and its device are final."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import jax

from jaxgpu._drop_in.routing import Products
from jaxgpu._rnn import cuda, folding, in_turn, overlap, plain, spec
from jaxgpu._scan.routing import Scans
from jaxgpu.ffi.call import Arrays, Shapes
from jaxgpu.ffi.primitive import Avals, Compute, Kernel, Names
from jaxgpu.ffi.rnn import Recurrence, named_for

if TYPE_CHECKING:
    from _jaxgpu_cuda import Device


class Route(NamedTuple):
    run: Compute
    explain: Callable[[], str]
    workspace_bytes: int = 0


def _route(operands: Avals, config: spec.Config, device: Device | None, backward: bool) -> Route:
    """Chooses the route. `device` is None for an exported program, which must run on any GPU."""
    if spec.depth(operands) > 1:
        return _of_a_stack(operands, config, device, backward)
    rnn, in_plain_jax = cuda.recurrence(operands, config), (plain.forward, plain.backward)[backward]
    if "w_hr" in operands and rnn.steps > 1:
        return Route(functools.partial(_fused, in_plain_jax), lambda: "two chained products")
    # Launches limit a loop of single steps, and XLA replays its own kernels as a CUDA graph.
    if "w_hr" in operands or (device and rnn.steps == 1 and config.implementation is None):
        return Route(in_plain_jax, lambda: "plain JAX on XLA, because it is a single step")
    if device and not backward and folding.pays(operands, config, device):
        folded = folding.recurrence(operands, config)
        return _by_kernels(folding.forward, folded, operands, device, backward)
    run = functools.partial(cuda.backward if backward else cuda.forward, by_xla=not device)
    return _by_kernels(run, rnn, operands, device, backward)


def _by_kernels(
    run: Compute, rnn: Recurrence, operands: Avals, device: Device | None, backward: bool
) -> Route:
    def explain() -> str:
        assert device
        return rnn.explain(device, backward=backward)

    return Route(run, explain, cuda.workspace_bytes(rnn, operands, backward=backward))


class _WhereverPossible(Scans):
    """Fuses a loop whatever its estimate, and leaves one that it cannot fuse to `lax.scan`."""

    is_forced = True

    def _object(self, refusal: object) -> None:
        pass


def _fused(compute: Compute, operands: Arrays, results: Names, config: spec.Config) -> Arrays:
    rnn = cuda.recurrence(operands, config)
    products = None if rnn.tensor_cores else Products(config.op, "ieee", None)
    kind = _WhereverPossible if rnn.tokens[0] * rnn.batch <= spec.MOST_CHAINED_ROWS else Scans
    rewriter = kind(config.op, products, config.implementation, enters_steps=False)
    outputs: Arrays = rewriter.call(lambda: compute(operands, results, config))
    return outputs


def _of_a_stack(
    operands: Avals, config: spec.Config, device: Device | None, backward: bool
) -> Route:
    layers = spec.depth(operands)
    depth = overlap.best_depth(operands, config, device, backward=backward) if device else 1

    def part(like: Avals) -> Route:
        if spec.depth(like) == 1:
            return _route(like, config, device, backward)
        run = overlap.backward if backward else overlap.forward
        return _by_kernels(run, overlap.recurrence(like, config), like, device, backward)

    def run(operands: Arrays, results: Names, config: spec.Config) -> Arrays:
        def compute(own: Arrays, wanted: Names, config: spec.Config) -> Arrays:
            return part(own).run(own, wanted, config)

        take = in_turn.backward if backward else in_turn.forward
        return take(compute, operands, results, config, depth)

    parts = [part(like) for like in _parts(operands, config, layers, depth)]
    return Route(
        run,
        lambda: (
            ", and then ".join(dict.fromkeys(own.explain() for own in parts))
            + f", over {layers} layers" * (depth < layers)
        ),
        max(own.workspace_bytes for own in parts),
    )


def _parts(operands: Avals, config: spec.Config, layers: int, depth: int) -> Iterator[Avals]:
    """The operands' shapes for each op of up to `depth` layers that a stack is cut into."""
    y = spec.result_shapes(operands, config)["y"]
    for first in range(0, layers, depth):
        like = in_turn.renumbered(operands, first, depth)
        if first:
            like["x"] = jax.ShapeDtypeStruct((*y.shape[:3], y.shape[-1]), y.dtype)
        yield like


def _residuals(operands: Avals, config: spec.Config) -> Shapes:
    own, y = (
        cuda.recurrence(operands, config).residuals(),
        spec.result_shapes(operands, config)["y"],
    )
    if "w_hr" in operands:
        own["h_before"] = y
    shapes = dict(own)
    for layer in range(1, spec.depth(operands)):
        shapes |= named_for(own | {"below": y}, layer)
    return shapes


def _kernel(backward: bool, device: Device | None = None) -> Kernel:
    def route(operands: Avals, config: spec.Config) -> Route:
        return _route(operands, config, device, backward)

    return Kernel(
        run=lambda operands, results, config: route(operands, config).run(
            operands, results, config
        ),
        explain=lambda operands, config, _: route(operands, config).explain(),
        workspace_bytes=lambda operands, config: route(operands, config).workspace_bytes,
        residuals=(lambda operands, config: {}) if backward else _residuals,
        for_device=functools.partial(_kernel, backward),
        holds_loops=lambda operands: "w_hr" in operands,
    )


FORWARD, BACKWARD = _kernel(backward=False), _kernel(backward=True)
