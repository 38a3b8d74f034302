"""The ground that a run searches: each scene's footprint, within the area of interest of --aoi."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import cv2
import numpy as np

from skyolo.inference.detection.extension import DetectedImage, Extension
from skyolo.inference.detection.polygon_files import PolygonFile, divide_outlines
from utils.core.errors import import_optional
from utils.core.types import Array, Size, Window
from utils.io.imagery.base import ImageReader, read_in_chunks
from utils.io.imagery.georeference import reproject_points
from utils.io.imagery.mosaic import MosaicReader
from utils.ops.tile_grid import TileGrid
from utils.structures.boxes import Boxes
from utils.transforms.image import to_rgb

DRAWING_MARGIN = 64  # pixels around the area of interest, which show the objects on its edge whole
DRAWING_CHUNK_SIZE = (1024, 1024)
OUTLINE_COLOR = (255, 255, 255)
FOOTPRINT_PRECISION = 0.01  # pixels; closes the gaps that rounding leaves between adjacent rasters


class SearchArea(Extension):
    """Selects the tiles in the area, and keeps the objects that are centered in it. `aoi` is None for no limit."""

    def __init__(self, aoi: PolygonFile | None) -> None:
        self._shapely, self._aoi = import_optional("shapely", "gis"), aoi
        self._polygons: WeakKeyDictionary[ImageReader, Any] = WeakKeyDictionary()

    def compute_polygon(self, reader: ImageReader) -> Any:
        """Return the searched part of a raster, as a shapely geometry in its pixels. It may be empty."""
        if (polygon := self._polygons.get(reader)) is not None:
            return polygon
        shapely = self._shapely
        polygon = shapely.box(*reader.full_window)
        if isinstance(reader, MosaicReader):
            footprints = shapely.simplify(reader.footprints, FOOTPRINT_PRECISION)
            polygon = shapely.simplify(
                shapely.union_all(footprints, grid_size=FOOTPRINT_PRECISION), FOOTPRINT_PRECISION
            )
        if self._aoi:
            _, parts = self._aoi.clip_polygons(reader.get_georeference(), reader.size)
            parts = shapely.get_parts(shapely.intersection(polygon, shapely.union_all(parts)))
            polygon = shapely.union_all(parts[shapely.area(parts) > 0])
        shapely.prepare(polygon)
        self._polygons[reader] = polygon
        return polygon

    def compute_map_polygons(self, reader: ImageReader, crs: str) -> Array:
        """Return the searched part of a raster as separate polygons in `crs`."""
        georeference, shapely = reader.get_georeference(), self._shapely
        polygons = shapely.transform(shapely.get_parts(self.compute_polygon(reader)), georeference.to_map)
        if crs == georeference.crs:
            return polygons
        return shapely.transform(divide_outlines(polygons), lambda xy: reproject_points(xy, georeference.crs, crs))

    def select_tiles(self, reader: ImageReader, grid: TileGrid) -> Array:
        """Return the indices of the tiles of `grid` that intersect the area."""
        polygon = self.compute_polygon(reader)
        indices = grid.find_tiles(polygon.bounds)
        return indices[self._shapely.intersects(polygon, self._shapely.box(*grid.windows[indices].array.T))]

    def process_image(self, image: DetectedImage) -> None:
        if self._aoi:
            polygon = self.compute_polygon(image.plan.reader)
            image.detections = image.detections[self._shapely.intersects_xy(polygon, image.detections.boxes.centers)]
            if not polygon.is_empty:
                view = _AreaReader(image.plan.reader, polygon)
                image.drawn_part = view, view.origin


class _AreaReader(ImageReader):
    """The rectangle around `polygon` in `reader`, as RGB, with its outline. Chunks far from it are gray, not read."""

    def __init__(self, reader: ImageReader, polygon: Any) -> None:
        super().__init__(reader.name)
        self._reader, self._polygon = reader, polygon
        bounds = Boxes(polygon.bounds).expand(DRAWING_MARGIN).clip(Boxes(reader.full_window))
        left, top, right, bottom = map(math.floor, bounds.array[0].tolist())
        self.origin, self.size = (left, top), (right - left, bottom - top)

    def read(self, window: Window, size: Size, always_average: bool = False) -> Array:
        shapely = import_optional("shapely", "gis")

        def read_chunk(chunk: Window, chunk_size: Size) -> Array | None:
            surroundings = shapely.box(*Boxes(chunk).expand(DRAWING_MARGIN).array[0])
            if self._reader.is_window_absent(chunk) or not shapely.intersects(self._polygon, surroundings):
                return None
            return to_rgb(self._reader.read(chunk, chunk_size, True))

        left, top, right, bottom = np.add(window, self.origin * 2).tolist()
        pixels = read_in_chunks(read_chunk, (left, top, right, bottom), size, DRAWING_CHUNK_SIZE, 3)
        for ring in shapely.get_rings(shapely.get_parts(self._polygon)):
            points = (shapely.get_coordinates(ring) - (left, top)) * size / (right - left, bottom - top)
            cv2.polylines(pixels, [points.round().astype(np.int32)], True, OUTLINE_COLOR, 2)
        return pixels
