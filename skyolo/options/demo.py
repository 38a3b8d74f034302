"""The options of skyolo demo."""

from dataclasses import dataclass

from skyolo.flags import define_flag, define_skyolo_flag
from skyolo.options.common import (
    COUNT_LIMITS,
    RunDirectoryOptions,
)


@dataclass(frozen=True, kw_only=True)
class DemoOptions(RunDirectoryOptions):
    """Generate a small overhead dataset, then train, validate and detect on it, offline."""

    epochs: int = define_flag(20, "number of training epochs", limits=COUNT_LIMITS)
    images: int = define_flag(256, "training images to generate", limits=(8, 100_000))
    device: str = define_flag("", "cpu, or a GPU's index")
    dataset: str | None = define_skyolo_flag(None, "only generate labeled images, in this directory, for the tutorial")
    site: str | None = define_skyolo_flag(
        None, "only generate an orthophoto with labels and zones, in this directory, for the map tutorial"
    )
