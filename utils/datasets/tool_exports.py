"""A dataset with no YAML of the user's: a directory as CVAT or Label Studio exports it."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from utils.datasets.class_lists import MAX_CLASS_LIST_BYTES
from utils.datasets.config import SPLITS, Dataset, DatasetConfig, load_dataset
from utils.datasets.formats.coco import read_category_names
from utils.datasets.formats.cvat import MAX_XML_BYTES
from utils.io.config import load_yaml, validate_config
from utils.io.files import read_lines
from utils.io.input_errors import InputFileError
from utils.io.xml_files import load_xml

FORMATS_BY_PATTERN = {
    "data.yaml": "yolo",  # CVAT's Ultralytics YOLO, and detect.py --save-dataset
    "obj.names": "yolo",  # CVAT's YOLO 1.1
    "classes.txt": "yolo",  # Label Studio's YOLO and YOLO OBB
    "annotations/instances_*.json": "coco",  # CVAT's COCO
    "result.json": "coco",  # Label Studio's COCO
    "annotations.xml": "cvat",  # CVAT for images
}
"""The files that identify an export and name its classes."""
SPLITS_BY_SUBSET = {"val": "val", "valid": "val", "validation": "val", "test": "test"}  # any other subset is train


def is_tool_export(path: Path) -> bool:
    """Return whether `path` is a directory that `load_tool_export` recognizes."""
    return any(any(path.glob(pattern)) for pattern in FORMATS_BY_PATTERN)


def load_tool_export(directory: Path) -> Dataset:
    """Return the dataset in `directory`, for which `is_tool_export` holds. Its subsets become the splits."""
    root = directory.absolute()
    pattern = next(pattern for pattern in FORMATS_BY_PATTERN if any(root.glob(pattern)))
    files, label_format = sorted(root.glob(pattern)), FORMATS_BY_PATTERN[pattern]
    if pattern == "data.yaml":
        return _load_yaml_export(files[0])
    names = dict.fromkeys(name for file in files for name in _read_class_names(file, label_format))
    if not names:
        raise InputFileError(files[0], "it names no classes.")
    values = {"names": list(names), "format": label_format, **_find_splits(root)}
    if pattern == "result.json":
        values["labels"] = pattern
    return Dataset(validate_config(DatasetConfig, values, files[0]), root, root, yaml_files=())


def _load_yaml_export(file: Path) -> Dataset:
    """CVAT gives each subset a key with the name that its user chose, such as Train, and a list as its value."""
    values = load_yaml(file, as_text=True)
    subsets = [key for key, value in values.items() if value == f"{key}.txt"]
    if set(subsets) <= set(SPLITS):
        return load_dataset(file)
    splits = _group_subsets({subset: values[subset] for subset in subsets})
    return Dataset(
        validate_config(DatasetConfig, {"names": values.get("names"), **splits}, file), file, file.parent, ()
    )


def _read_class_names(file: Path, label_format: str) -> Iterable[str]:
    if label_format == "yolo":
        return [line for _, line in read_lines(file, MAX_CLASS_LIST_BYTES)]
    if label_format == "cvat":
        return [name.text or "" for name in load_xml(file, MAX_XML_BYTES).iterfind("meta/*/labels/label/name")]
    return read_category_names(file)


def _find_splits(root: Path) -> dict[str, list[str]]:
    """Return the image directories of each split, relative to `root`."""
    directories = [*root.glob("obj_*_data"), *root.glob("images/[!.]*")]
    if not directories:
        raise InputFileError(root, "it has no images/. Export it again with its images, or copy them to images/.")
    if not all(map(Path.is_dir, directories)):
        return {"train": ["images"]}
    return _group_subsets(
        {re.sub(r"^obj_(.*)_data$", r"\1", path.name): path.relative_to(root).as_posix() for path in directories}
    )


def _group_subsets(paths_by_subset: Mapping[str, str]) -> dict[str, list[str]]:
    splits = defaultdict(list)
    for subset, path in sorted(paths_by_subset.items()):
        splits[SPLITS_BY_SUBSET.get(subset.lower(), "train")].append(path)
    return splits
