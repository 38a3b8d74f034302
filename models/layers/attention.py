"""Attention modules, and the C3 blocks of both papers that carry them.

Each module multiplies its (batch, channels, height, width) input by gates in 0-1. The CA and EMA gates start near 1, so
that weights trained without them still work.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from models.layers.arguments import read_named_argument
from models.layers.conv import Conv, build_activation, build_batch_norm
from models.layers.csp import C3
from models.registry import register_layer
from utils.core.errors import SkyoloError, suggest_choice

MIN_WIDTH_ARGUMENT = 16  # scaling rounds up, so a smaller value could match a narrow input by accident
MAX_UNAMBIGUOUS_ARGUMENT = 32  # the largest reduction or group count in these modules' papers


def initialize_gate(gate: nn.Conv2d | nn.GroupNorm, bias: float) -> None:
    """Make `gate` output the logit `bias`, whatever its input."""
    nn.init.zeros_(gate.weight)
    nn.init.constant_(cast(Tensor, gate.bias), bias)


def pool_strips(x: Tensor) -> Tensor:
    """Return the row means, then the column means, as one (batch, channels, height + width, 1) map."""
    return torch.cat([x.mean(3), x.mean(2)], 2).unsqueeze(3)


class CoordinateAttention(nn.Module):
    """A gate for each row and each column of each channel (Hou et al. 2021)."""

    def __init__(self, channels: int, reduction: int = 32) -> None:
        super().__init__()
        hidden_channels = max(8, channels // reduction)
        self.squeeze = Conv(channels, hidden_channels, activation="Hardswish")
        self.row_gate = nn.Conv2d(hidden_channels, channels, 1)
        self.column_gate = nn.Conv2d(hidden_channels, channels, 1)
        initialize_gate(self.row_gate, 3.0)
        initialize_gate(self.column_gate, 3.0)

    def forward(self, x: Tensor) -> Tensor:
        height = x.shape[2]
        squeezed = self.squeeze(pool_strips(x))
        rows = self.row_gate(squeezed[:, :, :height]).sigmoid()
        columns = self.column_gate(squeezed[:, :, height:].transpose(2, 3)).sigmoid()
        return x * rows * columns


class SqueezeExcite(nn.Module):
    """A gate for each channel (Hu et al. 2018)."""

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        hidden_channels = max(1, channels // reduction)
        self.gate = nn.Sequential(
            nn.Conv2d(channels, hidden_channels, 1, bias=False),
            nn.ReLU(),
            nn.Conv2d(hidden_channels, channels, 1, bias=False),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid()


class EfficientChannelAttention(nn.Module):
    """A gate for each channel, from its neighbors' means (Wang et al. 2020)."""

    def __init__(self, channels: int, kernel: int = 3) -> None:
        super().__init__()
        self.gate = nn.Conv1d(1, 1, kernel, padding=kernel // 2, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        channel_means = x.mean((2, 3)).unsqueeze(1)  # (batch, 1, channels)
        gates = self.gate(channel_means).sigmoid()
        return x * gates.transpose(1, 2).unsqueeze(3)


@register_layer(has_width=False)
class LDW(nn.Sequential):
    """YOLO-DRS's light branch: a 1x1 and one (kernel 3) or two (kernel 5) depthwise 3x3s, batch norm, activation."""

    def __init__(self, channels: int, kernel: int = 3, activation: str = "ReLU") -> None:
        if kernel not in (3, 5):
            raise SkyoloError(f"LDW requires a kernel of 3 or 5, got {kernel=}.")
        super().__init__(
            nn.Conv2d(channels, channels, 1, bias=False),
            *(nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False) for _ in range(kernel // 2)),
            build_batch_norm(channels),
            build_activation(activation),
        )


class MultiScaleAttention(nn.Module):
    """A spatial gate for each group of channels, from a strip-gated map crossed with each branch (Ouyang et al. 2023).

    The groups share their weights. `branches` builds the branch modules from a group's channel count.
    """

    def __init__(self, channels: int, groups: int, branches: Callable[[int], list[nn.Module]]) -> None:
        super().__init__()
        if channels % groups:
            raise SkyoloError(f"attention requires channels to be a multiple of groups, got {channels=}, {groups=}.")
        self.groups, self.width = groups, channels // groups
        self.strip_gate = nn.Conv2d(self.width, self.width, 1)
        self.norm = nn.GroupNorm(self.width, self.width)
        self.branches = nn.ModuleList(branches(self.width))
        initialize_gate(self.norm, 1.5)

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        # Each group becomes an image of its own. The permutations keep it channels-last, whatever the batch size.
        grouped = x.reshape(-1, self.width, height, width).permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
        strip_gates = self.strip_gate(pool_strips(grouped)).sigmoid()
        row_gates, column_gates = strip_gates[:, :, :height], strip_gates[:, :, height:].transpose(2, 3)
        normalized = self.norm(grouped * row_gates * column_gates)
        branch_maps = [branch(grouped).flatten(2) for branch in self.branches]  # (groups, group width, pixels)
        # Each branch v adds p(u)·v + p(v)·u, where u is `normalized` and p is the softmax of the channel means.
        # The channel means of u are the norm's bias.
        normalized_weights = self.norm.bias.softmax(0).expand(grouped.shape[0], 1, -1)
        branch_weights = [branch_map.mean(2).softmax(1).unsqueeze(1) for branch_map in branch_maps]
        map_sum, weight_sum = sum(branch_maps[1:], branch_maps[0]), sum(branch_weights[1:], branch_weights[0])
        logits = normalized_weights @ map_sum + weight_sum @ normalized.flatten(2)
        gated = grouped * logits.sigmoid().reshape(-1, 1, height, width)
        gated = gated.reshape(batch, self.groups, self.width, height, width)
        return gated.permute(0, 3, 4, 1, 2).reshape(batch, height, width, channels).permute(0, 3, 1, 2)


def build_ema(channels: int, groups: int = 8) -> nn.Module:
    """Build EMA: multi-scale attention with one 3x3 convolution as its branch."""
    return MultiScaleAttention(channels, groups, lambda width: [nn.Conv2d(width, width, 3, padding=1)])


def build_ldw_ema(
    channels: int, groups: int = 8, kernels: tuple[int, ...] = (3, 5), activation: str = "ReLU"
) -> nn.Module:
    """Build YOLO-DRS's LDW-EMA: multi-scale attention with an LDW branch for each of `kernels`."""
    return MultiScaleAttention(channels, groups, lambda width: [LDW(width, kernel, activation) for kernel in kernels])


def _register_attention(name: str, build: Callable[..., nn.Module], parameter: str) -> None:
    """Register a module that keeps its input's width, and whose first argument is `parameter`.

    Most published YAMLs start the row with that width, as in [-1, 1, SE, [1024]], or with it twice.
    """

    @register_layer(name, has_width=False, takes=("scale_width",))
    def build_row(channels: int, *row_arguments: Any, scale_width: Callable[[int], int]) -> nn.Module:
        arguments = list(row_arguments)
        width = arguments[0] if arguments else None
        if isinstance(width, int) and width >= MIN_WIDTH_ARGUMENT and channels in (width, scale_width(width)):
            is_repeated = arguments[1:2] == [width]
            arguments = arguments[2:] if is_repeated else arguments[1:]
        if not arguments:
            return build(channels)
        if isinstance(value := arguments[0], int) and value > max(MAX_UNAMBIGUOUS_ARGUMENT, channels // 8):
            raise SkyoloError(
                f"the argument {value} is not the input's width ({channels} channels after scaling), and is too large "
                f"for {parameter}. Write [] for the defaults, or [{{{parameter}: {value}}}] if that is intended."
            )
        return build(channels, read_named_argument(value, parameter), *arguments[1:])


_register_attention("CA", CoordinateAttention, "reduction")
_register_attention("SE", SqueezeExcite, "reduction")
_register_attention("ECA", EfficientChannelAttention, "kernel")
_register_attention("EMA", build_ema, "groups")
_register_attention("LDWEMA", build_ldw_ema, "groups")


class AttentionC3(C3):
    """A C3 with an attention module in each of its `slots`: `between`, `after` (in every bottleneck) or `bypass`."""

    def __init__(
        self,
        c_in: int,
        c_out: int,
        shortcut: bool,
        repeats: int,
        attention: Callable[[int], nn.Module],
        slots: tuple[str, ...] = ("after",),
    ) -> None:
        super().__init__(c_in, c_out, shortcut, repeats=repeats)
        for slot in slots:
            owners = [self] if slot == "bypass" else list(self.m.children())
            for owner in owners:
                setattr(owner, slot, attention(c_out // 2))


def _select_slots(parameter: str, choice: str, choices: dict[str, tuple[str, ...]]) -> tuple[str, ...]:
    if choice not in choices:
        raise SkyoloError(f"unknown {parameter} '{choice}'. {suggest_choice(choice, choices)}")
    return choices[choice]


@register_layer("C3CA", takes=("repeats",))
def build_c3ca(c_in: int, c_out: int, shortcut: bool = True, variant: str = "b", *, repeats: int = 1) -> nn.Module:
    """Build a C3 with coordinate attention before (`variant` a) or after (b) each bottleneck's 3x3 convolution."""
    slots = _select_slots("variant", variant, {"a": ("between",), "b": ("after",)})
    return AttentionC3(c_in, c_out, shortcut, repeats, CoordinateAttention, slots)


@register_layer("LEC", takes=("repeats",))
def build_lec(
    c_in: int,
    c_out: int,
    shortcut: bool = True,
    position: str = "top",
    activation: str = "ReLU",
    kernels: tuple[int, ...] = (3, 5),
    groups: int = 8,
    *,
    repeats: int = 1,
) -> nn.Module:
    """Build YOLO-DRS's LEC: a C3 with LDW-EMA in each bottleneck (`position` top), on its bypass (bottom), or both."""
    slots = _select_slots("position", position, {"top": ("after",), "bottom": ("bypass",), "both": ("after", "bypass")})
    return AttentionC3(
        c_in, c_out, shortcut, repeats, lambda width: build_ldw_ema(width, groups, kernels, activation), slots
    )


def _register_attention_c3(name: str, attention: Callable[[int], nn.Module]) -> None:
    @register_layer(name, takes=("repeats",))
    def build_block(c_in: int, c_out: int, shortcut: bool = True, *, repeats: int = 1) -> nn.Module:
        return AttentionC3(c_in, c_out, shortcut, repeats, attention)


_register_attention_c3("C3EMA", build_ema)
_register_attention_c3("C3SE", SqueezeExcite)
_register_attention_c3("C3ECA", EfficientChannelAttention)
