"""Listing and filtering the images of a split."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from utils.core.errors import SkyoloError, format_list
from utils.datasets.config import Dataset, SplitConfig
from utils.datasets.labels import LabelIssue
from utils.io.files import compute_digest
from utils.io.imagery.readers import IMAGE_SUFFIXES
from utils.io.input_errors import InputFileError
from utils.io.listing import list_files, read_list_entries, resolve_list_entry

DEFAULT_IMAGE_DIRECTORY = "JPEGImages"  # where Pascal VOC's lists of stems point
CVAT_LIST_PREFIX = "data/"  # CVAT's YOLO exports list data/obj_train_data/1.jpg, but have no data directory
TILE_NAME_PATTERN = re.compile(r"(.+?)__[\d.]+__\d+___\d+")  # as DOTA's devkit and MMRotate name their tiles
ROBOFLOW_MARKER = ".rf."  # a_jpg.rf.<hash>.jpg is an augmented variant of a.jpg


def get_scene_name(image: Path) -> str:
    """Return the name that all tiles and variants of one source image share; the stem of any other image."""
    stem, marker, _ = image.stem.partition(ROBOFLOW_MARKER)
    match = TILE_NAME_PATTERN.fullmatch(stem.rpartition("_")[0] if marker else stem)
    return match[1] if match else stem + marker


def group_by_stem(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """Group `paths` by file name without suffix, keeping their order."""
    groups = defaultdict(list)
    for path in paths:
        groups[path.stem].append(path)
    return groups


def select_images(dataset: Dataset, split: str) -> tuple[list[Path], list[LabelIssue]]:
    """Return the split's images after its filters, and an issue for each list entry that names no image."""
    listings = [ImageCatalog(part).select_images(split) for part in dataset.parts]
    return [image for images, _ in listings for image in images], [issue for _, issues in listings for issue in issues]


