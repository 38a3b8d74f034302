"""A training sample as numbers: which images it shows, where, and in which colors. It holds no pixels.

The images are placed on a canvas, which a matrix maps to the network's input. The canvas is only a coordinate frame: a
kernel need not allocate it. In every frame, pixel i spans i to i + 1.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from utils.core.types import Array, Size, Window

MOSAIC_IMAGE_COUNT = 4


class Placement(NamedTuple):
    """One image of an `ImageCache`, unscaled, on a canvas."""

    image_index: int
    window: Window
    """The image's left, top, right and bottom in canvas pixels. It may extend beyond the canvas, which cuts it."""


@dataclass(frozen=True, eq=False)
class WarpSpec:
    """One canvas, and its mapping to the network's input."""

    canvas_size: Size
    placements: list[Placement]
    """One image; or a mosaic's top left, top right, bottom left and bottom right images, which meet at one point."""
    copied_outlines: Array
    """(n, 4, 2) quadrilaterals in canvas pixels. Copy-paste mirrors their content about the vertical center line."""
    matrix: Array
    """3 x 3, from canvas pixels to network pixels."""


class ColorGains(NamedTuple):
    """A change of color in HSV space."""

    hue: float
    """The rotation, in half circles."""
    saturation: float
    value: float


@dataclass(frozen=True, eq=False)
class AugmentationParams:
    """Everything that `render_batch` needs to draw one sample from an `ImageCache`."""

    warps: list[WarpSpec]
    """One, or the two that mixup blends."""
    mixup_weight: float
    """The second warp's weight in the blend, in 0-1; 0 without mixup."""
    color_gains: ColorGains


def list_image_indices(batch_params: Iterable[AugmentationParams]) -> list[int]:
    """Return the index of each image that the samples show, once, in ascending order."""
    warps = (warp for params in batch_params for warp in params.warps)
    return sorted({placement.image_index for warp in warps for placement in warp.placements})
