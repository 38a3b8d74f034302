"""The scoring rules of COCO, YOLOv5, Pascal VOC 2007 and DOTA."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from utils.core.choices import BoxType
from utils.core.types import Array
from utils.metrics.matching import match_best_only, match_greedily

COCO_IOU_THRESHOLDS = tuple(np.linspace(0.5, 0.95, 10))
IOU_75_INDEX = 5  # of 0.75 in COCO_IOU_THRESHOLDS
RECALLS = np.linspace(0, 1, 101)
VOC_RECALLS = np.arange(0.0, 1.1, 0.1)  # as the devkit computes them, rounding included
VOC_BOX_MARGIN = 0.5  # VOC counts both end pixels, which adds 1 to each width and height


def interpolate_precision(recall_levels: Array, recall: Array, precision: Array) -> Array:
    """Return the highest precision at or beyond each of `recall_levels`, or 0 where that recall is never reached."""
    return np.append(_compute_envelope(precision), 0)[recall.searchsorted(recall_levels)]


def _compute_envelope(precision: Array) -> Array:
    """Return the maximum of each value and all later ones."""
    return np.maximum.accumulate(precision[::-1])[::-1]


def compute_coco_ap(recall: Array, precision: Array) -> float:
    """Return the mean of the interpolated precision at 101 recall levels."""
    return float(interpolate_precision(RECALLS, recall, precision).mean())


def _compute_voc_ap(recall: Array, precision: Array) -> float:
    return float(interpolate_precision(VOC_RECALLS, recall, precision).mean())


def _compute_yolov5_ap(recall: Array, precision: Array) -> float:
    """YOLOv5 extends the curve to recall 1 and precision 0, and so credits recall that was never reached."""
    if not len(recall):
        return 0.0
    heights = np.interp(RECALLS, np.r_[0, recall, 1], _compute_envelope(np.r_[1, precision, 0]))
    return float((heights[1:] + heights[:-1]).mean() / 2)


@dataclass(frozen=True)
class Protocol:
    """The rules by which one benchmark matches detections to labels and computes average precision (AP)."""

    iou_thresholds: tuple[float, ...]
    match_detections: Callable[[int, Array, Array, Array], Array]
    compute_ap: Callable[[Array, Array], float]
    """Takes one class's (n,) recall and precision after each detection, best first."""
    box_margin: float = 0
    """Pixels by which each side of a horizontal box moves outwards. Polygons are scored as they are."""
    ignores_difficult: bool = True
    has_sizes_and_crowds: bool = False
    matches_by_distance: bool = False
    """Whether a detection matches by its center's distance from a point label, and not by IoU."""


PROTOCOLS = {
    "coco": Protocol(COCO_IOU_THRESHOLDS, match_greedily, compute_coco_ap, has_sizes_and_crowds=True),
    "yolov5": Protocol(COCO_IOU_THRESHOLDS, match_best_only, _compute_yolov5_ap, ignores_difficult=False),
    "voc07": Protocol((0.5,), match_best_only, _compute_voc_ap, box_margin=VOC_BOX_MARGIN),
    # VOC's devkit accepts an overlap of exactly 0.5; DOTA's does not.
    "dota": Protocol((float(np.nextafter(0.5, 1)),), match_best_only, _compute_voc_ap, box_margin=VOC_BOX_MARGIN),
    "distance": Protocol((0.0,), match_greedily, compute_coco_ap, matches_by_distance=True),
}
DOTA_TASK1 = replace(PROTOCOLS["dota"], iou_thresholds=tuple(np.nextafter(COCO_IOU_THRESHOLDS, 1)))
"""DOTA's server scores oriented boxes at each of COCO's thresholds."""


def get_protocol(name: str, box_type: BoxType) -> Protocol:
    """Return the rules that the protocol `name` has for `box_type`."""
    return DOTA_TASK1 if (name, box_type) == ("dota", "oriented") else PROTOCOLS[name]
