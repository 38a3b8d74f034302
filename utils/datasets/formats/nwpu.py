"""NWPU VHR-10's ground truth: (x1,y1),(x2,y2),class, with classes from 1."""

import re
from collections.abc import Iterable
from pathlib import Path

from utils.datasets.formats.base import LabelFormat, register_format
from utils.datasets.formats.parsing import (
    parse_lines,
    parse_numbers,
)
from utils.datasets.labels import Annotation, LabelIssue
from utils.io.imagery.readers import ImageReader

PUNCTUATION = re.compile(r'[(),;"]')


@register_format("nwpu")
class NwpuFormat(LabelFormat):
    """`format: nwpu`. Each row is two opposite corners in pixels."""

    directory_names = ("ground truth",)
    is_per_image = True
    first_class_id = 1

    def read(self, file: Path, image: ImageReader) -> Iterable[Annotation | LabelIssue]:
        return parse_lines(file, self._parse_row)

    def _parse_row(self, line: str) -> Annotation | None:
        fields = PUNCTUATION.sub(" ", line).split()
        if not fields:
            return None
        if len(fields) != 5:
            raise ValueError("expected (x1,y1),(x2,y2),class.")
        x0, y0, x1, y1, label = parse_numbers(fields)
        if not label.is_integer():
            raise ValueError(f"the class must be an integer, not {label:g}.")
        return Annotation(int(label) - self.first_class_id, (x0, y0, x1, y1))
