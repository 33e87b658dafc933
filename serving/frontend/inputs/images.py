"""Decodes images as people send them, and makes them upright and RGB."""

import contextlib
import io
import reprlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from meshserve.serving.config import environment
from meshserve.serving.protocol.errors import RequestError

MAX_PIXELS = 160_000_000
# Of the longer side to the shorter. Some models enlarge an image until its shorter side fills a tile.
MAX_ASPECT = 200
# Pillow reads dozens more, some by running other programs.
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"
# By the EXIF orientation.
_TRANSPOSES = dict(
    enumerate(
        ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"), 2
    )
)

# It comes from 89 megapixels up, which phones pass.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


class _PixelBudget:
    """Bounds the pixels that are being decoded at once, since a file of kilobytes can take gigabytes."""

    def __init__(self, pixels: int) -> None:
        self._left = pixels
        self._changed = threading.Condition()

    @contextlib.contextmanager
    def taking(self, pixels: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: pixels <= self._left)
            self._left -= pixels
        try:
            yield
        finally:
            with self._changed:
                self._left += pixels
                self._changed.notify_all()


# Room for ordinary photos beside one of the largest. Even a tiny image is enlarged to a few megapixels.
_BUDGET = _PixelBudget(MAX_PIXELS * 3 // 2)
_LEAST_PIXELS = 12_000_000


@contextlib.contextmanager
def decoded(source: Any) -> Iterator[Image.Image]:
    """Decodes a file's bytes, a Pillow image or an array. An animation gives its first frame."""
    with _decoding_errors():
        image = _opened(source)
        _check_size(*image.size)
    with _BUDGET.taking(max(image.width * image.height, _LEAST_PIXELS)):
        with _decoding_errors():
            image.load()
            image = _on_white(_upright(image))
        yield image


@contextlib.contextmanager
def _decoding_errors() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise RequestError(f"it is damaged, or in none of the formats {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise RequestError(f"it has more pixels than the limit of {MAX_PIXELS:,}") from None
    except RequestError:
        raise
    except Exception as error:
        # Pillow's decoders raise errors of every type.
        raise RequestError(f"it cannot be read: {error}") from None


def listed_images(multi_modal_data: Any) -> list[Any]:
    """The images in vLLM's {"image": one or a list}."""
    given = multi_modal_data or {}
    if not isinstance(given, dict) or given.keys() - {"image"}:
        raise RequestError(f'multi_modal_data must be {{"image": ...}}, not {reprlib.repr(given)}', "multi_modal_data")
    images = given.get("image")
    if isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4:
        return list(images)  # type: ignore[arg-type]
    return [] if images is None else [images]


def _opened(source: Any) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, bytes | bytearray):
        return Image.open(io.BytesIO(source), formats=_FORMATS)
    if not hasattr(source, "__array__"):
        raise RequestError(f"it must be a Pillow image, an array or a file's bytes, not {reprlib.repr(source)}")
    pixels = np.asarray(source)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
        raise RequestError(f"an array must be uint8 [height, width, 3], not {pixels.dtype} {list(pixels.shape)}")
    return Image.fromarray(pixels)


def _check_size(width: int, height: int) -> None:
    most = environment.lowered(MAX_PIXELS, "VLLM_MAX_IMAGE_PIXELS")
    if not 0 < width * height <= most:
        raise RequestError(f"it is {width:,} x {height:,}, and must have from 1 to {most:,} pixels")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise RequestError(f"it is {width:,} x {height:,}, and one side may be at most {MAX_ASPECT} times the other")


def _upright(image: Image.Image) -> Image.Image:
    """Applies the EXIF orientation. Pillow's `exif_transpose` fails on any other tag that a camera has got wrong."""
    transpose = None
    with contextlib.suppress(Exception):
        transpose = _TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image.transpose(Image.Transpose[transpose]) if transpose else image


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        # Pillow would clip these to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    white = Image.new("RGB", image.size, "white")
    image = image if image.mode == "RGBA" else image.convert("RGBA")
    white.paste(image, mask=image)
    return white
