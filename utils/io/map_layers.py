"""Writing polygon layers, with their QGIS styles, to a GeoPackage."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from utils.core.errors import get_first_line, import_optional
from utils.core.types import Array
from utils.io.errors import WriteError
from utils.io.files import write_atomically
from utils.io.qgis_styles import CategoryStyle, GraduatedStyle

GEOMETRY_COLUMN = "geom"
GEOPACKAGE_VERSION = "1.2"  # the GDAL of older QGIS releases warns about later ones


class MapLayer(NamedTuple):
    """n features. `shapes` are shapely polygons or multipolygons in `crs`, and each of `fields` has shape (n,)."""

    name: str
    shapes: Array
    crs: str
    fields: Mapping[str, Array]
    """Text has the dtype object. None in text, and NaN in floats, is written as NULL."""
    style: CategoryStyle | GraduatedStyle = CategoryStyle()


def save_geopackage_layers(path: Path, layers: Sequence[MapLayer]) -> None:
    """Write `layers` in their order, and the table from which QGIS takes each layer's default style."""
    shapely = import_optional("shapely", "gis")
    with write_atomically(path) as temporary_path:
        try:
            for layer in layers:
                has_parts = (shapely.get_type_id(layer.shapes) == shapely.GeometryType.MULTIPOLYGON).any()
                _write_table(
                    temporary_path,
                    layer.name,
                    shapely.to_wkb(layer.shapes),
                    layer.fields,
                    crs=layer.crs,
                    geometry_type="MultiPolygon" if has_parts else "Polygon",
                    promote_to_multi=bool(has_parts),
                    layer_options={"GEOMETRY_NAME": GEOMETRY_COLUMN},
                )
            _write_table(temporary_path, "layer_styles", None, _build_style_fields(layers))
        except RuntimeError as error:
            raise WriteError(f"Cannot write {path}: {get_first_line(error)}") from error


def _write_table(path: Path, name: str, geometries: Array | None, fields: Mapping[str, Array], **kwargs: Any) -> None:
    """Add a table to the GeoPackage at `path`, which is created if it does not exist."""
    import_optional("pyogrio", "gis").raw.write(
        str(path),
        geometries,
        list(fields.values()),
        list(fields),
        layer=name,
        driver="GPKG",
        dataset_options={"VERSION": GEOPACKAGE_VERSION},
        **kwargs,
    )


def _build_style_fields(layers: Sequence[MapLayer]) -> dict[str, Array]:
    """Return the columns of QGIS's layer_styles table, with a row for each of `layers`."""
    names = np.array([layer.name for layer in layers], object)
    empty_texts = np.full(len(layers), "", object)
    return {
        **dict.fromkeys(("f_table_catalog", "f_table_schema"), empty_texts),
        "f_table_name": names,
        "f_geometry_column": np.full(len(layers), GEOMETRY_COLUMN, object),
        "styleName": names,
        "styleQML": np.array([layer.style.format_qml() for layer in layers], object),
        "styleSLD": empty_texts,
        "useAsDefault": np.ones(len(layers), bool),
        **dict.fromkeys(("description", "owner", "ui"), empty_texts),
        "update_time": np.full(len(layers), "NaT", "datetime64[ms]"),
    }
