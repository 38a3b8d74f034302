"""A model YAML in YOLOv5's grammar, read as data."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_serializer

from models.variants import edit_rows
from utils.core.choices import BoxType
from utils.core.errors import SkyoloError
from utils.io.config import load_base_chain, load_yaml, validate_config
from utils.io.files import find_yaml

MAX_ROWS = 500
MAX_REPEATS = 100
MAX_CLASSES = 20_000
MAX_INPUT_CHANNELS = 512
MAX_ANCHORS = 32

AnchorSize = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Extent = Annotated[int, Field(ge=0, le=64)]


class LayerSpec(NamedTuple):
    """One row of a model YAML. `source` is the row or rows that it reads; a negative one is relative."""

    source: int | list[int]
    repeats: Annotated[int, Field(ge=1, le=MAX_REPEATS)]
    layer: str
    arguments: list[Any]


class ModuleSettings(BaseModel):
    """The settings of one module that differ from what its row builds, under PyTorch's names."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    activation: str | None = None
    residual: bool | None = None
    eps: float | None = Field(None, gt=0)
    kernel_size: Extent | tuple[Extent, Extent] | None = None
    stride: Extent | tuple[Extent, Extent] | None = None
    padding: Extent | tuple[Extent, Extent] | None = None
    dilation: Extent | tuple[Extent, Extent] | None = None
    groups: int | None = None
    bias: bool | None = None
    padding_mode: Literal["zeros", "reflect", "replicate", "circular"] | None = None
    ceil_mode: bool | None = None
    scale_factor: float | None = Field(None, gt=0, le=16)
    mode: Literal["nearest", "nearest-exact", "bilinear", "bicubic"] | None = None
    align_corners: bool | None = None

    @model_serializer(mode="wrap")
    def _omit_unset_settings(self, serialize: Any) -> dict[str, Any]:
        return {name: value for name, value in serialize(self).items() if value is not None}


class ModelSpec(BaseModel):
    """A validated model YAML, which checkpoints also store."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    nc: int = Field(ge=1, le=MAX_CLASSES)
    depth_multiple: float = Field(1.0, gt=0, le=10)
    width_multiple: float = Field(1.0, gt=0, le=10)
    anchors: Annotated[int, Field(ge=1, le=MAX_ANCHORS)] | list[list[AnchorSize]] | None = None
    """For a head that has anchors: their count on each level, or each level's width and height pairs in pixels."""
    backbone: list[LayerSpec] = Field(min_length=1, max_length=MAX_ROWS)
    head: list[LayerSpec] = Field(min_length=1, max_length=MAX_ROWS)
    ch: int = Field(3, ge=1, le=MAX_INPUT_CHANNELS)
    activation: str | None = None
    channel_multiple: int = Field(8, ge=1, le=256)
    inplace: bool = True  # YOLOv5's key; it changes no result
    box_loss: str | None = None
    box_type: BoxType | None = None
    """None is horizontal."""
    unscaled_width: int | None = None
    """A width argument that `width_multiple` does not scale, as in some YOLOv5 and version 1 checkpoints."""
    module_settings: dict[str, ModuleSettings] = {}
    """By state_dict prefix, such as model.0.bn: what a YOLOv5 checkpoint's modules record and its YAML does not."""
    pruned_widths: dict[str, Annotated[int, Field(ge=1)]] = {}
    """By state_dict prefix, such as model.0.conv: the output channels that pruning left of a convolution."""

    @model_serializer(mode="wrap")
    def _omit_unused_overrides(self, serialize: Any) -> dict[str, Any]:
        """An interrupted study compares its stored model.yaml with this, so unused keys must not appear."""
        overrides = ("box_type", "unscaled_width", "module_settings", "pruned_widths")
        return {name: value for name, value in serialize(self).items() if value or name not in overrides}

    @field_validator("anchors")
    @classmethod
    def _check_anchor_pairs(cls, anchors: object) -> object:
        if isinstance(anchors, list):
            lengths = {len(level) for level in anchors}
            if len(lengths) != 1 or lengths.pop() not in range(2, 2 * MAX_ANCHORS + 1, 2):
                raise ValueError(f"each level needs the same number (1 to {MAX_ANCHORS}) of width, height pairs.")
        return anchors

    @field_validator("backbone", "head", mode="before")
    @classmethod
    def _check_row_lengths(cls, rows: object) -> object:
        if not isinstance(rows, list):
            return rows  # the field's own validation reports it
        for row in rows:
            if not isinstance(row, list | tuple) or len(row) != 4:
                raise ValueError(f"the row {str(row)[:80]} should be [source, repeats, layer, [arguments]].")
        return rows

    @property
    def rows(self) -> list[LayerSpec]:
        return self.backbone + self.head

    def with_values(self, **values: Any) -> "ModelSpec":
        """Return a validated copy with the fields in `values` replaced."""
        return validate_config(ModelSpec, self.model_dump(mode="json") | values, "model")


def load_spec(name: str | Path) -> ModelSpec:
    """Read a model YAML, with its `base:` chain and each file's `layers:` and `insert_after:` applied."""
    merged: dict[Any, Any] = {}
    for path, data in load_base_chain(find_yaml(name, "models"), "models", load_yaml):
        replacements, insertions = data.pop("layers", None) or {}, data.pop("insert_after", None) or {}
        merged |= data
        if replacements or insertions:
            base = validate_config(ModelSpec, merged, path)
            if insertions and base.module_settings:
                raise SkyoloError(f"{path}: insert_after: cannot renumber the rows that module_settings names.")
            try:
                merged |= edit_rows([*map(list, base.backbone)], [*map(list, base.head)], replacements, insertions)
            except SkyoloError as error:
                raise SkyoloError(f"{path}: {error}") from error
    return validate_config(ModelSpec, merged, path)
