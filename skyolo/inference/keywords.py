"""`Detector`'s keywords, for type checkers and editors. Together they are the fields of `DetectorOptions`."""

import os
from collections.abc import Sequence
from typing import Literal, TypedDict

PathLike = str | os.PathLike[str]


class CallKeywords(TypedDict, total=False):
    """The options that each call may set. `detect.py --help` describes them."""

    conf_thres: float | Literal["best"]
    iou_thres: float
    classes: int | Sequence[int] | None
    agnostic_nms: bool
    max_det: int | None
    imgsz: int | Sequence[int] | None
    augment: bool
    tile: int | Literal["auto", "off"]
    overlap: int | None
    tile_scale: float | None
    gsd: float | None
    bands: int | Sequence[int] | None
    batch_size: int | None
    workers: int


class DetectorKeywords(CallKeywords, total=False):
    """Adds the options that are fixed once the model is loaded."""

    device: str | int
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    half: bool
    dnn: bool
    tensorrt: bool
    plugin: PathLike | Sequence[PathLike]
