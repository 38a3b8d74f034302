"""Reading one layer of a vector file."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from utils.core.errors import format_list, get_first_line, import_optional
from utils.core.types import Array
from utils.datasets.areas import list_polygons, repair_polygons
from utils.datasets.formats.vector_sources import FORMAT_NAMES, validate_vector_source
from utils.datasets.map_shapes import MapShapes
from utils.io.input_errors import InputFileError
from utils.structures.boxes import Boxes

DETECTIONS_LAYER, LABELED_AREA_LAYER = "detections", "labeled_area"  # as detect.py names them


class VectorLayer(MapShapes):
    """One layer of `file`: `shapes` (None for a feature with no geometry) and `fields`, by name.

    That is `layer_name`, if the file has it. Otherwise it is detect.py's layer of detections, or the only layer.
    With `allows_pixels`, a layer in GeoPackage's undefined CRS is accepted, and `is_in_pixels` is then true.
    """

    def __init__(self, file: Path, layer_name: str | None = None, allows_pixels: bool = False) -> None:
        shapely, pyogrio = import_optional("shapely", "gis"), import_optional("pyogrio", "gis")
        self.file = file
        with _report_read_errors(file):
            source, stated_geometries = validate_vector_source(file)
            layer_index = _select_layer(file, pyogrio.list_layers(source).tolist(), layer_name)
            metadata, feature_ids, geometries, columns = pyogrio.raw.read(
                source, layer=layer_index, force_2d=True, return_fids=True
            )
        # A GeoPackage's ids are the fid column that QGIS shows, which has gaps where features were deleted.
        self._feature_numbers = feature_ids if file.suffix.lower() == ".gpkg" else np.arange(len(geometries)) + 1
        shapes = shapely.from_wkb(geometries, on_invalid="ignore")
        self.fields: dict[str, list[Any]] = {
            name: column.tolist() for name, column in zip(metadata["fields"], columns, strict=True)
        }
        for index in np.flatnonzero(shapely.is_missing(shapes)):
            if geometries[index] is not None or index in stated_geometries:  # GDAL reads a malformed one as null
                raise InputFileError(
                    file,
                    f"{self.describe_feature(index)} has a malformed geometry. Its coordinates must be finite "
                    "numbers, and each ring must end at its first point.",
                )
        self.is_in_pixels = "Undefined Cartesian" in (metadata["crs"] or "")
        """Whether its coordinates are (column, -row), as detect.py writes them for an image with no georeference."""
        if not metadata["crs"] or (self.is_in_pixels and not allows_pixels):
            hint = f" A shapefile keeps it in {file.with_suffix('.prj').name}." if file.suffix.lower() == ".shp" else ""
            raise InputFileError(file, f"it has no CRS.{hint}")
        super().__init__(shapes, metadata["crs"])
        if not self.is_in_pixels:
            self._validate_coordinates()

    def describe_feature(self, index: int | np.integer) -> str:
        """Return the location of a feature for a message, as in "feature 3"."""
        return f"feature {self._feature_numbers[index]}"

    def get_texts(self, field: str) -> list[str | None]:
        """Return the values of `field` as text, with None for an empty one."""
        return list(map(_format_value, self.fields[field]))

    def to_areas(self, mask: Array | None = None) -> MapShapes:
        """Return the features, or those of the (n,) `mask`, as valid polygons. A point or a line is an error."""
        shapely = self._shapely
        is_used = ~shapely.is_missing(self.shapes) & ~shapely.is_empty(self.shapes) & (True if mask is None else mask)
        for index in np.flatnonzero(is_used & (shapely.get_dimensions(self.shapes) < 2)):
            raise InputFileError(self.file, f"{self.describe_feature(index)} is not a polygon, so it has no area.")
        areas = [shapely.MultiPolygon(list_polygons(shape).tolist()) for shape in repair_polygons(self.shapes[is_used])]
        return MapShapes(np.array([area for area in areas if area.area], object), self.crs)

    def _validate_coordinates(self) -> None:
        """Refuse a file whose median feature is not on the globe, which means that its CRS is wrong."""
        from utils.io.imagery.georeference import LONGITUDE_LATITUDE, ReprojectionError, reproject_points

        points = Boxes(self._shapely.bounds(self.shapes)).top_left
        if not len(points := points[np.isfinite(points).all(1)]):
            return
        try:
            median_point = points[points[:, 0].argsort()[len(points) // 2]]
            longitude, latitude = reproject_points(median_point, self.crs, LONGITUDE_LATITUDE)
            if not (abs(longitude) <= 360 and abs(latitude) <= 90):
                raise ReprojectionError("its coordinates do not fit its CRS")
        except ReprojectionError as error:
            message = f"{error}. GeoJSON that names no CRS is longitude and latitude."
            raise InputFileError(self.file, message) from error


def has_layer(file: Path, layer_name: str) -> bool:
    """Return whether `file` is a GeoPackage that has a layer of this name."""
    if file.suffix.lower() != ".gpkg":
        return False
    with _report_read_errors(file):
        layers = import_optional("pyogrio", "gis").list_layers(validate_vector_source(file)[0])
    return layer_name in layers[:, 0]


@contextmanager
def _report_read_errors(file: Path) -> Iterator[None]:
    if not file.exists():
        raise InputFileError(file, "no such file.")
    try:
        yield
    except (RuntimeError, ValueError, RecursionError, OSError) as error:
        raise InputFileError(file, f"not {FORMAT_NAMES[file.suffix.lower()]}: {get_first_line(error)}") from error


def _select_layer(file: Path, layers: list[list[str]], layer_name: str | None) -> int:
    """Return the index of the layer to read among `layers`, which are pairs of a name and a geometry type."""
    indices = {name: index for index, (name, geometry_type) in enumerate(layers) if geometry_type}
    for name in (layer_name, DETECTIONS_LAYER, "waypoints" if file.suffix.lower() == ".gpx" else None):
        if name is not None and name in indices:
            return indices[name]
    names = [name for name in indices if name != LABELED_AREA_LAYER] or list(indices)
    if len(names) != 1:
        raise InputFileError(file, f"it has {len(names)} layers ({format_list(names)}). Save the one to use alone.")
    return indices[names[0]]


def _format_value(value: Any) -> str | None:
    """Return an attribute as text; None if it is empty. An integer field that has a null is read as floats."""
    if isinstance(value, int | float):
        return None if math.isnan(value) else str(int(value) if value % 1 == 0 else value)
    return None if value is None else str(value).strip() or None
