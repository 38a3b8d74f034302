"""Deciding which image a label belongs to when several images have the same name, as site1/1.jpg and site2/1.jpg do."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path, PurePath

from utils.core.errors import SkyoloError
from utils.datasets.duplicates import have_same_content
from utils.io.imagery.readers import IMAGE_SUFFIXES

IMAGE_DIRECTORY_NAMES = ("images", "JPEGImages", "positive image set")
Parts = tuple[str, ...]


class AmbiguousLabelsError(SkyoloError):
    """The paths do not tell which labels belong to an image."""


class PathMatcher:
    """Compares directories by their trailing names and then by their leading names.

    Names that only state a role, such as images and labels, are ignored, so images/site1 equals labels/site1.
    """

    def __init__(self, label_directory_names: Iterable[str]) -> None:
        self._label_names = {part.lower() for name in label_directory_names for part in name.split("/")}
        self._role_names = self._label_names | {name.lower() for name in IMAGE_DIRECTORY_NAMES}
        self._get_parts = cache(self._remove_role_names)
        self.find_mirror_directories = cache(self._find_mirror_directories)
        self.list_image_stems = cache(_list_image_stems)

    def assign_labels(self, images: Sequence[Path], labels: Sequence[PurePath]) -> dict[Path, list[PurePath]]:
        """Return, for each image, the labels that match it at least as well as they match any other image."""
        if len(images) == 1:
            return {images[0]: list(labels)}
        by_suffix = _index_by_prefix((self._get_parts(image.parent)[::-1], image) for image in images)
        by_prefix: dict[Parts, dict[Parts, list[Path]]] = {}
        assigned = defaultdict(list)
        for label in labels:
            parts = self._get_parts(label.parent)
            suffix = _find_longest_prefix(by_suffix, parts[::-1])
            if suffix not in by_prefix:
                by_prefix[suffix] = _index_by_prefix(
                    (self._get_parts(image.parent), image) for image in by_suffix[suffix]
                )
            prefix = _find_longest_prefix(by_prefix[suffix], parts)
            for image in _resolve_tie(label, by_prefix[suffix][prefix]):
                assigned[image].append(label)
        return assigned

    def select_best(self, image: Path, labels: Sequence[PurePath]) -> PurePath:
        """Return the label whose directory is most similar to the image's; of equal ones, the least deep."""
        if len(labels) == 1:
            return labels[0]
        image_parts = self._get_parts(image.parent)

        def compute_rank(label: PurePath) -> tuple[int, int, int]:
            parts = self._get_parts(label.parent)
            return _count_common(image_parts[::-1], parts[::-1]), _count_common(image_parts, parts), -len(label.parts)

        best, second = sorted(labels, key=compute_rank, reverse=True)[:2]
        if compute_rank(best) == compute_rank(second):
            raise AmbiguousLabelsError(
                f"both {second} and {best} could be its labels. Remove one, or name the right one under labels:."
            )
        return best

    def _remove_role_names(self, directory: PurePath) -> Parts:
        return tuple(part for part in directory.parts if part.lower() not in self._role_names)

    def _find_mirror_directories(self, image_directory: Path, label_directory: PurePath) -> list[Path]:
        """Return other image directories that the relative `label_directory` names: images/site1, for site1."""
        parts = self._get_parts(label_directory)
        if not parts or self._get_parts(image_directory)[-len(parts) :] == parts:
            return []
        spellings = {label_directory} | {
            PurePath(*(name if part.lower() in self._label_names else part for part in label_directory.parts))
            for name in IMAGE_DIRECTORY_NAMES
        }
        candidates = {
            parent / spelling for parent in (image_directory, *image_directory.parents) for spelling in spellings
        }
        return sorted(
            candidate
            for candidate in candidates
            if self.list_image_stems(candidate) and not candidate.samefile(image_directory)
        )


def _resolve_tie(label: PurePath, images: list[Path]) -> Collection[Path]:
    """Return the images that `label` is assigned to among `images`, which all match it equally well."""
    top_directory = min((image.parent for image in images), key=lambda directory: len(directory.parts))
    if all(image.is_relative_to(top_directory) for image in images):
        return [image for image in images if image.parent == top_directory]
    if not have_same_content(images[:1], images[1:]):
        other_image = next(image for image in images if image.parent != images[0].parent)
        raise AmbiguousLabelsError(
            f"the labels of {label} could be those of {images[0]} or of {other_image}. Give the labels the same "
            "subdirectories as the images, or give labels: for each split."
        )
    return images


def _index_by_prefix(items: Iterable[tuple[Parts, Path]]) -> dict[Parts, list[Path]]:
    index = defaultdict(list)
    for parts, image in items:
        for length in range(len(parts) + 1):
            index[parts[:length]].append(image)
    return index


def _find_longest_prefix(index: Collection[Parts], parts: Parts) -> Parts:
    return next(parts[:length] for length in range(len(parts), -1, -1) if parts[:length] in index)


def _count_common(first: Parts, second: Parts) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False)))


def _list_image_stems(directory: Path) -> frozenset[str]:
    try:
        names = os.listdir(directory)
    except (OSError, ValueError):
        return frozenset()
    return frozenset(stem for stem, suffix in map(os.path.splitext, names) if suffix.lower() in IMAGE_SUFFIXES)
