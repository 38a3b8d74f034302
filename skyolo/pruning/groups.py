"""The sets of channels that can only be removed together, which Torch-Pruning's dependency graph finds.

It follows autograd, and takes unknown operations as elementwise. So it traces a copy of the network in which each
module that reshapes or splits its channels is replaced by a `Proxy` with the same dependencies.
"""

import copy
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.layers.attention import CoordinateAttention, EfficientChannelAttention, MultiScaleAttention
from models.layers.experimental import Contract, Expand, MixConv2d
from models.layers.faster import FasterBlock
from models.layers.transformer import TransformerBlock
from models.layers.upsample import CARAFE
from models.plugins import is_plugin_module
from models.pruned_widths import Convolution, is_depthwise
from models.yolo import DetectionModel, replace_modules
from utils.core.errors import import_optional

FIXED_WIDTH_TYPES = (MultiScaleAttention, EfficientChannelAttention, TransformerBlock, MixConv2d, Contract, Expand)
PROXY_TYPES = (CARAFE, CoordinateAttention, FasterBlock)


@dataclass(frozen=True)
class ChannelGroup:
    """Channels that several modules share. Each table is (width, n): the n indices of each of the group's channels."""

    width: int
    outputs: dict[str, Tensor]
    """By module name, for the dense convolutions that compute the channels."""
    inputs: dict[str, Tensor]
    """By module name, for the convolutions and batch norms that read them."""


class Boundary(nn.Module):
    """Maps any width to one channel, or one channel to any width. Channels that reach a boundary are not pruned."""

    def __init__(self, c_in: int, c_out: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(c_in, c_out, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(x)


class Proxy(nn.Module):
    """Stands in for `module`. Its first call creates its boundaries, and each call adds their outputs to `sinks`."""

    def __init__(self, module: nn.Module, sinks: list[Tensor]) -> None:
        super().__init__()
        self.module, self.sinks, self.boundaries = module, sinks, nn.ModuleDict()

    def forward(self, x: Any) -> Any:
        module = self.module
        if not is_plugin_module(module):
            if isinstance(module, CoordinateAttention):
                squeezed = module.squeeze(x)
                return x * module.row_gate(squeezed) * module.column_gate(squeezed)
            if isinstance(module, CARAFE):  # every channel is reassembled alike, by a fixed number of weights
                self._fix_width("weights", module.encode(module.compress(x)))
                return F.interpolate(x if module.trailing is None else module.trailing(x), scale_factor=2)
            if isinstance(module, FasterBlock):  # only its hidden width is free
                return x + module.project(module.expand(self._detach_tensor("split", self._fix_width("input", x))))
        for index, tensor in enumerate(x if isinstance(x, list) else [x]):
            self._fix_width(f"input{index}", tensor)
        with torch.no_grad():
            output = copy.deepcopy(module)(x)  # a copy, so that the hooks of the trace see none of it
        return self._detach_tensor("output", output) if isinstance(output, Tensor) and output.ndim == 4 else output

    def _fix_width(self, name: str, x: Tensor) -> Tensor:
        if name not in self.boundaries:
            self.boundaries[name] = Boundary(x.shape[1], 1)
        self.sinks.append(self.boundaries[name](x))
        return x

    def _detach_tensor(self, name: str, x: Tensor) -> Tensor:
        """Return a tensor of the shape of `x` that depends on nothing but a boundary."""
        if name not in self.boundaries:
            self.boundaries[name] = Boundary(1, x.shape[1])
        return self.boundaries[name](x.detach()[:, :1])


def find_channel_groups(network: DetectionModel) -> list[ChannelGroup]:
    """Return the groups of `network` that may be narrowed. The head's outputs and plugin layers keep their widths."""
    torch_pruning = import_optional("torch_pruning", "prune")
    traced = copy.deepcopy(network).cpu().eval().requires_grad_()
    names = {module: name for name, module in traced.named_modules()}
    predictors = traced.head.find_predictors()
    sinks: list[Tensor] = []
    for predictor in predictors:  # the trace ends here, before the head reshapes its outputs
        predictor.register_forward_hook(lambda module, inputs, output: sinks.append(output))
    replace_modules(traced, lambda module: Proxy(module, sinks) if _needs_proxy(module) else None)

    def run_network(model: nn.Module, images: Tensor) -> list[Tensor]:
        sinks.clear()
        model(images)
        return [sink.relu() for sink in sinks if sink.grad_fn]

    images = torch.zeros(1, network.spec.ch, 2 * network.stride, 2 * network.stride)
    run_network(traced, images)
    graph = torch_pruning.DependencyGraph().build_dependency(traced, images, run_network, verbose=False)
    fixed_modules = {module.conv for module in traced.modules() if isinstance(module, Boundary)}
    groups = []
    for group in graph.get_all_groups(root_module_types=[nn.Conv2d, nn.ConvTranspose2d]):
        uses = [(item.dep.target.module, graph.is_out_channel_pruning_fn(item.dep.handler), item) for item in group]
        if not any(module in fixed_modules or (is_output and module in predictors) for module, is_output, _ in uses):
            groups.append(_convert_group(len(group[0].idxs), uses, names))
    return [group for group in groups if group is not None]


def _needs_proxy(module: nn.Module) -> bool:
    is_grouped = isinstance(module, Convolution) and module.groups > 1 and not is_depthwise(module)
    return is_grouped or is_plugin_module(module) or isinstance(module, FIXED_WIDTH_TYPES + PROXY_TYPES)


def _convert_group(width: int, uses: list[tuple[Any, bool, Any]], names: dict[Any, str]) -> ChannelGroup | None:
    """Return the group; or None if it has only a part of a convolution's outputs, or none, as for the image's bands."""
    outputs, inputs = {}, {}
    for module, is_output, item in uses:
        if not isinstance(module, Convolution | nn.BatchNorm2d):
            continue
        indices_by_channel = defaultdict(set)
        for channel, index in zip(item.root_idxs, item.idxs, strict=True):
            indices_by_channel[channel].add(index)
        counts = {len(indices_by_channel[channel]) for channel in range(width)}
        if len(counts) > 1:
            return None
        table = torch.tensor([sorted(indices_by_channel[channel]) for channel in range(width)])
        if isinstance(module, nn.BatchNorm2d) or is_depthwise(module) or not is_output:
            inputs[names[module]] = table
        elif table.numel() == module.out_channels:
            outputs[names[module]] = table
        else:
            return None
    return ChannelGroup(width, outputs, inputs) if outputs else None
