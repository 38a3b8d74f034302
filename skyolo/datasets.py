"""The dataset that a command's options select."""

from dataclasses import replace
from pathlib import Path

from skyolo.flags import format_flag_name
from skyolo.options.dataset import DatasetOptions
from skyolo.options.val import ValOptions
from utils.core.errors import SkyoloError
from utils.datasets.config import ALL_GROUND, Dataset, load_dataset
from utils.datasets.formats.gis import NO_CLASS_FIELD
from utils.datasets.merging import merge_datasets
from utils.datasets.raster_dataset import build_raster_dataset
from utils.datasets.saved_split import has_saved_split
from utils.datasets.tool_exports import is_tool_export, load_tool_export
from utils.io.files import get_packaged_path
from utils.io.imagery.readers import IMAGE_SUFFIXES

GIS_KEYS, VAL_KEYS = ("class_field", "point_box_size", "labeled_area"), ("val_area", "val_fraction")
"""The YAML keys that have a flag."""


def load_selected_dataset(options: DatasetOptions, command: str, run_directory: Path | None = None) -> Dataset:
    """Load the datasets of --data as one. If that is missing, the error has an example that starts with `command`.

    A val split that `run_directory`, or else the run of --weights, has held out is used again.
    """
    entries = options.get_dataset_paths(command)
    rasters = [entry for entry in entries if _is_raster_entry(entry, bool(options.labels))]
    if bool(rasters) != bool(options.labels):
        raise SkyoloError(
            f"--labels and rasters in --data go together, as in: skyolo {command} --data scene.tif --labels "
            "trees.gpkg. For other labels, give --data a dataset YAML, or an export of CVAT or Label Studio."
        )
    parts = _load_yamls([entry for entry in entries if entry not in rasters], options.data_root)
    if options.labels:
        has_one_class = getattr(options, "single_cls", False) and options.class_field is None
        raster_paths, label_paths = ([Path(name).expanduser() for name in names] for names in (rasters, options.labels))
        class_field = NO_CLASS_FIELD if has_one_class else options.class_field
        parts.append(build_raster_dataset(raster_paths, label_paths, class_field))
    if options.val_area and options.val_fraction is not None:
        raise SkyoloError("--val-area and --val-fraction each choose the val split. Give one.")
    for key in (*GIS_KEYS, *VAL_KEYS):
        if (value := getattr(options, key)) is not None:
            parts = _override_key(parts, key, value)
    previous_run, is_scoring = _find_previous_run(options, run_directory), isinstance(options, ValOptions)
    return merge_datasets([replace(part, previous_run=previous_run, scores_previous_run=is_scoring) for part in parts])


def _is_raster_entry(entry: str, has_labels: bool) -> bool:
    """Return whether an entry of --data names rasters. Without --labels, `--data DIOR` is the shipped DIOR.yaml."""
    path = Path(entry).expanduser()
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return True
    if has_labels:
        return path.suffix.lower() not in (".yaml", ".yml")
    return _is_dataset_directory(path) and not is_tool_export(path)


def _is_dataset_directory(path: Path) -> bool:
    return path.is_dir() and not get_packaged_path(f"data/{path.name}.yaml").is_file()


def _load_entry(entry: str, root: str | None) -> Dataset:
    """Load a YAML, or the directory that an annotation tool exported."""
    if not _is_dataset_directory(path := Path(entry).expanduser()):
        return load_dataset(entry, root)
    if root:
        raise SkyoloError(f"--data-root applies to a dataset YAML, but --data {entry} is a directory.")
    return load_tool_export(path)


def _load_yamls(files: list[str], roots: tuple[str, ...] | None) -> list[Dataset]:
    if roots and len(roots) != len(files):
        raise SkyoloError(
            f"--data-root needs one directory for each of the {len(files)} YAML(s) in --data, not {len(roots)}."
        )
    parts = [_load_entry(file, roots[index] if roots else None) for index, file in enumerate(files)]
    if len({(part.file.resolve(), part.root.resolve()) for part in parts}) < len(parts):
        raise SkyoloError("--data lists the same dataset twice.")
    return parts


def _override_key(parts: list[Dataset], key: str, value: str | float) -> list[Dataset]:
    """Set the YAML key `key` in each dataset that it applies to. Raises SkyoloError if there is none."""
    if key.endswith("_area") and value != ALL_GROUND:
        value = str(Path(str(value)).expanduser().absolute())
    if key in VAL_KEYS:
        targets, requirement = [part for part in parts if part.holds_out_val], "with a train: split and no val: split"
    else:
        targets, requirement = [part for part in parts if part.is_gis], "of rasters with vector labels"
        if key == "labeled_area":
            targets = targets or parts  # georeferenced images can have one, whatever the format of their labels
    if not targets:
        raise SkyoloError(f"{format_flag_name(key)} needs a dataset {requirement}, which {parts[0].file} is not.")
    update = (dict.fromkeys(VAL_KEYS) if key in VAL_KEYS else {}) | {key: value}
    return [replace(part, config=part.config.model_copy(update=update)) if part in targets else part for part in parts]


def _find_previous_run(options: DatasetOptions, run_directory: Path | None) -> Path | None:
    """Return `run_directory` or the run directory of --weights, whichever first has a saved split."""
    directories = [run_directory] if run_directory else []
    if weights := getattr(options, "weights", None):
        file = Path(weights if isinstance(weights, str) else weights[0]).expanduser().absolute()
        if file.parent.name == "weights":
            directories.append(file.parent.parent)
    return next(filter(has_saved_split, directories), None)
