"""Merging the detections of overlapping tiles into one box for each object.

1. A tile reports only boxes that are centered in its core, where no other tile has more context.
2. A box that touches a cut edge is a fragment. It is linked to the box of a neighboring tile that agrees with it in the
   area that both tiles cover; a rotated one, to the box with which it forms a rectangle.
3. Of linked boxes, a whole one is kept; fragments with no whole box are united.
4. What two tiles both reported, near the border of their cores, goes through NMS.
"""

from collections.abc import Mapping

import numpy as np

from utils.core.types import Array, Scale
from utils.ops.neighbors import find_overlapping_pairs
from utils.ops.nms import batched_nms
from utils.ops.tile_grid import TileGrid
from utils.structures.boxes import BaseBoxes, Boxes
from utils.structures.instances import Instances
from utils.structures.rotated_boxes import RotatedBoxes

# How far two tiles' estimates of one edge differ: network pixels, plus a fraction of the box's size.
JITTER_PIXELS, JITTER_FRACTION = 3.0, 0.04
MIN_LINK_IOU = 0.5
# For rotated boxes. Two boxes side by side each fill half of their union, so the minimum is well above that.
MIN_LINK_FILL = 0.65
SLIVER_AREA = 36.0  # square network pixels, added to both areas of a fill so that the tip of a corner need not be exact
MIN_DIAGONAL_OVERLAP = 1.0  # network pixels on each side
MIN_WHOLE_FRACTION = 0.75  # of the linked boxes' union; a smaller box is a fragment that stopped short of the cut


def _compute_jitter(boxes: BaseBoxes, scale: float | Scale) -> Array:
    """Return the (n, 2) tolerance of each box's x and y, in source pixels."""
    return np.divide(JITTER_PIXELS, scale) + JITTER_FRACTION * boxes.sizes


def filter_to_core(detections: Instances, grid: TileGrid, tile_index: int, scale: float | Scale) -> Instances:
    """Return those of one tile's `detections`, in source pixels, that are centered in its core."""
    boxes, core = detections.boxes.bounding_boxes, grid.cores[[tile_index]]
    centers, jitter = boxes.centers, _compute_jitter(boxes, scale)
    return detections[((centers >= core.top_left - jitter) & (centers < core.bottom_right + jitter)).all(1)]


def merge_tiles(
    detections_by_tile: Mapping[int, Instances],
    grid: TileGrid,
    scale: float | Scale,
    iou_threshold: float,
    agnostic: bool = False,
) -> Instances:
    """Return one detection for each object, best first, from each tile's `filter_to_core` detections."""
    parts = dict(sorted(detections_by_tile.items()))
    detections = Instances.concatenate(list(parts.values()))
    tile_indices = np.repeat(list(parts), [len(part) for part in parts.values()]).astype(np.int64)
    groups = np.zeros_like(detections.class_ids) if agnostic else detections.class_ids

    # Cut sides are extended just past their edge, so that fragments meet even with no overlap.
    windows = grid.windows[tile_indices]
    expanded_windows = windows.expand(np.divide(JITTER_PIXELS, scale))
    bounds = detections.boxes.bounding_boxes
    is_start_cut, is_end_cut = _find_cut_sides(bounds, grid, tile_indices, scale)
    extended_bounds = Boxes.from_extents(
        np.where(is_start_cut, expanded_windows.top_left, bounds.top_left),
        np.where(is_end_cut, expanded_windows.bottom_right, bounds.bottom_right),
    )
    is_fragment = (is_start_cut | is_end_cut).any(1)
    first, second = _find_link_candidates(extended_bounds, is_fragment, groups, tile_indices)
    if isinstance(detections.boxes, RotatedBoxes):
        agreements, minimum = _compute_fills(detections.boxes, windows, first, second, scale), MIN_LINK_FILL
    else:
        common_areas = expanded_windows[first].clip(expanded_windows[second])
        first_parts, second_parts = (
            _extend_boxes(detections.boxes[indices], extended_bounds[indices].clip(common_areas), scale)
            for indices in (first, second)
        )
        agreements, minimum = first_parts.compute_iou(second_parts), MIN_LINK_IOU
    links = _select_links(first, second, agreements, minimum, tile_indices)
    component_ids = _label_components(len(detections), *links)
    merged, source_indices, is_complete = _unite_linked(detections, component_ids, ~is_fragment)
    kept = batched_nms(merged.boxes, merged.scores + is_complete, groups[source_indices], iou_threshold)
    return merged[kept].sort_by_score()


