"""Resampling with OpenCV, which is the faster kernel on a CPU."""

from collections.abc import Sequence
from functools import partial

import cv2
import numpy as np
import torch
from torch import Tensor

from utils.core.types import Array, Size
from utils.transforms.image import PAD_VALUE, apply_by_four_channels, create_canvas, paste_image
from utils.transforms.image_cache import ImageCache
from utils.transforms.matrices import convert_to_pixel_indices
from utils.transforms.params import AugmentationParams, WarpSpec

BORDER_COLOR = (PAD_VALUE, PAD_VALUE, PAD_VALUE, PAD_VALUE)


def resample_with_opencv(batch_params: Sequence[AugmentationParams], cache: ImageCache, size: Size) -> Tensor:
    """Warp and blend each sample. Return (batch, channels, height, width) float32 in 0-255."""
    images = _stack_images([_warp_canvas(params.warps[0], cache, size) for params in batch_params])
    for image, params in zip(images, batch_params, strict=True):
        for mixup_warp in params.warps[1:]:
            (mixup_image,) = _stack_images([_warp_canvas(mixup_warp, cache, size)])
            image.lerp_(mixup_image, params.mixup_weight)
    return images


def _stack_images(images: list[Array]) -> Tensor:
    # OpenCV separates the channels faster than a strided tensor copy does.
    planes = np.array([cv2.split(image) for image in images])
    return torch.from_numpy(planes).float()


def _warp_canvas(warp: WarpSpec, cache: ImageCache, size: Size) -> Array:
    matrix = convert_to_pixel_indices(warp.matrix)
    if matrix[2, :2].any():
        warp_channels = partial(cv2.warpPerspective, M=matrix, dsize=size, borderValue=BORDER_COLOR)
    else:
        warp_channels = partial(cv2.warpAffine, M=matrix[:2], dsize=size, borderValue=BORDER_COLOR)
    return apply_by_four_channels(warp_channels, _draw_canvas(warp, cache))


def _draw_canvas(warp: WarpSpec, cache: ImageCache) -> Array:
    images = [cache.read_image(placement.image_index) for placement in warp.placements]
    canvas = create_canvas(warp.canvas_size, images[0].shape[2])
    for pixels, (_, (left, top, _, _)) in zip(images, warp.placements, strict=True):
        paste_image(canvas, pixels, left, top)
    if len(warp.copied_outlines):
        mask = np.zeros(canvas.shape[:2], np.uint8)
        for outline in warp.copied_outlines.round().astype(np.int32):
            cv2.fillPoly(mask, [outline], 1)  # one call for all would leave their overlaps empty
        rows, columns = mask.view(bool).nonzero()
        canvas[rows, -1 - columns] = canvas[rows, columns]
    return canvas
