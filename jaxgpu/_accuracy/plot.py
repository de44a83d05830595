"""Plots the study's results. Only this module needs matplotlib."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from jaxgpu._accuracy.study import Measurement

FORMATS = ("png", "svg", "pdf", "jpg", "jpeg")


def save(measurements: Sequence[Measurement], title: str, oracle: str, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    errors, speeds = figure.subplots(1, 2)
    modes = dict.fromkeys(m.mode for m in measurements)
    for mode, marker in zip(modes, "osD+x^v", strict=False):
        own = [m for m in measurements if m.mode == mode]
        depths = [m.k for m in own]
        style: dict[str, Any] = {
            "marker": marker,
            "markersize": 5,
            "fillstyle": "none",
            "label": mode,
        }
        errors.plot(depths, [m.relative_error for m in own], **style)
        speeds.plot(depths, [m.tflops for m in own], **style)
    for axes, label in (errors, f"relative error against {oracle}"), (speeds, "TFLOP/s"):
        axes.set_xscale("log", base=2)
        axes.set(xlabel="K", ylabel=label)
        if any(0 < m.relative_error < float("inf") for m in measurements):
            axes.set_yscale("log")
        axes.grid(alpha=0.3)
    speeds.legend()
    figure.suptitle(title, parse_math=False)
    figure.savefig(path, dpi=110)
