"""The anchor-free head of docs/extending.md, added from a plugin file alone."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch

from models.checkpoints.checkpoint import Checkpoint, load_checkpoint
from models.checkpoints.info import ModelInfo
from models.checkpoints.transfer import copy_weights, match_classes
from models.registry import LAYERS
from models.spec import load_spec
from models.yolo import DetectionModel
from skyolo import Detector, SkyoloError, validate
from skyolo.synthetic import write_dataset
from tests.helpers import ROOT, TINY, have_same_weights, randomize_weights, write_file

RUN = Path("runs/train/exp")
BEST = RUN / "weights/best.pt"


@pytest.fixture
def plugin(monkeypatch):
    """The documented plugin file, with center_head.yaml beside it."""
    monkeypatch.setattr(LAYERS, "entries", dict(LAYERS.entries))
    page = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
    (code,) = [block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "CenterHead" in block]
    write_file("center_head.yaml", f"base: {TINY}\nanchors: null\nlayers:\n  9: [[8, 5], 1, CenterHead, [nc]]")
    return write_file("center_head.py", code)


def test_the_head_trains_resumes_validates_exports_and_detects(cli, plugin):
    data = write_dataset(Path("shapes"), {"train": 160, "val": 16}, 96)
    flags = ("--cfg", "center_head.yaml", "--weights", "", "--data", data, "--img", 96, "--batch", 8, "--noval")
    output = cli("train", "--plugin", plugin, *flags, "--epochs", 16, "--save-period", 14)
    assert re.search(r"Epoch +l1_loss +class_loss +P ", output) and "anchor" not in output
    history = load_checkpoint(RUN / "weights/last.pt").history
    header = (RUN / "results.csv").read_text().splitlines()[0]
    assert re.findall(r"\S+_loss", header) == ["train/l1_loss", "train/class_loss", "val/l1_loss", "val/class_loss"]
    for name in ("l1_loss", "class_loss"):
        assert 0 < history[-1][f"val/{name}"] < history[0][f"train/{name}"] / 2
    assert (RUN / "results.png").is_file()

    checkpoint = write_file("resumed/weights/last.pt", (RUN / "weights/epoch14.pt").read_bytes())
    assert "at epoch 15" in cli("train", "--plugin", plugin, "--resume", checkpoint, "--noplots")
    assert have_same_weights(checkpoint, BEST)

    map50 = validate(weights=BEST, data=data, noplots=True).map50
    assert map50 > 0.6

    image = Path("shapes/images/val/val0000.jpg")
    cli("detect", "--plugin", plugin, "--weights", BEST, "--source", image, "--save-txt")
    (expected,) = Detector(BEST)(image)
    assert len(Path("runs/detect/exp/labels/val0000.txt").read_text().splitlines()) == len(expected.boxes) > 0

    cli("export", "--plugin", plugin, "--weights", BEST, "--include", "onnx", "torchscript")
    del LAYERS.entries["CenterHead"]  # an export needs no plugin
    for suffix in (".onnx", ".torchscript"):
        (actual,) = Detector(BEST.with_suffix(suffix))(image)
        np.testing.assert_allclose(actual.boxes, expected.boxes, atol=0.01)
    assert validate(weights=BEST.with_suffix(".onnx"), data=data, noplots=True).map50 == pytest.approx(map50, abs=0.01)


@pytest.mark.parametrize(
    ("declares_classes", "names", "expected_map", "expected_outputs"),
    [
        (True, "cab", {0: 2, 1: 0, 2: 1}, [0, 1, 2, 3, 6, 4, 5]),
        (True, "b", {0: 1}, [0, 1, 2, 3, 5]),
        (False, "abc", {0: 0, 1: 1, 2: 2}, [0, 1, 2, 3, 4, 5, 6]),
        (False, "cab", {}, [0, 1, 2, 3, 4, 5, 6]),
    ],
)
def test_class_outputs_transfer_by_name_if_the_head_declares_them(
    plugin, declares_classes, names, expected_map, expected_outputs
):
    code = plugin.read_text()
    exec(code if declares_classes else code[: code.index("    def find_class_predictors")], {})
    spec = load_spec("center_head.yaml")
    source, network = randomize_weights(DetectionModel(spec)), DetectionModel(spec.with_values(nc=len(names)))
    checkpoint = Checkpoint(spec, source.state_dict(), ModelInfo(names=tuple("abc")))
    transfer = copy_weights(checkpoint, network, True, match_classes("abc", names))
    assert (transfer.class_map, transfer.has_box_outputs) == (expected_map, bool(expected_map))
    images = torch.rand(1, 3, 32, 32)
    torch.testing.assert_close(network.eval()(images)[0], source.eval()(images)[0][..., expected_outputs])


def test_the_head_trains_on_an_anchor_models_backbone(cli, plugin, data, weights):
    flags = ("--cfg", "center_head.yaml", "--weights", weights, "--data", data, "--epochs", 1, "--batch", -1)
    assert "rows 9 have new parts" in cli("train", "--plugin", plugin, *flags, "--noautoanchor", "--noplots")
    assert "CenterHead" in cli("info", "--plugin", plugin, "--weights", BEST)
    cli("check", "--plugin", plugin, "--cfg", "center_head.yaml", "--data", data)


def test_an_anchor_head_needs_anchors():
    with pytest.raises(SkyoloError, match=r"row 9 \(Detect\): it takes anchors, but the model has no anchors: key"):
        DetectionModel(load_spec(TINY).with_values(anchors=None))
