"""Compares the modules that a YOLOv5 checkpoint pickles with those that its YAML builds here.

People change YOLOv5's source as often as its YAMLs, so the pickled modules decide. A setting that differs is adopted
if `module_settings` can express it. Any other difference is refused, by the module's name.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from models.checkpoints.stand_ins import StandIn
from models.layers.conv import ACTIVATIONS, SPPF, Conv
from models.layers.experimental import Contract, Expand, MixConv2d
from models.module_settings import SETTING_NAMES
from models.plugins import is_built_in_class
from utils.core.errors import SkyoloError

CLASS_ALIASES = {"DWConv": "Conv", "SyncBatchNorm": "BatchNorm2d", "_LinearWithBias": "NonDynamicallyQuantizableLinear"}
PICKLED_ATTRIBUTE_NAMES = {"residual": "add", "axis": "d"}
IGNORED_ATTRIBUTES = ("training", "inplace", "momentum", "dropout", "name", "recompute_scale_factor")
INFERENCE_NO_OPS = ("Identity", "Dropout", "Dropout2d")
# A pickle records neither the channel order of the first two, nor how the third combines its input and output.
UNVERIFIABLE_LAYERS = (Contract, Expand, MixConv2d)

Differences = Iterator[tuple[str, dict[str, Any]]]


def get_children(pickled: StandIn) -> dict[str, StandIn]:
    """Return the direct submodules of `pickled` by name."""
    return {name: child for name, child in pickled.state["_modules"].items() if child is not None}


def describe_activation(module: nn.Module | StandIn) -> str | None:
    """Return the text from which `build_activation` builds `module`, or None if there is none."""
    name, state = type(module).__name__, module.state if isinstance(module, StandIn) else vars(module)
    if name not in ACTIVATIONS or not type(module).__module__.startswith("torch.nn."):
        return None
    if state.get("approximate", "none") != "none":
        return None
    parameter = state.get("negative_slope", state.get("alpha"))
    return name if parameter is None else f"{name}({float(parameter)})"


def find_differences(module: nn.Module, pickled: StandIn, path: str, in_plugin: bool = False) -> Differences:
    """Yield (path, settings) for `module` and each descendant whose pickled counterpart has other settings.

    A plugin's author chooses its classes and children, so inside one only matching modules are compared.
    """
    built_activation, pickled_activation = describe_activation(module), describe_activation(pickled)
    if built_activation and pickled_activation:
        if built_activation != pickled_activation:
            yield path, {"activation": pickled_activation}
        return
    if not is_built_in_class(type(module)):
        in_plugin = True
    elif _is_same_class(module, pickled):
        if settings := _compare_attributes(module, pickled, path):
            yield path, settings
    elif not in_plugin:
        raise _build_error(path, pickled, f"where its YAML builds {type(module).__name__}")
    yield from _compare_children(module, pickled, path, in_plugin)


def _is_same_class(module: nn.Module, pickled: StandIn) -> bool:
    built_name, pickled_name = type(module).__name__, type(pickled).__name__
    if describe_activation(module) and built_name != "Identity":  # a class of the same name, but not PyTorch's
        return False
    return CLASS_ALIASES.get(built_name, built_name) == CLASS_ALIASES.get(pickled_name, pickled_name)


def _compare_attributes(module: nn.Module, pickled: StandIn, path: str) -> dict[str, Any]:
    if isinstance(module, UNVERIFIABLE_LAYERS):
        raise _build_error(path, pickled, "whose computation a checkpoint does not record")
    settings = {}
    for name, value in vars(module).items():
        recorded = pickled.state.get(PICKLED_ATTRIBUTE_NAMES.get(name, name), value)
        if name.startswith("_") or name in IGNORED_ATTRIBUTES or _normalize_value(recorded) == _normalize_value(value):
            continue
        if name not in SETTING_NAMES.get(type(module), ()):
            raise _build_error(path, pickled, f"with {name}={recorded!r}, where its YAML gives {value!r}")
        settings[name] = recorded
    if type(module) is nn.Conv2d:
        has_bias = pickled.state["_parameters"].get("bias") is not None
        if has_bias != (module.bias is not None):
            settings["bias"] = has_bias
    return settings


def _normalize_value(value: object) -> object:
    """PyTorch's layers take 3, (3, 3) and [3, 3] alike."""
    if isinstance(value, list | tuple):
        return value[0] if len(set(value)) == 1 else tuple(value)
    return value


def _compare_children(module: nn.Module, pickled: StandIn, path: str, in_plugin: bool) -> Differences:
    built_children, pickled_children = dict(module.named_children()), get_children(pickled)
    if type(module) is SPPF and type(pickled_children.get("m")).__name__ == "MaxPool2d":
        pool = pickled_children.pop("m")  # YOLOv5 calls one pool three times
        for name, built_pool in built_children.pop("m").named_children():
            yield from find_differences(built_pool, pool, f"{path}.m.{name}", in_plugin)
    for name, child in built_children.items():
        if name in pickled_children:
            yield from find_differences(child, pickled_children.pop(name), f"{path}.{name}", in_plugin)
        elif not in_plugin and type(child) is not nn.Identity:
            raise _build_error(path, pickled, f"without the {type(child).__name__} '{name}' that its YAML builds")
    for name, extra in pickled_children.items():
        if not in_plugin and type(extra).__name__ not in INFERENCE_NO_OPS:
            raise _build_error(f"{path}.{name}", extra, "which its YAML does not build")


def restore_batch_norms(module: nn.Module, pickled: StandIn) -> None:
    """In each pickled Conv that YOLOv5 has fused, move the convolution's bias into a batch norm that only adds it."""
    children = get_children(pickled)
    if isinstance(module, Conv) and "bn" not in children and "conv" in children:
        parameters = children["conv"].state["_parameters"]
        if (bias := parameters.get("bias")) is not None:
            parameters["bias"] = None
            tensors = module.bn.state_dict() | {
                "bias": bias,
                "running_mean": torch.zeros(len(bias)),
                "running_var": torch.full((len(bias),), 1 - module.bn.eps),
                "weight": torch.ones(len(bias)),
            }
            norm = pickled.state["_modules"]["bn"] = type("BatchNorm2d", (StandIn,), {})()
            norm.state = {"_parameters": {}, "_buffers": tensors, "_modules": {}}
    for name, child in module.named_children():
        if name in children:
            restore_batch_norms(child, children[name])


def _build_error(path: str, pickled: StandIn, difference: str) -> SkyoloError:
    return SkyoloError(f"{path} is a {type(pickled).__module__}.{type(pickled).__name__}, {difference}.")
