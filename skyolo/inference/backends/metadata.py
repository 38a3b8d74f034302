"""An export's metadata, and the check that a third-party export has YOLOv5's output layout."""

import ast
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from models.checkpoints.info import ModelInfo
from skyolo.inference.predictions import FIRST_CLASS_COLUMN, Predictions
from utils.core.errors import SkyoloError
from utils.core.types import Array, Size
from utils.io.config import validate_config
from utils.structures.boxes import Boxes

MAX_METADATA_CHARACTERS = 2 << 20
DEFAULT_IMGSZ = 640
MAX_YOLOV5_STRIDE = 64  # of the P6 models; every other model's stride divides it
MASK_COLUMN_COUNT = 32
MIN_CENTER_RANGE = 8  # pixels; normalized coordinates and raw grid offsets stay below it
PROBABILITY_TOLERANCE = 0.05  # for INT8 outputs


def parse_metadata(
    path: Path, metadata: Mapping[str, Any], channels: int, size: Size | None, data: str | None
) -> ModelInfo:
    """Read skyolo's or YOLOv5's metadata. If it has no class names, take those of the dataset YAML `data`.

    `channels` and `size` describe the export's input; `size` is None if it is dynamic.
    """
    if "task" in metadata:
        raise SkyoloError(
            f"{path}: refused, because it is an Ultralytics (YOLOv8 or later) export, with task={metadata['task']!r}. "
            "Only exports with YOLOv5's output layout are supported."
        )
    try:
        if any(isinstance(value, str) and len(value) > MAX_METADATA_CHARACTERS for value in metadata.values()):
            raise ValueError("a metadata value exceeds MAX_METADATA_CHARACTERS")
        if "skyolo" in metadata:
            return validate_config(ModelInfo, json.loads(metadata["skyolo"]), path)
        names = _parse_names(metadata["names"]) if "names" in metadata else None
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError) as error:
        raise SkyoloError(f"{path}: it has no readable class names and stride. Export it with export.py.") from error
    fields = {
        "names": _load_dataset_names(path, data) if names is None else names,
        "stride": metadata.get("stride", math.gcd(32, *size) if size else MAX_YOLOV5_STRIDE),
        "channels": channels,
        "imgsz": max(size or [DEFAULT_IMGSZ]),
    }
    return validate_config(ModelInfo, fields, path)


def _parse_names(value: object) -> object:
    names = ast.literal_eval(value) if isinstance(value, str) else value
    return [names[key] for key in sorted(names, key=int)] if isinstance(names, dict) else names


def _load_dataset_names(path: Path, data: str | None) -> tuple[str, ...]:
    if not data:
        raise SkyoloError(f"{path}: it has no class names. Give the dataset YAML that it was trained on with --data.")
    from utils.datasets.config import load_dataset

    return load_dataset(data).names


def check_output_layout(path: Path, output: Array, class_count: int) -> None:
    """Refuse an `output` that is not (batch, boxes, 5 + class_count), with boxes in pixels and then probabilities."""
    if cause := _find_shape_mismatch(output.shape, class_count) or _find_value_mismatch(output):
        raise SkyoloError(
            f"{path}: refused, because its output of shape {output.shape} {cause}. With {class_count} class names, "
            f"YOLOv5's detection layout is (batch, boxes, {FIRST_CLASS_COLUMN + class_count}): "
            "center and size in pixels, objectness, class probabilities."
        )


def _find_shape_mismatch(shape: tuple[int, ...], class_count: int) -> str | None:
    if len(shape) != 3:
        return "is not a list of decoded boxes (a classifier, raw feature maps, or a graph that includes NMS)"
    _, row_count, column_count = shape
    if column_count == FIRST_CLASS_COLUMN + class_count:
        return None
    if row_count == Boxes.column_count + class_count:
        return "has the layout of YOLOv8 and later, (batch, 4 + classes, boxes)"
    if column_count == FIRST_CLASS_COLUMN + class_count + MASK_COLUMN_COUNT:
        return f"has the layout of a segmentation model, with {MASK_COLUMN_COUNT} mask columns after the classes"
    return "has an unknown layout, or another number of classes"


def _are_probabilities(values: Array) -> bool:
    return bool(((values >= -PROBABILITY_TOLERANCE) & (values <= 1 + PROBABILITY_TOLERANCE)).all())


def _find_value_mismatch(output: Array) -> str | None:
    box_values, objectness, class_probabilities, _ = Predictions.from_rows(output.reshape(-1, output.shape[-1]))
    centers = Boxes.from_center_form(box_values).centers
    if not (_are_probabilities(objectness) and _are_probabilities(class_probabilities)):
        return "has scores outside 0-1 (logits, or class ids after NMS)"
    if not output.size or (objectness.any() and not class_probabilities.any()):
        return "has no class probabilities (a graph that includes NMS)"
    if centers.any() and centers.max() < MIN_CENTER_RANGE:
        return "has boxes that are not in pixels (normalized coordinates, or YOLOX's grid offsets)"
    return None
