"""PyTorch's `state_dict`, both ways."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from jaxgpu import _checks
from jaxgpu._rnn import stack
from jaxgpu._rnn.weights import Layers, RNNWeights

_KEY = re.compile(r"(weight_(?:ih|hh|hr)|bias_(?:ih|hh))(_l(?:0|[1-9]\d*)(?:_reverse)?)?")
# The module's name, in a key of a plain, parametrized or quantized recurrent weight.
_MODULE = re.compile(
    r"(|.*?\.)(?:parametrizations\.)?(?:(?:weight|bias)_(?:ih|hh|hr)|_all_weight_)"
)
# Keys that are not plain weights: what causes each, and how to undo it. The first match applies.
_CAUSES = {
    r"_all_weight_": "It comes from quantization. Convert the model as it was before that.",
    r"^parametrizations\.": (
        "It comes from a parametrization, such as weight norm. Call "
        "torch.nn.utils.parametrize.remove_parametrizations first."
    ),
    r"^(weight|bias)_\w+_raw$": (
        "It comes from weight dropout, as in AWD-LSTM, and is the weight itself. Rename it without "
        "_raw, in place of any key of that name."
    ),
    r"^(weight|bias)_\w+_mask$": "It comes from pruning. Call torch.nn.utils.prune.remove first.",
    r"^(weight|bias)_\w+_g$": (
        "It comes from weight norm. Call torch.nn.utils.remove_weight_norm first."
    ),
    r"^(weight|bias)_\w+_u$": (
        "It comes from spectral norm. Call torch.nn.utils.remove_spectral_norm first."
    ),
}


def from_torch(
    state_dict: Mapping[str, Any] | str | os.PathLike[str], prefix: str | None = None
) -> Layers:
    """The weights of a `torch.nn.LSTM`, `GRU` or `RNN`, or of one of their cells.

    A state_dict does not record an RNN's `nonlinearity`: give it to `elman` as `activation`.

    Args:
        state_dict: Tensors or arrays by name, or the path of a safetensors file. They are copied.
        prefix: The module's name in a larger model, such as "encoder.rnn". It may be left out if
            the model has just one recurrent module.
    """
    if isinstance(state_dict, str | os.PathLike):
        return _from_file(os.fspath(state_dict), prefix)
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            "from_torch: state_dict must be a mapping or a path, got "
            f"{type(state_dict).__name__}."
            + "\nFor a module, pass module.state_dict()."
            * hasattr(state_dict, "state_dict")
        )
    nested = [key for key, value in state_dict.items() if isinstance(value, Mapping)]
    keys = _keys(list(state_dict), prefix, nested)
    return _as_layers({name: _to_array(key, state_dict[key]) for name, key in keys.items()})


def to_torch(
    weights: Layers | RNNWeights, prefix: str | None = "", *, framework: Literal["pt", "np"] = "pt"
) -> dict[str, Any]:
    """A state_dict for `torch.nn.LSTM`, `GRU` or `RNN`, which safetensors can also save.

    With `framework="np"` it holds NumPy arrays, and needs no PyTorch.
    """
    _checks.one_of("to_torch", "framework", framework, ("pt", "np"))
    arrays = stack.by_name(stack.checked("to_torch", weights)[0])
    copies = {_dotted(prefix) + _theirs(n): np.array(a.T, order="C") for n, a in arrays.items()}
    return copies if framework == "np" else {key: _to_tensor(a) for key, a in copies.items()}


def _from_file(path: str, prefix: str | None) -> Layers:
    try:
        import safetensors
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "from_torch: reading a file needs safetensors: pip install safetensors"
        ) from error
    if not os.path.isfile(path):
        raise FileNotFoundError(f"from_torch: there is no file {path}.")
    try:
        with safetensors.safe_open(path, framework="np") as file:
            keys = _keys(list(file.keys()), prefix)
            for key in keys.values():
                if (dtype := file.get_slice(key).get_dtype()) not in ("F16", "BF16", "F32", "F64"):
                    raise TypeError(
                        f"from_torch: {key} must be F16, BF16, F32 or F64, got {dtype}."
                    )
            return _as_layers({n: _to_array(key, file.get_tensor(key)) for n, key in keys.items()})
    except safetensors.SafetensorError as error:
        advice = "For a .pt file, pass torch.load(path, weights_only=True)."
        if path.endswith(".safetensors"):
            advice = "It may be damaged, or not fully downloaded."
        raise ValueError(
            f"from_torch: {path} is not a safetensors file ({error}).\n{advice}"
        ) from None


def _dotted(prefix: str | None) -> str:
    return prefix.removesuffix(".") + "." if prefix else ""


def _theirs(name: str) -> str:
    return ("weight" if name[0] == "w" else "bias") + name[1:]


def _keys(keys: list[Any], prefix: str | None, nested: Sequence[Any] = ()) -> dict[str, str]:
    """The module's keys, by our names for them. Only a complete module passes.

    `nested` are those of the keys that hold a mapping of their own.
    """
    names = [key for key in keys if isinstance(key, str)]
    found = sorted({match[1] for match in map(_MODULE.match, names) if match})
    if prefix is None and len(found) == 1:
        prefix = found[0]
    if prefix is None or _dotted(prefix) not in found:
        listed = ", ".join(repr(p.removesuffix(".")) for p in found)
        if found:
            raise ValueError(f"from_torch: prefix must be one of {listed}, got {prefix!r}.")
        raise ValueError(
            "from_torch: no key is a recurrent weight, such as weight_ih_l0. The first are "
            f"{names[:5]}."
            + f"\nIf this is a whole checkpoint, pass its entry for the model, one of {nested}."
            * bool(nested)
        )

    prefix = _dotted(prefix)
    inside = [key.removeprefix(prefix) for key in names if key.startswith(prefix)]
    if others := [key for key in inside if not _KEY.fullmatch(key)]:
        raise _no_plain_weight(prefix, others)
    own: dict[str, str] = {}
    for match in filter(None, map(_KEY.fullmatch, inside)):
        key, name = prefix + match[0], match[1][0] + match[1][-3:] + (match[2] or "_l0")
        if name in own:
            raise ValueError(
                f"from_torch: {key} is no plain weight beside {own[name]}, as both name one "
                "array. Leave one of them out."
            )
        own[name] = key

    # An array that one layer or direction has must be present in all of them.
    fields = {"w_ih", "w_hh"} | {name[:4] for name in own}
    fields |= {"b_ih", "b_hh"} if fields & {"b_ih", "b_hh"} else set()
    ways = {""} | {"_reverse" for name in own if name.endswith("_reverse")}
    for index in range(1 + max(int(name.split("_")[2][1:]) for name in own)):
        for name in sorted({f"{f}_l{index}{way}" for f in fields for way in ways} - own.keys()):
            # A wrapper for weight dropout may hold the weight outside the module.
            raw = [key for key in names if key.endswith(f"{_theirs(name)}_raw")]
            hint = f"\nWeight dropout keeps it under another name, as in {raw[0]}." if raw else ""
            raise ValueError(f"from_torch: {prefix}{_theirs(name)} is missing.{hint}")
    return own


def _no_plain_weight(prefix: str, keys: list[str]) -> ValueError:
    """The error for keys that are not plain weights. It names the key that identifies the cause."""
    known = [(k, cause) for form, cause in _CAUSES.items() for k in keys if re.search(form, k)]
    unknown = (
        "jaxgpu's cells have no such weight. If it plays no part in the recurrence, leave it out."
    )
    key, cause = known[0] if known else (keys[0], unknown)
    return ValueError(
        f"from_torch: {prefix}{key} is no plain weight of a torch.nn recurrent module.\n{cause}"
    )


def _as_layers(arrays: dict[str, Any]) -> Layers:
    for name, array in arrays.items():
        if name.startswith("w_") and array.ndim != 2:
            raise stack.not_a_matrix("from_torch", _theirs(name), array.shape)
    layers = stack.from_names({name: array.T for name, array in arrays.items()})
    try:
        return stack.checked("from_torch", layers)[0]
    except ValueError as error:
        error.add_note("These names and shapes are jaxgpu's: w_ih is weight_ih, transposed.")
        raise


def _to_array(key: str, value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        import torch

        value = value.detach().cpu()
        is_bfloat16 = value.dtype == torch.bfloat16  # NumPy itself has no bfloat16.
        value = value.view(torch.int16).numpy().view(jnp.bfloat16) if is_bfloat16 else value.numpy()
    array = np.array(_checks.array("from_torch", key, value))
    _checks.float_dtype("from_torch", key, array.dtype)
    return array


def _to_tensor(array: np.ndarray) -> Any:
    try:
        import torch
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            'to_torch: tensors need PyTorch. For NumPy arrays, pass framework="np".'
        ) from error
    if array.dtype == jnp.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
