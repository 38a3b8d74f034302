"""The files that list a pre-labeled dataset for training, for CVAT and for Label Studio."""

import json
import math
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self
from urllib.parse import quote
from xml.etree import ElementTree

import yaml

from utils.core.choices import BoxType
from utils.core.types import Size
from utils.io.files import write_atomically, write_text
from utils.structures.box_types import BOX_CLASSES
from utils.structures.instances import Instances, zip_fields

IMAGES_DIRECTORY, LABELS_DIRECTORY = "images/train", "labels/train"
YAML_NAME, LIST_NAME, COCO_NAME = "data.yaml", "train.txt", "annotations/instances_train.json"
TASKS_NAME, INTERFACE_NAME = "label_studio.json", "label_studio.xml"
LOCAL_FILES_URL = "/data/local-files/?d="  # Label Studio serves LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT there


@dataclass(frozen=True)
class LabeledImage:
    """A file in `IMAGES_DIRECTORY`, its width and height, and its objects in its own pixels."""

    file_name: str
    size: Size
    objects: Instances

    def to_json(self) -> list[Any]:
        return [self.file_name, *self.size, self.objects.to_rows().round(5).tolist()]

    @classmethod
    def from_json(cls, values: list[Any], box_type: BoxType) -> Self:
        file_name, width, height, rows = values
        return cls(file_name, (width, height), Instances.from_rows(rows, BOX_CLASSES[box_type]))


class _JsonArrayWriter:
    """Writes the items of a JSON array, without its brackets, one on each line."""

    def __init__(self, file: IO[str]) -> None:
        self.file, self.item_count = file, 0

    def add_item(self, item: object) -> None:
        self.file.write((",\n" if self.item_count else "\n") + json.dumps(item))
        self.item_count += 1


def list_index_files(directory: Path, label_format: str) -> list[Path]:
    """Return the files that `save_index_files` writes."""
    names = [YAML_NAME, LIST_NAME, TASKS_NAME, INTERFACE_NAME] + [COCO_NAME] * (label_format == "coco")
    return [directory / name for name in names]


