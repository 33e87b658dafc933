"""Pictures drawn from their size alone, so that none is stored."""

import base64
import io

import numpy as np
from PIL import Image


def picture(width, height):
    """A red disc and a yellow bar on a blue gradient, with some grain. No flip or turn leaves it the same."""
    y, x = (np.indices((height, width)) + 0.5) / np.array([height, width])[:, None, None]
    pixels = np.stack([60 * x, 90 + 90 * y, 250 - 60 * x], axis=-1)
    pixels[((x - 0.3) * width) ** 2 + ((y - 0.4) * height) ** 2 < (0.25 * min(width, height)) ** 2] = 240, 20, 20
    pixels[(abs(x - 0.75) < 0.06) & (y > 0.3)] = 250, 230, 10
    grain = np.random.RandomState(width * height).randint(-5, 6, pixels.shape)
    return Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8))


def as_file(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def image_chat(*urls, text="What is it?"):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
