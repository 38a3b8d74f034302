"""`PostProcessor`'s thresholds and exact greedy NMS as tensor operations on a whole batch, for GPUs.

Candidates are a (batch, n, columns) float32 table of the rows that `Instances.from_rows` reads: a box's values, its
score and its class id. They are sorted best first, and a rejected or suppressed one has a score of 0.

Greedy NMS is the fixed point of a parallel rule: keep the boxes that conflict with no better kept box (Cluster-NMS,
Zheng et al. 2020). Each application settles one more link of the longest chain of conflicts, and chains are short.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from skyolo.inference.postprocess import PostProcessor
from skyolo.inference.predictions import FIRST_CLASS_COLUMN, OBJECTNESS_COLUMN
from utils.core.types import Array
from utils.structures.boxes import MIN_AREA, BaseBoxes, Boxes
from utils.structures.instances import Instances
from utils.structures.rotated_boxes import RotatedBoxes, compute_bounds, intersect_rectangles

SCORE_COLUMN, CLASS_COLUMN = -2, -1
# What `suppress_static` handles. It reports a batch that exceeds any of them, so they never drop a box.
STATIC_CANDIDATE_COUNT, STATIC_PAIR_COUNT, STATIC_ITERATION_COUNT = 512, 16_384, 8
MAX_DEVICE_CANDIDATES = 8192  # in one image. The neighbor mask is quadratic, so the host's linear NMS takes over there.
MAX_MASK_SIZE = 1 << 27  # bytes in one neighbor mask
PAIRS_PER_BLOCK = 1 << 20


class Thresholds(NamedTuple):
    """A postprocessor's settings as views of one tensor, so that one CUDA graph serves any of their values."""

    iou: Tensor
    class_factor: Tensor
    """Times a class id, it gives the group within which NMS suppresses: 0 if agnostic, else 1."""
    class_confidences: Tensor
    """(classes,) the score that each class must exceed; infinite for a class that is filtered out."""

    @classmethod
    def from_tensor(cls, settings: Tensor) -> "Thresholds":
        return cls(settings[0], settings[1], settings[2:])


@lru_cache(maxsize=64)
def upload_settings(postprocessor: PostProcessor, class_count: int, device: torch.device) -> Tensor:
    """Return the tensor that `Thresholds.from_tensor` reads."""
    confidences = np.full(class_count, postprocessor.confidence)
    if postprocessor.classes is not None:
        confidences[~np.isin(np.arange(class_count), postprocessor.classes)] = math.inf
    values = [postprocessor.iou, float(not postprocessor.agnostic), *confidences.tolist()]
    return torch.tensor(values, dtype=torch.float32, device=device)


def rank_candidates(rows: Tensor, thresholds: Thresholds) -> Tensor:
    """Return the candidates of (batch, n, columns) decoded `rows`, each with its best class. Shapes are static."""
    class_end = FIRST_CLASS_COLUMN + len(thresholds.class_confidences)
    probabilities, class_ids = rows[..., FIRST_CLASS_COLUMN:class_end].max(2)
    scores = probabilities * rows[..., OBJECTNESS_COLUMN]
    if rows.shape[2] > class_end:  # the angle follows the classes
        boxes = torch.cat([rows[..., :OBJECTNESS_COLUMN], rows[..., class_end:]], 2)
    else:
        centers, half_sizes = rows[..., :2], rows[..., 2:OBJECTNESS_COLUMN] / 2
        boxes = torch.cat([centers - half_sizes, centers + half_sizes], 2)
    is_kept = (scores > thresholds.class_confidences[class_ids]) & boxes.isfinite().all(2)
    scores = scores.masked_fill(~is_kept, 0)
    candidates = torch.cat([boxes, scores[..., None], class_ids[..., None].to(boxes.dtype)], 2)
    order = scores.argsort(dim=1, descending=True, stable=True)
    return candidates.gather(1, order[..., None].expand_as(candidates))


def suppress_static(candidates: Tensor, thresholds: Thresholds) -> tuple[Tensor, Tensor]:
    """Run NMS with static shapes and no read on the host, so that a CUDA graph can hold it.

    Returns:
        The best STATIC_CANDIDATE_COUNT candidates after NMS; and a bool scalar, whether they are the exact result.
    """
    top = candidates[:, :STATIC_CANDIDATE_COUNT]
    # The kth pair is where the running count of pairs reaches k. Past the last pair, a box is paired with itself.
    pair_counts = _find_neighbors(top, thresholds).flatten().cumsum(0, dtype=torch.int32)
    ranks = torch.arange(1, len(top) * STATIC_PAIR_COUNT + 1, dtype=torch.int32, device=top.device)
    pairs = torch.searchsorted(pair_counts, ranks).clamp_(max=len(pair_counts) - 1)
    conflicts = _find_conflicts(top, pairs, thresholds)
    is_removed = conflicts.is_rejected
    for _ in range(STATIC_ITERATION_COUNT):
        was_removed, is_removed = is_removed, conflicts.apply_rule(is_removed)
    has_more_candidates = candidates[:, STATIC_CANDIDATE_COUNT : STATIC_CANDIDATE_COUNT + 1, SCORE_COLUMN].any()
    is_exact = ~has_more_candidates & (pair_counts[-1] <= len(ranks)) & (is_removed == was_removed).all()
    return _clear_scores(top, is_removed), is_exact


