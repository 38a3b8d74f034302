"""The main loop of detect.py: run each pending input, write its outputs, and record it in the journal."""

import io
import math
import time
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from skyolo.inference.detection.extension import DetectedImage, Extension
from skyolo.inference.detection.journal import Journal
from skyolo.inference.detection.map_setup import MapSetup
from skyolo.inference.detection.outputs import OutputWriter
from skyolo.inference.detection.video import VideoReader
from skyolo.inference.inputs import is_video
from skyolo.inference.pipeline import ImageResult, Pipeline
from skyolo.inference.tiles import Tile
from skyolo.inference.tiling import Source
from utils.core.console import create_progress_bar, log
from utils.core.errors import SkyoloError, format_list
from utils.core.runtime import prefetch_map
from utils.io.errors import FileLockedError, OverwriteError, WriteError
from utils.io.tables import make_printable
from utils.structures.instances import Instances

MAX_LOGGED_CLASSES = 12


class DetectionRunner:
    """Runs a started journal's pending inputs, once. An input that fails is reported, and the others continue."""

    def __init__(
        self, pipeline: Pipeline, writer: OutputWriter, journal: Journal, map_setup: MapSetup, video_stride: int
    ) -> None:
        self._pipeline, self._writer, self._journal = pipeline, writer, journal
        self._map_setup, self._video_stride = map_setup, video_stride
        self._inputs = journal.pending_inputs
        self._failed_files: list[Path] = []
        self._object_count = 0
        self._progress_bar: Any = create_progress_bar(total=len(self._inputs), desc="Detecting", unit="pass")

    def run_pending_inputs(self) -> list[Path]:
        """Run the images, then the videos. Return the files that failed."""
        start_time = time.perf_counter()
        image_names = [name for name, file in self._inputs.items() if not is_video(file)]
        video_names = [name for name, file in self._inputs.items() if is_video(file)]
        with self._progress_bar:
            self._run_images(image_names)
            for name in video_names:
                try:
                    self._run_video(name)
                except SkyoloError as error:
                    self._report_failure(name, error)
        self._journal.finish_run()
        for extension in self._writer.extensions:
            extension.finish_run(self._journal.iterate_extension_records(type(extension).__name__))
        finished_count, seconds = len(self._inputs) - len(self._failed_files), time.perf_counter() - start_time
        log.info(
            f"{self._object_count:,} objects in {finished_count:,} input(s), in {seconds:.2f} s. "
            f"Results are in {self._writer.directory}"
        )
        return self._failed_files

    def _run_images(self, names: list[str]) -> None:
        box_class = self._pipeline.box_class
        sources = (self._map_setup.build_source(name, self._journal.load_tiles(name, box_class)) for name in names)
        with closing(self._detect_and_write(sources)) as images:
            for image in images:
                if image.error:
                    self._report_failure(image.input_name, image.error)
                else:
                    self._finish_image(image)

    def _finish_image(self, image: DetectedImage) -> None:
        plan, detections = image.plan, image.detections
        self._writer.write_feature_maps(plan, self._pipeline.planner)
        self._add_records(image.input_name, image.records)
        self._journal.finish_input(image.input_name, self._writer.format_csv_rows(image))
        self._object_count += len(detections)
        log.info(
            make_printable(f"{plan.reader.name}: {plan.format_summary()}: {self._format_class_counts(detections)}")
        )
        self._writer.report_missing_georeference(plan.reader)

    def _run_video(self, name: str) -> None:
        file, extensions = self._inputs[name], self._writer.extensions
        video = VideoReader(file, self._video_stride, self._pipeline.band_config)
        self._progress_bar.total += max(math.ceil(video.frame_count / video.stride) - 1, 0)
        frames = video.read_frames(name, is_tiled=self._pipeline.choose_video_tiling(video.sample_frames()))
        csv_rows, frame_count, object_count, summary = io.StringIO(), 0, 0, ""
        for extension in extensions:
            extension.start_video(name, video)
        with (
            self._writer.open_video(name, file, video.frame_rate) as add_frame,
            closing(self._detect_and_write(frames, name)) as images,
        ):
            for image in map(_raise_frame_error, images):
                if add_frame and image.drawing is not None:
                    add_frame(image.drawing)
                self._add_records(name, image.records)
                csv_rows.write(self._writer.format_csv_rows(image))
                frame_count += 1
                object_count += len(image.detections)
                summary = image.plan.format_summary()
        self._add_records(name, {extension: extension.finish_video(name) for extension in extensions})
        self._journal.finish_input(name, csv_rows.getvalue())
        self._object_count += object_count
        log.info(make_printable(f"{file}: {frame_count:,} frames of {summary}: {object_count:,} objects"))

    def _detect_and_write(
        self, sources: Iterable[Source], video_name: str = ""
    ) -> Generator[DetectedImage, None, None]:
        """Yield each of `sources`, in order, once its files are written. `video_name` is given for a video's frames."""
        with closing(self._pipeline.run_sources(sources, self._record_tile)) as results:
            images: Iterator[DetectedImage] = (
                self._process_result(result, video_name or result.plan.source.name) for result in results
            )
            if video_name:
                images = map(_raise_frame_error, images)
                for extension in self._writer.extensions:
                    images = extension.process_frames(images)
            yield from prefetch_map(self._write_image, images, self._pipeline.io_thread_count)

    def _process_result(self, result: ImageResult, name: str) -> DetectedImage:
        image = DetectedImage(name, self._inputs[name], result.plan, result.detections, result.error)
        if not image.error:
            with _catch_input_error(image):
                for extension in self._writer.extensions:
                    extension.process_image(image)
        return image

    def _write_image(self, image: DetectedImage) -> DetectedImage:
        """Write the files of `image`, and close its reader."""
        with closing(image.plan.reader), _catch_input_error(image):
            if not image.error:
                image.drawing = self._writer.write_result(image)
        return image

    def _add_records(self, name: str, records: Mapping[Extension, Any]) -> None:
        for extension, value in records.items():
            if value is not None:
                self._journal.add_extension_record(name, type(extension).__name__, value)

    def _record_tile(self, tile: Tile) -> None:
        """Advance the progress bar, and journal `tile` if it is a new one of a tiled image."""
        source = tile.plan.source
        if tile.is_first:
            self._progress_bar.total += len(tile.plan.tile_indices) - 1
        self._progress_bar.update()
        is_image = source.name in self._inputs  # a video restarts at its first frame
        if is_image and len(tile.plan.grid) > 1 and not tile.error and tile.index not in source.journaled_tiles:
            self._journal.add_tile(source.name, tile.index, tile.detections)

    def _format_class_counts(self, detections: Instances) -> str:
        counts = Counter(detections.class_ids.tolist()).most_common()
        entries = (f"{count} {self._writer.class_names[class_id]}" for class_id, count in counts)
        return format_list(entries, MAX_LOGGED_CLASSES) or "no objects"

    def _report_failure(self, name: str, error: SkyoloError) -> None:
        log.error(make_printable(f"Error: {error}"))
        self._failed_files.append(self._inputs[name])


def _raise_frame_error(frame: DetectedImage) -> DetectedImage:
    """Return `frame`, unless it failed, which fails its whole video."""
    if frame.error:
        raise frame.error
    return frame


@contextmanager
def _catch_input_error(image: DetectedImage) -> Iterator[None]:
    """Store an error of the block as `image.error`, if it concerns only that input."""
    try:
        yield
    except SkyoloError as error:
        if isinstance(error, WriteError) and not isinstance(error, OverwriteError | FileLockedError):
            raise  # a full disk would fail every other input too
        image.error = error
