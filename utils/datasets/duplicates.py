"""Finding image files that have the same content, while reading as few bytes as possible."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from pathlib import Path

SAMPLE_BYTES = 4096


def find_duplicates(paths: Collection[Path], other_paths: Collection[Path]) -> set[Path]:
    """Return the members of either collection whose content is also in the other one.

    Files are compared by size, then by a sample of their bytes, and only then by a hash of all of them.
    """
    first, second = set(paths), set(other_paths)
    groups = [list(first | second)]
    for get_key in (_get_size, _read_sample, _hash_content):
        groups = [
            subgroup
            for group in groups
            for subgroup in _group_by_key(group, get_key)
            if not first.isdisjoint(subgroup) and not second.isdisjoint(subgroup)
        ]
    return {path for group in groups for path in group}


def have_same_content(paths: Collection[Path], other_paths: Collection[Path]) -> bool:
    """Return whether each file of either collection has a duplicate in the other one."""
    other_sizes = set(map(_get_size, other_paths))
    if not paths or any(_get_size(path) not in other_sizes for path in paths):
        return False
    return find_duplicates(paths, other_paths) == {*paths, *other_paths}


def _group_by_key(paths: list[Path], get_key: Callable[[Path], Hashable]) -> list[list[Path]]:
    if len(paths) == 1:
        return [paths]
    groups = defaultdict(list)
    for path in paths:
        try:
            groups[get_key(path)].append(path)
        except OSError:  # read_split reports an unreadable image
            groups[path].append(path)
    return list(groups.values())


def _get_size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except OSError:
        return None


def _read_sample(path: Path) -> bytes:
    """Hash the bytes in the middle of the file, because uncompressed images have equal sizes and headers."""
    with path.open("rb") as file:
        file.seek(file.seek(0, os.SEEK_END) // 2)
        return hashlib.sha256(file.read(SAMPLE_BYTES)).digest()


def _hash_content(path: Path) -> Hashable:
    with path.open("rb") as file:
        content_hash = hashlib.file_digest(file, "sha256").digest()
    # A VRT holds relative paths instead of pixels, so the same text in another directory is another image.
    return (content_hash, path.parent.resolve()) if path.suffix.lower() == ".vrt" else content_hash
