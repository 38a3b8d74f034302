"""Finding and reading the runs to compare, also those of releases that stored less."""

import csv
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from skyolo.evaluation.record import RECORD_FILE, RunRecord
from skyolo.evaluation.report import Metrics
from utils.core.errors import SkyoloError, format_list
from utils.io.files import deduplicate_names, read_lines, sanitize_file_name
from utils.io.input_errors import InputFileError
from utils.io.manifest import compute_checksum

MAX_TABLE_BYTES = 64 << 20
HISTORY_PREFIXES = ("epoch", "train/", "metrics/")
BEST_WEIGHTS = "weights/best.pt"


@dataclass(frozen=True)
class ScoredRun:
    """One directory with a metrics.json."""

    directory: Path
    metrics: Metrics
    record: RunRecord | None
    """None for a run of a release that stored none."""

    @property
    def weights(self) -> Path | None:
        """The file that was scored, or the name of a release; None if the run does not say."""
        name = self.metrics.settings.get("weights", BEST_WEIGHTS)
        if (self.directory / name).exists():
            return self.directory / name
        return Path(name) if self.metrics.settings and name != BEST_WEIGHTS else None

    def require_weights(self) -> Path:
        """Return `weights`. Raise SkyoloError if they are unknown, or have changed since they were scored."""
        weights, checksum = self.weights, self.metrics.settings.get("weights_sha256")
        if weights is None:
            raise SkyoloError(f"{self.directory} neither holds nor names its weights.")
        if checksum and weights.is_file() and checksum != compute_checksum(weights):
            raise SkyoloError(f"{weights} has changed since it was scored.")
        return weights

    def read_history(self) -> dict[str, list[float]]:
        """Return the columns of the results.csv of the training run that holds `weights`; none if it has none."""
        path = self.directory / "results.csv"
        if not path.is_file() and self.weights and self.weights.parent.name == "weights":
            path = self.weights.parent.parent / "results.csv"
        rows = _read_csv(path, "epoch")
        names = [name for name in (rows[0] if rows else ()) if str(name).startswith(HISTORY_PREFIXES)]
        try:
            return {name: [float(row[name] or "nan") for row in rows] for name in names}
        except (ValueError, TypeError) as error:
            raise InputFileError(path, f"every row must hold a number in each column ({error}).") from error


@dataclass(frozen=True)
class Entry:
    """One row of a comparison: a run, or the runs of a study's variant, one for each seed."""

    name: str
    runs: list[ScoredRun]


def get_rescoring_directory(variant_directory: Path, protocol: str) -> Path:
    """Return the parent of the val.py runs, one for each seed, that score a study's variant by `protocol`."""
    return variant_directory / f"val-{protocol}"


def load_entries(paths: Sequence[str], names: Sequence[str] = ()) -> list[Entry]:
    """Return the entries of `paths`, in order, under `names` if there are any. A study has one for each variant."""
    entries = []
    for path in (Path(text).expanduser() for text in paths):
        entries += _load_directory(path.parent if path.name == "metrics.json" else path)
    if names and len(names) != len(entries):
        row_names = format_list(entry.name for entry in entries)
        raise SkyoloError(f"--names has {len(names)} name(s) for {len(entries)} row(s): {row_names}.")
    name_counts = Counter(entry.name for entry in entries)
    default_names = [entry.name if name_counts[entry.name] == 1 else _get_qualified_name(entry) for entry in entries]
    unique_names = deduplicate_names(list(names or default_names))
    return [replace(entry, name=name) for entry, name in zip(entries, unique_names, strict=True)]


def _get_qualified_name(entry: Entry) -> str:
    """Return the entry's name after that of the directory that holds it, as in train/exp."""
    directory = entry.runs[0].directory.absolute()
    named_directory = next((path for path in (directory, *directory.parents) if path.name == entry.name), directory)
    return f"{named_directory.parent.name}/{entry.name}"


def _load_directory(directory: Path) -> list[Entry]:
    if not directory.is_dir():
        raise SkyoloError(f"{directory}: no such directory. Give a run's directory; val.py makes one from weights.")
    if (directory / "metrics.json").is_file():
        return [Entry(directory.resolve().name, [_load_run(directory)])]
    is_variant = (directory / "model.yaml").is_file()
    study_directory = directory.absolute().parent if is_variant else directory
    table_rows = _read_csv(study_directory / "ablation.csv", "variant")
    protocol = table_rows[0].get("protocol", "") if table_rows else ""
    # The table's order puts the baseline first.
    positions = {sanitize_file_name(row["variant"]): index for index, row in enumerate(table_rows)}
    variants = [directory] if is_variant else sorted(file.parent for file in directory.glob("*/model.yaml"))
    variants.sort(key=lambda variant: positions.get(variant.name, len(positions)))
    entries = [Entry(variant.resolve().name, _load_seeds(variant, protocol)) for variant in variants]
    if not any(entry.runs for entry in entries):
        raise SkyoloError(
            f"{directory} has no metrics.json. Give the directory of a finished run of val.py, train.py or ablate."
        )
    return [entry for entry in entries if entry.runs]


def _load_seeds(variant_directory: Path, protocol: str) -> list[ScoredRun]:
    rescoring_directory = get_rescoring_directory(variant_directory, protocol)
    parent = rescoring_directory if rescoring_directory.is_dir() else variant_directory
    return [_load_run(file.parent) for file in sorted(parent.glob("seed*/metrics.json"))]


def _load_run(directory: Path) -> ScoredRun:
    metrics, record_path = Metrics.from_file(directory / "metrics.json"), directory / RECORD_FILE
    if metrics.map50 is None:
        raise SkyoloError(f"{directory} was scored on a split with no labeled object, so it has no AP to compare.")
    return ScoredRun(directory, metrics, RunRecord.from_file(record_path) if record_path.is_file() else None)


def _read_csv(path: Path, key_column: str) -> list[dict[str, str]]:
    """Return the rows of a table of ours that have a value in `key_column`; none if the file is absent."""
    if not path.is_file():
        return []
    reader = csv.DictReader((line for _, line in read_lines(path, MAX_TABLE_BYTES)), skipinitialspace=True)
    reader.fieldnames = [name.strip() for name in reader.fieldnames or ()]  # results.csv pads them
    if key_column not in reader.fieldnames:
        raise InputFileError(path, f"its first line must name the comma-separated columns, with '{key_column}'.")
    return [row for row in reader if row[key_column]]
