"""DOTA's labelTxt: x1 y1 ... x4 y4 class difficult, after optional header lines."""

import re
from collections.abc import Iterable
from pathlib import Path

from utils.datasets.formats.base import LabelFormat, register_format
from utils.datasets.formats.parsing import (
    compute_bounding_box,
    parse_lines,
    parse_numbers,
)
from utils.datasets.labels import Annotation, LabelIssue
from utils.io.imagery.readers import ImageReader

HEADER_PATTERN = re.compile(r"[A-Za-z][A-Za-z _]*:")


@register_format("dota")
class DotaFormat(LabelFormat):
    """`format: dota`. Each row is a quadrilateral in pixels."""

    directory_names = ("labelTxt", "labelTxt-v1.0/labelTxt", "annfiles", "labels")
    unlabeled_policy = "skip"
    is_per_image = True

    def read(self, file: Path, image: ImageReader) -> Iterable[Annotation | LabelIssue]:
        return parse_lines(file, _parse_row)


def _parse_row(line: str) -> Annotation | None:
    if HEADER_PATTERN.match(line):
        return None
    fields = line.split()
    if len(fields) < 9:
        raise ValueError(f"expected x1 y1 x2 y2 x3 y3 x4 y4 class difficult, not {len(fields)} value(s).")
    corners, words = parse_numbers(fields[:8]), fields[8:]
    difficulty = float(words.pop()) if len(words) > 1 and re.fullmatch(r"\d(\.0*)?", words[-1]) else 0
    return Annotation(" ".join(words), compute_bounding_box(corners), difficult=difficulty > 0, corners=corners)
