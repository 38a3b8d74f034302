"""Average precision (AP), and the curves behind it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from utils.core.choices import BoxType
from utils.core.types import Array
from utils.metrics.matching import UNMATCHED, EvaluationData, Pairs, find_run_starts
from utils.metrics.protocols import IOU_75_INDEX, RECALLS, Protocol, get_protocol, interpolate_precision

AreaRange = tuple[float, float]
"""The smallest and the largest area, inclusive, in square source pixels."""

ALL_AREAS = (0, math.inf)
AREA_RANGES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, math.inf)}
CONFIDENCES = np.linspace(0, 1, 1000)
REPORTED_CONFIDENCE = 0.25  # detect.py's default threshold
F1_SMOOTHING_WIDTH = 101  # points of CONFIDENCES


class Ranking(NamedTuple):
    """The n detections, by class and then best first, with the outcome of each."""

    detection_indices: Array
    """(n,) into `EvaluationData.detections`."""
    class_starts: Array
    """(classes + 1,) the first row of each class, and then n."""
    label_indices: Array
    """(n,) the label that each matches at the first IoU threshold, or UNMATCHED."""
    is_true_positive: Array
    """(IoU thresholds, n)."""
    is_counted: Array
    """(IoU thresholds, n) whether it is a true or a false positive. One that matches an ignored label is neither."""
    is_label_counted: Array
    """(labels,)."""


@dataclass(frozen=True)
class Scores:
    """A dataset's scores, from 0 to 1. Classes with no counted label are left out of every mean."""

    protocol: str
    box_type: BoxType
    instances: Array
    """(classes,) counts of the labels that the protocol does not ignore."""
    images: Array
    """(classes,) counts of the images that have such a label."""
    ap: Array
    """(classes, IoU thresholds); the first threshold is 0.5."""
    precision_curve: Array
    """(classes, CONFIDENCES) at IoU 0.5; likewise `recall_curve`."""
    recall_curve: Array
    precision_by_recall: Array
    """(classes, RECALLS) at IoU 0.5."""
    by_size: dict[str, float | None]
    """The mAP50-95 of each of AREA_RANGES, or None for one with no label."""
    false_positives: Array
    """(classes,) counts of the detections with a confidence over REPORTED_CONFIDENCE that match no label at IoU 0.5."""
    ranking: Ranking

    def average_over_classes(self, values: Array) -> float:
        """Return the mean of (classes, ...) `values` over the classes that have labels; NaN if none has."""
        return float(values[self.instances > 0].mean()) if self.instances.any() else math.nan

    @property
    def map50(self) -> float | None:
        """None if there is no labeled object, because recall is then undefined."""
        return self.average_over_classes(self.ap[:, 0]) if self.instances.any() else None

    @property
    def map50_95(self) -> float | None:
        """None if there is no labeled object, or if the protocol has only one IoU threshold."""
        return self.average_over_classes(self.ap) if self.instances.any() and self.ap.shape[1] > 1 else None

    @property
    def map75(self) -> float | None:
        """None where `map50_95` is."""
        return None if self.map50_95 is None else self.average_over_classes(self.ap[:, IOU_75_INDEX])

    @property
    def best_conf_thres(self) -> float | None:
        """The confidence threshold that maximizes the smoothed mean F1; None if no detection is a true positive."""
        f1_sums = self._smooth_f1_sums()
        if not f1_sums.any():
            return None
        # A gap between the true and the false detections' confidences is a plateau, whose middle is the safest choice.
        best_indices = np.flatnonzero(np.isclose(f1_sums, f1_sums.max(), rtol=1e-9, atol=0))
        return round(float(CONFIDENCES[max(best_indices[len(best_indices) // 2], 1)]), 3)

    @property
    def f1_curve(self) -> Array:
        """(classes, CONFIDENCES) at IoU 0.5."""
        return 2 * self.precision_curve * self.recall_curve / (self.precision_curve + self.recall_curve + 1e-16)

    def get_best_f1_point(self) -> tuple[Array, Array]:
        """Return the (classes,) precision and recall at the one confidence that maximizes the smoothed mean F1."""
        best_index = self._smooth_f1_sums().argmax()
        return self.precision_curve[:, best_index], self.recall_curve[:, best_index]

    def _smooth_f1_sums(self) -> Array:
        """Return, for each of CONFIDENCES, the sum of F1 over the classes and the neighboring confidences."""
        padded = np.pad(self.f1_curve.sum(0), F1_SMOOTHING_WIDTH // 2, "edge")
        return np.convolve(padded, np.ones(F1_SMOOTHING_WIDTH), "valid")


def compute_scores(data: EvaluationData, class_count: int, protocol: str = "coco", sizes: bool = True) -> Scores:
    """Score `data` by one of PROTOCOLS. `sizes` adds the mAP by object size, if the protocol defines it."""
    rules = get_protocol(protocol, data.box_type)
    scorer = _Scorer(data, class_count, rules)
    ap = np.zeros((class_count, len(rules.iou_thresholds)))
    precision_curve, recall_curve = np.zeros((2, class_count, len(CONFIDENCES)))
    precision_by_recall = np.zeros((class_count, len(RECALLS)))
    ranking = scorer.match_detections(ALL_AREAS)
    for curve in scorer.compute_curves(ranking):
        ap[curve.class_id, curve.threshold_index] = rules.compute_ap(curve.recall, curve.precision)
        if curve.threshold_index == 0 and len(curve.recall):
            negated_scores = -data.detections.scores[curve.detection_indices]  # np.interp needs increasing values
            precision_curve[curve.class_id] = np.interp(-CONFIDENCES, negated_scores, curve.precision, left=1)
            recall_curve[curve.class_id] = np.interp(-CONFIDENCES, negated_scores, curve.recall, left=0)
            precision_by_recall[curve.class_id] = interpolate_precision(RECALLS, curve.recall, curve.precision)
    area_ranges = AREA_RANGES if sizes and rules.has_sizes_and_crowds else {}
    return Scores(
        protocol=protocol,
        box_type=data.box_type,
        instances=scorer.count_labels(ranking),
        images=scorer.count_images(ranking),
        ap=ap,
        precision_curve=precision_curve,
        recall_curve=recall_curve,
        precision_by_recall=precision_by_recall,
        by_size={name: scorer.compute_map(area_range) for name, area_range in area_ranges.items()},
        false_positives=scorer.count_false_positives(ranking),
        ranking=ranking,
    )


class _Curve(NamedTuple):
    """At one IoU threshold, one class's counted detections, best first, with the recall and precision after each."""

    threshold_index: int
    class_id: int
    detection_indices: Array
    recall: Array
    precision: Array


class _Scorer:
    """Finds the overlapping pairs once, and matches them for each IoU threshold and range of areas."""

    def __init__(self, data: EvaluationData, class_count: int, rules: Protocol) -> None:
        self.data, self.class_count, self.rules = data, class_count, rules
        if rules.matches_by_distance:
            self.pairs = data.find_pairs_by_distance()
        else:
            self.pairs = data.find_pairs(
                rules.iou_thresholds[0], box_margin=rules.box_margin, coco_rules=rules.has_sizes_and_crowds
            )
        # In this order, each class's detections are one slice, best first.
        self.class_order = np.argsort(data.detections.class_ids, kind="stable")
        self.class_starts = data.detections.class_ids[self.class_order].searchsorted(np.arange(class_count + 1))
        self.detection_areas = data.detections.boxes.areas[self.class_order]

    def count_labels(self, ranking: Ranking) -> Array:
        return np.bincount(self.data.labels.class_ids[ranking.is_label_counted], minlength=self.class_count)

    def count_images(self, ranking: Ranking) -> Array:
        keys = self.data.label_image_indices * self.class_count + self.data.labels.class_ids
        unique_keys = np.unique(keys[ranking.is_label_counted])
        return np.bincount(unique_keys % self.class_count, minlength=self.class_count)

    def count_false_positives(self, ranking: Ranking) -> Array:
        detections, indices = self.data.detections, ranking.detection_indices[ranking.label_indices == UNMATCHED]
        confident_indices = indices[detections.scores[indices] > REPORTED_CONFIDENCE]
        return np.bincount(detections.class_ids[confident_indices], minlength=self.class_count)

    def match_detections(self, area_range: AreaRange) -> Ranking:
        """Match at each IoU threshold. A label or an unmatched detection outside `area_range` is not counted."""
        is_ignored = self._find_ignored_labels(area_range)
        pairs, is_reusable = self._rank_pairs(is_ignored)
        is_in_range = (self.detection_areas >= area_range[0]) & (self.detection_areas <= area_range[1])
        is_true_positive, is_counted = np.zeros((2, len(self.rules.iou_thresholds), len(self.class_order)), bool)
        is_counted_label = np.append(~is_ignored, False)  # UNMATCHED indexes the last value
        for threshold_index, threshold in enumerate(self.rules.iou_thresholds):
            is_close = pairs.overlaps >= threshold
            matches = self.rules.match_detections(
                len(self.class_order), pairs.detection_indices[is_close], pairs.label_indices[is_close], is_reusable
            )[self.class_order]
            is_true_positive[threshold_index] = is_counted_label[matches]
            is_counted[threshold_index] = is_true_positive[threshold_index] | ((matches == UNMATCHED) & is_in_range)
            if threshold_index == 0:
                label_indices = matches
        return Ranking(self.class_order, self.class_starts, label_indices, is_true_positive, is_counted, ~is_ignored)

    def compute_map(self, area_range: AreaRange) -> float | None:
        curves = self.compute_curves(self.match_detections(area_range))
        values = [self.rules.compute_ap(curve.recall, curve.precision) for curve in curves]
        return float(np.mean(values)) if values else None

    def compute_curves(self, ranking: Ranking) -> Iterator[_Curve]:
        """Yield a curve for each IoU threshold and each class that has a counted label."""
        label_counts = self.count_labels(ranking)
        for threshold_index, is_counted in enumerate(ranking.is_counted):
            for class_id in np.flatnonzero(label_counts).tolist():
                span = slice(self.class_starts[class_id], self.class_starts[class_id + 1])
                true_positive_counts = ranking.is_true_positive[threshold_index, span][is_counted[span]].cumsum()
                recall = true_positive_counts / label_counts[class_id]
                precision = true_positive_counts / np.arange(1, len(true_positive_counts) + 1)
                yield _Curve(threshold_index, class_id, self.class_order[span][is_counted[span]], recall, precision)

    def _find_ignored_labels(self, area_range: AreaRange) -> Array:
        """Return the mask of the labels that count neither as true positives nor as false negatives."""
        labels = self.data.labels
        is_out_of_range = (labels.areas < area_range[0]) | (labels.areas > area_range[1])
        ignores_difficult = self.rules.ignores_difficult or self.data.has_cut_labels
        return is_out_of_range | labels.is_crowd | (labels.is_difficult & ignores_difficult)

    def _rank_pairs(self, is_ignored: Array) -> tuple[Pairs, Array]:
        """Return the pairs in each detection's order of preference, and which labels may match several detections."""
        if not self.rules.has_sizes_and_crowds:
            return self.pairs, is_ignored
        # COCO prefers a counted label, and only a crowd matches several detections.
        order = np.argsort(self.pairs.detection_indices * 2 + is_ignored[self.pairs.label_indices], kind="stable")
        return self.pairs.select_rows(order), self.data.labels.is_crowd


def compute_confusion_pairs(
    data: EvaluationData, class_count: int, confidence: float = REPORTED_CONFIDENCE, min_iou: float = 0.45
) -> Array:
    """Return the (n, 2) predicted and true class id of each label and of each unmatched detection over `confidence`.

    The id `class_count` stands for the background.
    """
    labels, confident_class_ids = data.labels, data.detections.class_ids[data.detections.scores > confidence]
    pairs = data.find_pairs(min_iou, agnostic=True)
    pairs = pairs.select_rows(pairs.detection_indices < len(confident_class_ids))
    # Keep each detection's best label, and then each label's best detection.
    pairs = pairs.select_rows(find_run_starts(pairs.detection_indices))
    pairs = pairs.select_rows(np.argsort(-pairs.overlaps, kind="stable"))
    pairs = pairs.select_rows(np.unique(pairs.label_indices, return_index=True)[1])
    predicted_class_ids = np.full(len(labels), class_count)
    predicted_class_ids[pairs.label_indices] = confident_class_ids[pairs.detection_indices]
    label_rows = np.column_stack([predicted_class_ids, labels.class_ids])[~(labels.is_difficult | labels.is_crowd)]
    unmatched_class_ids = np.delete(confident_class_ids, pairs.detection_indices)
    background_rows = np.column_stack([unmatched_class_ids, np.full(len(unmatched_class_ids), class_count)])
    return np.concatenate([label_rows, background_rows])
