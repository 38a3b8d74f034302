"""Initial values with which a new module passes its input on, so that the trained modules after it still work."""

from collections.abc import Callable

import torch
from torch import nn

from models.layers.conv import Conv
from models.layers.csp import Bottleneck, CrossStage
from models.layers.faster import FasterBlock

LINEAR_BIAS = 2.0  # standard deviations; SiLU and its relatives are nearly linear this far above zero
IDENTITY_WEIGHT = 0.5  # batch norm cancels it, so it only sets how fast an optimizer changes the convolution


@torch.no_grad()
def initialize_near_identity(module: nn.Module, is_new: Callable[[nn.Module], bool]) -> None:
    """Make each built-in block of `module` for which `is_new` holds close to the identity, up to a scale and a shift.

    A Conv that changes the width becomes a random linear projection of each pixel.
    """
    if isinstance(module, FasterBlock) and is_new(module.project):
        module.project.weight.zero_()
    elif isinstance(module, Bottleneck) and module.residual and is_new(module.cv2.conv):
        module.cv2.bn.weight.zero_()
        module.cv2.bn.bias.zero_()
    elif isinstance(module, Conv):
        if is_new(module.conv) and module.conv.stride == (1, 1):
            _make_linear(module, 0 if module.conv.in_channels == module.conv.out_channels else None)
    else:
        for child in module.children():
            initialize_near_identity(child, is_new)
        if isinstance(module, CrossStage) and is_new(module.cv1.conv) and _splits_input(module):
            _make_linear(module.cv1, 0)
            _make_linear(module.cv2, module.cv1.conv.out_channels)
        if isinstance(module, nn.Sequential):
            _move_output_conv(module, is_new)


def _splits_input(block: CrossStage) -> bool:
    return block.cv1.conv.in_channels == block.cv1.conv.out_channels + block.cv2.conv.out_channels


def _move_output_conv(chain: nn.Sequential, is_new: Callable[[nn.Module], bool]) -> None:
    """In a chain of cross-stage blocks that replaces a single one, move the trained cv3 from the first to the last."""
    first, last = (chain[0], chain[-1]) if len(chain) else (None, None)
    if not isinstance(first, CrossStage) or not isinstance(last, CrossStage):
        return
    if is_new(last.cv3.conv) and not is_new(first.cv3.conv) and _splits_input(last):
        last.cv3.load_state_dict(first.cv3.state_dict())
        _make_linear(first.cv3, 0)


def _make_linear(unit: Conv, first_channel: int | None) -> None:
    """Make `unit` nearly linear in each pixel. It copies its input from `first_channel` on, unless that is None."""
    weight = unit.conv.weight
    row, column = weight.shape[2] // 2, weight.shape[3] // 2
    center = weight[:, :, row, column].clone()
    if first_channel is not None:
        output_channels = torch.arange(len(weight))
        center.zero_()[output_channels, (first_channel + output_channels) % weight.shape[1]] = IDENTITY_WEIGHT
    weight.zero_()[:, :, row, column] = center
    unit.bn.weight.fill_(1)
    unit.bn.bias.fill_(LINEAR_BIAS)
