"""The Python interface to detection."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Protocol, Unpack

import numpy as np
from PIL import Image

from skyolo.inference.backends import load_backend
from skyolo.inference.detection.video import DEFAULT_FRAME_RATE, FrameReader, VideoReader
from skyolo.inference.inputs import MEDIA_SUFFIXES, is_video, list_input_files
from skyolo.inference.keywords import CallKeywords, DetectorKeywords, PathLike
from skyolo.inference.pipeline import Pipeline
from skyolo.inference.result import Result
from skyolo.inference.tiling import Source
from skyolo.inference.tracking.tracker import ObjectTracker
from skyolo.jobs import initialize_job, report_out_of_memory
from skyolo.options.inference import DetectorOptions
from utils.core.console import log
from utils.core.errors import SkyoloError, suggest_choice
from utils.core.types import Array
from utils.io.imagery.bands import BandConfig
from utils.io.imagery.in_memory import BYTES_TYPES, open_in_memory_image
from utils.io.imagery.readers import IMAGE_SUFFIXES, ImageReader


class Readable(Protocol):
    """A binary file object or a rasterio dataset."""

    def read(self) -> Any: ...


ImageLike = PathLike | Array | Image.Image | bytes | bytearray | memoryview | Readable
OPTION_NAMES = frozenset(option.name for option in fields(DetectorOptions))
CALL_OPTION_NAMES = CallKeywords.__optional_keys__  # the others are fixed once the model is loaded
HUB_ATTRIBUTES = {"conf": "conf_thres", "iou": "iou_thres", "agnostic": "agnostic_nms"}


class Detector:
    """A model, loaded once, that any number of threads may call. It takes detect.py's flags as keywords.

    Those options are also attributes: assigning one applies to later calls.
    """

    def __init__(self, weights: PathLike | None = None, **kwargs: Unpack[DetectorKeywords]) -> None:
        self._options = DetectorOptions.from_values({"weights": weights, **kwargs})
        initialize_job(self._options)
        self._pipeline = Pipeline(load_backend(self._options), self._options)
        self.names = self._pipeline.backend.info.names

    def __getattr__(self, name: str) -> Any:
        if name not in OPTION_NAMES:
            raise AttributeError(f"'Detector' object has no attribute '{name}'")
        return getattr(self._options, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in HUB_ATTRIBUTES:
            raise SkyoloError(f"Detector has no setting '{name}'. Assign detector.{HUB_ATTRIBUTES[name]}.")
        if name in OPTION_NAMES and "_pipeline" in vars(self):
            self._options, self._pipeline = self._configure_pipeline({name: value})
        else:
            super().__setattr__(name, value)

    def __call__(
        self,
        source: ImageLike | Iterable[ImageLike],
        *,
        track: bool = False,
        vid_stride: int = 1,
        **kwargs: Unpack[CallKeywords],
    ) -> list[Result]:
        """Return the results of `stream` as a list. A video frame's result does not keep its pixels in memory."""
        results = []
        for result in self.stream(source, track=track, vid_stride=vid_stride, **kwargs):
            if isinstance(result.reader, FrameReader):
                result.reader.release_pixels()
            results.append(result)
        return results

    def stream(
        self,
        source: ImageLike | Iterable[ImageLike],
        *,
        track: bool = False,
        vid_stride: int = 1,
        **kwargs: Unpack[CallKeywords],
    ) -> Iterator[Result]:
        """Yield a result for each image and video frame of `source`, in order, as soon as it is ready.

        Args:
            source: A file, directory or glob; an RGB array; a PIL image; an image file's bytes or binary file object;
                an open rasterio dataset; or any iterable of those.
            track: Whether to set `Result.track_ids`. Consecutive images count as the frames of one video.
            vid_stride: Use every Nth frame of a video file.
            **kwargs: Options, such as conf_thres=0.4, for this call only.
        """
        if not isinstance(vid_stride, int) or vid_stride < 1:
            raise SkyoloError(f"vid_stride must be an integer of at least 1, not {vid_stride!r}.")
        pipeline = self._configure_pipeline(kwargs)[1] if kwargs else self._pipeline
        return generate_results(pipeline, source, track, vid_stride)

    def _configure_pipeline(self, changes: Mapping[str, Any]) -> tuple[DetectorOptions, Pipeline]:
        """Return the options with `changes`, and a new pipeline for them on the loaded model."""
        for name in changes.keys() - CALL_OPTION_NAMES:
            if name in OPTION_NAMES:
                raise SkyoloError(f"detector.{name} is fixed once the model is loaded. Create Detector({name}=...).")
            choices = [*sorted(CALL_OPTION_NAMES), "track", "vid_stride"]
            raise SkyoloError(f"Unknown option '{name}'. {suggest_choice(HUB_ATTRIBUTES.get(name, name), choices)}")
        options = replace(self._options, **changes)
        return options, Pipeline(self._pipeline.backend, options)


