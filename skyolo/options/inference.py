"""The options of the inference pipeline and of `Detector`."""

from dataclasses import dataclass
from typing import Literal

from skyolo.flags import define_flag, define_skyolo_flag
from skyolo.options.common import (
    COUNT_LIMITS,
    FRACTION_LIMITS,
    IMGSZ_DETAILS,
    WEIGHTS_HELP,
    ImageReadingOptions,
    validate_imgsz,
)
from utils.core.errors import SkyoloError
from utils.io.files import BUNDLED_WEIGHTS

BEST_THRESHOLD = "best"
CONF_THRES_HELP = "minimum confidence of a detection; or best, the threshold of the weights' best F1 on val"


@dataclass(frozen=True, kw_only=True)
class InferenceOptions(ImageReadingOptions):
    """The options of the inference pipeline, which detection and validation share."""

    weights: tuple[str, ...] = define_flag(("yolov5s.pt",), WEIGHTS_HELP)
    imgsz: tuple[int, ...] | None = define_flag(
        None,
        "long side, or height and width, for inputs that take one pass (default: as trained, else 640)",
        **IMGSZ_DETAILS,
    )
    conf_thres: float | Literal["best"] = define_flag(0.25, CONF_THRES_HELP, limits=FRACTION_LIMITS)
    iou_thres: float = define_flag(
        0.45, "IoU above which NMS suppresses the less confident box", limits=FRACTION_LIMITS
    )
    max_det: int | None = define_flag(
        None, "maximum number of detections for each image (default: no limit)", limits=COUNT_LIMITS
    )
    batch_size: int | None = define_flag(
        None, "images in each forward pass (default: 1 on a CPU, up to 32 on a GPU)", limits=(1, 4096)
    )
    augment: bool = define_flag(False, "test-time augmentation: three scales and a flip")
    half: bool = define_flag(False, "run a checkpoint in 16-bit floats, on a GPU")
    dnn: bool = define_flag(False, "run an ONNX file through OpenCV")
    tensorrt: bool = define_skyolo_flag(False, "run an ONNX file through ONNX Runtime's TensorRT provider")
    tile: str = define_skyolo_flag(
        "auto", "split large images into tiles: auto, off, or the tile size in source pixels"
    )
    overlap: int | None = define_skyolo_flag(None, "minimum overlap of tiles, in source pixels", limits=(0, 100_000))
    tile_scale: float | None = define_skyolo_flag(
        None, "network pixels for each source pixel (default: chosen for each input)", limits=(0.01, 16)
    )
    gsd: float | None = define_skyolo_flag(
        None, "meters for each pixel of the inputs that have no georeference", limits=(0.0001, 10_000)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.weights) != 1:
            raise SkyoloError("--weights takes one file: ensembles are not supported. --augment merges several scales.")
        validate_imgsz(self.imgsz)
        if self.half and self.precision not in ("auto", "fp16"):
            raise SkyoloError(f"--half means fp16, so it excludes --precision {self.precision}.")
        if self.tile not in ("auto", "off") and not (self.tile.isdecimal() and 32 <= int(self.tile) <= 100_000):
            raise SkyoloError(f"--tile takes auto, off or a size of 32 to 100,000 pixels, not '{self.tile}'.")
        if self.tile == "off" and (self.overlap is not None or self.tile_scale):
            raise SkyoloError("--overlap and --tile-scale describe tiles, which --tile off forbids.")
        if self.gsd and (self.tile == "off" or self.tile_scale):
            raise SkyoloError("--gsd sets the scale, and so do --tile off and --tile-scale. Give one of them.")


@dataclass(frozen=True, kw_only=True)
class DetectorOptions(InferenceOptions):
    """The keyword arguments of `Detector`."""

    weights: tuple[str, ...] = define_flag((BUNDLED_WEIGHTS,), WEIGHTS_HELP)
    classes: tuple[int, ...] | None = define_flag(None, "keep only these class ids", limits=(0, 10**6))
    agnostic_nms: bool = define_flag(False, "run NMS across classes")
