"""The record of a detection run's progress, which --resume reads. Records are appended as work finishes."""

import csv
import hashlib
import itertools
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from skyolo.inference.detection.output_names import format_image_name
from skyolo.inference.inputs import is_video
from utils.core.console import log
from utils.core.errors import SkyoloError
from utils.io.errors import FileLockedError, OverwriteError, WriteError
from utils.io.files import compute_digest, make_temporary_path, write_atomically
from utils.io.guard import check_overwrite, is_recorded, record_file, rename_over
from utils.io.imagery.sources import get_source_signature
from utils.io.tables import Row, format_csv
from utils.structures.boxes import BaseBoxes
from utils.structures.instances import Instances

JOURNAL_NAME = "progress.jsonl"
FORMAT_VERSION = 1

Record = dict[str, Any]
"""`input`: the key of a finished input, or "" if only its rows are kept. `csv`: its rows. `path`: its file.

`has_records` is present if extensions kept records for it.
"""


def compute_input_key(path: Path, name: str) -> str:
    """Return a digest that changes with any file that the input is read from, so that --resume redoes the input."""
    return compute_digest(name, get_source_signature(path) if os.path.exists(path) else None)[:24]


def _read_records(path: Path) -> Iterator[Record]:
    """Yield the records before the first incomplete line, which a killed process may leave."""
    if path.is_file():
        with path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n"):
                    return
                try:
                    yield json.loads(line)
                except ValueError:
                    return


