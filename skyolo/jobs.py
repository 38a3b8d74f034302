"""What every job does around its work: plugins, the run directory, resuming and out-of-memory errors."""

import importlib.util
import sys
import traceback
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import cv2
import yaml

from skyolo.flags import format_flag_name
from skyolo.options.common import DEFAULT_PROJECT, DEFAULT_RUN_NAME, CommonOptions, RunDirectoryOptions
from skyolo.options.val import ValOptions
from utils.core.errors import SkyoloError
from utils.io.files import compute_digest, create_run_directory, write_text
from utils.io.run_directory import (
    OUTPUT_PATTERNS,
    SPLIT_PATTERNS,
    VAL_DOTA_PATTERN,
    VAL_LABEL_PATTERN,
    check_inputs_outside,
    claim_run_directory,
)

OptionsType = TypeVar("OptionsType", bound=CommonOptions)
PATH_OPTIONS = (
    *("data", "data_root", "labels", "labeled_area", "val_area"),
    *("cfg", "hyp", "weights", "teacher", "plugin", "aoi", "zones"),
)
ALWAYS_CHANGEABLE_OPTIONS = ("resume", "project", "name", "exist_ok", "plugin")
"""These locate a run or load code, so any resumed job may set them."""
OUT_OF_MEMORY_TEXTS = (
    "out of memory",
    "can't allocate memory",
    "failed to allocate",
    "bad_alloc",
    "insufficient memory",
)


def initialize_job(options: CommonOptions) -> None:
    """Load the plugins that `options` names."""
    for name in options.plugin:
        load_plugin(Path(name).expanduser().resolve())


def load_plugin(path: Path) -> ModuleType:
    """Execute the Python file at the absolute `path`, once in each process, and return it as a module."""
    name = f"skyolo_plugin_{compute_digest(str(path))[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise SkyoloError(f"--plugin {path}: no such Python file.")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        location = f"{path}, line {frames[-1].lineno}" if frames else str(path)
        raise SkyoloError(f"{location}: {type(error).__name__}: {error}") from error
    return module


def _is_out_of_memory(error: Exception) -> bool:
    """Return whether `error` is a failed allocation.

    This is the one test of a message's text: PyTorch's CPU and MPS allocators, cuDNN and OpenVINO raise a plain
    RuntimeError, and OpenCV raises its general error for a C++ bad_alloc.
    """
    return isinstance(error, MemoryError) or any(text in str(error).lower() for text in OUT_OF_MEMORY_TEXTS)


@contextmanager
def report_out_of_memory(option_names: str) -> Iterator[None]:
    """Turn a failed allocation in the block into a SkyoloError that advises lowering `option_names`."""
    try:
        yield
    except (MemoryError, RuntimeError, cv2.error) as error:
        if _is_out_of_memory(error):
            raise SkyoloError(f"Out of memory. Lower {option_names}.") from error
        raise


def get_project_directory(options: RunDirectoryOptions, command: str) -> Path:
    """Return the parent of `command`'s run directories: --project, or runs/<command>."""
    return Path(options.project or DEFAULT_PROJECT.format(command=command)).expanduser()


@contextmanager
def open_run_directory(
    options: RunDirectoryOptions, command: str, input_paths: Iterable[Path], resume_directory: Path | None = None
) -> Iterator[Path]:
    """Create or reuse the run directory, and be its only writer until exit.

    `input_paths` are the files that the job reads: images, labels, weights and YAMLs. They are iterated only if the
    directory exists. Before any write, the job is refused if its outputs could land on or among them, if it would
    replace a file that skyolo did not write or that was edited, or if another job is using the directory.
    """
    project = get_project_directory(options, command)
    directory = resume_directory or project / options.name
    resuming = resume_directory is not None
    if not resuming and not (options.exist_ok and directory.is_dir()):
        directory = create_run_directory(project, options.name, options.exist_ok)
    elif not (resuming and command == "train"):  # which continues from the checkpoint and hyp.yaml in its directory
        check_inputs_outside(directory, command, input_paths)
    patterns = list(OUTPUT_PATTERNS.get(command, ()))
    if resuming:  # these are written once, so the user may have corrected them since
        patterns = [pattern for pattern in patterns if pattern not in SPLIT_PATTERNS]
    if isinstance(options, ValOptions) and options.save_txt:
        patterns.append(VAL_LABEL_PATTERN)
    if isinstance(options, ValOptions) and options.save_dota:
        patterns.append(VAL_DOTA_PATTERN)
    with claim_run_directory(directory, command, patterns, resuming):
        yield directory


def save_yaml(path: Path, values: Mapping[str, Any]) -> None:
    """Write `values` to `path` as YAML, in their order."""
    write_text(path, yaml.safe_dump(dict(values), sort_keys=False, allow_unicode=True))


def _resolve_existing_paths(value: Any) -> Any:
    """Make the existing paths in `value`, a path or a list, absolute. Other names may be shipped files, and stay."""
    if isinstance(value, list):
        return [_resolve_existing_paths(item) for item in value]
    if value and (path := Path(value).expanduser()).exists():
        return str(path.absolute())
    return value


def serialize_options(options: CommonOptions) -> dict[str, Any]:
    """Return `options` as plain values that mean the same from any working directory."""
    values = options.to_dict()
    for name in values.keys() & PATH_OPTIONS:
        values[name] = _resolve_existing_paths(values[name])
    if values.get("source"):  # it may be a glob, which does not exist as such
        values["source"] = str(Path(values["source"]).expanduser().absolute())
    return values


def find_latest_run(options: RunDirectoryOptions, command: str, file_name: str) -> Path:
    """Return the last modified `file_name` among the project's runs, or in the run that --name selects."""
    project = get_project_directory(options, command)
    if options.name == DEFAULT_RUN_NAME:
        candidates = list(project.glob(f"*/{file_name}"))
    else:
        candidates = [project / options.name / file_name]
    paths = [path for path in candidates if path.is_file()]
    if not paths:
        raise SkyoloError(f"--resume: there is no such run in {project}. Give the run directory: --resume DIRECTORY.")
    return max(paths, key=lambda path: path.stat().st_mtime_ns)


def merge_resumed_options(
    options: OptionsType,
    explicit_names: Collection[str],
    saved_values: Mapping[str, Any],
    changeable_names: Collection[str],
) -> OptionsType:
    """Return a run's `saved_values`, updated with the `options` that the user set, which `explicit_names` lists.

    Changing an option outside `changeable_names` is refused. Plugins are code, so they never come from a saved run.
    """
    values = serialize_options(options)
    explicit_values = {name: values[name] for name in explicit_names}
    conflicts = [
        f"{format_flag_name(name)} (it was {saved_values.get(name)})"
        for name, value in explicit_values.items()
        if name not in (*changeable_names, *ALWAYS_CHANGEABLE_OPTIONS) and value != saved_values.get(name)
    ]
    if conflicts:
        raise SkyoloError(f"--resume continues a run as it was started, so it cannot change {', '.join(conflicts)}.")
    return type(options).from_values({**saved_values, "plugin": values["plugin"], **explicit_values})
