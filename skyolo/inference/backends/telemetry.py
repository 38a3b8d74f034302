"""Importing ONNX Runtime, OpenVINO and NNCF with their telemetry off, and with the caller's process state restored."""

import logging
import os
import random
import sys
import threading
import warnings
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any

from utils.core.errors import import_optional

_IMPORT_LOCK = threading.RLock()


@contextmanager
def _override_entry(mapping: MutableMapping[str, Any], key: str, value: object) -> Iterator[None]:
    """Set `mapping[key]` to `value` inside the block only."""
    previous = {key: mapping[key]} if key in mapping else {}
    mapping[key] = value
    try:
        yield
    finally:
        mapping.pop(key, None)
        mapping.update(previous)


@contextmanager
def disable_telemetry() -> Iterator[None]:
    """Turn off the telemetry of the libraries that initialize inside the block.

    Each reads its switch once, so the switches are restored afterwards. So are the warnings filters and the logger
    class, which these imports change.
    """
    with (
        _IMPORT_LOCK,
        _override_entry(os.environ, "ORT_DISABLE_TELEMETRY", "1"),
        _override_entry(os.environ, "NNCF_CI", "1"),
        _override_entry(sys.modules, "openvino_telemetry", None),  # OpenVINO uses a stub if this import fails
        warnings.catch_warnings(),
    ):
        logger_class = logging.getLoggerClass()
        try:
            yield
        finally:
            logging.setLoggerClass(logger_class)


@cache
def import_runtime(module_name: str) -> ModuleType:
    """Import `onnxruntime`, `openvino` or `nncf` with its telemetry off."""
    with disable_telemetry():
        random_state = random.getstate()
        module = import_optional(module_name, "export")
        random.setstate(random_state)  # importing NNCF draws from the global generator
        if module_name == "onnxruntime":
            module.disable_telemetry_events()  # Windows builds ignore ORT_DISABLE_TELEMETRY
    return module
