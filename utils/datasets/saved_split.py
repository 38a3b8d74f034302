"""The files in a run directory that record its labeled area and its held-out val split."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from utils.core.console import log
from utils.core.types import Array
from utils.datasets.config import Dataset
from utils.datasets.formats.vector_files import LABELED_AREA_LAYER, VectorLayer
from utils.datasets.map_shapes import MapShapes
from utils.datasets.samples import SplitRecord
from utils.io.files import read_lines, write_text
from utils.io.guard import remove_output
from utils.io.listing import MAX_LIST_BYTES
from utils.io.map_layers import MapLayer, save_geopackage_layers

LABELED_AREA, VAL_AREA = LABELED_AREA_LAYER, "val_area"
"""The names of two layers, and the stems of their GeoPackages."""
VAL_IMAGES_FILE = "val_images.txt"
FRACTION_PREFIX = "# val_fraction: "


def has_saved_split(directory: Path) -> bool:
    """Return whether `save_split` wrote to `directory`."""
    return any((directory / name).is_file() for name in (f"{LABELED_AREA}.gpkg", VAL_IMAGES_FILE))


def save_split(directory: Path, records: Sequence[SplitRecord], keeps_existing: bool = False) -> None:
    """Write the labeled area and the held-out ground or images that `records` have."""
    if not keeps_existing:  # an earlier run's, in a directory that is used again
        for name in (f"{LABELED_AREA}.gpkg", f"{VAL_AREA}.gpkg", VAL_IMAGES_FILE):
            remove_output(directory / name)

    def needs_file(name: str) -> bool:
        return not (keeps_existing and (directory / name).exists())

    rasters = [(area, record.label_key) for record in records for area in record.labeled_areas]
    if rasters and needs_file(f"{LABELED_AREA}.gpkg"):
        keys = np.array([key for _, key in rasters], object)
        _save_layer(directory, LABELED_AREA, [area for area, _ in rasters], labels=keys)
    blocks = [(block, record.val_fraction) for record in records for block in record.val_blocks]
    if blocks and needs_file(f"{VAL_AREA}.gpkg"):
        fractions = np.array([fraction for _, fraction in blocks])
        _save_layer(directory, VAL_AREA, [block for block, _ in blocks], val_fraction=fractions)
    lines = [
        line
        for record in records
        if record.val_images
        for line in (f"{FRACTION_PREFIX}{record.val_fraction}", *map(str, record.val_images))
    ]
    if lines and needs_file(VAL_IMAGES_FILE):
        write_text(directory / VAL_IMAGES_FILE, "".join(f"{line}\n" for line in lines))


def _save_layer(directory: Path, name: str, polygons: Sequence[tuple[Any, Any]], **fields: Array) -> None:
    """Write `polygons`, each a geometry in pixels and their georeference."""
    ground = MapShapes.from_pixels(*zip(*polygons, strict=True))
    save_geopackage_layers(directory / f"{name}.gpkg", [MapLayer(name, ground.shapes, ground.crs, fields)])


def load_saved_layer(dataset: Dataset, name: str) -> VectorLayer | None:
    """Return the layer `name` of the dataset's previous run, if there is one."""
    file = dataset.previous_run / f"{name}.gpkg" if dataset.previous_run else None
    return VectorLayer(file, name) if file and file.is_file() else None


def load_saved_labeled_area(dataset: Dataset) -> MapShapes | None:
    """Return the area with which the previous run trained on the same label files, if that run is being scored."""
    if not dataset.scores_previous_run or not dataset.holds_out_val:
        return None
    layer = load_saved_layer(dataset, LABELED_AREA)
    keys = layer.get_texts("labels") if layer and "labels" in layer.fields else []
    if layer is None or dataset.label_key not in keys:
        return None
    return layer.to_areas(np.array([key in (dataset.label_key, None) for key in keys]))  # None: drawn in later


def load_saved_val_area(dataset: Dataset) -> tuple[MapShapes, float] | None:
    """Return the previous run's val blocks and its `val_fraction`, unless the dataset states another fraction."""
    if (layer := load_saved_layer(dataset, VAL_AREA)) is None:
        return None
    fractions = (
        [float(text) for text in layer.get_texts("val_fraction") if text] if "val_fraction" in layer.fields else []
    )
    return (layer.to_areas(), max(fractions, default=0)) if _is_same_fraction(dataset, fractions) else None


def load_saved_val_images(dataset: Dataset) -> tuple[set[Path], float] | None:
    """Return the previous run's val images and its `val_fraction`, unless the dataset states another fraction."""
    if not dataset.previous_run or not (file := dataset.previous_run / VAL_IMAGES_FILE).is_file():
        return None
    lines = [line for _, line in read_lines(file, MAX_LIST_BYTES)]
    texts = [line.removeprefix(FRACTION_PREFIX) for line in lines if line.startswith(FRACTION_PREFIX)]
    fractions = [float(text) for text in texts if text.replace(".", "", 1).isdecimal()]
    return (set(map(Path, lines)), max(fractions, default=0)) if _is_same_fraction(dataset, fractions) else None


def _is_same_fraction(dataset: Dataset, saved_fractions: list[float]) -> bool:
    if dataset.config.val_fraction in (None, *saved_fractions):
        return True
    log.warning(
        f"val_fraction is not that of {dataset.previous_run}, so val may hold data that the weights trained on."
    )
    return False
