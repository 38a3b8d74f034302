"""Annotations as label formats yield them, and their conversion to validated `Labels`."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from utils.core.choices import BoxType
from utils.core.errors import SkyoloError
from utils.core.types import Size
from utils.datasets.classes import IGNORED_CLASS_ID, ClassLookup
from utils.datasets.config import DatasetConfig
from utils.io.input_errors import InputFileError, format_file_message
from utils.structures.boxes import Boxes
from utils.structures.labels import Labels

CLIP_TOLERANCE = 0.01  # pixels; a smaller overshoot is rounding in the label file, and is not reported

BoxTuple = tuple[float, float, float, float]
"""x0, y0, x1, y1. Readers handle one object at a time, where a tuple is much faster than an array."""
ObjectKey = tuple[int, BoxTuple, tuple[float, ...]]
"""An object's class id, its clipped box and, if it is oriented, its corners. Objects with equal keys are duplicates."""
IGNORED_REGION = "\0ignored region"
"""The `Annotation.label` of a box whose content neither trains nor scores. No class can have this name."""


class Annotation(NamedTuple):
    """One object in a label file. Coordinates are pixels of the upright image."""

    label: str | int
    """A class name, or a zero-based class id."""
    box: BoxTuple
    location: str = ""
    """Its position in the file, such as 'line 3'."""
    difficult: bool = False
    crowd: bool = False
    corners: Sequence[float] | None = None
    """x1, y1 ... x4, y4, if the file states them."""
    area: float | None = None
    """In pixels, if the file states an area other than the box's."""
    is_point: bool = False
    """Whether the file states only the box's center."""


@dataclass(frozen=True)
class LabelIssue:
    """An error or a warning about one file of a dataset."""

    file: Path
    location: str
    """The position in `file`, such as 'line 3'; empty for the whole file."""
    message: str
    is_fatal: bool = True
    """Training and validation refuse the dataset. Otherwise they correct it as `message` states."""

    @classmethod
    def from_error(cls, file: Path, error: SkyoloError) -> Self:
        """Convert an error that was raised while reading `file`. It may be about another file, such as a sidecar."""
        if isinstance(error, InputFileError) and error.file == file:
            return cls(file, error.location, error.reason)
        return cls(file, "", str(error))

    def __str__(self) -> str:
        return format_file_message(self.file, self.location, self.message)


class LabelCleaner:
    """Applies the rules that all formats share: class lookup, clipping, and dropping empty or duplicate boxes."""

    def __init__(
        self, config: DatasetConfig, classes: ClassLookup | None = None, box_type: BoxType = "horizontal"
    ) -> None:
        self.ignored_regions: list[BoxTuple] = []
        """The boxes of the IGNORED_REGION annotations that were cleaned."""
        self._classes = classes or ClassLookup(config)
        self._is_oriented = box_type == "oriented"
        self._keeps_difficult_flag = not config.count_difficult

    def clean_annotations(
        self, items: Iterable[Annotation | LabelIssue], file: Path, size: Size, seen_keys: set[ObjectKey] | None = None
    ) -> tuple[Labels, list[LabelIssue]]:
        """Return the valid objects among `items`, which were read from `file` for an image of `size`, and all issues.

        Pass the same `seen_keys` for all files of one image, so that duplicates across those files are dropped too.
        """
        objects: dict[ObjectKey, Annotation] = {}
        issues: list[LabelIssue] = []
        seen_keys = set() if seen_keys is None else seen_keys
        width, height = size
        for item in items:
            if isinstance(item, LabelIssue):
                issues.append(item)
                continue
            if item.label == IGNORED_REGION:
                self.ignored_regions.append(item.box)
                continue
            class_id = self._classes.get_class_id(item.label)
            if class_id == IGNORED_CLASS_ID:
                continue
            if class_id is None:
                issues.append(LabelIssue(file, item.location, self._classes.describe_unknown(item.label)))
                continue
            x0, y0, x1, y1 = item.box
            is_inside = 0 <= x0 < x1 <= width and 0 <= y0 < y1 <= height  # nearly all boxes, which need no other check
            box, issue = (item.box, None) if is_inside else _clip_box(item, size, file)
            outline = tuple(item.corners or ()) if self._is_oriented else ()  # two boxes of an X share their bounds
            if box and (key := (class_id, box, outline)) in seen_keys:
                issue = _create_warning(file, item, "dropped a repeated box.")
            elif box:
                seen_keys.add(key)
                objects[key] = item
            if issue:
                issues.append(issue)
        return self._build_labels(objects), issues

    def _build_labels(self, objects: dict[ObjectKey, Annotation]) -> Labels:
        if not objects:
            return Labels.create_empty()
        class_ids, clipped_boxes, _ = zip(*objects, strict=True)
        *_, difficult_flags, crowd_flags, stated_corners, stated_areas, point_flags = zip(
            *objects.values(), strict=True
        )
        count = len(objects)
        boxes = Boxes(np.fromiter(chain.from_iterable(clipped_boxes), np.float64).reshape(count, -1))
        corners, has_outline = boxes.corners, np.zeros(count, bool)
        if any(stated_corners):
            has_outline = np.array(list(map(bool, stated_corners)))
            corners[has_outline] = np.array(list(filter(None, stated_corners))).reshape(-1, 4, 2)
        is_point = np.array(point_flags, bool)
        if any(point_flags):  # the unclipped box, whose center is the point
            corners[is_point] = Boxes([item.box for item in objects.values() if item.is_point]).corners
        areas = [
            (x1 - x0) * (y1 - y0) if stated_area is None else stated_area  # for a few boxes, faster than boxes.areas
            for (x0, y0, x1, y1), stated_area in zip(clipped_boxes, stated_areas, strict=True)
        ]
        return Labels(
            boxes=boxes,
            class_ids=np.array(class_ids, np.int64),
            corners=corners,
            has_outline=has_outline,
            is_difficult=np.array(difficult_flags, bool) if self._keeps_difficult_flag else np.zeros(count, bool),
            is_crowd=np.array(crowd_flags, bool),
            areas=np.array(areas, np.float64),
            is_point=is_point,
        )


def _clip_box(annotation: Annotation, size: Size, file: Path) -> tuple[BoxTuple | None, LabelIssue | None]:
    """Return the part of the annotation's box inside an image of `size`, or None to drop it; and the issue, if any."""
    (x0, y0, x1, y1), (width, height) = annotation.box, size
    if not math.isfinite(x0 + y0 + x1 + y1):
        return None, LabelIssue(file, annotation.location, "a coordinate is not a finite number.")
    if x1 < x0 or y1 < y0:
        return None, LabelIssue(file, annotation.location, "the box has a negative width or height.")
    left, top, right, bottom = max(x0, 0), max(y0, 0), min(x1, width), min(y1, height)
    if right <= left or bottom <= top:
        return None, _create_warning(file, annotation, "dropped a box with no area inside the image.")
    overshoot = max(-x0, -y0, x1 - width, y1 - height)
    issue = _create_warning(file, annotation, "clipped a box to the image.") if overshoot > CLIP_TOLERANCE else None
    return (left, top, right, bottom), issue


def _create_warning(file: Path, annotation: Annotation, message: str) -> LabelIssue:
    return LabelIssue(file, annotation.location, message, is_fatal=False)
