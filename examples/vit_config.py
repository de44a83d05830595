"""Reads a model's config.json and preprocessor_config.json, with transformers' defaults."""

import json
import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

Size = tuple[int, int]  # Height and width.

FILES = ("config.json", "preprocessor_config.json")

_BASE = {
    "hidden_size": 768,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "hidden_act": "gelu",
    "image_size": 224,
    "num_channels": 3,
    "qkv_bias": True,
    "use_swiglu_ffn": False,
}
_MODELS = {
    "vit": _BASE | {"patch_size": 16, "layer_norm_eps": 1e-12, "intermediate_size": 3072},
    "dinov2": _BASE | {"patch_size": 14, "layer_norm_eps": 1e-6, "mlp_ratio": 4},
}

_STEPS = {
    "do_resize": True,
    "size": 224,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "do_pad": False,
}
_VIT_STEPS = _STEPS | {
    "default_to_square": True,
    "resample": 2,
    "do_center_crop": False,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_BIT_STEPS = _STEPS | {
    "default_to_square": False,
    "resample": 3,
    "do_center_crop": True,
    "crop_size": 224,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_PROCESSORS = {
    "ViTImageProcessor": _VIT_STEPS,
    "ViTImageProcessorFast": _VIT_STEPS,
    "ViTFeatureExtractor": _VIT_STEPS,
    "BitImageProcessor": _BIT_STEPS,
    "BitImageProcessorFast": _BIT_STEPS,
}


class ModelError(Exception):
    """The model cannot be had, or is not one that this example computes. One line says why."""


class Preprocessing(NamedTuple):
    resize: Size | int | None  # An int is the length of the shorter side.
    resample: int  # One of Pillow's filters.
    size: Size  # The centre of the resized image that the model sees.
    rescale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]


class Config(NamedTuple):
    model_type: str
    width: int
    mlp_width: int
    layers: int
    heads: int
    eps: float
    qkv_bias: bool
    patch: Size
    trained_size: Size
    preprocessing: Preprocessing

    def grid(self, size: Size) -> Size:
        """The rows and columns of patches in an image of this size."""
        return size[0] // self.patch[0], size[1] // self.patch[1]


class Settings:
    """A JSON object, whose errors name the file, the key and the value."""

    def __init__(self, path: Path) -> None:
        self.name = path.name
        try:
            values = json.loads(path.read_bytes())
        except OSError as error:
            raise ModelError(f"cannot read {self.name}: {error.strerror}") from None
        except ValueError as error:
            raise ModelError(f"{self.name} is not JSON: {error}") from None
        if not isinstance(values, dict):
            raise ModelError(f"{self.name} must hold a JSON object")
        self.values = _without_nulls(values)

    def fill(self, defaults: dict[str, Any]) -> None:
        self.values = defaults | self.values

    def refuse(self, key: str, expected: str) -> NoReturn:
        got = json.dumps(self.values[key]) if key in self.values else "nothing"
        raise ModelError(f"{self.name}: {key} must be {expected}, got {got}")

    def get(self, key: str, accept: Callable[[Any], bool], expected: str) -> Any:
        value = self.values.get(key)
        return value if accept(value) else self.refuse(key, expected)

    def choice(self, key: str, choices: Collection[Any]) -> Any:
        return self.get(key, list(choices).__contains__, " or ".join(map(json.dumps, choices)))

    def flag(self, key: str) -> bool:
        return self.choice(key, (True, False))

    def count(self, key: str) -> int:
        return self.get(key, _is_count, "a positive integer")

    def positive(self, key: str) -> float:
        return self.get(key, lambda x: _is_number(x) and x > 0, "a positive number")

    def per_channel(self, key: str) -> tuple[float, ...]:
        value = self.values.get(key)
        values = value if isinstance(value, list) else [value] * 3
        if len(values) != 3 or not all(map(_is_number, values)):
            self.refuse(key, "one number or three")
        return tuple(values)

    def size(self, key: str) -> Size:
        value = self.values.get(key)
        if isinstance(value, dict) and value.keys() == {"height", "width"}:
            value = [value["height"], value["width"]]
        values = value if isinstance(value, list) else [value] * 2
        if len(values) != 2 or not all(map(_is_count, values)):
            self.refuse(key, "a positive integer, or a height and a width")
        return values[0], values[1]


def read(folder: Path) -> Config:
    model = Settings(folder / FILES[0])
    model_type = model.choice("model_type", _MODELS)
    model.fill(_MODELS[model_type])
    model.choice("hidden_act", ["gelu"])
    model.choice("use_swiglu_ffn", [False])
    model.choice("num_channels", [3])

    is_vit, width = model_type == "vit", model.count("hidden_size")
    config = Config(
        model_type,
        width,
        model.count("intermediate_size") if is_vit else int(width * model.positive("mlp_ratio")),
        layers=model.count("num_hidden_layers"),
        heads=model.count("num_attention_heads"),
        eps=model.positive("layer_norm_eps"),
        qkv_bias=model.flag("qkv_bias"),
        patch=model.size("patch_size"),
        trained_size=model.size("image_size"),
        preprocessing=_preprocessing(Settings(folder / FILES[1]), is_vit),
    )

    size = config.preprocessing.size
    if width % config.heads:
        model.refuse("num_attention_heads", f"a divisor of hidden_size, {width}")
    if 0 in config.grid(size) + config.grid(config.trained_size):
        model.refuse("patch_size", f"no larger than the images, {min(size, config.trained_size)}")
    # transformers resizes the position embeddings of DINOv2 alone, and takes them to be square.
    if is_vit and size != config.trained_size:
        model.refuse("image_size", f"the size that {FILES[1]} makes, {list(size)}")
    if not is_vit and len(set(config.grid(config.trained_size))) > 1:
        model.refuse("image_size", "square")
    return config


def _preprocessing(steps: Settings, is_vit: bool) -> Preprocessing:
    key = "image_processor_type"
    usual = "ViTImageProcessor" if is_vit else "BitImageProcessor"
    steps.fill({key: steps.values.get("feature_extractor_type", usual)})
    steps.fill(_PROCESSORS[steps.choice(key, _PROCESSORS)])
    steps.choice("do_pad", [False])

    resize = _resize(steps) if steps.flag("do_resize") else None
    size = steps.size("crop_size") if steps.flag("do_center_crop") else resize
    if not isinstance(size, tuple):
        steps.refuse("do_center_crop", "true unless every image is resized to one size")

    normalize = steps.flag("do_normalize")
    std = steps.per_channel("image_std") if normalize else (1.0,) * 3
    if 0 in std:
        steps.refuse("image_std", "nonzero")
    return Preprocessing(
        resize,
        resample=int(steps.choice("resample", range(6))),
        size=size,
        rescale=steps.positive("rescale_factor") if steps.flag("do_rescale") else 1.0,
        mean=steps.per_channel("image_mean") if normalize else (0.0,) * 3,
        std=std,
    )


def _resize(steps: Settings) -> Size | int:
    match steps.values["size"]:
        case {"shortest_edge": edge, **others} if _is_count(edge) and not others:
            return edge
        case edge if _is_count(edge) and not steps.flag("default_to_square"):
            return edge
    return steps.size("size")


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_nulls(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if value is not None
    }


def _is_count(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)
