"""Resampling with tensor operations, on any device.

Each sample's canvas is gathered from one buffer that holds the images, and `grid_sample` warps it. `resample_tensors`
reads no value on the host and uploads nothing, so a CUDA graph can capture it.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from utils.core.types import Array, Size
from utils.transforms import matrices
from utils.transforms.image import PAD_VALUE
from utils.transforms.params import MOSAIC_IMAGE_COUNT, AugmentationParams, WarpSpec

PAD_ADDRESS = 0  # the buffer's row that holds the padding color
OUTSIDE_OFFSET = -(2**60)  # added to any address, it gives a negative one
OUTSIDE_COORDINATE = 2.0  # `grid_sample` has the canvas between -1 and 1
MIN_PADDED_OUTLINE_COUNT = 16


class WarpTensors(NamedTuple):
    """One `WarpSpec` for each sample of a batch. A canvas with a single image repeats it in all four quadrants."""

    inverse_matrices: Tensor
    """(batch, 3, 3) float32, from the output's pixels to `grid_sample`'s coordinates on the canvas."""
    placements: Tensor
    """(batch, 6, 2, 2) int64. For the image in each row and column of the mosaic: left, top, right and bottom, clipped
    to the canvas; then `origin` and `row_stride`: pixel (x, y) has the address `origin + y * row_stride + x`."""
    copied_outlines: Tensor
    """(batch, count, 4, 2) float32 in canvas pixels, padded with zeros. `count` is 0 or a power of two."""
    weights: Tensor
    """(batch,) float32 weights in the blend."""
    canvas_size: Size
    """The size of the largest canvas, to which the others are padded. Only a mosaic, the largest, has outlines."""


def pack_warps(batch_params: Sequence[AugmentationParams], addresses: Mapping[int, int]) -> list[WarpTensors]:
    """Return a batch's geometry on the host: one `WarpTensors`, or two if any sample has mixup.

    `addresses` gives the buffer's row at which each image starts, by index.
    """
    mixup_weights = np.array([params.mixup_weight for params in batch_params])
    packed_warps = [_pack_warp([params.warps[0] for params in batch_params], 1 - mixup_weights, addresses)]
    if mixup_weights.any():  # the samples without mixup repeat their warp, with a weight of 0
        packed_warps.append(_pack_warp([params.warps[-1] for params in batch_params], mixup_weights, addresses))
    return packed_warps


def _pack_warp(warps: Sequence[WarpSpec], weights: Array, addresses: Mapping[int, int]) -> WarpTensors:
    width, height = (max(warp.canvas_size[axis] for warp in warps) for axis in range(2))
    normalize = matrices.build_translation(-1, -1) @ matrices.build_scaling(2 / width, 2 / height)
    inverse_matrices = normalize @ np.linalg.inv([warp.matrix for warp in warps])
    placements = np.array([_list_quadrants(warp, addresses) for warp in warps], np.int64)
    return WarpTensors(
        inverse_matrices=torch.from_numpy(inverse_matrices.astype(np.float32)),
        placements=torch.from_numpy(placements.transpose(0, 2, 1).copy().reshape(len(warps), -1, 2, 2)),
        copied_outlines=torch.from_numpy(_pad_outlines(warps)),
        weights=torch.from_numpy(weights.astype(np.float32)),
        canvas_size=(width, height),
    )


def _list_quadrants(warp: WarpSpec, addresses: Mapping[int, int]) -> list[tuple[int, ...]]:
    canvas_width, canvas_height = warp.canvas_size
    quadrants: list[tuple[int, ...]] = []
    for image_index, (left, top, right, bottom) in warp.placements:
        row_stride = right - left
        origin = addresses[image_index] - top * row_stride - left
        clipped_window = max(left, 0), max(top, 0), min(right, canvas_width), min(bottom, canvas_height)
        quadrants.append((*clipped_window, origin, row_stride))
    return quadrants * (MOSAIC_IMAGE_COUNT // len(quadrants))


def _pad_outlines(warps: Sequence[WarpSpec]) -> Array:
    max_count = max(len(warp.copied_outlines) for warp in warps)
    padded_count = max(MIN_PADDED_OUTLINE_COUNT, 1 << (max_count - 1).bit_length()) if max_count else 0
    outlines = np.zeros((len(warps), padded_count, 4, 2), np.float32)
    for index, warp in enumerate(warps):
        outlines[index, : len(warp.copied_outlines)] = warp.copied_outlines
    return outlines


def resample_tensors(packed_warps: Sequence[WarpTensors], buffer: Tensor, size: Size) -> Tensor:
    """Warp and blend each sample, bilinearly, from a (pixels, channels) uint8 `buffer` on the same device.

    Returns:
        (batch, channels, height, width) float32 in 0-255.
    """
    images = buffer.new_full((), PAD_VALUE, dtype=torch.float32)
    for warps in packed_warps:
        grid = _map_to_canvas(warps.inverse_matrices, size)
        warped = F.grid_sample(_gather_canvases(warps, buffer), grid, align_corners=False)
        images = torch.addcmul(images, warped, warps.weights[:, None, None, None])
    return images


def _gather_canvases(warps: WarpTensors, buffer: Tensor) -> Tensor:
    """Return (batch, channels, height, width) float32 canvases minus PAD_VALUE, because `grid_sample` pads with 0."""
    addresses = _compute_addresses(warps.placements, warps.canvas_size)
    if warps.copied_outlines.shape[1]:
        addresses = torch.where(_fill_outlines(warps).flip(2), addresses.flip(2), addresses)
    return (buffer[addresses] - float(PAD_VALUE)).permute(0, 3, 1, 2)


def _compute_addresses(placements: Tensor, canvas_size: Size) -> Tensor:
    """Return the (batch, height, width) address of each canvas pixel: its row's address plus its column.

    The bounds are checked for each row and for each column, which costs far less than for each pixel.
    """
    x, y = (torch.arange(length, device=placements.device) for length in canvas_size)
    lefts, tops, rights, bottoms, origins, row_strides = placements[..., None].unbind(1)  # each is (batch, 2, 2, 1)
    columns = torch.where((x >= lefts) & (x < rights), x, OUTSIDE_OFFSET)
    rows = torch.where((y >= tops) & (y < bottoms), origins + y * row_strides, OUTSIDE_OFFSET)
    is_right, is_below = x >= lefts[:, 1, 1], y >= tops[:, 1, 1]  # the bottom right image starts at the mosaic's center
    columns = torch.where(is_right[:, None], columns[:, :, 1], columns[:, :, 0])  # (batch, mosaic row, width)
    rows = torch.where(is_below[:, None], rows[:, 1], rows[:, 0])  # (batch, mosaic column, height)
    addresses = torch.where(is_right[:, None], rows[:, 1, :, None], rows[:, 0, :, None])
    addresses += torch.where(is_below[:, :, None], columns[:, 1, None], columns[:, 0, None])
    return addresses.clamp_(min=PAD_ADDRESS)


def _map_to_canvas(inverse_matrices: Tensor, size: Size) -> Tensor:
    """Return the (batch, height, width, 2) position on the canvas of each output pixel's center."""
    columns, rows = (torch.arange(length, device=inverse_matrices.device) + 0.5 for length in size)
    # Elementwise, because a matrix product may run in reduced precision under TF32.
    x_factors, y_factors, offsets = inverse_matrices[:, None, None].unbind(4)
    points = x_factors * columns[:, None] + (y_factors * rows[:, None, None] + offsets)
    grid = points[..., :2] / points[..., 2:]
    # At a perspective's horizon, the quotient is infinite or undefined.
    return grid.nan_to_num_(OUTSIDE_COORDINATE).clamp_(-OUTSIDE_COORDINATE, OUTSIDE_COORDINATE)


