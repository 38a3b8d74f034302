"""The hyperparameters of augmentation. Every default is YOLOv5's."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Fraction = Annotated[float, Field(ge=0, le=1)]


class AugmentationConfig(BaseModel):
    """The augmentation keys of a hyperparameter file. A range is symmetric, and is sampled uniformly."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    hsv_h: Fraction = 0.015
    """The largest hue rotation, in half circles."""
    hsv_s: Fraction = 0.7
    """The largest difference of the saturation gain from 1."""
    hsv_v: Fraction = 0.4
    """The largest difference of the value gain from 1."""
    degrees: float = Field(0.0, ge=0)
    """The largest rotation."""
    translate: Fraction = 0.1
    """The largest translation, as a fraction of the image size."""
    scale: float = Field(0.5, ge=0, lt=1)
    """The largest difference of the scale factor from 1."""
    shear: float = Field(0.0, ge=0, lt=90)
    """The largest shear along each axis, in degrees."""
    perspective: float = Field(0.0, ge=0, le=0.01)
    """The largest perspective coefficient, per pixel."""
    flipud: Fraction = 0.0
    """The probability of a vertical flip."""
    fliplr: Fraction = 0.5
    """The probability of a horizontal flip."""
    transpose: Fraction = 0.0
    """The probability of a flip about the diagonal. With all three flips at 0.5, the eight symmetries of a square are
    equally likely."""
    mosaic: Fraction = 1.0
    """The probability that a sample is a mosaic of four images."""
    mixup: Fraction = 0.0
    """The probability that a mosaic is blended with a second one."""
    copy_paste: Fraction = 0.0
    """The probability that an outlined object in a mosaic is copied to its mirror position."""
