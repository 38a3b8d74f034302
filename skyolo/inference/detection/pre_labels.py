"""--save-dataset: images, video frames and the tiles of scenes, with their detections as labels to correct."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from skyolo.inference.detection.extension import DetectedImage, Extension, RunContext
from skyolo.inference.detection.output_names import format_frame_name, parse_video_name
from skyolo.inference.detection.video import VideoReader
from skyolo.inference.inputs import is_video
from skyolo.inference.tiling import TilePlan
from utils.core.console import log
from utils.core.errors import SkyoloError
from utils.core.types import Size, Window
from utils.io.files import deduplicate_names, sanitize_file_name, write_bytes, write_text
from utils.io.imagery.orientation import UPRIGHT
from utils.io.imagery.photo_formats import read_photo_header, report_decoding_errors
from utils.io.imagery.readers import PhotoReader
from utils.io.pre_label_files import (
    IMAGES_DIRECTORY,
    LABELS_DIRECTORY,
    LabeledImage,
    list_index_files,
    save_index_files,
)
from utils.io.result_files import format_yolo_rows
from utils.io.tables import make_printable
from utils.ops.neighbors import find_overlapping_pairs
from utils.structures.boxes import BaseBoxes, Boxes
from utils.structures.instances import Instances
from utils.transforms.image import get_window_size, scale_size, to_rgb
from utils.visualization.drawing import save_image

MAX_IMAGE_LENGTH = 8192  # pixels; annotation tools run in a browser
MIN_VISIBLE_FRACTION = 0.2  # of an object that a tile's border cuts
COPIED_SUFFIXES = {"JPEG": ".jpg", "PNG": ".png"}


class PreLabelWriter(Extension):
    """Writes dataset/. An image's record has the JSON form of each `LabeledImage` that was made from it."""

    def __init__(self, context: RunContext) -> None:
        info = context.pipeline.backend.info
        if info.channels not in (1, 3):
            raise SkyoloError(
                f"--save-dataset writes gray or RGB images, and this model takes {info.channels} channels. "
                "Correct its GeoJSON in a GIS instead, and train on the rasters with --labels."
            )
        self._directory, self._format = context.directory / "dataset", str(context.options.save_dataset)
        self._class_names, self._box_type = context.class_names, info.box_type
        self._selects_bands = context.pipeline.band_config.bands is not None or info.channels != 3
        self._stems = _choose_stems(context.inputs)

    def list_input_outputs(self, name: str, file: Path) -> Iterable[Path]:
        return [self._get_label_path(self._stems[name])] if self._format == "yolo" else []

    def list_run_outputs(self) -> Iterable[Path]:
        return list_index_files(self._directory, self._format)

    def start_video(self, name: str, video: VideoReader) -> None:
        if video.stride == 1:
            log.info(make_printable(f"{video.path}: the dataset gets every frame. --vid-stride N takes every Nth."))

    def write_image(self, image: DetectedImage) -> None:
        plan, stem = image.plan, self._stems[image.input_name]
        if is_video(image.file):
            stem = format_frame_name(stem, plan.source.index)
        if len(plan.grid) == 1:
            parts = [self._write_part(image, stem, plan.reader.full_window, image.detections)]
        else:
            parts = [
                self._write_part(image, f"{stem}_x{window[0]}_y{window[1]}", window, detections)
                for window, detections in _split_scene(plan, image.detections)
            ]
        image.records[self] = [part.to_json() for part in parts if part]

    def finish_run(self, records: Iterator[Any]) -> None:
        images = (LabeledImage.from_json(part, self._box_type) for record in records for part in record)
        image_count = save_index_files(self._directory, self._format, self._class_names, images)
        log.info(f"{self._directory} has {image_count:,} image(s) with pre-labels.")
        stored_count = sum(1 for _ in (self._directory / IMAGES_DIRECTORY).glob("[!.]*"))
        if stored_count > image_count:
            log.warning(
                f"{self._directory / IMAGES_DIRECTORY} also holds {stored_count - image_count:,} file(s) of a failed "
                "input or an earlier run, which train.txt does not list."
            )

    def _write_part(
        self, image: DetectedImage, stem: str, window: Window, detections: Instances
    ) -> LabeledImage | None:
        """Write `window` of `image` with its `detections`, which are in source pixels; or nothing, if it is blank."""
        if (written := self._write_pixels(image, stem, window)) is None:
            return None
        file_name, size = written
        scale = max(size) / max(get_window_size(window))
        detections = detections.with_boxes(detections.boxes.translate(np.negative(window[:2])).scale(scale))
        if self._format == "yolo":
            write_text(self._get_label_path(stem), format_yolo_rows(detections, size, with_scores=False))
        return LabeledImage(file_name, size, detections)

    def _write_pixels(self, image: DetectedImage, stem: str, window: Window) -> tuple[str, Size] | None:
        """Write what the model saw in `window`, at the source's resolution. Return the file's name and size."""
        reader, size = image.plan.reader, get_window_size(window)
        header = read_photo_header(image.file) if isinstance(reader, PhotoReader) else None
        is_whole = window == reader.full_window
        # Annotation tools disagree on EXIF orientation, and show no 16-bit values.
        is_plain = header and header.orientation == UPRIGHT and not header.is_deep and not self._selects_bands
        if header and header.format in COPIED_SUFFIXES and is_plain and is_whole:
            file_name = stem + COPIED_SUFFIXES[header.format]
            with report_decoding_errors(image.file):
                content = image.file.read_bytes()
            write_bytes(self._directory / IMAGES_DIRECTORY / file_name, content)
            return file_name, size
        size = scale_size(size, min(MAX_IMAGE_LENGTH / max(size), 1))
        pixels = reader.read(window, size)
        if not is_whole and (pixels == pixels[0, 0]).all():
            return None
        is_lossy = is_video(image.file) or (header and header.format == "JPEG")
        file_name = stem + (".jpg" if is_lossy else ".png")
        save_image(self._directory / IMAGES_DIRECTORY / file_name, to_rgb(pixels))
        return file_name, size

    def _get_label_path(self, stem: str) -> Path:
        return self._directory / LABELS_DIRECTORY / f"{stem}.txt"


