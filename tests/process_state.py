"""Writes to changes.json the process state that each use of the library changes. Run it in a fresh process.

Usage: process_state.py WEIGHTS DATASET_YAML MODEL_YAML RASTER
"""

import ctypes
import gc
import hashlib
import importlib
import json
import locale
import logging
import multiprocessing
import operator
import os
import pickle
import platform
import random
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import cv2
import matplotlib
import numpy as np
import rasterio.env
import torch
from PIL import Image, ImageFile

THIRD_PARTY_MODULES = "matplotlib.figure onnx onnxruntime pandas pydantic torch._dynamo torch.onnx tqdm".split()  # noqa: SIM905
GDAL_OPTIONS = "GDAL_CACHEMAX GDAL_HTTP_PROXY GDAL_SKIP GDAL_NUM_THREADS CPL_VSIL_CURL_ALLOWED_FILENAME".split()  # noqa: SIM905
TORCH_FLAGS = (
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "cuda.matmul.fp32_precision",
    "mkldnn.enabled",
)


class MallocInfo(ctypes.Structure):
    _fields_ = [("unused", ctypes.c_int * 3), ("mapped_block_count", ctypes.c_int), ("rest", ctypes.c_int * 6)]


def is_mmap_used_for_large_blocks():
    """Whether glibc still serves a large allocation with mmap, as it does by default."""
    if platform.libc_ver()[0] != "glibc":
        return None
    mallinfo = ctypes.CDLL(None).mallinfo
    mallinfo.restype = MallocInfo
    before = mallinfo().mapped_block_count
    block = np.empty(1 << 30, np.uint8)
    return mallinfo().mapped_block_count > before and block.size > 0


def import_third_party_modules():
    """What these imports change is not skyolo's doing, so they precede the first snapshot. Telemetry stays off."""
    with patch.dict(os.environ, ORT_DISABLE_TELEMETRY="1"):
        for name in THIRD_PARTY_MODULES:
            importlib.import_module(name)
        imported_environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    os.environ.update(imported_environment)


def set_unusual_values():
    """A caller's own settings, so that a reset to the defaults is detected too."""
    torch.set_num_threads(2)
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.conv.fp32_precision = "ieee"
    Image.MAX_IMAGE_PIXELS = 50_000_000
    matplotlib.use("svg")
    matplotlib.rcParams["font.size"] = 13


def take_snapshot(logger_names):
    state = {f"os.environ[{name}]": value for name, value in os.environ.items()}
    state |= {f"rcParams[{name}]": value for name, value in matplotlib.rcParams.items()}
    state |= {f"signal {number}": signal.getsignal(number) for number in signal.valid_signals()}
    state |= {f"GDAL {name}": rasterio.env.get_gdal_config(name) for name in GDAL_OPTIONS}
    state |= {f"warnings filter {entry}": True for entry in warnings.filters}
    state |= {f"sys.modules[{name}] is None": True for name, module in list(sys.modules.items()) if module is None}
    for name in logger_names:
        logger = logging.getLogger(name)
        state[f"logger '{name}'"] = logger.level, logger.propagate, logger.disabled, logger.handlers
    for name in TORCH_FLAGS:
        state[f"torch.backends.{name}"] = operator.attrgetter(name)(torch.backends)
    for name, random_state in (
        ("Python", random.getstate()),
        ("NumPy", np.random.get_state()),  # noqa: NPY002
        ("torch", torch.get_rng_state().tolist()),
    ):
        state[f"{name} random state"] = hashlib.sha256(pickle.dumps(random_state)).hexdigest()[:8]
    with ThreadPoolExecutor(1) as pool:
        state["torch threads in a new thread"] = pool.submit(torch.get_num_threads).result()
    state |= {
        "torch threads": torch.get_num_threads(),
        "torch modes": (torch.is_grad_enabled(), torch.are_deterministic_algorithms_enabled()),
        "torch safe globals": sorted(map(repr, torch.serialization.get_safe_globals())),
        "OpenCV": (cv2.getNumThreads(), cv2.utils.logging.getLogLevel()),
        "Pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES),
        "NumPy": (np.geterr(), np.get_printoptions()),
        "rasterio environment": rasterio.env.hasenv(),
        "multiprocessing start method": multiprocessing.get_start_method(allow_none=True),
        # The raster reader keeps one idle thread, to keep its GDAL options away from the caller's threads.
        "threads": sorted(thread.name for thread in threading.enumerate() if thread.name != "skyolo-gdal_0"),
        "interpreter": (sys.path, sys.excepthook, sys.getrecursionlimit(), gc.isenabled(), gc.get_freeze_count()),
        "streams": (sys.stdout, sys.stderr, sys.stdout.errors),
        "directory and locale": (Path.cwd(), locale.setlocale(locale.LC_ALL)),
        "allocator maps large blocks": is_mmap_used_for_large_blocks(),
    }
    return {name: repr(value) for name, value in state.items()}


def find_changes(weights, data, model, raster):
    import_third_party_modules()
    set_unusual_values()
    with rasterio.open(raster) as dataset:  # GDAL initializes on first use
        dataset.read()
    images = Path(data).parent / "images" / "val"
    steps = {
        "import": lambda skyolo: importlib.import_module("skyolo.api"),
        "Detector": lambda skyolo: skyolo.Detector(weights)([images, raster])[-1].save("drawn.jpg"),
        "validate": lambda skyolo: skyolo.validate(weights=weights, data=data),
        "train": lambda skyolo: skyolo.train(cfg=model, weights="", data=data, imgsz=64, epochs=1, noplots=True),
        "export": lambda skyolo: skyolo.export(weights=weights, include=["onnx", "torchscript"]),
        "ONNX Detector": lambda skyolo: skyolo.Detector(Path(weights).with_suffix(".onnx"))(images),
    }
    logger_names = ["", "skyolo", *logging.root.manager.loggerDict]
    changes = {}
    for step, run_step in steps.items():
        before = take_snapshot(logger_names)
        run_step(importlib.import_module("skyolo"))
        after = take_snapshot(logger_names)
        changes[step] = [
            f"{name}: {before.get(name)} -> {after.get(name)}"
            for name in sorted(before.keys() | after.keys())
            if before.get(name) != after.get(name)
        ]
    return changes


if __name__ == "__main__":
    Path("changes.json").write_text(json.dumps(find_changes(*sys.argv[1:]), indent=1))
