"""Each export of an oriented model: its check, its metadata and its detections."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from models.checkpoints.checkpoint import load_checkpoint
from models.yolo import DetectionModel
from skyolo import Detector, export
from skyolo.exporting.verify import measure_difference
from skyolo.synthetic import generate_overhead_image
from tests.oracles import compute_iou_matrix


@pytest.fixture
def oriented_weights(weights):
    """The tiny model, with random angles."""
    checkpoint = load_checkpoint(weights)
    spec = checkpoint.spec.model_copy(update={"box_type": "oriented"})
    network = DetectionModel(spec)
    network.load_state_dict(checkpoint.weights, strict=False)
    torch.manual_seed(0)
    for predictor in network.head.orientation:
        torch.nn.init.normal_(predictor.weight, std=0.1)
    info = checkpoint.info.model_copy(update={"box_type": "oriented"})
    replace(checkpoint, spec=spec, weights=network.state_dict(), info=info).save(Path("oriented.pt"))
    return "oriented.pt"


@pytest.mark.parametrize(
    ("export_options", "options"),
    [
        ({"include": ("onnx", "openvino", "torchscript"), "dynamic": True}, {}),
        ({"include": "onnx", "opset": 12, "simplify": True}, {"dnn": True}),
        ({"include": ("onnx", "openvino"), "half": True}, {}),
    ],
    ids=["dynamic", "opencv", "half"],
)
def test_an_export_gives_the_checkpoints_rotated_boxes(oriented_weights, export_options, options):
    image = generate_overhead_image(np.random.default_rng(0), 128)[0]
    expected = Detector(oriented_weights)(image)[0].instances.boxes
    assert len(expected) > 1 and np.abs(expected.angles).max() > 0.1
    for path in export(weights=oriented_weights, **export_options):
        actual = Detector(path, **options)(image)[0].instances.boxes
        assert len(actual) == len(expected) and compute_iou_matrix(expected, actual).max(1).min() > 0.98


@pytest.mark.parametrize(
    ("row", "is_accepted"),
    [
        ([50, 50, 10, 40, 0.9, 0.5, -np.pi / 4], True),  # the same rectangle, from the other end of the angle's range
        ([50, 50, 40, 10, 0.9, 0.5, np.pi / 4 - 0.05], False),
        ([50, 50, 40, 10, 0.9, 0.5, np.nan], False),
        ([50, 50, 40, 10, 0.9, np.nan, np.pi / 4], False),
    ],
)
def test_the_check_compares_rectangles(row, is_accepted):
    def create_backend(values):
        info = SimpleNamespace(box_type="oriented", stride=32)
        return SimpleNamespace(info=info, forward=lambda images: np.array([[values]], np.float32))

    backends = create_backend([50, 50, 40, 10, 0.9, 0.5, np.pi / 4]), create_backend(row)
    assert (
        measure_difference(*backends, [np.zeros((1, 8, 8, 3), np.uint8)]).is_within_tolerance("float32") == is_accepted
    )
