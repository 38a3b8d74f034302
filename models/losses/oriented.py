"""Comparing predicted and true rotated rectangles. docs/oriented.md has the measurements behind these choices."""

import torch
from torch import Tensor

from models.losses.box_losses import BoxScore, compute_iou
from models.orientation import EPSILON, compute_elongation, reshape_sizes

PHASE_GAIN = 0.15  # so that a square's angle error costs about as much as it lowers the IoU


def compare_rectangles(score_boxes: BoxScore, boxes: Tensor, values: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each prediction's (...) overlap score, which is 1 for a perfect fit, and the loss of its phase.

    The score is `score_boxes` with ProbIoU in place of its IoU. Its penalties, such as XIoU's, are measured along the
    label's sides. ProbIoU ignores a square's angle, which the phase loss teaches instead.

    Args:
        score_boxes: A registered box loss.
        boxes: (..., 4) predicted centers and sizes.
        values: (..., 3) predicted orientation values.
        labels: (..., 5) true centers and sizes in the same unit, and angles. Its leading axes broadcast.
    """
    # Turn each pair so that the label is a horizontal box at the origin, with its long side as the width.
    widths, heights = labels[..., 2], labels[..., 3]
    angles = labels[..., 4] + (heights > widths) * (torch.pi / 2)
    zeros = torch.zeros_like(angles)
    local_labels = torch.stack([zeros, zeros, torch.maximum(widths, heights), torch.minimum(widths, heights)], -1)
    x_offsets, y_offsets = (boxes[..., :2] - labels[..., :2]).unbind(-1)
    offsets = _rotate_vectors(x_offsets, y_offsets, -angles)
    elongation = _rotate_vectors(*compute_elongation(boxes, values), -2 * angles)
    local_boxes = torch.cat([torch.stack(offsets, -1), reshape_sizes(boxes, elongation[0])], -1)

    pair = local_boxes, local_labels.expand_as(local_boxes)
    scores = _compute_prob_iou(local_boxes, elongation, local_labels) + score_boxes(*pair) - compute_iou(*pair)
    squared_errors = (values[..., 1] - (4 * angles).cos()).square() + (values[..., 2] - (4 * angles).sin()).square()
    return scores, PHASE_GAIN * (squared_errors + EPSILON).sqrt()


def _compute_prob_iou(boxes: Tensor, elongation: tuple[Tensor, Tensor], labels: Tensor) -> Tensor:
    """Return 1 minus the Hellinger distance of two Gaussians that have the rectangles' moments (Llerena et al. 2021).

    `boxes` give each prediction's center and area. `labels` are horizontal boxes at the origin.
    """
    (x, y, widths, heights), (along, across) = boxes.unbind(-1), elongation
    areas, label_areas = widths * heights, labels[..., 2] * labels[..., 3]
    # Covariances are times 12, so a label's is diag(width², height²). A prediction's is its area times the matrix
    # exponential of [[along, across], [across, -along]].
    norms = (along.square() + across.square() + EPSILON).sqrt()
    diagonals, slopes = areas * norms.cosh(), areas * norms.sinh() / norms
    xx, yy, xy = diagonals + slopes * along, diagonals - slopes * along, slopes * across
    label_xx, label_yy = labels[..., 2].square(), labels[..., 3].square()

    # The Bhattacharyya distance, from the sum of the two covariances.
    determinants = areas.square() + label_areas.square() + xx * label_yy + yy * label_xx
    center_terms = 3 * ((yy + label_yy) * x.square() + (xx + label_xx) * y.square() - 2 * xy * x * y) / determinants
    distances = center_terms + (determinants / (4 * areas * label_areas)).log() / 2
    return 1 - (1 - (-distances.clamp(min=0)).exp() + EPSILON).sqrt()


def _rotate_vectors(x: Tensor, y: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = angles.cos(), angles.sin()
    return x * cos - y * sin, x * sin + y * cos
