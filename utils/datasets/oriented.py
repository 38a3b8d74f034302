"""Converting a split's outlines to rotated boxes, for an oriented model."""

from dataclasses import replace

import numpy as np

from utils.core.errors import SkyoloError
from utils.datasets.config import Dataset
from utils.datasets.labels import LabelIssue
from utils.datasets.samples import Split
from utils.structures.labels import Labels
from utils.structures.rotated_boxes import RotatedBoxes

CHUNK_LENGTH = 8192  # labels that are fitted in one call, which bounds its temporary arrays
MIN_THICKNESS = 1e-6  # pixels; the corners of a thinner box lie on one line
MAX_AXIS_OFFSET = 0.1  # pixels; an edge whose ends differ by less along an axis is parallel to the other axis
MIN_AXIS_ALIGNED_COUNT = 50  # this many outlines do not all have angle 0 by chance


def convert_to_oriented(split: Split, dataset: Dataset) -> Split:
    """Return `split` with the smallest rotated box around each outline. A label with no outline has angle 0.

    Raises SkyoloError if the split has only horizontal boxes.
    """
    all_labels = Labels.concatenate([sample.labels for sample in split.samples])
    if len(all_labels) and _is_horizontal(all_labels):
        hint = " For DIOR, use DIOR-R.yaml." if any(file.name == "DIOR.yaml" for file in dataset.yaml_files) else ""
        raise SkyoloError(
            f"{dataset.file}: its {split.name} split has only horizontal boxes, so it cannot train or score an "
            f"oriented model. Use labels with rotated boxes or polygons, or a horizontal model.{hint}"
        )
    # Fitting each image's few labels alone takes several times as long.
    chunks = np.array_split(all_labels.corners, len(all_labels) // CHUNK_LENGTH + 1)
    all_boxes = RotatedBoxes.concatenate([RotatedBoxes.from_corners(corners) for corners in chunks])
    has_area, areas = all_boxes.sizes.min(1) > MIN_THICKNESS, all_boxes.areas
    samples, issues, start = [], list(split.issues), 0
    for sample in split.samples:
        rows = slice(start, start := start + len(sample.labels))
        labels = replace(sample.labels, boxes=all_boxes[rows], areas=areas[rows])
        if not has_area[rows].all():
            labels = labels[has_area[rows]]
            issues.append(LabelIssue(sample.path, "", "dropped a rotated box with no area.", is_fatal=False))
        samples.append(replace(sample, labels=labels))
    return replace(split, samples=samples, issues=issues)


def _is_horizontal(labels: Labels) -> bool:
    """Return whether no label has an outline, or many do and all are horizontal boxes written as four corners."""
    corners = labels.corners[labels.has_outline]
    if len(corners) < MIN_AXIS_ALIGNED_COUNT:
        return not len(corners)
    edges = np.abs(corners - np.roll(corners, 1, 1))
    return bool(np.minimum(edges[..., 0], edges[..., 1]).max() < MAX_AXIS_OFFSET)
