"""The options of val.py."""

from dataclasses import dataclass
from typing import Literal

from skyolo.flags import define_flag, define_skyolo_flag
from skyolo.options.common import (
    FRACTION_LIMITS,
    RunDirectoryOptions,
)
from skyolo.options.dataset import DatasetOptions
from skyolo.options.inference import CONF_THRES_HELP, InferenceOptions
from utils.core.errors import SkyoloError

PROTOCOL_NAMES = ("coco", "yolov5", "voc07", "dota")


@dataclass(frozen=True, kw_only=True)
class ValOptions(InferenceOptions, DatasetOptions, RunDirectoryOptions):
    """Score a model on a labeled dataset."""

    unsupported_flags = {
        "--save-hybrid": "It scores the labels as if they were predictions. Use --save-txt for predictions."
    }

    conf_thres: float | Literal["best"] = define_flag(0.001, CONF_THRES_HELP, limits=FRACTION_LIMITS)
    iou_thres: float = define_flag(0.6, "IoU above which NMS suppresses the less confident box", limits=FRACTION_LIMITS)
    task: str = define_flag(
        "val",
        "the split to score; or time it at detection's thresholds; or score it at sizes 256 to 1536",
        choices=("train", "val", "test", "speed", "study"),
    )
    protocol: str | None = define_skyolo_flag(
        None, "scoring rules (default: the dataset YAML's, else coco)", choices=PROTOCOL_NAMES
    )
    single_cls: bool = define_flag(False, "treat all classes as one")
    verbose: bool = define_flag(False, "print a row for each class, even with 50 or more")
    save_txt: bool = define_flag(False, "write labels/<name>.txt for every image")
    save_conf: bool = define_flag(False, "append the confidence to each --save-txt row")
    save_json: bool = define_flag(False, "write the detections as COCO results")
    save_dota: bool = define_skyolo_flag(
        False, "write the DOTA server's Task 1 zip or, for horizontal boxes, Task 2 files; labels are optional"
    )
    noplots: bool = define_skyolo_flag(False, "write no charts or sample images")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.save_conf and not self.save_txt:
            raise SkyoloError("--save-conf adds a column to the files of --save-txt. Give both.")
        if self.task == "study" and (self.imgsz or self.tile.isdecimal() or self.tile_scale or self.gsd):
            raise SkyoloError("--task study chooses the sizes itself. Leave out --imgsz, --gsd and the --tile options.")