def select_detections(candidates: Tensor, thresholds: Thresholds, postprocessor: PostProcessor) -> list[Instances]:
    """Return what `postprocessor.select_detections` gives for each image's `candidates`, however many they are."""
    candidates = candidates[:, : postprocessor.max_candidates or None]
    counts = candidates[..., SCORE_COLUMN].count_nonzero(1).tolist()
    detections: dict[int, Instances] = {}
    pending = sorted(range(len(counts)), key=lambda index: -counts[index])  # images of similar counts share a mask
    while pending:
        count = max(counts[pending[0]], 1)
        is_on_device = count <= MAX_DEVICE_CANDIDATES and not postprocessor.skips_nms
        group_size = max(MAX_MASK_SIZE // count**2, 1) if count <= MAX_DEVICE_CANDIDATES else 1
        indices, pending = pending[:group_size], pending[group_size:]
        group = torch.stack([candidates[index, :count] for index in indices])
        results = convert_to_instances((_suppress_dynamic(group, thresholds) if is_on_device else group).cpu().numpy())
        for index, result in zip(indices, results, strict=True):
            detections[index] = result if is_on_device else postprocessor.select_detections(result)
    return [detections[index] for index in range(len(counts))]


def convert_to_instances(candidates: Array) -> list[Instances]:
    """Return the candidates of each image that are neither rejected nor suppressed."""
    box_class = _get_box_class(candidates.shape[2])
    return [Instances.from_rows(rows[rows[:, SCORE_COLUMN] > 0], box_class) for rows in candidates]


def _get_box_class(column_count: int) -> type[BaseBoxes]:
    return RotatedBoxes if column_count + SCORE_COLUMN == RotatedBoxes.column_count else Boxes


def _suppress_dynamic(candidates: Tensor, thresholds: Thresholds) -> Tensor:
    """Return `candidates` after NMS, with as many pairs and iterations as they need."""
    pairs = _find_neighbors(candidates, thresholds).flatten().nonzero()[:, 0]
    conflicts = _find_conflicts(candidates, pairs, thresholds)
    is_removed = conflicts.apply_rule(conflicts.is_rejected)
    while True:
        was_removed = conflicts.apply_rule(is_removed)  # two applications for each wait on the device
        is_removed = conflicts.apply_rule(was_removed)
        if torch.equal(is_removed, was_removed):
            return _clear_scores(candidates, is_removed)


def _find_neighbors(candidates: Tensor, thresholds: Thresholds) -> Tensor:
    """Return the (batch, worse, better) mask of the pairs in one group whose bounding boxes overlap."""
    *box_columns, scores, class_ids = candidates.permute(2, 0, 1).contiguous()
    is_oriented = _get_box_class(candidates.shape[2]) is RotatedBoxes
    x0, y0, x1, y1 = compute_bounds(box_columns, torch) if is_oriented else box_columns
    groups = (class_ids * thresholds.class_factor).masked_fill(scores == 0, math.nan)  # which equals no group
    mask = groups[:, :, None] == groups[:, None]
    for starts, stops in ((x0, x1), (y0, y1)):
        mask &= starts[:, :, None] < stops[:, None]
        mask &= stops[:, :, None] > starts[:, None]
    return mask.tril_(-1)


class _Conflicts(NamedTuple):
    """Which box suppresses which. Indices run over the batch's boxes, and the index after the last stands for none."""

    better: Tensor
    """(pairs,)"""
    worse: Tensor
    """(pairs,) none for a pair whose IoU is within the threshold."""
    is_rejected: Tensor
    """(boxes + 1,)"""

    def apply_rule(self, is_removed: Tensor) -> Tensor:
        """Return the boxes that are rejected, or that conflict with a better box outside `is_removed`."""
        suppressed = self.worse.masked_fill(is_removed[self.better], len(is_removed) - 1)
        return self.is_rejected.scatter(0, suppressed, True)


def _find_conflicts(candidates: Tensor, pairs: Tensor, thresholds: Thresholds) -> _Conflicts:
    """Judge `pairs`, which are flat indices into the mask of `_find_neighbors`, by their exact IoU."""
    count = candidates.shape[1]
    columns = candidates.flatten(0, 1).T
    worse, better = pairs // count, pairs // count**2 * count + pairs % count
    blocks = zip(better.split(PAIRS_PER_BLOCK), worse.split(PAIRS_PER_BLOCK), strict=True)
    ious = torch.cat([_compute_ious(columns[:SCORE_COLUMN], *block) for block in blocks])
    is_conflict = (ious > thresholds.iou) & (better != worse)
    is_rejected = F.pad(columns[SCORE_COLUMN], (0, 1)) == 0
    return _Conflicts(better, worse.masked_fill(~is_conflict, len(is_rejected) - 1), is_rejected)


def _compute_ious(box_columns: Tensor, first_indices: Tensor, second_indices: Tensor) -> Tensor:
    """Return the IoU of pairs of boxes. `box_columns` is the transpose of `Boxes.array` or `RotatedBoxes.array`."""
    first, second = box_columns.index_select(1, first_indices), box_columns.index_select(1, second_indices)
    if len(box_columns) == RotatedBoxes.column_count:
        intersections, first_sizes, second_sizes = intersect_rectangles(first, second, torch), first[2:4], second[2:4]
    else:
        widths, heights = (first[2:].minimum(second[2:]) - first[:2].maximum(second[:2])).clamp(min=0)
        intersections, first_sizes, second_sizes = widths * heights, first[2:] - first[:2], second[2:] - second[:2]
    unions = first_sizes[0] * first_sizes[1] + second_sizes[0] * second_sizes[1] - intersections
    return intersections / unions.clamp(min=MIN_AREA)


def _clear_scores(candidates: Tensor, is_removed: Tensor) -> Tensor:
    result = candidates.clone()
    result[..., SCORE_COLUMN].masked_fill_(is_removed[:-1].view(result.shape[:2]), 0)
    return result
