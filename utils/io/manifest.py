"""The manifest: a hidden file with the SHA-256 of each file that skyolo wrote in a directory.

A record is appended before its file is renamed into position, and earlier records stay valid, so the file on disk
matches a record wherever a process is killed. Records hold relative paths and no timestamps, so they survive moving
or copying the directory. A directory with a marker file has one manifest for its whole tree.
"""

import hashlib
import json
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from enum import StrEnum
from functools import lru_cache
from pathlib import Path

MANIFEST_NAME = ".skyolo-manifest"
MARKER_NAME = ".skyolo-directory"
PARTIAL_PREFIX = ".partial-"
RECENT_RECORD_COUNT = 4
MAX_OBSOLETE_RECORD_COUNT = 1000


class DirectoryType(StrEnum):
    """The content of a marker file."""

    RUN = "run"
    """Created for a job's outputs."""
    SHARED = "shared"
    """A user's directory that received a job's outputs through --exist-ok or --resume."""
    DATASET = "dataset"
    """Generated images and labels, which are valid inputs."""


def write_marker(directory: Path, directory_type: DirectoryType) -> None:
    """Mark `directory` as being of `directory_type`."""
    (directory / MARKER_NAME).write_bytes(directory_type.encode())


def read_marker(directory: Path) -> DirectoryType | None:
    """Return the type that `directory` is marked with, or None."""
    try:
        return DirectoryType((directory / MARKER_NAME).read_bytes().decode())
    except (OSError, ValueError):
        return None


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 of the file at `path`, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _write_records(path: Path, mode: str, records: Iterable[tuple[str, str]], durable: bool) -> None:
    with path.open(mode) as file:
        # The newline comes first, so that a record never continues a line that a failed write truncated.
        file.write("".join("\n" + json.dumps(record) for record in records).encode())
        if durable:
            file.flush()
            os.fsync(file.fileno())


def _read_records(path: Path) -> Iterator[tuple[str, str]]:
    with path.open("rb") as file:
        for line in file:
            with suppress(ValueError, TypeError):  # blank, or truncated by a kill or a full disk
                key, checksum = map(str, json.loads(line))
                yield key, checksum


class Manifest:
    """The records of one directory. A key is a file's POSIX path relative to that directory."""

    def __init__(self, directory: str) -> None:
        self.directory = Path(directory)
        self._path = self.directory / MANIFEST_NAME
        self._checksums: dict[str, list[str]] = {}
        self._loaded_version: tuple[int, int] | None = None
        self._record_count = 0
        self._lock = threading.Lock()

    def append(self, records: Iterable[tuple[str, str]], durable: bool = False) -> None:
        """Add (key, checksum) records. A directory whose files are each written once is never loaded into memory."""
        records = list(records)
        with self._lock:
            try:
                _write_records(self._path, "ab", records, durable)
            except PermissionError:  # another user's manifest, as in /tmp: only this process knows these records
                self._cache_records(records)
                return
            if self._loaded_version:
                self._cache_records(records)
            # A loop that saves to one path would grow the manifest without bound.
            if self._record_count > 2 * RECENT_RECORD_COUNT * len(self._checksums) + MAX_OBSOLETE_RECORD_COUNT:
                with suppress(OSError):
                    self._rewrite_records(RECENT_RECORD_COUNT)

    def get_checksums(self, key: str, expected: str | None = None) -> list[str]:
        """Return the checksums recorded for `key`. The file is reread only if those in memory lack `expected`."""
        with self._lock:
            if expected not in self._checksums.get(key, ()):
                self._reload_records()
            return self._checksums.get(key, [])

    def compact_entries(self) -> None:
        """Keep one record for each existing file, sorted, so that equal directories have equal manifests."""
        with self._lock:
            self._rewrite_records(0)

    def _rewrite_records(self, recent_count: int) -> None:
        """Keep each file's matching record, and its last `recent_count`, whose renames may be pending."""
        self._reload_records()
        records = []
        for key, checksums in sorted(self._checksums.items()):
            if os.path.isfile(path := self.directory / key):
                current = compute_checksum(path) if len(checksums) > 1 else checksums[0]
                records.append((key, current if current in checksums else checksums[-1]))
            records += [(key, checksum) for checksum in checksums[::-1][:recent_count]]
        self._clear_cache()
        if not records:
            self._path.unlink(missing_ok=True)
            return
        temporary = self._path.with_name(f"{PARTIAL_PREFIX}manifest")
        try:
            _write_records(temporary, "wb", records, durable=True)
            temporary.replace(self._path)
        finally:
            temporary.unlink(missing_ok=True)

    def _cache_records(self, records: Iterable[tuple[str, str]]) -> None:
        for key, checksum in records:
            self._checksums.setdefault(key, []).append(checksum)
            self._record_count += 1

    def _clear_cache(self) -> None:
        self._checksums, self._loaded_version, self._record_count = {}, None, 0

    def _reload_records(self) -> None:
        if not os.path.isfile(self._path):
            self._clear_cache()
            return
        status = self._path.stat()
        if (version := (status.st_size, status.st_mtime_ns)) != self._loaded_version:
            self._clear_cache()
            self._cache_records(_read_records(self._path))
            self._loaded_version = version


@lru_cache(maxsize=16)
def _get_manifest(directory: str) -> Manifest:
    return Manifest(directory)


def get_manifest(directory: Path) -> Manifest:
    """Return the manifest at the top of `directory`. All threads share one object for it."""
    return _get_manifest(os.path.realpath(directory))


def find_manifest(path: Path) -> tuple[Manifest, str]:
    """Return the manifest that covers `path`, and its key there.

    It is the one in the file's own directory, unless there is none and an ancestor has a marker.
    """
    parent = directory = os.path.realpath(path.parent)
    if not os.path.exists(os.path.join(parent, MANIFEST_NAME)):
        while not os.path.exists(os.path.join(directory, MARKER_NAME)):
            if directory == os.path.dirname(directory):
                return _get_manifest(parent), path.name
            directory = os.path.dirname(directory)
    key = os.path.join(parent, path.name).removeprefix(directory).lstrip(os.sep)
    return _get_manifest(directory), key.replace(os.sep, "/")
