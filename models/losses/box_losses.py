"""Overlap scores for box regression. The loss is one minus the score.

Each takes predicted and true boxes as (..., 4) center x, center y, width, height, in fp32.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from utils.core.registry import Registry

BoxScore = Callable[[Tensor, Tensor], Tensor]
BOX_LOSSES: Registry[BoxScore] = Registry("box loss")
EPSILON = 1e-7


def register_box_loss(name: str) -> Callable[[BoxScore], BoxScore]:
    """Make a score (1 for equal boxes, lower for worse ones) available as `box_loss: name` and --box-loss."""

    def register_score(score: BoxScore) -> BoxScore:
        BOX_LOSSES.add_entry(name.lower(), score)
        return score

    return register_score


def _compute_overlap(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the IoU, the union's area, and the enclosing box's (..., 2) size."""
    a_low, a_high = a[..., :2] - a[..., 2:] / 2, a[..., :2] + a[..., 2:] / 2
    b_low, b_high = b[..., :2] - b[..., 2:] / 2, b[..., :2] + b[..., 2:] / 2
    intersection = _compute_area((torch.minimum(a_high, b_high) - torch.maximum(a_low, b_low)).clamp(min=0))
    union = _compute_area(a[..., 2:]) + _compute_area(b[..., 2:]) - intersection + EPSILON
    return intersection / union, union, torch.maximum(a_high, b_high) - torch.minimum(a_low, b_low)


def _compute_area(sizes: Tensor) -> Tensor:
    return sizes[..., 0] * sizes[..., 1]  # prod's gradient reads on the host whether any factor is zero


def _compute_center_distance(a: Tensor, b: Tensor, enclosing: Tensor) -> Tensor:
    return (a[..., :2] - b[..., :2]).square().sum(-1) / (enclosing.square().sum(-1) + EPSILON)


def _compute_iou_with_aspect_penalty(a: Tensor, b: Tensor, map_ratio: Callable[[Tensor], Tensor]) -> Tensor:
    overlap, _, enclosing = _compute_overlap(a, b)
    penalty = (map_ratio(b[..., 2] / (b[..., 3] + EPSILON)) - map_ratio(a[..., 2] / (a[..., 3] + EPSILON))).square()
    weight = (penalty / (1 - overlap + penalty + EPSILON)).detach()
    return overlap - _compute_center_distance(a, b, enclosing) - weight * penalty


@register_box_loss("iou")
def compute_iou(predicted: Tensor, true: Tensor) -> Tensor:
    """Return the intersection over the union."""
    return _compute_overlap(predicted, true)[0]


@register_box_loss("giou")
def compute_giou(predicted: Tensor, true: Tensor) -> Tensor:
    """Return the IoU minus the fraction of the enclosing box that the union leaves empty."""
    overlap, union, enclosing = _compute_overlap(predicted, true)
    enclosing_area = _compute_area(enclosing) + EPSILON
    return overlap - (enclosing_area - union) / enclosing_area


@register_box_loss("diou")
def compute_diou(predicted: Tensor, true: Tensor) -> Tensor:
    """Return the IoU minus the squared distance of the centers, relative to the enclosing box's diagonal."""
    overlap, _, enclosing = _compute_overlap(predicted, true)
    return overlap - _compute_center_distance(predicted, true, enclosing)


@register_box_loss("ciou")
def compute_ciou(predicted: Tensor, true: Tensor) -> Tensor:
    """Return the DIoU minus a penalty for the difference in aspect ratio."""
    return _compute_iou_with_aspect_penalty(predicted, true, lambda ratio: ratio.atan() * (2 / math.pi))


@register_box_loss("xiou")
def compute_xiou(predicted: Tensor, true: Tensor) -> Tensor:
    """Return the CIoU with a sigmoid of the aspect ratio for the arctangent (Faster and Lightweight, 2023)."""
    return _compute_iou_with_aspect_penalty(predicted, true, torch.sigmoid)
