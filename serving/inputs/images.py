"""Images as people send them, made upright and RGB."""

import io
import reprlib
import warnings
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 160_000_000
# Of the longer side to the shorter. Some models enlarge an image until its shorter side fills a tile.
MAX_ASPECT = 200
# Pillow reads dozens more, some by running other programs.
_FORMATS = "JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"

# It comes from 89 megapixels up, which phones pass.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning, module="PIL")


def read_image(source: Any) -> Image.Image:
    """From a file's bytes, a Pillow image or an array. Of an animation, the first frame."""
    try:
        image = _opened(source)
        _check_size(*image.size)
        return _on_white(ImageOps.exif_transpose(image))
    except UnidentifiedImageError:
        raise ValueError(f"it is damaged, or in none of the formats {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise ValueError(f"it has more pixels than the limit of {MAX_PIXELS:,}") from None
    except _Refused:
        raise
    except Exception as error:
        # Pillow's decoders raise errors of every type.
        raise ValueError(f"it cannot be read: {error}") from None


def listed_images(multi_modal_data: Any) -> list[Any]:
    """vLLM's {"image": one or a list}."""
    given = multi_modal_data or {}
    if not isinstance(given, dict) or given.keys() - {"image"}:
        raise ValueError(f'multi_modal_data must be {{"image": ...}}, not {reprlib.repr(given)}')
    images = given.get("image")
    if isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4:
        return list(images)  # type: ignore[arg-type]
    return [] if images is None else [images]


class _Refused(ValueError):
    pass


def _opened(source: Any) -> Image.Image:
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, bytes | bytearray):
        return Image.open(io.BytesIO(source), formats=_FORMATS)
    if not hasattr(source, "__array__"):
        raise _Refused(f"it must be a Pillow image, an array or a file's bytes, not {reprlib.repr(source)}")
    pixels = np.asarray(source)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
        raise _Refused(f"an array must be uint8 [height, width, 3], not {pixels.dtype} {list(pixels.shape)}")
    return Image.fromarray(pixels)


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise _Refused(f"it is {width:,} x {height:,}, and must have from 1 to {MAX_PIXELS:,} pixels")
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise _Refused(f"it is {width:,} x {height:,}, and one side may be at most {MAX_ASPECT} times the other")


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):
        # Pillow would clip these to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