def save_index_files(
    directory: Path, label_format: str, class_names: Sequence[str], images: Iterable[LabeledImage]
) -> int:
    """List `images`, reading them once and keeping none in memory. Return their count."""
    with ExitStack() as stack:
        image_list = stack.enter_context(_open_text_output(directory / LIST_NAME))
        tasks = _JsonArrayWriter(stack.enter_context(_open_text_output(directory / TASKS_NAME)))
        coco = stack.enter_context(_open_coco(directory / COCO_NAME, class_names)) if label_format == "coco" else None
        tasks.file.write("[")
        for image in images:
            image_list.write(f"{IMAGES_DIRECTORY}/{image.file_name}\n")
            tasks.add_item(_build_label_studio_task(image, class_names))
            if coco:
                _add_coco_image(*coco, image)
        tasks.file.write("\n]\n")
    write_text(directory / INTERFACE_NAME, _format_label_studio_interface(class_names))
    # CVAT takes any other key of a YOLO dataset for the name of a subset.
    config = {"path": ".", "train": LIST_NAME, "names": dict(enumerate(class_names))}
    if label_format == "coco":
        config |= {"format": "coco", "labels": COCO_NAME}
    write_text(directory / YAML_NAME, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
    return tasks.item_count


@contextmanager
def _open_text_output(path: Path) -> Iterator[IO[str]]:
    with write_atomically(path) as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
        yield file


@contextmanager
def _open_coco(path: Path, class_names: Sequence[str]) -> Iterator[tuple[_JsonArrayWriter, _JsonArrayWriter]]:
    """Give the writers of a COCO file's `images` and `annotations`."""
    categories = [{"id": index, "name": name, "supercategory": ""} for index, name in enumerate(class_names, 1)]
    with _open_text_output(path) as file, tempfile.TemporaryFile("w+", dir=path.parent) as annotations:
        file.write(f'{{"info": {{}}, "licenses": [], "categories": {json.dumps(categories)},\n"images": [')
        yield _JsonArrayWriter(file), _JsonArrayWriter(annotations)
        file.write('],\n"annotations": [')
        annotations.seek(0)
        shutil.copyfileobj(annotations, file)
        file.write("]}\n")


def _iterate_rectangles(objects: Instances) -> Iterator[tuple[int, float, float, float, float, float]]:
    """Yield each object's class id, center x and y, width, height, and clockwise angle in degrees, from 0 to 360."""
    for class_id, (x, y, width, height, *angle) in zip_fields(objects.class_ids, objects.boxes.to_center_form()):
        yield class_id, x, y, width, height, round(math.degrees(angle[0]), 3) % 360 if angle else 0


def _add_coco_image(images: _JsonArrayWriter, annotations: _JsonArrayWriter, image: LabeledImage) -> None:
    image_id = images.item_count + 1
    images.add_item({"id": image_id, "file_name": image.file_name, "width": image.size[0], "height": image.size[1]})
    for class_id, x, y, width, height, degrees in _iterate_rectangles(image.objects):
        annotation = {
            "id": annotations.item_count + 1,
            "image_id": image_id,
            "category_id": class_id + 1,
            "bbox": [round(value, 2) for value in (x - width / 2, y - height / 2, width, height)],
            "area": round(width * height, 2),
            "segmentation": [],
            "iscrowd": 0,
        }
        # As CVAT stores a rotated box: `bbox` is the box before its rotation about the center.
        annotations.add_item(annotation | {"attributes": {"rotation": degrees}} if degrees else annotation)


def _build_label_studio_task(image: LabeledImage, class_names: Sequence[str]) -> dict[str, Any]:
    objects = image.objects
    rectangles = zip(_iterate_rectangles(objects), zip_fields(objects.boxes.corners, objects.scores), strict=True)
    regions = [
        {
            "id": f"box{index}",
            "type": "rectanglelabels",
            "from_name": "label",
            "to_name": "image",
            "original_width": image.size[0],
            "original_height": image.size[1],
            "image_rotation": 0,
            "score": score,
            "value": _convert_rectangle(corners, (width, height), degrees, image.size)
            | {"rectanglelabels": [class_names[class_id]]},
        }
        for index, ((class_id, _, _, width, height, degrees), (corners, score)) in enumerate(rectangles)
    ]
    return {
        "data": {"image": LOCAL_FILES_URL + quote(f"{IMAGES_DIRECTORY}/{image.file_name}")},
        "predictions": [{"model_version": "skyolo", "result": regions}],
    }


def _convert_rectangle(
    corners: list[list[float]], sides: tuple[float, float], degrees: float, image_size: Size
) -> dict[str, Any]:
    """Return Label Studio's form: a corner and the sides in percent of `image_size`, and a rotation about that corner.

    It refuses a percentage outside 0-100, so a rotated box that leaves the image starts at one of its other corners.
    """
    candidates = []
    for turn_count in range(4):  # `corners` are counterclockwise, and the rotation is clockwise
        pixels = *corners[-turn_count], *(sides[::-1] if turn_count % 2 else sides)
        percentages = [round(100 * value / image_size[index % 2], 4) for index, value in enumerate(pixels)]
        clipped = [min(max(value, 0), 100) for value in percentages]
        candidates.append((round(math.dist(percentages, clipped), 2), turn_count, clipped))
    _, turn_count, values = min(candidates)
    return dict(zip(("x", "y", "width", "height"), values, strict=True), rotation=(degrees + 90 * turn_count) % 360)


def _format_label_studio_interface(class_names: Sequence[str]) -> str:
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name="image", value="$image", zoom="true")
    labels = ElementTree.SubElement(view, "RectangleLabels", name="label", toName="image")
    for class_id, name in enumerate(class_names):
        # Without `category`, an export numbers the classes alphabetically.
        ElementTree.SubElement(labels, "Label", value=name, category=str(class_id))
    ElementTree.indent(view)
    return ElementTree.tostring(view, "unicode") + "\n"
