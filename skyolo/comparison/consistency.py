"""Refusing to compare scores that do not measure the same thing."""

from collections.abc import Iterator, Sequence

import numpy as np

from skyolo.comparison.runs import ScoredRun
from skyolo.evaluation.record import RunRecord
from skyolo.evaluation.report import Metrics
from skyolo.flags import format_flag_name
from utils.core.errors import SkyoloError, format_list
from utils.core.types import Array

LIMITING_OPTIONS = ("conf_thres", "max_det")  # they cut the precision-recall curve short
LABEL_TOLERANCE = 0.01  # pixels


def check_comparable(runs: Sequence[ScoredRun]) -> None:
    """Raise a SkyoloError that names the first difference in data or protocol among `runs`."""
    # A run with a record is the stricter reference.
    reference = next((run for run in runs if run.record), runs[0])
    for run in runs:
        if run is not reference and (difference := next(_list_differences(reference, run), None)):
            raise SkyoloError(
                f"{reference.directory} and {run.directory} cannot be compared: {difference}. Score both weights with "
                "val.py, with the same --data, --task and --protocol."
            )


def _list_differences(first: ScoredRun, second: ScoredRun) -> Iterator[str]:
    yield from _list_protocol_differences(first.metrics, second.metrics)
    yield from _list_count_differences(first.metrics, second.metrics)
    if first.record and second.record:
        yield from _list_image_differences(first.record, second.record)
    elif first.metrics.split != second.metrics.split:
        yield f"their splits are {first.metrics.split} and {second.metrics.split}"


def _list_protocol_differences(first: Metrics, second: Metrics) -> Iterator[str]:
    if first.protocol != second.protocol:
        yield f"their protocols are {first.protocol} and {second.protocol}"
    if first.box_type != second.box_type:
        yield f"their box types are {first.box_type} and {second.box_type}"
    for name in LIMITING_OPTIONS if first.settings and second.settings else ():
        if first.settings.get(name) != second.settings.get(name):
            yield f"{format_flag_name(name)} was {first.settings.get(name)} and {second.settings.get(name)}"


def _list_count_differences(first: Metrics, second: Metrics) -> Iterator[str]:
    if first.images != second.images:
        yield f"they scored {first.images:,} images of {first.split} and {second.images:,} of {second.split}"
    if only_in_one := sorted(first.classes.keys() ^ second.classes.keys()):
        yield f"only one has the class(es) {format_list(only_in_one)}"
    if list(first.classes) != list(second.classes):
        yield "their classes are in different orders"
    for name in first.classes:
        counts = first.classes[name]["instances"], second.classes[name]["instances"]
        if counts[0] != counts[1]:
            yield f"they have {counts[0]:,} and {counts[1]:,} labels of the class {name}"


def _list_image_differences(first: RunRecord, second: RunRecord) -> Iterator[str]:
    first_images, second_images = ({image.name: image for image in record.images} for record in (first, second))
    if only_in_one := sorted(first_images.keys() ^ second_images.keys()):
        yield f"only one scored the image(s) {format_list(only_in_one)}"
    for name, image in first_images.items():
        other = second_images[name]
        if (image.size, image.file_bytes) != (other.size, other.file_bytes):
            yield f"the image {name} is not the same in {image.path} and {other.path}"
    first_rows, second_rows = _sort_labels(first), _sort_labels(second)
    if len(rows := np.flatnonzero((np.abs(first_rows - second_rows) > LABEL_TOLERANCE).any(1))):
        image_rank = int(min(first_rows[rows[0], 0], second_rows[rows[0], 0]))
        yield f"the labels of the image {sorted(first_images)[image_rank]} differ"


def _sort_labels(record: RunRecord) -> Array:
    """Return a row for each label, in an order that depends only on the rows: its image's rank, class and corners."""
    image_ranks = record.rank_images()[record.outcomes.label_image_indices]
    rows = np.column_stack([image_ranks, record.labels.class_ids, record.labels.boxes.corners.reshape(-1, 8)])
    return rows[np.lexsort(rows.T[::-1].round(1))]
