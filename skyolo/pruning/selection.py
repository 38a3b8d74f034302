"""Choosing the channels to remove: those whose loss increase is smallest for the time that they save."""

import copy
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from models.losses.base import Criterion
from models.pruned_widths import Convolution, is_depthwise, select_channels
from models.yolo import DetectionModel
from skyolo.pruning.groups import ChannelGroup
from skyolo.training.loader import Batch
from utils.core.errors import SkyoloError

CHANNEL_MULTIPLE = 8  # one AVX2 register of float32, and one row of a tensor core's tile
WIDE_CHANNEL_MULTIPLE, MIN_WIDE_WIDTH = 16, 128  # one AVX-512 register
FLOPS_PER_VALUE = 60  # writing and activating one output value takes about as long as this many operations


@dataclass
class ConvCost:
    """One convolution's work for an image, which is proportional to each of its two widths."""

    flops: float
    value_count: float
    in_channels: int
    out_channels: int
    is_depthwise: bool

    def remove_channels(self, input_count: int, output_count: int) -> "ConvCost":
        """Return the cost with that many fewer input and output channels."""
        input_fraction = 1 - input_count / self.in_channels
        if self.is_depthwise:
            output_count = input_count
        output_fraction = 1 - output_count / self.out_channels
        flops = self.flops * input_fraction * (1 if self.is_depthwise else output_fraction)
        widths = self.in_channels - input_count, self.out_channels - output_count
        return ConvCost(flops, self.value_count * output_fraction, *widths, self.is_depthwise)


