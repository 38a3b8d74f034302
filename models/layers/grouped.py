"""Grouped convolutions that run as depthwise ones, which every runtime computes several times faster."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.layers.conv import DWConv


class InterleavedConv2d(nn.Conv2d):
    """A convolution with one input or one output channel in each group, where channel i is in group i mod groups.

    It is an ordinary grouped convolution with its channels numbered differently.
    """

    def compute_depthwise_parameters(self) -> tuple[Tensor, Tensor | None]:
        """Return the weight and bias of a depthwise convolution whose chunks of `out_channels` sum to this output."""
        inputs_per_group = self.in_channels // self.groups
        weight = torch.cat(self.weight.split(1, 1))
        if self.bias is None:
            return weight, None
        return weight, torch.cat([self.bias / inputs_per_group] * inputs_per_group)

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.compute_depthwise_parameters()
        return _convolve_depthwise(x, weight, bias, self.padding, self.in_channels, self.out_channels)


class DepthwiseSum(nn.Module):
    """An InterleavedConv2d for inference, with its depthwise weight and bias computed once."""

    def __init__(self, conv: InterleavedConv2d) -> None:
        super().__init__()
        weight, bias = conv.compute_depthwise_parameters()
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        self.geometry = conv.padding, conv.in_channels, conv.out_channels

    def forward(self, x: Tensor) -> Tensor:
        return _convolve_depthwise(x, self.weight, self.bias, *self.geometry)


def _convolve_depthwise(
    x: Tensor, weight: Tensor, bias: Tensor | None, padding: str | tuple[int, ...], c_in: int, c_out: int
) -> Tensor:
    """Repeat `x` up to `c_out` channels, convolve each channel, and sum the result down to `c_out` channels."""
    if c_out > c_in:
        x = torch.cat([x] * (c_out // c_in), 1)
    first, *others = F.conv2d(x, weight, bias, padding=padding, groups=max(c_in, c_out)).split(c_out, 1)
    return sum(others, first)


class LightUnit(DWConv):
    """LADH's unit: a DWConv, interleaved where one of its widths is a multiple of the other."""

    def __init__(self, c_in: int, c_out: int, kernel: int) -> None:
        super().__init__(c_in, c_out, kernel)
        if c_in != c_out and self.conv.groups == min(c_in, c_out):
            self.conv = InterleavedConv2d(c_in, c_out, kernel, padding=kernel // 2, groups=self.conv.groups, bias=False)
