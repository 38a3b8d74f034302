"""Starting a network from the weights of a similar one. Class outputs are matched by name."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass

from torch import Tensor, nn

from models.checkpoints.alignment import RowMap, align_rows
from models.checkpoints.checkpoint import Checkpoint
from models.heads.base import Head
from models.yolo import DetectionModel
from utils.core.errors import SkyoloError, format_list
from utils.datasets.config import normalize_class_name

MIN_TRANSFERRED_FRACTION = 0.05
MAX_SINGLE_CLASS_BIAS = 4.0

ClassMap = Mapping[int, int]
"""From a class id of the network to the class id of the source weights whose outputs it takes."""


@dataclass(frozen=True)
class Transfer:
    """What `copy_weights` copied."""

    origin: str
    parameter_fraction: float
    new_rows: list[int]
    """The rows that still hold randomly initialized parameters."""
    class_map: ClassMap
    """Empty if the two heads are incompatible."""
    has_box_outputs: bool
    """Whether the head's box and objectness outputs were copied."""
    has_predictors: bool
    """Whether the source has a counterpart of each of the head's class predictors."""
    row_map: RowMap
    copied_names: Set[str]
    """The state_dict keys of the tensors that were copied, in whole or for some classes."""

    def format_summary(self) -> str:
        """Return a sentence for the log."""
        remainder = f"; rows {format_list(self.new_rows, 30)} have new parts" if self.new_rows else ""
        return f"Transferred {self.parameter_fraction:.1%} of the parameters from {self.origin}{remainder}."


def match_classes(
    source_names: Sequence[str], names: Sequence[str], get_class_id: Callable[[str], int | None] = lambda _: None
) -> ClassMap:
    """Match each of `names` to one of `source_names`: by normalized name, else by `get_class_id`, the aliases.

    Two lists of equal length with no name in common are matched by index if either has only placeholder names.
    """
    identity = {class_id: class_id for class_id in range(len(names))}
    if tuple(source_names) == tuple(names):  # a list may hold the same name twice
        return identity
    class_map = {}
    # In reverse, so that the first of several candidates wins.
    source_classes = list(enumerate(source_names))[::-1]
    for source_id, name in source_classes:
        if (class_id := get_class_id(name)) in identity:
            class_map[class_id] = source_id
    for get_key in (normalize_class_name, str):  # an exact spelling takes precedence
        source_ids = {get_key(name): source_id for source_id, name in source_classes}
        class_map |= {i: source_ids[get_key(name)] for i, name in enumerate(names) if get_key(name) in source_ids}
    if not class_map and len(source_names) == len(names) and any(map(_are_placeholders, (source_names, names))):
        return identity
    return dict(sorted(class_map.items()))


def _are_placeholders(names: Sequence[str]) -> bool:
    """Whether the names say nothing about the classes: there is only one, or each is its own index."""
    return len(names) == 1 or all(normalize_class_name(name) in (str(i), f"class{i}") for i, name in enumerate(names))


def shares_classes(class_map: ClassMap, source_class_count: int, class_count: int) -> bool:
    """Whether the two tasks overlap: most classes of the shorter list are matched."""
    return 2 * len(class_map) > min(source_class_count, class_count)


def transfer_weights(source: Checkpoint, network: DetectionModel, keep_anchors: bool) -> str:
    """`copy_weights` for a network without class names: equal class counts are matched by index. Returns a log line."""
    class_map = {class_id: class_id for class_id in range(source.spec.nc)} if source.spec.nc == network.head.nc else {}
    return copy_weights(source, network, keep_anchors, class_map).format_summary()


def copy_weights(
    source: Checkpoint, network: DetectionModel, keep_priors: bool, class_map: ClassMap, inherit_boxes: bool = False
) -> Transfer:
    """Copy the tensors whose name and shape match in corresponding rows, and the class outputs that `class_map` pairs.

    Box and objectness outputs that share a tensor with class outputs are copied if the class counts are equal, as in
    YOLOv5, if most classes are matched, or with `inherit_boxes`. The head's priors are copied if `keep_priors`.
    """
    parameters, head = dict(network.named_parameters()), network.head
    head_prefix = f"model.{len(network.model) - 1}."
    class_offsets = network.find_class_parameters()
    excluded_priors = [] if keep_priors else [head_prefix + name for name in head.prior_names]
    row_map, weights = _renumber_weights(source, network)
    tensors = _find_matching_tensors(weights, network, {*class_offsets, *excluded_priors})
    copied_counts = {name: tensors[name].numel() for name in parameters if name in tensors}
    total_count = sum(parameter.numel() for parameter in parameters.values())
    if next(iter(parameters)) not in tensors and sum(copied_counts.values()) < MIN_TRANSFERRED_FRACTION * total_count:
        raise SkyoloError(
            f"{source.origin}: almost none of its weights fit this model (its width is {source.spec.width_multiple}, "
            f"the model's {network.spec.width_multiple}). Give weights of the same width, or --weights '' for none."
        )
    network.load_state_dict(tensors, strict=False)

    copies_boxes = inherit_boxes or source.spec.nc == head.nc or shares_classes(class_map, source.spec.nc, head.nc)
    for name, offset in class_offsets.items():
        target = parameters[name].detach().unflatten(0, (-1, offset + head.nc))
        group_count, source_tensor = len(target), weights.get(name)
        expected_shape = (group_count * (offset + source.spec.nc), *target.shape[2:])
        if source_tensor is not None and source_tensor.shape == expected_shape:
            source_groups = source_tensor.unflatten(0, (group_count, -1))
            copied_counts[name] = _copy_outputs(target, source_groups, offset, class_map, copies_boxes)

    incomplete_names = [name for name, values in parameters.items() if copied_counts.get(name, 0) < values.numel()]
    if class_offsets:
        is_compatible = copied_counts.keys() >= class_offsets.keys()
    else:  # the head does not declare its class outputs, so they are valid only if it is copied for the same classes
        has_same_classes = source.spec.nc == head.nc and all(class_map.get(i) == i for i in range(head.nc))
        is_compatible = has_same_classes and not any(name.startswith(head_prefix) for name in incomplete_names)
    has_separate_box_outputs = not any(class_offsets.values())
    return Transfer(
        origin=source.origin,
        parameter_fraction=sum(copied_counts.values()) / total_count,
        new_rows=sorted({int(name.split(".")[1]) for name in incomplete_names}),
        class_map=class_map if is_compatible or copied_counts.keys() & class_offsets.keys() else {},
        has_box_outputs=is_compatible and (copies_boxes or has_separate_box_outputs),
        has_predictors=is_compatible,
        row_map=row_map,
        copied_names={*tensors, *copied_counts},
    )


