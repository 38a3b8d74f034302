"""Hyperparameters. Every default here is YOLOv5's, so a key that a file leaves out means what it does there."""

from pathlib import Path
from typing import Annotated, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeFloat

from models.losses.config import LossConfig
from utils.io.config import load_base_chain, load_yaml, validate_config
from utils.io.files import find_yaml
from utils.transforms.config import AugmentationConfig

OptimizerName = Literal["SGD", "Adam", "AdamW", "Muon"]


def _normalize_optimizer_name(value: object) -> str:
    """Return the canonical spelling of an optimizer's name, given in any case."""
    for name in get_args(OptimizerName):
        if name.casefold() == str(value).casefold():
            return name
    raise ValueError(f"expected one of {', '.join(get_args(OptimizerName))}, got {str(value)[:60]!r}.")


class OptimizerConfig(BaseModel):
    """The optimizer, schedule and weight averaging keys of a hyperparameter file."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    optimizer: Annotated[OptimizerName, BeforeValidator(_normalize_optimizer_name)] = "SGD"
    lr0: NonNegativeFloat = 0.01
    lrf: NonNegativeFloat = 0.01
    momentum: Annotated[float, Field(gt=0, lt=1)] = 0.937
    weight_decay: NonNegativeFloat = 0.0005
    muon_lr: NonNegativeFloat = 0.002
    """Muon's learning rate for convolution weights; lr0 is then Adam's, for the other parameters."""
    muon_decay: NonNegativeFloat = 0.1
    """Muon's weight decay, which acts on the weights directly, not through the gradient."""
    new_class_lr_factor: float = Field(1.0, gt=0)
    """Multiplies lr0 for the outputs of the classes that the initial weights lack."""
    nominal_batch: int = Field(64, ge=1)
    """Gradients are summed over about this many images for each step."""
    ema_steps: float = Field(2000, gt=0)
    """The time constant, in optimizer steps, with which the EMA's decay rises."""
    bn_momentum: Annotated[float, Field(gt=0, le=1)] | None = None
    """Each batch's weight in batch norm's running statistics. None keeps each layer's own, 0.03 in YOLOv5's."""

    warmup_epochs: NonNegativeFloat = 3.0
    warmup_min_batches: int = Field(100, ge=0)
    warmup_momentum: Annotated[float, Field(ge=0, lt=1)] = 0.8
    warmup_bias_lr: NonNegativeFloat = 0.1


class Hyp(AugmentationConfig, LossConfig, OptimizerConfig):
    """Every key of a hyperparameter file. pydantic lists the fields of the last base first."""

    inherit_boxes: bool = False
    """If the initial weights have other classes, still take their head's box and objectness outputs."""


def load_hyp(name: str | Path) -> Hyp:
    """Read a hyperparameter file, given by its path or its name in data/hyps, over the files of its `base` chain."""
    documents = list(load_base_chain(find_yaml(name, "data/hyps"), "data/hyps", load_yaml))
    values = {key: value for _, document in documents for key, value in document.items()}
    path, _ = documents[-1]
    return validate_config(Hyp, values, path)
