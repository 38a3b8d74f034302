"""Cropping detected objects from their images."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

import cv2
import numpy as np

from utils.core.types import Array
from utils.io.files import deduplicate_names, sanitize_file_name
from utils.io.imagery.readers import ImageReader
from utils.structures.boxes import BaseBoxes, Boxes
from utils.structures.instances import Instances
from utils.structures.rotated_boxes import RotatedBoxes
from utils.transforms.image import PAD_VALUE, to_rgb
from utils.visualization.drawing import save_image

MARGIN_PIXELS, MARGIN_FRACTION = 5, 0.01  # on each side of a box


def crop_object(reader: ImageReader, box: BaseBoxes) -> Array:
    """Return the (height, width, 3) RGB pixels in one `box`, plus a margin.

    An oriented box is turned so that its long side is horizontal, and is gray where it leaves the image.
    """
    padded = box.expand(box.sizes * MARGIN_FRACTION + MARGIN_PIXELS)
    if not isinstance(padded, RotatedBoxes):
        return _read_bounds(reader, padded.bounding_boxes)[0]
    pixels, origin = _read_bounds(reader, padded.bounding_boxes.expand(2))  # interpolation reads the neighbors
    center_x, center_y, length, width, angle = padded.normalize_angles().array[0].tolist()
    size = round(length), round(width)
    rotation = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]])
    # The matrix maps the crop's pixels to the source's. OpenCV's integer positions are pixel centers.
    offset = np.subtract((center_x, center_y), origin) - 0.5 - rotation @ (np.subtract(size, 1) / 2)
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(pixels, np.column_stack([rotation, offset]), size, flags=flags, borderValue=(PAD_VALUE,) * 3)


def _read_bounds(reader: ImageReader, bounds: Boxes) -> tuple[Array, tuple[int, int]]:
    """Return the RGB pixels of the image inside one box, and the (x, y) of their top left corner."""
    left, top, right, bottom = bounds.clip(Boxes(reader.full_window)).array[0].astype(int).tolist()
    return to_rgb(reader.read((left, top, right, bottom), (right - left, bottom - top))), (left, top)


class CropWriter:
    """Writes crops/<class>/<input>.jpg, then <input>~2.jpg and so on."""

    def __init__(self, run_directory: Path, class_names: tuple[str, ...], inputs: Collection[str]) -> None:
        self._root = run_directory / "crops"
        self._directories = deduplicate_names([sanitize_file_name(name) for name in class_names])
        self._separator = "~"
        while any(self._separator in name for name in inputs):
            self._separator += "~"

    def list_crops(self) -> Iterator[tuple[Path, str]]:
        """Yield each existing crop, with the name of its input."""
        for file in self._root.glob("*/**/*.jpg"):
            name = Path(*file.relative_to(self._root).parts[1:]).as_posix().removesuffix(".jpg")
            yield file, re.sub(rf"{self._separator}\d+$", "", name)

    def write(self, name: str, reader: ImageReader, detections: Instances) -> None:
        """Write a crop for each of `detections`, which are in the pixels of the input called `name`."""
        counts: Counter[int] = Counter()
        paths = []
        for class_id in detections.class_ids.tolist():
            counts[class_id] += 1
            suffix = f"{self._separator}{counts[class_id]}" if counts[class_id] > 1 else ""
            paths.append(f"{self._directories[class_id]}/{name}{suffix}.jpg")
        tops = detections.boxes.bounding_boxes.top_left[:, 1]
        for index in tops.argsort().tolist():  # from the top down, as a raster is stored
            save_image(self._root / paths[index], crop_object(reader, detections.boxes[[index]]))
