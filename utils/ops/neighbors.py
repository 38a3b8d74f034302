"""Finding the pairs of boxes that overlap, without comparing every box with every other.

shapely's STRtree finds the same pairs, but takes over twice as long on scenes and datasets, and knows no groups.
"""

from collections.abc import Callable, Iterator

import numpy as np

from utils.core.types import Array
from utils.structures.boxes import BaseBoxes, Boxes

Overlap = Callable[[BaseBoxes, BaseBoxes], Array]
"""Scores two sets of boxes pair by pair, from 0 to 1. It must be 0 where their bounding boxes do not meet."""

MAX_DENSE_PAIRS = 10_000
PAIRS_PER_BLOCK = 1 << 20
AXIS_BITS = 20  # a sort key holds the group, then the row and the column in this many bits each
MAX_CELL_INDEX = (1 << AXIS_BITS - 1) + 1


def find_overlapping_pairs(
    first: BaseBoxes,
    first_groups: Array,
    second: BaseBoxes,
    second_groups: Array,
    min_overlap: float,
    overlap: Overlap = BaseBoxes.compute_iou,
    is_self_join: bool = False,
) -> tuple[Array, Array, Array]:
    """Return the indices into `first` and `second`, and the overlap, of each pair in one group that overlaps.

    A pair counts if its overlap is positive and at least `min_overlap`. Neighbors are found by bounding box and judged
    by their true shape, so the cost follows the number of boxes, not its square. With `is_self_join`, `first` and
    `second` are the same boxes, and each pair of two different ones is returned once, with the lower index first.
    """
    is_iou, are_horizontal = overlap is BaseBoxes.compute_iou, isinstance(first, Boxes) and isinstance(second, Boxes)
    first_bounds, second_bounds = first.bounding_boxes, second.bounding_boxes
    if len(first) * len(second) <= MAX_DENSE_PAIRS:
        blocks: Iterator[tuple[Array, ...]] = iter([np.nonzero(first_groups[:, None] == second_groups)])
    else:
        # The IoU of horizontal boxes bounds their distance and their ratio of sizes, which narrows the search.
        min_iou = min_overlap if is_iou and are_horizontal else 0.0
        blocks = _find_neighbors(first_bounds, first_groups, second_bounds, second_groups, min_iou)
    pairs = [(np.zeros(0, np.intp), np.zeros(0, np.intp), np.zeros(0))]
    for first_indices, second_indices in blocks:
        if is_self_join:
            first_indices, second_indices = _select_pairs(first_indices, second_indices, first_indices < second_indices)
        if is_iou and not are_horizontal:  # the bounding boxes' intersection bounds the IoU, at a tenth of its cost
            max_intersections = first_bounds[first_indices].compute_intersection(second_bounds[second_indices])
            min_unions = np.maximum(first[first_indices].areas, second[second_indices].areas)
            is_possible = max_intersections > min_overlap * min_unions * 0.999  # the factor allows for rounding
            first_indices, second_indices = _select_pairs(first_indices, second_indices, is_possible)
        overlaps = overlap(first[first_indices], second[second_indices])
        kept = np.flatnonzero((overlaps >= min_overlap) & (overlaps > 0))
        pairs.append((first_indices[kept], second_indices[kept], overlaps[kept]))
    first_indices, second_indices, overlaps = map(np.concatenate, zip(*pairs, strict=True))
    return first_indices, second_indices, overlaps


def _select_pairs(first_indices: Array, second_indices: Array, mask: Array) -> tuple[Array, Array]:
    kept = np.flatnonzero(mask)
    return first_indices[kept], second_indices[kept]


