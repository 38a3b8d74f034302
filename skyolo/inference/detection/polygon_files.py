"""The polygons of --aoi and --zones. They stay in their file's CRS, where their edges are straight."""

import hashlib
from pathlib import Path

import numpy as np
from rasterio.crs import CRS

from utils.core.console import log
from utils.core.errors import format_list, import_optional
from utils.core.types import Array
from utils.datasets.areas import repair_polygons
from utils.datasets.formats.vector_files import VectorLayer
from utils.datasets.map_shapes import MapShapes
from utils.io.imagery.georeference import Georeference, reproject_points
from utils.io.input_errors import InputFileError
from utils.io.tables import make_printable

SEGMENTS_PER_OUTLINE = 128  # an outline is divided before it is reprojected, because its edges become curves
LONGITUDE_SHIFTS = (0, -360, 360)  # a layer's longitudes may run from 0 to 360, or past the antimeridian


class PolygonFile(MapShapes):
    """The n features of a vector file that have a geometry. `shapes` are valid polygons or multipolygons in `crs`."""

    def __init__(self, path: Path) -> None:
        shapely = import_optional("shapely", "gis")
        self.layer = layer = VectorLayer(path)
        is_empty = shapely.is_missing(layer.shapes) | shapely.is_empty(layer.shapes)
        if is_empty.all():
            raise InputFileError(path, "it has no polygon. Draw one, and save the layer's edits.")
        if is_empty.any():
            features = format_list(map(layer.describe_feature, np.flatnonzero(is_empty)))
            log.warning(make_printable(f"{path}: skipped what has no geometry: {features}."))
        self.feature_indices = np.flatnonzero(~is_empty)
        """(n,) indices among all of the layer's features."""
        super().__init__(repair_polygons(layer.shapes[self.feature_indices]), layer.crs)
        for index in self.feature_indices[shapely.is_empty(self.shapes)]:
            reason = f"this {layer.shapes[index].geom_type} has no area. Make it a polygon, or delete it."
            raise InputFileError(path, reason, layer.describe_feature(index))
        self._is_geographic = CRS.from_user_input(self.crs).is_geographic
        shapely.prepare(self.shapes)

    def compute_checksum(self) -> str:
        """Return a digest of the shapes and their CRS, which saving the file again does not change."""
        return hashlib.sha256(b"".join([self.crs.encode(), *self._shapely.to_wkb(self.shapes)])).hexdigest()

    def locate_points(self, points: Array, georeference: Georeference, indices: Array) -> tuple[Array, Array]:
        """Return the index pairs of (n, 2) pixel `points` and those shapes of `indices` that they are in or on."""
        shapely = self._shapely
        coordinates = reproject_points(georeference.to_map(points), georeference.crs, self.crs)
        shifts = LONGITUDE_SHIFTS if self._is_geographic else (0,)
        tree = shapely.STRtree(shapely.points(np.concatenate([coordinates + (shift, 0) for shift in shifts])))
        shape_indices, point_indices = tree.query(self.shapes[indices], "intersects")
        return point_indices % max(len(points), 1), indices[shape_indices]


def divide_outlines(shapes: Array) -> Array:
    """Return `shapes` with enough vertices on their long edges to keep their form in another CRS."""
    shapely = import_optional("shapely", "gis")
    lengths = shapely.length(shapely.envelope(shapes))
    return shapely.segmentize(shapes, np.where(lengths > 0, lengths / SEGMENTS_PER_OUTLINE, 1))
