"""How a head describes a rotated rectangle: a horizontal box and three orientation values.

An angle is a poor regression target, because one rectangle has two descriptions and a square has four. These values
are the same for all of them, and change continuously as the rectangle turns. For sides w and h at the angle t:

- The elongation is the vector log(w / h) * (cos 2t, sin 2t). It gives a thin object its angle.
- The phase is the vector (cos 4t, sin 4t). It gives a square its angle, where the elongation is zero.

The horizontal box has the rectangle's center and area, and its log aspect ratio is the elongation's first component.
The orientation values are the second component and the phase. For `UPRIGHT_VALUES`, the rectangle is that box, so
horizontal weights keep their predictions.
"""

import torch
from torch import Tensor

UPRIGHT_VALUES = (0.0, 1.0, 0.0)
ORIENTATION_VALUE_COUNT = len(UPRIGHT_VALUES)
ELONGATION_WEIGHT = 2.0  # in the decoded angle, relative to the phase
EPSILON = 1e-6


def encode_orientation(rectangles: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (..., 4) boxes and (..., 3) orientation values of (..., 5) `rectangles`: center, size and angle."""
    log_sizes, angles = _compute_log_sizes(rectangles), rectangles[..., 4]
    log_ratios = log_sizes[..., 0] - log_sizes[..., 1]
    sizes = reshape_sizes(rectangles, log_ratios * (2 * angles).cos())
    values = torch.stack([log_ratios * (2 * angles).sin(), (4 * angles).cos(), (4 * angles).sin()], -1)
    return torch.cat([rectangles[..., :2], sizes], -1), values


def decode_orientation(boxes: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Invert `encode_orientation`: return the (..., 2) sizes, and (...) angles from -pi/4 to pi/4.

    At either end of that range the width and the height swap, which describes the same rectangle.
    """
    x, y = compute_elongation(boxes, values)
    # Squared as a complex number, the elongation has the phase's direction, so the two estimates can be added.
    weights = ELONGATION_WEIGHT * (x * x + y * y + EPSILON).rsqrt()
    angles = torch.atan2(values[..., 2] + weights * 2 * x * y, values[..., 1] + weights * (x * x - y * y)) / 4
    return reshape_sizes(boxes, x * (2 * angles).cos() + y * (2 * angles).sin()), angles


def compute_elongation(boxes: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the two (...) components of the elongation, from (..., 4) `boxes` and (..., 3) orientation `values`."""
    log_sizes = _compute_log_sizes(boxes)
    return log_sizes[..., 0] - log_sizes[..., 1], values[..., 0]


def reshape_sizes(boxes: Tensor, log_ratios: Tensor) -> Tensor:
    """Return the (..., 2) sizes that have the area of `boxes`, and the (...) `log_ratios` of width to height."""
    log_sizes = _compute_log_sizes(boxes)
    log_areas = log_sizes[..., 0] + log_sizes[..., 1]
    return (torch.stack([log_areas + log_ratios, log_areas - log_ratios], -1) / 2).exp()


def _compute_log_sizes(boxes: Tensor) -> Tensor:
    return boxes[..., 2:4].clamp(min=EPSILON).log()
