"""--min-size and --max-size: keeping objects by their length on the ground."""

import math

from skyolo.inference.detection.extension import DetectedImage, Extension
from skyolo.options.detect import DetectOptions
from utils.core.types import Array
from utils.io.imagery.ground_sizes import measure_boxes
from utils.io.input_errors import InputFileError


class ObjectFilter(Extension):
    """Applies --min-size and --max-size, and then --max-det, so that a removed object does not count towards it."""

    def __init__(self, options: DetectOptions) -> None:
        self._options = options

    def process_image(self, image: DetectedImage) -> None:
        min_size, max_size = self._options.min_size, self._options.max_size
        if min_size or max_size:
            lengths = self._measure_lengths(image).round(4)  # as length_m is written
            image.detections = image.detections[(lengths >= (min_size or 0)) & (lengths <= (max_size or math.inf))]
        image.detections = image.detections[: self._options.max_det]

    def _measure_lengths(self, image: DetectedImage) -> Array:
        """Return the (n,) longer side of each box, in meters."""
        boxes, reader = image.detections.boxes, image.plan.reader
        if reader.georeference:
            return measure_boxes(reader.georeference.to_longitude_latitude(boxes.corners)).lengths
        if self._options.gsd:
            return boxes.sizes.max(1) * self._options.gsd
        reason = reader.missing_georeference_reason or "it is not georeferenced"
        raise InputFileError(
            image.file, f"--min-size and --max-size are in meters, but {reason}, and --gsd is not given."
        )
