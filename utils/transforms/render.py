"""Rendering a batch of `AugmentationParams` into the network's input: with OpenCV on the host, or on any device.

Either way, the result is (batch, channels, height, width) float32 in 0-1, in channels-last memory.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from utils.core.types import Size
from utils.transforms.color import ColorTensors, jitter_color
from utils.transforms.device_cache import DeviceImageCache
from utils.transforms.image_cache import ImageCache
from utils.transforms.opencv_kernel import resample_with_opencv
from utils.transforms.params import AugmentationParams
from utils.transforms.tensor_kernel import WarpTensors, pack_warps, resample_tensors


def render_batch(batch_params: Sequence[AugmentationParams], cache: ImageCache, size: Size) -> Tensor:
    """Render images of `size` on the host."""
    colors = ColorTensors.from_gains([params.color_gains for params in batch_params])
    return _finish_images(resample_with_opencv(batch_params, cache, size), colors)


class PackedImages(NamedTuple):
    """A batch's images before they are rendered from `cache`: a few kilobytes of tensors with few distinct shapes."""

    warps: list[WarpTensors]
    colors: ColorTensors
    size: Size
    cache: DeviceImageCache

    @classmethod
    def from_params(
        cls,
        batch_params: Sequence[AugmentationParams],
        size: Size,
        cache: DeviceImageCache,
        addresses: Mapping[int, int],
    ) -> Self:
        """Pack `batch_params` on the host. `addresses` come from `cache.stage_images`."""
        colors = ColorTensors.from_gains([params.color_gains for params in batch_params])
        return cls(pack_warps(batch_params, addresses), colors, size, cache)


def render_images(images: Tensor | PackedImages) -> Tensor:
    """Render packed `images`, whose tensors must be on their cache's device. A tensor is already rendered."""
    if isinstance(images, Tensor):
        return images
    return _finish_images(resample_tensors(images.warps, images.cache.buffer, images.size), images.colors)


def _finish_images(images: Tensor, colors: ColorTensors) -> Tensor:
    return jitter_color(images, colors).contiguous(memory_format=torch.channels_last)