def build_model_for_channels(source: Checkpoint, channel_count: int) -> DetectionModel:
    """Return the model of `source`, with its first convolution adapted if the images have another `channel_count`."""
    if channel_count == source.spec.ch or source.refusal:
        return source.build_model()
    network = DetectionModel(source.spec.with_values(ch=channel_count), source.origin)
    transfer_weights(source, network, keep_anchors=True)
    return network.eval()


def _renumber_weights(source: Checkpoint, network: DetectionModel) -> tuple[RowMap, dict[str, Tensor]]:
    """Return the corresponding rows, and the source's tensors under the row and level numbers of `network`."""
    head, head_row = network.head, len(network.model) - 1
    row_map: RowMap = {row: row for row in range(head_row + 1)}
    source_strides = head.strides
    if source.spec.rows != network.spec.rows:
        with suppress(SkyoloError):  # the source's layers may be unknown here; then its rows keep their numbers
            source_model = source.build_model()
            row_map, source_strides = align_rows(source_model, network), source_model.head.strides
    tensors_by_row: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in source.weights.items():
        row_text, _, suffix = name.removeprefix("model.").partition(".")
        tensors_by_row[row_text][suffix] = tensor.float() if tensor.is_floating_point() else tensor
    weights: dict[str, Tensor] = {}
    for row, source_row in row_map.items():
        tensors = tensors_by_row[str(source_row)]
        if row == head_row:
            tensors = _renumber_levels(tensors, source_strides, head)
        weights |= {f"model.{row}.{suffix}": tensor for suffix, tensor in tensors.items()}
    return row_map, weights


def _renumber_levels(tensors: dict[str, Tensor], source_strides: list[int], head: Head) -> dict[str, Tensor]:
    """Match levels by stride, if their counts differ, in each of `head`'s lists that has a module for each level."""
    if len(source_strides) == len(head.strides):
        return tensors
    levels = {str(i): head.strides.index(stride) for i, stride in enumerate(source_strides) if stride in head.strides}
    renumbered = {}
    for name, tensor in tensors.items():
        list_name, *path = name.split(".")
        modules = getattr(head, list_name, None)
        if not isinstance(modules, nn.ModuleList) or len(modules) != len(head.strides):
            renumbered[name] = tensor
        elif path and path[0] in levels:
            renumbered[".".join([list_name, str(levels[path[0]]), *path[1:]])] = tensor
    return renumbered


def _find_matching_tensors(
    weights: dict[str, Tensor], network: DetectionModel, excluded: Set[str]
) -> dict[str, Tensor]:
    """Return the source's tensors that replace the network's whole, by the network's names."""
    tensors = {}
    for name, target in network.state_dict().items():
        # The first module of a repeated row takes the weights of an unrepeated one.
        source_tensor = weights.get(name, weights.get(re.sub(r"^(model\.\d+)\.0\.", r"\1.", name)))
        if source_tensor is None or name in excluded:
            continue
        if name.startswith("model.0.") and source_tensor.ndim == 4 and source_tensor.shape[1] != target.shape[1]:
            # Another band count: spread the mean color filter, which keeps the response to a gray image.
            band_count = target.shape[1]
            source_tensor = source_tensor.float().sum(1, keepdim=True).expand(-1, band_count, -1, -1) / band_count
        if source_tensor.shape == target.shape:
            tensors[name] = source_tensor
    return tensors


def _copy_outputs(target: Tensor, source_tensor: Tensor, offset: int, class_map: ClassMap, copies_boxes: bool) -> int:
    """Copy between (group, output, ...) views of a predictor's weight or bias. Returns the number of values copied."""
    box_outputs = list(range(offset)) if copies_boxes else []
    target_indices = box_outputs + [offset + class_id for class_id in class_map]
    source_indices = box_outputs + [offset + source_id for source_id in class_map.values()]
    values = source_tensor[:, source_indices].to(target.dtype)
    if target.ndim == 2 and source_tensor.shape[1] == offset + 1 < target.shape[1]:
        # A single-class model's class bias is saturated, and would need many steps to admit a second class.
        values[:, len(box_outputs) :].clamp_(max=MAX_SINGLE_CLASS_BIAS)
    target[:, target_indices] = values
    return values.numel()
