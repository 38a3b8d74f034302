"""Scores as the user gets them: a typed result, a console table and metrics.json."""

import codecs
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError

from utils.core.choices import BoxType
from utils.core.errors import format_list
from utils.io.files import deduplicate_names, read_bytes, write_text
from utils.io.input_errors import InputFileError
from utils.io.tables import format_console_table, make_printable
from utils.metrics.protocols import IOU_75_INDEX
from utils.metrics.scores import REPORTED_CONFIDENCE, Scores

SCORE_COLUMNS = {"precision": "P", "recall": "R", "map50": "mAP50", "map75": "mAP75", "map50_95": "mAP50-95"}
MAX_FILE_BYTES = 64 << 20
COCO_COLUMNS = {"map50": "coco mAP50", "map50_95": "coco mAP50-95"}


@dataclass(frozen=True)
class Metrics:
    """What metrics.json holds. Scores are 0 to 1; one that the protocol or the data does not define is None."""

    protocol: str
    precision: float | None
    recall: float | None
    map50: float | None
    map50_95: float | None
    images: int
    instances: int
    classes: dict[str, dict[str, Any]]
    """For each class name: its images, instances, precision, recall, map50, map75, map50_95 and false_positives."""
    map_by_size: dict[str, float | None] = field(default_factory=dict)
    coco: "Metrics | None" = None
    """The same detections by COCO's rules, when the protocol is another."""
    split: str = ""
    milliseconds: dict[str, float] = field(default_factory=dict)
    """The mean time for one image, in total and in each stage of the pipeline."""
    false_positives: int = 0
    """Detections with a confidence over 0.25 that match no label at IoU 0.5."""
    box_type: BoxType = "horizontal"
    """Oriented boxes are scored by the IoU of polygons."""
    map75: float | None = None
    best_conf_thres: float | None = None
    """The confidence threshold of the best mean F1 on this split."""
    by_distance: "Metrics | None" = None
    """For point labels: the scores when a detection matches by the distance of its center, and not by IoU."""
    error_costs: dict[str, float] = field(default_factory=dict)
    """For each error type, the gain in coco mAP50 from fixing only the errors of that type."""
    count_error: float | None = None
    """The number of detections less that of labels, as a fraction of the latter, at the threshold in `counts`."""
    counts: dict[str, Any] = field(default_factory=dict)
    """conf_thres, true_positives, false_positives, misses, mean_absolute_error (of an image) and error_by_class."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The weights and the options that were scored."""

    @classmethod
    def from_scores(cls, scores: Scores, class_names: Sequence[str], image_count: int) -> Self:
        """Summarize `scores`. Precision and recall are those at the confidence of the best mean F1."""
        precision, recall = scores.get_best_f1_point()
        classes = {}
        for class_id, name in enumerate(deduplicate_names(list(class_names))):
            ap, is_labeled = scores.ap[class_id], scores.instances[class_id] > 0
            classes[name] = {
                "images": int(scores.images[class_id]),
                "instances": int(scores.instances[class_id]),
                "precision": float(precision[class_id]) if is_labeled else None,
                "recall": float(recall[class_id]) if is_labeled else None,
                "map50": float(ap[0]) if is_labeled else None,
                "map75": float(ap[IOU_75_INDEX]) if is_labeled and len(ap) > 1 else None,
                "map50_95": float(ap.mean()) if is_labeled and len(ap) > 1 else None,
                "false_positives": int(scores.false_positives[class_id]),
            }
        instance_count = int(scores.instances.sum())
        return cls(
            protocol=scores.protocol,
            precision=scores.average_over_classes(precision) if instance_count else None,
            recall=scores.average_over_classes(recall) if instance_count else None,
            map50=scores.map50,
            map50_95=scores.map50_95,
            images=image_count,
            instances=instance_count,
            classes=classes,
            map_by_size=scores.by_size,
            false_positives=int(scores.false_positives.sum()),
            box_type=scores.box_type,
            map75=scores.map75,
            best_conf_thres=scores.best_conf_thres,
        )

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Read a metrics.json of this release or an earlier one. Any other file raises SkyoloError."""
        try:
            return TypeAdapter(cls).validate_json(read_bytes(path, MAX_FILE_BYTES).removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            issue = error.errors()[0]
            reason = ": ".join(map(str, [*issue["loc"], issue["msg"]]))
            raise InputFileError(path, f"not the scores of val.py or train.py ({reason}).") from error

    def save(self, path: Path) -> None:
        """Write every field to `path` as JSON."""
        write_text(path, json.dumps(asdict(self), indent=2, ensure_ascii=False) + "\n")

    def format_table(self, per_class: bool) -> str:
        """Return the console report: a row for all classes and, with `per_class`, one for each labeled class."""
        coco = self.coco
        header = ["Class", "Images", "Instances", *SCORE_COLUMNS.values(), *(COCO_COLUMNS.values() if coco else ())]
        rows = [_build_row("all", vars(self), vars(coco) if coco else None)]
        if per_class:
            rows += [
                _build_row(name, values, coco.classes[name] if coco else None)
                for name, values in self.classes.items()
                if values["instances"]
            ]
        heading = f"Protocol: {self.protocol}. Split: {self.split}. Boxes: {self.box_type}."
        table = format_console_table(header, rows)
        notes = [self._describe_sizes(), self._describe_false_positives(), *self._describe_analysis()]
        return "\n".join([heading, table, *notes])

    def _describe_analysis(self) -> Iterator[str]:
        if by_distance := self.by_distance:
            scores = (
                f"{SCORE_COLUMNS[key]} {_format_score(vars(by_distance)[key])}" for key in ("precision", "recall")
            )
            yield f"Point labels, matched by distance: {', '.join(scores)}, mAP {_format_score(by_distance.map50)}"
        if self.error_costs:
            costs = sorted(self.error_costs.items(), key=lambda item: -item[1])
            yield f"coco mAP50 lost to each error type: {', '.join(f'{name} {cost:.3f}' for name, cost in costs)}"
        if self.count_error is not None:
            counts = self.counts
            detection_count, label_count = (
                counts["true_positives"] + counts[key] for key in ("false_positives", "misses")
            )
            yield (
                f"Count at confidence over {counts['conf_thres']:.3f}: {detection_count:,} detections for "
                f"{label_count:,} labels ({self.count_error:+.1%}); an image's count is off by "
                f"{counts['mean_absolute_error']:.2f} on average"
            )
        if self.best_conf_thres is not None:
            yield f"The best F1 on this split is at confidence {self.best_conf_thres:.3f}"

    def _describe_sizes(self) -> str:
        if not self.instances:
            return "The split has no labeled object, so precision, recall and mAP are undefined."
        sizes = ", ".join(f"{name} {_format_score(value)}" for name, value in (self.coco or self).map_by_size.items())
        return f"coco mAP50-95 by size: {sizes}"

    def _describe_false_positives(self) -> str:
        counts = Counter({name: values.get("false_positives", 0) for name, values in self.classes.items()})
        by_class = format_list(f"{make_printable(name)} {count:,}" for name, count in counts.most_common() if count)
        total = f"{self.false_positives:,} false positives at confidence over {REPORTED_CONFIDENCE}"
        return f"{total}: {by_class}" if by_class else total


def _build_row(name: str, values: dict[str, Any], coco_values: dict[str, Any] | None) -> list[object]:
    scores = [values[key] for key in SCORE_COLUMNS]
    if coco_values:
        scores += [coco_values[key] for key in COCO_COLUMNS]
    return [name, values["images"], values["instances"], *map(_format_score, scores)]


def _format_score(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
