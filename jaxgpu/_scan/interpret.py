"""Runs a cell as plain JAX, in float32. This is the reference for what each node means."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxgpu._gemm import reference
from jaxgpu._scan import ir, operations

_NAMES = {"and": "bitwise_and", "not": "bitwise_not", "or": "bitwise_or", "xor": "bitwise_xor"}


def run(cell: ir.Cell, arrays: Mapping[ir.Array, jax.Array]) -> dict[ir.Array, jax.Array]:
    def evaluate(nodes: list[ir.Node], known: dict[ir.Node, Any], step: Any) -> dict[ir.Node, Any]:
        for node in nodes:
            if node not in known:
                value = _compute(node, [known[n] for n in node.operands], arrays, step)
                known[node] = jnp.broadcast_to(value, (cell.groups, cell.rows, node.width))
        return known

    def step(states: list[jax.Array], t: jax.Array) -> Any:
        known = evaluate(cell.nodes, dict(zip(cell.updates, states, strict=True)), t)
        stored = [known[store.node] if store.array.has_steps else None for store in cell.stores]
        return [known[update] for update in cell.updates.values()], stored

    first = evaluate(ir.ancestors(state.initial for state in cell.updates), {}, 0)
    init = [first[state.initial] for state in cell.updates]
    last, stacked = lax.scan(step, init, jnp.arange(cell.steps), reverse=cell.reverse)
    final: dict[ir.Node, Any] = dict(zip(cell.updates, last, strict=True))
    outputs = {array: jnp.zeros(cell.shape_of(array), array.dtype) for array in cell.outputs}
    for store, value in zip(cell.stores, stacked, strict=True):
        value = (final[store.node] if value is None else value).astype(store.array.dtype)
        places = store.places.places(store.node.width, jnp.arange)
        outputs[store.array] = outputs[store.array].at[..., places].set(value)
    return outputs


def _compute(
    node: ir.Node, operands: list[Any], arrays: Mapping[ir.Array, jax.Array], step: Any
) -> Any:
    if isinstance(node, ir.Constant):
        return node.value
    if isinstance(node, ir.Load):
        array = arrays[node.array][step if node.array.has_steps else 0]
        return array[..., node.places.places(node.width, jnp.arange)].astype(node.dtype)
    if isinstance(node, ir.LookUp):
        return jnp.take(arrays[node.table].ravel(), operands[0], mode="clip").astype(node.dtype)
    if isinstance(node, ir.Product):
        pairs = zip(operands, node.weights, strict=True)
        return sum(_multiply(node, term, arrays[weights]) for term, weights in pairs)
    if isinstance(node, ir.Reduce):
        return _reduce(node, *operands)
    assert isinstance(node, ir.Map)
    return _map(node, operands)


def _multiply(node: ir.Product, term: jax.Array, weights: jax.Array) -> jax.Array:
    groups, rows, _ = term.shape
    term = term.reshape(groups, rows, node.heads, -1)
    weights = weights.reshape(weights.shape[1], node.heads, -1, term.shape[-1])
    weights = jnp.broadcast_to(weights.astype(np.float32), (groups, *weights.shape[1:]))
    term, weights = (reference.rounded(x, node.mode) for x in (term, weights))
    product = jnp.einsum("grhk,ghuk->grhu", term, weights, precision="highest")
    return product.reshape(groups, rows, node.width)


def _reduce(node: ir.Reduce, operand: jax.Array, which: jax.Array | None = None) -> jax.Array:
    runs = operand.reshape(*operand.shape[:2], -1, node.size)
    start = operations.identity(node.operation, node.dtype)
    reduced: jax.Array = lax.reduce(runs, start, _function(node.operation), [3])
    if which is None:
        return jnp.repeat(reduced, node.width // reduced.shape[-1], -1)
    return jnp.take_along_axis(reduced, which, -1)


def _function(operation: str) -> Any:
    return getattr(lax, _NAMES.get(operation, operation))


def _map(node: ir.Map, operands: list[Any]) -> Any:
    if node.operation in ("convert_element_type", "bitcast_convert_type"):
        return _function(node.operation)(*operands, node.dtype)
    if node.operation == "reduce_precision":
        return lax.reduce_precision(operands[0], 8, node.option)
    if node.operation in operations.NARROWING.values():
        return reference.rounded(operands[0], "bf16" if "bfloat" in node.operation else "fp16")
    if node.operation == "round":
        return lax.round(operands[0], lax.RoundingMethod(node.option))
    return _function(node.operation)(*operands)
