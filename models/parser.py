"""Builds the rows of a model spec into modules. It names no layer: sizes come from running each one."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from models import layers  # noqa: F401  (registers the shipped layers)
from models.heads import anchor, voting  # noqa: F401  (registers the shipped heads)
from models.heads.base import Head
from models.module_settings import apply_module_settings
from models.plugins import register_contiguous_inputs
from models.registry import LAYERS
from models.spec import LayerSpec, ModelSpec
from utils.core.errors import SkyoloError, get_first_line

PROBE_SIZE = 128
MAX_WIDTH = 16_384
MAX_BLOCKS = 2_000
MAX_PARAMETERS = 500_000_000
MAX_PROBE_VALUES = 1 << 24


@dataclass(frozen=True)
class BuiltLayer:
    """One row of a model: its module, and the stride (in pixels) and channel count of its output."""

    module: nn.Module
    source: int | list[int]
    """Absolute row indices; -1 is the image."""
    repeats: int
    stride: int
    channels: int


def build_layers(spec: ModelSpec, origin: object) -> list[BuiltLayer]:
    """Build and run each row of `spec`. Errors name `origin` and the row."""
    if sum(_count_repeats(row, spec) for row in spec.rows) > MAX_BLOCKS:
        raise SkyoloError(f"{origin}: its rows and repeats add up to more than the limit of {MAX_BLOCKS:,} blocks.")
    outputs: dict[int, Any] = {-1: torch.zeros(1, spec.ch, PROBE_SIZE, PROBE_SIZE)}
    built_layers: list[BuiltLayer] = []
    parameter_count = 0
    for index, row in enumerate(spec.rows):
        input_description = ""
        try:
            source = _resolve_source(row.source, index)
            inputs = outputs[source] if isinstance(source, int) else [outputs[each] for each in source]
            input_description = _describe_inputs(inputs)
            with _limit_parameters(MAX_PARAMETERS - parameter_count):
                module = _build_module(row, spec, inputs)
            with _limit_parameters(MAX_PARAMETERS - parameter_count):
                module = apply_module_settings(module, f"model.{index}", spec.module_settings).eval()
            register_contiguous_inputs(module)
            parameter_count += sum(tensor.numel() for tensor in module.parameters())
            with torch.no_grad():
                outputs[index] = module(inputs)
            stride, channels = _measure_output(module, outputs[index])
            built_layers.append(BuiltLayer(module.train(), source, _count_repeats(row, spec), stride, channels))
        except SkyoloError as error:
            raise SkyoloError(f"{origin}, row {index} ({row.layer}): {error}") from error
        except Exception as error:  # a layer may reject its arguments or inputs in any way
            raise SkyoloError(
                f"{origin}, row {index} ({row.layer}): cannot take the arguments {row.arguments} "
                f"with {input_description}: {get_first_line(error)}"
            ) from error
    return built_layers


def _measure_output(module: nn.Module, output: Tensor | list[Tensor]) -> tuple[int, int]:
    """Return the stride and channel count of `module`, from its `output` for the probe image."""
    first_output = output if isinstance(output, Tensor) else output[0]
    if first_output.numel() > MAX_PROBE_VALUES:
        raise SkyoloError(f"its output is past the limit of {MAX_PROBE_VALUES // PROBE_SIZE**2} values a pixel.")
    if isinstance(module, Head):  # its raw output may have any layout
        return max(module.strides), module.channel_count
    return _compute_stride(first_output), first_output.shape[1]


@contextmanager
def _limit_parameters(remaining_count: int) -> Iterator[None]:
    """Refuse a parameter as it is registered, which is before its initialization touches any memory."""
    thread_id = threading.get_ident()

    def count_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal remaining_count
        # The hook is global, and must not count the modules that the caller builds in other threads.
        if threading.get_ident() == thread_id and (remaining_count := remaining_count - parameter.numel()) < 0:
            raise SkyoloError(f"the model is past the limit of {MAX_PARAMETERS:,} parameters.")

    with nn.modules.module.register_module_parameter_registration_hook(count_parameter):
        try:
            yield
        except RuntimeError as error:  # a parameter is allocated before it is registered
            raise SkyoloError(
                f"cannot create its parameters, whose limit is {MAX_PARAMETERS:,}: {get_first_line(error)}"
            ) from error


def _resolve_source(source: int | list[int], index: int) -> Any:
    if isinstance(source, list):
        return [_resolve_source(each, index) for each in source]
    source_index = index + source if source < 0 else source
    if not -1 <= source_index < index:
        raise SkyoloError(f"its source {source} is not an earlier row.")
    return source_index


def _count_repeats(row: LayerSpec, spec: ModelSpec) -> int:
    return max(round(row.repeats * spec.depth_multiple), 1) if row.repeats > 1 else 1


def _compute_stride(features: Tensor) -> int:
    return max(round(PROBE_SIZE / features.shape[2]), 1)


def _describe_inputs(inputs: Tensor | list[Tensor]) -> str:
    maps = inputs if isinstance(inputs, list) else [inputs]
    return "input of " + " and ".join(f"{x.shape[1]} channels at stride {_compute_stride(x)}" for x in maps)


def _build_module(row: LayerSpec, spec: ModelSpec, inputs: Tensor | list[Tensor]) -> nn.Module:
    def scale_width(width: int) -> int:
        return math.ceil(width * spec.width_multiple / spec.channel_multiple) * spec.channel_multiple

    layer_type, repeats = LAYERS[row.layer], _count_repeats(row, spec)
    if spec.anchors is None and "anchors" in row.arguments:
        raise SkyoloError("it takes anchors, but the model has no anchors: key. Add one, such as 'anchors: 3'.")
    symbols = {"None": None, "nc": spec.nc, "anchors": spec.anchors}
    arguments: list[Any] = [symbols.get(value, value) if isinstance(value, str) else value for value in row.arguments]
    if any(isinstance(value, int | float) and abs(value) > MAX_WIDTH for value in row.arguments):
        raise SkyoloError(f"widths and other arguments are limited to {MAX_WIDTH:,}.")
    maps = inputs if isinstance(inputs, list) else [inputs]
    c_in = [x.shape[1] for x in maps] if isinstance(inputs, list) else inputs.shape[1]
    if layer_type.has_width:
        if not arguments or not isinstance(arguments[0], int) or arguments[0] < 1:
            raise SkyoloError("its first argument must be the number of output channels.")
        if arguments[0] != spec.unscaled_width:
            arguments[0] = scale_width(arguments[0])
    supplied_values = {
        "repeats": repeats,
        "strides": [_compute_stride(x) for x in maps],
        "scale_width": scale_width,
        "box_type": spec.box_type or "horizontal",
    }
    keywords = {name: supplied_values[name] for name in layer_type.takes}
    first_module = layer_type.build(c_in, *arguments, **keywords)
    if isinstance(first_module, Head) and first_module.box_type != supplied_values["box_type"]:
        raise SkyoloError(
            f"this head predicts {first_module.box_type} boxes, but box_type is {supplied_values['box_type']}. "
            "Use a head such as Detect, or register yours with takes=('box_type',) and pass that on to Head."
        )
    if "repeats" in layer_type.takes or repeats == 1:
        return first_module
    c_next = arguments[0] if layer_type.has_width else c_in
    other_modules = [layer_type.build(c_next, *arguments, **keywords) for _ in range(repeats - 1)]
    return nn.Sequential(first_module, *other_modules)
