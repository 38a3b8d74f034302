"""FasterConv (Faster and Lightweight, 2023), made of FasterNet blocks (Chen et al. 2023)."""

import torch
from torch import Tensor, nn

from models.layers.conv import Conv
from models.layers.csp import CrossStage
from models.registry import register_layer


class FasterBlock(nn.Module):
    """A 3x3 convolution on the first quarter of the channels, then two 1x1s, added to the input."""

    def __init__(self, width: int, expansion: int) -> None:
        super().__init__()
        self.split_sizes = [width // 4, width - width // 4]
        self.partial = nn.Conv2d(width // 4, width // 4, 3, padding=1, bias=False)
        self.expand = Conv(width, width * expansion, activation="GELU")
        self.project = nn.Conv2d(width * expansion, width, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        convolved, passed = x.split(self.split_sizes, 1)
        return x + self.project(self.expand(torch.cat([self.partial(convolved), passed], 1)))


@register_layer()
class FasterConv(CrossStage):
    """A C3 with one FasterBlock. The row's repeat count chains copies of the whole module."""

    def __init__(self, c_in: int, c_out: int) -> None:
        super().__init__(c_in, c_out, lambda width: FasterBlock(width, 1))


@register_layer(takes=("repeats",))
class FasterConvInner(CrossStage):
    """A C3 with `repeats` FasterBlocks of expansion 2: the other interpretation of the paper."""

    def __init__(self, c_in: int, c_out: int, *, repeats: int = 1) -> None:
        super().__init__(c_in, c_out, lambda width: FasterBlock(width, 2), repeats)
