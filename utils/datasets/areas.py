"""The labeled area of an image: the part in which every object has a label. Nothing outside it trains or scores."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from utils.core.errors import import_optional
from utils.core.types import Array, Size, Window
from utils.structures.boxes import BaseBoxes, Boxes

MASK_MARGIN = 1  # source pixels; resizing blends each pixel with its neighbors, so those are masked too
SUBPIXEL_BITS = 4  # of the fixed-point coordinates that OpenCV draws
MAX_IGNORED_FRACTION = 0.5  # of a box; VisDrone's toolkit drops one that has this much in ignored regions
POLYGON_TYPE_ID = 3  # shapely's id for Polygon


class LabeledArea(ABC):
    """A part of an image or of a crop, in its source pixels."""

    @abstractmethod
    def contains_boxes(self, boxes: BaseBoxes) -> Array:
        """Return the (n,) mask of the `boxes` that count as inside the area."""

    @abstractmethod
    def crop_to_window(self, window: Window) -> "LabeledArea | None":
        """Return the part inside `window`, in that window's pixels; None if all of the window is labeled."""

    @abstractmethod
    def list_excluded_polygons(self, size: Size) -> list[list[Array]]:
        """Return the rest of an image of `size`, widened by MASK_MARGIN: each polygon's rings, as (k, 2) points."""

    @property
    def is_empty(self) -> bool:
        """Whether the area is known to hold no pixel."""
        return False

    def compute_excluded_mask(self, source_size: Size, size: Size) -> Array:
        """Return the (height, width) mask of the pixels outside the area, once `source_size` is resized to `size`."""
        mask = np.zeros(size[::-1], np.uint8)
        factors = np.divide(size, source_size)
        for rings in self.list_excluded_polygons(source_size):
            # OpenCV puts a pixel's center, not its corner, at an integer position.
            points = [((ring * factors - 0.5) * 2**SUBPIXEL_BITS).round().astype(np.int32) for ring in rings]
            cv2.fillPoly(mask, points, 1, cv2.LINE_4, SUBPIXEL_BITS)
        return mask.view(bool)

    def compute_digest(self, size: Size) -> str:
        """Return a hash that differs between areas that mask an image of `size` differently."""
        rings = (ring for rings in self.list_excluded_polygons(size) for ring in rings)
        return hashlib.sha256(b"".join(ring.tobytes() for ring in rings)).hexdigest()


@dataclass(frozen=True, eq=False)
class PolygonArea(LabeledArea):
    """The inside of a shapely Polygon or MultiPolygon. A box is inside if its center is."""

    geometry: Any

    @property
    def is_empty(self) -> bool:
        return bool(self.geometry.area < 1)

    def contains_boxes(self, boxes: BaseBoxes) -> Array:
        shapely = import_optional("shapely", "gis")
        shapely.prepare(self.geometry)
        return shapely.intersects_xy(self.geometry, *boxes.centers.T)

    def crop_to_window(self, window: Window) -> "PolygonArea | None":
        shapely = import_optional("shapely", "gis")
        shapely.prepare(self.geometry)
        window_polygon = shapely.box(*window)
        if self.geometry.covers(window_polygon):
            return None
        if not self.geometry.intersects(window_polygon):
            return PolygonArea(shapely.Polygon())
        part = clip_geometry(self.geometry, window)
        return PolygonArea(shapely.transform(part, lambda points: points - window[:2]))

    def list_excluded_polygons(self, size: Size) -> list[list[Array]]:
        shapely = import_optional("shapely", "gis")
        excluded = shapely.box(0, 0, *size).difference(self.geometry).buffer(MASK_MARGIN, join_style="mitre")
        return [list(map(shapely.get_coordinates, shapely.get_rings(part))) for part in list_polygons(excluded)]


@dataclass(frozen=True, eq=False)
class AreaOutsideRegions(LabeledArea):
    """All of an image but its ignored `regions`. A box is inside if less than half of it lies in those."""

    regions: Boxes

    def contains_boxes(self, boxes: BaseBoxes) -> Array:
        # Regions may overlap, so they are cut into disjoint cells along all of their edges.
        xs, ys = np.unique(self.regions.array[:, ::2]), np.unique(self.regions.array[:, 1::2])
        is_ignored = np.zeros((len(ys) - 1, len(xs) - 1))
        for x0, y0, x1, y1 in self.regions.array:
            is_ignored[slice(*ys.searchsorted([y0, y1])), slice(*xs.searchsorted([x0, x1]))] = 1
        bounds = boxes.bounding_boxes
        widths = np.diff(xs.clip(bounds.top_left[:, :1], bounds.bottom_right[:, :1]))  # (n, columns)
        heights = np.diff(ys.clip(bounds.top_left[:, 1:], bounds.bottom_right[:, 1:]))  # (n, rows)
        return ((heights @ is_ignored) * widths).sum(1) < MAX_IGNORED_FRACTION * bounds.areas

    def crop_to_window(self, window: Window) -> "AreaOutsideRegions | None":
        regions = self.regions.clip(Boxes(window)).translate(np.negative(window[:2]))
        return AreaOutsideRegions(regions[regions.areas > 0]) if regions.areas.any() else None

    def list_excluded_polygons(self, size: Size) -> list[list[Array]]:
        return [[corners] for corners in self.regions.expand(MASK_MARGIN).corners]


def list_polygons(shapes: Any) -> Array:
    """Return the non-empty polygons in `shapes`, also those in a MultiPolygon within a GeometryCollection."""
    shapely = import_optional("shapely", "gis")
    parts = shapely.get_parts(shapely.get_parts(shapes))
    return parts[(shapely.get_type_id(parts) == POLYGON_TYPE_ID) & ~shapely.is_empty(parts)]


def clip_geometry(geometry: Any, window: Window) -> Any:
    """Return the part of a valid `geometry` inside `window`, as a MultiPolygon."""
    shapely = import_optional("shapely", "gis")
    # clip_by_rect is faster, but can return the complement of a polygon whose edges lie along the window's.
    polygons = list_polygons(shapely.intersection(geometry, shapely.box(*window)))
    return shapely.MultiPolygon(polygons.tolist())


def repair_polygons(shapes: Array) -> Array:
    """Return each of `shapes` as a valid polygon or multipolygon, which is empty if the shape has no area."""
    shapely = import_optional("shapely", "gis")
    polygon_types = shapely.GeometryType.POLYGON, shapely.GeometryType.MULTIPOLYGON

    def repair_shape(shape: Any) -> Any:
        # Each part is repaired alone: together, the ground that two parts cover would become a hole.
        parts = shapely.get_parts(shapely.make_valid(shapely.get_parts(shapely.get_parts(shape))))
        polygons = parts[np.isin(shapely.get_type_id(parts), polygon_types)]
        return shapely.union_all(polygons) if len(polygons) else shapely.Polygon()

    repaired = shapes.copy()
    for index in np.flatnonzero(~(np.isin(shapely.get_type_id(shapes), polygon_types) & shapely.is_valid(shapes))):
        repaired[index] = repair_shape(shapes[index])
    return repaired
