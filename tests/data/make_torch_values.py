"""Writes torch_values.npz: what torch.nn's layers compute in float64, gradients included."""

from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

LAYERS = {
    "lstm": (torch.nn.LSTM, {}),
    "projected": (torch.nn.LSTM, {"proj_size": 2}),
    "gru": (torch.nn.GRU, {}),
    "tanh": (torch.nn.RNN, {"nonlinearity": "tanh"}),
    "relu": (torch.nn.RNN, {"nonlinearity": "relu"}),
}


def values(kind, options):
    layer = kind(3, 4, bidirectional=True, batch_first=True, **options)
    lengths, width = torch.tensor([5, 2, 4]), options.get("proj_size", 4)
    inputs = {"x": torch.randn(3, 5, 3), "h0": torch.randn(2, 3, width)}
    if kind is torch.nn.LSTM:
        inputs["c0"] = torch.randn(2, 3, 4)
    x, *state = (value.requires_grad_() for value in inputs.values())

    packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    y, final = layer(packed, tuple(state) if len(state) == 2 else state[0])
    outputs = {"y": pad_packed_sequence(y, batch_first=True)[0]}
    outputs |= dict(zip("hc", final if len(state) == 2 else [final], strict=False))
    cotangents = {f"d_{name}": torch.randn_like(value) for name, value in outputs.items()}
    torch.autograd.backward(list(outputs.values()), list(cotangents.values()))

    inputs |= dict(layer.named_parameters())
    gradients = {f"d_{name}": value.grad for name, value in inputs.items()}
    return inputs | outputs | cotangents | gradients | {"lengths": lengths}


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    arrays = {
        f"{layer}/{name}": value.detach().numpy()
        for layer, (kind, options) in LAYERS.items()
        for name, value in values(kind, options).items()
    }
    np.savez_compressed(Path(__file__).with_name("torch_values.npz"), **arrays)