def _encode_text(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _format_record(record: Mapping[str, Any]) -> str:
    return json.dumps(record) + "\n"


def _append_text(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(exist_ok=True)
        with path.open("ab") as file:
            file.write(_encode_text(text))
    except PermissionError as error:
        raise FileLockedError.from_os_error(path, error) from error
    except OSError as error:
        raise WriteError(f"Cannot write {path}: {error.strerror}. Fix that, then continue with --resume.") from error


def _read_header(directory: Path) -> Record | None:
    header = next(_read_records(directory / JOURNAL_NAME), None)
    return header if isinstance(header, dict) and header.get("version") == FORMAT_VERSION else None


def read_header(directory: Path) -> Record:
    """Return the first record, with the options and weights that the run in `directory` was started with."""
    if (header := _read_header(directory)) is None:
        raise SkyoloError(f"--resume: {directory} is not a detection run that this skyolo can continue.")
    return header


class Journal:
    """A run's finished inputs and tiles, and predictions.csv, which is rebuilt from them so that no row is lost.

    The constructor only reads; `start_run` writes. `inputs` maps each input's output name to its file.
    With `reuse_results`, inputs that are recorded as finished, and have not changed, count as done.
    `csv_header` is None for a run with no predictions.csv.
    """

    def __init__(
        self, directory: Path, inputs: Mapping[str, Path], reuse_results: bool, csv_header: Row | None
    ) -> None:
        self._path, self._tiles_directory = directory / JOURNAL_NAME, directory / ".windows"
        self._extension_directory = directory / ".records"
        self._csv_path, self._csv_header = directory / "predictions.csv" if csv_header else None, csv_header or ()
        self._is_csv_behind, self._reuse_results = False, reuse_results
        self._keys = {name: compute_input_key(file, name) for name, file in inputs.items()}
        self._input_paths = {name: os.path.abspath(file) for name, file in inputs.items()}
        if self._path.is_symlink() or _read_header(directory) is None:
            check_overwrite(self._path)
        if self._csv_path and not self._matches_records(self._csv_path):
            check_overwrite(self._csv_path)
        records = self._iterate_records() if reuse_results else ()
        finished_paths = {record["input"]: record.get("path") for record in records if self._is_finished(record)}
        moved_paths = {path for path in finished_paths.values() if path and not os.path.exists(path)}
        self.pending_inputs = {
            name: file
            for name, file in inputs.items()
            if self._keys[name] not in finished_paths and self._input_paths[name] not in moved_paths
        }
        """The inputs that were not done when the journal was read."""

    def start_run(self, header: Mapping[str, Any]) -> None:
        """Rewrite the journal and predictions.csv without the rows that this run will replace."""
        if not self._reuse_results:
            shutil.rmtree(self._tiles_directory, ignore_errors=True)
            shutil.rmtree(self._extension_directory, ignore_errors=True)
        elif self._extension_directory.is_dir():
            for name in self.pending_inputs:
                (self._extension_directory / self._keys[name]).unlink(missing_ok=True)
        if self._csv_path and self._csv_path.is_file():
            record_file(self._csv_path)  # it passed the constructor's check, but will no longer match the journal
        with make_temporary_path(self._path) as temporary_path:
            with temporary_path.open("w", encoding="utf-8", newline="") as file:
                file.write(_format_record({"version": FORMAT_VERSION, **header}))
                file.writelines(map(_format_record, self._select_kept_records()))
            rename_over(temporary_path, self._path)
        self._rebuild_csv()

    def finish_input(self, name: str, csv_rows: str) -> None:
        """Record that the input `name` is done, with its lines of predictions.csv, and discard its tiles."""
        # The journal comes first, so that predictions.csv is always a prefix of what the journal holds.
        key = self._keys[name]
        record: Record = {"input": key, "csv": csv_rows, "path": self._input_paths[name]}
        if (self._extension_directory / key).exists():
            record["has_records"] = True
        _append_text(self._path, _format_record(record))
        if self._csv_path and not self._is_csv_behind:
            try:
                _append_text(self._csv_path, csv_rows)
            except FileLockedError as error:
                log.warning(f"{error} Its remaining rows are written when the run ends.")
                self._is_csv_behind = True
        (self._tiles_directory / key).unlink(missing_ok=True)

    def add_tile(self, name: str, tile_index: int, detections: Instances) -> None:
        """Record one tile's `detections`, in source pixels, for the input `name`."""
        record = {"window": tile_index, "found": detections.to_rows().tolist()}
        _append_text(self._tiles_directory / self._keys[name], _format_record(record))

    def load_tiles(self, name: str, box_class: type[BaseBoxes]) -> dict[int, Instances]:
        """Return the recorded detections of the input `name` by tile index, and remove an incomplete last record."""
        path = self._tiles_directory / self._keys[name]
        tiles = {record["window"]: Instances.from_rows(record["found"], box_class) for record in _read_records(path)}
        if path.is_file():
            with path.open("rb+") as file:
                file.truncate(sum(len(file.readline()) for _ in tiles))
        return tiles

    def add_extension_record(self, name: str, extension_name: str, value: Any) -> None:
        """Keep an extension's JSON `value` for the input `name`. It counts once that input is finished."""
        record = {"extension": extension_name, "value": value}
        _append_text(self._extension_directory / self._keys[name], _format_record(record))

    def iterate_extension_records(self, extension_name: str) -> Iterator[Any]:
        """Yield the values that `add_extension_record` kept for an extension, for each finished input in order."""
        for key in filter(None, (record["input"] for record in self._iterate_records())):
            for record in _read_records(self._extension_directory / key):
                if record["extension"] == extension_name:
                    yield record["value"]

    def finish_run(self) -> None:
        """Complete predictions.csv, and record it for the guard."""
        with suppress(OSError):
            self._tiles_directory.rmdir()  # if it is empty
        if self._csv_path is None:
            return
        if self._matches_records(self._csv_path):
            record_file(self._csv_path)
            if self._is_csv_behind:
                self._rebuild_csv()
        else:
            raise OverwriteError(
                f"{self._csv_path} was modified during the run, so it may lack rows. "
                "Move it, then rebuild it with --resume."
            )

    def _is_finished(self, record: Record) -> bool:
        """Return whether `record` is of a finished input. A copy of a run may lack the hidden extension records."""
        key = record["input"]
        return bool(key) and ("has_records" not in record or (self._extension_directory / key).exists())

    def _iterate_records(self) -> Iterator[Record]:
        """Yield the finished inputs' records; or, if the journal was deleted, one for each image in predictions.csv."""
        if self._path.is_file():
            records = itertools.islice(_read_records(self._path), 1, None)
            yield from (record for record in records if isinstance(record, dict) and record.keys() >= {"input", "csv"})
        elif self._csv_path and self._csv_path.is_file():
            with self._csv_path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
                for _, rows in itertools.groupby(itertools.islice(csv.reader(file), 1, None), lambda row: row[0]):
                    yield {"input": "", "csv": format_csv(rows)}

    def _select_kept_records(self) -> Iterator[Record]:
        """Yield every record but those of inputs that will be done again. A missing input keeps its rows."""
        replaced = [name for name in self.pending_inputs if self._csv_path and os.path.exists(self._input_paths[name])]
        replaced_ids = {self._input_paths[name] for name in replaced} | {self._keys[name] for name in replaced}
        replaced_names = {format_image_name(name, Path(self._input_paths[name])) for name in replaced}
        pending_paths = {self._input_paths[name] for name in self.pending_inputs}
        current_keys = set(self._keys.values())
        for record in self._iterate_records():
            if record["input"] in replaced_ids or record.get("path") in replaced_ids:
                continue
            if "path" not in record and not replaced_names.isdisjoint(_list_image_names(record["csv"])):
                continue
            is_valid = record["path"] not in pending_paths if "path" in record else record["input"] in current_keys
            if self._reuse_results and is_valid:
                yield record
            elif record["csv"]:
                yield record | {"input": ""}

    def _iterate_csv_chunks(self) -> Iterable[bytes]:
        rows = (record["csv"] for record in self._iterate_records())
        return map(_encode_text, itertools.chain([format_csv([self._csv_header])], rows))

    def _matches_records(self, csv_path: Path) -> bool:
        """Return whether predictions.csv is as the appends left it: complete, or truncated by a crash or a lock."""
        if csv_path.is_symlink() or not csv_path.is_file() or not self._path.is_file():
            return False
        checksum, is_complete = hashlib.sha256(), True
        with csv_path.open("rb") as file:
            for chunk in self._iterate_csv_chunks():
                checksum.update(chunk)
                content = file.read(len(chunk))
                is_complete &= content == chunk
                if not chunk.startswith(content):
                    return False
            has_extra_row = file.readline().endswith(b"\n")
        # If the complete table was ever written, a shorter one is a user's edit.
        return not has_extra_row and (is_complete or not is_recorded(csv_path, checksum.hexdigest()))

    def _rebuild_csv(self) -> None:
        if self._csv_path:
            with write_atomically(self._csv_path) as temporary_path, temporary_path.open("wb") as file:
                file.writelines(self._iterate_csv_chunks())


def _list_image_names(csv_rows: str) -> list[str]:
    """Return the names that the input of `csv_rows` can have: its first cell, or a video's without the frame number."""
    cell = next(csv.reader(csv_rows.splitlines()), [""])[0]
    names = [cell, cell.removeprefix("'")]  # format_csv escapes a name that starts like a formula
    return names + [re.sub(r"_\d+(?=\.\w+$)", "", name) for name in names if is_video(Path(name))]