def _choose_stems(inputs: Mapping[str, Path]) -> dict[str, str]:
    """Return a file stem for each input name that no other input, frame or tile has. Label Studio drops directories."""
    stems = deduplicate_names([sanitize_file_name(name) for name in inputs])
    reserved = {stem.casefold() for stem in stems}
    video_stems = {stem.casefold() for stem, file in zip(stems, inputs.values(), strict=True) if is_video(file)}

    def avoid_part_names(stem: str) -> str:
        base = re.sub(r"_x\d+_y\d+$", "", stem.casefold())
        is_tile_name = base != stem.casefold() and base in reserved
        if is_tile_name or parse_video_name(base) in video_stems:
            while stem.casefold() in reserved:
                stem += "_"
            reserved.add(stem.casefold())
        return stem

    return dict(zip(inputs, map(avoid_part_names, stems), strict=True))


def _split_scene(plan: TilePlan, detections: Instances) -> Iterator[tuple[Window, Instances]]:
    """Yield the core of each tile that was run, and the `detections` in it, clipped, in source pixels.

    Cores do not overlap, so nobody corrects an object twice, and no pixel lands in both train and val.
    """
    cores = Boxes(np.floor(plan.grid.cores.clip(Boxes.from_size(plan.reader.size)).array))
    groups = np.zeros(len(detections), np.int64), np.zeros(len(cores), np.int64)
    detection_indices, core_indices, _ = find_overlapping_pairs(
        detections.boxes, groups[0], cores, groups[1], MIN_VISIBLE_FRACTION, BaseBoxes.compute_ioa
    )
    order = np.lexsort([detection_indices, core_indices])
    indices_by_core = np.split(detection_indices[order], core_indices[order].searchsorted(np.arange(1, len(cores))))
    for index in plan.tile_indices:
        left, top, right, bottom = map(int, cores.array[index])
        if not plan.reader.is_window_absent(window := (left, top, right, bottom)):
            visible = detections[indices_by_core[index]]
            yield window, visible.with_boxes(visible.boxes.clip(Boxes(window)))
