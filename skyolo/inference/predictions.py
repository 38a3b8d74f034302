"""YOLOv5's output layout, which every backend's `predict_rows` returns.

A row is the center and size in network pixels, the objectness and the class probabilities. An oriented model appends
the angle, in radians as `RotatedBoxes` has it.
"""

from typing import NamedTuple, Self

import numpy as np

from utils.core.choices import BoxType
from utils.core.types import Array
from utils.structures.box_types import BOX_CLASSES
from utils.structures.boxes import BaseBoxes, Boxes
from utils.structures.instances import Instances

OBJECTNESS_COLUMN = Boxes.column_count
FIRST_CLASS_COLUMN = OBJECTNESS_COLUMN + 1


class Predictions(NamedTuple):
    """A network's n decoded outputs, before any threshold."""

    box_values: Array
    """(n, 4 or 5) in network pixels, in the center form that `box_class.from_center_form` reads."""
    objectness: Array
    """(n,) in 0-1."""
    class_probabilities: Array
    """(n, classes) in 0-1."""
    box_class: type[BaseBoxes] = Boxes

    @classmethod
    def from_rows(cls, rows: Array, box_type: BoxType = "horizontal") -> Self:
        """Split the (n, columns) `rows` of a model of `box_type` into the named fields."""
        box_values, class_probabilities = rows[:, :OBJECTNESS_COLUMN], rows[:, FIRST_CLASS_COLUMN:]
        if box_type == "oriented":
            box_values, class_probabilities = np.column_stack([box_values, rows[:, -1]]), class_probabilities[:, :-1]
        return cls(box_values, rows[:, OBJECTNESS_COLUMN], class_probabilities, BOX_CLASSES[box_type])

    def to_candidates(self, confidence: float, multi_label: bool = False) -> Instances:
        """Return the finite boxes whose score, objectness times class probability, exceeds `confidence`.

        A box takes its best class; with `multi_label`, it appears once for each class that exceeds `confidence`.
        """
        if multi_label:
            row_indices, class_ids = np.nonzero(self.class_probabilities * self.objectness[:, None] > confidence)
        else:
            row_indices, class_ids = np.arange(len(self.objectness)), self.class_probabilities.argmax(1)
        scores = self.class_probabilities[row_indices, class_ids] * self.objectness[row_indices]
        box_values = self.box_values[row_indices]
        is_kept = (scores > confidence) & np.isfinite(box_values).all(1)
        return Instances(self.box_class.from_center_form(box_values[is_kept]), class_ids[is_kept], scores[is_kept])
