"""From a network's candidate boxes to detections: thresholds, class filters and NMS."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from models.checkpoints.info import ModelInfo
from skyolo.inference.predictions import Predictions
from skyolo.options.inference import BEST_THRESHOLD, DetectorOptions, InferenceOptions
from utils.core.choices import BoxType
from utils.core.errors import SkyoloError
from utils.core.types import Array
from utils.ops.nms import batched_nms
from utils.structures.box_types import BOX_CLASSES
from utils.structures.instances import Instances


@dataclass(frozen=True)
class PostProcessor:
    """The settings of post-processing, and their NumPy implementation. A backend may apply them on its own device."""

    confidence: float
    """Scores must exceed this."""
    iou: float
    """NMS suppresses a box whose IoU with a better one exceeds this."""
    classes: tuple[int, ...] | None = None
    """The class ids to keep; None keeps all."""
    agnostic: bool = False
    """Whether NMS suppresses across classes."""
    multi_label: bool = False
    """Whether a box is reported for each class whose score exceeds `confidence`, not only for its best."""
    max_candidates: int | None = None
    """The limit on the boxes of one tile that enter NMS."""
    max_detections: int | None = None
    """The limit for one input. The pipeline applies it after merging the tiles."""
    skips_nms: bool = False
    """Whether to return the candidates, so that a caller can pool several passes before NMS."""

    @classmethod
    def from_options(cls, options: InferenceOptions, info: ModelInfo | None = None) -> Self:
        """Read the thresholds and --max-det, and the class filters of detect.py and `Detector`.

        `info` supplies the value of --conf-thres best.
        """
        confidence = resolve_confidence(options.conf_thres, info)
        postprocessor = cls(confidence, options.iou_thres, max_detections=options.max_det)
        if isinstance(options, DetectorOptions):
            return replace(postprocessor, classes=options.classes, agnostic=options.agnostic_nms)
        return postprocessor

    def select_from_rows(self, rows: Array, box_type: BoxType = "horizontal") -> Instances:
        """Return the detections among one image's `rows` of `Backend.predict_rows`, for a model of `box_type`."""
        if not len(rows):
            return Instances.create_empty(BOX_CLASSES[box_type])
        predictions = Predictions.from_rows(rows, box_type)
        return self.select_detections(predictions.to_candidates(self.confidence, self.multi_label))

    def select_detections(self, candidates: Instances) -> Instances:
        """Filter `candidates` and run NMS. The result is float64 and sorted best first, unless `skips_nms`."""
        is_kept = candidates.scores > self.confidence
        if self.classes is not None:
            is_kept &= np.isin(candidates.class_ids, self.classes)
        if not is_kept.all():
            candidates = candidates[is_kept]
        if self.max_candidates and len(candidates) > self.max_candidates:
            candidates = candidates[np.argsort(-candidates.scores, kind="stable")[: self.max_candidates]]
        if self.skips_nms:
            return candidates
        group_ids = np.zeros_like(candidates.class_ids) if self.agnostic else candidates.class_ids
        kept_indices = batched_nms(candidates.boxes, candidates.scores, group_ids, self.iou)
        return Instances(
            boxes=candidates.boxes[kept_indices].to_float64(),
            class_ids=candidates.class_ids[kept_indices],
            scores=candidates.scores[kept_indices].astype(np.float64),
        )


def resolve_confidence(conf_thres: float | str, info: ModelInfo | None) -> float:
    """Return the number that --conf-thres stands for: itself, or for `best`, the one that `info` records."""
    if conf_thres != BEST_THRESHOLD:
        return float(conf_thres)
    if info is None or info.best_conf_thres is None:
        raise SkyoloError(
            "--conf-thres best needs weights that record the threshold of their best F1, as train.py's best.pt and "
            "its exports do. These do not: run val.py, and give its best_conf_thres as a number."
        )
    return info.best_conf_thres