def _find_cut_sides(boxes: Boxes, grid: TileGrid, tile_indices: Array, scale: float | Scale) -> tuple[Array, Array]:
    """Return (n, 2) masks: whether each box's left and top, and its right and bottom, touch a cut edge of its tile."""
    windows, cores, jitter = grid.windows[tile_indices], grid.cores[tile_indices], _compute_jitter(boxes, scale)
    # A core is infinite towards the image's own border, which cuts nothing.
    is_start_cut = np.isfinite(cores.top_left) & (boxes.top_left - windows.top_left <= jitter)
    is_end_cut = np.isfinite(cores.bottom_right) & (windows.bottom_right - boxes.bottom_right <= jitter)
    return is_start_cut, is_end_cut


def _find_link_candidates(bounds: Boxes, is_fragment: Array, groups: Array, tile_indices: Array) -> tuple[Array, Array]:
    """Return each index pair of overlapping `bounds` from one group and two tiles, with a fragment in the pair."""
    fragments = np.flatnonzero(is_fragment)
    first, second, _ = find_overlapping_pairs(bounds[fragments], groups[fragments], bounds, groups, 0.0)
    first = fragments[first]
    is_distinct_pair = (tile_indices[first] != tile_indices[second]) & (~is_fragment[second] | (first < second))
    return first[is_distinct_pair], second[is_distinct_pair]


def _extend_boxes(boxes: BaseBoxes, bounds: Boxes, scale: float | Scale) -> BaseBoxes:
    """Return the part of each box inside `bounds`, after growing it by enough to reach past its cut edges."""
    return boxes.expand(2 * _compute_jitter(boxes, scale)).clip(bounds)


def _compute_fills(boxes: RotatedBoxes, windows: Boxes, first: Array, second: Array, scale: float | Scale) -> Array:
    """Return, for each index pair, the smaller fraction of their union that either box fills within its own tile.

    Two parts of one rectangle fill it on both sides of the cut, at any angle. Their overlap with each other says
    little, because a cut at a shallow angle moves far along the object for each pixel of error.
    """
    source_pixel_size = 1 / np.mean(scale)
    # Most of a union may lie outside two tiles that share only a corner, so there the boxes must really overlap.
    is_diagonal = (windows[first].top_left != windows[second].top_left).all(1, keepdims=True)
    margins = np.where(is_diagonal, -MIN_DIAGONAL_OVERLAP, JITTER_PIXELS) * source_pixel_size
    are_touching = boxes[first].expand(margins).compute_intersection(boxes[second].expand(margins)) > 0
    members = np.concatenate([first[are_touching], second[are_touching]])
    unions = boxes[members].unite_groups(np.tile(np.arange(len(members) // 2), 2))
    areas = np.stack([each.compute_intersection(windows[members]) for each in (boxes[members], unions)])
    areas += SLIVER_AREA * source_pixel_size**2
    fills = np.zeros(len(first))
    fills[are_touching] = (areas.min(0) / areas.max(0)).reshape(2, -1).min(0)
    return fills


def _select_links(
    first: Array, second: Array, agreements: Array, minimum: float, tile_indices: Array
) -> tuple[Array, Array]:
    """Return the index pairs whose boxes are each other's best match in the other's tile, and agree above `minimum`."""
    order = np.argsort(-agreements, kind="stable")[: np.count_nonzero(agreements > minimum)]
    first, second = first[order], second[order]
    # A box takes one partner from each tile: that of the first pair, in this order, with that box and that tile.
    box_and_tile_keys = np.stack([first << 32 | tile_indices[second], second << 32 | tile_indices[first]], 1)
    is_best = np.zeros(box_and_tile_keys.size, bool)
    is_best[np.unique(box_and_tile_keys, return_index=True)[1]] = True
    is_mutual = is_best.reshape(-1, 2).all(1)
    return first[is_mutual], second[is_mutual]


def _label_components(count: int, first: Array, second: Array) -> Array:
    """For each of `count` boxes, return the lowest index that the links from `first` to `second` lead to."""
    # SciPy's connected_components is slower on so few links, and takes a quarter of a second to import.
    component_ids = np.arange(count)
    while (component_ids[first] != component_ids[second]).any():
        np.minimum.at(component_ids, first, component_ids[second])
        np.minimum.at(component_ids, second, component_ids[first])
        component_ids = component_ids[component_ids]
    return component_ids


def _unite_linked(detections: Instances, component_ids: Array, is_uncut: Array) -> tuple[Instances, Array, Array]:
    """Return one detection for each component, the index that its score comes from, and whether it is complete."""
    unions = detections.boxes.unite_groups(component_ids)
    is_whole = is_uncut & (unions.compute_ioa(detections.boxes) >= MIN_WHOLE_FRACTION)
    order = np.lexsort((-detections.scores, ~is_whole, component_ids))
    _, starts, member_counts = np.unique(component_ids[order], return_index=True, return_counts=True)
    best_indices = order[starts]
    best, is_best_whole = detections[best_indices], is_whole[best_indices]
    merged = best.with_boxes(best.boxes.select_where(is_best_whole, unions[best_indices]))
    return merged, best_indices, is_best_whole | (member_counts > 1)
