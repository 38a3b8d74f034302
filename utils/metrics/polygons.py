"""The overlap of rotated detections with labeled quadrilaterals, which need not be rectangles or convex."""

import numpy as np

from utils.core.types import Array
from utils.ops.neighbors import find_overlapping_pairs
from utils.structures.boxes import MIN_AREA, BaseBoxes, Boxes
from utils.structures.rotated_boxes import RotatedBoxes

PAIRS_PER_BLOCK = 1 << 14  # a block's temporary arrays fit in a CPU's cache
CORNER_ORDERS = np.array([(0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2)])  # every outline through four points
ROUNDING_TOLERANCE = 1e-9


def find_polygon_pairs(
    boxes: RotatedBoxes,
    box_groups: Array,
    corners: Array,
    corner_groups: Array,
    min_overlap: float,
    use_ioa: bool = False,
) -> tuple[Array, Array, Array]:
    """Like `find_overlapping_pairs`, for rotated `boxes` and the quadrilaterals with (n, 4, 2) `corners`.

    The overlap is the exact IoU; with `use_ioa`, it is the fraction of the box inside the quadrilateral.
    """
    boxes, corners = boxes.to_float64(), _uncross_quadrilaterals(corners.astype(np.float64))
    box_indices, polygon_indices, shared_bounds = _find_meeting_bounds(boxes, box_groups, corners, corner_groups)
    box_areas, polygon_areas = boxes.areas[box_indices], _compute_areas(corners)[polygon_indices]

    def compute_overlaps(intersections: Array) -> Array:
        divisors = box_areas if use_ioa else box_areas + polygon_areas - intersections
        return intersections / np.maximum(divisors, MIN_AREA)

    # An intersection exceeds neither shape nor that of their bounding boxes, which rules out most pairs cheaply.
    max_overlaps = compute_overlaps(np.minimum.reduce([shared_bounds, box_areas, polygon_areas]))
    candidates = np.flatnonzero(max_overlaps >= min_overlap - ROUNDING_TOLERANCE)
    intersections = np.zeros(len(box_indices))
    for start in range(0, len(candidates), PAIRS_PER_BLOCK):
        block = candidates[start : start + PAIRS_PER_BLOCK]
        intersections[block] = boxes[box_indices[block]].compute_polygon_intersection(corners[polygon_indices[block]])
    overlaps = compute_overlaps(intersections)
    is_kept = (overlaps >= min_overlap) & (overlaps > 0)
    return box_indices[is_kept], polygon_indices[is_kept], overlaps[is_kept]


def _find_meeting_bounds(
    boxes: BaseBoxes, box_groups: Array, corners: Array, corner_groups: Array
) -> tuple[Array, Array, Array]:
    """Return the indices of the pairs whose horizontal bounding boxes meet, and the area that those share."""
    box_bounds, polygon_bounds = boxes.bounding_boxes, Boxes.from_corners(corners)
    polygon_indices, box_indices, _ = find_overlapping_pairs(polygon_bounds, corner_groups, box_bounds, box_groups, 0)
    return box_indices, polygon_indices, box_bounds[box_indices].compute_intersection(polygon_bounds[polygon_indices])


def _compute_cross_products(first: Array, second: Array) -> Array:
    return first[..., 0] * second[..., 1] - first[..., 1] * second[..., 0]


def _compute_areas(corners: Array) -> Array:
    """Return the area of each (..., 4, 2) simple quadrilateral: half the cross product of its diagonals."""
    diagonals = corners[..., 2:, :] - corners[..., :2, :]
    return np.abs(_compute_cross_products(diagonals[..., 0, :], diagonals[..., 1, :])) / 2


def _uncross_quadrilaterals(corners: Array) -> Array:
    """Reorder the (n, 4, 2) `corners` of each outline that crosses itself, as corners listed in a Z do."""
    edges = np.roll(corners, -1, 1) - corners
    turn_signs = np.sign(_compute_cross_products(edges, np.roll(edges, -1, 1)))
    # A convex outline turns one way at four corners, a concave one at three, and a crossed one at two.
    is_crossed = ((turn_signs > 0).sum(1) == 2) & ((turn_signs < 0).sum(1) == 2)
    order_indices = np.where(is_crossed, _compute_areas(corners[:, CORNER_ORDERS]).argmax(1), 0)
    return np.take_along_axis(corners, CORNER_ORDERS[order_indices, :, None], 1)