def generate_results(
    pipeline: Pipeline, source: ImageLike | Iterable[ImageLike], track: bool = False, vid_stride: int = 1
) -> Iterator[Result]:
    """Run `pipeline` on what a `Detector` is called with. Raises SkyoloError at the first unreadable input."""
    contents = _generate_contents(source, pipeline.band_config)
    with report_out_of_memory("batch_size, imgsz or tile"):
        for is_video_group, group in itertools.groupby(contents, _is_video_file):
            if not is_video_group:
                results = _run_sources(pipeline, (Source("", content) for content in group))
                yield from _track_results(results, pipeline, DEFAULT_FRAME_RATE) if track else results
                continue
            for path in group:
                assert isinstance(path, Path)
                video = VideoReader(path, vid_stride, pipeline.band_config)
                frames = video.read_frames("", is_tiled=pipeline.choose_video_tiling(video.sample_frames()))
                results = _run_sources(pipeline, frames)
                yield from _track_results(results, pipeline, video.frame_rate) if track else results


def _is_video_file(content: Path | ImageReader) -> bool:
    return isinstance(content, Path) and is_video(content)


def _generate_contents(source: Any, band_config: BandConfig) -> Iterator[Path | ImageReader]:
    """Yield each file that `source` names, and a reader of each image that it holds."""
    for index, item in enumerate(source if _is_collection(source) else [source]):
        if isinstance(item, str | os.PathLike):
            name = os.fsdecode(item)
            is_directory = os.path.isdir(os.path.expanduser(name))
            yield from list_input_files(name, IMAGE_SUFFIXES if is_directory else MEDIA_SUFFIXES)
            continue
        if isinstance(source, Iterator) and type(item) is np.ndarray:
            item = item.copy()  # items are read ahead, and a camera's generator may refill one buffer
        yield open_in_memory_image(item, band_config, f"image{index}")


def _is_collection(source: object) -> bool:
    if isinstance(source, np.ndarray):
        return source.ndim == 4
    is_one_image = isinstance(source, (str, Mapping, *BYTES_TYPES)) or hasattr(source, "read")
    return isinstance(source, Iterable) and not is_one_image


def _run_sources(pipeline: Pipeline, sources: Iterable[Source]) -> Iterator[Result]:
    info = pipeline.backend.info
    for result in pipeline.run_or_raise(sources):
        plan, reader = result.plan, result.plan.reader
        path, frame_index = plan.source.content if isinstance(plan.source.content, Path) else None, None
        if isinstance(reader, FrameReader):
            path, frame_index = reader.path, reader.frame_index
        log.debug("%s: %s", reader.name, plan.format_summary())
        yield Result(
            path, reader.size, result.detections, info.names, reader, box_type=info.box_type, frame_index=frame_index
        )


def _track_results(results: Iterable[Result], pipeline: Pipeline, frame_rate: float) -> Iterator[Result]:
    """Yield the `results` of one video with their `track_ids`."""
    tracker = ObjectTracker(frame_rate, pipeline.postprocessor.confidence)
    frames = tracker.track_frames(results, lambda result: (result.reader, result.instances))
    return (replace(result, track_ids=track_ids) for result, track_ids in frames)
