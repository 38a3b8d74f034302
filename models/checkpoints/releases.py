"""Weights known by name: the bundled ones, and YOLOv5's release files, which are all that skyolo ever downloads."""

import http.client
import os
import re
import shutil
import urllib.request
from functools import cache
from pathlib import Path

from models.checkpoints.checkpoint import load_checkpoint
from models.spec import ModelSpec
from utils.core.console import log
from utils.core.errors import SkyoloError
from utils.io.files import BUNDLED_WEIGHTS, get_cache_directory, get_packaged_path, write_atomically

RELEASE_URL = "https://github.com/ultralytics/yolov5/releases/download/v7.0"
RELEASE_NAME = re.compile(r"yolov5[nsmlx]6?\.pt")
RELEASE_LETTERS = {0.25: "n", 0.5: "s", 0.75: "m", 1.0: "l", 1.25: "x"}
P6_LEVEL_COUNT, P6_BACKBONE_ROW_COUNT = 4, 12


def find_weights(name: str | Path) -> Path:
    """Return the path of the file or directory `name`. An absent official release is downloaded into the cache."""
    path = Path(name).expanduser()
    if str(name) and path.exists():
        return path
    if str(name) == BUNDLED_WEIGHTS:
        return _get_bundled_path()
    if not RELEASE_NAME.fullmatch(str(name)):
        raise SkyoloError(f"{name}: no such weights file.")
    cached_path = get_cache_directory() / "weights" / path.name
    if not cached_path.is_file():
        _download_release(cached_path)
    return cached_path


def find_release_name(spec: ModelSpec) -> str | None:
    """Return the name of the release file with the `width_multiple` of `spec`, if there is one."""
    if spec.width_multiple not in RELEASE_LETTERS:
        return None
    head_sources = spec.rows[-1].source
    level_count = len(head_sources) if isinstance(head_sources, list) else 1
    has_p6 = level_count == P6_LEVEL_COUNT and len(spec.backbone) == P6_BACKBONE_ROW_COUNT
    return f"yolov5{RELEASE_LETTERS[spec.width_multiple]}{'6' if has_p6 else ''}.pt"


@cache  # the license is logged once
def _get_bundled_path() -> Path:
    log.info(
        f"Using the bundled {BUNDLED_WEIGHTS}, trained mainly on NWPU VHR-10 (Cheng, Han et al.; CC BY-NC 4.0): "
        "non-commercial use only."
    )
    return get_packaged_path(f"data/{BUNDLED_WEIGHTS}")


def _download_release(output_path: Path) -> None:
    url = f"{os.environ.get('SKYOLO_RELEASE_URL', RELEASE_URL)}/{output_path.name}"
    advice = f"Download {url} and pass its path as --weights."
    if os.environ.get("SKYOLO_OFFLINE", "0") not in ("", "0"):
        raise SkyoloError(f"{output_path.name} is not here, and SKYOLO_OFFLINE forbids fetching it. {advice}")
    log.info(f"Downloading {url} to {output_path}")
    with write_atomically(output_path) as partial_path:
        try:
            with urllib.request.urlopen(url, timeout=30) as response, partial_path.open("wb") as file:
                shutil.copyfileobj(response, file)
            load_checkpoint(partial_path).build_model()
        except (OSError, http.client.HTTPException, SkyoloError) as error:
            reason = str(error).replace(str(partial_path), "the download")
            raise SkyoloError(f"Cannot fetch {output_path.name}: {reason.rstrip('.')}. {advice}") from error
