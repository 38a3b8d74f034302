"""The size of the network's input, and padding an image to it."""

from collections.abc import Sequence

import numpy as np

from models.checkpoints.info import ModelInfo
from utils.core.types import Array, Size
from utils.transforms.image import create_canvas, paste_image, round_up


def parse_imgsz(imgsz: Sequence[int] | None, info: ModelInfo) -> Size:
    """Return the (width, height) for --imgsz, which is one size or a height and a width. None takes the model's."""
    sizes = imgsz or [info.imgsz]
    return round_up_size((sizes[-1], sizes[0]), info.stride)


def round_up_size(size: Size, stride: int) -> Size:
    """Return the smallest (width, height) that holds `size` and is a multiple of `stride`."""
    return round_up(size[0], stride), round_up(size[1], stride)


def letterbox_image(pixels: Array, canvas_size: Size, offset: tuple[int, int] = (0, 0)) -> Array:
    """Return (height, width, channels) uint8 `pixels` on a gray canvas, with their top left corner at (x, y) `offset`.

    The image is not resized: readers resize while they decode. If it fills the canvas, it may not be copied either.
    """
    if pixels.shape[1::-1] == canvas_size and offset == (0, 0):
        return np.require(pixels, requirements=["C_CONTIGUOUS", "WRITEABLE"])  # as torch.from_numpy needs them
    canvas = create_canvas(canvas_size, pixels.shape[2])
    paste_image(canvas, pixels, *offset)
    return canvas
