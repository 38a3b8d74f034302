"""The worker side of detection on a Dask cluster, and the messages between client and worker.

A checkout's modules are named `utils.*` and the wheel's `skyolo.utils.*`, so no object of ours can be unpickled on
the other side. A request is JSON text, with the pixels of video frames beside it as bytes. A response, errors
included, holds only built-in types. Workers open the inputs, weights and plugins by the client's absolute paths.
"""

import json
import threading
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from skyolo.inference.backends import load_backend
from skyolo.inference.detection.dependencies import compute_files_checksum, list_weights_files
from skyolo.inference.pipeline import Pipeline
from skyolo.inference.tiles import Tile
from skyolo.inference.tiling import Source, TilePlan
from skyolo.jobs import initialize_job, report_out_of_memory
from skyolo.options.inference import DetectorOptions
from utils.core.console import log
from utils.core.errors import SkyoloError, get_first_line
from utils.io.imagery.in_memory import open_in_memory_image
from utils.io.imagery.readers import ImageReader, open_image
from utils.io.manifest import compute_checksum
from utils.ops.tile_grid import TileGrid

PROTOCOL_VERSION = 2  # increment it whenever a request or a response changes

_model_lock = threading.Lock()
_thread_state = threading.local()
_loaded_plugin_checksums: dict[str, str] = {}  # a process imports each plugin only once


def encode_plan(plan: TilePlan, indices: list[int | None], frames: list[bytes]) -> dict[str, Any]:
    """Return the client's plan for one input, as JSON values.

    Args:
        plan: Workers take its grid and scale as they are.
        indices: The index of each tile, or None for a tile that needs no work.
        frames: The pixels of an input that has no file are appended to this list.
    """
    if all(index is None for index in indices):
        return {"indices": indices}
    reader, content = plan.reader, plan.source.content
    encoded: dict[str, Any] = {
        "indices": indices,
        "size": reader.size,
        "grid": [plan.grid.columns, plan.grid.rows],
        "scale": plan.scale,
        "windowed": plan.is_tiled,
    }
    if isinstance(content, Path):
        return encoded | {"path": str(content.absolute())}
    frames.append(reader.read(reader.full_window, reader.size).tobytes())
    return encoded | {"frame": len(frames) - 1}


def handle_request(request_text: str, frames: list[bytes]) -> dict[str, Any]:
    """Run one task's tiles.

    Returns:
        {"views": [{"detections": rows, "error": message or None}, ...]} with an entry for each tile, in source pixels;
        or {"error": message} if the task failed. A request of only {"device": name} gets {"precision": name}.
    """
    try:
        request = json.loads(request_text)
        if "device" in request:
            return {"precision": _resolve_auto_precision(request["device"])}
        with _model_lock:
            pipeline = load_pipeline(json.dumps(request["model"]))
        with report_out_of_memory("--batch-size, --imgsz or --tile"):
            return {"views": _detect_tiles(pipeline, request, frames)}
    except SkyoloError as error:
        return {"error": str(error)}
    except Exception as error:
        log.exception("A detection task failed.")  # the traceback stays in the worker's log
        return {"error": f"{type(error).__name__}: {get_first_line(error)}"}


def _resolve_auto_precision(device: str) -> str:
    from utils.core.devices import select_device  # these import PyTorch, which exports do not need
    from utils.core.precision import resolve_precision

    return resolve_precision("auto", select_device(device), is_training=False)


@lru_cache(maxsize=1)
def load_pipeline(model_text: str) -> Pipeline:
    """Load the model once in each worker, and again only for other options or changed weights."""
    model = json.loads(model_text)
    options = DetectorOptions.from_values(model["options"])
    initialize_job(options)
    for name, expected in model["plugin_checksums"].items():
        if _loaded_plugin_checksums.setdefault(name, compute_checksum(Path(name))) != expected:
            raise SkyoloError(f"it loaded another version of --plugin {name}. Give it the client's, and restart it.")
    backend = load_backend(options)
    if compute_files_checksum(list_weights_files(options.weights[0])) != model["weights_checksum"]:
        raise SkyoloError(f"{options.weights[0]} differs from the client's file. Every machine needs the same weights.")
    return Pipeline(backend, options)


def _detect_tiles(pipeline: Pipeline, request: dict[str, Any], frames: list[bytes]) -> list[dict[str, Any]]:
    results: list[dict[str, Any]] = []
    tiles: dict[int, Tile] = {}  # by index in `results`
    try:
        for encoded in request["scans"]:
            plan, message = None, None
            try:
                plan = _decode_plan(encoded, pipeline, request["run_id"], frames) if "grid" in encoded else None
            except SkyoloError as error:  # this input fails, and the others continue
                message = str(error)
            for tile_index in encoded["indices"]:
                if plan and tile_index is not None:
                    tiles[len(results)] = Tile(plan, tile_index)
                results.append({"detections": [], "error": message})
        for result_index, tile in zip(tiles, pipeline.run_tiles(tiles.values()), strict=True):
            results[result_index] = {
                "detections": tile.detections.to_rows().tolist(),
                "error": str(tile.error) if tile.error else None,
            }
    finally:
        for tile in tiles.values():
            tile.plan.reader.close()
    return results


def _decode_plan(encoded: dict[str, Any], pipeline: Pipeline, run_id: str, frames: list[bytes]) -> TilePlan:
    width, height = encoded["size"]
    if "path" in encoded:
        reader = _open_input(Path(encoded["path"]), pipeline, run_id)
        if reader.size != (width, height):
            raise SkyoloError(
                f"{encoded['path']}: it is {reader.size[0]} x {reader.size[1]} on a worker, "
                f"but {width} x {height} on the client. Every machine needs the same file at this path."
            )
    else:
        pixels = np.frombuffer(frames[encoded["frame"]], np.uint8).reshape(height, width, -1).copy()
        all_bands = tuple(range(1, pixels.shape[2] + 1))  # the client has already selected the bands
        reader = open_in_memory_image(pixels, pipeline.band_config.with_bands(all_bands), "frame")
    columns, rows = (tuple((start, stop) for start, stop in spans) for spans in encoded["grid"])
    return TilePlan(
        source=Source("", reader),
        reader=reader,
        grid=TileGrid(columns, rows),
        scale=(encoded["scale"][0], encoded["scale"][1]),
        is_tiled=encoded["windowed"],
    )


def _open_input(path: Path, pipeline: Pipeline, run_id: str) -> ImageReader:
    """Open and prepare `path`, unless this thread's previous task of the run did.

    Preparing depends on the file alone, so every worker derives the client's contrast stretch. Each thread has its
    own reader, because a task closes its reader when it ends.
    """
    if getattr(_thread_state, "key", None) != (run_id, path):
        reader = open_image(path, pipeline.band_config)
        reader.prepare_conversion()
        _thread_state.key, _thread_state.reader = (run_id, path), reader
    return _thread_state.reader
