"""The interface through which a feature of detect.py sees every image and video frame, and adds its own outputs."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from skyolo.inference.detection.video import VideoReader
from skyolo.inference.pipeline import Pipeline
from skyolo.inference.tiling import TilePlan
from skyolo.options.detect import DetectOptions
from utils.core.errors import SkyoloError
from utils.core.types import Array
from utils.io.imagery.readers import ImageReader
from utils.structures.instances import Instances


@dataclass(frozen=True)
class RunContext:
    """What an extension may need to know about its run."""

    options: DetectOptions
    directory: Path
    pipeline: Pipeline
    class_names: tuple[str, ...]
    inputs: Mapping[str, Path]
    """Every input's file by its output name, also those that were finished before --resume."""


@dataclass(eq=False)
class DetectedImage:
    """One image or video frame, on its way from the pipeline to its outputs."""

    input_name: str
    """The output name of the image, or of the frame's video. `plan.source.name` is the frame's own."""
    file: Path
    plan: TilePlan
    """`plan.reader` has the pixels."""
    detections: Instances
    """In source pixels, best first."""
    error: SkyoloError | None = None
    """Why the input failed. Extensions never see an image with an error."""
    track_ids: Array | None = None
    """(n,) ids for the drawing's captions; negative for a detection that has none."""
    drawn_part: tuple[ImageReader, tuple[int, int]] | None = None
    """A part of the image to draw instead of the whole, and the (x, y) of its top left corner in source pixels."""
    records: dict["Extension", Any] = field(default_factory=dict)
    """A JSON value for each extension that wants one back in `Extension.finish_run`."""
    drawing: Array | None = None
    """A video frame's RGB drawing, once its files are written."""


class Extension:
    """Override the methods that a feature needs. A SkyoloError from a method for one input fails only that input."""

    def list_input_outputs(self, name: str, file: Path) -> Iterable[Path]:
        """Return the files that will be written for one input, so that a conflict is refused before the run."""
        return ()

    def list_run_outputs(self) -> Iterable[Path]:
        """Return the files that `finish_run` will write, so that a conflict is refused before the run."""
        return ()

    def start_video(self, name: str, video: VideoReader) -> None:
        """Prepare for a video's first frame. Videos run one at a time, after the images, and never resume midway."""

    def process_image(self, image: DetectedImage) -> None:
        """Inspect or change `image` before anything is written. It is called in order, on the main thread."""

    def process_frames(self, frames: Iterator[DetectedImage]) -> Iterator[DetectedImage]:
        """Yield all of one video's `frames` in order, after `process_image`. It may read ahead, as a tracker does."""
        return frames

    def write_image(self, image: DetectedImage) -> None:
        """Write the files of `image`. It is called on several threads at once, in any order."""

    def finish_video(self, name: str) -> Any:
        """Return a last record for a video whose frames are all written, or None."""
        return None

    def finish_run(self, records: Iterator[Any]) -> None:
        """Write the outputs of the whole run.

        `records` are this extension's, in order, for every finished input, also for those finished before --resume.
        They are read from disk one by one. Those of an input that failed are left out.
        """
