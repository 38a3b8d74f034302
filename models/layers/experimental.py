"""Layers that few YOLOv5 models use. Attribute names are YOLOv5's, so that its weights load."""

import math

import torch
from torch import Tensor, nn

from models.layers.conv import SPP, Conv, ModelActivation, build_batch_norm
from models.layers.csp import CrossStage
from models.layers.plain import MAX_FACTOR
from models.registry import register_replaceable_layer
from utils.core.errors import SkyoloError


@register_replaceable_layer()
class CrossConv(nn.Module):
    """A k x k convolution factorized into 1 x k and k x 1 (Szegedy et al. 2016), with an optional residual."""

    def __init__(
        self,
        c_in: int,
        c_out: int,
        kernel: int = 3,
        stride: int = 1,
        groups: int = 1,
        expansion: float = 1.0,
        shortcut: bool = False,
    ) -> None:
        super().__init__()
        hidden_channels = int(c_out * expansion)
        self.cv1 = Conv(c_in, hidden_channels, [1, kernel], (1, stride))
        self.cv2 = Conv(hidden_channels, c_out, [kernel, 1], (stride, 1), groups=groups)
        self.residual = shortcut and c_in == c_out

    def forward(self, x: Tensor) -> Tensor:
        y = self.cv2(self.cv1(x))
        return x + y if self.residual else y


@register_replaceable_layer(takes=("repeats",))
class C3x(CrossStage):
    """A C3 with a CrossConv for each bottleneck."""

    def __init__(
        self, c_in: int, c_out: int, shortcut: bool = True, groups: int = 1, expansion: float = 0.5, *, repeats: int = 1
    ) -> None:
        super().__init__(
            c_in, c_out, lambda width: CrossConv(width, width, groups=groups, shortcut=shortcut), repeats, expansion
        )


@register_replaceable_layer()
class C3SPP(CrossStage):
    """A C3 with one SPP for its bottlenecks."""

    def __init__(self, c_in: int, c_out: int, kernels: tuple[int, ...] = (5, 9, 13)) -> None:
        super().__init__(c_in, c_out, nn.Identity, 0)
        self.m = SPP(c_out // 2, c_out // 2, kernels)


@register_replaceable_layer()
class DWConvTranspose2d(nn.ConvTranspose2d):
    """A transposed convolution with gcd(c_in, c_out) groups, which multiplies the size by `stride`."""

    def __init__(
        self, c_in: int, c_out: int, kernel: int = 1, stride: int = 1, padding: int = 0, output_padding: int = 0
    ) -> None:
        super().__init__(c_in, c_out, kernel, stride, padding, output_padding, math.gcd(c_in, c_out))


@register_replaceable_layer()
class MixConv2d(nn.Module):
    """Grouped convolutions of several kernel sizes, each giving an equal part of the output (Tan and Le 2019)."""

    def __init__(self, c_in: int, c_out: int, kernels: tuple[int, ...] = (1, 3), stride: int = 1) -> None:
        super().__init__()
        widths = [len(range(index, c_out, len(kernels))) for index in range(len(kernels))]
        self.m = nn.ModuleList(
            nn.Conv2d(c_in, width, kernel, stride, kernel // 2, groups=math.gcd(c_in, width), bias=False)
            for width, kernel in zip(widths, kernels, strict=True)
        )
        self.bn = build_batch_norm(c_out)
        self.act = ModelActivation()

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn(torch.cat([conv(x) for conv in self.m], 1)))


class _BlockRearrangement(nn.Module):
    """Moves values between the channels and blocks of `gain` x `gain` pixels."""

    def __init__(self, c_in: int, gain: int = 2) -> None:
        super().__init__()
        if not 1 <= gain <= MAX_FACTOR:
            raise SkyoloError(f"gain must be 1 to {MAX_FACTOR}, got gain={gain}.")
        self.gain = gain


@register_replaceable_layer(has_width=False)
class Contract(_BlockRearrangement):
    """Space to depth, in the channel order of ONNX's SpaceToDepth: block row, block column, input channel."""

    def forward(self, x: Tensor) -> Tensor:
        offsets = range(self.gain)
        return torch.cat([x[..., row :: self.gain, column :: self.gain] for row in offsets for column in offsets], 1)


@register_replaceable_layer(has_width=False)
class Expand(_BlockRearrangement):
    """Depth to space: the inverse of Contract."""

    def forward(self, x: Tensor) -> Tensor:
        batch, _, height, width = x.shape
        blocks = x.reshape(batch, self.gain, self.gain, -1, height, width)
        return blocks.permute(0, 3, 4, 1, 5, 2).reshape(batch, -1, height * self.gain, width * self.gain)
