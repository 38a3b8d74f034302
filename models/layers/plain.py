"""Concat, and the torch.nn layers that YOLOv5's YAMLs use, with PyTorch's arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from models.layers.conv import build_batch_norm
from models.registry import register_layer
from utils.core.errors import SkyoloError

MAX_FACTOR = 16
MAX_PADDING = 64


@register_layer(has_width=False)
class Concat(nn.Module):
    """Concatenates a list of (batch, channels, height, width) inputs along `axis`."""

    def __init__(self, c_in: list[int], axis: int = 1) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, inputs: list[Tensor]) -> Tensor:
        return torch.cat(inputs, self.axis)


@register_layer("nn.Upsample", has_width=False)
def build_upsample(c_in: int, size: None = None, factor: float = 2, mode: str = "nearest") -> nn.Module:
    """Build an upsampling by `factor`. A fixed `size` is refused, so that the model takes any image size."""
    if size is not None or factor > MAX_FACTOR:
        raise SkyoloError(f"size must be None and factor at most {MAX_FACTOR}, got {size=}, {factor=}.")
    return nn.Upsample(None, factor, mode)


@register_layer("nn.MaxPool2d", has_width=False)
def build_max_pool(c_in: int, *arguments: Any) -> nn.Module:
    """Build a max-pool from `arguments`: kernel size, stride, padding and so on."""
    return nn.MaxPool2d(*arguments)


@register_layer("nn.ZeroPad2d", has_width=False)
def build_zero_pad(c_in: int, padding: int | tuple[int, int, int, int]) -> nn.Module:
    """Build a zero padding of `padding` pixels: one count, or left, right, top and bottom."""
    if (padding if isinstance(padding, int) else max(padding)) > MAX_PADDING:
        raise SkyoloError(f"padding is limited to {MAX_PADDING}, got {padding=}.")
    return nn.ZeroPad2d(padding)


register_layer("nn.BatchNorm2d", has_width=False)(build_batch_norm)


@register_layer("nn.ConvTranspose2d", takes=("scale_width",))
def build_conv_transpose(
    c_in: int,
    c_out: int,
    kernel: int,
    stride: int = 1,
    padding: int = 0,
    output_padding: int = 0,
    groups: int = 1,
    bias: bool = True,
    *,
    scale_width: Callable[[int], int],
) -> nn.Module:
    """Build a transposed convolution. One that is depthwise before width scaling stays depthwise."""
    if groups > 1 and scale_width(groups) == c_in == c_out:
        groups = c_in
    return nn.ConvTranspose2d(c_in, c_out, kernel, stride, padding, output_padding, groups, bias)
