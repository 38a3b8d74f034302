"""Finding the class list that came with an export of YOLO labels, whose class ids index it."""

import os
from functools import cache
from pathlib import Path

from utils.core.errors import SkyoloError
from utils.datasets.classes import ClassList
from utils.datasets.config import SPLITS, Dataset, DatasetConfig
from utils.io.config import load_yaml, validate_config
from utils.io.files import read_lines

TEXT_LIST_NAMES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
YAML_LIST_NAMES = ("data.yaml", "data.yml", "dataset.yaml")
MAX_CLASS_LIST_BYTES = 1 << 20


class ClassListError(SkyoloError):
    """The class list `file` cannot be read, and so neither can the labels that index it."""

    def __init__(self, file: Path, cause: SkyoloError) -> None:
        super().__init__(str(cause))
        self.file, self.cause = file, cause


class ClassListFinder:
    """Finds the class list for each label directory of `dataset`, and caches it."""

    def __init__(self, dataset: Dataset) -> None:
        self._yaml_directories = {file.parent.resolve() for file in dataset.yaml_files}
        self._top_directories = {dataset.root.resolve(), *self._yaml_directories}
        self._outer_directories = {parent for directory in self._top_directories for parent in directory.parents}
        self._find_list_files = cache(_find_list_files)
        self._cache: dict[tuple[Path, Path], ClassList | None] = {}

    def find_class_list(self, label_file: Path, image: Path) -> ClassList | None:
        """Return the nearest list in or above the label file's directory, up to the dataset's root or its YAML."""
        key = label_file.parent, image.parent
        if key not in self._cache:
            self._cache[key] = self._search_upward(Path(os.path.abspath(label_file.parent)), image)
        return self._cache[key]

    def _search_upward(self, label_directory: Path, image: Path) -> ClassList | None:
        for directory in (label_directory, *label_directory.parents):
            resolved = directory.resolve()
            is_top = resolved in self._top_directories
            if resolved in self._outer_directories and not is_top:
                break
            # Beside the YAML that the user named, any other YAML describes another use of the data.
            list_names = TEXT_LIST_NAMES if resolved in self._yaml_directories else YAML_LIST_NAMES + TEXT_LIST_NAMES
            for name in list_names:
                file = self._find_list_files(directory).get(name)
                if file and (class_list := _read_class_list(file, image)):
                    return class_list
            if is_top:
                break
        return None


def _find_list_files(directory: Path) -> dict[str, Path]:
    """Return the class lists in `directory`, by their names in lower case."""
    try:
        names = [name for name in os.listdir(directory) if name.lower() in (*YAML_LIST_NAMES, *TEXT_LIST_NAMES)]
    except OSError:
        return {}
    return {name.lower(): directory / name for name in sorted(names)}


def _read_class_list(file: Path, image: Path) -> ClassList | None:
    try:
        return _read_yaml_list(file, image) if file.name.lower() in YAML_LIST_NAMES else _read_text_list(file)
    except SkyoloError as error:
        raise ClassListError(file, error) from error


def _read_text_list(file: Path) -> ClassList | None:
    names = tuple(line for _, line in read_lines(file, MAX_CLASS_LIST_BYTES))
    return ClassList(file, names) if names else None


def _read_yaml_list(file: Path, image: Path) -> ClassList | None:
    """Return None if the YAML has no names, or if its image directories exist and do not contain `image`."""
    data = load_yaml(file, as_text=True)
    if not data.get("names"):
        return None
    paths = [file.parent / data[split] for split in SPLITS if isinstance(data.get(split), str)]
    directories = [path.resolve() for path in paths if os.path.isdir(path)]
    # An export's directories are siblings, and its YAML may leave one out: compare with their parents too.
    scopes = [directory if directory.parent == file.parent.resolve() else directory.parent for directory in directories]
    if scopes and not any(map(image.parent.resolve().is_relative_to, scopes)):
        return None
    config = validate_config(
        DatasetConfig, {key: data[key] for key in ("names", "nc", "kpt_shape") if data.get(key)}, file
    )
    return ClassList(file, tuple(config.names), config.kpt_shape)
