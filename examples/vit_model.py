"""A pre-norm vision transformer (ViT, DINOv2), from pixels to the features of its CLS token.

Products take operands in the weights' dtype. The residual stream, LayerNorm and softmax are always
float32: trained models keep a few huge values in the stream, which float16 would blur or overflow.

`ops` is the `jaxgpu` module, or anything with the same five functions to compare it with.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

import jaxgpu


class Affine(NamedTuple):
    """`x * scale + bias`, along the last axis."""

    scale: jax.Array
    bias: jax.Array


class Linear(NamedTuple):
    w: jax.Array | jaxgpu.Prepared  # [K, N], or HWIO for the patches
    bias: jax.Array


class Block(NamedTuple):
    attention_norm: Affine
    query: Linear
    key_value: Linear
    attention_out: Linear
    attention_gain: jax.Array  # LayerScale is often too small to fold into float16 weights.
    mlp_norm: Affine
    mlp_in: Linear
    mlp_out: Linear
    mlp_gain: jax.Array


class Weights(NamedTuple):
    pixel_norm: Affine
    patches: Linear
    cls_token: jax.Array  # [D]
    positions: jax.Array  # [1 + patches, D]
    blocks: Block  # All but the last, stacked, so that one compiled block serves them all.
    last_block: Block
    final_norm: Affine


@functools.partial(jax.jit, static_argnames=("dtype", "ops"))
def prepare(weights: Weights, dtype: DTypeLike, ops: Any = jaxgpu) -> Weights:
    """Casts and packs each matrix once, for every batch to come. The vectors stay float32."""

    def linear(layer: Linear) -> Linear:
        return layer._replace(w=ops.prepare(layer.w.astype(dtype), precision="highest"))

    def block(layers: Block) -> Block:
        return Block(*(linear(x) if isinstance(x, Linear) else x for x in layers))

    return weights._replace(
        patches=linear(weights.patches),
        blocks=jax.vmap(block)(weights.blocks),
        last_block=block(weights.last_block),
    )


@functools.partial(jax.jit, static_argnames=("heads", "eps", "ops"))
def features(
    weights: Weights, pixels: jax.Array, *, heads: int, eps: float, ops: Any = jaxgpu
) -> jax.Array:
    """uint8 [B, H, W, 3] -> float32 [B, D], with weights from `prepare`."""
    block = functools.partial(_block, heads=heads, eps=eps, ops=ops)
    x = _embed(weights, pixels, ops)
    x, _ = jax.lax.scan(lambda x, layers: (block(layers, x), None), x, weights.blocks)
    x = block(weights.last_block, x, cls_only=True)
    return ops.slice_layer_norm(x, *weights.final_norm, 0, eps=eps)


def layer_norm(x: jax.Array, norm: Affine, eps: float) -> jax.Array:
    centred = x - x.mean(-1, keepdims=True)
    variance = jnp.square(centred).mean(-1, keepdims=True)
    return _affine(centred * jax.lax.rsqrt(variance + eps), norm)


def _embed(weights: Weights, pixels: jax.Array, ops: Any) -> jax.Array:
    w, bias = weights.patches
    x = _affine(pixels.astype(jnp.float32), weights.pixel_norm).astype(w.dtype)
    x = ops.conv2d(x, w, strides=w.shape[:2], padding="VALID", preferred_element_type=jnp.float32)
    x = x.reshape(len(x), -1, len(bias)) + bias[None, None]
    cls_token = jnp.broadcast_to(weights.cls_token, (len(x), 1, len(bias)))
    return jnp.concatenate([cls_token, x], axis=1) + weights.positions[None]


def _block(
    layers: Block, x: jax.Array, *, heads: int, eps: float, ops: Any, cls_only: bool = False
) -> jax.Array:
    """[B, S, D] -> [B, S, D], or [B, 1, D] if `cls_only`: other rows give just keys and values."""
    dtype = layers.query.w.dtype

    def linear(x: jax.Array, layer: Linear, result: DTypeLike = dtype) -> jax.Array:
        y = ops.matmul(x.astype(dtype), layer.w, preferred_element_type=result)
        return y.astype(jnp.float32) + layer.bias[None, None]

    normed = layer_norm(x, layers.attention_norm, eps).astype(dtype)
    key, value = jnp.split(linear(normed, layers.key_value), 2, axis=-1)
    if cls_only:
        x, normed = (ops.slice_tokens(a, slice(0, 1)) for a in (x, normed))
    query = linear(normed, layers.query)
    by_head = (a.astype(dtype).reshape(*a.shape[:2], heads, -1) for a in (query, key, value))
    attended = _attention(*by_head).reshape(x.shape)
    x += linear(attended, layers.attention_out, jnp.float32) * layers.attention_gain[None, None]

    hidden = linear(layer_norm(x, layers.mlp_norm, eps), layers.mlp_in)
    hidden = jax.nn.gelu(hidden, approximate=False)
    return x + linear(hidden, layers.mlp_out, jnp.float32) * layers.mlp_gain[None, None]


def _attention(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    """[B, S, heads, head size]. Either way the logits are float32, so they cannot overflow."""
    if _suits_cudnn(query):
        return jax.nn.dot_product_attention(query, key, value, implementation="cudnn")
    # It takes no precision argument, and on a GPU its float32 products would default to TF32.
    with jax.default_matmul_precision("highest"):
        return jax.nn.dot_product_attention(*(a.astype(jnp.float32) for a in (query, key, value)))


def _suits_cudnn(query: jax.Array) -> bool:
    """Whether cuDNN has a fused kernel, and more than one row of logits to keep out of memory."""
    device = jax.devices()[0]
    _, rows, _, head_size = query.shape
    return (
        "cuda" in device.client.platform_version
        and float(device.compute_capability) >= 8
        and query.dtype == jnp.float16
        and head_size in range(8, 129, 8)
        and rows > 1
    )


def _affine(x: jax.Array, by: Affine) -> jax.Array:
    return x * jnp.broadcast_to(by.scale, x.shape) + jnp.broadcast_to(by.bias, x.shape)
