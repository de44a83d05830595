"""Writes features to NAME.npy, and the file behind each row to NAME.files.json."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np


class OutputError(Exception):
    """The results cannot go where they were asked to. The message says why, in one line."""


def listing(output: Path) -> Path:
    return output.with_suffix(".files.json")


def check(output: Path, inputs: Sequence[Path]) -> None:
    """Raises now what `write` would raise after the work, and refuses to replace an input."""
    if output.suffix != ".npy":
        raise OutputError(f"--output must end in .npy, got {output}")
    for path in output, listing(output):
        with _scratch_beside(path) as scratch:
            scratch.touch()
            if not path.exists():
                continue
            if not path.is_file() or not os.access(path, os.W_OK):
                raise OutputError(f"cannot write {path}: it is not a writable file")
            if any(os.path.exists(other) and path.samefile(other) for other in inputs):
                raise OutputError(f"{path} is one of the inputs. Choose another --output")


def write(output: Path, features: np.ndarray, paths: Sequence[Path]) -> None:
    """Earlier results are replaced only once both new files are whole."""
    with _scratch_beside(listing(output)) as names:
        names.write_text(json.dumps(list(map(str, paths)), indent=0) + "\n")
        with _scratch_beside(output) as rows:
            with rows.open("wb") as file:
                np.save(file, features)
            rows.replace(os.path.realpath(output))
        names.replace(os.path.realpath(listing(output)))


@contextlib.contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    """A temporary name on the file system of `path`, from which a rename is atomic."""
    real = Path(os.path.realpath(path))
    try:
        with tempfile.TemporaryDirectory(prefix=".features-", dir=real.parent) as folder:
            yield Path(folder, real.name)
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror or error}") from None
