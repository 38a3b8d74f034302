"""The one lookup from an image to its label files, and to its entry in a file that covers many images."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path, PurePath

from utils.datasets.config import SPLITS
from utils.datasets.formats import LabelFormat
from utils.datasets.formats.vector_sources import GEODATABASE_SUFFIX
from utils.datasets.path_matching import AmbiguousLabelsError, PathMatcher
from utils.datasets.selection import ImageCatalog, group_by_stem
from utils.io.input_errors import InputFileError
from utils.io.listing import list_files


def is_label_directory(path: Path) -> bool:
    """Return whether `path` is a directory of label files. A file geodatabase is a directory, but one source."""
    return path.is_dir() and path.suffix.lower() != GEODATABASE_SUFFIX


class LabelFinder:
    """Finds the label files of one split's images. Without `labels:`, it tries the format's default paths.

    With `labels:`, it returns every listed file, and the image's file from the first listed directory that has one.
    A label file is never assigned to an image if it matches another image of that name better.
    """

    def __init__(self, catalog: ImageCatalog, split: str, format_class: type[LabelFormat]) -> None:
        self._catalog, self._format_class = catalog, format_class
        self._matcher = PathMatcher(format_class.directory_names)
        self._locations = catalog.dataset.resolve_label_paths(split)
        existing_paths = list(filter(Path.exists, self._locations))
        for path in self._locations:
            # If no location exists, read_split reports the dataset's expected layout instead.
            if existing_paths and path not in existing_paths and path.suffix.lower() in format_class.suffixes:
                raise InputFileError(catalog.dataset.file, f"labels: lists {path}, which does not exist.")
        self._shared_files = [path for path in existing_paths if not is_label_directory(path)]
        self._files_by_stem: dict[Path, dict[str, list[Path]]] = {}
        self._directories = self._drop_other_versions(list(filter(is_label_directory, existing_paths)))
        if self._shared_files and format_class.is_per_image and sum(map(len, self._images_by_stem.values())) > 1:
            # Each listed file labels one image, so they are matched by stem like the files of a directory.
            self._directories.insert(0, Path())
            self._files_by_stem[Path()] = group_by_stem(self._shared_files)
            self._shared_files = []
        self._assignments: dict[tuple[Path, str], dict[Path, list[PurePath]]] = {}
        self._images_by_file: dict[str, dict[Path, list[Path]]] = {}

    def _drop_other_versions(self, directories: list[Path]) -> list[Path]:
        """Drop each directory that labels an image which an earlier one labels too, as DOTA's v1.0 does after v1.5."""
        if len(directories) < 2:
            return directories
        unique_stems = {stem for stem, images in self._images_by_stem.items() if len(images) == 1}
        kept_directories, labeled_stems = [], set[str]()
        for directory in directories:
            stems = self._index_directory(directory).keys() & unique_stems
            if not stems & labeled_stems:
                kept_directories.append(directory)
                labeled_stems |= stems
        return kept_directories

    def _index_directory(self, directory: Path) -> dict[str, list[Path]]:
        if directory not in self._files_by_stem:
            self._files_by_stem[directory] = group_by_stem(list_files(directory, self._format_class.suffixes))
        return self._files_by_stem[directory]

    def get_expected_path(self, image: Path) -> Path:
        """Return the most likely location of the labels of `image`, for an error message."""
        return self._locations[0] if self._locations else next(self._format_class.generate_default_paths(image))

    def find_files(self, image: Path) -> list[Path]:
        """Return the label files to read for `image`; an empty list if it has none."""
        if not self._locations:
            return self._find_in_default_locations(image)
        for directory in self._directories:
            if file := self._find_in_directory(directory, image):
                return [*self._shared_files, file]
        return self._shared_files

    def select_entry(self, file: Path, image: Path, stated_paths: Sequence[PurePath]) -> PurePath | None:
        """Return the one of `stated_paths`, the entries of `file` with the name of `image`, that is that image."""
        if image.name not in self._images_by_file:
            self._images_by_file[image.name] = self._group_same_name_images(image)
        images = self._images_by_file[image.name].get(file, [image])
        assigned_paths = self._get_assigned_labels((file, image.name), image, images, stated_paths)
        paths = [path for path in assigned_paths if not self._exists_in_mirror(image, path.parent)]
        return self._matcher.select_best(image, paths) if paths else None

    def _group_same_name_images(self, image: Path) -> dict[Path, list[Path]]:
        """Group the images that have the name of `image` by label file. The result is empty if the name is unique."""
        images_by_file = defaultdict(list)
        same_name_images = [other for other in self._images_by_stem[image.stem] if other.name == image.name]
        if len(same_name_images) > 1:
            for other in same_name_images:
                for label_file in self.find_files(other):
                    images_by_file[label_file].append(other)
        return images_by_file

    def _exists_in_mirror(self, image: Path, label_directory: PurePath) -> bool:
        """Return whether the relative `label_directory` names another image directory that has the stem of `image`."""
        mirrors = self._matcher.find_mirror_directories(image.parent, label_directory)
        return any(image.stem in self._matcher.list_image_stems(mirror) for mirror in mirrors)

    @cached_property
    def _images_by_stem(self) -> dict[str, list[Path]]:
        """The images of every split that takes its labels from the same locations."""
        dataset = self._catalog.dataset
        splits = [split for split in SPLITS if dataset.resolve_label_paths(split) == self._locations]
        return group_by_stem(self._catalog.list_available_images(splits))

    def _get_assigned_labels(
        self, key: tuple[Path, str], image: Path, images: Sequence[Path], labels: Sequence[PurePath]
    ) -> Sequence[PurePath]:
        if len(images) == 1:
            return labels
        if key not in self._assignments:
            self._assignments[key] = self._matcher.assign_labels(images, labels)
        return self._assignments[key].get(image, [])

    def _find_in_default_locations(self, image: Path) -> list[Path]:
        file = next(filter(os.path.isfile, self._format_class.generate_default_paths(image)), None)
        if file is None:
            return []
        # Of scene.geojson and scene.gpkg, either may be the one that was edited.
        other_files = (
            file.with_suffix(suffix) for suffix in self._format_class.suffixes if suffix != file.suffix.lower()
        )
        return [Path(self._matcher.select_best(image, [file, *filter(os.path.isfile, other_files)]))]

    def _find_in_directory(self, directory: Path, image: Path) -> Path | None:
        if not (files := self._index_directory(directory).get(image.stem)):
            return None
        same_stem_images = self._images_by_stem[image.stem]
        assigned = self._get_assigned_labels((directory, image.stem), image, same_stem_images, files)
        image_files = [file for file in assigned if not self._belongs_to_unlisted_image(file, directory, image)]
        return Path(self._matcher.select_best(image, image_files)) if image_files else None

    def _belongs_to_unlisted_image(self, file: PurePath, directory: Path, image: Path) -> bool:
        """Detect a `file` labels/site1/1.txt for site2/1.jpg, while site1/1.jpg is on disk but in no split."""
        if not directory.parts or not (subdirectory_parts := file.parts[len(directory.parts) : -1]):
            return False
        subdirectory = PurePath(*subdirectory_parts)
        if self._exists_in_mirror(image, subdirectory):
            return True
        mirrors = self._matcher.find_mirror_directories(image.parent, subdirectory)
        if other_mirrors := [mirror for mirror in mirrors if mirror != file.parent and mirror not in image.parents]:
            raise AmbiguousLabelsError(
                f"{file} has its name, but is among the labels of {other_mirrors[0]}. If it labels this image, move it "
                "or list its directory under labels:; otherwise delete it."
            )
        return False
