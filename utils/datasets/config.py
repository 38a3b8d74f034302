"""The schema of the dataset YAML, and its loader."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, field_validator, model_validator

from utils.core.console import log
from utils.core.errors import SkyoloError, format_list
from utils.io.config import is_similar_key, load_base_chain, load_yaml, validate_config
from utils.io.files import find_yaml

SPLITS = ("train", "val", "test")
ALL_GROUND = "all"
"""The `labeled_area` of rasters in which every object has a label."""
StringList = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Fraction = Annotated[float, Field(ge=0, le=1)]


def normalize_class_name(name: str) -> str:
    """Return a key that ignores case, spaces, hyphens, underscores and the Unicode normalization form."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFC", name)).casefold() or name


class SplitConfig(BaseModel):
    """The images of one split: directories, list files or image files, and the filters to apply to them."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    images: StringList = Field(min_length=1)
    only: StringList = []
    without: StringList = []
    numbers: tuple[int, int] | None = None
    share: tuple[Fraction, Fraction] | None = None

    @model_validator(mode="before")
    @classmethod
    def _wrap_paths(cls, value: object) -> object:
        return {"images": value} if isinstance(value, str | list) else value


class DatasetConfig(BaseModel):
    """The keys of a dataset YAML, validated. docs/datasets.md describes each."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    names: list[str] = Field(min_length=1)
    nc: int | None = None
    aliases: dict[str, str] = {}
    ignore: StringList = []
    format: str = "yolo"
    path: str | None = None
    train: SplitConfig | None = None
    val: SplitConfig | None = None
    test: SplitConfig | None = None
    images: StringList = []
    labels: StringList | dict[Literal["train", "val", "test"], StringList] = []
    unlabelled: Literal["background", "skip"] | None = None
    check_size: bool = True
    class_field: str | None = None
    point_box_size: float | None = Field(None, ge=0.001, le=100_000)
    labeled_area: str | None = None
    val_area: str | None = None
    val_fraction: Fraction | None = None
    kpt_shape: tuple[PositiveInt, PositiveInt] | None = None
    count_difficult: bool = False
    crop: int | None = Field(None, ge=64)
    protocol: Literal["coco", "yolov5", "voc07", "dota"] = "coco"
    licence: str | None = None
    source: str | None = None
    layout: str | None = None

    @field_validator("names", mode="before")
    @classmethod
    def _convert_names_map(cls, names: object) -> object:
        if not isinstance(names, dict):
            return names
        if set(names) != {str(index) for index in range(len(names))}:
            raise ValueError(f"number the classes from 0 to {len(names) - 1}, with no gaps.")
        return [names[str(index)] for index in range(len(names))]

    @model_validator(mode="after")
    def _validate_classes(self) -> "DatasetConfig":
        class_keys = set(map(normalize_class_name, self.names))
        if unknown_names := [name for name in self.aliases.values() if normalize_class_name(name) not in class_keys]:
            raise ValueError(f"aliases: {format_list(unknown_names)} is not in names.")
        if self.nc not in (None, len(self.names)):
            raise ValueError(
                f"nc is {self.nc}, but names: lists {len(self.names)} classes. A missing name would shift every class "
                "id after it, so list all classes (ignore: leaves one out), or correct nc."
            )
        return self

    @model_validator(mode="after")
    def _validate_val_split(self) -> "DatasetConfig":
        if len(keys := [key for key in ("val", "val_area", "val_fraction") if getattr(self, key) is not None]) > 1:
            raise ValueError(f"{' and '.join(keys)} each choose the val split. Keep one.")
        return self


