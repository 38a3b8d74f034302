"""The options that select a dataset, and those of skyolo check."""

from dataclasses import dataclass
from typing import Any

from skyolo.flags import define_flag, define_skyolo_flag
from skyolo.options.common import (
    COUNT_LIMITS,
    FRACTION_LIMITS,
    IMGSZ_DETAILS,
    CommonOptions,
    RunDirectoryOptions,
)
from utils.core.choices import BOX_TYPES
from utils.core.errors import SkyoloError


@dataclass(frozen=True, kw_only=True)
class DatasetOptions(CommonOptions):
    """The options of a command that reads a dataset."""

    data: tuple[str, ...] | None = define_flag(
        None,
        "dataset YAML: your own, or a shipped one such as DIOR.yaml; several are merged by class name. "
        "Also a directory that CVAT or Label Studio exported. With --labels, a raster or a directory of them",
    )
    data_root: tuple[str, ...] | None = define_skyolo_flag(
        None, "the dataset's directory, overriding the YAML's path; one for each YAML"
    )
    labels: tuple[str, ...] | None = define_skyolo_flag(
        None, "vector files, such as a GeoPackage, with the objects on the rasters of --data"
    )
    class_field: str | None = define_skyolo_flag(
        None, "the attribute that holds each feature's class; '' for one class (default: the only one that can)"
    )
    point_box_size: float | None = define_skyolo_flag(
        None, "the side in meters of the box around each point label", limits=(0.001, 100_000)
    )
    labeled_area: str | None = define_skyolo_flag(
        None, "polygons within which every object has a label, or 'all' (default: the ground near labels)"
    )
    val_fraction: float | None = define_skyolo_flag(
        None, "the fraction to hold out if there is no val split (default: 0.2)", limits=FRACTION_LIMITS
    )
    val_area: str | None = define_skyolo_flag(
        None, "polygons of the ground to hold out (default: that of the weights' run, else whole blocks)"
    )

    def to_dict(self) -> dict[str, Any]:
        """A single path is stored as a string, as it is in the runs of earlier releases."""
        values = super().to_dict()
        return values | {name: values[name][0] for name in ("data", "data_root") if len(values[name] or ()) == 1}

    def get_dataset_paths(self, command: str) -> tuple[str, ...]:
        """Return --data. If it is missing, raise SkyoloError with an example that starts with `command`."""
        if not self.data or not all(self.data):
            raise SkyoloError(f"--data is required, as in: skyolo {command} --data DIOR.yaml --data-root ~/DIOR")
        return self.data


@dataclass(frozen=True, kw_only=True)
class CheckOptions(DatasetOptions, RunDirectoryOptions):
    """Report on a dataset, and list every issue in its images and labels."""

    cfg: str = define_flag("yolov5s.yaml", "the model whose anchors are evaluated")
    imgsz: int = define_flag(640, "training size, for box sizes and anchors", **IMGSZ_DETAILS)
    box_type: str | None = define_flag(None, "the boxes to read, overriding the model YAML's", choices=BOX_TYPES)
    bands: tuple[int, ...] | None = define_flag(None, "raster bands to read, from 1", limits=COUNT_LIMITS)
