"""Keeps users' own layers in PyTorch's default memory format, while the rest of the network runs channels-last.

Code such as `x.view(b * g, -1, h, w)` needs contiguous tensors. A convolution's output is channels-last if its input
or its weight is, so a plugin module needs both in the default format.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from models import heads, layers

BUILT_IN_PACKAGES = ("torch.", f"{layers.__name__}.", f"{heads.__name__}.")


def is_built_in_class(cls: type) -> bool:
    """Whether `cls` is PyTorch's or one of skyolo's layers or heads."""
    return cls.__module__.startswith(BUILT_IN_PACKAGES)


def is_plugin_module(module: nn.Module) -> bool:
    """Whether `module` runs code that is neither PyTorch's nor skyolo's. A subclass with only `__init__` does not."""
    return any(
        callable(member) and name != "__init__"
        for cls in type(module).__mro__[:-1]
        if not is_built_in_class(cls)
        for name, member in vars(cls).items()
    )


def find_plugin_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost plugin modules in `module`, which may be itself."""
    if is_plugin_module(module):
        yield module
    else:
        for child in module.children():
            yield from find_plugin_modules(child)


def register_contiguous_inputs(root: nn.Module) -> None:
    """Make the tensor arguments of each plugin module in `root` contiguous, on every call."""
    for module in find_plugin_modules(root):
        module.register_forward_pre_hook(_make_inputs_contiguous)


def _make_inputs_contiguous(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(_make_contiguous(value) for value in inputs)


def _make_contiguous(value: Any) -> Any:
    if isinstance(value, list):  # the inputs of a row with several sources
        return [_make_contiguous(item) for item in value]
    return value.contiguous() if isinstance(value, Tensor) else value


def restore_contiguous_weights(root: nn.Module) -> None:
    """Undo `.to(memory_format=torch.channels_last)` for each plugin module in `root`."""
    for module in find_plugin_modules(root):
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.ndim == 4:  # not .contiguous(), which leaves a 1x1 kernel's channels-last strides as they are
                tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
