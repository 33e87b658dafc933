"""How an image becomes square tiles for the encoder, and which of their features stands at each of its tokens.

One array says both how many tokens there are and what fills them, so the two cannot disagree.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np
from PIL import Image

from meshserve.helpers import cdiv
from meshserve.model.checkpoints.folder import StoredConfig

CLIP_MEAN_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
STANDARD_MEAN_STD = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
# Along each side of a tile, were its squares laid out as one.
_TILE_SQUARES = 8


class TiledImage(NamedTuple):
    """An image cut into tiles, with the feature that each of its tokens takes."""

    # Each of the tiling's `tile_shape`, from 0 to 255.
    tiles: list[np.ndarray]
    # For each image token, an index into the tiles' features laid end to end, or ~n for the separator n.
    features: np.ndarray
    # What the marker in the prompt becomes, with a marker for each image token. None for those tokens alone.
    text: str | None = None
    # The rows and columns of the features, for an encoder that takes the image whole.
    grid: tuple[int, int] | None = None


class Tiling(ABC):
    """A family's image preprocessing: how an image is resized, cut into tiles and normalized."""

    # What stands for an image in a prompt. With a {}, the images are numbered from 1.
    marker: ClassVar[str] = "<image>"
    # A token that ends a reply, though the model's config may not say so.
    end_of_turn: ClassVar[str | None] = None
    # What a text prompt gets on both sides of each marker, before it is tokenized.
    spacing: ClassVar[str] = ""
    pixel_type: ClassVar[type] = np.uint8
    # Whether the encoder takes all of an image's tiles together, and not each on its own.
    encodes_whole: ClassVar[bool] = False
    max_tiles = 1
    # The ids of the tokens that open and close an image, if the prompt does not have them already.
    delimiters: tuple[int, int] | None = None

    def __init__(
        self, processor: StoredConfig, token_id: int, size: int, side: int, mean_std: tuple[tuple[float, ...], ...]
    ) -> None:
        """A tile has `size` pixels on a side, and gives `side` features on a side."""
        self.token_id = token_id
        self.size = size
        self.side = side
        self.tile_features = side**2
        self.resample = Image.Resampling(processor.get("resample", Image.Resampling.BICUBIC))
        mean = processor.get("image_mean") or mean_std[0]
        deviation = processor.get("image_std") or mean_std[1]
        if not processor.get("do_normalize", True):
            mean = 0
            deviation = 1
        unit = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
        # In the tiles' own units.
        self.mean, self.deviation = (np.full(3, values, np.float32) / unit for values in (mean, deviation))

    @property
    def tile_shape(self) -> tuple[int, ...]:
        return self.size, self.size, 3

    @property
    def marker_id(self) -> int:
        """The marker's token, by the config. A tokenizer's own id for it comes first."""
        return self.token_id

    @abstractmethod
    def cut(self, image: Image.Image) -> TiledImage:
        """Cuts an upright RGB image into tiles."""

    def _squares(self, image: Image.Image) -> list[np.ndarray]:
        """Cuts an image whose sides are whole numbers of tiles, row by row."""
        corners = [(x, y) for y in range(0, image.height, self.size) for x in range(0, image.width, self.size)]
        return [np.asarray(image.crop((x, y, x + self.size, y + self.size))) for x, y in corners]

    def _grid(self, first_tile: int, rows: int, columns: int) -> np.ndarray:
        """The features of these tiles, arranged as they lie in the image."""
        features = np.arange(rows * columns * self.tile_features) + first_tile * self.tile_features
        return features.reshape(rows, columns, self.side, self.side).swapaxes(1, 2).reshape(rows * self.side, -1)


class WholeImage(Tiling):
    """The tiling of an encoder that takes images of any shape. Each square of pixels gives one feature.

    A tile is a fixed number of these squares, in reading order, so an image is padded to a whole number of tiles.
    """

    encodes_whole = True

    def __init__(
        self, processor: StoredConfig, token_id: int, square: int, mean_std: tuple[tuple[float, ...], ...]
    ) -> None:
        super().__init__(processor, token_id, _TILE_SQUARES * square, _TILE_SQUARES, mean_std)
        processor.require("do_resize", True)
        self.square = square

    @property
    def tile_shape(self) -> tuple[int, ...]:
        return self.tile_features, self.square, self.square, 3

    @abstractmethod
    def grid_for(self, width: int, height: int) -> tuple[int, int]:
        """The rows and columns of squares that an image is resized to."""

    def cut(self, image: Image.Image) -> TiledImage:
        rows, columns = self.grid_for(*image.size)
        count = rows * columns
        if count > (most := self.max_tiles * self.tile_features):
            raise ValueError(f"its shape of {image.width} x {image.height} would take {count:,} tokens, over {most:,}")
        pixels = np.asarray(image.resize((columns * self.square, rows * self.square), self.resample))
        tiles = np.zeros((cdiv(count, self.tile_features), *self.tile_shape), np.uint8)
        squares = pixels.reshape(rows, self.square, columns, self.square, 3).swapaxes(1, 2)
        tiles.reshape(-1, *self.tile_shape[1:])[:count] = squares.reshape(count, *self.tile_shape[1:])
        return TiledImage(list(tiles), np.arange(count), grid=(rows, columns))


def lines(grid: np.ndarray, separator: int) -> np.ndarray:
    """Flattens a grid of features row by row, and ends each row with that separator."""
    return np.pad(grid, ((0, 0), (0, 1)), constant_values=~separator).ravel()


def centred(image: Image.Image, size: tuple[int, int], colour: tuple[int, ...]) -> Image.Image:
    """Pads the image to this size. An odd pixel goes at the right or the bottom."""
    canvas = Image.new("RGB", size, colour)
    canvas.paste(image, ((size[0] - image.width) // 2, (size[1] - image.height) // 2))
    return canvas
