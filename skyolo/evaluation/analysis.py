"""One split's detections, scored by every protocol that applies, and the analysis of their errors."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from skyolo.evaluation.report import Metrics
from utils.datasets.samples import Split
from utils.metrics.counts import Outcomes, compute_count_errors, split_outcomes
from utils.metrics.errors import Errors, ErrorType, classify_errors
from utils.metrics.matching import EvaluationData
from utils.metrics.scores import Scores, compute_scores
from utils.structures.instances import Instances


class SplitAnalysis:
    """`scores` are by `protocol`; `coco_scores` always, and `distance_scores` for point labels, stand beside them."""

    def __init__(
        self, split: Split, detections: Sequence[Instances], class_names: Sequence[str], protocol: str
    ) -> None:
        self.split, self.class_names = split, class_names
        self.data = data = EvaluationData.from_samples(split.samples, detections).cache_pairs()
        self.scores = compute_scores(data, len(class_names), protocol)
        self.coco_scores = self.scores if protocol == "coco" else compute_scores(data, len(class_names))
        self.distance_scores = (
            compute_scores(data, len(class_names), "distance") if data.labels.is_point.any() else None
        )

    @cached_property
    def errors(self) -> Errors:
        return classify_errors(self.data, self.coco_scores.ranking)

    def split_outcomes(self, conf_thres: float) -> Outcomes:
        """Point labels have only an assumed box, so their outcomes are those by distance."""
        return split_outcomes(self.data, (self.distance_scores or self.scores).ranking, conf_thres)

    def build_metrics(self) -> Metrics:
        """Return the scores, without the fields that `add_error_analysis` fills."""

        def summarize_scores(scores: Scores) -> Metrics:
            return Metrics.from_scores(scores, self.class_names, len(self.split.samples))

        return replace(
            summarize_scores(self.scores),
            coco=None if self.coco_scores is self.scores else summarize_scores(self.coco_scores),
            by_distance=summarize_scores(self.distance_scores) if self.distance_scores else None,
            split=self.split.name,
        )

    def add_error_analysis(self, metrics: Metrics, conf_thres: float) -> Metrics:
        """Return `metrics` with the cost of each error type, and with the counts at `conf_thres`."""
        outcomes = self.split_outcomes(conf_thres)
        by_image, by_class = compute_count_errors(self.data, outcomes, len(self.split.samples), len(self.class_names))
        true_count, false_count, missed_count = map(len, outcomes)
        counts: dict[str, Any] = {
            "conf_thres": conf_thres,
            "true_positives": true_count,
            "false_positives": false_count,
            "misses": missed_count,
            "mean_absolute_error": float(np.abs(by_image).mean()),
            "error_by_class": dict(zip(metrics.classes, by_class.tolist(), strict=True)),
        }
        label_count = true_count + missed_count
        count_error = (false_count - missed_count) / label_count if label_count else None
        return replace(metrics, counts=counts, count_error=count_error, error_costs=self._compute_error_costs())

    def _compute_error_costs(self) -> dict[str, float]:
        costs: dict[ErrorType, float] = self.errors.compute_costs() if self.coco_scores.instances.any() else {}
        return {error_type.name.lower(): cost for error_type, cost in costs.items()}
