"""Shapes on the map, and finding them on a raster."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from utils.core.errors import import_optional
from utils.core.types import Array, Size, Window
from utils.datasets.areas import clip_geometry, list_polygons
from utils.structures.boxes import Boxes

if TYPE_CHECKING:
    from utils.io.imagery.georeference import Georeference

PIXEL_PRECISION = 1 / 16  # outlines are rounded to this, so that they are the same after a round trip to the map
SEARCH_MARGIN = 8  # pixels
SEGMENTS_PER_SIDE = 32  # of a raster; an edge that is straight in one CRS is curved in another


class MapShapes:
    """(n,) shapely `shapes` in `crs`, with a spatial index. An entry may be None."""

    def __init__(self, shapes: Array, crs: str) -> None:
        self._shapely = import_optional("shapely", "gis")
        self.shapes, self.crs = shapes, crs
        self._tree = self._shapely.STRtree(shapes)

    @staticmethod
    def from_pixels(shapes: Sequence[Any], georeferences: Sequence["Georeference"]) -> "MapShapes":
        """Put each of `shapes` on the map by its georeference: in their CRS if all have one, else in degrees."""
        from utils.io.imagery.georeference import LONGITUDE_LATITUDE

        shapely, crs = import_optional("shapely", "gis"), georeferences[0].crs
        is_one_crs = all(_is_same_crs(crs, georeference.crs) for georeference in georeferences)
        map_shapes = [
            shapely.transform(shape, georeference.to_map if is_one_crs else georeference.to_longitude_latitude)
            for shape, georeference in zip(shapes, georeferences, strict=True)
        ]
        return MapShapes(np.array(map_shapes, object), crs if is_one_crs else LONGITUDE_LATITUDE)

    def find_features(self, georeference: "Georeference", window: Window) -> tuple[Array, Array]:
        """Return the (n,) indices of the shapes near `window` of a raster, and those shapes in its pixels.

        Only these are reprojected: the raster's CRS may be undefined for a shape on another continent.
        """
        from utils.io.imagery.georeference import ReprojectionError

        indices = np.unique(self._tree.query(self.compute_search_boxes(georeference, window))[1])
        try:
            shapes = self._convert_to_pixels(self.shapes[indices], georeference)
        except ReprojectionError:  # across the antimeridian, a projected search box spans the globe
            shapes = np.full(len(indices), None, object)
            for position, index in enumerate(indices):
                with suppress(ReprojectionError):
                    shapes[position] = self._convert_to_pixels(self.shapes[index], georeference)
        is_finite = Boxes(self._shapely.bounds(shapes)).is_finite
        return indices[is_finite], shapes[is_finite]

    def find_polygons(self, georeference: "Georeference", size: Size) -> list[Any]:
        """Return the part of each valid polygon that lies on a raster of `size`, in its pixels, if it holds a pixel."""
        parts = map(round_geometry, self.clip_polygons(georeference, size)[1])
        return [part for part in parts if part.area >= 1]

    def clip_polygons(self, georeference: "Georeference", size: Size) -> tuple[Array, Array]:
        """Return the (k,) indices of the valid polygons that overlap a raster of `size`, and those parts in pixels."""
        from utils.io.imagery.georeference import ReprojectionError

        shapely, (width, height) = self._shapely, size
        window = -SEARCH_MARGIN, -SEARCH_MARGIN, width + SEARCH_MARGIN, height + SEARCH_MARGIN
        crs = georeference.crs if _is_same_crs(self.crs, georeference.crs) else self.crs
        convert_points = partial(georeference.reproject_to_pixels, crs=crs, near_pixel=np.divide(size, 2))
        indices, parts = [], []
        for search_box in self.compute_search_boxes(georeference, window):
            for index in np.sort(self._tree.query(search_box)):
                nearby = clip_geometry(self.shapes[index], search_box.bounds)  # a country's outline is mostly far away
                if crs != georeference.crs:
                    nearby = shapely.segmentize(nearby, search_box.length / 4 / SEGMENTS_PER_SIDE)
                with suppress(ReprojectionError):
                    in_pixels = shapely.make_valid(shapely.transform(nearby, convert_points))
                    visible = clip_geometry(in_pixels, (0, 0, width, height))
                    if visible.area:
                        indices.append(index)
                        parts.append(visible)
        return np.array(indices, np.int64), np.array(parts, object)

    def _convert_to_pixels(self, shapes: Any, georeference: "Georeference") -> Any:
        from utils.io.imagery.georeference import reproject_points

        if _is_same_crs(self.crs, georeference.crs):
            return self._shapely.transform(shapes, georeference.to_pixels)
        return self._shapely.transform(
            shapes, lambda points: georeference.to_pixels(reproject_points(points, self.crs, georeference.crs))
        )

    def compute_search_boxes(self, georeference: "Georeference", window: Window) -> Array:
        """Return boxes in `crs` that cover `window` of a raster; none if `crs` is undefined there."""
        from rasterio._err import CPLE_BaseError
        from rasterio.warp import transform_bounds

        corners, crs = georeference.to_map(Boxes(window).corners[0]), _parse_crs(self.crs)
        (left, bottom), (right, top) = corners.min(0), corners.max(0)
        try:
            if not _is_same_crs(self.crs, georeference.crs):
                left, bottom, right, top = transform_bounds(_parse_crs(georeference.crs), crs, left, bottom, right, top)
        except CPLE_BaseError:
            return np.zeros(0, object)
        if not np.isfinite([left, bottom, right, top]).all():
            return np.zeros(0, object)
        if not crs.is_geographic:
            return self._shapely.box([left], bottom, right, top)
        # Across the antimeridian, `right` is less than `left`. Longitudes may also run from 0 to 360.
        shifts = np.array([-360, 0, 360])
        return self._shapely.box(left + shifts, bottom, right + 360 * (right < left) + shifts, top)


def round_geometry(geometry: Any) -> Any:
    """Return the polygons of a valid `geometry` in pixels as a MultiPolygon, rounded to PIXEL_PRECISION."""
    shapely = import_optional("shapely", "gis")
    rounded = shapely.set_precision(
        shapely.set_precision(geometry, PIXEL_PRECISION), 0
    )  # later results are not rounded
    return shapely.MultiPolygon(list_polygons(rounded).tolist())


@lru_cache(256)
def _parse_crs(crs: str) -> Any:
    from rasterio.crs import CRS

    return CRS.from_user_input(crs)


@lru_cache(256)
def _is_same_crs(first: str, second: str) -> bool:
    return first == second or bool(_parse_crs(first) == _parse_crs(second))
