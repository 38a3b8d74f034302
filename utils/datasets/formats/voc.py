"""Pascal VOC XML, with the rotated boxes of DIOR, roLabelImg and CVAT. Coordinates are taken as written."""

import math
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from utils.datasets.formats.base import LabelFormat, register_format
from utils.datasets.formats.parsing import (
    MAX_LABEL_BYTES,
    apply_rotation,
    compute_bounding_box,
    convert_center_form,
    parse_numbers,
)
from utils.datasets.labels import Annotation, LabelIssue
from utils.io.imagery.readers import ImageReader
from utils.io.input_errors import InputFileError
from utils.io.xml_files import load_xml

ROTATED_BOX_TAGS = ("cx", "cy", "w", "h", "angle")
CORNER_TAGS = tuple(
    f"{axis}_{corner}" for corner in ("left_top", "right_top", "right_bottom", "left_bottom") for axis in "xy"
)
DIFFICULT_VALUES = {"": False, "0": False, "false": False, "unspecified": False, "1": True, "2": True, "true": True}


@register_format("voc")
class VocFormat(LabelFormat):
    """`format: voc`. Reads <bndbox> and <robndbox>, in pixels; of an object that has both, the one of `box_type`."""

    suffixes = (".xml",)
    directory_names = ("Annotations", "annotations", "Annotation/xml", "labels")
    is_per_image = True

    def read(self, file: Path, image: ImageReader) -> Iterator[Annotation | LabelIssue]:
        root = load_xml(file, MAX_LABEL_BYTES)
        if root.tag != "annotation":
            hint = " For CVAT's own XML, put format: cvat in the YAML." if root.tag == "annotations" else ""
            raise InputFileError(
                file, f"not Pascal VOC, whose outer element is a plain <annotation>, not <{root.tag}>.{hint}"
            )
        if (size := root.find("size")) is not None:
            yield from self.check_xml_size(file, size, ("width", "height"), image)
        for object_number, element in enumerate(root.iter("object"), 1):
            try:
                yield _parse_object(element, f"object {object_number}", self.box_type == "oriented")
            except ValueError as error:
                yield LabelIssue(file, f"object {object_number}", str(error))


def _parse_object(element: Element, location: str, is_oriented: bool) -> Annotation:
    name = (element.findtext("name") or "").strip()
    difficult_text = element.findtext("difficult")
    difficult = DIFFICULT_VALUES.get(difficult_text.strip().lower()) if difficult_text else False
    if not name or difficult is None:
        raise ValueError("it needs a <name>, and a <difficult> of 0 or 1 if it has one.")
    box = element.find("bndbox")
    if box is not None and not (is_oriented and element.find("robndbox") is not None):
        read_text = box.findtext
        x0, y0, x1, y1 = parse_numbers((read_text("xmin"), read_text("ymin"), read_text("xmax"), read_text("ymax")))
        annotation = Annotation(name, (x0, y0, x1, y1), location, difficult)
        attributes = element.find("attributes")
        degrees = 0 if attributes is None else _read_cvat_rotation(attributes)
        return apply_rotation(annotation, math.radians(degrees)) if degrees else annotation
    if (rotated_box := element.find("robndbox")) is None:
        raise ValueError("it has no <bndbox>.")
    if rotated_box.find("cx") is not None:  # roLabelImg's form, whose angle is in radians
        x, y, width, height, radians = parse_numbers(list(map(rotated_box.findtext, ROTATED_BOX_TAGS)))
        unrotated_box = convert_center_form(x, y, width, height)
        return apply_rotation(Annotation(name, unrotated_box, location, difficult), radians)
    corners = parse_numbers(list(map(rotated_box.findtext, CORNER_TAGS)))
    return Annotation(name, compute_bounding_box(corners), location, difficult, corners=corners)


def _read_cvat_rotation(attributes: Element) -> float:
    """Return the clockwise angle in degrees; 0 if no attribute is named rotation."""
    for attribute in attributes:
        if (attribute.findtext("name") or "").strip() == "rotation":
            return parse_numbers([attribute.findtext("value")])[0]
    return 0
