"""Decode images to 8-bit squares. Deeper images share one scale, to keep their brightness."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from bsbench.errors import InputError
from bsbench.progress import Progress

USUAL_DEPTHS = (8, 10, 12, 14, 16)  # bits
FILES_PER_BATCH = 64  # few, so that an error stops the reading promptly
DARK = 64


class Range(NamedTuple):
    """A range holds the darkest and brightest value of an image with over 8 bits a pixel."""

    low: float
    high: float
    is_float: bool


class Decoded(NamedTuple):
    pixels: NDArray | None  # None for a deep image, until the scale is known
    range: Range | None = None
    has_lost_bits: bool = False  # Pillow keeps only the upper byte of 16-bit colour


def read_images(files: Sequence[Path], size: int) -> tuple[NDArray, str]:
    """Return the pixels as [file, row, column, channel], and a remark on any rescaling."""
    pixels = np.empty((len(files), size, size, 3), np.uint8)
    deep: dict[int, Range] = {}
    cut: dict[int, int] = {}  # the brightest pixel of each image that lost its lower byte
    for index, image in enumerate(_decode_all(files, size, None)):
        if image.range:
            deep[index] = image.range
        elif image.pixels is not None:
            pixels[index] = image.pixels
            cut |= {index: image.pixels.max()} if image.has_lost_bits else {}
    if cut and max(cut.values()) < DARK:
        raise InputError(
            f"{files[min(cut)]} and its like have 16-bit colour but use only the lower bits, "
            "which cannot be read. Save them with 8 bits, or in grey."
        )
    if not deep:
        return pixels, ""
    if len(kinds := {each.is_float: files[index] for index, each in deep.items()}) > 1:
        raise InputError(
            f"{kinds[True]} has floats for pixels and {kinds[False]} whole numbers, so no one "
            "scale fits both. Save them alike."
        )
    scale = shared_scale(list(deep.values()))
    for index, image in zip(deep, _decode_all([files[n] for n in deep], size, scale), strict=True):
        pixels[index] = np.asarray(image.pixels)
    return (
        pixels,
        f"In {len(deep):,} deep image(s), {scale.low:g} is black and {scale.high:g} white.",
    )


def shared_scale(ranges: list[Range]) -> Range:
    """Return the bit depth's full range if the pixels fill enough of it, or else their own."""
    low, high = min(each.low for each in ranges), max(each.high for each in ranges)
    nominal = [1, 255] if ranges[0].is_float else [2**bits - 1 for bits in USUAL_DEPTHS]
    fitting = [top for top in nominal if low >= 0 and top / 4 <= high <= top]
    if fitting:
        return Range(0, fitting[0], ranges[0].is_float)
    return Range(low, high if high > low else low + 1, ranges[0].is_float)


def _decode_all(files: Sequence[Path], size: int, scale: Range | None) -> Iterator[Decoded]:
    with Progress("reading images", len(files), unit="image") as bar, ThreadPoolExecutor(4) as pool:
        for start in range(0, len(files), FILES_PER_BATCH):
            some = files[start : start + FILES_PER_BATCH]
            yield from pool.map(partial(_decode, size=size, scale=scale), some)
            bar.advance(len(some))


def _decode(path: Path, size: int, scale: Range | None) -> Decoded:
    try:
        with Image.open(path) as file:
            has_lost_bits = any(";16" in str(tile[3]) for tile in file.tile)
            file.draft("RGB", (2 * size, 2 * size))  # a JPEG can skip most of its decoding
            image = ImageOps.exif_transpose(file)
            if image.mode[0] in "IF":  # integer or float pixels, which convert() would clip
                values = np.asarray(image, float)
                if scale is None:
                    own = Range(values.min(), values.max(), image.mode == "F")
                    if not math.isfinite(own.high - own.low):
                        raise ValueError("it has pixels that are not finite")
                    return Decoded(None, own)
                levels = (values - scale.low) * 255 / (scale.high - scale.low)
                image = Image.fromarray(levels.astype(np.uint8))
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            pixels = np.asarray(ImageOps.fit(image.convert("RGB"), (size, size)))
            return Decoded(pixels, None, has_lost_bits)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(
            f"Cannot read the image {path} ({error}). Remove or replace it."
        ) from error
