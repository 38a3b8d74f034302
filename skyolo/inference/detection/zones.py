"""--zones: the number and the density of the objects in each polygon of a vector file."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from skyolo.inference.detection.extension import DetectedImage, Extension, RunContext
from skyolo.inference.detection.polygon_files import PolygonFile, divide_outlines
from skyolo.inference.detection.search_area import SearchArea
from utils.core.console import log
from utils.core.errors import format_list, import_optional
from utils.core.types import Array
from utils.datasets.areas import repair_polygons
from utils.io.files import deduplicate_names, write_text
from utils.io.imagery.georeference import LONGITUDE_LATITUDE, ReprojectionError, reproject_points
from utils.io.input_errors import InputFileError
from utils.io.map_layers import MapLayer, save_geopackage_layers
from utils.io.qgis_styles import GraduatedStyle
from utils.io.tables import format_csv, make_printable
from utils.structures.instances import zip_fields

FULL_COVERAGE = 0.999  # reprojection moves a zone's edges slightly
MAX_CLASS_FIELDS = 900  # each class has two columns, and SQLite allows 2,000
DENSITY_COLORS = ((255, 255, 178), (254, 204, 92), (253, 141, 60), (240, 59, 32), (189, 0, 38))


class Zones(PolygonFile):
    """Polygons with `names`, from `name_field` or the likeliest field, and geodesic `areas` in square meters."""

    def __init__(self, path: Path, name_field: str | None) -> None:
        super().__init__(path)
        layer, field = self.layer, self._select_name_field(name_field)
        texts = layer.get_texts(field) if field else [None] * len(layer.shapes)
        self.names = [texts[index] or layer.describe_feature(index) for index in self.feature_indices]
        try:
            self.areas = measure_areas(
                self.shapes, lambda points: reproject_points(points, self.crs, LONGITUDE_LATITUDE)
            )
        except ReprojectionError as error:
            raise InputFileError(path, f"{error}.") from error
        for index in self.feature_indices[~(self.areas > 0)]:
            raise InputFileError(path, "its coordinates do not fit the file's CRS.", layer.describe_feature(index))

    def _select_name_field(self, name_field: str | None) -> str | None:
        """Return `name_field` as the file spells it; by default zone, name, the first text field, or id."""
        fields = self.layer.fields
        spellings = {name.lower(): name for name in fields} | {name: name for name in fields}
        if name_field:
            if spelling := spellings.get(name_field, spellings.get(name_field.lower())):
                return spelling
            reason = f"it has no --zone-field '{name_field}'. It has {format_list(fields, 20) or 'no fields'}."
            raise InputFileError(self.layer.file, reason)
        text_fields = [name for name, values in fields.items() if any(isinstance(value, str) for value in values)]
        return next((spellings[name] for name in ("zone", "name", *text_fields, "id") if name in spellings), None)


def measure_areas(shapes: Array, to_longitude_latitude: Callable[[Array], Array]) -> Array:
    """Return the (n,) square meters of `shapes` on the ellipsoid, given the function that converts their points."""
    shapely, ellipsoid = import_optional("shapely", "gis"), import_optional("pyproj", "gis").Geod(ellps="WGS84")
    # The area is signed, so holes must run against their outline, which `normalize` ensures.
    geographic_shapes = shapely.transform(shapely.normalize(divide_outlines(shapes)), to_longitude_latitude)
    return np.abs([ellipsoid.geometry_area_perimeter(shape)[0] for shape in geographic_shapes])


class ZoneCounter(Extension):
    """Counts each object in the zone that holds its center, and writes counts.csv and counts.gpkg.

    A center on a border, or where zones overlap, counts once: in the smallest of those zones.
    """

    def __init__(self, context: RunContext, zones: Zones, search_area: SearchArea) -> None:
        self._zones, self._search_area, self._class_names = zones, search_area, context.class_names
        self._input_names = context.inputs.keys()
        self._class_ids = sorted(set(context.options.classes or range(len(context.class_names))))
        self._table_path, self._layer_path = context.directory / "counts.csv", context.directory / "counts.gpkg"

    def list_run_outputs(self) -> Iterable[Path]:
        return self._table_path, self._layer_path

    def process_image(self, image: DetectedImage) -> None:
        shapely, zones = import_optional("shapely", "gis"), self._zones
        reader, detections = image.plan.reader, image.detections
        georeference = reader.get_georeference()
        near_indices, parts = zones.clip_polygons(georeference, reader.size)
        object_indices, zone_indices = zones.locate_points(detections.boxes.centers, georeference, near_indices)
        order = np.lexsort((zone_indices, zones.areas[zone_indices]))
        counted_indices, first_pairs, pair_counts = np.unique(object_indices[order], True, return_counts=True)
        keys = np.column_stack([zone_indices[order][first_pairs], detections.class_ids[counted_indices]])
        searched_parts = repair_polygons(shapely.intersection(parts, self._search_area.compute_polygon(reader)))
        searched_areas = measure_areas(searched_parts, georeference.to_longitude_latitude)
        image.records[self] = {
            "input": image.input_name,
            "counts": np.column_stack(np.unique(keys, axis=0, return_counts=True)).tolist(),
            "searched_areas": list(zip_fields(near_indices, searched_areas)),
            "outside_count": len(detections) - len(counted_indices),
            "shared_count": int((pair_counts > 1).sum()),
        }

    def finish_run(self, records: Iterator[Any]) -> None:
        zone_count = len(self._zones.names)
        counts, searched_areas = np.zeros((zone_count, len(self._class_names)), np.int64), np.zeros(zone_count)
        outside_count = shared_count = 0
        # An input that is gone may have been renamed, and would then count twice.
        for record in (record for record in records if record["input"] in self._input_names):
            for zone_index, class_id, count in record["counts"]:
                counts[zone_index, class_id] += count
            for zone_index, area in record["searched_areas"]:
                searched_areas[zone_index] += area
            outside_count += record["outside_count"]
            shared_count += record["shared_count"]
        counts, class_names = counts[:, self._class_ids], [self._class_names[index] for index in self._class_ids]
        rows = ([name, *row] for name, row in zip(self._zones.names, counts.tolist(), strict=True))
        write_text(self._table_path, format_csv([["zone", *class_names], *rows]))
        coverages = searched_areas / self._zones.areas
        coverages[coverages > FULL_COVERAGE] = 1
        save_geopackage_layers(self._layer_path, [self._build_layer(counts, class_names, coverages)])
        log.info(f"{counts.sum():,} objects are in the {zone_count:,} zone(s), and {outside_count:,} in none.")
        if shared_count:
            log.warning(f"{shared_count:,} object(s) are in more than one zone. Each counts only in the smallest.")
        if len(partial_indices := np.flatnonzero(coverages < 1)):
            names = format_list(self._zones.names[index] for index in partial_indices)
            log.warning(
                make_printable(f"These zones were not searched in full (see coverage in counts.gpkg): {names}.")
            )

    def _build_layer(self, counts: Array, class_names: list[str], coverages: Array) -> MapLayer:
        """Return the zones with their (zones, classes) `counts`, and densities over the part that was searched."""
        zones, totals = self._zones, counts.sum(1)
        searched_km2 = np.where(coverages > 0, coverages * zones.areas / 1e6, np.nan)
        densities = totals / searched_km2
        fields = {
            "zone": np.array(zones.names, object),
            "count": totals,
            "density_per_km2": densities,
            "area_m2": zones.areas.round(2),
            "coverage": coverages.round(6),
        }
        # A GeoPackage's column names must differ by more than case.
        for name, column in zip(deduplicate_names(class_names[:MAX_CLASS_FIELDS]), counts.T, strict=False):
            fields |= {f"{name} count": column.copy(), f"{name} per km2": column / searched_km2}
        highest = np.nanmax(densities, initial=0) or 1
        lowest = np.nanmin(densities, initial=highest)
        breaks = np.linspace(lowest if lowest < highest else 0, highest, len(DENSITY_COLORS) + 1).tolist()
        style = GraduatedStyle("density_per_km2", breaks, DENSITY_COLORS)
        return MapLayer("counts", zones.shapes, zones.crs, fields, style)
