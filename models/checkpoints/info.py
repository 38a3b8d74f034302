"""What a trained model needs to know about its inputs and outputs. Checkpoints and exports both carry it."""

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat

from models.spec import MAX_CLASSES, MAX_INPUT_CHANNELS
from utils.core.choices import BoxType
from utils.io.imagery.bands import BandConfig

MAX_IMGSZ = 16_384


class ModelInfo(BaseModel):
    """Class names, input size in pixels, bands and training scale. Field names are stored keys."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    names: tuple[str, ...] = Field(min_length=1, max_length=MAX_CLASSES)
    stride: int = Field(32, ge=1, le=1024)
    imgsz: int = Field(640, ge=1, le=MAX_IMGSZ)
    channels: int = Field(3, ge=1, le=MAX_INPUT_CHANNELS)
    bands: tuple[int, ...] | None = None
    """The one-based bands that were chosen for training, if any were."""
    scaling: tuple[tuple[float, float], ...] | None = None
    """For each channel, the values that become 0 and 255; None for a model trained on 8-bit data."""
    gamma: float = Field(1.0, ge=0.1, le=10)
    """The exponent that follows `scaling`."""
    scale: float | None = Field(None, ge=1e-3, le=100)
    """Network pixels for each source pixel in training: the median over the training images."""
    scale_range: tuple[PositiveFloat, PositiveFloat] | None = None
    """The 5th and 95th percentiles of that scale."""
    gsd: PositiveFloat | None = None
    """Meters for each network pixel, if the training images were georeferenced."""
    training_imgsz: int | None = Field(None, ge=1, le=MAX_IMGSZ)
    """The training size, in an export whose `imgsz` is another."""
    box_type: BoxType = "horizontal"
    best_conf_thres: float | None = Field(None, ge=0, le=1)
    """The confidence threshold of the best F1 on val, if training measured one."""

    def with_imgsz(self, imgsz: int) -> "ModelInfo":
        """Return the description of an export of this model at size `imgsz`."""
        return self.model_copy(update={"imgsz": imgsz, "training_imgsz": self.training_imgsz or self.imgsz})

    @property
    def band_config(self) -> BandConfig:
        """How an image's bands become this model's input channels."""
        return BandConfig(self.channels, self.bands, self.scaling, self.gamma)
