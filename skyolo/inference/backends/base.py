"""The interface between the pipeline and a runtime."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from models.checkpoints.info import ModelInfo
from skyolo.inference.backends.metadata import check_output_layout, parse_metadata
from skyolo.inference.postprocess import PostProcessor
from skyolo.inference.predictions import Predictions
from skyolo.inference.timing import StageTimer
from utils.core.runtime import count_cores
from utils.core.types import Array, Size
from utils.structures.instances import Instances
from utils.transforms.image import round_up

MAX_STREAMS = 8  # more would contend for the GIL
GPU_STREAMS = 2
DYNAMIC_PROBE_SIZE = 128


class Backend:
    """A loaded model in one runtime. A stream is one of several threads that call it concurrently.

    A subclass overrides `forward` at least; `predict_rows` to threshold before copying the output from its device; and
    `detect_objects` to run NMS there too.
    """

    info: ModelInfo
    fixed_size: Size | None = None
    """The only (width, height) that the model accepts, if its input is static."""
    fixed_batch: int | None = None
    """The only batch size that the model accepts, if it is static."""
    on_cpu = True
    replays_graphs = False
    """Whether a pass costs the host almost nothing once its batch shape has been seen, and much before."""
    precision = "auto"
    """The --precision that selects this backend's arithmetic on any machine; `auto` if its file fixes that."""

    @property
    def preferred_stream_count(self) -> int:
        """The stream count for many tiles. Concurrent passes use a CPU better than one pass on all cores."""
        return min(count_cores(), MAX_STREAMS) if self.on_cpu else GPU_STREAMS

    def stack_images(self, images: Sequence[Array]) -> Array:
        """Return (height, width, channels) uint8 `images` as one batch, in the memory that this backend reads best."""
        return images[0][None] if len(images) == 1 else np.stack(images)  # one image needs no copy

    def detect_objects(
        self, pixels: Array, postprocessor: PostProcessor, stream_count: int = 1, timer: StageTimer | None = None
    ) -> list[Instances]:
        """Return the detections of each of (batch, height, width, channels) uint8 images, in network pixels.

        The pipeline calls only this method. An override obeys every setting of `postprocessor` but `max_detections`,
        and adds its time to the "network" and "suppress" stages of `timer`.
        """
        timer = timer or StageTimer()
        with timer.measure_stage("network"):
            rows_by_image = self.predict_rows(pixels, postprocessor.confidence, stream_count)
        with timer.measure_stage("suppress"):
            return [postprocessor.select_from_rows(rows, self.info.box_type) for rows in rows_by_image]

    def predict_rows(self, pixels: Array, confidence: float, stream_count: int = 1) -> list[Array]:
        """For each of (batch, height, width, channels) uint8 images, return the rows with objectness > `confidence`.

        Rows are in YOLOv5's layout, which `Predictions.from_rows` reads.
        """
        images = to_float_input(pixels)
        batch_size = self.fixed_batch or len(images)
        if padding_count := -len(images) % batch_size:
            images = np.concatenate([images, np.zeros((padding_count, *images.shape[1:]), np.float32)])
        outputs: list[Array] = []
        for start in range(0, len(images), batch_size):
            outputs.extend(self.forward(images[start : start + batch_size], stream_count))
        return [rows[Predictions.from_rows(rows).objectness > confidence] for rows in outputs[: len(pixels)]]

    def forward(self, images: Array, stream_count: int = 1) -> Array:
        """Map (batch, channels, height, width) float32 `images` in 0-1 to (batch, boxes, 5 + classes) rows."""
        raise NotImplementedError

    def _load_metadata(
        self, path: Path, metadata: Mapping[str, Any], input_shape: Sequence[object], data: str | None = None
    ) -> None:
        """Read an export's `metadata` and `input_shape`, in which a dynamic axis is not a positive int.

        `data` is a dataset YAML, for an export with no class names. A constructor calls this last, once `forward`
        works: a third-party export is run once, because only its output shows its layout.
        """
        batch, channels, height, width = (size if isinstance(size, int) and size > 0 else None for size in input_shape)
        self.fixed_batch = batch
        self.fixed_size = (width, height) if width and height else None
        self.info = parse_metadata(path, metadata, channels or 3, self.fixed_size, data)
        if "skyolo" not in metadata:
            check_output_layout(path, self.forward(self._create_probe_input()), len(self.info.names))

    def _create_probe_input(self) -> Array:
        """Return a gray input of `forward`, of the export's static shape or else a small one."""
        size = round_up(DYNAMIC_PROBE_SIZE, self.info.stride)
        width, height = self.fixed_size or (size, size)
        return np.full((self.fixed_batch or 1, self.info.channels, height, width), 0.5, np.float32)


def to_float_input(pixels: Array) -> Array:
    """Convert (batch, height, width, channels) uint8 `pixels` to YOLOv5's input: channels first, float32 in 0-1."""
    return np.divide(pixels.transpose(0, 3, 1, 2), np.float32(255), order="C", dtype=np.float32)


def count_threads_per_stream(stream_count: int) -> int:
    """Return the number of intra-op threads with which `stream_count` concurrent passes fill the cores."""
    return max(count_cores() // stream_count, 1)
