"""Ground truth: the objects that a dataset labels in one image."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from utils.core.types import Array
from utils.structures.boxes import BaseBoxes, Boxes, transform_points
from utils.structures.instances import Instances, ObjectFields
from utils.structures.rotated_boxes import RotatedBoxes

MAX_UNIFORM_SCALE_ERROR = 0.02  # two factors that differ by less come from rounding an image's size


@dataclass(frozen=True, eq=False)
class Labels(ObjectFields):
    """The labeled objects of one image, in its pixels."""

    corners: Array
    """(n, 4, 2): the quadrilateral that the source gives, or else the box's corners. It is never clipped."""
    has_outline: Array
    """(n,) whether `corners` came from the source, and so follow the object more closely than its box."""
    is_difficult: Array
    is_crowd: Array
    areas: Array
    """(n,) in source pixels, for scoring by size: the area that the source states, or else the box's."""
    is_point: Array
    """(n,) whether the source gives only a point. It is the mean of `corners`, and the box's size is assumed."""

    @classmethod
    def from_boxes(
        cls, boxes: BaseBoxes, class_ids: ArrayLike, is_difficult: ArrayLike = False, is_crowd: ArrayLike = False
    ) -> Self:
        """Label `boxes` that have no outline. Each other argument is one value, or one for each box."""
        return cls(
            boxes=boxes,
            class_ids=np.full(len(boxes), class_ids, np.int64),
            corners=boxes.corners,
            has_outline=np.zeros(len(boxes), bool),
            is_difficult=np.full(len(boxes), is_difficult, bool),
            is_crowd=np.full(len(boxes), is_crowd, bool),
            areas=boxes.areas,
            is_point=np.zeros(len(boxes), bool),
        )

    @classmethod
    def create_empty(cls) -> Self:
        return cls.from_boxes(Boxes(), 0)

    def transform(self, matrix: Array) -> Self:
        """Move the boxes and corners by a 3 x 3 matrix. `areas` keep their source's value."""
        return replace(self, boxes=self.boxes.transform(matrix), corners=transform_points(self.corners, matrix))

    def scale(self, factors: ArrayLike) -> Self:
        """Multiply x and y by `factors`: one number, or one for each axis."""
        boxes, corners = self.boxes.scale(factors), self.corners * np.asarray(factors)
        if isinstance(boxes, RotatedBoxes) and np.ptp(factors) > MAX_UNIFORM_SCALE_ERROR * np.max(factors):
            # A rectangle on the ground is a parallelogram in non-square pixels, and a box around that one is loose.
            boxes = RotatedBoxes.from_corners(corners).clip(boxes.bounding_boxes)
        return replace(self, boxes=boxes, corners=corners)

    def translate(self, offset: ArrayLike) -> Self:
        return replace(self, boxes=self.boxes.translate(offset), corners=self.corners + np.asarray(offset))

    def to_oriented(self) -> Self:
        """Return the labels with the smallest rotated box around each one's `corners` as its box."""
        return replace(self, boxes=RotatedBoxes.from_corners(self.corners))

    def to_instances(self) -> Instances:
        """Return the labels as detections of confidence 1, to draw, write or score them."""
        return Instances(self.boxes, self.class_ids, np.ones(len(self)))
