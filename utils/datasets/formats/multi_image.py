"""The base class of formats in which one file lists many images by path, such as COCO's."""

import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple

from utils.datasets.classes import ClassLookup
from utils.datasets.config import DatasetConfig
from utils.datasets.formats.base import LabelFormat
from utils.datasets.labels import Annotation, LabelIssue
from utils.io.imagery.readers import ImageReader

EntrySelector = Callable[[Path, Path, Sequence[PurePath]], PurePath | None]
"""Given a label file, an image and the paths of that name in the file, returns the path that is that image."""


class ImageEntry(NamedTuple):
    """One image, as a label file describes it."""

    path: str
    image_id: int | str
    size: tuple[float, float]
    """Width and height; 0 where the file states none."""
    annotations: list[Annotation | LabelIssue]


class MultiImageFormat(LabelFormat):
    """Parses each file once and indexes its entries by image name. A subclass implements `load_entries`."""

    unlabeled_policy = "skip"

    def __init__(self, config: DatasetConfig, classes: ClassLookup, select_entry: EntrySelector) -> None:
        super().__init__(config, classes)
        self._select_entry = select_entry
        self._indexes: dict[Path, dict[str, dict[PurePath, list[ImageEntry]]]] = {}
        self._image_ids: dict[Path, int | str] = {}

    def load_entries(self, file: Path) -> list[ImageEntry]:
        """Parse all of `file`."""
        raise NotImplementedError

    def read(self, file: Path, image: ImageReader) -> list[Annotation | LabelIssue] | None:
        if file not in self._indexes:
            self._indexes[file] = _index_by_name(self.load_entries(file))
        path, index = Path(str(image.name)), self._indexes[file]
        # CVAT lists video frames without a suffix.
        entries_by_path = index.get(_normalize_name(path.name)) or index.get(_normalize_name(path.stem))
        if not entries_by_path or (stated_path := self._select_entry(file, path, list(entries_by_path))) is None:
            return None
        annotations: list[Annotation | LabelIssue] = []
        for entry in entries_by_path[stated_path]:  # merged files may list one image several times
            self._image_ids.setdefault(path, entry.image_id)
            annotations += [*self.check_image_size(file, entry.size, image), *entry.annotations]
        return annotations

    def get_image_id(self, image: Path) -> int | str:
        return self._image_ids.get(image, super().get_image_id(image))


def find_export_roots(image: Path) -> list[Path]:
    """Return the directories whose images/ subdirectory contains `image`, the nearest first."""
    return [parent.parent for parent in image.parents if parent.name.lower() == "images"]


def _normalize_name(name: str) -> str:
    """macOS stores an accented letter in a file name as two code points, and label files hold it as one."""
    return unicodedata.normalize("NFC", name)


def _index_by_name(entries: list[ImageEntry]) -> dict[str, dict[PurePath, list[ImageEntry]]]:
    index: dict[str, dict[PurePath, list[ImageEntry]]] = defaultdict(dict)
    for entry in entries:
        path = PurePosixPath(entry.path.replace("\\", "/"))
        index[_normalize_name(path.name)].setdefault(path, []).append(entry)
    return index
