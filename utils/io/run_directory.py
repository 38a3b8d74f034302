"""Run directories: recognizing one, checking that it can be reused, and locking it for one writer."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from utils.io.errors import OverwriteError, WriteError
from utils.io.guard import check_overwrite, record_file
from utils.io.locks import LOCK_NAME, lock_directory
from utils.io.manifest import (
    MANIFEST_NAME,
    MARKER_NAME,
    PARTIAL_PREFIX,
    DirectoryType,
    compute_checksum,
    get_manifest,
    read_marker,
    write_marker,
)
from utils.io.provenance import has_skyolo_metadata, identify_run_command
from utils.io.staging import remove_staging_directory

SCORE_PATTERNS = (
    *("metrics.json", "matches.npz", "errors.gpkg", "worst_images.csv", "worst_images.jpg"),
    *("*_curve.png", "confusion_matrix.png", "val_batch*.jpg"),
)
COMPARISON_FIGURES = ("pr_curves", "pr_curves_by_class", "training_curves", "accuracy_latency", "samples", "heatmaps")
SPLIT_PATTERNS = ("labeled_area.gpkg", "val_area.gpkg", "val_images.txt")
OUTPUT_PATTERNS = {
    "train": (
        *SPLIT_PATTERNS,
        *("weights/last.pt", "weights/best.pt", "weights/epoch*.pt", "opt.yaml", "hyp.yaml"),
        *("results.csv", "results.png", "labels.jpg", "labels_correlogram.jpg", "train_batch*.jpg", *SCORE_PATTERNS),
    ),
    "val": ("study.csv", "study.png", "*_predictions.json", *SCORE_PATTERNS),
    "check": ("problems.txt", "samples.jpg", *SPLIT_PATTERNS),
    "demo": ("dataset/data.yaml", "dataset/*/*/*.*", "scenes/scene*.jpg"),
    "ablate": (*(f"ablation.{suffix}" for suffix in ("csv", "md", "tex", "png", "pdf")), "runs.csv", "document.tex"),
    "compare": (
        *("comparison.csv", "comparison.md", "comparison.tex", "document.tex"),
        *(f"{stem}.{suffix}" for stem in COMPARISON_FIGURES for suffix in ("png", "pdf")),
    ),
}
"""The outputs whose names do not depend on the inputs."""
VAL_LABEL_PATTERN, VAL_DOTA_PATTERN = "labels/**/*.txt", "dota/Task[12]*"
OUTPUT_SUBDIRECTORIES = {"weights", "labels", "dota"}
LAST_OUTPUTS = ("progress.jsonl", "weights/last.pt", "metrics.json", "study.png", "problems.txt")
"""No command writes anything after its file in this list."""
MTIME_TOLERANCE_SECONDS = 2
EDITABLE_SUFFIXES = (".gpkg", ".geojson")
MODEL_SUFFIXES = (".pt", ".onnx", ".torchscript", "_openvino_model", ".yaml", ".yml", ".py")


def is_run_directory(path: Path) -> bool:
    """Return whether `path` was created to hold a job's outputs, by this release or an earlier one."""
    if directory_type := read_marker(path):
        return directory_type is DirectoryType.RUN
    command = identify_run_command(path)
    if command in (None, "detect"):
        return command is not None
    return all(child.name in OUTPUT_SUBDIRECTORIES for child in path.glob("[!.]*") if child.is_dir())


def _walk_directory(directory: Path) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Like os.walk, but without the nested runs, which have their own writers."""
    for parent, subdirectories, files in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if not os.path.exists(Path(parent, name, MARKER_NAME))]
        yield Path(parent), subdirectories, files


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files and directories that a killed process left under `directory`."""
    for parent, subdirectories, files in _walk_directory(directory):
        for name in subdirectories + files:
            if name.startswith(PARTIAL_PREFIX) and name in subdirectories:
                remove_staging_directory(parent / name)
                subdirectories.remove(name)
            elif name.startswith(PARTIAL_PREFIX):
                (parent / name).unlink(missing_ok=True)


