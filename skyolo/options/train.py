"""The options of train.py."""

from dataclasses import dataclass

from skyolo.flags import define_flag, define_skyolo_flag
from skyolo.options.common import (
    FRACTION_LIMITS,
    IMGSZ_DETAILS,
    LATEST_RUN,
    ImageReadingOptions,
    RunDirectoryOptions,
)
from skyolo.options.dataset import DatasetOptions
from utils.core.choices import BOX_TYPES
from utils.core.errors import SkyoloError

NO_LOGGERS = "Runs write results.csv and TensorBoard events; for other loggers, use --mlflow or a callback."
NO_EVOLUTION = "Compare settings over several seeds with skyolo ablate."


@dataclass(frozen=True, kw_only=True)
class TrainOptions(ImageReadingOptions, DatasetOptions, RunDirectoryOptions):
    """Train a model from a model YAML, from weights, or from both."""

    unsupported_flags = {
        "--quad": "Raise --imgsz, or use --multi-scale.",
        **dict.fromkeys(("--evolve", "--evolve_population", "--resume_evolve", "--bucket"), NO_EVOLUTION),
        **dict.fromkeys(("--entity", "--upload_dataset", "--bbox_interval", "--artifact_alias"), NO_LOGGERS),
    }

    cfg: str = define_flag("", "model YAML, such as yolo-drs.yaml (default: the weights' own, else yolov5s.yaml)")
    weights: str | None = define_flag(None, "initial weights; '' starts from scratch (default: YOLOv5's COCO weights)")
    hyp: str | None = define_flag(
        None, "hyperparameter YAML; hyp.scratch-low.yaml is YOLOv5's (default: skyolo's recipe)"
    )
    epochs: int = define_flag(100, "number of epochs", limits=(1, 100_000))
    batch_size: int = define_flag(16, "images in each batch, summed over devices; -1 fits memory", limits=(-1, 65_536))
    imgsz: int | None = define_flag(
        None, "long side of the images (default: as the weights were trained, else 640)", **IMGSZ_DETAILS
    )
    optimizer: str | None = define_flag(
        None, "optimizer, overriding the recipe's", choices=("SGD", "Adam", "AdamW", "Muon")
    )
    box_loss: str | None = define_skyolo_flag(None, "iou, giou, diou, ciou or xiou, overriding the model YAML's")
    box_type: str | None = define_skyolo_flag(
        None, "the boxes to predict, overriding the model YAML's or the weights'", choices=BOX_TYPES
    )
    teacher: str | None = define_skyolo_flag(None, "a checkpoint to distill from, such as a larger model")
    warm_start_steps: int | None = define_skyolo_flag(
        None,
        "steps in which new layers learn the initial weights' features; 0 is none (default: by the run's length)",
        limits=(0, 1_000_000),
    )
    cos_lr: bool = define_flag(False, "use a cosine learning rate schedule, not a linear one")
    label_smoothing: float | None = define_flag(None, "class targets become 1 - X/2 and X/2", limits=FRACTION_LIMITS)
    patience: int = define_flag(
        100, "stop after this many epochs with no improvement; 0 never stops", limits=(0, 100_000)
    )
    freeze: tuple[int, ...] = define_flag(
        (0,), "one index: freeze the layers before it; several: those layers", limits=(0, 1000)
    )
    resume: str | None = define_flag(
        None, "continue this run (its directory or last.pt), or the latest one", const=LATEST_RUN
    )
    rect: bool = define_flag(False, "batch images of similar aspect ratio, with no mosaic")
    multi_scale: bool = define_flag(False, "resize each batch to 0.5 to 1.5 times the size")
    image_weights: bool = define_flag(False, "sample images of rare, low-AP classes more often")
    single_cls: bool = define_flag(False, "treat all classes as one")
    cache: str | None = define_flag(
        None, "cache all decoded images (default: the first 1.5 GB, in memory)", choices=("ram", "disk"), const="ram"
    )
    seed: int = define_flag(0, "random seed", limits=(0, 2**31))
    nosave: bool = define_flag(False, "save weights only at the end")
    noval: bool = define_flag(False, "score only the last epoch")
    noautoanchor: bool = define_flag(False, "never refit the anchors")
    noplots: bool = define_flag(False, "write no charts or sample images")
    save_period: int = define_flag(-1, "also keep every Nth epoch's checkpoint", limits=(-1, 100_000))
    sync_bn: bool = define_flag(False, "synchronize batch norm statistics between GPUs")
    local_rank: int = define_flag(-1, "set by launchers; torchrun needs no flag", aliases=("--local_rank",))
    compile: bool = define_skyolo_flag(False, "compile the step; on a GPU, replay it as a CUDA graph")
    mlflow: bool = define_skyolo_flag(False, "log the run to MLflow (MLFLOW_TRACKING_URI, by default ./mlflow.db)")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size == 0:
            raise SkyoloError("--batch-size must be positive, or -1 to fit memory.")
        if self.rect and self.image_weights:
            raise SkyoloError("--rect fixes the order of the images, and --image-weights samples them. Choose one.")