def _fill_outlines(warps: WarpTensors) -> Tensor:
    """Return the (batch, canvas height, canvas width) mask of the pixels whose centers are inside a copied outline.

    This is a scanline fill: each edge adds 1 or -1 where it crosses a row, and the running sum along the row is the
    winding number. Its cost follows the rows, not the pixels, times the outlines.
    """
    (width, height), outlines = warps.canvas_size, warps.copied_outlines
    x0, y0 = outlines[:, None].unbind(4)  # (batch, 1, count, 4); axis 1 is for the rows
    x1, y1 = x0.roll(-1, 3), y0.roll(-1, 3)
    row_centers = (torch.arange(height, device=outlines.device) + 0.5)[:, None, None]
    # Opposite orientations would cancel where two outlines overlap.
    orientations = ((x1 - x0) * (y0 + y1)).sum(3, keepdim=True).sign().int()
    directions = ((y0 <= row_centers).int() - (y1 <= row_centers).int()) * orientations
    crossings = x0 + (row_centers - y0) * ((x1 - x0) / (y1 - y0))
    first_columns = (crossings - 0.5).nan_to_num().clamp(0, width).ceil().long()
    steps = directions.new_zeros(len(outlines), height, width + 1)
    steps.scatter_add_(2, first_columns.flatten(2), directions.flatten(2))
    return steps[..., :width].cumsum(2, dtype=torch.int32) != 0
