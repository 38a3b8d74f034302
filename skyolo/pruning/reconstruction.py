"""Refitting a pruned network by least squares, so that each convolution reproduces its former output.

Removed channels are largely predictable from those that remain (He et al. 2017). The convolutions are fitted in the
order in which they run, on the pruned network's own features, so each also corrects the errors before it.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.layers.conv import Conv
from models.yolo import DetectionModel

MAX_SAMPLE_COUNT = 16_384  # output pixels for each convolution
RIDGE = 0.1  # of an input's mean variance, if there were as many inputs as samples


@torch.no_grad()
def refit_convolutions(
    pruned: DetectionModel, original: DetectionModel, kept_outputs: Mapping[str, Tensor], images: Tensor
) -> None:
    """Fit the dense convolutions of `pruned` to those of `original` on `images`. Both must be in evaluation mode.

    `kept_outputs` has, by module name, the indices that each narrowed convolution's outputs have in `original`.
    """
    generator = torch.Generator().manual_seed(0)
    norms = {unit.conv: unit.bn for unit in pruned.modules() if isinstance(unit, Conv)}
    names = {
        module: name for model in (pruned, original) for name, module in model.named_modules() if _is_dense(module)
    }
    samples: dict[str, tuple[Tensor, Tensor]] = {}

    def record_output(conv: nn.Module, inputs: object, output: Tensor) -> None:
        mask = torch.ones_like(output[:, 0], dtype=torch.bool, device="cpu")
        sampled_indices = torch.randperm(mask.numel(), generator=generator)[:MAX_SAMPLE_COUNT]
        positions = mask.nonzero()[sampled_indices].to(output.device)
        values = output.permute(0, 2, 3, 1)[positions.unbind(1)]
        samples[names[conv]] = positions, values[:, kept_outputs.get(names[conv], slice(None))]

    def fit_before_running(conv: Any, inputs: tuple[Tensor, ...]) -> None:
        if sample := samples.pop(names[conv], None):
            _fit_convolution(conv, norms.get(conv), _gather_patches(conv, inputs[0], sample[0]), sample[1])

    with ExitStack() as stack:
        for conv in filter(_is_dense, original.modules()):
            stack.enter_context(conv.register_forward_hook(record_output))
        for conv in filter(_is_dense, pruned.modules()):
            stack.enter_context(conv.register_forward_pre_hook(fit_before_running))
        original(images)
        pruned(images)


def _is_dense(module: nn.Module) -> bool:
    return type(module) is nn.Conv2d and module.groups == 1 and not isinstance(module.padding, str)


def _gather_patches(conv: Any, inputs: Tensor, positions: Tensor) -> Tensor:
    """Return the (n, channels x taps) inputs of `conv` for (n, image row column) output `positions`."""
    padded = F.pad(inputs.permute(0, 2, 3, 1), (0, 0, *[conv.padding[1]] * 2, *[conv.padding[0]] * 2))
    images, rows, columns = positions[:, :, None, None].unbind(1)
    row_taps, column_taps = (torch.arange(conv.kernel_size[i], device=inputs.device) * conv.dilation[i] for i in (0, 1))
    patches = padded[images, rows * conv.stride[0] + row_taps[:, None], columns * conv.stride[1] + column_taps]
    return patches.permute(0, 3, 1, 2).flatten(1)


def _fit_convolution(conv: Any, norm: Any, patches: Tensor, expected: Tensor) -> None:
    """Move `conv` towards mapping `patches` to `expected`. Its bias, or its batch `norm` if any, takes the offset."""
    weight = conv.weight.flatten(1)
    has_offset = norm is not None or conv.bias is not None
    inputs = patches - patches.mean(0) if has_offset else patches
    gram, products = (inputs.T @ inputs).cpu().double(), (inputs.T @ (expected - patches @ weight.T)).cpu().double()
    ridge = RIDGE * gram.diagonal().mean() * len(gram) / len(patches) + 1e-6 * (gram.diagonal().max() + 1)
    weight = weight + torch.linalg.solve(gram + ridge * torch.eye(len(gram)), products).T.float().to(weight.device)
    conv.weight.copy_(weight.reshape(conv.weight.shape))
    actual = patches @ weight.T
    offset = expected.mean(0) - actual.mean(0)
    if conv.bias is not None:
        conv.bias.copy_(offset)
    elif norm is not None:
        # The fit has less variance than its target. Without this, batch statistics would amplify it in training.
        ratio = (actual.var(0, correction=0) + norm.eps) / (expected.var(0, correction=0) + norm.eps)
        norm.running_mean -= offset
        norm.running_var.copy_(((norm.running_var + norm.eps) * ratio - norm.eps).clamp(min=0))
        norm.weight *= ratio.sqrt()
