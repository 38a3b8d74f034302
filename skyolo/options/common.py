"""The options that several commands share."""

from dataclasses import dataclass

from skyolo.flags import Options, define_flag, define_skyolo_flag
from utils.core.choices import PRECISIONS
from utils.core.errors import SkyoloError

DEFAULT_PROJECT = "runs/{command}"
DEFAULT_RUN_NAME = "exp"
LATEST_RUN = "newest"
"""The value of a --resume that names no run."""
IMGSZ_DETAILS = {"aliases": ("--img", "--img-size"), "limits": (32, 16_384)}
FRACTION_LIMITS = (0, 1)
COUNT_LIMITS = (1, 10**9)
WEIGHTS_HELP = "a checkpoint, a stock YOLOv5 .pt file, or an export"


def validate_imgsz(imgsz: tuple[int, ...] | None) -> None:
    if imgsz is not None and len(imgsz) not in (1, 2):
        raise SkyoloError("--imgsz takes one size, or a height and a width.")


@dataclass(frozen=True, kw_only=True)
class CommonOptions(Options):
    """The options that every command takes."""

    plugin: tuple[str, ...] = define_skyolo_flag(
        (), "Python files that register your own layers, heads, box losses, dataset formats or callbacks"
    )


@dataclass(frozen=True, kw_only=True)
class RunDirectoryOptions(CommonOptions):
    """The options of a command that writes a run directory."""

    project: str | None = define_flag(None, "parent of the run directories (default: runs/<command>)")
    name: str = define_flag(DEFAULT_RUN_NAME, "name of the run directory; a number is appended if it exists")
    exist_ok: bool = define_flag(False, "reuse the run directory if it exists")


@dataclass(frozen=True, kw_only=True)
class ImageReadingOptions(CommonOptions):
    """The options of a command that reads images and runs a model on them."""

    device: str = define_flag("", "cpu, or a GPU's index (default: the first GPU, if there is one)")
    precision: str = define_skyolo_flag(
        "auto",
        "the network's arithmetic; auto is 16-bit on a GPU, and on a CPU with bf16 instructions",
        choices=PRECISIONS,
    )
    workers: int = define_flag(8, "maximum number of threads that read images", limits=(0, 256))
    bands: tuple[int, ...] | None = define_skyolo_flag(
        None,
        "raster bands for the model's channels, from 1 (default: the weights', else by color tags)",
        limits=COUNT_LIMITS,
    )
