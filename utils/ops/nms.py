"""Exact greedy non-maximum suppression (NMS), at a cost that is linear in the number of boxes."""

import numpy as np

from utils.core.types import Array
from utils.ops.neighbors import find_overlapping_pairs
from utils.structures.boxes import BaseBoxes

FIRST_ROUND_COUNT = 400
ROUND_GROWTH = 3


def batched_nms(boxes: BaseBoxes, scores: Array, groups: Array, iou_threshold: float) -> Array:
    """Return the indices, best first, of the boxes that no better kept box of their group overlaps too much.

    `scores` and the integer `groups` are (n,). A box is suppressed by an IoU above `iou_threshold`.
    """
    pending = np.argsort(-scores, kind="stable")
    kept = [pending[:0]]
    count = FIRST_ROUND_COUNT
    # Run NMS on the top count boxes first: they suppress most candidates, which avoids pairwise IoU among those.
    while len(pending):
        top_indices, pending = pending[:count], pending[count:]
        top_boxes, top_groups = boxes[top_indices], groups[top_indices]
        better, worse, ious = find_overlapping_pairs(
            top_boxes, top_groups, top_boxes, top_groups, iou_threshold, is_self_join=True
        )
        is_conflict = ious > iou_threshold
        kept_indices = top_indices[_resolve_conflicts(len(top_indices), better[is_conflict], worse[is_conflict])]
        kept.append(kept_indices)
        if len(pending):
            _, suppressed, ious = find_overlapping_pairs(
                boxes[kept_indices], groups[kept_indices], boxes[pending], groups[pending], iou_threshold
            )
            pending = np.delete(pending, suppressed[ious > iou_threshold])
        count *= ROUND_GROWTH
    return np.concatenate(kept)


def _resolve_conflicts(count: int, better: Array, worse: Array) -> Array:
    """Return the mask of `count` ranked boxes that are kept, when each kept box removes its `worse` partners."""
    is_kept = np.ones(count, bool)
    order = better.argsort(kind="stable")
    worse = worse[order]
    indices, starts = np.unique(better[order], return_index=True)
    bounds = [*starts.tolist(), len(worse)]
    for index, start, stop in zip(indices.tolist(), bounds, bounds[1:], strict=False):
        if is_kept[index]:
            is_kept[worse[start:stop]] = False
    return is_kept
