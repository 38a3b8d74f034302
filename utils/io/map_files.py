"""Boxes on the map: GeoJSON files, and the layers of GeoPackages."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from utils.core.errors import import_optional
from utils.core.types import Array
from utils.io.files import write_atomically
from utils.io.imagery.georeference import Georeference, reproject_points
from utils.io.imagery.ground_sizes import measure_boxes
from utils.io.map_layers import MapLayer
from utils.io.qgis_styles import CategoryStyle
from utils.structures.instances import Instances, zip_fields
from utils.structures.rotated_boxes import RotatedBoxes

UNDEFINED_CRS = 'LOCAL_CS["Undefined Cartesian SRS"]'  # GDAL's name for GeoPackage's srs_id -1
DECIMALS = 9  # of a degree: a tenth of a millimeter
LABELED_AREA_LAYER = "labeled_area"
"""The layer of a GeoPackage of detections that holds the searched ground, for training on the corrected file."""


class SceneObjects(NamedTuple):
    """The n objects of one image, in its pixels."""

    instances: Instances
    """A confidence of NaN is written as NULL in a GeoPackage."""
    georeference: Georeference | None
    """With None, a layer has the objects at (column, -row) with no CRS, which is where QGIS draws such an image."""
    extra_fields: Mapping[str, Array] | None = None
    """Further attributes for a layer, each of shape (n,)."""


def _build_rings(corners: Array) -> Array:
    """Return (n, 4, 2) map `corners` as closed, counterclockwise (n, 5, 2) rings, for either direction of the axes."""
    diagonal, other_diagonal = corners[:, 2] - corners[:, 0], corners[:, 3] - corners[:, 1]
    is_clockwise = diagonal[:, 0] * other_diagonal[:, 1] < diagonal[:, 1] * other_diagonal[:, 0]  # the cross product
    return np.where(is_clockwise[:, None, None], corners[:, ::-1], corners)[:, [0, 1, 2, 3, 0]]


def _build_fields(
    instances: Instances, geographic_corners: Array | None, class_names: Sequence[str]
) -> dict[str, Array]:
    """Return each object's attributes. The sizes need the longitude and latitude of its (n, 4, 2) corners."""
    fields = {
        "class": instances.class_ids.astype(np.int32),
        "name": np.array(class_names, object)[instances.class_ids],
        "confidence": instances.scores.astype(np.float64).round(5),
    }
    if geographic_corners is not None:
        sizes = measure_boxes(geographic_corners)
        fields |= {
            "length_m": sizes.lengths.round(4),
            "width_m": sizes.widths.round(4),
            "area_m2": sizes.areas.round(6),
        }
        if isinstance(instances.boxes, RotatedBoxes):
            fields["heading"] = sizes.headings.round(2) % 180  # 179.999 rounds to 180
    return fields


def save_geojson(path: Path, detections: Instances, georeference: Georeference, class_names: Sequence[str]) -> None:
    """Write `detections`, given in pixels, per RFC 7946: in degrees, counterclockwise, split at the antimeridian."""
    save_scenes_geojson(path, [(detections, georeference)], class_names)


def save_scenes_geojson(
    path: Path, scenes: Iterable[tuple[Instances, Georeference]], class_names: Sequence[str]
) -> None:
    """Write the detections of all `scenes` to one file, as `save_geojson` does."""
    features = itertools.chain.from_iterable(_build_features(*scene, class_names) for scene in scenes)
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        file.write('{"type": "FeatureCollection", "features": [')
        for index, feature in enumerate(features):
            file.write(("," if index else "") + "\n" + json.dumps(feature, ensure_ascii=False))
        file.write("\n]}\n")


def _build_features(
    detections: Instances, georeference: Georeference, class_names: Sequence[str]
) -> Iterator[dict[str, Any]]:
    corners = georeference.to_longitude_latitude(detections.boxes.corners)
    # Make each box's longitudes continuous, with the westernmost in [-180, 180).
    longitudes = np.unwrap(corners[..., 0], period=360)
    corners[..., 0] = longitudes - 360 * ((longitudes.min(1, keepdims=True) + 180) // 360)
    fields = _build_fields(detections, corners, class_names)
    for ring, *values in zip_fields(_build_rings(corners).round(DECIMALS), *fields.values()):
        properties = dict(zip(fields, values, strict=True))
        yield {"type": "Feature", "properties": properties, "geometry": _build_geometry(ring)}


def _build_geometry(ring: list[list[float]]) -> dict[str, Any]:
    """Return the GeoJSON geometry of a closed, convex `ring`, whose longitudes may exceed 180."""
    if max(ring)[0] <= 180:
        return {"type": "Polygon", "coordinates": [ring]}
    west: list[list[float]] = []
    east: list[list[float]] = []
    for (x0, y0), (x1, y1) in itertools.pairwise(ring):
        if x0 <= 180:
            west.append([x0, y0])
        else:
            east.append([round(x0 - 360, DECIMALS), y0])
        if (x0 <= 180) != (x1 <= 180):
            y = round(y0 + (y1 - y0) * (180 - x0) / (x1 - x0), DECIMALS)
            west.append([180.0, y])
            east.append([-180.0, y])
    return {"type": "MultiPolygon", "coordinates": [[[*part, part[0]]] for part in (west, east)]}


def build_object_layer(
    name: str, scenes: Sequence[SceneObjects], class_names: Sequence[str], style: CategoryStyle
) -> MapLayer:
    """Return the objects of one or more `scenes` as a layer in the first one's CRS, with their classes and sizes.

    Several scenes must all have a georeference, and the same extra fields.
    """
    crs = scenes[0].georeference.crs if scenes[0].georeference else UNDEFINED_CRS
    corners_by_scene, fields_by_scene = [], []
    for instances, georeference, extra_fields in [scene for scene in scenes if len(scene.instances)] or scenes[:1]:
        pixel_corners = instances.boxes.corners
        corners, geographic_corners = pixel_corners * (1, -1), None
        if georeference:
            corners = georeference.to_map(pixel_corners)
            geographic_corners = georeference.to_longitude_latitude(pixel_corners)
            if georeference.crs != crs:
                corners = reproject_points(corners, georeference.crs, crs)
        corners_by_scene.append(corners)
        fields_by_scene.append({**_build_fields(instances, geographic_corners, class_names), **(extra_fields or {})})
    shapes = import_optional("shapely", "gis").polygons(_build_rings(np.concatenate(corners_by_scene)))
    fields = {key: np.concatenate([fields[key] for fields in fields_by_scene]) for key in fields_by_scene[0]}
    return MapLayer(name, shapes, crs, fields, style)
