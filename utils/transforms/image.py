"""Resizing and padding (height, width, channels) uint8 arrays with any number of channels."""

from collections.abc import Callable

import cv2
import numpy as np

from utils.core.types import Array, Size, Window

PAD_VALUE = 114


def apply_by_four_channels(operation: Callable[[Array], Array], pixels: Array) -> Array:
    """Apply an OpenCV operation, which accepts at most four channels and drops the axis of a single one."""
    parts = [np.atleast_3d(operation(pixels[..., start : start + 4])) for start in range(0, pixels.shape[2], 4)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, 2)


def resize_image(pixels: Array, size: Size, always_average: bool = False) -> Array:
    """Resize bilinearly, as YOLOv5 does; but by area averaging below half size, where that would skip whole pixels.

    With `always_average`, every reduction is by area averaging.
    """
    if size == pixels.shape[1::-1]:
        return pixels
    min_bilinear_scale = 1 if always_average else 0.5
    interpolation = cv2.INTER_AREA if size[0] < pixels.shape[1] * min_bilinear_scale else cv2.INTER_LINEAR
    return apply_by_four_channels(lambda part: cv2.resize(part, size, interpolation=interpolation), pixels)


def scale_size(size: Size, scale: float) -> Size:
    """Return `size` times `scale`, rounded, and at least 1 x 1."""
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def get_window_size(window: Window) -> Size:
    """Return the width and height of `window`, in its pixels."""
    return window[2] - window[0], window[3] - window[1]


def round_up(length: float, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `length`."""
    return int(-(-length // multiple) * multiple)


def create_canvas(size: Size, channels: int) -> Array:
    """Return a (height, width, channels) uint8 image filled with `PAD_VALUE`."""
    return np.full((size[1], size[0], channels), PAD_VALUE, np.uint8)


def paste_image(canvas: Array, pixels: Array, left: int, top: int) -> None:
    """Copy `pixels` onto `canvas` with their top left at (`left`, `top`). The part outside `canvas` is cut off."""
    x0, y0 = max(left, 0), max(top, 0)
    x1, y1 = min(left + pixels.shape[1], canvas.shape[1]), min(top + pixels.shape[0], canvas.shape[0])
    if x1 > x0 and y1 > y0:
        canvas[y0:y1, x0:x1] = pixels[y0 - top : y1 - top, x0 - left : x1 - left]


def to_rgb(pixels: Array) -> Array:
    """Return (height, width, 3) pixels for display: the first three channels, or else the first one as gray."""
    return np.ascontiguousarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]])
