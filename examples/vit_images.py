"""Finds image files, and turns them into the pixels that a model's image processor would."""

import collections
import concurrent.futures
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from vit_config import Preprocessing

Skip = Callable[[Path, str], None]  # Is told of each path that is left out, and why.

# A sliver whose short side is scaled up can grow to gigabytes before its centre is cropped.
MOST_RESIZED_PIXELS = 2**24


class ImageError(Exception):
    """A file cannot be read as an image. The message says why, in a few words."""


def find(paths: Iterable[Path], skip: Skip) -> tuple[list[Path], list[Path]]:
    """Files as given and the images under folders, sorted; then what else those folders show."""
    suffixes = {s for s, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    images, others = [], []
    for path in paths:
        if not os.path.isdir(path):
            images.append(path)
            continue
        for file in sorted(_walk(path, skip)):
            (images if file.suffix.lower() in suffixes else others).append(file)
    return images, others


def _walk(top: Path, skip: Skip) -> Iterator[Path]:
    """The files under a folder, less hidden ones, such as the `._name.jpg` that macOS leaves."""
    for folder, subfolders, names in os.walk(
        top, onerror=lambda error: skip(Path(error.filename), error.strerror)
    ):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        for name in filter(lambda name: Path(folder, name).is_symlink(), subfolders):
            skip(Path(folder, name), "links to folders are followed only if named")
        yield from (Path(folder, name) for name in names if not name.startswith("."))


def read_all(
    paths: Iterable[Path], steps: Preprocessing, ahead: int
) -> Iterator[tuple[Path, np.ndarray | ImageError]]:
    """Each path with its pixels or its error, in order. Threads keep `ahead` files under way."""
    pool = concurrent.futures.ThreadPoolExecutor()
    reads = ((path, pool.submit(read, path, steps)) for path in paths)
    try:
        pending = collections.deque(itertools.islice(reads, ahead))
        while pending:
            path, future = pending.popleft()
            pending.extend(itertools.islice(reads, 1))
            yield path, future.exception() or future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def read(path: Path, steps: Preprocessing) -> np.ndarray:
    """uint8 [H, W, 3]: the first frame, upright, resized and cropped."""
    try:
        # Given a name, Pillow maps an uncompressed TIFF into memory, and garbles a rotated one.
        with open(path, "rb") as file, Image.open(file) as image:
            ImageOps.exif_transpose(image, in_place=True)
            return np.asarray(_resize_and_crop(_rgb(image), steps))
    except UnidentifiedImageError:
        raise ImageError("not an image in a format that Pillow reads") from None
    except Exception as error:  # Given a damaged file, decoders raise errors of many types.
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise ImageError(reason) from None


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scales deep greyscale. Pillow's own conversion clips it at 255, leaving a white image."""
    # Pillow widens a 16-bit PGM to its 32-bit mode, "I".
    if not image.mode.startswith("I;16") and (image.mode, image.format) != ("I", "PPM"):
        raise ImageError("signed, 32-bit and floating-point pixels have no agreed white level")
    bits = image.tag_v2[ExifTags.Base.BitsPerSample][0] if image.format == "TIFF" else 16
    deep = np.asarray(image)
    grey = np.rint(deep * (255 / (2**bits - 1))).astype(np.uint8)
    if "transparency" in image.info:
        grey[deep == image.info["transparency"]] = 255
    return Image.fromarray(grey)


def _resize_and_crop(image: Image.Image, steps: Preprocessing) -> Image.Image:
    if isinstance(steps.resize, int):
        width, height = (steps.resize * side // min(image.size) for side in image.size)
    else:
        height, width = steps.resize or (image.height, image.width)
    rows, columns = steps.size
    left, top = (width - columns) // 2, (height - rows) // 2
    box = (left, top, left + columns, top + rows)
    if steps.resize is None or width * height <= MOST_RESIZED_PIXELS:
        return image.resize((width, height), steps.resample).crop(box)
    # The same but for rounding, which is why it is not the rule.
    source = np.multiply(box, image.size * 2) / ((width, height) * 2)
    return image.resize((columns, rows), steps.resample, tuple(source))
