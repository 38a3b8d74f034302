"""HRSC2016's XML: each ship has a horizontal box and a rotated one."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from utils.datasets.formats.base import LabelFormat, register_format
from utils.datasets.formats.parsing import MAX_LABEL_BYTES, apply_rotation, convert_center_form, parse_numbers
from utils.datasets.labels import Annotation, LabelIssue
from utils.io.imagery.readers import ImageReader
from utils.io.input_errors import InputFileError
from utils.io.xml_files import load_xml

ROTATED_BOX_TAGS = ("mbox_cx", "mbox_cy", "mbox_w", "mbox_h", "mbox_ang")
HORIZONTAL_BOX_TAGS = ("box_xmin", "box_ymin", "box_xmax", "box_ymax")


@register_format("hrsc")
class HrscFormat(LabelFormat):
    """`format: hrsc`. The class is the <Class_ID>, for `aliases:`; with one class in `names:`, it is that one."""

    suffixes = (".xml",)
    directory_names = ("Annotations",)
    unlabeled_policy = "skip"
    is_per_image = True

    def read(self, file: Path, image: ImageReader) -> Iterator[Annotation | LabelIssue]:
        root = load_xml(file, MAX_LABEL_BYTES)
        if root.tag != "HRSC_Image":
            raise InputFileError(file, f"not HRSC2016's XML, whose outer element is <HRSC_Image>, not <{root.tag}>.")
        yield from self.check_xml_size(file, root, ("Img_SizeWidth", "Img_SizeHeight"), image)
        for object_number, element in enumerate(root.iter("HRSC_Object"), 1):
            try:
                yield self._parse_object(element, f"object {object_number}")
            except ValueError as error:
                yield LabelIssue(file, f"object {object_number}", str(error))

    def _parse_object(self, element: Element, location: str) -> Annotation:
        label = (element.findtext("Class_ID") or "").strip()
        if len(self.config.names) == 1 and not self.classes.has_name(label):
            label = self.config.names[0]
        is_difficult = (element.findtext("difficult") or "").strip() == "1"
        x, y, width, height, radians = parse_numbers(list(map(element.findtext, ROTATED_BOX_TAGS)))
        unrotated = Annotation(label, convert_center_form(x, y, width, height), location, is_difficult)
        annotation = apply_rotation(unrotated, radians)
        if self.box_type == "oriented" or element.find("box_xmin") is None:
            return annotation
        # This box follows the hull, so it is tighter than the bounding box of the rotated one.
        x0, y0, x1, y1 = parse_numbers(list(map(element.findtext, HORIZONTAL_BOX_TAGS)))
        return annotation._replace(box=(x0, y0, x1, y1))
