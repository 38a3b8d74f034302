"""What a run's results depend on besides its inputs: the weights, the class names and the plugins."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from skyolo.inference.backends import is_export
from skyolo.jobs import serialize_options
from skyolo.options.detect import DetectOptions
from utils.core.console import log
from utils.core.errors import SkyoloError
from utils.io.files import compute_digest, get_file_signature
from utils.io.manifest import compute_checksum
from utils.io.provenance import OPENVINO_SUFFIXES


def list_weights_files(weights: str) -> list[Path]:
    """Return the existing files that --weights is loaded from."""
    path = Path(weights).expanduser()
    if not is_export(path):
        from models.checkpoints.releases import find_weights  # imports PyTorch, which exports do not need

        return [find_weights(weights)]
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if file.suffix in OPENVINO_SUFFIXES)
    elif path.suffix.lower() == ".xml":
        files = [path, *map(path.with_suffix, OPENVINO_SUFFIXES[1:])]
    else:
        files = [path, Path(f"{path}.data")]  # PyTorch's name for an ONNX file's external weights
    return [file for file in files if os.path.isfile(file)]


def compute_files_checksum(paths: Iterable[Path]) -> str:
    """Return one digest of the files' content, not of their times, so that copying them does not invalidate a run."""
    try:
        return compute_digest(*map(compute_checksum, paths))
    except OSError as error:
        raise SkyoloError(f"{error.filename}: {error.strerror}.") from error


def build_header(
    options: DetectOptions, weights_checksum: str, class_names: tuple[str, ...], other_dependencies: Mapping[str, str]
) -> dict[str, Any]:
    """Return the journal's first record. `other_dependencies` are checksums by what they cover, in the plural."""
    weights = Path(options.weights[0]).expanduser()
    dependencies = {
        "weights": weights_checksum,
        "class names": compute_digest(*class_names),  # all that is read from --data and its bases
        "plugins": compute_files_checksum(Path(name).expanduser() for name in options.plugin),
        **other_dependencies,
    }
    weights_signature = get_file_signature(weights) if weights.is_file() else ""
    return {"options": serialize_options(options), "weights": weights_signature, "dependencies": dependencies}


def has_same_dependencies(previous_header: Mapping[str, Any], header: Mapping[str, Any]) -> bool:
    """Return whether the results recorded under `previous_header` are valid under `header`, and log why not."""
    if previous := previous_header.get("dependencies"):
        changed = [name for name, checksum in header["dependencies"].items() if previous.get(name) != checksum]
    else:  # the first release recorded only the weights' size and modification time
        changed = [] if previous_header["weights"] == header["weights"] else ["weights"]
    if changed:
        log.warning(
            f"--resume: the {' and '.join(changed)} have changed since the run began, so every input is redone."
        )
    return not changed
