"""COCO JSON: one file for a whole split. Categories are matched to the YAML's classes by name."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel, FiniteFloat, ValidationError

from utils.datasets.classes import ClassLookup
from utils.datasets.config import DatasetConfig
from utils.datasets.formats.base import register_format
from utils.datasets.formats.multi_image import EntrySelector, ImageEntry, MultiImageFormat, find_export_roots
from utils.datasets.formats.parsing import (
    apply_rotation,
    compute_outline,
    parse_numbers,
)
from utils.datasets.labels import Annotation, LabelIssue
from utils.io.files import read_bytes
from utils.io.input_errors import InputFileError

MAX_JSON_BYTES = 2 << 30


class _Image(BaseModel):
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None


class _Object(BaseModel):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: bool | None = None
    area: float | None = None
    attributes: Any = None
    """CVAT's additions. There is no `ignore` field, because pycocotools overwrites it with `iscrowd`."""


class _SegmentedObject(_Object):
    segmentation: list[list[FiniteFloat]] | list[FiniteFloat] | dict[str, Any] | None = None
    """Polygons as x1, y1, x2, y2...; one such polygon; or a run-length encoded mask."""


class _Category(BaseModel):
    id: int
    name: str


class _Document(BaseModel):
    images: list[_Image]
    annotations: Sequence[_Object]
    categories: list[_Category]


class _SegmentedDocument(_Document):
    """Polygons are most of a file, so they are parsed only for an oriented model."""

    annotations: Sequence[_SegmentedObject]


@register_format("coco")
class CocoFormat(MultiImageFormat):
    """`format: coco`. A bbox is x, y, width and height in pixels."""

    suffixes = (".json",)

    def __init__(self, config: DatasetConfig, classes: ClassLookup, select_entry: EntrySelector) -> None:
        super().__init__(config, classes, select_entry)
        self._category_ids: dict[int | None, int] = {}

    @classmethod
    def generate_default_paths(cls, image: Path) -> Iterator[Path]:
        yield image.with_name("_annotations.coco.json")
        for root in image.parents[1:3]:
            yield root / "annotations" / f"instances_{image.parent.name}.json"
        for root in find_export_roots(image):  # CVAT's images/<subset>/..., or images/... for its default subset
            for subset in (image.parts[len(root.parts) + 1], "default"):
                yield root / "annotations" / f"instances_{subset}.json"

    def load_entries(self, file: Path) -> list[ImageEntry]:
        document = _load_document(file, _SegmentedDocument if self.box_type == "oriented" else _Document)
        names = {category.id: category.name for category in document.categories}
        entries = {
            str(image.id): ImageEntry(image.file_name, image.id, (image.width or 0, image.height or 0), [])
            for image in document.images
        }
        if len(entries) < len(document.images):
            raise InputFileError(file, "two of its images have the same id.")
        if any(names[category.id] != category.name for category in document.categories):
            raise InputFileError(file, "two of its categories have the same id.")
        for index, coco_object in enumerate(document.annotations):
            if str(coco_object.image_id) not in entries or coco_object.category_id not in names:
                raise InputFileError(file, f"annotations.{index} names an image or a category that is not listed.")
            annotation = _convert_object(coco_object, names[coco_object.category_id], file, f"annotations.{index}")
            entries[str(coco_object.image_id)].annotations.append(annotation)
        self._category_ids |= {self.classes.get_class_id(name): category_id for category_id, name in names.items()}
        return list(entries.values())

    def get_category_ids(self) -> list[int]:
        return [self._category_ids.get(class_id, -1) for class_id in range(len(self.config.names))]


def read_category_names(file: Path) -> list[str]:
    """Return the class names of the COCO `file`, in the order of their ids."""
    categories = _load_document(file, _Document).categories
    return [category.name for category in sorted(categories, key=lambda category: category.id)]


def _load_document(file: Path, schema: type[_Document]) -> _Document:
    try:
        return schema.model_validate_json(read_bytes(file, MAX_JSON_BYTES).decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputFileError(file, "not UTF-8 text. Save it as UTF-8.") from error
    except ValidationError as error:
        first_error = error.errors()[0]
        description = f"{'.'.join(map(str, first_error['loc']))} {first_error['msg']}".strip()
        raise InputFileError(file, f"not COCO JSON: {description}.") from error


def _convert_object(coco_object: _Object, name: str, file: Path, location: str) -> Annotation | LabelIssue:
    x, y, width, height = coco_object.bbox
    annotation = Annotation(
        name, (x, y, x + width, y + height), location, crowd=bool(coco_object.iscrowd), area=coco_object.area or None
    )
    rotation = coco_object.attributes.get("rotation") if isinstance(coco_object.attributes, dict) else None
    try:
        degrees = parse_numbers([str(rotation)])[0] if rotation else 0
    except ValueError as error:
        return LabelIssue(file, f"{location}.attributes.rotation", str(error))
    if degrees:
        return apply_rotation(annotation, math.radians(degrees))
    if not isinstance(coco_object, _SegmentedObject) or not any(coco_object.segmentation or ()) or coco_object.iscrowd:
        return annotation
    try:
        return annotation._replace(corners=compute_outline(_list_polygon_points(coco_object.segmentation)))
    except ValueError as error:
        return LabelIssue(file, f"{location}.segmentation", str(error))


def _list_polygon_points(segmentation: Any) -> list[float]:
    """Return x1, y1, x2, y2... of all polygons of one object."""
    if isinstance(segmentation, dict):
        raise ValueError("a run-length encoded mask gives no oriented box. Convert the masks to polygons.")
    polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
    if any(len(polygon) % 2 for polygon in polygons) or sum(map(len, polygons)) < 6:
        raise ValueError("expected x1, y1, x2, y2, x3, y3... with three points or more.")
    return [value for polygon in polygons for value in polygon]
