"""Importing or calling the library leaves the caller's process as it was."""

import io
import json
import logging
import sys
from pathlib import Path

import numpy as np
import pytest

import skyolo
from skyolo import api
from skyolo.synthetic import generate_overhead_image
from tests.helpers import ROOT, TINY, run_python, write_raster
from utils.core.console import create_progress_bar, log, print_result

CHECKOUT_ENVIRONMENT = {"PYTHONPATH": str(ROOT)}


def test_no_process_state_changes(weights, data):
    raster = write_raster("scene.tif", generate_overhead_image(np.random.default_rng(0), 300)[0])
    run_python("-m", "tests.process_state", weights, data, TINY, raster, env=CHECKOUT_ENVIRONMENT)
    changes = json.loads(Path("changes.json").read_text())
    assert len(changes) == 6
    assert not any(changes.values()), json.dumps(changes, indent=1)


def test_onnx_weights_never_import_pytorch(weights, data):
    skyolo.export(weights=weights, include="onnx")
    code = (
        "import sys; from skyolo import Detector, Result, SkyoloError; "
        "results = Detector('tiny.onnx')(sys.argv[1]); results[0].save('drawn.jpg'); "
        "print(len(results), 'torch' in sys.modules)"
    )
    assert run_python("-c", code, data.parent / "images" / "val", env=CHECKOUT_ENVIRONMENT).split() == ["6", "False"]


def test_every_public_name_resolves():
    assert sorted(skyolo.__all__) == sorted(name for name in vars(api) if name[0] not in "_@")
    assert all(getattr(skyolo, name) is getattr(api, name) and name in dir(skyolo) for name in skyolo.__all__)
    assert not hasattr(skyolo, "absent")


@pytest.mark.parametrize(
    ("setup", "expected"),
    [("pass", ["careful"]), ("logging.basicConfig(level='INFO')", ["INFO:skyolo:detail", "WARNING:skyolo:careful"])],
)
def test_the_callers_logging_configuration_decides_what_is_printed(setup, expected):
    code = f"import logging; {setup}; from utils.core.console import log; log.info('detail'); log.warning('careful')"
    assert run_python("-c", code, env=CHECKOUT_ENVIRONMENT).split() == expected


@pytest.mark.parametrize(
    ("level", "is_terminal", "is_shown"),
    [(logging.NOTSET, True, True), (logging.WARNING, True, False), (logging.INFO, False, False)],
)
def test_progress_bars_need_a_terminal_and_can_be_silenced(monkeypatch, level, is_terminal, is_shown):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    log.setLevel(level)
    with create_progress_bar(total=1) as bar:
        assert bar.disable is not is_shown


def test_results_print_in_the_callers_encoding(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "cp1252", newline="\n", write_through=True)
    monkeypatch.setattr(sys, "stdout", stream)
    print_result("véhicule 飞机")
    assert stream.buffer.getvalue() == b"v\xe9hicule \\u98de\\u673a\n" and stream.errors == "strict"
