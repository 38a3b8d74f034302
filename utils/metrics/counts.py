"""What a user gets at one confidence threshold: true positives, false positives, misses and the error of counting."""

from typing import NamedTuple

import numpy as np

from utils.core.types import Array
from utils.metrics.matching import EvaluationData
from utils.metrics.scores import Ranking


class Outcomes(NamedTuple):
    """Ascending indices of detections and labels. Ignored labels, and the detections on them, are in none."""

    true_positives: Array
    false_positives: Array
    missed_labels: Array


def split_outcomes(data: EvaluationData, ranking: Ranking, conf_thres: float) -> Outcomes:
    """Return the outcomes of the detections over `conf_thres`, at the first IoU threshold of `ranking`."""
    is_reported = ranking.is_counted[0] & (data.detections.scores[ranking.detection_indices] > conf_thres)
    is_true_positive = is_reported & ranking.is_true_positive[0]
    is_missed = ranking.is_label_counted.copy()
    is_missed[ranking.label_indices[is_true_positive]] = False
    return Outcomes(
        true_positives=np.sort(ranking.detection_indices[is_true_positive]),
        false_positives=np.sort(ranking.detection_indices[is_reported & ~is_true_positive]),
        missed_labels=np.flatnonzero(is_missed),
    )


def compute_count_errors(
    data: EvaluationData, outcomes: Outcomes, image_count: int, class_count: int
) -> tuple[Array, Array]:
    """Return the number of detections less that of labels: for each image, and for each class."""

    def subtract_counts(detection_keys: Array, label_keys: Array, key_count: int) -> Array:
        extra_counts = np.bincount(detection_keys[outcomes.false_positives], minlength=key_count)
        return extra_counts - np.bincount(label_keys[outcomes.missed_labels], minlength=key_count)

    return (
        subtract_counts(data.detection_image_indices, data.label_image_indices, image_count),
        subtract_counts(data.detections.class_ids, data.labels.class_ids, class_count),
    )
