"""What --aoi, --zones and --merge make of a run's input files, and the extensions that the map flags select.

The imports in the methods load GDAL and shapely, which a run without those flags does not need.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

from skyolo.inference.detection.extension import Extension, RunContext
from skyolo.inference.detection.map_outputs import MERGED_NAME, MapWriter, MergedMapWriter
from skyolo.inference.detection.output_names import name_inputs
from skyolo.inference.pipeline import Pipeline
from skyolo.inference.tiling import Source
from skyolo.options.detect import DetectOptions
from utils.core.console import create_progress_bar, log
from utils.core.errors import SkyoloError
from utils.core.runtime import prefetch_map
from utils.io.files import compute_digest
from utils.io.imagery.base import BandReader
from utils.io.imagery.readers import open_image
from utils.io.imagery.sources import get_source_signature
from utils.io.input_errors import InputFileError
from utils.structures.instances import Instances

if TYPE_CHECKING:
    from skyolo.inference.detection.search_area import SearchArea
    from skyolo.inference.detection.zones import Zones


class MapSetup:
    """Reads the vector files and the rasters' headers, so that bad input is refused before anything is written."""

    def __init__(self, options: DetectOptions, files: Sequence[Path], pipeline: Pipeline) -> None:
        self._options, self._pipeline = options, pipeline
        self._search_area: SearchArea | None = None
        self._zones: Zones | None = None
        self._scenes: dict[str, BandReader] = {}
        self.inputs = name_inputs(list(files), reserved_names=["counts"] if options.zones else [])
        """Each input's file by its output name. A scene of --merge has the first of its rasters."""
        self.dependencies: dict[str, str] = {}
        """The checksums of what the results depend on. If one has changed, --resume redoes every input."""
        self._read_vector_files()
        if options.aoi or options.zones or options.merge:
            readers = self._open_rasters()
            if options.merge:
                self._merge_rasters(readers)
            elif options.aoi:
                self._skip_rasters_outside(readers)
            if self._zones:
                self._check_zones(self._zones, readers)

    def build_source(self, name: str, journaled_tiles: Mapping[int, Instances]) -> Source:
        """Return the pipeline's source for the image or scene `name`."""
        area = self._search_area if self._options.aoi or self._options.merge else None
        content = self._scenes.get(name) or self.inputs[name]
        return Source(name, content, journaled_tiles, select_tiles=area.select_tiles if area else None)

    def build_extensions(self, context: RunContext) -> list[Extension]:
        """Return the extensions that filter the detections, then those that write them."""
        area = self._search_area
        extensions: list[Extension] = [area] if area else []
        if self._options.filters_objects:
            from skyolo.inference.detection.object_filter import ObjectFilter

            extensions.append(ObjectFilter(self._options))
        extensions.append(MergedMapWriter(context, area, self._scenes) if self._scenes else MapWriter(context, area))
        if self._zones and area:
            from skyolo.inference.detection.zones import ZoneCounter

            extensions.append(ZoneCounter(context, self._zones, area))
        return extensions

    def _read_vector_files(self) -> None:
        options = self._options
        if not (options.aoi or options.zones or options.merge or options.save_gpkg):
            return
        from skyolo.inference.detection.polygon_files import PolygonFile
        from skyolo.inference.detection.search_area import SearchArea
        from skyolo.inference.detection.zones import Zones

        aoi = PolygonFile(Path(options.aoi).expanduser()) if options.aoi else None
        self._search_area = SearchArea(aoi)
        if aoi:
            self.dependencies["polygons of --aoi"] = aoi.compute_checksum()
        if options.zones:
            self._zones = Zones(Path(options.zones).expanduser(), options.zone_field)
            self.dependencies["polygons of --zones"] = self._zones.compute_checksum()

    def _open_rasters(self) -> dict[str, BandReader]:
        """Return the inputs' closed readers by name. With --aoi alone, one that fails is left to fail in its turn."""

        def open_raster(file: Path) -> BandReader | None:
            try:
                with closing(open_image(file, self._pipeline.band_config)) as reader:
                    reader.get_georeference()
                    return reader
            except SkyoloError:
                if self._options.zones or self._options.merge:  # their results would be incomplete
                    raise
                return None

        with closing(prefetch_map(open_raster, self.inputs.values(), self._pipeline.io_thread_count)) as readers:
            progress = create_progress_bar(readers, total=len(self.inputs), desc="Reading headers", unit="file")
            return {name: reader for name, reader in zip(self.inputs, progress, strict=True) if reader}

    def _skip_rasters_outside(self, readers: dict[str, BandReader]) -> None:
        """Remove from `readers` and from the inputs those that miss the area of interest."""
        area = self._search_area
        outside_names = [name for name, reader in readers.items() if area and area.compute_polygon(reader).is_empty]
        for name in outside_names:
            del readers[name], self.inputs[name]
        if not self.inputs:
            raise self._build_miss_error(self._options.aoi)
        if outside_names:
            log.info(f"Skipped {len(outside_names):,} input(s) outside --aoi.")

    def _merge_rasters(self, readers: dict[str, BandReader]) -> None:
        """Replace the rasters in `readers` and in the inputs by the scenes that they form."""
        from utils.io.imagery.mosaic import MosaicReader
        from utils.io.imagery.raster_groups import group_adjacent_rasters

        signatures = ((name, get_source_signature(file)) for name, file in self.inputs.items())
        self.dependencies["rasters of --merge"] = compute_digest(*signatures)
        groups = group_adjacent_rasters(list(readers.values()))
        log.info(f"{len(readers):,} raster(s) form {len(groups):,} scene(s).")
        readers.clear()
        self.inputs = {}
        for number, group in enumerate(groups, 1):
            name = f"{MERGED_NAME}_{number}" if len(groups) > 1 else MERGED_NAME
            readers[name] = MosaicReader(group, self._pipeline.band_config) if len(group) > 1 else group[0]
            self.inputs[name] = Path(str(group[0].name))
        if self._options.aoi:
            self._skip_rasters_outside(readers)
        self._scenes = readers

    def _check_zones(self, zones: "Zones", readers: Mapping[str, BandReader]) -> None:
        from utils.io.imagery.raster_groups import find_overlapping_rasters

        scenes = list(readers.values())
        if not any(len(zones.clip_polygons(scene.get_georeference(), scene.size)[0]) for scene in scenes):
            raise self._build_miss_error(self._options.zones)
        if not self._options.merge and (pair := find_overlapping_rasters(scenes)):
            raise SkyoloError(
                f"{pair[0].name} and {pair[1].name} overlap, so --zones would count objects twice. "
                "Add --merge, or run them separately if they show different dates."
            )

    def _build_miss_error(self, file: object) -> InputFileError:
        return InputFileError(file, f"none of its polygons overlaps {self._options.source}. Check the CRS of both.")
