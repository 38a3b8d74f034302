"""The files that detect.py writes for each input."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path

import numpy as np

from skyolo.inference.detection.extension import DetectedImage, Extension, RunContext
from skyolo.inference.detection.output_names import format_image_name, parse_video_name
from skyolo.inference.detection.video import open_video_writer
from skyolo.inference.inputs import is_video
from skyolo.inference.tiles import read_tile
from skyolo.inference.tiling import TilePlan, TilePlanner
from utils.core.console import log
from utils.core.types import Array
from utils.io.files import write_text
from utils.io.guard import check_overwrite, remove_output
from utils.io.imagery.readers import ImageReader
from utils.io.result_files import flatten_corners, format_yolo_rows
from utils.io.tables import format_csv, make_printable
from utils.structures.instances import zip_fields
from utils.visualization.crops import CropWriter
from utils.visualization.drawing import Visualizer, save_image

DRAWING_SUFFIXES = (".bmp", ".jpeg", ".jpg", ".png", ".webp")  # the drawing of any other image is a .jpg
CSV_HEADER = ("Image Name", "Prediction", "Confidence", "xmin", "ymin", "xmax", "ymax")
CORNER_COLUMNS = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4")


class OutputWriter:
    """Writes to the run directory what the output flags select, and has `extensions` write their own files."""

    def __init__(self, context: RunContext, extensions: Sequence[Extension]) -> None:
        options, class_names = context.options, context.class_names
        self.directory, self.class_names, self.extensions = context.directory, class_names, extensions
        self._options, self._is_oriented = options, context.pipeline.backend.info.box_type == "oriented"
        self.csv_header = CSV_HEADER + CORNER_COLUMNS * self._is_oriented if options.save_csv else None
        self._visualizer = Visualizer(
            class_names, options.line_thickness, not options.hide_labels, not options.hide_conf
        )
        self._crop_writer = CropWriter(self.directory, class_names, context.inputs)

    def prepare_overwrite(self, inputs: Mapping[str, Path]) -> None:
        """Refuse if an output of `inputs` (name: file) exists and must be kept; else delete their crops and frames.

        An earlier run may have written more of those than this run will replace.
        """
        video_names = {name for name, file in inputs.items() if is_video(file)}
        stale_paths = []
        if self._options.save_crop:
            for path, name in self._crop_writer.list_crops():
                if name in inputs or parse_video_name(name) in video_names:
                    stale_paths.append(path)
        if self._options.save_txt and video_names:
            labels_directory = self.directory / "labels"
            for path in labels_directory.rglob("*.txt"):
                name = path.relative_to(labels_directory).as_posix().removesuffix(".txt")
                if parse_video_name(name) in video_names:
                    stale_paths.append(path)
        input_paths = (self._list_paths(name, file) for name, file in inputs.items())
        run_paths = (extension.list_run_outputs() for extension in self.extensions)
        for path in itertools.chain(stale_paths, *input_paths, *run_paths):
            check_overwrite(path)
        for path in stale_paths:
            remove_output(path)

    def write_result(self, image: DetectedImage) -> Array | None:
        """Write one image's files. A video frame's RGB drawing is returned instead, to be added in order."""
        options, detections = self._options, image.detections
        reader, name = image.plan.reader, image.plan.source.name
        for extension in self.extensions:
            extension.write_image(image)
        if options.save_txt:
            text = format_yolo_rows(detections, reader.size, options.save_conf, options.save_format == 1)
            write_text(self.directory / "labels" / f"{name}.txt", text)
        if options.save_crop:
            self._crop_writer.write(name, reader, detections)
        if options.nosave:
            return None
        if image.drawn_part:
            reader, origin = image.drawn_part
            detections = detections.with_boxes(detections.boxes.translate(np.negative(origin)))
        drawing = self._visualizer.draw_instances(reader, detections, track_ids=image.track_ids)
        if is_video(image.file):
            return drawing
        save_image(self._get_drawing_path(name, image.file), drawing)
        return None

    def write_feature_maps(self, plan: TilePlan, planner: TilePlanner) -> None:
        """With --visualize, plot each layer's feature maps for the middle tile of `plan`."""
        if not self._options.visualize:
            return
        from skyolo.inference.detection.features import plot_features  # imports PyTorch and Matplotlib

        with closing(plan.reader):
            pixels = read_tile(planner, plan, len(plan.grid) // 2).pixels
        if pixels is not None:
            plot_features(self.directory / plan.source.name, self._options.weights[0], pixels)

    def open_video(
        self, name: str, file: Path, frame_rate: float
    ) -> AbstractContextManager[Callable[[Array], None] | None]:
        """Return a context that gives the function that adds a drawn frame; with --nosave, it gives None."""
        if self._options.save_gpkg:
            log.warning(make_printable(f"{file}: --save-gpkg does not apply to videos."))
        if self._options.nosave:
            return nullcontext()
        return open_video_writer(self._get_drawing_path(name, file), frame_rate)

    def format_csv_rows(self, image: DetectedImage) -> str:
        """Return the lines of predictions.csv for `image`; none without --save-csv."""
        if not self._options.save_csv:
            return ""
        image_name, detections = format_image_name(image.plan.source.name, image.file), image.detections
        coordinates = detections.boxes.bounding_boxes.array
        if self._is_oriented:
            coordinates = np.hstack([coordinates, flatten_corners(detections.boxes)])
        objects = zip_fields(coordinates, detections.scores, detections.class_ids)
        return format_csv(
            (image_name, self.class_names[class_id], round(score, 4), *(round(edge, 2) for edge in box))
            for box, score, class_id in objects
        )

    def report_missing_georeference(self, reader: ImageReader) -> None:
        """Log why an image's results are not in map coordinates, where the user may expect them to be."""
        if reader.missing_georeference_reason:
            log.info(f"  Its results are in pixels only, because {reader.missing_georeference_reason}.")
        if self._options.save_gpkg and not reader.georeference:
            log.warning("  It has no georeference, so its GeoPackage has no CRS: x is the column, y is -row.")

    def _list_paths(self, name: str, file: Path) -> Iterator[Path]:
        """Yield the outputs of one input whose names are known before detection."""
        for extension in self.extensions:
            yield from extension.list_input_outputs(name, file)
        if not self._options.nosave:
            yield self._get_drawing_path(name, file)
        if self._options.save_txt and not is_video(file):
            yield self.directory / "labels" / f"{name}.txt"

    def _get_drawing_path(self, name: str, file: Path) -> Path:
        if is_video(file):
            return self.directory / f"{name}.mp4"
        return self.directory / f"{name}{file.suffix if file.suffix.lower() in DRAWING_SUFFIXES else '.jpg'}"
