"""Narrows a built model to its spec's `pruned_widths`. Only output widths are stored: running it gives the inputs'."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from utils.core.errors import SkyoloError, get_first_line

Convolution = nn.Conv2d | nn.ConvTranspose2d


def is_depthwise(conv: Convolution) -> bool:
    """Whether each output channel of `conv` reads only the input channel of the same index."""
    return 1 < conv.groups == conv.in_channels == conv.out_channels


def select_channels(module: Convolution | nn.BatchNorm2d, inputs: Tensor | None, outputs: Tensor | None) -> None:
    """Keep only the channels with the indices `inputs` and `outputs`, where None is all.

    A batch norm and a depthwise convolution have one set of channels, which `inputs` selects.
    """
    if isinstance(module, nn.BatchNorm2d) or is_depthwise(module):
        if inputs is None:
            return
        for name in ("weight", "bias", "running_mean", "running_var"):
            _select_values(module, name, 0, inputs)
        if isinstance(module, nn.BatchNorm2d):
            module.num_features = len(inputs)
        else:
            module.in_channels = module.out_channels = module.groups = len(inputs)
        return
    if inputs is not None:
        _select_values(module, "weight", 0 if module.transposed else 1, inputs)
        module.in_channels = len(inputs)
    if outputs is not None:
        _select_values(module, "weight", 1 if module.transposed else 0, outputs)
        _select_values(module, "bias", 0, outputs)
        module.out_channels = len(outputs)


def _select_values(module: nn.Module, name: str, axis: int, indices: Tensor) -> None:
    if (tensor := getattr(module, name, None)) is not None:
        values = tensor.detach().index_select(axis, indices.to(tensor.device))
        setattr(module, name, nn.Parameter(values) if isinstance(tensor, nn.Parameter) else values)


@contextmanager
def narrow_modules(root: nn.Module, widths: Mapping[str, int], origin: object) -> Iterator[None]:
    """Give the convolutions of `root` their output `widths`. The block must run `root`, which narrows each input."""
    modules = dict(root.named_modules())
    for name, width in widths.items():
        conv = modules.get(name)
        if not isinstance(conv, Convolution) or conv.groups > 1 or width > conv.out_channels:
            raise SkyoloError(f"{origin}: pruned_widths: {name} is no dense convolution of at least {width} channels.")
        select_channels(conv, None, torch.arange(width))
    with ExitStack() as stack:
        for module in modules.values():
            if isinstance(module, Convolution | nn.BatchNorm2d):
                stack.enter_context(module.register_forward_pre_hook(_narrow_input))
        try:
            yield
        except (RuntimeError, IndexError) as error:
            raise SkyoloError(f"{origin}: its pruned_widths do not fit together: {get_first_line(error)}") from error


def _narrow_input(module: Convolution | nn.BatchNorm2d, inputs: tuple[Tensor, ...]) -> None:
    width = inputs[0].shape[1]
    if width != (module.num_features if isinstance(module, nn.BatchNorm2d) else module.in_channels):
        select_channels(module, torch.arange(width), None)
