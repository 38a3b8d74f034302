"""YOLO text labels: class, center x, center y, width, height, in 0-1; or a class and a polygon; or a pose row."""

from collections.abc import Iterable
from pathlib import Path

from utils.core.types import Size
from utils.datasets.formats.base import LabelFormat, register_format
from utils.datasets.formats.parsing import (
    compute_bounding_box,
    compute_outline,
    convert_center_form,
    parse_lines,
    parse_numbers,
)
from utils.datasets.labels import Annotation, LabelIssue
from utils.io.imagery.readers import ImageReader

MAX_OVERSHOOT = 0.5  # beyond this far outside 0-1, values are in another unit
COCO_UNUSED_IDS = (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)


@register_format("yolo")
class YoloFormat(LabelFormat):
    """`format: yolo`. Coordinates are fractions of the image's width and height."""

    is_per_image = True
    uses_class_list = True

    def read(self, file: Path, image: ImageReader) -> Iterable[Annotation | LabelIssue]:
        return parse_lines(file, lambda line: _parse_row(line, image.size, self.config.kpt_shape))

    def get_category_ids(self) -> list[int]:
        names = self.config.names
        if len(names) == 80 and (names[0], names[-1]) == ("person", "toothbrush"):
            return [category_id for category_id in range(1, 91) if category_id not in COCO_UNUSED_IDS]
        return super().get_category_ids()


def _parse_row(line: str, size: Size, kpt_shape: tuple[int, int] | None) -> Annotation:
    label, *values = parse_numbers(line.split())
    if kpt_shape and len(values) > 4:
        if len(values) != (expected_count := 4 + kpt_shape[0] * kpt_shape[1]):
            raise ValueError(f"kpt_shape {list(kpt_shape)} needs {expected_count + 1} values, not {len(values) + 1}.")
        values = values[:4]
    elif len(values) > 4 and len(values) % 3 == 1 and _has_visibility_flags(values):
        keypoint_count = (len(values) - 4) // 3
        raise ValueError(f"this looks like a pose row. Put kpt_shape: [{keypoint_count}, 3] in the YAML.")
    if len(values) < 4 or len(values) % 2:
        raise ValueError(f"expected 5 values (class x y width height) or a class and a polygon, not {len(values) + 1}.")
    if not label.is_integer():
        raise ValueError(f"the class must be an integer, not {label:g}.")
    if min(values) < -MAX_OVERSHOOT or max(values) > 1 + MAX_OVERSHOOT:
        raise ValueError("these look like pixel coordinates. Divide them by the image's width and height.")
    pixels = [value * size[index % 2] for index, value in enumerate(values)]
    if len(pixels) == 4:
        return Annotation(int(label), convert_center_form(*pixels))
    return Annotation(int(label), compute_bounding_box(pixels), corners=compute_outline(pixels))


def _has_visibility_flags(values: list[float]) -> bool:
    """Return whether every third value after the box is 0, 1 or 2, with a 2, which no coordinate can be."""
    flags = set(values[6::3])
    return 2 in flags and flags <= {0, 1, 2}
