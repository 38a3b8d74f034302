"""Matching detections to labels, for a whole dataset at once.

Matching works on the list of overlapping (detection, label) pairs, so a scene with a hundred thousand boxes costs no
more than as many boxes spread over many images.
"""

from collections.abc import Sequence, Sized
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from utils.core.choices import BoxType
from utils.core.types import Array
from utils.datasets.samples import Sample
from utils.metrics.polygons import find_polygon_pairs
from utils.ops.neighbors import find_overlapping_pairs
from utils.structures.boxes import BaseBoxes, Boxes
from utils.structures.instances import Instances
from utils.structures.labels import Labels
from utils.structures.rotated_boxes import RotatedBoxes

UNMATCHED = -1
MIN_CACHED_IOU = 0.1


class Pairs(NamedTuple):
    """Overlapping detections and labels, as (n,) arrays, sorted by detection and then by its order of preference."""

    detection_indices: Array
    label_indices: Array
    overlaps: Array

    def select_rows(self, index: Array) -> "Pairs":
        """Return the pairs that a mask or an array of indices selects."""
        return Pairs(*(values[index] for values in self))

    def sort_by_preference(self, prefer_last_label: bool = False) -> "Pairs":
        """Return the pairs by detection, then by falling overlap, and then by label."""
        tiebreakers = -self.label_indices if prefer_last_label else self.label_indices
        return self.select_rows(np.lexsort((tiebreakers, -self.overlaps, self.detection_indices)))


@dataclass(frozen=True)
class EvaluationData:
    """The labels of all images, and their detections with the best first, each with the index of its image."""

    labels: Labels
    label_image_indices: Array
    detections: Instances
    detection_image_indices: Array
    point_radii: Array | None = None
    """(images, 2): how far a detection's center may be from a point label, along x and y. None is half of its box."""
    has_cut_labels: bool = False
    """Whether `is_difficult` marks the labels that the edge of a window or a labeled area cuts."""
    cached_pairs: Pairs | None = None
    """The pairs of any classes with an IoU of MIN_CACHED_IOU or more."""

    @classmethod
    def from_images(cls, labels_by_image: Sequence[Labels], detections_by_image: Sequence[Instances]) -> Self:
        """Concatenate each image's labels and detections, both in that image's pixels."""
        detections = Instances.concatenate(detections_by_image)
        order = np.argsort(-detections.scores, kind="stable")
        return cls(
            labels=Labels.concatenate(labels_by_image),
            label_image_indices=_compute_image_indices(labels_by_image),
            detections=detections[order],
            detection_image_indices=_compute_image_indices(detections_by_image)[order],
        )

    @classmethod
    def from_samples(cls, samples: Sequence[Sample], detections_by_sample: Sequence[Instances]) -> Self:
        """Like `from_images`, but without the detections that a sample's labels can neither confirm nor refute."""
        scored_detections = [
            sample.select_scored(detections) for sample, detections in zip(samples, detections_by_sample, strict=True)
        ]
        data = cls.from_images([sample.labels for sample in samples], scored_detections)
        return replace(
            data,
            point_radii=np.array([sample.point_radii or (0, 0) for sample in samples], float),
            has_cut_labels=any(sample.window or sample.labeled_area for sample in samples),
        )

    @property
    def box_type(self) -> BoxType:
        is_oriented = any(isinstance(part.boxes, RotatedBoxes) for part in (self.labels, self.detections))
        return "oriented" if is_oriented else "horizontal"

    @property
    def label_corners(self) -> Array:
        """(n, 4, 2): the outline of each label that is scored. For oriented boxes, it is the source's own."""
        labels = self.labels
        is_outline_scored = labels.has_outline & (self.box_type == "oriented")
        return np.where(is_outline_scored[:, None, None], labels.corners, labels.boxes.corners)

    def cache_pairs(self) -> Self:
        """Return this data with `cached_pairs`, so that scoring, the confusion matrix and errors share one search."""
        return replace(self, cached_pairs=self.find_pairs(MIN_CACHED_IOU, agnostic=True))

    def find_pairs(
        self, min_overlap: float, *, box_margin: float = 0, coco_rules: bool = False, agnostic: bool = False
    ) -> Pairs:
        """Return the pairs of one image and class (any class if `agnostic`) that overlap by `min_overlap` or more.

        Each side of a horizontal box is first moved outwards by `box_margin` pixels. The overlap is the IoU; with
        `coco_rules`, that with a crowd label is the fraction of the detection inside the crowd.
        """
        is_crowd = self.labels.is_crowd & coco_rules
        box_margin = box_margin if self.box_type == "horizontal" else 0
        if (pairs := self.cached_pairs) is None or min_overlap < MIN_CACHED_IOU or box_margin:
            pairs = self._search_pairs(np.flatnonzero(~is_crowd), min_overlap, agnostic, box_margin)
        else:
            is_close = (pairs.overlaps >= min_overlap) & ~is_crowd[pairs.label_indices]
            pairs = pairs.select_rows(is_close & (agnostic or self.have_same_class(pairs)))
        if is_crowd.any():
            crowd_pairs = self._search_pairs(np.flatnonzero(is_crowd), min_overlap, agnostic, box_margin, use_ioa=True)
            pairs = Pairs(*map(np.concatenate, zip(pairs, crowd_pairs, strict=True)))
        # Among equal overlaps COCO takes the last label, and the other protocols take the first.
        return pairs.sort_by_preference(prefer_last_label=coco_rules)

    def find_pairs_by_distance(self) -> Pairs:
        """Return the pairs of one image and class in which the detection's center is within the label's radius.

        The overlap falls from 1 at the label's center to 0 at that radius. A label that is not a point has the
        ellipse that touches the sides of its bounding box.
        """
        labels, centers = self.labels, self.detections.boxes.centers
        radii = labels.boxes.bounding_boxes.sizes / 2
        if self.point_radii is not None:
            radii = np.where(labels.is_point[:, None], self.point_radii[self.label_image_indices], radii)
        reaches = Boxes.from_center_form(np.column_stack([labels.corners.mean(1), 2 * radii]))
        detection_groups, label_groups = self._compute_groups(agnostic=False)
        label_indices, detection_indices, overlaps = find_overlapping_pairs(
            reaches, label_groups, Boxes.from_extents(centers - 1, centers + 1), detection_groups, 0, _compute_closeness
        )
        return Pairs(detection_indices, label_indices, overlaps).sort_by_preference()

    def have_same_class(self, pairs: Pairs) -> Array:
        """Return the mask of the `pairs` whose detection has its label's class."""
        return np.asarray(
            self.detections.class_ids[pairs.detection_indices] == self.labels.class_ids[pairs.label_indices]
        )

    def _search_pairs(
        self, label_indices: Array, min_overlap: float, agnostic: bool, box_margin: float = 0, use_ioa: bool = False
    ) -> Pairs:
        """Return, unsorted, the pairs of any detection with one of `label_indices`."""
        detection_groups, label_groups = self._compute_groups(agnostic)
        boxes, label_boxes = self.detections.boxes, self.labels.boxes[label_indices]
        if box_margin:
            boxes, label_boxes = boxes.expand(box_margin), label_boxes.expand(box_margin)
        label_groups = label_groups[label_indices]
        if self.box_type == "oriented":
            boxes = boxes if isinstance(boxes, RotatedBoxes) else RotatedBoxes.from_corners(boxes.corners)
            detection_indices, subset_indices, overlaps = find_polygon_pairs(
                boxes, detection_groups, self.label_corners[label_indices], label_groups, min_overlap, use_ioa
            )
        else:
            # The labels are the queries: a query costs more than an indexed box, and detections far outnumber labels.
            overlap = _compute_crowd_overlap if use_ioa else BaseBoxes.compute_iou
            subset_indices, detection_indices, overlaps = find_overlapping_pairs(
                label_boxes, label_groups, boxes, detection_groups, min_overlap, overlap
            )
        return Pairs(detection_indices, label_indices[subset_indices], overlaps)

    def _compute_groups(self, agnostic: bool) -> tuple[Array, Array]:
        """Return an id for each detection and each label that is equal within one image and class."""
        if agnostic:
            return self.detection_image_indices, self.label_image_indices
        keys = np.concatenate([self.detection_image_indices, self.label_image_indices]).astype(np.int64) << 32
        keys |= np.concatenate([self.detections.class_ids, self.labels.class_ids])
        _, groups = np.unique(keys, return_inverse=True)
        return groups[: len(self.detections)], groups[len(self.detections) :]


