"""The options of skyolo compare."""

from dataclasses import dataclass

from skyolo.flags import define_flag
from skyolo.options.common import RunDirectoryOptions
from utils.core.choices import PRECISIONS
from utils.core.errors import SkyoloError

MAX_SAMPLE_IMAGES = 12


@dataclass(frozen=True, kw_only=True)
class CompareOptions(RunDirectoryOptions):
    """Compare scored runs in tables and figures for a paper."""

    runs: tuple[str, ...] = define_flag(
        (), "directories of val.py, train.py or skyolo ablate; the first is the baseline", positional_name="RUN"
    )
    names: tuple[str, ...] = define_flag((), "a name for each row (default: those of the directories)")
    images: tuple[str, ...] = define_flag((), "the images to show side by side (default: four, evenly spaced)")
    heatmap: bool = define_flag(False, "also show each checkpoint's class activation maps of those images")
    device: str = define_flag("", "where latency is measured: cpu, or a GPU's index (default: the first GPU, if any)")
    precision: str = define_flag(
        "auto", "the arithmetic in which a checkpoint's latency is measured", choices=PRECISIONS
    )
    noplots: bool = define_flag(False, "write only the tables")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.runs:
            raise SkyoloError("Name the runs first, as in: skyolo compare runs/val/exp runs/val/exp2")
        if (self.images or self.heatmap) and self.noplots:
            raise SkyoloError("--images and --heatmap are for figures, which --noplots forbids.")
        if len(self.images) > MAX_SAMPLE_IMAGES:
            raise SkyoloError(f"--images takes {MAX_SAMPLE_IMAGES} names at most, got {len(self.images)}.")
