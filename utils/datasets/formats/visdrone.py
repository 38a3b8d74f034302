"""VisDrone-DET's annotations: left, top, width, height, score, category, truncation, occlusion."""

from collections.abc import Iterable
from pathlib import Path

from utils.datasets.formats.base import LabelFormat, register_format
from utils.datasets.formats.parsing import parse_lines, parse_numbers
from utils.datasets.labels import IGNORED_REGION, Annotation, LabelIssue
from utils.io.imagery.readers import ImageReader


@register_format("visdrone")
class VisDroneFormat(LabelFormat):
    """`format: visdrone`. Category 0 is an ignored region, and a score of 0 marks an object that is not scored."""

    directory_names = ("annotations",)
    unlabeled_policy = "skip"
    is_per_image = True
    first_class_id = 1

    def read(self, file: Path, image: ImageReader) -> Iterable[Annotation | LabelIssue]:
        return parse_lines(file, self._parse_row)

    def _parse_row(self, line: str) -> Annotation:
        fields = line.rstrip(", ").split(",")  # some rows end in a comma
        if len(fields) != 8:
            raise ValueError(
                f"expected left,top,width,height,score,category,truncation,occlusion, not {len(fields)} value(s)."
            )
        left, top, width, height, score, category = parse_numbers(fields[:6])
        if not category.is_integer():
            raise ValueError(f"the category must be an integer, not {category:g}.")
        label = int(category) - self.first_class_id if category else IGNORED_REGION
        return Annotation(label, (left, top, left + width, top + height), difficult=score == 0)
