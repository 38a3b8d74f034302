"""What augmentation does to labels. It uses only corners and the `BaseBoxes` interface, so it serves every box type.

So that one call serves a whole batch, a size, a matrix or a factor is either one value, or one for each label.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from utils.core.types import Array, Size
from utils.ops.neighbors import find_overlapping_pairs
from utils.structures.boxes import BaseBoxes, Boxes
from utils.structures.labels import Labels
from utils.transforms.matrices import build_flip

# A box that clipping leaves thinner than either limit is a sliver, and is dropped.
MIN_FRAGMENT_SIZE = 2  # network pixels
MAX_FRAGMENT_ASPECT_RATIO = 100
MIN_VISIBLE_FRACTION = 0.1
MAX_OCCLUDED_FRACTION = 0.3  # of a box, by a pasted copy


def clip_labels(labels: Labels, size: ArrayLike) -> Labels:
    """Clip the boxes to an image of width and height `size`. The corners stay whole."""
    bottom_right = np.reshape(size, (-1, 2))
    return labels.with_boxes(labels.boxes.clip(Boxes.from_extents(np.zeros_like(bottom_right), bottom_right)))


def move_labels(labels: Labels, matrix: Array) -> Labels:
    """Apply a 3 x 3 `matrix` to the corners, and put a box around each box's transformed corners."""
    boxes = labels.boxes.from_corners(_transform_corners(labels.boxes.corners, matrix)[0])
    return replace(labels, boxes=boxes, corners=_transform_corners(labels.corners, matrix)[0])


def _transform_corners(corners: Array, matrix: Array) -> tuple[Array, Array]:
    """Return (n, 4, 2) `corners` after `matrix`, and their (n, 4) depths, which are 0 at a perspective's horizon."""
    homogeneous = corners @ matrix[..., :2].swapaxes(-1, -2) + matrix[..., None, :, 2]
    return homogeneous[..., :2] / homogeneous[..., 2:], homogeneous[..., 2]


def _can_tighten(labels: Labels) -> bool:
    """A rotated box turns with its object, so only a horizontal one becomes looser than its outline."""
    return isinstance(labels.boxes, Boxes) and bool(labels.has_outline.any())


def transform_labels(labels: Labels, matrix: Array) -> Labels:
    """Apply a 3 x 3 `matrix`, and shrink each outlined object's horizontal box to its transformed outline.

    Neither bound suffices alone: the box around a rotated box is loose, and an outline continues beyond the edge of
    the image or crop that clipped its box. The object lies inside both.
    """
    transformed = move_labels(labels, matrix)
    if not _can_tighten(labels):
        return transformed
    # An outline that crosses the horizon of a perspective transform has no finite bound.
    is_bounded = labels.has_outline & (_transform_corners(labels.corners, matrix)[1] > 0).all(1)
    tight_boxes = transformed.boxes.clip(Boxes.from_corners(transformed.corners))
    return transformed.with_boxes(tight_boxes.select_where(is_bounded, transformed.boxes))


def warp_labels(
    labels: Labels, canvas_sizes: Array, matrices: Array, scale_factors: Array, frame_size: Size
) -> tuple[Labels, Array]:
    """Map `labels` from their canvases to a frame, clip them to both, and drop those of which too little remains.

    Args:
        labels: In canvas pixels. They may extend beyond the canvas.
        canvas_sizes: (n, 2) the width and height of each label's canvas.
        matrices: (n, 3, 3), from canvas pixels to frame pixels.
        scale_factors: (n,) the scaling that each matrix contains.

    Returns:
        The labels that remain, and their indices in `labels`.
    """
    # Most labels of a mosaic are outside the frame, and dropping them first saves most of the time.
    indices = np.flatnonzero(~_is_outside_frame(labels.boxes, matrices, frame_size))
    labels, matrices, scale_factors = labels[indices], matrices[indices], scale_factors[indices]
    on_canvas = clip_labels(labels, canvas_sizes[indices])
    warped = transform_labels(on_canvas, matrices)
    visible = clip_labels(warped, frame_size)
    # Rotation enlarges a horizontal box, even an empty one, so the reference sizes are only scaled.
    whole_sizes = labels.boxes.sizes * scale_factors[:, None]
    canvas_areas = on_canvas.boxes.areas * scale_factors**2
    if _can_tighten(labels):  # rotation can shrink these boxes, which must not count as a loss of visible area
        whole_sizes = np.where(labels.has_outline[:, None], transform_labels(labels, matrices).boxes.sizes, whole_sizes)
        canvas_areas = np.where(labels.has_outline, np.minimum(canvas_areas, warped.boxes.areas), canvas_areas)
    is_kept = _is_sufficiently_visible(visible.boxes, canvas_areas, whole_sizes)
    return visible[is_kept], indices[is_kept]


def _is_outside_frame(boxes: BaseBoxes, matrices: Array, frame_size: Size) -> Array:
    """Return the (n,) mask of the `boxes` whose transformed corners all lie beyond one side of the frame."""
    corners, depths = _transform_corners(boxes.corners, matrices)
    corners = np.ascontiguousarray(corners.T)  # (2, 4, n): NumPy reduces a short inner axis slowly
    is_beyond_side = (corners.max(1) <= 0) | (corners.min(1) >= np.array(frame_size)[:, None])
    return is_beyond_side.any(0) & (depths > 0).all(1)


def _is_sufficiently_visible(visible_boxes: BaseBoxes, canvas_areas: Array, whole_sizes: Array) -> Array:
    """Return the (n,) mask of the labels to keep. All arguments are in frame pixels.

    Args:
        visible_boxes: Each box's part inside the frame.
        canvas_areas: (n,) area of its part inside the canvas.
        whole_sizes: (n, 2) of the unclipped box. They distinguish a thin object, which is kept, from a sliver of a
            larger one.
    """
    visible_areas = np.minimum(visible_boxes.areas, canvas_areas)
    is_thin_object = _is_thin(whole_sizes) & (visible_areas > MIN_VISIBLE_FRACTION * whole_sizes.prod(1))
    return is_thin_object | (~_is_thin(visible_boxes.sizes) & (visible_areas > MIN_VISIBLE_FRACTION * canvas_areas))


def _is_thin(sizes: Array) -> Array:
    short_sizes, long_sizes = np.minimum(*sizes.T), np.maximum(*sizes.T)
    return (short_sizes <= MIN_FRAGMENT_SIZE) | (long_sizes >= MAX_FRAGMENT_ASPECT_RATIO * short_sizes)


def plan_copy_paste(
    labels: Labels, is_selected: Array, canvas_indices: Array, canvas_size: Size
) -> tuple[Array, Labels]:
    """Mirror each outlined object of the (n,) mask `is_selected`, unless its copy would occlude a label of its canvas.

    Returns:
        The (m,) indices of the labels to copy, and the m labels of the copies, in canvas pixels.
    """
    on_canvas = clip_labels(labels, canvas_size)
    source_indices = np.flatnonzero(is_selected & labels.has_outline)
    copies = move_labels(on_canvas[source_indices], build_flip(canvas_size, horizontal=True, vertical=False))
    _, occluding_indices, _ = find_overlapping_pairs(
        on_canvas.boxes,
        canvas_indices,
        copies.boxes,
        canvas_indices[source_indices],
        MAX_OCCLUDED_FRACTION,
        BaseBoxes.compute_ioa,
    )
    kept_indices = np.delete(np.arange(len(copies)), occluding_indices)
    return source_indices[kept_indices], copies[kept_indices]
