"""Applies a spec's `module_settings`: the settings of single modules that differ from what their rows build."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from models.layers.conv import build_activation
from models.layers.csp import Bottleneck
from models.layers.experimental import CrossConv
from models.spec import ModuleSettings
from utils.core.errors import SkyoloError, format_list

SETTING_NAMES: dict[type[nn.Module], tuple[str, ...]] = {
    nn.Conv2d: ("kernel_size", "stride", "padding", "dilation", "groups", "bias", "padding_mode"),
    nn.BatchNorm2d: ("eps",),
    nn.GroupNorm: ("eps",),
    nn.LayerNorm: ("eps",),
    nn.MaxPool2d: ("kernel_size", "stride", "padding", "dilation", "ceil_mode"),
    nn.Upsample: ("scale_factor", "mode", "align_corners"),
    Bottleneck: ("residual",),
    CrossConv: ("residual",),
}


def apply_module_settings(module: nn.Module, path: str, settings: Mapping[str, ModuleSettings]) -> nn.Module:
    """Return `module`, whose state_dict prefix is `path`, with `settings` applied to it and to its descendants."""
    for name, child in list(module.named_children()):
        setattr(module, name, apply_module_settings(child, f"{path}.{name}", settings))
    return _configure_module(module, path, settings[path].model_dump()) if path in settings else module


def _configure_module(module: nn.Module, path: str, values: dict[str, Any]) -> nn.Module:
    if "activation" in values:
        return build_activation(values["activation"])
    names = SETTING_NAMES.get(type(module), ())
    if unknown := [name for name in values if name not in names]:
        raise SkyoloError(f"module_settings: {path} is a {type(module).__name__}, which has no {format_list(unknown)}.")
    if type(module) is nn.Conv2d:  # its settings decide the shapes of its parameters
        current: dict[str, Any] = {name: getattr(module, name) for name in names} | {"bias": module.bias is not None}
        return nn.Conv2d(module.in_channels, module.out_channels, **current | values)
    for name, value in values.items():
        setattr(module, name, value)
    return module
