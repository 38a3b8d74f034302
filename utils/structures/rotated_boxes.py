"""Rectangles at any angle."""

from types import ModuleType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from utils.structures.boxes import MIN_AREA, BaseBoxes, Boxes, compute_group_extents

CORNER_SIGNS = np.array([(-1, -1), (-1, 1), (1, 1), (1, -1)])
EDGE_TOLERANCE = 1e-9  # pixels; a point that rounding puts just outside an edge is on it
ROUNDING_FACTOR = 16  # times a dtype's epsilon, it bounds the relative error of a sum of a few products

Columns = Any
"""The five columns of `RotatedBoxes.array`. They are tensors if `array_module` is torch, as in NMS on a GPU."""


class RotatedBoxes(BaseBoxes):
    """Rotated rectangles, as rows center x, center y, width, height, angle.

    The angle is in radians, from the x axis to the width's axis, and positive towards y: clockwise on screen. Any angle
    is accepted. `from_corners` returns the long side as the width, with an angle in [-pi/2, pi/2).
    """

    __slots__ = ()
    column_count = 5

    @classmethod
    def from_corners(cls, corners: np.ndarray) -> Self:
        # The smallest rectangle has a side along an edge of the convex hull, which joins two of the points.
        first, second = np.triu_indices(corners.shape[1], 1)
        directions = corners[:, second] - corners[:, first]
        candidate_angles = np.arctan2(directions[..., 1], directions[..., 0])
        origins = corners[:, 0]
        offsets = corners - origins[:, None]
        extents = np.ptp(_rotate_points(offsets[:, None], -candidate_angles[:, :, None]), axis=2)
        angles = np.take_along_axis(candidate_angles, extents.prod(2).argmin(1)[:, None], 1)[:, 0]
        local_corners = _rotate_points(offsets, -angles[:, None])
        return cls._from_extents(origins, angles, local_corners.min(1), local_corners.max(1)).normalize_angles()

    @classmethod
    def _from_extents(cls, origins: np.ndarray, angles: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> Self:
        """Build boxes that span `lows` to `highs`, both (n, 2), in frames at `origins` that are turned by `angles`."""
        return cls(np.column_stack([origins + _rotate_points((lows + highs) / 2, angles), highs - lows, angles]))

    def normalize_angles(self) -> Self:
        """Return the same rectangles with the long side as the width and the angle in [-pi/2, pi/2)."""
        is_upright = self.sizes[:, 1] > self.sizes[:, 0]
        angles = (self.angles + is_upright * np.pi / 2 + np.pi / 2) % np.pi - np.pi / 2
        angles[angles >= np.pi / 2] -= np.pi  # the remainder of a tiny negative number rounds to pi
        return type(self)(np.column_stack([self.centers, self.sizes.max(1), self.sizes.min(1), angles]))

    @classmethod
    def from_center_form(cls, values: np.ndarray) -> Self:
        return cls(values)

    def to_center_form(self) -> np.ndarray:
        return self.array

    @property
    def centers(self) -> np.ndarray:
        return self.array[:, :2]

    @property
    def sizes(self) -> np.ndarray:
        return self.array[:, 2:4]

    @property
    def angles(self) -> np.ndarray:
        return self.array[:, 4]

    @property
    def corners(self) -> np.ndarray:
        return self.centers[:, None] + _rotate_points(CORNER_SIGNS * self.sizes[:, None] / 2, self.angles[:, None])

    @property
    def bounding_boxes(self) -> Boxes:
        return Boxes(np.column_stack(compute_bounds(self.array.T)))

    def _to_local_frame(self, points: np.ndarray) -> np.ndarray:
        """Express (n, k, 2) points in each box's frame, where it is horizontal and centered on the origin."""
        return _rotate_points(points - self.centers[:, None], -self.angles[:, None])

    def compute_intersection(self, other: BaseBoxes) -> np.ndarray:
        if isinstance(other, RotatedBoxes):
            return intersect_rectangles(self.array.T, other.array.T)
        return self.compute_polygon_intersection(other.corners)

    def compute_polygon_intersection(self, polygons: np.ndarray) -> np.ndarray:
        """Return the (n,) area that each box shares with an (n, k, 2) simple polygon, of any shape and winding."""
        return _compute_clipped_areas(*np.ascontiguousarray(self._to_local_frame(polygons).T), *self.sizes.T / 2)

    def clip(self, bounds: Boxes) -> Self:
        extents = self.bounding_boxes
        is_cut: np.ndarray = np.any(
            (extents.top_left < bounds.top_left) | (extents.bottom_right > bounds.bottom_right), axis=1
        )
        values = np.broadcast_to(self.array, (len(is_cut), self.column_count)).copy()
        if is_cut.any():  # most boxes of an image are inside it, and clipping takes a hundred array operations
            values[is_cut] = type(self)(values[is_cut])._clip_cut(bounds[is_cut] if len(bounds) > 1 else bounds).array
        return type(self)(values)

    def _clip_cut(self, bounds: Boxes) -> Self:
        # Each vertex of the visible part is an end of an edge clipped to the bounds, or a corner of the bounds.
        edge_ends, is_edge_visible = _clip_edges(self.corners, bounds)
        bound_corners = self._to_local_frame(bounds.corners)
        is_corner_inside = (np.abs(bound_corners) <= self.sizes[:, None] / 2 + EDGE_TOLERANCE).all(2)
        vertices = np.concatenate([self._to_local_frame(edge_ends), bound_corners], 1)
        is_vertex = np.concatenate([is_edge_visible, is_corner_inside], 1)[..., None]
        lows, highs = (
            vertices.min(1, where=is_vertex, initial=np.inf),
            vertices.max(1, where=is_vertex, initial=-np.inf),
        )
        is_visible = is_vertex.any(1)
        origins = np.where(is_visible, self.centers, self.centers.clip(bounds.top_left, bounds.bottom_right))
        return self._from_extents(origins, self.angles, np.where(is_visible, lows, 0), np.where(is_visible, highs, 0))

    def unite_groups(self, group_ids: np.ndarray) -> Self:
        """Each group takes the angle of its largest box or its own long axis, whichever encloses it more tightly.

        The result spans the midpoints of the boxes' sides. For a box at the group's angle that is the whole box, and
        the corners of one whose angle is off do not widen the result.
        """
        _, group_indices = np.unique(group_ids, return_inverse=True)
        by_falling_area = np.argsort(-self.areas, kind="stable")
        largest = self[by_falling_area[np.unique(group_indices[by_falling_area], return_index=True)[1]][group_indices]]
        offsets = self.centers - largest.centers

        def enclose_groups(angles: np.ndarray, combine_radii: np.ufunc) -> "RotatedBoxes":
            """Adding the projections of a box's two half axes reaches its corners; their maximum, its midpoints."""
            cos, sin = np.abs(np.cos(self.angles - angles)), np.abs(np.sin(self.angles - angles))
            radii = combine_radii(self.sizes * cos[:, None], self.sizes[:, ::-1] * sin[:, None]) / 2
            centers = _rotate_points(offsets, -angles)
            extents = compute_group_extents(centers - radii, centers + radii, group_indices)
            return self._from_extents(largest.centers, angles, *extents)

        long_axes = self._find_long_axes(offsets, group_indices)
        is_tighter = enclose_groups(long_axes, np.add).areas < enclose_groups(largest.angles, np.add).areas
        return type(self)(enclose_groups(np.where(is_tighter, long_axes, largest.angles), np.maximum).array)

    def _find_long_axes(self, offsets: np.ndarray, group_indices: np.ndarray) -> np.ndarray:
        """Return the angle of the principal axis of each box's group, from the (n, 2) `offsets` of the centers."""
        # As complex numbers, the second moments about a group's centroid have twice the angle of that axis.
        weights, points = np.maximum(self.areas, MIN_AREA), offsets[:, 0] + 1j * offsets[:, 1]

        def average_groups(values: np.ndarray) -> np.ndarray:
            totals = np.zeros(len(values), complex)
            np.add.at(totals, group_indices, values * weights)
            return totals[group_indices] / np.bincount(group_indices, weights)[group_indices]

        box_moments = (self.sizes[:, 0] ** 2 - self.sizes[:, 1] ** 2) / 12 * np.exp(2j * self.angles)
        return np.angle(average_groups(box_moments + (points - average_groups(points)) ** 2)) / 2

    def scale(self, factors: ArrayLike) -> Self:
        """Unequal factors turn a rectangle into a parallelogram. The result has its area, and its long axis as the
        width, so that an object's heading and length survive non-square pixels.
        """
        x_factor, y_factor = np.resize(factors, 2).tolist()
        if x_factor == y_factor:
            return type(self)(np.column_stack([self.centers * x_factor, self.sizes * x_factor, self.angles]))
        x, y, width, height, angles = self.normalize_angles().array.T
        axis_x, axis_y = np.cos(angles) * x_factor, np.sin(angles) * y_factor
        stretch = np.hypot(axis_x, axis_y)
        sizes = width * stretch, height * x_factor * y_factor / stretch
        return type(self)(np.column_stack([x * x_factor, y * y_factor, *sizes, np.arctan2(axis_y, axis_x)]))

    def expand(self, margins: ArrayLike) -> Self:
        sizes = np.maximum(self.sizes + 2 * np.asarray(margins), 0)
        return type(self)(np.column_stack([self.centers, sizes, self.angles]))

    def translate(self, offset: ArrayLike) -> Self:
        return type(self)(np.column_stack([self.centers + np.asarray(offset), self.sizes, self.angles]))


def _rotate_points(points: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """Rotate (..., 2) points about the origin by (...) angles in radians."""
    cos, sin, x, y = np.cos(angles), np.sin(angles), points[..., 0], points[..., 1]
    return np.stack([x * cos - y * sin, x * sin + y * cos], -1)


def compute_bounds(columns: Columns, array_module: ModuleType = np) -> tuple[Any, Any, Any, Any]:
    """Return x0, y0, x1 and y1 of the horizontal box around each rectangle."""
    x, y, width, height, angles = columns
    cos, sin = abs(array_module.cos(angles)), abs(array_module.sin(angles))
    x_radius, y_radius = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    return x - x_radius, y - y_radius, x + x_radius, y + y_radius


def intersect_rectangles(first: Columns, second: Columns, array_module: ModuleType = np) -> Any:
    """Return the (n,) area that each rectangle of `first` shares with its partner in `second`."""
    x, y, width, height, angles = first
    other_x, other_y, other_width, other_height, other_angles = second
    # The other rectangle's center and half axes, in the frame where the first is horizontal and centered on the origin.
    cos, sin, x_offset, y_offset = array_module.cos(angles), array_module.sin(angles), other_x - x, other_y - y
    center_x, center_y = x_offset * cos + y_offset * sin, y_offset * cos - x_offset * sin
    cos, sin = array_module.cos(other_angles - angles) / 2, array_module.sin(other_angles - angles) / 2
    axes = (center_x, other_width * cos, -other_height * sin), (center_y, other_width * sin, other_height * cos)
    corners_x, corners_y = (
        center + array_module.stack([-along - across, across - along, along + across, along - across])
        for center, along, across in axes
    )
    return _compute_clipped_areas(corners_x, corners_y, width / 2, height / 2, array_module)


def _compute_clipped_areas(
    start_x: Any, start_y: Any, half_width: Any, half_height: Any, array_module: ModuleType = np
) -> Any:
    """Return the area of n simple polygons, with (k, n) vertices, inside centered rectangles of (n,) half sizes.

    By Green's theorem that is the integral of y dx along the outline, with x and y clamped to the rectangle. It is
    continuous in every coordinate, so shared edges, slivers and equal boxes need no special case.
    """
    end_x, end_y = array_module.roll(start_x, -1, 0), array_module.roll(start_y, -1, 0)
    # Keep the part of each edge between the rectangle's left and right sides.
    x0, x1 = start_x.clip(-half_width, half_width), end_x.clip(-half_width, half_width)
    y0, y1 = (start_y + (end_y - start_y) * fraction for fraction in _find_fractions((x0, x1), start_x, end_x))
    # Along that part, the clamped y is constant, then linear between these two fractions, then constant again.
    crossings = _find_fractions((-half_height, half_height), y0, y1)
    middle_of_slope = (crossings[0] + crossings[1]) / 2
    first_y, last_y = y0.clip(-half_height, half_height), y1.clip(-half_height, half_height)
    mean_y = first_y * middle_of_slope + last_y * (1 - middle_of_slope)
    areas = abs((mean_y * (x1 - x0)).sum(0))
    # For disjoint shapes the terms cancel. What rounding leaves of them must not count as an overlap.
    return areas * (areas > ROUNDING_FACTOR * array_module.finfo(areas.dtype).eps * half_width * half_height)


def _find_fractions(values: tuple[Any, ...], start: Any, end: Any) -> list[Any]:
    """Return how far each of `values` lies from `start` to `end`, clamped to 0-1. Any serves if the two are equal."""
    span = end - start
    span = span + (span == 0)
    with np.errstate(over="ignore"):
        return [((value - start) / span).clip(0, 1) for value in values]


def _clip_edges(corners: np.ndarray, bounds: Boxes) -> tuple[np.ndarray, np.ndarray]:
    """Clip the edges of (n, 4, 2) polygons to `bounds`. Return their (n, 8, 2) ends, and which of those are inside."""
    lows, highs = bounds.top_left[:, None], bounds.bottom_right[:, None]
    next_corners = np.roll(corners, -1, 1)
    directions = next_corners - corners
    crossings = _find_fractions((lows, highs), corners, next_corners)
    entries = np.where(directions == 0, 0, np.minimum(*crossings)).max(2, keepdims=True)
    exits = np.where(directions == 0, 1, np.maximum(*crossings)).min(2, keepdims=True)
    ends = np.concatenate([corners + directions * entries, corners + directions * exits], 1)
    return ends, ((ends >= lows - EDGE_TOLERANCE) & (ends <= highs + EDGE_TOLERANCE)).all(2)
