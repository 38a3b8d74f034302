"""Cutting large scenes into training crops."""

from dataclasses import replace

import numpy as np

from utils.core.types import Array, Window
from utils.datasets.samples import Sample
from utils.io.files import compute_digest
from utils.ops.neighbors import find_overlapping_pairs
from utils.ops.tile_grid import plan_grid
from utils.structures.boxes import BaseBoxes, Boxes
from utils.structures.labels import Labels
from utils.transforms.image import get_window_size

OVERLAP_FRACTION = 0.2
MIN_VISIBLE_FRACTION = 0.3
"""A cut object keeps its label if the crop holds this fraction of the most that a crop could hold of it."""
EMPTY_CROP_FRACTION = 0.1


def cut_crops(scene: Sample, crop_size: int, keeps_long_objects: bool = True) -> list[Sample]:
    """Return overlapping crops of `crop_size` source pixels: all that contain an object, and a tenth of the others.

    A crop's labels are in its own pixels. Their boxes are clipped to it, and their corners are not.
    Without `keeps_long_objects`, a thin object that is much longer than a crop is in none, as in format version 1.
    """
    if max(scene.size) <= crop_size:
        return [scene]
    grid = plan_grid(scene.size, (crop_size, crop_size), round(crop_size * OVERLAP_FRACTION), even=True)
    boxes = scene.labels.boxes
    compute_overlap = _compute_visible_fraction if keeps_long_objects else _compute_fraction_of_smaller
    crop_indices, label_indices, _ = find_overlapping_pairs(
        grid.windows, np.zeros(len(grid), int), boxes, np.zeros(len(boxes), int), MIN_VISIBLE_FRACTION, compute_overlap
    )
    order = np.lexsort((label_indices, crop_indices))
    group_starts = crop_indices[order].searchsorted(np.arange(1, len(grid)))
    crops = []
    for crop_index, crop_label_indices in enumerate(np.split(label_indices[order], group_starts)):
        window = grid[crop_index]
        if len(crop_label_indices) or _keeps_empty_crop(scene, window):
            crop = crop_sample(scene, window, scene.labels[crop_label_indices])
            if not (crop.labeled_area and crop.labeled_area.is_empty):
                crops.append(crop)
    return crops


def crop_sample(scene: Sample, window: Window, labels: Labels) -> Sample:
    """Return `window` of a whole image as a sample with `labels`, which are given in the image's pixels."""
    labels = labels.with_boxes(labels.boxes.clip(Boxes(window))).translate(np.negative(window[:2]))
    labeled_area = scene.labeled_area.crop_to_window(window) if scene.labeled_area else None
    return replace(scene, size=get_window_size(window), labels=labels, window=window, labeled_area=labeled_area)


def _keeps_empty_crop(scene: Sample, window: Window) -> bool:
    """Decide by a digest instead of a random number, so that every run and rank keeps the same crops."""
    uniform_value = int(compute_digest(scene.path.name, window)[:8], 16) / 16**8
    return uniform_value < EMPTY_CROP_FRACTION


def _compute_visible_fraction(windows: BaseBoxes, boxes: BaseBoxes) -> Array:
    """Return each box's area in its window, as a fraction of the most that any position of the window could show."""
    return windows.compute_intersection(boxes) / np.minimum(windows.sizes, boxes.sizes).prod(1)


def _compute_fraction_of_smaller(windows: BaseBoxes, boxes: BaseBoxes) -> Array:
    return windows.compute_intersection(boxes) / np.minimum(windows.areas, boxes.areas)