def _find_neighbors(
    queries: Boxes, query_groups: Array, boxes: Boxes, groups: Array, min_iou: float
) -> Iterator[tuple[Array, Array]]:
    """Yield blocks of index pairs into `queries` and `boxes` that include each pair with an IoU of `min_iou` or more.

    `boxes` are split by size, an octave at a time, and each octave is indexed in rows whose height suits that size.
    """
    # Along either axis, the centers of such a pair are within this fraction of their mean size.
    distance_fraction = (1 - min_iou) / (1 + min_iou) + 1e-6
    queries, boxes = queries.to_float64(), boxes.to_float64()
    query_centers, centers, query_sizes = queries.centers, boxes.centers, queries.sizes
    origin = centers.min(0)
    query_centers, centers = query_centers - origin, centers - origin
    query_lengths, lengths = query_sizes.max(1), boxes.sizes.max(1)
    column_width = max(centers.max() / (MAX_CELL_INDEX - 1), 1e-9)
    octaves = np.ceil(np.log2(np.maximum(lengths, column_width)))
    for octave in np.unique(octaves):
        box_indices, max_length = np.flatnonzero(octaves == octave), 2.0**octave
        row_height = max(max_length * distance_fraction, column_width)
        index = _PointIndex(centers[box_indices], groups[box_indices], np.array([column_width, row_height]))
        # The ratio of such a pair's lengths is at least `min_iou`; the factors allow for rounding.
        min_length = lengths[box_indices].min()
        is_size_close = (query_lengths >= min_iou * min_length * 0.999) & (
            query_lengths * min_iou <= max_length * 1.001
        )
        query_indices = np.flatnonzero(is_size_close)
        radii = distance_fraction * (query_sizes[query_indices] + max_length) / 2
        for first, second in index.find_points(query_centers[query_indices], radii, query_groups[query_indices]):
            yield query_indices[first], box_indices[second]


class _PointIndex:
    """Non-negative (n, 2) points, sorted by group, row and column, so that each part of a row is one slice."""

    def __init__(self, points: Array, groups: Array, cell_size: Array) -> None:
        columns, rows = (points / cell_size).astype(np.int64).T
        keys = _pack_row_keys(groups, rows) | columns
        self.cell_size, self.last_row = cell_size, rows.max()
        self.order = keys.argsort()
        self.keys = keys[self.order]

    def find_points(self, centers: Array, radii: Array, groups: Array) -> Iterator[tuple[Array, Array]]:
        """Yield blocks of query and point indices that include each point of a query's group in its rectangle.

        The rectangles have (n, 2) `centers` and half sizes `radii`.
        """
        first_cells = np.clip((centers - radii) / self.cell_size, 0, MAX_CELL_INDEX).astype(np.int64)
        last_cells = np.floor((centers + radii) / self.cell_size)
        last_cells = np.clip(last_cells, -1, [MAX_CELL_INDEX, self.last_row]).astype(np.int64)
        for query_indices, rows in _expand_ranges(first_cells[:, 1], last_cells[:, 1] + 1):
            row_keys = _pack_row_keys(groups[query_indices], rows)
            starts = self.keys.searchsorted(row_keys + first_cells[query_indices, 0])
            stops = self.keys.searchsorted(row_keys + last_cells[query_indices, 0] + 1)
            for range_indices, key_indices in _expand_ranges(starts, stops):
                yield query_indices[range_indices], self.order[key_indices]


def _pack_row_keys(groups: Array, rows: Array) -> Array:
    """Return the sort key of each row's first column."""
    return groups.astype(np.int64) << 2 * AXIS_BITS | rows << AXIS_BITS


def _expand_ranges(starts: Array, stops: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the index of its range and the value of each integer in `starts` to `stops`, in blocks of bounded size."""
    counts = np.maximum(stops - starts, 0)
    block_starts = np.flatnonzero(np.diff(counts.cumsum() // PAIRS_PER_BLOCK)) + 1
    for block in np.split(np.arange(len(counts)), block_starts):
        lengths = counts[block]
        output_starts = lengths.cumsum() - lengths
        range_indices = np.repeat(block, lengths)
        yield range_indices, np.arange(len(range_indices)) + np.repeat(starts[block] - output_starts, lengths)
