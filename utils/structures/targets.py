"""A batch's labels as tensors, for a criterion. This is the only structure that needs PyTorch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from utils.structures.instances import ObjectFields

MIN_PADDED_COUNT = 8
MIN_GPU_COUNT = 64
MIN_PACKED_COUNT = 64


class PackedTargets(NamedTuple):
    """The labels of all images of a batch in one list, padded with zeros to one of a few lengths."""

    image_indices: Tensor
    """(n,) int64."""
    boxes: Tensor
    """(n, values), as in `Targets`."""
    class_ids: Tensor
    """(n,) int64."""


class Targets(NamedTuple):
    """The labels of each image of a batch, padded to one count so that a training step has few distinct shapes."""

    boxes: Tensor
    """(batch, count, values) float32 in network pixels, in center form: x, y, width, height[, angle]. Padding is 0."""
    class_ids: Tensor
    """(batch, count) int64. Padding is 0."""
    mask: Tensor
    """(batch, count) bool: true for a label, false for padding."""
    packed: PackedTargets
    """The same labels without the padding of each image, which is large when one image has most of them."""
    labeled_classes: Tensor | None = None
    """(batch, classes) bool: the classes that each image's dataset labels. None if every dataset labels all classes."""

    @classmethod
    def from_labels(
        cls, labels_by_image: Sequence[ObjectFields], labeled_classes: np.ndarray | None = None
    ) -> "Targets":
        """Pad each image's labels, in network pixels, to the next power of two. No label is dropped."""
        labels = type(labels_by_image[0]).concatenate(labels_by_image)
        return cls.from_batch(labels, np.array([len(part) for part in labels_by_image]), labeled_classes)

    @classmethod
    def from_batch(
        cls,
        labels: ObjectFields,
        label_counts: np.ndarray,
        labeled_classes: np.ndarray | None = None,
        minimizes_shapes: bool = False,
    ) -> "Targets":
        """Like `from_labels`, for the `labels` of all images in order, of which each image has its `label_counts`.

        `minimizes_shapes` pads further, so that most batches have one shape. That suits a GPU, where each shape needs
        a CUDA graph and padding costs little.
        """
        padded_count = _round_up_count(int(label_counts.max()), MIN_GPU_COUNT if minimizes_shapes else MIN_PADDED_COUNT)
        mask = np.arange(padded_count) < label_counts[:, None]
        min_packed_count = max(MIN_PACKED_COUNT, mask.size // 2 if minimizes_shapes else 0)
        packed_mask = np.arange(_round_up_count(len(labels), min_packed_count)) < len(labels)
        boxes, class_ids = labels.boxes.to_center_form().astype(np.float32), labels.class_ids.astype(np.int64)
        packed = PackedTargets(*(_pad_values(values, packed_mask) for values in (mask.nonzero()[0], boxes, class_ids)))
        class_mask = None if labeled_classes is None else torch.from_numpy(labeled_classes)
        return cls(_pad_values(boxes, mask), _pad_values(class_ids, mask), torch.from_numpy(mask), packed, class_mask)

    def to(self, device: torch.device) -> "Targets":
        return tree_map_only(Tensor, lambda tensor: tensor.to(device), self)


def build_class_mask(class_ids_by_image: Sequence[tuple[int, ...] | None], class_count: int) -> np.ndarray | None:
    """Return `Targets.labeled_classes` from each image's labeled class ids, where None stands for all classes."""
    if all(class_ids is None for class_ids in class_ids_by_image):
        return None
    mask = np.zeros((len(class_ids_by_image), class_count), bool)
    for row, class_ids in zip(mask, class_ids_by_image, strict=True):
        row[slice(None) if class_ids is None else list(class_ids)] = True
    return mask


def _round_up_count(count: int, minimum: int) -> int:
    return max(minimum, 1 << (count - 1).bit_length())


def _pad_values(values: np.ndarray, mask: np.ndarray) -> Tensor:
    """Return the rows of `values` at the true positions of `mask`, and zeros elsewhere."""
    padded = np.zeros((*mask.shape, *values.shape[1:]), values.dtype)
    padded[mask] = values
    return torch.from_numpy(padded)
