"""skyolo-onnx: detection with only the packages that it declares."""

import email
import importlib.metadata
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from skyolo import Detector, export
from skyolo.synthetic import generate_overhead_image
from tests.helpers import ROOT, run_python, write_raster

SCRIPT = """
import json, sys
from dataclasses import replace
sys.modules.update(dict.fromkeys(json.loads(sys.argv[1])))  # importing these raises ModuleNotFoundError
from skyolo import Detector, SkyoloError
from skyolo.cli.main import run_command

(result,) = Detector("tiny.onnx", tile=128)("scene.tif")
json.dump(result.boxes.tolist(), open("boxes.json", "w"))
replace(result, class_names=("avión", "储罐", "truck")).save("drawn.jpg")
flags = ["--source", "scene.tif", "--tile", "128", "--save-txt", "--save-csv", "--save-crop"]
assert run_command(["detect", "--weights", "tiny.onnx", *flags]) == 0
assert run_command(["detect", *flags]) == run_command(["export"]) == 1
try:
    Detector()
except SkyoloError as error:
    print(error)
"""


def list_installed_with(requirement_texts):
    """Return the names of the distributions that pip installs for these requirements, with no extra."""
    names, pending = set(), list(requirement_texts)
    while pending:
        requirement = Requirement(pending.pop())
        name = canonicalize_name(requirement.name)
        if name not in names and (not requirement.marker or requirement.marker.evaluate({"extra": ""})):
            names.add(name)
            pending += importlib.metadata.requires(name) or []
    return names


def test_the_onnx_package_finds_the_checkpoints_boxes_with_only_its_dependencies(weights, tmp_path):
    project = ROOT / "packages" / "skyolo-onnx"
    run_python("-c", f"import os, hatchling.build as b; os.chdir({str(project)!r}); b.build_wheel({str(tmp_path)!r})")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall("site")
    metadata = email.message_from_bytes(next(Path("site").glob("*.dist-info/METADATA")).read_bytes())
    declared_names = list_installed_with(metadata.get_all("Requires-Dist"))
    blocked_modules = [
        module
        for module, names in importlib.metadata.packages_distributions().items()
        if declared_names.isdisjoint(map(canonicalize_name, names)) and module != "skyolo"
    ]
    assert {"torch", "matplotlib", "pandas", "scipy"} <= set(blocked_modules)
    export(weights=weights, include="onnx", dynamic=True)
    scene = write_raster("scene.tif", generate_overhead_image(np.random.default_rng(0), 300)[0])

    printed = run_python("-c", SCRIPT, json.dumps(blocked_modules), env={"PYTHONPATH": str(tmp_path / "site")})
    assert printed.count("This needs PyTorch") == 3 and "Traceback" not in printed
    expected = Detector(weights, tile=128)(scene)[0].boxes
    assert len(expected) > 5 and json.loads(Path("boxes.json").read_text()) == pytest.approx(expected, abs=0.01)
    assert len(json.loads(Path("runs/detect/exp/scene.geojson").read_text())["features"]) == len(expected)
