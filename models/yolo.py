"""The detector network that a model spec describes."""

from collections.abc import Callable, Mapping
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from models.heads.base import Head
from models.layers.conv import ModelActivation, build_activation
from models.parser import PROBE_SIZE, build_layers
from models.plugins import restore_contiguous_weights
from models.pruned_widths import narrow_modules
from models.spec import ModelSpec
from utils.core.errors import SkyoloError, format_list


class DetectionModel(nn.Module):
    """Maps (batch, channels, height, width) images in 0-1 to the head's raw output. `stride` must divide their size.

    Args:
        spec: The architecture.
        origin: The file that errors name.
    """

    def __init__(self, spec: ModelSpec, origin: object = "model") -> None:
        super().__init__()
        layers = build_layers(spec, origin)
        head = layers[-1].module
        if not isinstance(head, Head) or head.nc != spec.nc:
            raise SkyoloError(
                f"{origin}: the last row must be a head, such as [[17, 20, 23], 1, Detect, [nc, anchors]]."
            )
        self.spec = spec
        self.model = nn.ModuleList(layer.module for layer in layers)
        if unknown := spec.module_settings.keys() - dict(self.named_modules()):
            raise SkyoloError(f"{origin}: module_settings: the model has no module {format_list(sorted(unknown))}.")
        self.sources = [layer.source for layer in layers]
        self.shapes = [(layer.repeats, layer.channels, layer.stride) for layer in layers]
        self.stride = max(layer.stride for layer in layers)
        self._last_used_outputs = _list_last_used_outputs(self.sources)
        activation = spec.activation or "SiLU"
        try:
            replace_modules(
                self, lambda module: build_activation(activation) if isinstance(module, ModelActivation) else None
            )
        except SkyoloError as error:
            raise SkyoloError(f"{origin}: {error}") from error
        if spec.pruned_widths:
            self._apply_pruned_widths(origin)

    @torch.no_grad()
    def _apply_pruned_widths(self, origin: object) -> None:
        """Narrow the rows only after all are built, because a layer may derive its structure from its input width."""
        outputs = {-1: torch.zeros(1, self.spec.ch, PROBE_SIZE, PROBE_SIZE)}
        with narrow_modules(self.eval(), self.spec.pruned_widths, origin):
            for row in range(len(self.model)):
                outputs[row] = self.run_row(row, outputs)
        for row, (repeats, _, stride) in enumerate(self.shapes[:-1]):
            if isinstance(outputs[row], Tensor):
                self.shapes[row] = repeats, outputs[row].shape[1], stride
        self.train()

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """As `nn.Module.to`, except that `memory_format` does not apply to plugin modules."""
        super().to(*args, **kwargs)
        if "memory_format" in kwargs:
            restore_contiguous_weights(self.model)
        return self

    @property
    def head(self) -> Head:
        return cast(Head, self.model[-1])

    def list_inputs(self, row: int) -> list[int]:
        """Return the indices of the rows that `row` reads. -1 is the image."""
        source = self.sources[row]
        return source if isinstance(source, list) else [source]

    def run_row(self, row: int, outputs: Mapping[int, Any]) -> Any:
        """Return the output of `row`, given the `outputs` of the rows that it reads."""
        source = self.sources[row]
        return self.model[row](outputs[source] if isinstance(source, int) else [outputs[each] for each in source])

    def extract_features(self, images: Tensor) -> list[Tensor]:
        """Run every row but the head, and return the head's inputs."""
        outputs = {-1: images}
        for index, (module, source) in enumerate(zip(self.model, self.sources, strict=True)):
            inputs: Any = outputs[source] if isinstance(source, int) else [outputs[row] for row in source]
            if index < len(self.sources) - 1:
                outputs[index] = module(inputs)
                for row in self._last_used_outputs[index]:
                    del outputs[row]
        return inputs

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.head(self.extract_features(images))

    def find_class_parameters(self) -> dict[str, int]:
        """Return `Head.find_class_predictors` by parameter name: the index of the first class in a group of outputs."""
        offsets = self.head.find_class_predictors()
        return {
            name: offsets[module]
            for prefix, module in self.named_modules()
            if module in offsets
            for name, _ in module.named_parameters(prefix)
        }


def _list_last_used_outputs(sources: list[int | list[int]]) -> list[list[int]]:
    """Return, for each row, the rows whose output no later row reads, and which can therefore be freed."""
    last_readers: dict[int, int] = {}
    for index, source in enumerate(sources):
        last_readers |= dict.fromkeys(source if isinstance(source, list) else [source], index)
    return [[row for row, reader in last_readers.items() if reader == index] for index in range(len(sources))]


class DecodedModel(nn.Module):
    """A network with YOLOv5's inference output: (batch, boxes, 5 + classes)."""

    def __init__(self, network: DetectionModel) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return self.network.head.decode(self.network(images))


def replace_modules(root: nn.Module, get_replacement: Callable[[nn.Module], nn.Module | None]) -> None:
    """Replace each descendant of `root` by what `get_replacement` returns. For None, keep it and recurse into it."""
    for name, child in list(root.named_children()):
        replacement = get_replacement(child)
        if replacement is None:
            replace_modules(child, get_replacement)
        else:
            setattr(root, name, replacement.train(child.training))
