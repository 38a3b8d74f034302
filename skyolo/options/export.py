"""The options of export.py."""

from dataclasses import dataclass

from skyolo.flags import define_flag
from skyolo.options.common import (
    IMGSZ_DETAILS,
    validate_imgsz,
)
from skyolo.options.dataset import DatasetOptions
from utils.core.errors import SkyoloError, suggest_choice

EXPORT_FORMATS = ("torchscript", "onnx", "openvino")
ONLY_TENSORFLOW = "It belongs to TensorFlow and CoreML exports. Use --include onnx, openvino or torchscript."
ONLY_TENSORRT = "Export with --include onnx, and run that file with --tensorrt."
UNSUPPORTED_FORMATS = {
    "engine": ONLY_TENSORRT,
    **dict.fromkeys(
        ("coreml", "saved_model", "pb", "tflite", "edgetpu", "tfjs", "paddle"),
        "Most converters take ONNX: use --include onnx.",
    ),
}


@dataclass(frozen=True, kw_only=True)
class ExportOptions(DatasetOptions):
    """Export a checkpoint, and check each file against it."""

    unsupported_flags = {
        **dict.fromkeys(("--keras", "--mlmodel", "--per-tensor", "--nms", "--agnostic-nms"), ONLY_TENSORFLOW),
        **dict.fromkeys(("--topk-per-class", "--topk-all", "--iou-thres", "--conf-thres"), ONLY_TENSORFLOW),
        **dict.fromkeys(("--workspace", "--verbose", "--cache"), ONLY_TENSORRT),
    }

    weights: str = define_flag("yolov5s.pt", "a checkpoint, or a stock YOLOv5 .pt file")
    include: tuple[str, ...] = define_flag(("torchscript",), "any of onnx, openvino and torchscript")
    imgsz: tuple[int, ...] | None = define_flag(
        None, "one size, or height and width (default: as trained, else 640)", **IMGSZ_DETAILS
    )
    batch_size: int = define_flag(1, "batch size of a static export", limits=(1, 4096))
    dynamic: bool = define_flag(False, "accept any batch and image size")
    half: bool = define_flag(False, "16-bit floats, with box decoding left in 32")
    int8: bool = define_flag(False, "8-bit convolutions, calibrated and scored on --data (onnx, openvino)")
    simplify: bool = define_flag(False, "fold the ONNX graph's constants")
    opset: int = define_flag(17, "ONNX operator set", limits=(12, 20))
    optimize: bool = define_flag(False, "freeze the TorchScript graph, with its weights as constants")
    inplace: bool = define_flag(False, "YOLOv5's in-place head; it gives the same output, which is what is written")
    device: str = define_flag("cpu", "device on which the model is traced and checked")

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "include", tuple(dict.fromkeys(name.lower() for name in self.include)))
        for name in self.include:
            if name not in EXPORT_FORMATS:
                advice = UNSUPPORTED_FORMATS.get(name) or suggest_choice(name, EXPORT_FORMATS)
                raise SkyoloError(f"--include {name} is not supported. {advice}")
        if self.int8 and (self.half or "torchscript" in self.include or not self.data):
            raise SkyoloError(
                "--int8 goes with --include openvino or onnx, needs --data to calibrate on, and excludes --half."
            )
        if self.simplify and "onnx" not in self.include:
            raise SkyoloError("--simplify applies to --include onnx.")
        if self.optimize and "torchscript" not in self.include:
            raise SkyoloError("--optimize applies to --include torchscript.")
        validate_imgsz(self.imgsz or None)
