"""Convolution blocks. Attribute names are YOLOv5's, so that its weights load."""

import math
import re

import torch
from torch import Tensor, nn

from models.registry import register_layer
from utils.core.errors import SkyoloError, suggest_choice

ACTIVATIONS = ("SiLU", "ReLU", "ReLU6", "LeakyReLU", "Hardswish", "Mish", "GELU", "ELU", "SELU", "Tanh", "Identity")
ACTIVATION_PATTERN = re.compile(
    r"(?:torch\.)?(?:nn\.)?(?P<name>\w+)(?:\((?P<argument>\d*\.?\d+(?:e-\d+)?)?,? ?(?:inplace=\w+)?\))?"
)


class ModelActivation(nn.SiLU):
    """A placeholder that DetectionModel replaces with the YAML's `activation`, by default SiLU."""


def build_activation(text: str) -> nn.Module:
    """Build an activation from `text` such as 'relu' or 'nn.LeakyReLU(0.1)', which is matched and never evaluated."""
    match = ACTIVATION_PATTERN.fullmatch(text.strip())
    names = {name.lower(): name for name in ACTIVATIONS}
    if not match or match["name"].lower() not in names:
        raise SkyoloError(f"unknown activation '{text}'. {suggest_choice(text, ACTIVATIONS)}")
    name, argument = names[match["name"].lower()], match["argument"]
    if not argument:
        return getattr(nn, name)()
    if name not in ("LeakyReLU", "ELU"):
        raise SkyoloError(f"the activation {name} takes no argument, got {argument}.")
    return getattr(nn, name)(float(argument))


def build_batch_norm(channels: int) -> nn.BatchNorm2d:
    """Build a batch norm with YOLOv5's `eps` and `momentum`."""
    return nn.BatchNorm2d(channels, eps=0.001, momentum=0.03)


@register_layer()
class Conv(nn.Module):
    """Bias-free convolution, batch norm and activation; padded to keep the size unless `padding` is given.

    `kernel` is a size or [height, width]. `activation` is True for the model's, False for none, or a name.
    """

    def __init__(
        self,
        c_in: int,
        c_out: int,
        kernel: int | list[int] = 1,
        stride: int | tuple[int, int] = 1,
        padding: int | None = None,
        groups: int = 1,
        dilation: int = 1,
        activation: bool | str = True,
    ) -> None:
        super().__init__()
        height, width = (kernel, kernel) if isinstance(kernel, int) else kernel
        same_padding = ((dilation * (height - 1) + 1) // 2, (dilation * (width - 1) + 1) // 2)
        conv_padding = same_padding if padding is None else padding
        self.conv = nn.Conv2d(c_in, c_out, (height, width), stride, conv_padding, dilation, groups, bias=False)
        self.bn = build_batch_norm(c_out)
        self.act = ModelActivation() if activation is True else build_activation(activation or "Identity")

    def forward(self, x: Tensor) -> Tensor:
        return self.act(self.bn(self.conv(x)))


@register_layer()
class DWConv(Conv):
    """A Conv with gcd(c_in, c_out) groups: depthwise if the two are equal."""

    def __init__(
        self, c_in: int, c_out: int, kernel: int = 1, stride: int = 1, dilation: int = 1, activation: bool | str = True
    ) -> None:
        groups = math.gcd(c_in, c_out)
        super().__init__(c_in, c_out, kernel, stride, groups=groups, dilation=dilation, activation=activation)


@register_layer()
class Focus(nn.Module):
    """Space to depth, which halves the height and the width, then a Conv."""

    def __init__(
        self,
        c_in: int,
        c_out: int,
        kernel: int = 1,
        stride: int = 1,
        padding: int | None = None,
        groups: int = 1,
        activation: bool | str = True,
    ) -> None:
        super().__init__()
        self.conv = Conv(4 * c_in, c_out, kernel, stride, padding, groups, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(torch.cat([x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)], 1))


@register_layer()
class GhostConv(nn.Module):
    """Half of `c_out` from a Conv, and the other half from a depthwise one on that (GhostNet, Han et al. 2020)."""

    def __init__(
        self, c_in: int, c_out: int, kernel: int = 1, stride: int = 1, groups: int = 1, activation: bool | str = True
    ) -> None:
        super().__init__()
        self.cv1 = Conv(c_in, c_out // 2, kernel, stride, groups=groups, activation=activation)
        self.cv2 = DWConv(c_out // 2, c_out // 2, 5, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        primary = self.cv1(x)
        return torch.cat([primary, self.cv2(primary)], 1)


@register_layer()
class SPP(nn.Module):
    """Spatial pyramid pooling: the input concatenated with its max-pools of sizes `kernels`."""

    def __init__(self, c_in: int, c_out: int, kernels: tuple[int, ...] = (5, 9, 13)) -> None:
        super().__init__()
        self.cv1 = Conv(c_in, c_in // 2)
        self.cv2 = Conv(c_in // 2 * (len(kernels) + 1), c_out)
        self.m = nn.ModuleList(nn.MaxPool2d(kernel, 1, kernel // 2) for kernel in kernels)

    def forward(self, x: Tensor) -> Tensor:
        x = self.cv1(x)
        return self.cv2(torch.cat([x, *(pool(x) for pool in self.m)], 1))


@register_layer()
class SPPF(SPP):
    """A faster SPP: three pools of size `kernel`, each applied to the previous one's output."""

    def __init__(self, c_in: int, c_out: int, kernel: int = 5) -> None:
        super().__init__(c_in, c_out, (kernel,) * 3)

    def forward(self, x: Tensor) -> Tensor:
        pooled_maps = [self.cv1(x)]
        for pool in self.m:
            pooled_maps.append(pool(pooled_maps[-1]))
        return self.cv2(torch.cat(pooled_maps, 1))
