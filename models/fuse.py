"""Folding batch norms into the convolutions that feed them."""

import copy
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.utils.fusion import fuse_conv_bn_weights

from models.layers.grouped import InterleavedConv2d
from models.layers.upsample import CARAFE
from models.yolo import DetectionModel, replace_modules


def fuse_model(network: DetectionModel) -> DetectionModel:
    """Return an evaluation copy with every batch norm folded that can be, in users' own layers too."""
    with torch.inference_mode(False):
        network = copy.deepcopy(network).eval().requires_grad_()
        pairs = _find_foldable_pairs(network)
        network.requires_grad_(False)
        for norm, conv in pairs.items():
            transposed = isinstance(conv, nn.ConvTranspose2d)
            conv.weight, conv.bias = fuse_conv_bn_weights(
                conv.weight,
                conv.bias,
                norm.running_mean,
                norm.running_var,
                norm.eps,
                norm.weight,
                norm.bias,
                transposed,
            )
        replace_modules(network, lambda module: nn.Identity() if module in pairs else None)
        for module in list(network.modules()):
            if isinstance(module, CARAFE):
                module.reorder_for_inference()
        return network.requires_grad_(False)


def cast_parameters(network: nn.Module, dtype: torch.dtype) -> None:
    """Convert the parameters of `network` to `dtype`, in place.

    Buffers keep their dtype: box decoding needs the anchors in fp32. So do the batch norms that were not folded, whose
    parameters must match their statistics.
    """
    for module in network.modules():
        if not isinstance(module, nn.modules.batchnorm._BatchNorm):
            for parameter in module.parameters(recurse=False):
                parameter.data = parameter.data.to(dtype)


def _find_foldable_pairs(network: DetectionModel) -> dict[Any, Any]:
    """Return each batch norm that alone reads a convolution's output, with that convolution.

    Attribute names do not show how a layer connects its children, so this follows the autograd graph of one pass.
    """
    call_counts: Counter[nn.Module] = Counter()
    convs_by_node: dict[object, Any] = {}
    input_nodes: dict[nn.Module, object] = {}

    def record_call(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        call_counts[module] += 1
        if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm):
            input_nodes[module] = inputs[0].grad_fn
        else:
            convs_by_node[output.grad_fn] = module

    hooks = [module.register_forward_hook(record_call) for module in network.modules() if _is_foldable(module)]
    size = 2 * network.stride
    images = next(network.parameters()).new_zeros(1, network.spec.ch, size, size)
    with torch.enable_grad():
        outputs = network(images.requires_grad_())
    for hook in hooks:
        hook.remove()
    reader_counts = _count_readers(outputs)
    return {
        norm: convs_by_node[node]
        for norm, node in input_nodes.items()
        if node in convs_by_node
        and reader_counts[node] == call_counts[norm] == call_counts[convs_by_node[node]] == 1
        and reader_counts[get_gradient_edge(convs_by_node[node].weight).node] == 1  # folding changes the weight
    }


def _is_foldable(module: nn.Module) -> bool:
    if type(module) in (nn.BatchNorm2d, nn.SyncBatchNorm):
        return bool(module.track_running_stats)
    return type(module) in (nn.Conv2d, InterleavedConv2d) or (type(module) is nn.ConvTranspose2d and module.groups == 1)


def _count_readers(outputs: list[Tensor]) -> Counter[object]:
    reader_counts: Counter[object] = Counter()
    pending: list[Any] = [output.grad_fn for output in outputs]
    while pending:
        node = pending.pop()
        reader_counts[node] += 1
        if node is not None and reader_counts[node] == 1:
            pending.extend(parent for parent, _ in node.next_functions)
    return reader_counts