class ImageCatalog:
    """Lists the images of a dataset's splits, and reads each directory and list file once."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.list_files: list[Path] = []
        """The list files read so far."""
        self._entries: dict[str, tuple[list[Path], list[LabelIssue]]] = {}

    def select_images(self, split: str) -> tuple[list[Path], list[LabelIssue]]:
        """Return the split's images after its filters, and an issue for each list entry that names no image."""
        split_config: SplitConfig | None = getattr(self.dataset.config, split)
        if split_config is None:
            raise InputFileError(self.dataset.file, f"it has no '{split}:' split.")
        listings = [self._read_entry(entry) for entry in split_config.images]
        images = list(dict.fromkeys(image for entry_images, _ in listings for image in entry_images))
        issues = [issue for _, entry_issues in listings for issue in entry_issues]
        if not images:
            example = f" {issues[0]}" if issues else ""
            entries = format_list(split_config.images)
            raise self.dataset.create_missing_data_error(
                f"found no images for the {split} split ({entries}) in {self.dataset.root}.{example}"
            )
        return self._apply_filters(images, split_config), issues

    def list_available_images(self, splits: Iterable[str]) -> list[Path]:
        """Return the images of `splits` before any filter. A split that is missing or unreadable adds none."""
        images: dict[Path, None] = {}
        for split_config in filter(None, (getattr(self.dataset.config, split) for split in splits)):
            for entry in split_config.images:
                with suppress(SkyoloError):
                    images |= dict.fromkeys(self._read_entry(entry)[0])
        return list(images)

    def _read_entry(self, entry: str) -> tuple[list[Path], list[LabelIssue]]:
        if entry not in self._entries:
            path = self.dataset.resolve_path(entry)
            if not path.exists():
                raise self.dataset.create_missing_data_error(f"{path} does not exist.")
            if path.is_dir():
                self._entries[entry] = list_files(path, IMAGE_SUFFIXES), []
            else:
                self._entries[entry] = ([path], []) if path.suffix.lower() in IMAGE_SUFFIXES else self._read_list(path)
        return self._entries[entry]

    def _read_list(self, list_file: Path) -> tuple[list[Path], list[LabelIssue]]:
        self.list_files.append(list_file)
        images, issues = [], []
        for line_number, name in read_list_entries(list_file):
            matches = self._find_by_stem(name) or self._find_by_path(name, list_file)
            if len(matches) == 1:
                images += matches
            elif matches:
                message = f"'{name[:200]}' could be {matches[0]} or {matches[1]}. List the image's path."
                issues.append(LabelIssue(list_file, f"line {line_number}", message))
            else:
                issues.append(LabelIssue(list_file, f"line {line_number}", f"there is no image '{name[:200]}'."))
        return images, issues

    @cached_property
    def _stem_indexes(self) -> list[tuple[Path, dict[str, list[Path]]]]:
        directories = map(self.dataset.resolve_path, self.dataset.config.images or [DEFAULT_IMAGE_DIRECTORY])
        return [(directory, group_by_stem(list_files(directory, IMAGE_SUFFIXES))) for directory in directories]

    def _find_by_stem(self, name: str) -> list[Path]:
        """Return the images that `name`, such as 1 or site1/1, matches: one from each directory with that stem."""
        subdirectory, _, stem = name.rpartition("/")
        for directory, index in self._stem_indexes:
            images = index.get(stem, [])
            if images and (subdirectory or len(images) > 1):
                stated_path = directory / name
                if matches := [image for image in images if image.parent == stated_path.parent]:
                    return matches[:1]
                if subdirectory:
                    continue
                first_image_by_directory = {image.parent: image for image in reversed(images)}
                images = list(first_image_by_directory.values())
            if images:
                return images
        return []

    def _find_by_path(self, name: str, list_file: Path) -> list[Path]:
        file = None
        # Before resolve_list_entry tries the working directory, whose data/ may hold another export.
        if name.startswith(CVAT_LIST_PREFIX) and not os.path.isfile(list_file.parent / name):
            candidates = (self.dataset.root / name, list_file.parent / name.removeprefix(CVAT_LIST_PREFIX))
            file = next(filter(os.path.isfile, candidates), None)
        file = file or resolve_list_entry(name, list_file, self.dataset.root)
        return [file.absolute()] if file else []

    def _apply_filters(self, images: list[Path], split_config: SplitConfig) -> list[Path]:
        if split_config.share:
            images = _select_fraction(images, *split_config.share)
        if split_config.numbers:
            first, last = split_config.numbers
            images = [image for image in images if image.stem.isdecimal() and first <= int(image.stem) <= last]
        if split_config.only:
            included = self._read_stems(split_config.only)
            images = [image for image in images if image.stem in included]
        excluded = self._read_stems(split_config.without)
        return [image for image in images if image.stem not in excluded] if excluded else images

    def _read_stems(self, list_names: list[str]) -> set[str]:
        stems = set()
        for list_name in list_names:
            directories = [*(yaml_file.parent for yaml_file in self.dataset.yaml_files), self.dataset.root]
            candidates = [directory / list_name for directory in directories]
            file = next(filter(Path.is_file, candidates), candidates[0])
            self.list_files.append(file)
            stems |= {form for _, name in read_list_entries(file) for form in (name, Path(name).stem)}
        return stems


def _select_fraction(images: list[Path], start: float, stop: float) -> list[Path]:
    """Keep the range `start` to `stop`, in 0-1, of each directory's scenes, ordered by a hash of their names."""
    scenes = defaultdict(set)
    for image in images:
        scenes[image.parent].add(get_scene_name(image))
    selected_scenes = {}
    for directory, names in scenes.items():
        shuffled_names = sorted(names, key=compute_digest)
        selected_scenes[directory] = set(shuffled_names[round(start * len(names)) : round(stop * len(names))])
    return [image for image in images if get_scene_name(image) in selected_scenes[image.parent]]
