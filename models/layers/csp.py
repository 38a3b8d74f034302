"""Bottlenecks and the cross-stage blocks that hold them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from models.layers.conv import Conv, GhostConv, ModelActivation, build_batch_norm
from models.registry import register_layer, register_replaceable_layer


@register_layer()
class Bottleneck(nn.Module):
    """A 1x1 and a 3x3 Conv, added to the input when `shortcut` is set and the widths agree.

    `between` and `after` are empty slots, around the 3x3, that attention blocks fill.
    """

    def __init__(self, c_in: int, c_out: int, shortcut: bool = True, groups: int = 1, expansion: float = 0.5) -> None:
        super().__init__()
        hidden_channels = int(c_out * expansion)
        self.cv1 = Conv(c_in, hidden_channels)
        self.between: nn.Module = nn.Identity()
        self.cv2 = Conv(hidden_channels, c_out, 3, groups=groups)
        self.after: nn.Module = nn.Identity()
        self.residual = shortcut and c_in == c_out

    def forward(self, x: Tensor) -> Tensor:
        y = self.after(self.cv2(self.between(self.cv1(x))))
        return x + y if self.residual else y


class CrossStage(nn.Module):
    """Two branches, concatenated and mixed by cv3: `repeats` blocks on cv1's output, and cv2's output.

    Each branch has `c_out * expansion` channels. `block` builds one block from that count.
    """

    def __init__(
        self, c_in: int, c_out: int, block: Callable[[int], nn.Module], repeats: int = 1, expansion: float = 0.5
    ) -> None:
        super().__init__()
        hidden_channels = int(c_out * expansion)
        self.cv1 = Conv(c_in, hidden_channels)
        self.cv2 = Conv(c_in, hidden_channels)
        self.cv3 = Conv(2 * hidden_channels, c_out)
        self.m: nn.Module = nn.Sequential(*(block(hidden_channels) for _ in range(repeats)))
        self.bypass: nn.Module = nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.cv3(torch.cat([self.m(self.cv1(x)), self.bypass(self.cv2(x))], 1))


@register_layer(takes=("repeats",))
class C3(CrossStage):
    """YOLOv5's cross-stage block of bottlenecks."""

    def __init__(
        self, c_in: int, c_out: int, shortcut: bool = True, groups: int = 1, expansion: float = 0.5, *, repeats: int = 1
    ) -> None:
        super().__init__(c_in, c_out, lambda width: Bottleneck(width, width, shortcut, groups, 1.0), repeats, expansion)


class GhostBottleneck(nn.Module):
    """Two GhostConvs, which halve and restore the `width` channels, added to the input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Sequential(
            GhostConv(width, width // 2), nn.Identity(), GhostConv(width // 2, width, activation=False)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv(x)


@register_layer(takes=("repeats",))
class C3Ghost(CrossStage):
    """A C3 of ghost bottlenecks. As in YOLOv5, these always have a shortcut and no groups."""

    def __init__(
        self, c_in: int, c_out: int, shortcut: bool = True, groups: int = 1, expansion: float = 0.5, *, repeats: int = 1
    ) -> None:
        super().__init__(c_in, c_out, GhostBottleneck, repeats, expansion)


@register_replaceable_layer(takes=("repeats",))
class BottleneckCSP(nn.Module):
    """The cross-stage block of YOLOv5 v3.1 and earlier: both branches end in a bare 1x1, and share a batch norm."""

    def __init__(
        self, c_in: int, c_out: int, shortcut: bool = True, groups: int = 1, expansion: float = 0.5, *, repeats: int = 1
    ) -> None:
        super().__init__()
        hidden_channels = int(c_out * expansion)
        self.cv1 = Conv(c_in, hidden_channels)
        self.cv2 = nn.Conv2d(c_in, hidden_channels, 1, bias=False)
        self.cv3 = nn.Conv2d(hidden_channels, hidden_channels, 1, bias=False)
        self.cv4 = Conv(2 * hidden_channels, c_out)
        self.bn = build_batch_norm(2 * hidden_channels)
        self.act = ModelActivation()
        self.m = nn.Sequential(
            *(Bottleneck(hidden_channels, hidden_channels, shortcut, groups, 1.0) for _ in range(repeats))
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.cv4(self.act(self.bn(torch.cat([self.cv3(self.m(self.cv1(x))), self.cv2(x)], 1))))
