"""The options of skyolo info."""

from dataclasses import dataclass

from skyolo.flags import define_flag
from skyolo.options.common import (
    COUNT_LIMITS,
    IMGSZ_DETAILS,
    CommonOptions,
)
from utils.core.errors import SkyoloError


@dataclass(frozen=True, kw_only=True)
class InfoOptions(CommonOptions):
    """Print a model's layers, parameters and GFLOPs."""

    cfg: str | None = define_flag(None, "model YAML")
    weights: str | None = define_flag(None, "or a checkpoint")
    nc: int | None = define_flag(None, "number of classes, overriding the YAML's", limits=COUNT_LIMITS)
    imgsz: int = define_flag(640, "image size for the GFLOPs", **IMGSZ_DETAILS)

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.cfg) == bool(self.weights) or (self.weights and self.nc):
            raise SkyoloError("Give a model, as in: skyolo info --cfg yolo-drs.yaml --nc 4; or only --weights best.pt.")