def check_inputs_outside(directory: Path, command: str, input_paths: Iterable[Path]) -> None:
    """Raise OverwriteError if `command`'s outputs in the existing `directory` could replace or join an input."""
    # Outputs also follow any symbolic link to a directory. Each real directory maps to its path in the run.
    roots = {os.path.realpath(directory): Path()}
    for parent, subdirectories, _ in os.walk(directory):
        for link in filter(Path.is_symlink, (Path(parent, name) for name in subdirectories)):
            roots.setdefault(os.path.realpath(link), link.relative_to(directory))

    @cache
    def locate_directory(path: Path) -> Path | None:
        """Return where `path` lies in the run, through its own symbolic links or without them."""
        real_path = Path(os.path.realpath(path))
        if (relative := roots.get(str(real_path))) is not None:
            return relative
        for candidate in dict.fromkeys((real_path, path)):
            if candidate.parent != candidate and (relative := locate_directory(candidate.parent)) is not None:
                return relative / candidate.name
        return None

    for input_path in input_paths:
        path = Path(os.path.abspath(os.path.expanduser(input_path)))
        candidates = [path, Path(os.path.realpath(path))] if path.is_symlink() else [path]
        for candidate in candidates:
            relative = locate_directory(candidate.parent)
            if relative is not None and _is_output_location(relative / candidate.name, command):
                raise OverwriteError(
                    f"The input {input_path} is inside the run directory {directory}, where outputs could overwrite "
                    "it. Choose another --project or --name."
                )


def _is_output_location(relative_path: Path, command: str) -> bool:
    """Return whether `command` can write to `relative_path` in its run directory, or write similar files beside it."""
    if any(relative_path.match(pattern) for pattern in OUTPUT_PATTERNS.get(command, ())):
        return True
    if relative_path.name.endswith(MODEL_SUFFIXES) or relative_path.parent.name.endswith(MODEL_SUFFIXES):
        return False  # as when val.py writes into the training run whose best.pt it scores
    return command != "train" or len(relative_path.parts) == 1


def _find_unrecorded_outputs(directory: Path, resuming: bool) -> list[Path]:
    """Return the outputs in a run that has no marker: it predates manifests, or was copied without hidden files."""
    if (command := identify_run_command(directory)) is None:
        return []
    patterns = OUTPUT_PATTERNS.get(command, ("**/*",))
    if command == "val" and is_run_directory(directory):
        patterns += (VAL_LABEL_PATTERN, VAL_DOTA_PATTERN)
    paths = [path for pattern in patterns for path in directory.glob(pattern) if path.is_file()]
    paths = [path for path in paths if not path.name.startswith(".") and not path.is_symlink()]
    # Without checksums, the only evidence of an edit is a file that is newer than the end of the run.
    last_outputs = [directory / name for name in LAST_OUTPUTS]
    end_time = max((path.stat().st_mtime for path in last_outputs if path.is_file()), default=0)
    newer_paths = {path for path in paths if end_time and path.stat().st_mtime > end_time + MTIME_TOLERANCE_SECONDS}
    # An interrupted run wrote some files after its last record, but a newer map may hold a user's corrections.
    return [path for path in paths if path not in newer_paths or (resuming and path.suffix not in EDITABLE_SUFFIXES)]


@contextmanager
def claim_run_directory(directory: Path, command: str, patterns: Iterable[str], resuming: bool) -> Iterator[None]:
    """Be the only writer of the existing `directory`. Refused if a file that matches `patterns` must be kept."""
    is_marked = read_marker(directory) is not None
    unrecorded = [] if is_marked else _find_unrecorded_outputs(directory, resuming)
    last_checkpoint = directory / "weights" / "last.pt"
    # Resuming continues from last.pt, even from one that was copied over the recorded file.
    if resuming and command == "train" and last_checkpoint.is_file() and has_skyolo_metadata(last_checkpoint):
        unrecorded.append(last_checkpoint)
    existing_paths = {path for pattern in patterns for path in directory.glob(pattern)}
    for path in sorted(existing_paths.difference(unrecorded)):
        check_overwrite(path)
    with lock_directory(directory):
        try:
            remove_partial_files(directory)
            if not is_marked:
                _mark_directory(directory, unrecorded)
            elif unrecorded:
                record_file(last_checkpoint)
        except OSError as error:
            raise WriteError.from_os_error(directory, error) from error
        try:
            yield
        finally:
            with suppress(OSError):  # on a full disk, the longer manifest stays valid
                get_manifest(directory).compact_entries()
                if read_marker(directory) is DirectoryType.SHARED and not (directory / MANIFEST_NAME).exists():
                    for name in (MARKER_NAME, LOCK_NAME):  # nothing was written in the user's directory
                        (directory / name).unlink()


def _mark_directory(directory: Path, outputs: list[Path]) -> None:
    """Record the existing `outputs`, then write the marker. A directory with a user's files stays a valid input."""
    is_run = is_run_directory(directory) or not any(directory.glob("[!.]*"))
    if outputs:
        records = [(path.relative_to(directory).as_posix(), compute_checksum(path)) for path in outputs]
        get_manifest(directory).append(records, durable=True)
    write_marker(directory, DirectoryType.RUN if is_run else DirectoryType.SHARED)
