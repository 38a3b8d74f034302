"""The GeoJSON files and GeoPackages of detect.py: one for each input, or with --merge one for the run.

The imports in the methods load GDAL, which photos do not otherwise need.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from skyolo.inference.detection.extension import DetectedImage, Extension, RunContext
from skyolo.inference.inputs import is_video
from utils.io.guard import remove_output
from utils.io.imagery.readers import ImageReader
from utils.structures.instances import Instances
from utils.visualization.drawing import build_class_style

if TYPE_CHECKING:
    from skyolo.inference.detection.search_area import SearchArea

MERGED_NAME = "merged"

Scene = tuple[Instances, ImageReader]
"""Detections, and the image in whose pixels they are."""


class MapWriter(Extension):
    """Writes the map files of each input. A GeoPackage needs `search_area`."""

    def __init__(self, context: RunContext, search_area: "SearchArea | None") -> None:
        self._context, self._search_area = context, search_area

    def list_input_outputs(self, name: str, file: Path) -> Iterable[Path]:
        return () if is_video(file) else self._list_paths(name)

    def write_image(self, image: DetectedImage) -> None:
        if not is_video(image.file):
            self._write_files(image.input_name, [(image.detections, image.plan.reader)])

    def _list_paths(self, name: str) -> list[Path]:
        suffixes = (".geojson", ".gpkg") if self._context.options.save_gpkg else (".geojson",)
        return [self._context.directory / f"{name}{suffix}" for suffix in suffixes]

    def _write_files(self, name: str, scenes: Sequence[Scene]) -> None:
        geojson_path, *geopackage_paths = self._list_paths(name)
        if located_scenes := [(objects, reader.georeference) for objects, reader in scenes if reader.georeference]:
            from utils.io.map_files import save_scenes_geojson

            save_scenes_geojson(geojson_path, located_scenes, self._context.class_names)
        else:
            remove_output(geojson_path)  # from a run in which the input had a georeference
        for path in geopackage_paths:
            self._write_geopackage(path, scenes)

    def _write_geopackage(self, path: Path, scenes: Sequence[Scene]) -> None:
        """Write the detections, and the searched area, which training takes as labeled once they are corrected."""
        from utils.io.map_files import LABELED_AREA_LAYER, SceneObjects, build_object_layer
        from utils.io.map_layers import MapLayer, save_geopackage_layers

        class_names = self._context.class_names
        objects = [SceneObjects(detections, reader.georeference) for detections, reader in scenes]
        layers = [build_object_layer("detections", objects, class_names, build_class_style(class_names))]
        if self._search_area and scenes[0][1].georeference:
            crs = layers[0].crs
            areas = [self._search_area.compute_map_polygons(reader, crs) for _, reader in scenes]
            layers.append(MapLayer(LABELED_AREA_LAYER, np.concatenate(areas), crs, {}))
        save_geopackage_layers(path, layers)


class MergedMapWriter(MapWriter):
    """Writes merged.geojson and merged.gpkg for all `scenes`, by their output names, when the run ends."""

    def __init__(
        self, context: RunContext, search_area: "SearchArea | None", scenes: Mapping[str, ImageReader]
    ) -> None:
        super().__init__(context, search_area)
        self._scenes = scenes

    def list_input_outputs(self, name: str, file: Path) -> Iterable[Path]:
        return ()

    def list_run_outputs(self) -> Iterable[Path]:
        return self._list_paths(MERGED_NAME)

    def write_image(self, image: DetectedImage) -> None:
        image.records[self] = image.input_name, image.detections.to_rows().tolist()

    def finish_run(self, records: Iterator[Any]) -> None:
        box_class = self._context.pipeline.box_class
        if scenes := [(Instances.from_rows(rows, box_class), self._scenes[name]) for name, rows in records]:
            self._write_files(MERGED_NAME, scenes)
