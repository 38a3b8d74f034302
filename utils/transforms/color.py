"""Color augmentation of a batch, on any device."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from utils.transforms.params import ColorGains

MIN_DIVISOR = 1e-3  # in 0-255; black has no saturation and gray has no chroma


class ColorTensors(NamedTuple):
    """The `ColorGains` of a batch, as float32."""

    hue_matrices: Tensor
    """(batch, 3, 3) rotations of RGB space about its gray axis."""
    saturation_gains: Tensor
    """(batch, 1, 1, 1)."""
    value_gains: Tensor
    """(batch, 1, 1, 1)."""

    @classmethod
    def from_gains(cls, gains: Sequence[ColorGains]) -> "ColorTensors":
        hues, saturation_gains, value_gains = np.transpose(gains)
        hue_matrices = [cv2.Rodrigues(np.full(3, hue * math.pi / math.sqrt(3)))[0] for hue in hues]
        arrays = hue_matrices, saturation_gains.reshape(-1, 1, 1, 1), value_gains.reshape(-1, 1, 1, 1)
        return cls(*(torch.from_numpy(np.array(values, np.float32)) for values in arrays))


def jitter_color(images: Tensor, colors: ColorTensors) -> Tensor:
    """Rotate each image's hue, and multiply its HSV saturation and value.

    `images` are (batch, channels, height, width) float32 in 0-255, and the result is in 0-1. Unless there are three
    channels, only the value gain applies.
    """
    if images.shape[1] != 3:
        return (images * (colors.value_gains / 255)).clamp_(max=1)
    images = (colors.hue_matrices @ images.flatten(2)).view(images.shape).clamp_(0, 255)
    red, green, blue = images.split(1, 1)
    max_channel = torch.maximum(red, green).clamp_(min=blue).clamp_(min=MIN_DIVISOR)  # faster than `amax`
    chroma = (max_channel - torch.minimum(red, green).clamp_(max=blue)).clamp_(min=MIN_DIVISOR)
    # Saturation scales each channel's distance from the largest one, until the smallest reaches zero.
    saturation_gains = (max_channel / chroma).clamp_(max=colors.saturation_gains)
    new_max_channel = (max_channel * (colors.value_gains / 255)).clamp_(max=1)
    slopes = saturation_gains.mul_(new_max_channel).div_(max_channel)
    return torch.addcmul(new_max_channel, images.sub_(max_channel), slopes, out=images)
