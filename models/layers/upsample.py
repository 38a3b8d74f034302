"""Learned upsampling, from (batch, channels, height, width) to (batch, channels, 2 * height, 2 * width).

Both layers start as nearest-neighbor upsampling, or close to it. An input pixel is the parent of four output pixels.
"""

import itertools
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.layers.arguments import read_named_argument
from models.registry import register_layer
from utils.core.errors import SkyoloError

KERNEL_SIZES = (1, 3, 5, 7)


class CARAFE(nn.Module):
    """Content-aware reassembly (Wang et al. 2019): each new pixel is a predicted mix of its parent's neighborhood.

    Args:
        compressed: Channel count that the mixing weights are predicted from; None is a quarter of the input's.
        encoder_kernel: Kernel of the convolution that predicts them.
        kernel: Size of the neighborhood.
        trailing: End with a 1x1 convolution.
    """

    def __init__(
        self,
        channels: int,
        compressed: int | None = None,
        encoder_kernel: int = 3,
        kernel: int = 3,
        trailing: bool = True,
    ) -> None:
        super().__init__()
        if not kernel % 2 or not encoder_kernel % 2:
            raise SkyoloError(f"CARAFE requires odd kernel sizes, got {kernel=}, {encoder_kernel=}.")
        self.kernel = kernel
        compressed = compressed or channels // 4
        self.compress = nn.Conv2d(channels, compressed, 1)
        self.encode = nn.Conv2d(compressed, 4 * kernel**2, encoder_kernel, padding=encoder_kernel // 2)
        self.trailing = nn.Conv2d(channels, channels, 1) if trailing else None
        with torch.no_grad():
            self.encode.weight.mul_(0.01)
            neighbor_logits = cast(Tensor, self.encode.bias).zero_().view(kernel**2, 4)  # a column for each child
            neighbor_logits[kernel**2 // 2] = 6.0  # the parent gets nearly all of the softmax
            if self.trailing is not None:
                nn.init.dirac_(self.trailing.weight)
                nn.init.zeros_(cast(Tensor, self.trailing.bias))

    def reorder_for_inference(self) -> None:
        """For inference, move the trailing 1x1 before the reassembly, where it has a quarter of the pixels.

        All channels share the mixing weights, so the two commute. The bias does not, at the zero-padded border.
        """
        if self.trailing is not None and self.trailing.bias is not None:
            self.late_bias, self.trailing.bias = nn.Parameter(self.trailing.bias.view(-1, 1, 1)), None

    def forward(self, x: Tensor) -> Tensor:
        logits = self.encode(self.compress(x))
        if self.trailing is None:
            return self._reassemble_features(x, logits)
        if self.trailing.bias is None:
            return self._reassemble_features(self.trailing(x), logits) + self.late_bias
        return self.trailing(self._reassemble_features(x, logits))

    def _reassemble_features(self, x: Tensor, logits: Tensor) -> Tensor:
        """Mix each pixel's neighbors into its four children, as one small matrix product for each pixel."""
        _, channels, height, width = x.shape
        kernel, margin = self.kernel, self.kernel // 2
        weights = logits.permute(0, 2, 3, 1).reshape(-1, kernel**2, 4).transpose(1, 2).softmax(2)
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, margin, margin, margin, margin))
        offsets = itertools.product(range(kernel), repeat=2)
        neighbors = torch.cat([padded[:, row : row + height, column : column + width] for row, column in offsets], 3)
        return interleave_children(weights @ neighbors.reshape(-1, kernel**2, channels), x)


@register_layer("CARAFE", has_width=False)
def build_carafe(channels: int, compressed: Any = None, *arguments: Any) -> nn.Module:
    """Build CARAFE from a row's arguments, refusing a `compressed` that is probably a kernel size."""
    if compressed in KERNEL_SIZES:  # published YAMLs write [3, 5], with the kernel sizes in differing orders
        raise SkyoloError(
            f"the first argument is the compressed width, but {compressed} looks like a kernel size. Write "
            f"[None, encoder_kernel, kernel], or [{{compressed: {compressed}}}] if that width is intended."
        )
    return CARAFE(channels, read_named_argument(compressed, "compressed"), *arguments)


def interleave_children(children: Tensor, parents: Tensor) -> Tensor:
    """Reshape `children`, ordered by image, row, column, child and channel, to twice the size of `parents`."""
    batch, channels, height, width = parents.shape
    rows = children.reshape(-1, width, 2, 2 * channels).transpose(1, 2)
    return rows.reshape(batch, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)


@register_layer(has_width=False)
class TransposedUpsample(nn.ConvTranspose2d):
    """YOLO-DRS's depthwise 4x4 transposed convolution."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 4, 2, 1, groups=channels)
        with torch.no_grad():
            self.weight.zero_()[..., 1:3, 1:3] = 1.0
            cast(Tensor, self.bias).zero_()
