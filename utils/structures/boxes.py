"""The interface of all box types, and its horizontal implementation.

Coordinates are pixels, with x to the right and y down; pixel i spans i to i + 1. Operations on two sets of boxes pair
them by index, and a set of one box pairs with every box of the other.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

Index = np.ndarray | slice | list[int]
MIN_AREA = 1e-12  # the divisor in place of an empty box's area


class BaseBoxes(ABC):
    """n boxes of one type. `array` is (n, `column_count`) floats, and only the subclass knows what they mean."""

    __slots__ = ("array",)
    column_count: ClassVar[int]

    def __init__(self, array: ArrayLike = ()) -> None:
        values = np.asarray(array)
        if values.dtype.kind != "f":  # areas overflow int32 at 46,341 px a side
            values = values.astype(np.float64)
        if values.size and values.shape[-1] != self.column_count:
            raise ValueError(f"{type(self).__name__} needs {self.column_count} columns, got shape {values.shape}.")
        self.array = values.reshape(-1, self.column_count)

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Index) -> Self:
        if isinstance(index, np.ndarray) and index.dtype != bool:
            return type(self)(self.array.take(index, 0))  # several times as fast as indexing rows
        return type(self)(self.array[index])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.array!r})"

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(np.concatenate([part.array for part in parts]) if parts else ())

    @classmethod
    @abstractmethod
    def from_corners(cls, corners: np.ndarray) -> Self:
        """Return the smallest box of this type around each of (n, k, 2) point sets."""

    @classmethod
    @abstractmethod
    def from_center_form(cls, values: np.ndarray) -> Self:
        """Read (n, `column_count`) values as heads predict them: center x and y, width, height[, angle]."""

    @abstractmethod
    def to_center_form(self) -> np.ndarray:
        """Return the values that `from_center_form` reads."""

    @property
    @abstractmethod
    def corners(self) -> np.ndarray:
        """(n, 4, 2) points: top left, bottom left, bottom right and top right, before any rotation."""

    @property
    @abstractmethod
    def bounding_boxes(self) -> "Boxes":
        """The smallest horizontal box around each box."""

    @property
    @abstractmethod
    def centers(self) -> np.ndarray:
        """(n, 2) x and y."""

    @property
    @abstractmethod
    def sizes(self) -> np.ndarray:
        """(n, 2) width and height, along each box's own axes."""

    @property
    def areas(self) -> np.ndarray:
        sizes = self.sizes
        return sizes[:, 0] * sizes[:, 1]

    @property
    def is_finite(self) -> np.ndarray:
        return np.isfinite(self.array).all(1)

    @abstractmethod
    def compute_intersection(self, other: "BaseBoxes") -> np.ndarray:
        """Return the (n,) area that each box shares with its partner in `other`."""

    def compute_iou(self, other: "BaseBoxes") -> np.ndarray:
        """Return the (n,) intersection over the union of each pair."""
        intersection = self.compute_intersection(other)
        return intersection / np.maximum(self.areas + other.areas - intersection, MIN_AREA)

    def compute_ioa(self, other: "BaseBoxes") -> np.ndarray:
        """Return the (n,) fraction of each box that lies inside its partner in `other`."""
        return self.compute_intersection(other) / np.maximum(self.areas, MIN_AREA)

    @abstractmethod
    def clip(self, bounds: "Boxes") -> Self:
        """Return the smallest box of the same angle around each box's part inside `bounds`; with none, of no area."""

    @abstractmethod
    def unite_groups(self, group_ids: np.ndarray) -> Self:
        """Return, for each box, a box around all boxes that have its id in the (n,) `group_ids`."""

    def transform(self, matrix: np.ndarray) -> Self:
        """Return the box around each box's corners after a 3 x 3 affine or perspective transform."""
        return self.from_corners(transform_points(self.corners, matrix))

    @abstractmethod
    def expand(self, margins: ArrayLike) -> Self:
        """Move every side outwards by `margins`: one number, one for each of a box's axes, or (n, 2)."""

    def select_where(self, mask: np.ndarray, other: Self) -> Self:
        """Return this set's box where the (n,) `mask` is true, and `other`'s elsewhere."""
        return type(self)(np.where(mask[:, None], self.array, other.array))

    def to_float64(self) -> Self:
        return type(self)(self.array.astype(np.float64, copy=False))

    @abstractmethod
    def scale(self, factors: ArrayLike) -> Self:
        """Multiply x and y by `factors`: one number, or one for each axis. They must be positive."""

    @abstractmethod
    def translate(self, offset: ArrayLike) -> Self:
        """Add an (x, y) `offset`."""


