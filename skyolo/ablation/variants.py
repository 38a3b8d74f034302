"""A study's variants, and the modules that tell them apart."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from models.spec import ModelSpec, load_spec
from skyolo.jobs import PATH_OPTIONS, serialize_options
from skyolo.options.ablate import AblateOptions
from skyolo.options.dataset import DatasetOptions
from skyolo.options.train import TrainOptions
from utils.core.errors import SkyoloError, format_list

PAPER_ROWS = {
    "faster": "baseline fasterconv c3ca-a c3ca-b adh ladh carafe fasterconv-c3ca fasterconv-c3ca-ladh full-ciou full",
    "drs": "baseline lec-top lec-silu lec-mish lec-bottom lec-both ema ldw3 c3ca c3eca c3se trans-first trans-second "
    "trans-both full",
}
DATASET_OPTIONS = tuple(field.name for field in dataclasses.fields(DatasetOptions))
SHARED_OPTIONS = ("data", "data_root", "weights", "epochs", "batch_size", "imgsz", "device", "plugin")
RESERVED_OPTIONS = ("cfg", "exist_ok", "name", "project", "resume", "seed")  # the study sets these
YOLOV5_LAYERS = frozenset({"Conv", "C3", "SPPF", "nn.Upsample", "Concat", "Detect"})
SPEC_SETTINGS = ("depth_multiple", "width_multiple", "activation", "box_type", "box_loss")
DEFAULT_SETTINGS = {"box_type": "horizontal", "box_loss": "ciou"}


@dataclass(frozen=True)
class Variant:
    """One row of a study: a model's spec and `train`'s keywords, as model.yaml and settings.yaml hold them."""

    name: str
    spec: ModelSpec
    settings: dict[str, Any]


def build_variants(options: AblateOptions) -> list[Variant]:
    """Return a variant for each combination of a model and an item of --variants."""
    models = [f"{options.paper}-{row}" for row in PAPER_ROWS[options.paper].split()] if options.paper else options.cfg
    shared_settings = {name: getattr(options, name) for name in SHARED_OPTIONS}
    # The others are stored only if they are set, so that the settings.yaml of an earlier release still matches.
    optional_settings = {name: getattr(options, name) for name in (*DATASET_OPTIONS, "box_type")}
    shared_settings |= {name: value for name, value in optional_settings.items() if value is not None}
    shared_settings |= {"noplots": True} | _parse_settings(options.common)
    variants = []
    for model in models:
        spec = load_spec(model)
        spec = spec.with_values(width_multiple=options.width or spec.width_multiple)
        for text in options.variants or [""]:
            settings = shared_settings | _parse_settings(text)
            values = serialize_options(TrainOptions.from_values(settings))
            variants.append(Variant(f"{Path(model).stem} {text}".strip(), spec, {key: values[key] for key in settings}))
    if len(variants) < 2:
        raise SkyoloError("Give --paper, or several --cfg, or one --cfg and several --variants.")
    return variants


def _parse_settings(text: str) -> dict[str, Any]:
    """Parse 'a=1,b=two' into `train`'s keywords."""
    settings = {}
    for pair in filter(None, text.split(",")):
        key, equals, value = pair.partition("=")
        key = key.strip().lstrip("-").replace("-", "_")
        if not equals or key in RESERVED_OPTIONS:
            reserved = format_list(RESERVED_OPTIONS, len(RESERVED_OPTIONS))
            raise SkyoloError(f"'{pair}' should be option=value, for any train.py option except {reserved}.")
        try:
            settings[key] = yaml.safe_load(value) if value else ""
        except yaml.YAMLError as error:
            raise SkyoloError(f"'{pair}': its value is not valid YAML.") from error
    return settings


def list_modules(variants: Sequence[Variant]) -> list[list[str]]:
    """Return what each variant has a tick for.

    That is each layer that neither YOLOv5 nor every variant has, and each setting that differs from the baseline's.
    """
    layers = [dict.fromkeys(row.layer for row in variant.spec.rows) for variant in variants]
    common_layers = YOLOV5_LAYERS | set.intersection(*map(set, layers))
    settings = list(map(_get_effective_settings, variants))
    return [
        [layer for layer in variant_layers if layer not in common_layers]
        + [_format_setting(key, value) for key, value in variant_settings.items() if value != settings[0].get(key)]
        for variant_layers, variant_settings in zip(layers, settings, strict=True)
    ]


def _get_effective_settings(variant: Variant) -> dict[str, Any]:
    """Return the variant's options and its spec's settings, with the defaults of those that it leaves out."""
    options = TrainOptions.from_values(variant.settings).to_dict()
    return options | {
        key: options.get(key) or getattr(variant.spec, key) or DEFAULT_SETTINGS.get(key) for key in SPEC_SETTINGS
    }


def _format_setting(key: str, value: Any) -> str:
    if key == "box_loss" and value.endswith("iou") and len(value) <= len("xiou"):
        return value.removesuffix("iou").upper() + "IoU"
    if key in PATH_OPTIONS and isinstance(value, str):
        value = Path(value).name
    return key if value is True else f"{key}={value}"
