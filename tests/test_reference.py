"""Comparisons with stock YOLOv5's results with the official yolov5n.pt."""

from pathlib import Path

import numpy as np
import pytest
import torch

from models.checkpoints.checkpoint import load_checkpoint
from models.checkpoints.transfer import transfer_weights
from models.fuse import fuse_model
from models.losses.config import LossConfig
from models.spec import load_spec
from models.yolo import DetectionModel
from skyolo import validate
from tests.helpers import compute_naive_iou
from tests.test_loss import make_targets
from utils.structures.boxes import Boxes


@pytest.fixture(scope="module")
def reference(real):
    return real / "yolov5-reference"


def test_outputs_and_loss_equal_yolov5s(reference):
    expected, network = (
        np.load(reference / "forward-and-loss.npz"),
        load_checkpoint(reference / "yolov5n.pt").build_model(),
    )
    for model in (network, fuse_model(network)):
        with torch.no_grad():
            raw = model(torch.from_numpy(expected["images"]) / 255)
        for level, logits in enumerate(raw):
            np.testing.assert_allclose(logits, expected[f"level{level}"], atol=1e-3, rtol=0)
        np.testing.assert_allclose(model.head.decode(raw), expected["decoded"], atol=0.01, rtol=0)
    height, width = expected["images"].shape[2:]
    targets = make_targets(expected["targets"] * (1, 1, width, height, width, height))
    terms = torch.stack(list(network.head.build_criterion(LossConfig(), imgsz=640)(raw, targets).values()))
    np.testing.assert_allclose(terms, expected["loss_terms"], atol=1e-4, rtol=0)
    np.testing.assert_allclose(terms.sum() * 2, expected["loss_total"], atol=1e-4, rtol=0)


def test_detect_finds_the_same_boxes(reference, cli):
    cli(
        "detect",
        "--weights",
        reference / "yolov5n.pt",
        "--source",
        reference / "coco/images",
        "--save-txt",
        "--save-conf",
        "--nosave",
    )
    matched = []
    for file in (reference / "coco/expected-detect").glob("*.txt"):
        expected_rows, rows = (np.loadtxt(path, ndmin=2) for path in (file, Path("runs/detect/exp/labels") / file.name))
        for row, box in zip(expected_rows, Boxes.from_center_form(expected_rows[:, 1:5]).array, strict=True):
            similar_rows = rows[(rows[:, 0] == row[0]) & (abs(rows[:, 5] - row[5]) < 0.01)]
            matched.append(
                any(
                    compute_naive_iou(box, other) > 0.85 for other in Boxes.from_center_form(similar_rows[:, 1:5]).array
                )
            )
    assert len(matched) == 161
    assert np.mean(matched) >= 0.98


def test_the_yolov5_protocol_gives_the_same_scores(reference):
    metrics = validate(
        weights=reference / "yolov5n.pt",
        data=reference / "coco/data.yaml",
        protocol="yolov5",
        batch_size=1,
        noplots=True,
    )
    scores = metrics.precision, metrics.recall, metrics.map50, metrics.map50_95
    assert scores == pytest.approx((0.5615, 0.5223, 0.5913, 0.3987), abs=0.003)


def test_stock_weights_transfer_into_the_papers_models(reference):
    stock = load_checkpoint(reference / "yolov5n.pt")
    drs, faster = DetectionModel(load_spec("yolo-drs-n")), DetectionModel(load_spec("yolov5n-faster"))
    assert "rows 6, 8, 11, 15 have new parts" in transfer_weights(stock, drs, False)
    transfer_weights(stock, faster, False)
    assert torch.equal(faster.model[6][0].cv3.conv.weight, stock.weights["model.6.cv3.conv.weight"].float())
    images = torch.from_numpy(np.load(reference / "forward-and-loss.npz")["images"]) / 255
    with torch.no_grad():
        actual, expected = (model.eval()(images)[1][..., 4].flatten() for model in (drs, stock.build_model()))
    assert np.corrcoef(actual, expected)[0, 1] > 0.9