class Boxes(BaseBoxes):
    """Horizontal boxes, as rows x0, y0, x1, y1."""

    __slots__ = ()
    column_count = 4

    @classmethod
    def from_size(cls, size: tuple[int, int]) -> Self:
        """Return the one box that covers an image of this width and height."""
        return cls((0, 0, *size))

    @classmethod
    def from_extents(cls, top_left: np.ndarray, bottom_right: np.ndarray) -> Self:
        """Build boxes from their (n, 2) smallest and largest x and y."""
        return cls(np.concatenate([top_left, bottom_right], 1))

    @classmethod
    def from_corners(cls, corners: np.ndarray) -> Self:
        return cls.from_extents(corners.min(1), corners.max(1))

    @classmethod
    def from_center_form(cls, values: np.ndarray) -> Self:
        centers, half_sizes = values[:, :2], values[:, 2:] / 2
        return cls.from_extents(centers - half_sizes, centers + half_sizes)

    def to_center_form(self) -> np.ndarray:
        return np.concatenate([self.centers, self.sizes], 1)

    @property
    def top_left(self) -> np.ndarray:
        """(n, 2) x0 and y0."""
        return self.array[:, :2]

    @property
    def bottom_right(self) -> np.ndarray:
        """(n, 2) x1 and y1."""
        return self.array[:, 2:]

    @property
    def corners(self) -> np.ndarray:
        return self.array[:, [0, 1, 0, 3, 2, 3, 2, 1]].reshape(-1, 4, 2)

    @property
    def bounding_boxes(self) -> "Boxes":
        return self

    @property
    def centers(self) -> np.ndarray:
        return (self.top_left + self.bottom_right) / 2

    @property
    def sizes(self) -> np.ndarray:
        return self.bottom_right - self.top_left

    @property
    def areas(self) -> np.ndarray:
        x0, y0, x1, y1 = self.array.T  # whole columns: NumPy is slow on an inner axis of length two
        return (x1 - x0) * (y1 - y0)

    def compute_intersection(self, other: BaseBoxes) -> np.ndarray:
        if not isinstance(other, Boxes):
            return other.compute_intersection(self)
        (x0, y0, x1, y1), (other_x0, other_y0, other_x1, other_y1) = self.array.T, other.array.T
        width = np.minimum(x1, other_x1) - np.maximum(x0, other_x0)
        height = np.minimum(y1, other_y1) - np.maximum(y0, other_y0)
        return np.maximum(width, 0) * np.maximum(height, 0)

    def clip(self, bounds: "Boxes") -> Self:
        return type(self)(self.array.clip(bounds.array[:, [0, 1, 0, 1]], bounds.array[:, [2, 3, 2, 3]]))

    def unite_groups(self, group_ids: np.ndarray) -> Self:
        return self.from_extents(*compute_group_extents(self.top_left, self.bottom_right, group_ids))

    def expand(self, margins: ArrayLike) -> Self:
        return self.from_extents(self.top_left - np.asarray(margins), self.bottom_right + np.asarray(margins))

    def scale(self, factors: ArrayLike) -> Self:
        return type(self)(self.array * np.resize(factors, 4))

    def translate(self, offset: ArrayLike) -> Self:
        return type(self)(self.array + np.tile(offset, 2))


def transform_points(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Apply a 3 x 3 affine or perspective `matrix` to (..., 2) points."""
    homogeneous = points @ matrix[:, :2].T + matrix[:, 2]
    return homogeneous[..., :2] / homogeneous[..., 2:]


def compute_group_extents(lows: np.ndarray, highs: np.ndarray, group_ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return, for each row, the minimum of the (n, 2) `lows` and the maximum of the `highs` over the row's group."""
    _, first_indices, group_indices = np.unique(group_ids, return_index=True, return_inverse=True)
    group_lows, group_highs = lows[first_indices], highs[first_indices]
    np.minimum.at(group_lows, group_indices, lows)
    np.maximum.at(group_highs, group_indices, highs)
    return group_lows[group_indices], group_highs[group_indices]
