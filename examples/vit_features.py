"""Writes the CLS features of a pretrained ViT or DINOv2 for each image, one row an image."""

import argparse
import collections
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import jax
import numpy as np
from tqdm import tqdm

import vit_checkpoint
import vit_images
import vit_model
import vit_output
from vit_config import ModelError, Preprocessing

Model = Callable[[np.ndarray], jax.Array]  # uint8 [B, H, W, 3] -> float32 [B, D]
Named = tuple[Path, np.ndarray]


def say(message: str) -> None:
    tqdm.write(f"vit_features: {message}", file=sys.stderr)


def skip(path: Path, reason: str) -> None:
    say(f"skipped {path}: {reason}")


def readable_images(paths: list[Path], steps: Preprocessing, batch: int) -> Iterator[Named]:
    reads = vit_images.read_all(paths, steps, ahead=2 * batch)
    with tqdm(reads, total=len(paths), desc="Features", unit="image") as progress:
        for path, pixels in progress:
            if isinstance(pixels, vit_images.ImageError):
                skip(path, str(pixels))
            else:
                yield path, pixels


def extract(model: Model, images: Iterable[Named], batch: int) -> Iterator[Named]:
    """Each image's features, in order. The device works on one batch while the next is gathered."""
    images, running = iter(images), ()
    while group := list(itertools.islice(images, batch)):
        paths, pixels = zip(*group, strict=True)
        # A short batch is padded, since a second shape would be a second compilation.
        padded = np.stack(pixels + pixels[:1] * (batch - len(pixels)))
        finished, running = running, rows_of(paths, model(padded))
        yield from finished
    yield from running


def rows_of(paths: Iterable[Path], features: jax.Array) -> Iterator[Named]:
    """A generator, so that it waits for the device only when its first row is asked for."""
    yield from zip(paths, np.asarray(features), strict=False)


def run(options: argparse.Namespace) -> None:
    paths, others = vit_images.find(options.images, skip)
    if others:
        kinds = collections.Counter(path.suffix.lower() or "none" for path in others)
        counts = ", ".join(f"{suffix} ({count})" for suffix, count in kinds.most_common())
        say(f"ignored files by their suffix: {counts}")
    if not paths:
        sys.exit("vit_features: found no images")
    vit_output.check(options.output, paths)

    config, weights = vit_checkpoint.load(options.model)
    weights = vit_model.prepare(weights, options.dtype)
    model = functools.partial(vit_model.features, weights, heads=config.heads, eps=config.eps)

    batch = min(options.batch, len(paths))
    kept, rows = [], []
    for path, row in extract(model, readable_images(paths, config.preprocessing, batch), batch):
        if not np.isfinite(row).all():
            advice = ". Use --dtype float32" if options.dtype == "float16" else ""
            raise ModelError(f"{options.model} overflows {options.dtype} on {path}{advice}")
        kept.append(path)
        rows.append(row)
    if not kept:
        sys.exit("vit_features: no image could be read")

    vit_output.write(options.output, np.stack(rows), kept)
    print(
        f"Wrote {len(kept)} x {config.width} features to {options.output}, and their files' names "
        f"to {vit_output.listing(options.output)}. Unreadable files: {len(paths) - len(kept)}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", nargs="+", type=Path, help="image files, or folders to search")
    parser.add_argument(
        "--model",
        default="facebook/dinov2-small",
        help="a Hugging Face name or a local folder (default: %(default)s)",
    )
    parser.add_argument(
        "-o", "--output", type=Path, default="features.npy", help="default: %(default)s"
    )
    parser.add_argument(
        "--dtype",
        choices=("float32", "float16"),
        default="float32",
        help="of the products; the file is float32 either way (default: %(default)s)",
    )
    parser.add_argument(
        "--batch",
        type=int,
        default=64 if jax.default_backend() == "gpu" else 8,
        help="images at a time (default: %(default)s)",
    )
    options = parser.parse_intermixed_args()
    if options.batch < 1:
        parser.error(f"--batch must be positive, got {options.batch}")

    sys.stdout.reconfigure(errors="replace")  # The terminal may lack some of a name's characters.
    try:
        run(options)
    except (ModelError, vit_output.OutputError) as error:
        sys.exit(f"vit_features: {error}")
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        sys.exit(f"vit_features: out of device memory. Try a --batch below {options.batch}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