@dataclass(frozen=True)
class Dataset:
    """A loaded dataset YAML `file`, and the `root` directory that its paths are relative to."""

    config: DatasetConfig
    file: Path
    root: Path
    yaml_files: tuple[Path, ...]
    """`file`, then the files that it builds on through `base:`."""
    merged_datasets: tuple["Dataset", ...] = ()
    """If it has any, they hold the images and labels, and `config` holds only their classes and protocol."""
    previous_run: Path | None = None
    """The run directory that is resumed or that the weights are from. Its held-out val split is used again."""
    scores_previous_run: bool = False
    """Whether weights are scored instead of trained, so that the labeled area of `previous_run` is used again too."""

    @property
    def parts(self) -> tuple["Dataset", ...]:
        """The datasets that were merged into this one, or else this one alone."""
        return self.merged_datasets or (self,)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.config.names)

    @property
    def is_gis(self) -> bool:
        """Whether its labels are vector features on rasters."""
        return self.config.format.lower() == "gis"

    @property
    def holds_out_val(self) -> bool:
        """Whether val is a part of the images that `train:` lists."""
        return self.config.val is None and self.config.train is not None

    @property
    def label_key(self) -> str:
        """The names of its label files, by which a run's saved labeled area is matched to them."""
        return ", ".join(path.name for path in self.resolve_label_paths("train")) or self.file.name

    @property
    def scores_on_test(self) -> bool:
        """Whether val is the test split, in which case training must not select a checkpoint by it."""
        return any(part.config.val and part.config.val == part.config.test for part in self.parts)

    def resolve_path(self, entry: str) -> Path:
        """Resolve a path from the YAML against `root`. The result may not exist."""
        path = self.root / Path(entry.replace("\\", "/")).expanduser()
        if not path.exists() and entry.startswith("../") and (self.root / entry[3:]).exists():
            return self.root / entry[3:]  # as Roboflow writes them
        return path

    def resolve_label_paths(self, split: str) -> list[Path]:
        """Return the files and directories that `labels:` lists for `split`."""
        labels: Any = self.config.labels
        entries = labels.get(split, []) if isinstance(labels, dict) else labels
        return [self.resolve_path(entry.replace("{split}", split)) for entry in entries]

    def create_missing_data_error(self, reason: str) -> SkyoloError:
        """Return an error for `reason` that also states the dataset's expected layout and its source."""
        if not self.yaml_files:
            return SkyoloError(f"{self.file.name}: {reason}")
        lines = [
            f"{self.file.name}: {reason}",
            "Give the dataset's directory with --data-root, or as path: in the YAML.",
        ]
        if self.config.layout:
            lines += ["It should hold:", *(f"  {line}" for line in self.config.layout.splitlines())]
        if self.config.source:
            lines.append(f"Get it from {self.config.source}")
        return SkyoloError("\n".join(lines))


def _remove_foreign_keys(data: dict[Any, Any]) -> dict[Any, Any]:
    """Drop other tools' keys. A similar key, such as `name`, is kept as a typo only if `names` is missing."""
    unused_keys = [key for key in DatasetConfig.model_fields if key not in data]
    return {
        key: value
        for key, value in data.items()
        if key in DatasetConfig.model_fields or is_similar_key(key, unused_keys)
    }


def load_dataset(name: str | Path, root: str | Path | None = None) -> Dataset:
    """Read a dataset YAML. `root` overrides its `path`."""
    file = find_yaml(name, "data")
    merged_keys: dict[Any, Any] = {}
    files: list[Path] = []
    yaml_directory = file.parent
    for path, data in load_base_chain(file, "data", lambda path: load_yaml(path, as_text=True)):
        if "names" in data:
            merged_keys.pop("nc", None)  # a base's nc counts the base's names
        merged_keys |= data
        files.insert(0, path)
        yaml_directory = path.parent if "path" in data else yaml_directory
    merged_keys = {
        "licence" if key == "license" else key: value for key, value in merged_keys.items() if value is not None
    }
    known_keys = _remove_foreign_keys(merged_keys)
    if unused_keys := [key for key in merged_keys if key not in known_keys]:
        log.info(f"{file}: skyolo does not use {format_list(unused_keys)}.")
    config = validate_config(DatasetConfig, known_keys, file)
    if root is None:
        stated_root = Path((config.path or ".").replace("\\", "/")).expanduser()
        root = yaml_directory / stated_root if (yaml_directory / stated_root).is_dir() else stated_root
    return Dataset(config, file, Path(root).expanduser().absolute(), tuple(files))
