"""Detections in the text formats that other tools read."""

import itertools
import json
import os
import zipfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from utils.core.errors import SkyoloError
from utils.core.types import Array, Size
from utils.io.files import deduplicate_names, sanitize_file_name, write_atomically, write_text
from utils.structures.boxes import BaseBoxes
from utils.structures.instances import Instances, zip_fields
from utils.structures.rotated_boxes import RotatedBoxes


def _list_distinguishing_directories(paths: Sequence[Path]) -> list[list[str]]:
    """Return each path's directories below those that all share. On Windows, the first may be a drive, as in "D"."""
    parents = []
    for path in paths:
        drive, parent = os.path.splitdrive(os.path.abspath(path.parent))
        parents.append([sanitize_file_name(drive.strip(":\\")), *filter(None, parent.split(os.path.sep))])
    levels = (set(map(os.path.normcase, names)) for names in zip(*parents, strict=False))
    shared_count = len(list(itertools.takewhile(lambda names: len(names) == 1, levels)))
    return [parts[shared_count:] for parts in parents]


def build_output_names(paths: Sequence[Path]) -> list[str]:
    """Return a unique name for each input's outputs: its stem, plus directories and suffix where stems collide."""
    stem_counts = Counter(path.stem.casefold() for path in paths)
    names = [
        path.stem if stem_counts[path.stem.casefold()] == 1 else "/".join([*directories, path.stem])
        for path, directories in zip(paths, _list_distinguishing_directories(paths), strict=True)
    ]
    name_counts = Counter(name.casefold() for name in names)
    suffixed_names = [
        name if name_counts[name.casefold()] == 1 else f"{name}_{path.suffix[1:]}"
        for name, path in zip(names, paths, strict=True)
    ]
    return deduplicate_names(suffixed_names)


def format_yolo_rows(detections: Instances, size: Size, with_scores: bool, as_xyxy: bool = False) -> str:
    """Return a row `class x y width height [confidence]` for each detection in an image of `size`.

    An oriented box has its corners instead, x1 y1 ... x4 y4, as in YOLO-OBB labels. `as_xyxy` gives x0 y0 x1 y1 of the
    bounding box for either type. Coordinates are fractions of `size`, with enough digits for a tenth of a pixel.
    """
    boxes = detections.boxes
    if as_xyxy:
        values = boxes.bounding_boxes.array
    else:
        values = flatten_corners(boxes) if isinstance(boxes, RotatedBoxes) else boxes.to_center_form()
    coordinates = values / np.resize(size, values.shape[1])
    digit_count = max(6, len(str(max(size))) + 2)
    columns, template = [detections.class_ids, coordinates], "%d" + f" %.{digit_count}g" * values.shape[1]
    if with_scores:
        columns.append(detections.scores)
        template += " %.6g"
    template += "\n"
    return "".join(template % tuple(row) for row in np.column_stack(columns).tolist())


def flatten_corners(boxes: BaseBoxes) -> Array:
    """Return (n, 8) rows x1 y1 ... x4 y4, clockwise on screen as in DOTA's labels."""
    return boxes.corners[:, [0, 3, 2, 1]].reshape(-1, 8).astype(np.float64)


def save_coco_json(
    path: Path, detections: Sequence[Instances], image_ids: Sequence[int | str], category_ids: Sequence[int]
) -> None:
    """Write each image's `detections` in COCO's results format. `category_ids` has an id for each class.

    `bbox` is always the horizontal bounding box. An oriented box also has its corners, as the polygon `segmentation`.
    """
    results = []
    for image_detections, image_id in zip(detections, image_ids, strict=True):
        boxes = image_detections.boxes.bounding_boxes
        coco_boxes = np.column_stack([boxes.top_left, boxes.sizes]).round(3)
        image_results = [
            {"image_id": image_id, "category_id": category_ids[class_id], "bbox": box, "score": round(score, 5)}
            for box, score, class_id in zip_fields(coco_boxes, image_detections.scores, image_detections.class_ids)
        ]
        if isinstance(image_detections.boxes, RotatedBoxes):
            polygons = flatten_corners(image_detections.boxes).round(3).tolist()
            for result, polygon in zip(image_results, polygons, strict=True):
                result["segmentation"] = [polygon]
        results += image_results
    write_text(path, json.dumps(results))


def save_dota_task1(
    path: Path, detections: Sequence[Instances], image_names: Sequence[str], class_names: Sequence[str]
) -> None:
    """Write the zip that DOTA's server takes: a file for each class, with rows `image score x1 y1 ... x4 y4`."""
    coordinates = [flatten_corners(image_detections.boxes) for image_detections in detections]
    texts = _format_dota_files(detections, coordinates, image_names, class_names)
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for stem, text in texts.items():
            # A ZipInfo has a fixed date, so equal results give equal files.
            archive.writestr(
                zipfile.ZipInfo(f"Task1_{stem}.txt"), text.encode(errors="surrogateescape"), zipfile.ZIP_DEFLATED
            )


def save_dota_task2(
    directory: Path, detections: Sequence[Instances], image_names: Sequence[str], class_names: Sequence[str]
) -> None:
    """Write one file for each class, empty or not, with rows `image score xmin ymin xmax ymax` in pixels."""
    coordinates = [image_detections.boxes.bounding_boxes.array for image_detections in detections]
    for stem, text in _format_dota_files(detections, coordinates, image_names, class_names).items():
        write_text(directory / f"Task2_{stem}.txt", text)


def _format_dota_files(
    detections: Sequence[Instances],
    coordinates: Sequence[Array],
    image_names: Sequence[str],
    class_names: Sequence[str],
) -> dict[str, str]:
    """Return each class's rows by its name in a file name. `coordinates` has each image's (n, k) values, in pixels."""
    lines_by_class: list[list[str]] = [[] for _ in class_names]
    for image_detections, image_coordinates, name in zip(detections, coordinates, image_names, strict=True):
        if len(name.split()) != 1:
            raise SkyoloError(f"--save-dota: DOTA's format cannot hold the image name '{name}', which has a space.")
        template = "%s %.5f" + " %.2f" * image_coordinates.shape[1] + "\n"
        for values, score, class_id in zip_fields(
            image_coordinates, image_detections.scores, image_detections.class_ids
        ):
            lines_by_class[class_id].append(template % (name, score, *values))
    file_stems = deduplicate_names([sanitize_file_name(name) for name in class_names])
    return dict(zip(file_stems, map("".join, lines_by_class), strict=True))
