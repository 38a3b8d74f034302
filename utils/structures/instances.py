"""Objects as named fields of one length, which are indexed and concatenated together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from utils.structures.boxes import BaseBoxes, Boxes, Index


@dataclass(frozen=True, eq=False)
class ObjectFields:
    """n objects. Every field, a subclass's too, is an array or a set of boxes whose first axis has length n."""

    boxes: BaseBoxes
    class_ids: np.ndarray
    """(n,) int64, from zero."""

    def __post_init__(self) -> None:
        if len({len(values) for values in vars(self).values()}) > 1:
            lengths = {name: len(values) for name, values in vars(self).items()}
            raise ValueError(f"The fields of {type(self).__name__} must have one length, got {lengths}.")

    def __len__(self) -> int:
        return len(self.class_ids)

    def __getitem__(self, index: Index) -> Self:
        return type(self)(**{name: values[index] for name, values in vars(self).items()})

    def with_boxes(self, boxes: BaseBoxes) -> Self:
        return replace(self, boxes=boxes)

    @classmethod
    def create_empty(cls) -> Self:
        raise NotImplementedError

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Join `parts` in order. Empty ones are skipped, so their box type does not matter."""
        filled_parts = [part for part in parts if len(part)]
        if not filled_parts:
            return parts[0] if parts else cls.create_empty()
        fields: dict[str, Any] = {}
        for name, first_values in vars(filled_parts[0]).items():
            join = first_values.concatenate if isinstance(first_values, BaseBoxes) else np.concatenate
            fields[name] = join([getattr(part, name) for part in filled_parts])
        return cls(**fields)


@dataclass(frozen=True, eq=False)
class Instances(ObjectFields):
    """Detections: boxes in pixels, class ids, and confidences."""

    scores: np.ndarray
    """(n,) confidences in 0-1."""

    @classmethod
    def create_empty(cls, box_class: type[BaseBoxes] = Boxes) -> Self:
        return cls(box_class(), np.zeros(0, np.int64), np.zeros(0))

    def sort_by_score(self) -> Self:
        """Return the instances with the best first; equal scores keep their order."""
        return self[np.argsort(-self.scores, kind="stable")]

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[float]] | np.ndarray, box_type: type[BaseBoxes] = Boxes) -> Self:
        """Read rows of a box's values, its confidence and its class id, as journals and torch.hub hold them."""
        table = np.asarray(rows, np.float64).reshape(-1, box_type.column_count + 2)
        return cls(box_type(table[:, :-2]), table[:, -1].astype(np.int64), table[:, -2])

    def to_rows(self) -> np.ndarray:
        """Return the float64 rows that `from_rows` reads."""
        return np.column_stack([self.boxes.array.astype(np.float64), self.scores, self.class_ids])


def zip_fields(*fields: np.ndarray) -> Iterator[tuple[Any, ...]]:
    """Yield each object's values of `fields` as Python numbers and lists, which format faster than NumPy's."""
    return zip(*(values.tolist() for values in fields), strict=True)
