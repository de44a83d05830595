"""Loads a transformers checkpoint of ViT or DINOv2, from a folder or the Hugging Face hub."""

from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

import vit_config
from vit_config import Config, ModelError
from vit_model import Affine, Block, Linear, Weights

WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
SHARDS = "model-*-of-*.safetensors"

# What a checkpoint may hold that has no bearing on the CLS token's features.
UNUSED = ("classifier.", "decoder.", "pooler.", "embeddings.mask_token")

# The names in which the two families differ: the two norms of a block, and its MLP.
LAYER_NAMES = {
    "vit": ("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"),
    "dinov2": ("norm1", "norm2", "mlp.fc1", "mlp.fc2"),
}


def load(name: str) -> tuple[Config, Weights]:
    """The model in the folder `name`, or else under that name on the hub. Weights are float32."""
    folder = Path(name)
    try:
        if folder.is_dir():
            config = vit_config.read(folder)
        elif folder.exists():
            raise ModelError("this is a file. Name the folder that holds config.json")
        else:
            # The settings come first, so that a model is refused before its weights are fetched.
            folder = _download(name, vit_config.FILES)
            config = vit_config.read(folder)
            folder = _download(name, (WHOLE, INDEX, SHARDS), revision=folder.name)
        return config, _assemble(config, _Tensors(folder, config.model_type))
    except (ModelError, OSError) as error:
        raise ModelError(f"{name}: {error}") from None


def _download(name: str, patterns: Sequence[str], revision: str | None = None) -> Path:
    try:
        import huggingface_hub

        folder = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=list(patterns)
        )
    except Exception as error:  # It lets through the errors of whichever HTTP client it uses.
        reason = " ".join(str(error).split())
        raise ModelError(f"no such folder, and the hub did not supply it: {reason}") from None
    return Path(folder)


class _Tensors:
    """A checkpoint's tensors. Each is taken once, so that any left over can be noticed."""

    def __init__(self, folder: Path, prefix: str) -> None:
        import safetensors

        self.left: dict[str, np.ndarray] = {}
        for path in _weight_files(folder):
            try:
                with safetensors.safe_open(path, "numpy") as file:
                    for key in file.keys():  # noqa: SIM118
                        name = key.removeprefix(f"{prefix}.")
                        if name.startswith(UNUSED):
                            continue
                        if name in self.left:
                            raise ModelError(f"the checkpoint has {name} twice")
                        dtype = file.get_slice(key).get_dtype()
                        if dtype not in ("F16", "BF16", "F32", "F64"):
                            raise ModelError(f"{key} is {dtype}: quantized weights are unsupported")
                        self.left[name] = file.get_tensor(key)
            except (safetensors.SafetensorError, OSError) as error:
                raise ModelError(f"cannot read {path.name}: {error}") from None

    def take(self, name: str, *shape: int) -> np.ndarray:
        if name not in self.left:
            raise ModelError(f"the checkpoint lacks {name}")
        tensor = self.left.pop(name).astype(np.float32, copy=False)
        if tensor.shape != shape:
            raise ModelError(f"by config.json, {name} must be {shape}, got {tensor.shape}")
        if not np.isfinite(tensor).all():
            raise ModelError(f"{name} is not finite")
        return tensor

    def norm(self, name: str, width: int) -> Affine:
        return Affine(self.take(f"{name}.weight", width), self.take(f"{name}.bias", width))

    def linear(self, name: str, inputs: int, outputs: int, has_bias: bool = True) -> Linear:
        w = self.take(f"{name}.weight", outputs, inputs).T
        return Linear(w, self.take(f"{name}.bias", outputs) if has_bias else np.zeros_like(w[0]))


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WHOLE).exists():
        return [folder / WHOLE]
    if not (folder / INDEX).exists():
        raise ModelError(f"found neither {WHOLE} nor {INDEX}. Only safetensors are read")
    shards = vit_config.Settings(folder / INDEX).values.get("weight_map")
    if not isinstance(shards, dict):
        raise ModelError(f"{INDEX} has no weight_map")
    return sorted({folder / str(name) for name in shards.values()})


def _assemble(config: Config, tensors: _Tensors) -> Weights:
    width, steps = config.width, config.preprocessing
    mean, std = np.array(steps.mean), np.array(steps.std)
    projection = "embeddings.patch_embeddings.projection"
    patch_filter = tensors.take(f"{projection}.weight", width, 3, *config.patch)
    blocks = [_block(config, tensors, f"encoder.layer.{i}") for i in range(config.layers)]
    weights = Weights(
        pixel_norm=Affine(np.float32(steps.rescale / std), np.float32(-mean / std)),
        patches=Linear(
            patch_filter.transpose(2, 3, 1, 0), tensors.take(f"{projection}.bias", width)
        ),
        cls_token=tensors.take("embeddings.cls_token", 1, 1, width)[0, 0],
        positions=_positions(config, tensors),
        blocks=jax.tree.map(lambda *leaves: np.stack(leaves)[:-1], *blocks),
        last_block=blocks[-1],
        final_norm=tensors.norm("layernorm", width),
    )
    if tensors.left:
        raise ModelError(f"config.json describes no place for the tensor {min(tensors.left)}")
    return weights


def _block(config: Config, tensors: _Tensors, layer: str) -> Block:
    width = config.width
    norm1, norm2, mlp_in, mlp_out = (f"{layer}.{name}" for name in LAYER_NAMES[config.model_type])
    query, key, value = (
        tensors.linear(f"{layer}.attention.attention.{name}", width, width, config.qkv_bias)
        for name in ("query", "key", "value")
    )
    if config.model_type == "dinov2":
        gains = [tensors.take(f"{layer}.layer_scale{i}.lambda1", width) for i in (1, 2)]
    else:
        gains = [np.ones(width, np.float32)] * 2
    return Block(
        attention_norm=tensors.norm(norm1, width),
        query=query,
        key_value=jax.tree.map(lambda *pair: np.concatenate(pair, axis=-1), key, value),
        attention_out=tensors.linear(f"{layer}.attention.output.dense", width, width),
        attention_gain=gains[0],
        mlp_norm=tensors.norm(norm2, width),
        mlp_in=tensors.linear(mlp_in, width, config.mlp_width),
        mlp_out=tensors.linear(mlp_out, config.mlp_width, width),
        mlp_gain=gains[1],
    )


def _positions(config: Config, tensors: _Tensors) -> np.ndarray:
    """The position embeddings, with those of the patches resized to the images' own grid."""
    old, new = config.grid(config.trained_size), config.grid(config.preprocessing.size)
    table = tensors.take("embeddings.position_embeddings", 1, 1 + old[0] * old[1], config.width)[0]
    rows, columns = map(_bicubic, old, new)
    patches = np.einsum("ih,jw,hwd->ijd", rows, columns, table[1:].reshape(*old, -1), optimize=True)
    return np.concatenate([table[:1], patches.reshape(-1, config.width)], dtype=np.float32)


def _bicubic(old: int, new: int) -> np.ndarray:
    """The [new, old] matrix of PyTorch's bicubic resizing, which repeats the edges.

    `jax.image.resize` will not do: its kernel has a = -0.5, and it renormalizes at the edges.
    """
    a = -0.75
    centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    d = np.abs(taps - centres)
    kernel = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4))
    return np.einsum("nt,nto->no", kernel, np.eye(old)[taps.clip(0, old - 1)])
