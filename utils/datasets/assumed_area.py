"""Estimating the labeled area of a raster from its labels alone.

It is the morphological closing of the labels: the ground between labels that are about as far apart as their
neighbors, and a margin around them.
"""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from utils.core.errors import import_optional
from utils.core.types import Array, Size
from utils.datasets.areas import clip_geometry
from utils.datasets.map_shapes import round_geometry
from utils.structures.boxes import Boxes

NEIGHBOR_RANK = 4  # a label's spacing is the distance to its fourth nearest neighbor
# The margin is half of the median spacing: the labeled ground ends about that far beyond the outermost objects. The
# closing radius follows the labels that lie apart, so that it spans the gaps between clusters. Among objects at random
# positions, an empty circle of that radius occurs about once in 200,000 objects.
SPACING_PERCENTILES, SPACING_FACTORS = (50, 90), (0.5, 1.5)
MAX_SPACING = 25  # in object sizes; a few labels far apart say nothing about the ground between them
DEFAULT_SPACINGS = (4, 4)  # in object sizes, where labels are too few to measure them
CELLS_PER_MARGIN, MAX_GRID_SIZE = 4, 4096


def estimate_labeled_areas(boxes_by_raster: Sequence[Boxes], sizes: Sequence[Size]) -> list[Any]:
    """Return, for each raster of `sizes`, a MultiPolygon around its boxes, in its pixels."""
    all_spacings = [_measure_spacings(boxes) for boxes in boxes_by_raster]
    typical_spacings = np.median(
        [spacings for spacings in all_spacings if spacings] or [list(DEFAULT_SPACINGS)], 0
    ).tolist()
    areas = []
    for boxes, size, spacings in zip(boxes_by_raster, sizes, all_spacings, strict=True):
        if len(boxes):
            margin, radius = np.multiply(spacings or typical_spacings, SPACING_FACTORS) * _measure_object_size(boxes)
            areas.append(_close_gaps(boxes, size, margin, radius))
        else:
            areas.append(import_optional("shapely", "gis").MultiPolygon())
    return areas


def _measure_object_size(boxes: Boxes) -> float:
    return float(np.median(boxes.sizes.max(1)))


def _measure_spacings(boxes: Boxes) -> list[float] | None:
    """Return the SPACING_PERCENTILES of the spacing of `boxes`, in object sizes; None if they are too few."""
    from scipy.spatial import KDTree

    if len(boxes) <= NEIGHBOR_RANK:
        return None
    distances, _ = KDTree(boxes.centers).query(boxes.centers, [NEIGHBOR_RANK + 1])  # the nearest is the box itself
    return (np.percentile(distances, SPACING_PERCENTILES) / _measure_object_size(boxes)).clip(1, MAX_SPACING).tolist()


def _close_gaps(boxes: Boxes, size: Size, margin: float, radius: float) -> Any:
    """Return the closing of `boxes` by `radius`, widened by `margin`; both are in pixels. It uses a grid of cells."""
    from rasterio.features import shapes

    shapely = import_optional("shapely", "gis")
    cell_size = math.ceil(max(margin / CELLS_PER_MARGIN, max(size) / MAX_GRID_SIZE))
    is_free = np.ones((math.ceil(size[1] / cell_size), math.ceil(size[0] / cell_size)), np.uint8)
    for x0, y0, x1, y1 in (boxes.array.clip(0) // cell_size).astype(int).tolist():
        is_free[y0 : y1 + 1, x0 : x1 + 1] = 0
    margin_cells = max(margin / cell_size, 2)  # simplifying the outline moves it by up to one cell
    radius_cells = max(radius / cell_size, margin_cells)
    is_near_label = _compute_distances(is_free) <= radius_cells
    is_labeled = _compute_distances(is_near_label.view(np.uint8)) > radius_cells - margin_cells
    if is_labeled.all():
        return shapely.MultiPolygon([shapely.box(0, 0, *size)])
    # A border of copies keeps the simplified outline from cutting into the raster's own edges.
    border = 2
    mask = np.pad(is_labeled, border, "edge")
    polygons = [shapely.geometry.shape(polygon) for polygon, _ in shapes(mask.view(np.uint8), mask)]
    outline = shapely.transform(shapely.MultiPolygon(polygons).simplify(1), lambda cells: (cells - border) * cell_size)
    return round_geometry(clip_geometry(outline, (0, 0, *size)))


def _compute_distances(mask: Array) -> Array:
    """Return each cell's distance to the nearest zero of the uint8 `mask`, in cells."""
    if mask.all():
        return np.full(mask.shape, np.inf, np.float32)
    return cv2.distanceTransform(mask, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
