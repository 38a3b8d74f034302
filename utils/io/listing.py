"""Finding files in directories and in list files."""

import os
from collections.abc import Collection, Iterator
from pathlib import Path

from utils.io.files import read_lines
from utils.io.run_directory import is_run_directory

MAX_LIST_BYTES = 512 << 20


def list_files(root: Path, suffixes: Collection[str], excluded_directories: Collection[Path] = ()) -> list[Path]:
    """List the files under `root` that have one of the lower-case `suffixes`, sorted, following links.

    Hidden files, macOS archive metadata, skyolo's run directories and `excluded_directories` are skipped.
    """
    paths: list[Path] = []
    # Unlike Path.resolve, realpath does not raise for a symlink loop.
    visited = {os.path.realpath(excluded) for excluded in excluded_directories} - {os.path.realpath(root)}
    for parent, subdirectories, files in os.walk(root, followlinks=True):
        directory, real_path = Path(parent), os.path.realpath(parent)
        if real_path in visited or (directory != root and is_run_directory(directory)):
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith(".") and name != "__MACOSX")
        paths += (
            directory / name
            for name in sorted(files)
            if not name.startswith(".") and os.path.splitext(name)[1].lower() in suffixes
        )
    return paths


def read_list_entries(list_file: Path) -> Iterator[tuple[int, str]]:
    """Yield each entry of a list file with its line number, without quotes and with forward slashes."""
    for line_number, line in read_lines(list_file, MAX_LIST_BYTES):
        if not line.startswith("# "):
            yield line_number, line.strip('"').replace("\\", "/")


def resolve_list_entry(entry: str, list_file: Path, *other_directories: Path) -> Path | None:
    """Find `entry` beside its list, else under `other_directories`, else under the working directory."""
    candidates = (directory / os.path.expanduser(entry) for directory in (list_file.parent, *other_directories, Path()))
    return next((path for path in candidates if os.path.isfile(path)), None)
