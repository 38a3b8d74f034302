"""The options of skyolo ablate."""

from dataclasses import dataclass

from skyolo.flags import define_flag
from skyolo.options.common import (
    COUNT_LIMITS,
    DEFAULT_PROJECT,
    DEFAULT_RUN_NAME,
    IMGSZ_DETAILS,
)
from skyolo.options.dataset import DatasetOptions
from skyolo.options.val import PROTOCOL_NAMES
from utils.core.choices import BOX_TYPES
from utils.core.errors import SkyoloError


@dataclass(frozen=True, kw_only=True)
class AblateOptions(DatasetOptions):
    """Train several variants over several seeds, and say which differences exceed the noise."""

    cfg: tuple[str, ...] = define_flag((), "model YAMLs; the first is the baseline")
    paper: str | None = define_flag(None, "every row of that paper's ablation table", choices=("faster", "drs"))
    variants: tuple[str, ...] = define_flag(
        (), "train.py options for each variant, such as box_loss=ciou box_loss=xiou,cos_lr=true"
    )
    common: str = define_flag("", "train.py options for all runs, such as hyp=hyp.faster.yaml,cos_lr=true")
    seeds: tuple[int, ...] = define_flag(
        (0, 1, 2), "random seeds; each variant is trained once with each", limits=(0, 2**31)
    )
    protocol: str = define_flag("coco", "the scoring rules of the table", choices=PROTOCOL_NAMES)
    box_type: str | None = define_flag(
        None, "the boxes that every model predicts (default: its YAML's)", choices=BOX_TYPES
    )
    width: float | None = define_flag(None, "width_multiple for every model; 0.25 is nano", limits=(0.01, 10))
    weights: str | None = define_flag(None, "initial weights; '' starts from scratch (default: YOLOv5's COCO weights)")
    epochs: int = define_flag(100, "number of epochs of each run", limits=COUNT_LIMITS)
    batch_size: int = define_flag(16, "images in each batch", limits=(1, 65_536))
    imgsz: int = define_flag(640, "long side of the images", **IMGSZ_DETAILS)
    device: str = define_flag("", "cpu, or a GPU's index")
    project: str = define_flag(DEFAULT_PROJECT.format(command="ablate"), "parent of the study directories")
    name: str = define_flag(DEFAULT_RUN_NAME, "name of the study directory; giving it again continues the study")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.paper and self.cfg:
            raise SkyoloError("--paper chooses the models. Give it or --cfg.")
