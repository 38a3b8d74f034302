"""Parsing steps that several label formats share.

They handle one object at a time, on Python floats: for a single box, `utils.structures` is several times slower.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from utils.datasets.labels import Annotation, BoxTuple, LabelIssue
from utils.io.files import read_lines

MAX_LABEL_BYTES = 64 << 20
# A row that starts with a spreadsheet's error value is a damaged label, which must be reported.
COMMENT = re.compile(r"#(?!(?:VALUE|REF|NUM|NULL|DIV/0)!|N/A\b|NAME\?)")


def parse_lines(file: Path, parse_line: Callable[[str], Annotation | None]) -> Iterator[Annotation | LabelIssue]:
    """Apply `parse_line` to each line of `file`. A ValueError becomes that line's issue, and None skips the line."""
    for line_number, line in read_lines(file, MAX_LABEL_BYTES):
        try:
            if not COMMENT.match(line) and (annotation := parse_line(line)):
                yield annotation._replace(location=f"line {line_number}")
        except ValueError as error:
            yield LabelIssue(file, f"line {line_number}", str(error))


def parse_numbers(texts: Sequence[str | None]) -> list[float]:
    """Convert `texts` to floats. Raises ValueError if one is missing, malformed or not finite."""
    try:
        values = list(map(float, texts))  # type: ignore[arg-type]  # None raises TypeError
    except (ValueError, TypeError):
        excerpt = " ".join(text or "(nothing)" for text in texts)[:80]
        raise ValueError(f"expected numbers, with a point for decimals, but found: {excerpt}") from None
    if not math.isfinite(sum(values)):
        raise ValueError("a value is not a finite number.")
    return values


def convert_center_form(center_x: float, center_y: float, width: float, height: float) -> BoxTuple:
    """Return x0, y0, x1, y1 of the box with this center and size."""
    return center_x - width / 2, center_y - height / 2, center_x + width / 2, center_y + height / 2


def compute_bounding_box(points: Sequence[float]) -> BoxTuple:
    """Return x0, y0, x1, y1 of the smallest horizontal box around the points x1, y1, x2, y2..."""
    xs, ys = points[::2], points[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def compute_outline(points: Sequence[float]) -> list[float]:
    """Return x1, y1 ... x4, y4 for the polygon x1, y1, x2, y2...

    That is the polygon itself if it has four points, and otherwise the rectangle of minimum area around it.
    """
    if len(points) == 8:
        return list(points)
    return cv2.boxPoints(cv2.minAreaRect(np.array(points, np.float32).reshape(-1, 2))).ravel().tolist()


def apply_rotation(annotation: Annotation, radians: float) -> Annotation:
    """Rotate the box of `annotation` clockwise on screen about its center, and set its corners and bounding box."""
    x0, y0, x1, y1 = annotation.box
    if x1 <= x0 or y1 <= y0:  # rotation would give it an area, and LabelCleaner could not report it
        return annotation
    center_x, center_y = (x0 + x1) / 2, (y0 + y1) / 2
    cos, sin = math.cos(radians), math.sin(radians)
    corners = []
    for x, y in ((x0, y0), (x1, y0), (x1, y1), (x0, y1)):
        dx, dy = x - center_x, y - center_y
        corners += [center_x + dx * cos - dy * sin, center_y + dx * sin + dy * cos]
    return annotation._replace(box=compute_bounding_box(corners), corners=corners)
