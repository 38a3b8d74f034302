"""The type of each error, and the AP that each type costs.

The definitions are those of Bolya, Foley, Hays and Hoffman, "TIDE: A General Toolbox for Identifying Object Detection
Errors", ECCV 2020. A type's cost is the gain in mAP50 if the errors of that type alone are fixed.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from utils.core.types import Array
from utils.metrics.matching import UNMATCHED, EvaluationData, Pairs, find_run_starts
from utils.metrics.protocols import compute_coco_ap
from utils.metrics.scores import Ranking

FOREGROUND_IOU, BACKGROUND_IOU = 0.5, 0.1
NO_ERROR = -1


class ErrorType(IntEnum):
    """The first five are false positives, and the last is a label."""

    CLASSIFICATION = 0
    """It overlaps a label of another class by FOREGROUND_IOU or more."""
    LOCALIZATION = 1
    """It overlaps a label of its class by BACKGROUND_IOU to FOREGROUND_IOU."""
    BOTH = 2
    """It overlaps a label of another class by BACKGROUND_IOU to FOREGROUND_IOU."""
    DUPLICATE = 3
    """A better detection has matched its label."""
    BACKGROUND = 4
    """It overlaps no label by BACKGROUND_IOU."""
    MISS = 5
    """No detection matches the label, and no classification or localization error lies on it."""


@dataclass(frozen=True)
class Errors:
    """The error of each row of a `Ranking` by the coco protocol."""

    data: EvaluationData
    ranking: Ranking
    types: Array
    """(n,) the ErrorType of each false positive, and NO_ERROR for the other rows."""
    label_indices: Array
    """(n,) the label that a true positive matches, or that a classification or localization error lies on."""

    def find_missed_labels(self, is_row_selected: Array | bool = True) -> Array:
        """Return the mask of the labels that the rows of the mask `is_row_selected` miss."""
        is_missed = self.ranking.is_label_counted.copy()
        is_missed[self.label_indices[(self.label_indices != UNMATCHED) & is_row_selected]] = False
        return is_missed

    def compute_costs(self) -> dict[ErrorType, float]:
        """Return the mAP50, from 0 to 1, that each type costs. There must be a counted label."""
        baseline = self._compute_fixed_map(None)
        return {error_type: self._compute_fixed_map(error_type) - baseline for error_type in ErrorType}

    def _compute_fixed_map(self, fixed_type: ErrorType | None) -> float:
        """Return the mAP50 after TIDE's oracle for `fixed_type`.

        The oracle deletes the errors of that type. A classification or localization error becomes a true positive
        instead, unless its label has a better detection.
        """
        ranking, label_class_ids = self.ranking, self.data.labels.class_ids
        is_fixed = np.zeros(len(self.types), bool) if fixed_type is None else self.types == fixed_type
        is_false_positive = (self.types != NO_ERROR) & ~is_fixed
        rows = np.flatnonzero(ranking.is_true_positive[0] | (is_fixed & (self.label_indices != UNMATCHED)))
        # Detections are sorted best first, so a label's best detection is that of the lowest index.
        detection_count = len(self.types)
        best_detections = np.full(len(label_class_ids), detection_count)
        np.minimum.at(best_detections, self.label_indices[rows], ranking.detection_indices[rows])
        is_counted = ranking.is_label_counted
        if fixed_type is ErrorType.MISS:
            is_counted = is_counted & ~self.find_missed_labels()
        aps = []
        for class_id, class_best in _group_sorted_values(label_class_ids[is_counted], best_detections[is_counted]):
            span = slice(*ranking.class_starts[class_id : class_id + 2])
            false_positives = ranking.detection_indices[span][is_false_positive[span]]
            true_positives = class_best[class_best < detection_count]
            counts = np.arange(1, len(true_positives) + 1)
            precision = counts / (counts + false_positives.searchsorted(true_positives))
            aps.append(compute_coco_ap(counts / len(class_best), precision))
        return float(np.mean(aps)) if aps else 1.0  # with every label missed, fixing the misses leaves no error


def _group_sorted_values(class_ids: Array, values: Array) -> list[tuple[int, Array]]:
    """Return each class id that occurs, with its non-negative `values` in ascending order."""
    keys = np.sort(class_ids.astype(np.int64) << 32 | values)
    groups = np.split(keys, find_run_starts(keys >> 32))[1:]
    return [(int(group[0] >> 32), group & 0xFFFFFFFF) for group in groups]


def classify_errors(data: EvaluationData, ranking: Ranking) -> Errors:
    """Find the type of each false positive of `ranking`, which scored `data` by the coco protocol."""
    pairs = data.cached_pairs or data.find_pairs(BACKGROUND_IOU, agnostic=True)
    pairs = pairs.select_rows(ranking.is_label_counted[pairs.label_indices])
    has_same_class = data.have_same_class(pairs)
    same_class, other_class = (_select_best_pairs(pairs, mask) for mask in (has_same_class, ~has_same_class))
    types = np.full(len(data.detections), ErrorType.BACKGROUND, np.int8)
    label_indices = np.full(len(data.detections), UNMATCHED)
    # Where several definitions hold, the later one wins, as in the authors' toolbox.
    types[other_class.detection_indices] = ErrorType.BOTH
    types[same_class.detection_indices] = ErrorType.DUPLICATE
    for error_type, error_pairs in (
        (ErrorType.CLASSIFICATION, other_class.select_rows(other_class.overlaps >= FOREGROUND_IOU)),
        (ErrorType.LOCALIZATION, same_class.select_rows(same_class.overlaps < FOREGROUND_IOU)),
    ):
        types[error_pairs.detection_indices] = error_type
        label_indices[error_pairs.detection_indices] = error_pairs.label_indices
    types, label_indices = types[ranking.detection_indices], label_indices[ranking.detection_indices]
    matched_rows = np.flatnonzero(ranking.label_indices != UNMATCHED)
    types[matched_rows], label_indices[matched_rows] = NO_ERROR, ranking.label_indices[matched_rows]
    return Errors(data, ranking, types, label_indices)


def _select_best_pairs(pairs: Pairs, mask: Array) -> Pairs:
    """Return each detection's pair with the highest overlap among those of `mask`."""
    indices = np.flatnonzero(mask)
    return pairs.select_rows(indices[find_run_starts(pairs.detection_indices[indices])])