def _compute_closeness(reaches: BaseBoxes, boxes: BaseBoxes) -> Array:
    """Return 1 less the distance between the centers, in units of half the size of `reaches`."""
    return np.asarray(1 - np.hypot(*((boxes.centers - reaches.centers) / (reaches.sizes / 2)).T))


def _compute_crowd_overlap(crowd_boxes: BaseBoxes, boxes: BaseBoxes) -> Array:
    return boxes.compute_ioa(crowd_boxes)


def _compute_image_indices(objects_by_image: Sequence[Sized]) -> Array:
    # NumPy 1.26 on Windows defaults to int32, which the keys that are built from these indices overflow.
    return np.repeat(np.arange(len(objects_by_image), dtype=np.int64), list(map(len, objects_by_image)))


def find_run_starts(sorted_values: Array) -> Array:
    """Return the index at which each run of equal, non-negative values starts."""
    return np.flatnonzero(np.diff(sorted_values, prepend=-1))


def match_greedily(detection_count: int, detection_indices: Array, label_indices: Array, is_reusable: Array) -> Array:
    """Apply COCO's rule: each detection, best first, takes the first label of its pairs that is still unmatched.

    The indices are those of `Pairs`, and `is_reusable` marks the labels that may match several detections. Return the
    (`detection_count`,) index of each detection's label, or UNMATCHED.
    """
    matches = np.full(detection_count, UNMATCHED)
    is_available = np.ones(len(is_reusable), bool)
    # Each round matches every detection whose preferred label no better pending detection could take.
    while len(detection_indices):
        best_detection_by_label = np.full(len(is_reusable), detection_count)
        np.minimum.at(best_detection_by_label, label_indices, detection_indices)
        starts = find_run_starts(detection_indices)
        pending, preferred_labels = detection_indices[starts], label_indices[starts]
        is_final = (best_detection_by_label[preferred_labels] == pending) | is_reusable[preferred_labels]
        matched_labels = preferred_labels[is_final]
        matches[pending[is_final]] = matched_labels
        is_available[matched_labels] = is_reusable[matched_labels]
        is_pending = (matches[detection_indices] == UNMATCHED) & is_available[label_indices]
        detection_indices, label_indices = detection_indices[is_pending], label_indices[is_pending]
    return matches


def match_best_only(detection_count: int, detection_indices: Array, label_indices: Array, is_reusable: Array) -> Array:
    """Apply VOC's and YOLOv5's rule: as `match_greedily`, but a detection tries only its first label."""
    starts = find_run_starts(detection_indices)
    return match_greedily(detection_count, detection_indices[starts], label_indices[starts], is_reusable)
