"""Expanding --source into files."""

import glob
import os
import re
from collections import Counter
from collections.abc import Collection
from functools import cache
from pathlib import Path

from utils.core.console import log
from utils.core.errors import SkyoloError, format_list
from utils.io.guard import is_unmodified_output, may_hold_outputs
from utils.io.imagery.readers import IMAGE_SUFFIXES
from utils.io.listing import list_files, read_list_entries, resolve_list_entry
from utils.io.run_directory import is_run_directory
from utils.io.tables import make_printable

VIDEO_SUFFIXES = frozenset(
    {".asf", ".avi", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ts", ".webm", ".wmv"}
)
MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
COMPANION_SUFFIXES = frozenset(
    {".txt", ".xml", ".json", ".jsonl", ".geojson", ".gpkg", ".csv", ".yaml", ".yml", ".md", ".cache", ".ini", ".db"}
    | {".shp", ".shx", ".dbf", ".cpg", ".prj", ".wld", ".tab", ".ovr", ".msk", ".aux", ".hdr", ".xmp", ".srt"}
)
"""Labels, sidecars and notes, which nobody expects to be read as images."""
WORLD_FILE_SUFFIX = re.compile(r"\.(jg|pg|tf|bp|j2|jpe?g|png|tiff?)w")


def is_video(path: Path) -> bool:
    """Return whether `path` has a video's suffix."""
    return path.suffix.lower() in VIDEO_SUFFIXES


def list_input_files(
    source: str | Path, suffixes: Collection[str] = MEDIA_SUFFIXES, excluded_directories: Collection[Path] = ()
) -> list[Path]:
    """Return the files of a directory tree (without `excluded_directories`), a glob or a .txt list; or the one file.

    A listed file that is missing is returned all the same, to be reported in its turn. skyolo's own outputs are left
    out, unless `source` names nothing else, as a run's crops/ does.
    """
    path = Path(source).expanduser()
    if path.is_dir():
        if is_run_directory(path):
            raise SkyoloError(
                f"{source}: the images inside the run directory are skyolo's outputs, with boxes drawn on them. "
                "Give the original images, or name a file or subdirectory in it."
            )
        files = _exclude_outputs(
            _select_supported(list_files(path, _AnySuffix(), excluded_directories), suffixes, source), source
        )
    elif path.is_file() and path.suffix.lower() == ".txt":
        files = [resolve_list_entry(name, path) or path.parent / name for _, name in read_list_entries(path)]
        files = _exclude_outputs(files, source)
    elif path.is_file():
        files = [path]
    elif re.match(r"\w+://|\d+$|screen\b", str(source)):
        raise SkyoloError(f"--source {source}: URLs, cameras and streams are not supported. Save it to a file first.")
    elif _has_wildcard(str(path)):
        files = _exclude_outputs(_select_supported(_expand_glob(path), suffixes, source), source)
    else:
        raise SkyoloError(f"{source}: no such file or directory.")
    if not files:
        raise SkyoloError(f"{source}: it holds no file of these types: {' '.join(sorted(suffixes))}.")
    return list(dict.fromkeys(files))


class _AnySuffix(frozenset[str]):
    def __contains__(self, suffix: object) -> bool:
        return True


def _has_wildcard(text: str) -> bool:
    return any(character in text for character in "*?[")


def _expand_glob(pattern: Path) -> list[Path]:
    """Return the matching files. A wildcard never enters a run directory."""
    literal_count = next(index for index, part in enumerate(pattern.parts) if _has_wildcard(part))

    @cache
    def is_in_matched_run(directory: Path) -> bool:
        if len(directory.parts) <= literal_count:
            return False
        return is_run_directory(directory) or is_in_matched_run(directory.parent)

    matches = [match for match in map(Path, sorted(glob.glob(str(pattern), recursive=True))) if match.is_file()]
    files = [match for match in matches if not is_in_matched_run(match.parent)]
    if matches and not files:
        raise SkyoloError(
            f"{pattern}: it matches only skyolo's outputs. To read those, name their run directory in full."
        )
    return files


def _select_supported(files: list[Path], suffixes: Collection[str], source: str | Path) -> list[Path]:
    """Return the files with one of `suffixes`, and report the others."""
    supported, skipped_counts = [], Counter[str]()
    for file in files:
        suffix = file.suffix.lower()
        if suffix in suffixes:
            supported.append(file)
        elif suffix not in COMPANION_SUFFIXES and not WORLD_FILE_SUFFIX.fullmatch(suffix):
            skipped_counts[suffix or "with no suffix"] += 1
    if skipped_counts:
        counts = format_list((f"{count:,} {suffix}" for suffix, count in skipped_counts.most_common()), 10)
        log.warning(
            make_printable(f"{source}: skipped {skipped_counts.total():,} file(s) of unsupported types: {counts}.")
        )
    return supported


def _exclude_outputs(files: list[Path], source: str | Path) -> list[Path]:
    """Return the files that are neither in a run directory nor recorded as outputs; or all, if there are none."""

    @cache
    def is_in_run(directory: Path) -> bool:
        return is_run_directory(directory) or (directory.parent != directory and is_in_run(directory.parent))

    @cache
    def classify_directory(directory: Path) -> tuple[bool, bool]:
        """Return whether `directory` is in a run, and whether a manifest records outputs in it."""
        return is_in_run(Path(os.path.realpath(directory))), may_hold_outputs(directory)

    def is_output(file: Path) -> bool:
        in_run, has_records = classify_directory(file.parent)
        return in_run or (has_records and is_unmodified_output(file))

    original_files = [file for file in files if not is_output(file)]
    if 0 < len(original_files) < len(files):
        log.info(make_printable(f"{source}: skipped {len(files) - len(original_files):,} file(s) that skyolo wrote."))
    return original_files or files
