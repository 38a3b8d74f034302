"""Reading YOLOv5 checkpoints, which are pickled models, from the inert stand-ins for their classes."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from models.checkpoints.migration import keep_output_width_unscaled
from models.checkpoints.pickled_modules import describe_activation, find_differences, get_children, restore_batch_norms
from models.checkpoints.stand_ins import StandIn
from models.spec import ModelSpec
from models.yolo import DetectionModel
from utils.core.errors import SkyoloError
from utils.io.config import validate_config


def convert_checkpoint(content: dict[str, Any], origin: object) -> dict[str, Any]:
    """Return the `spec`, `weights` and `info` of a skyolo checkpoint, and a `refusal` if the model cannot be rebuilt.

    The refusal is returned, not raised, because the weights can still be transferred into another model.
    """
    pickled = content.get("ema") or content["model"]
    spec, refusal = _read_spec(pickled, origin), None
    # Most versions of YOLOv5 leave one width unscaled. The pickled channel counts show whether this one did.
    unscaled_spec = keep_output_width_unscaled(spec)
    candidates = [spec] if unscaled_spec == spec else [spec, unscaled_spec]
    for candidate in candidates:
        try:
            spec, refusal = _match_pickled_modules(candidate, pickled, origin), None
            break
        except SkyoloError as error:
            spec, refusal = candidate, str(error)
    names = pickled.state.get("names") or range(spec.nc)
    imgsz = content["opt"].get("imgsz") if isinstance(content.get("opt"), dict) else None
    info = {
        "names": [str(names[index]) for index in range(len(names))],
        "stride": int(max(pickled.state["stride"])),
        "channels": spec.ch,
        "imgsz": imgsz if isinstance(imgsz, int) else 640,
    }
    return {"spec": spec, "weights": _collect_weights(pickled), "info": info, "refusal": refusal}


def _read_spec(pickled: StandIn, origin: object) -> ModelSpec:
    """Return the pickled YAML, with the activation that most of the pickled modules hold."""
    fields = {key: value for key, value in pickled.state["yaml"].items() if key in ModelSpec.model_fields}
    children = (get_children(module).get("act") for _, module in _walk_modules(pickled, "", set()))
    activations = Counter(text for child in children if child and (text := describe_activation(child)))
    del activations["Identity"]
    if activations:
        most_common = activations.most_common(1)[0][0]
        fields["activation"] = None if most_common == "SiLU" else most_common
    return validate_config(ModelSpec, fields, origin)


def _match_pickled_modules(spec: ModelSpec, pickled: StandIn, origin: object) -> ModelSpec:
    """Return `spec` with the settings that the pickled modules record, or raise an error that names a module."""
    model, pickled_rows = _build_model(spec, origin), get_children(get_children(pickled)["model"])
    try:
        if len(pickled_rows) != len(model.model):
            raise SkyoloError(f"it has {len(pickled_rows)} layers, where its YAML has {len(model.model)} rows.")
        settings: dict[str, Any] = {}
        layers = zip(spec.rows, model.model, pickled_rows.values(), strict=True)
        for index, (row, module, pickled_row) in enumerate(layers):
            if (source := pickled_row.state.get("f", row.source)) != row.source:
                raise SkyoloError(f"model.{index} reads from {source}, where its YAML gives {row.source}.")
            restore_batch_norms(module, pickled_row)
            settings.update(find_differences(module, pickled_row, f"model.{index}"))
        if settings:
            spec = validate_config(
                ModelSpec, spec.model_dump() | {"module_settings": settings}, "a setting is unsupported"
            )
            model = _build_model(spec, "its network")
        _check_decoding(model, pickled_row)
    except SkyoloError as error:
        raise SkyoloError(
            f"{origin}: refused, because {error} Export it to ONNX with the code that trained it, and use that file."
        ) from error
    return spec


def _build_model(spec: ModelSpec, origin: object) -> DetectionModel:
    with torch.random.fork_rng(devices=[]):  # loading must not advance the caller's random generator
        return DetectionModel(spec, origin)


def _check_decoding(model: DetectionModel, pickled_head: StandIn) -> None:
    """Boxes depend on the head's strides and anchors. Older heads hold the anchors twice: in cells and in pixels."""
    strides, buffers = model.head.strides, pickled_head.state["_buffers"]
    name = f"model.{len(model.model) - 1}"
    if (recorded := pickled_head.state.get("stride")) is not None and list(map(float, recorded)) != strides:
        raise SkyoloError(f"{name} has the strides {list(map(float, recorded))}, where its layers give {strides}.")
    if (anchor_grid := buffers.get("anchor_grid")) is not None:
        in_pixels = buffers["anchors"].float().reshape(len(strides), -1) * torch.tensor(strides)[:, None]
        if not torch.allclose(anchor_grid.float().reshape(len(strides), -1), in_pixels, rtol=0.01):
            raise SkyoloError(f"{name}.anchors and {name}.anchor_grid hold different anchors.")


def _walk_modules(module: StandIn, prefix: str, visited: set[int]) -> Iterator[tuple[str, StandIn]]:
    yield prefix, module
    for name, child in get_children(module).items():
        # Activations are shared between layers. Nothing else is, and visiting each once bounds the walk.
        if id(child) not in visited:
            visited.add(id(child))
            yield from _walk_modules(child, f"{prefix}{name}.", visited)


def _collect_weights(pickled: StandIn) -> dict[str, Tensor]:
    return {
        prefix + name: tensor
        for prefix, module in _walk_modules(pickled, "", set())
        for name, tensor in (module.state["_parameters"] | module.state["_buffers"]).items()
        if tensor is not None and name != "anchor_grid"
    }
