"""CVAT's own export, "CVAT for images": one annotations.xml for a whole task or project."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from utils.datasets.classes import IGNORED_CLASS_ID
from utils.datasets.formats.base import register_format
from utils.datasets.formats.multi_image import ImageEntry, MultiImageFormat, find_export_roots
from utils.datasets.formats.parsing import (
    apply_rotation,
    compute_bounding_box,
    compute_outline,
    convert_center_form,
    parse_numbers,
)
from utils.datasets.labels import Annotation, LabelIssue
from utils.io.input_errors import InputFileError
from utils.io.xml_files import load_xml

MAX_XML_BYTES = 512 << 20


@register_format("cvat")
class CvatFormat(MultiImageFormat):
    """`format: cvat`. Reads boxes, polygons, ellipses and masks, in pixels."""

    suffixes = (".xml",)

    @classmethod
    def generate_default_paths(cls, image: Path) -> Iterator[Path]:
        for directory in (*find_export_roots(image)[:1], *image.parents[:2]):
            yield directory / "annotations.xml"

    def load_entries(self, file: Path) -> list[ImageEntry]:
        root = load_xml(file, MAX_XML_BYTES)
        if root.tag != "annotations":
            raise InputFileError(file, f"not CVAT's XML, whose outer element is <annotations>, not <{root.tag}>.")
        if root.find("track") is not None:
            raise InputFileError(file, 'it holds video tracks. Export the task as "CVAT for images".')
        return [self._parse_image(element, file, index) for index, element in enumerate(root.findall("image"))]

    def _parse_image(self, element: Element, file: Path, index: int) -> ImageEntry:
        if not (name := element.get("name")):
            raise InputFileError(file, f"image {index + 1} has no name.")
        try:
            width, height = parse_numbers([element.get("width") or "0", element.get("height") or "0"])
        except ValueError as error:
            raise InputFileError(file, f"the size of {name}: {error}") from error
        annotations: list[Annotation | LabelIssue] = []
        for shape_number, shape in enumerate(element, 1):
            label, location = shape.get("label", ""), f"{name}, shape {shape_number}"
            if shape.tag == "tag" or self.classes.get_class_id(label) == IGNORED_CLASS_ID:  # a tag labels the image
                continue
            try:
                annotations.append(_parse_shape(shape, label, location, self.box_type == "oriented"))
            except ValueError as error:
                annotations.append(LabelIssue(file, location, str(error)))
        # A project's export has a directory for each subset, which `name` leaves out.
        path = f"{subset}/{name}" if (subset := element.get("subset")) else name
        return ImageEntry(path, index, (width, height), annotations)


def _parse_shape(shape: Element, label: str, location: str, is_oriented: bool) -> Annotation:
    def read_attributes(*names: str) -> list[float]:
        return parse_numbers([shape.get(name) for name in names])

    radians = math.radians(parse_numbers([shape.get("rotation") or "0"])[0])
    if shape.tag == "box":
        x0, y0, x1, y1 = read_attributes("xtl", "ytl", "xbr", "ybr")
        annotation = Annotation(label, (x0, y0, x1, y1), location)
        return apply_rotation(annotation, radians) if radians else annotation
    if shape.tag == "polygon":
        points = parse_numbers(re.split("[,;]", shape.get("points", "")))
        if len(points) < 6 or len(points) % 2:
            raise ValueError('expected points="x1,y1;x2,y2;x3,y3..." with three points or more.')
        corners = compute_outline(points) if is_oriented or len(points) == 8 else None
        return Annotation(label, compute_bounding_box(points), location, corners=corners)
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = read_attributes("cx", "cy", "rx", "ry")
        if is_oriented:
            unrotated_box = convert_center_form(x, y, 2 * radius_x, 2 * radius_y)
            return apply_rotation(Annotation(label, unrotated_box, location), radians)
        half_width = math.hypot(radius_x * math.cos(radians), radius_y * math.sin(radians))
        half_height = math.hypot(radius_x * math.sin(radians), radius_y * math.cos(radians))
        return Annotation(label, (x - half_width, y - half_height, x + half_width, y + half_height), location)
    if shape.tag == "mask":
        if is_oriented:
            raise ValueError("a <mask> gives no oriented box. Convert the masks to polygons.")
        left, top, width, height = read_attributes("left", "top", "width", "height")
        return Annotation(label, (left, top, left + width, top + height), location)
    raise ValueError(f"a <{shape.tag}> has no box. Redraw it as a box, or list '{label[:80]}' under ignore:.")
