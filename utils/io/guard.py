"""The one rule on writing: skyolo replaces or deletes only a file that it wrote and that nobody has edited since."""

import os
import stat
from pathlib import Path

from utils.io.errors import FileLockedError, OverwriteError, WriteError
from utils.io.manifest import MANIFEST_NAME, DirectoryType, compute_checksum, find_manifest, read_marker
from utils.io.provenance import has_skyolo_metadata


def _find_conflict(path: Path) -> str | None:
    """Return why `path` must be kept, or None if it is absent or an unmodified output."""
    try:
        mode = path.lstat().st_mode
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not stat.S_ISREG(mode):
        return "is a symbolic link" if stat.S_ISLNK(mode) else "is not a regular file"
    manifest, key = find_manifest(path)
    checksum = compute_checksum(path)
    if checksums := manifest.get_checksums(key, checksum):
        return None if checksum in checksums else "has been modified since skyolo wrote it"
    # Checkpoints and exports are copied one by one, without their manifest, but they identify themselves.
    return None if has_skyolo_metadata(path) else "exists, and skyolo has no record of writing it"


def check_overwrite(path: Path) -> None:
    """Raise OverwriteError unless `path` is absent or an unmodified output."""
    try:
        conflict = _find_conflict(path)
    except OSError as error:
        is_locked = isinstance(error, PermissionError) and os.path.isfile(path)
        raise (FileLockedError if is_locked else WriteError).from_os_error(path, error) from error
    if conflict:
        raise OverwriteError(f"{path} {conflict}, so it is not overwritten. Choose another name, or move it away.")


def record_file(path: Path, checksum: str | None = None, durable: bool = False) -> None:
    """Record that skyolo wrote `path`, with `checksum` or else its current content."""
    manifest, key = find_manifest(path)
    try:
        manifest.append([(key, checksum or compute_checksum(path))], durable)
    except OSError as error:
        raise WriteError.from_os_error(path, error) from error


def is_recorded(path: Path, checksum: str) -> bool:
    """Return whether skyolo ever wrote content with `checksum` to `path`."""
    manifest, key = find_manifest(path)
    return checksum in manifest.get_checksums(key, checksum)


def may_hold_outputs(directory: Path) -> bool:
    """Return whether a manifest covers `directory`, other than that of a generated dataset."""
    root = find_manifest(directory / MANIFEST_NAME)[0].directory
    return os.path.exists(root / MANIFEST_NAME) and read_marker(root) is not DirectoryType.DATASET


def is_unmodified_output(path: Path) -> bool:
    """Return whether `path` has a record that matches its content. A file with no record is not read."""
    manifest, key = find_manifest(path)
    return bool(manifest.get_checksums(key)) and os.path.isfile(path) and is_recorded(path, compute_checksum(path))


def rename_over(temporary: Path, path: Path) -> None:
    """Rename atomically, without the guard."""
    try:
        temporary.replace(path)
    except PermissionError as error:  # the directory is writable, since it holds `temporary`
        raise FileLockedError.from_os_error(path, error) from error


def commit_file(temporary: Path, path: Path, checksum: str | None = None, durable: bool = False) -> None:
    """Rename the complete file `temporary` to `path`, if the guard allows it. `checksum` saves rereading the file."""
    check_overwrite(path)
    record_file(path, checksum or compute_checksum(temporary), durable)
    rename_over(temporary, path)


def remove_output(path: Path) -> None:
    """Delete `path` if it is an unmodified output. Any other file is kept."""
    try:
        if _find_conflict(path) is None:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise WriteError(f"Cannot delete {path}: {error.strerror}.") from error
