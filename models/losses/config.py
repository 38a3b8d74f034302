"""The hyperparameters that a head's criterion and assigner read. Every default is YOLOv5's."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field


class LossConfig(BaseModel):
    """The loss and assignment keys of a hyperparameter file."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    box_loss: str = "ciou"
    """The registered name of the overlap score for box regression."""
    box: float = Field(0.05, ge=0)
    """The gain of the box term."""
    cls: float = Field(0.5, ge=0)
    """The gain of the class term."""
    obj: float = Field(1.0, ge=0)
    """The gain of the objectness term."""
    cls_pw: float = Field(1.0, ge=0)
    """The weight of positives in the class term."""
    obj_pw: float = Field(1.0, ge=0)
    """The weight of positives in the objectness term."""
    fl_gamma: float = Field(0.0, ge=0)
    """The exponent of the focal loss; 0 gives plain cross-entropy."""
    label_smoothing: float = Field(0.0, ge=0, le=1)
    match_focus: float = Field(0.0, ge=0, le=20)
    """Above 0, each match's box and class loss is weighted by its overlap, relative to its label's best match on any
    level, to this power. At 0 every level has the same weight, however few matches it has."""
    iou_t: float = Field(0.2, ge=0, le=1)  # in YOLOv5's files, where it is unused too
    anchor_t: float = Field(4.0, gt=1)
    """The largest ratio between a label's width or height and that of an anchor that matches it."""
    anchors: Annotated[float, Field(ge=0), AfterValidator(lambda count: float(round(count)))] | None = None
    """Replace the model's anchors with this many fitted ones for each level. Evolved files give fractions."""
