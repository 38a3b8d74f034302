"""detect.py --heatmap."""

from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from torch.optim.swa_utils import update_bn

from models.spec import load_spec
from models.yolo import DetectionModel
from skyolo import Detector
from skyolo.inference.backends.base import to_float_input
from skyolo.inference.detection import heatmaps
from skyolo.inference.detection.heatmaps import ActivationMapper
from skyolo.synthetic import generate_overhead_image
from tests.helpers import TINY, write_file, write_raster
from tests.oriented_weights import write_oriented_weights
from utils.structures.boxes import Boxes

SCENE, OBJECTS = generate_overhead_image(np.random.default_rng(2), 320)


@pytest.fixture
def compute_heatmap(cli, weights, monkeypatch):
    """Runs detect.py on one image, and returns the map that it draws."""
    overlay_heatmap, drawn_maps = heatmaps._overlay_heatmap, []

    def record_heatmap(pixels, heatmap):
        drawn_maps.append(heatmap)
        return overlay_heatmap(pixels, heatmap)

    def run_detect(source, *flags):
        cli("detect", "--weights", weights, "--source", source, "--heatmap", "--exist-ok", *flags)
        return drawn_maps.pop()

    monkeypatch.setattr(heatmaps, "_overlay_heatmap", record_heatmap)
    return run_detect


def is_peak_inside(heatmap, boxes):
    y, x = np.unravel_index(heatmap.argmax(), heatmap.shape)
    return boxes.compute_intersection(Boxes((x, y, x + 1, y + 1))).any()


@pytest.mark.parametrize("class_id", range(3))
@pytest.mark.parametrize("flags", [("--tile", 128), ("--tile", "off", "--img", 320, "--heatmap-layer", 2)])
def test_the_peak_lies_on_an_object_of_the_chosen_class(compute_heatmap, flags, class_id):
    heatmap = compute_heatmap(write_raster("scene.tif", SCENE[:270]), "--classes", class_id, *flags)
    assert heatmap.shape == (270, 320) and is_peak_inside(heatmap, OBJECTS.boxes[OBJECTS.class_ids == class_id])


@pytest.mark.parametrize("flags", [("--tile", 256, "--tile-scale", 0.5), ("--tile", "off", "--img", 320)])
def test_every_detection_of_a_rescaled_scene_is_warm_and_the_ground_is_cold(
    compute_heatmap, weights, flags, monkeypatch
):
    monkeypatch.setattr(heatmaps, "OVERVIEW_LENGTH", 320)
    source = write_raster("scene.tif", cv2.resize(SCENE[:270], None, fx=2, fy=2))
    heatmap = compute_heatmap(source, *flags)
    (result,) = Detector(weights, tile="off", imgsz=320, conf_thres=0.5)(SCENE[:270])
    x, y = result.instances.boxes.centers.astype(int).T
    assert len(x) > 10 and heatmap[y, x].min() > 0.05 * heatmap.max() > np.median(heatmap)
    blue, _, red = cv2.imread("runs/detect/exp/scene_heatmap.jpg").astype(int).transpose(2, 0, 1)
    assert (red - blue).ravel()[heatmap.argmax()] > 30 and np.median(red - blue) < -30


def test_an_oriented_model_and_an_image_with_no_object(compute_heatmap):
    weights = write_oriented_weights(Path("oriented.pt"))
    assert is_peak_inside(compute_heatmap(write_file("a.png", SCENE), "--weights", weights), OBJECTS.boxes)
    assert not compute_heatmap("a.png", "--conf-thres", 1).any()


@pytest.mark.parametrize("name", ["yolov5n-faster.yaml", "yolo-drs-n.yaml"])
def test_the_papers_models_have_a_map_at_any_depth(name):
    torch.manual_seed(0)
    network = DetectionModel(load_spec(name))
    with torch.no_grad():  # untrained activations vanish with depth, unless batch norm has their statistics
        update_bn([torch.from_numpy(to_float_input(SCENE[None, :64, :96]))], network)
    for layer_index in (None, 0, 9, len(network.model) - 2):
        heatmap = ActivationMapper(network, layer_index, None, confidence=0).compute_map(SCENE[:64, :96])
        assert heatmap.shape == (64, 96) and np.isfinite(heatmap).all() and heatmap.max() > 0


def test_a_heatmap_never_replaces_the_drawing_of_another_input(weights, cli):
    for name in ("a", "a_heatmap"):
        write_file(f"in/{name}.jpg", SCENE[:64, :64])
    cli("detect", "--weights", weights, "--source", "in", "--heatmap")
    assert len(list(Path("runs/detect/exp").glob("*.jpg"))) == 4


def test_flags_that_cannot_be_obeyed_are_refused(weights, cli):
    flags = ("detect", "--weights", weights, "--source", write_file("a.png", SCENE))
    head_index = len(load_spec(TINY).rows) - 1
    assert f"0 to {head_index - 1}" in cli(*flags, "--heatmap", "--heatmap-layer", head_index, status=1)
    assert "Give that too" in cli(*flags, "--heatmap-layer", 0, status=1)
    assert "not an export" in cli(*flags, "--heatmap", "--weights", write_file("a.onnx", b""), status=1)
    assert "only videos" in cli(*flags, "--heatmap", "--source", write_file("a.mp4", b""), status=1)
    assert not Path("runs").exists()
