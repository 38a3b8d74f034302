"""Comparing an export's output and latency with its checkpoint's."""

import statistics
import time
from dataclasses import dataclass

import numpy as np
import torch

from models.checkpoints.info import ModelInfo
from models.yolo import DetectionModel
from skyolo.inference.backends.base import Backend, to_float_input
from skyolo.inference.backends.pytorch import NetworkBackend
from skyolo.inference.predictions import Predictions
from skyolo.synthetic import generate_overhead_image
from utils.core.types import Array, Size
from utils.structures.boxes import Boxes
from utils.transforms.image import resize_image

# The maximum Difference.probability and Difference.box_fraction of each precision.
TOLERANCES = {"float32": (1e-3, 2e-3), "float16": (0.05, 0.1)}
TIMED_RUN_COUNT = 5
TIMING_CONFIDENCE_THRESHOLD = 0.25
GENERATED_IMAGE_SIZE = 320


class ReferenceBackend(NetworkBackend):
    """Runs a checkpoint on inputs padded to `fixed_size`, as a static export does, so only the arithmetic differs."""

    def __init__(self, model: DetectionModel, info: ModelInfo, device: torch.device, fixed_size: Size | None) -> None:
        super().__init__(model, info, device)
        self.fixed_size = fixed_size


@dataclass(frozen=True)
class Difference:
    """The maximum absolute differences between two backends' outputs."""

    probability: float
    box_fraction: float
    """`box_pixels` as a fraction of the box's longer edge or of the model's stride, whichever is larger."""
    box_pixels: float

    def is_within_tolerance(self, precision: str) -> bool:
        """Whether the differences are acceptable for `precision`, a key of TOLERANCES. NaN is not."""
        max_probability, max_box_fraction = TOLERANCES[precision]
        return self.probability <= max_probability and self.box_fraction <= max_box_fraction

    def __str__(self) -> str:
        return f"{self.probability:.1e} in probabilities and {self.box_pixels:.1e} px in boxes"


def generate_sample_images(count: int, size: Size, channels: int) -> Array:
    """Return synthetic overhead images as (count, height, width, channels) uint8. Channels repeat R, G and B."""
    rng = np.random.default_rng(0)
    images = [resize_image(generate_overhead_image(rng, GENERATED_IMAGE_SIZE)[0], size) for _ in range(count)]
    return np.stack([image[..., np.arange(channels) % 3] for image in images])


def measure_difference(reference: Backend, exported: Backend, batches: list[Array]) -> Difference:
    """Compare the backends' outputs, before thresholding, on (batch, height, width, channels) uint8 `batches`."""
    maxima = np.zeros(3)
    for pixels in batches:
        images = to_float_input(pixels)
        expected, actual = np.concatenate(reference.forward(images)), np.concatenate(exported.forward(images))
        if expected.shape != actual.shape:
            return Difference(np.inf, np.inf, np.inf)
        first, second = (Predictions.from_rows(rows, reference.info.box_type) for rows in (expected, actual))
        objectness_error = np.abs(first.objectness - second.objectness).max()
        probability_error = np.abs(first.class_probabilities - second.class_probabilities).max(initial=objectness_error)
        box_errors = _measure_box_errors(first, second)
        box_lengths = np.maximum(first.box_class.from_center_form(first.box_values).sizes.max(1), reference.info.stride)
        maxima = np.maximum(maxima, [probability_error, (box_errors / box_lengths).max(), box_errors.max()])
    return Difference(*maxima)


def _measure_box_errors(expected: Predictions, actual: Predictions) -> Array:
    """Return the (n,) largest difference in each box's center and size; for rotated boxes, in their corners."""
    if expected.box_class is Boxes:
        return np.abs(expected.box_values - actual.box_values).max(1)
    # One rectangle has several descriptions, which list its corners from different starting points.
    first, second = (expected.box_class.from_center_form(each.box_values).corners for each in (expected, actual))
    return np.min([np.abs(first - np.roll(second, shift, 1)).max((1, 2)) for shift in range(4)], 0)


def measure_latency(backend: Backend, pixels: Array) -> float:
    """Return the median milliseconds for each of the (batch, height, width, channels) `pixels`, after a warm-up run."""
    durations = []
    for _ in range(TIMED_RUN_COUNT + 1):
        start = time.perf_counter()
        backend.predict_rows(pixels, TIMING_CONFIDENCE_THRESHOLD)
        durations.append(time.perf_counter() - start)
    return 1000 * statistics.median(durations[1:]) / len(pixels)