def measure_importances(
    network: DetectionModel, criterion: Criterion, groups: Sequence[ChannelGroup], batches: Iterable[Batch]
) -> list[Tensor]:
    """Return each group's (width,) estimates of the loss increase without each channel.

    That is the Fisher information of a gate on the channel wherever it is read (Liu et al. 2021, Group Fisher Pruning).
    Batch statistics are used, so a channel that is nearly constant counts for nothing.
    """
    network = copy.deepcopy(network).train().requires_grad_()
    readers = {name: network.get_submodule(name) for group in groups for name in group.inputs}
    readers = {name: conv for name, conv in readers.items() if isinstance(conv, Convolution) and conv.groups == 1}
    gates: dict[nn.Module, Tensor] = {}

    def apply_gates(conv: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        gates[conv] = inputs[0].new_ones(*inputs[0].shape[:2], 1, 1).requires_grad_()  # for each image and channel
        return inputs[0] * gates[conv]

    for conv in readers.values():
        conv.register_forward_pre_hook(apply_gates)
    importances = [torch.zeros(group.width) for group in groups]
    for batch in batches:
        loss = torch.stack(list(criterion(network(batch.images), batch.targets).values())).sum()
        gradients = torch.autograd.grad(loss, [gates[conv] for conv in readers.values()], materialize_grads=True)
        by_name = {name: gradient.flatten(1).cpu() for name, gradient in zip(readers, gradients, strict=True)}
        for importance, group in zip(importances, groups, strict=True):
            terms = [by_name[name][:, table].sum(2) for name, table in group.inputs.items() if name in by_name]
            importance += sum(terms, torch.zeros(1, 1)).square().sum(0)
    return importances


def select_removed_channels(
    network: DetectionModel, groups: Sequence[ChannelGroup], importances: Sequence[Tensor], flops_ratio: float
) -> list[Tensor]:
    """Return the channels to remove from each group, so that at most `flops_ratio` of the FLOPs remain."""
    costs = _measure_costs(network)
    total_flops = sum(cost.flops for cost in costs.values())
    orders = [importance.argsort(stable=True) for importance in importances]
    removed_counts = [0] * len(groups)
    while (ratio := sum(cost.flops for cost in costs.values()) / total_flops) > flops_ratio:
        candidates = []
        for index, (group, removed_count) in enumerate(zip(groups, removed_counts, strict=True)):
            multiple = WIDE_CHANNEL_MULTIPLE if group.width >= MIN_WIDE_WIDTH else CHANNEL_MULTIPLE
            width = group.width - removed_count
            count = width % multiple or multiple
            if width - count >= multiple:
                new_costs = _compute_costs_without(costs, group, count)
                saving = sum(_estimate_time(costs[name]) - _estimate_time(cost) for name, cost in new_costs.items())
                increase = importances[index][orders[index][removed_count : removed_count + count]].sum().item()
                # The estimates are for one channel at a time, and are too low for a group that has few left.
                increase *= group.width / (width - count)
                candidates.append((increase / saving, index, count, new_costs))
        if not candidates:
            raise SkyoloError(
                f"--flops-ratio {flops_ratio} is out of reach: with every prunable layer at its minimum width, this "
                f"model keeps {ratio:.3f} of its FLOPs. Give a higher ratio."
            )
        _, index, count, new_costs = min(candidates)
        removed_counts[index] += count
        costs |= new_costs
    return [order[:count] for order, count in zip(orders, removed_counts, strict=True)]


def _estimate_time(cost: ConvCost) -> float:
    return cost.flops + FLOPS_PER_VALUE * cost.value_count


def _compute_costs_without(costs: dict[str, ConvCost], group: ChannelGroup, count: int) -> dict[str, ConvCost]:
    """Return the costs of the convolutions of `group`, without `count` of its channels."""
    return {
        name: costs[name].remove_channels(
            *(count * tables[name].shape[1] if name in tables else 0 for tables in (group.inputs, group.outputs))
        )
        for name in group.inputs | group.outputs
        if name in costs
    }


@torch.no_grad()
def _measure_costs(network: DetectionModel) -> dict[str, ConvCost]:
    """Return each convolution's cost at the size for which FLOPs are quoted."""
    network = copy.deepcopy(network).eval().to("meta")
    names, costs = {module: name for name, module in network.named_modules()}, {}

    def record_cost(conv: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        maps = inputs[0] if conv.transposed else output
        flops = 2 * conv.weight.numel() * maps.numel() / maps.shape[1]
        costs[names[conv]] = ConvCost(flops, output.numel(), conv.in_channels, conv.out_channels, is_depthwise(conv))

    with ExitStack() as stack:
        for module in names:
            if isinstance(module, Convolution):
                stack.enter_context(module.register_forward_hook(record_cost))
        network(torch.zeros(1, network.spec.ch, 640, 640, device="meta"))
    return costs


def remove_channels(
    network: DetectionModel, groups: Sequence[ChannelGroup], removed_channels: Sequence[Tensor]
) -> tuple[DetectionModel, dict[str, Tensor]]:
    """Return a copy of `network` without `removed_channels`, and the kept outputs of each narrowed convolution."""
    removed_inputs: dict[str, set[int]] = {}
    removed_outputs: dict[str, set[int]] = {}
    for group, channels in zip(groups, removed_channels, strict=True):
        for tables, removed in ((group.inputs, removed_inputs), (group.outputs, removed_outputs)):
            for name, table in tables.items() if len(channels) else ():
                removed.setdefault(name, set()).update(table[channels].flatten().tolist())

    def list_kept(width: int, removed: set[int] | None) -> Tensor | None:
        return torch.tensor([index for index in range(width) if index not in removed]) if removed else None

    narrowed, kept_outputs = copy.deepcopy(network).cpu(), {}
    for name in removed_inputs | removed_outputs:
        module: Any = narrowed.get_submodule(name)
        is_norm = isinstance(module, nn.BatchNorm2d)
        inputs = list_kept(module.num_features if is_norm else module.in_channels, removed_inputs.get(name))
        outputs = None if is_norm else list_kept(module.out_channels, removed_outputs.get(name))
        select_channels(module, inputs, outputs)
        if outputs is not None:
            kept_outputs[name] = outputs
    widths = network.spec.pruned_widths | {name: len(outputs) for name, outputs in kept_outputs.items()}
    pruned = DetectionModel(network.spec.with_values(pruned_widths=widths))
    pruned.load_state_dict(narrowed.state_dict())
    return pruned, kept_outputs
