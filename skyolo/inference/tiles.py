"""One tile of an input: reading its pixels, and mapping its detections back to source pixels."""

from dataclasses import dataclass

import numpy as np

from skyolo.inference.letterbox import letterbox_image
from skyolo.inference.tiling import TilePlan, TilePlanner
from utils.core.errors import SkyoloError
from utils.core.types import Array, Scale
from utils.ops.tile_merge import filter_to_core
from utils.structures.boxes import Boxes
from utils.structures.instances import Instances
from utils.transforms.image import get_window_size

NO_DETECTIONS = Instances.create_empty()
UNIFORMITY_SAMPLE_STEP = 16  # pixels


@dataclass(frozen=True, eq=False)
class Tile:
    """Tile `index` of `plan`. Each stage of the pipeline returns a new one, with what that stage computed."""

    plan: TilePlan
    index: int
    pixels: Array | None = None
    """The network's (height, width, channels) uint8 input, between reading and running; None if there is none."""
    scale: Scale = (1.0, 1.0)
    offset: tuple[float, float] = (0.0, 0.0)
    """A point (x, y) in source pixels is at point * scale + offset in `pixels`."""
    detections: Instances = NO_DETECTIONS
    """In source pixels."""
    error: SkyoloError | None = None
    """Set if this tile could not be read, or was skipped because its input had failed."""

    @property
    def is_first(self) -> bool:
        return self.index == self.plan.tile_indices[0]

    @property
    def is_last(self) -> bool:
        return self.index == self.plan.tile_indices[-1]

    def map_to_source(self, detections: Instances) -> Instances:
        """Convert `detections` from network to source pixels, and keep those that this tile is responsible for."""
        if not len(detections):
            return detections
        grid = self.plan.grid
        boxes = detections.boxes.translate(np.negative(self.offset)).scale(np.divide(1, self.scale))
        boxes = boxes.clip(Boxes(grid[self.index]))
        detections, is_visible = detections.with_boxes(boxes), boxes.areas > 0
        if not is_visible.all():
            detections = detections[is_visible]
        return filter_to_core(detections, grid, self.index, self.plan.scale) if len(grid) > 1 else detections


def read_tile(planner: TilePlanner, plan: TilePlan, index: int) -> Tile:
    """Read, resize and pad tile `index` of `plan`. An absent or uniform tile gets no pixels.

    Raises:
        SkyoloError: If the input cannot be decoded.
    """
    window = plan.grid[index]
    if plan.is_tiled and plan.reader.is_window_absent(window):
        return Tile(plan, index)
    layout = planner.compute_layout(plan, index)
    pixels = plan.reader.read(window, layout.size, always_average=layout.always_average)
    if _is_uniform(pixels):
        return Tile(plan, index)
    left, top, _, _ = window
    width, height = get_window_size(window)
    x_scale, y_scale = layout.size[0] / width, layout.size[1] / height
    return Tile(
        plan,
        index,
        pixels=letterbox_image(pixels, layout.canvas_size, layout.offset),
        scale=(x_scale, y_scale),
        offset=(layout.offset[0] - x_scale * left, layout.offset[1] - y_scale * top),
    )


def _is_uniform(pixels: Array) -> bool:
    sample = pixels[::UNIFORMITY_SAMPLE_STEP, ::UNIFORMITY_SAMPLE_STEP]  # rejects most tiles at a fraction of the cost
    return bool((sample == pixels[0, 0]).all() and (pixels == pixels[0, 0]).all())
