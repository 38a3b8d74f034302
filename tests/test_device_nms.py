"""The GPU's inference code, run on the CPU and on the meta device, against the NumPy path."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from models.checkpoints.checkpoint import load_checkpoint
from models.checkpoints.info import ModelInfo
from models.spec import load_spec
from models.yolo import DetectionModel
from skyolo.inference.backends import device_nms, graph_replay
from skyolo.inference.backends.graph_replay import GraphBackend
from skyolo.inference.backends.pytorch import NetworkBackend
from skyolo.inference.detector import generate_results
from skyolo.inference.pipeline import Pipeline
from skyolo.inference.postprocess import PostProcessor
from skyolo.options.inference import DetectorOptions
from skyolo.synthetic import generate_overhead_image
from tests.helpers import TINY_WEIGHTS
from tests.nms_cases import POSTPROCESSORS, assert_same_detections, generate_rows, rank_rows
from utils.core.cuda_graphs import CaptureError

CPU = torch.device("cpu")
DEFAULTS = PostProcessor(0.25, 0.45)


@pytest.mark.parametrize("box_type", ["horizontal", "oriented"])
@pytest.mark.parametrize("postprocessor", POSTPROCESSORS)
def test_nms_on_tensors_equals_the_hosts(box_type, postprocessor):
    rows = generate_rows(box_type, counts=(300, 0, 700, 1))
    expected = [postprocessor.select_from_rows(image_rows, box_type) for image_rows in rows]
    actual = device_nms.select_detections(*rank_rows(rows, postprocessor, CPU), postprocessor)
    assert len(expected[2]) > 20
    assert_same_detections([detections.sort_by_score() for detections in expected], actual)


def test_images_past_the_limits_of_the_mask_lose_no_box(monkeypatch):
    for name, value in {"MAX_DEVICE_CANDIDATES": 200, "MAX_MASK_SIZE": 20_000, "PAIRS_PER_BLOCK": 100}.items():
        monkeypatch.setattr(device_nms, name, value)
    rows = generate_rows("horizontal", counts=(150, 700, 30, 180, 0))
    actual = device_nms.select_detections(*rank_rows(rows, DEFAULTS, CPU), DEFAULTS)
    assert_same_detections([DEFAULTS.select_from_rows(image_rows) for image_rows in rows], actual)


@pytest.mark.parametrize("box_type", ["horizontal", "oriented"])
def test_static_nms_equals_the_hosts(box_type):
    rows = generate_rows(box_type, counts=(400, 0, 600))
    detections, is_exact = device_nms.suppress_static(*rank_rows(rows, DEFAULTS, CPU))
    assert is_exact
    expected = [DEFAULTS.select_from_rows(image_rows, box_type) for image_rows in rows]
    assert_same_detections(expected, device_nms.convert_to_instances(detections.numpy()))


@pytest.mark.parametrize(
    ("count", "step", "expected_count", "is_within_limits"),
    [(512, 20, 512, True), (513, 20, 513, False), (7, 3, 4, True), (40, 3, 20, False), (200, 0, 1, False)],
    ids=["all_candidates", "too_many_candidates", "short_chain", "long_chain", "too_many_pairs"],
)
def test_static_nms_reports_what_exceeds_its_limits(count, step, expected_count, is_within_limits):
    """Boxes of 10 px in a row, with falling scores. At a step of 3 px, each conflicts with the next one only."""
    rows = np.array([[[step * index, 0, 10, 10, 0.9 - index / 1000, 1, 0, 0] for index in range(count)]], np.float32)
    ranked = rank_rows(rows, DEFAULTS, CPU)
    assert bool(device_nms.suppress_static(*ranked)[1]) == is_within_limits
    assert len(device_nms.select_detections(*ranked, DEFAULTS)[0]) == expected_count


@pytest.fixture
def captures(monkeypatch):
    """Replaces CUDA with stand-ins, whose replay runs the function again into its first outputs. Lists the captures."""
    captured_outputs = []

    def capture_graph(function, stream, pool):
        def replay():
            for outputs in captured_outputs:  # graphs share their memory
                outputs.candidates.zero_(), outputs.detections.zero_()
            for static, value in zip(static_outputs, function(), strict=True):
                static.copy_(value)

        captured_outputs.append(static_outputs := function())
        return SimpleNamespace(replay=replay), static_outputs

    for name in ("graph_pool_handle", "default_stream", "Stream"):
        monkeypatch.setattr(torch.cuda, name, Mock())
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(graph_replay, "use_stream", nullcontext)
    monkeypatch.setattr(graph_replay, "capture_graph", capture_graph)
    return captured_outputs


def load_tiny(backend_class):
    checkpoint = load_checkpoint(TINY_WEIGHTS)
    backend = backend_class(checkpoint.build_model(), checkpoint.info, CPU)
    backend.suppresses_on_device = backend_class is GraphBackend
    return backend


def detect_images(backend, images, **options):
    pipeline = Pipeline(backend, DetectorOptions.from_values({"tile": "off", "batch_size": 4} | options))
    return [result.instances for result in generate_results(pipeline, images)]


@pytest.fixture(scope="module")
def images():
    heights = [128] * 5 + [96, 128, 96, 128, 64]
    return [generate_overhead_image(np.random.default_rng(seed), 128)[0][:size] for seed, size in enumerate(heights)]


def test_graphs_give_the_eager_boxes_at_any_settings_with_two_batch_sizes_for_a_shape(captures, images):
    eager, graphed = load_tiny(NetworkBackend), load_tiny(GraphBackend)
    for options in ({}, {"conf_thres": 0.6, "classes": [0, 2]}, {"conf_thres": 0.0, "agnostic_nms": True}):
        expected = detect_images(eager, images, **options)
        assert sum(map(len, expected)) > 5
        assert_same_detections(expected, detect_images(graphed, images, **options))
    assert sorted(len(outputs.candidates) for outputs in captures) == [1, 1, 1, 4]  # three shapes
    assert_same_detections(
        detect_images(eager, images[:1], augment=True), detect_images(graphed, images[:1], augment=True)
    )


def test_threads_with_other_shapes_and_thresholds_get_their_own_results(captures, images):
    eager, graphed = load_tiny(NetworkBackend), load_tiny(GraphBackend)
    calls = [(image[None], replace(DEFAULTS, confidence=value)) for image in images[4:] for value in (1e-6, 0.5)]
    with ThreadPoolExecutor(4) as executor:
        actual = list(executor.map(lambda call: graphed.detect_objects(*call)[0], calls))
    assert_same_detections([eager.detect_objects(*call)[0] for call in calls], actual)


def test_the_cache_drops_the_least_recently_used_graph(captures, images, monkeypatch):
    monkeypatch.setattr(graph_replay, "MAX_GRAPH_COUNT", 2)
    backend, capture_counts = load_tiny(GraphBackend), []
    for height in (32, 48, 32, 64, 32, 48):
        backend.detect_objects(images[0][None, :height], DEFAULTS)
        capture_counts.append(len(captures))
    assert capture_counts == [1, 2, 2, 3, 3, 4]


def test_a_failed_capture_is_reported_once_and_inference_continues(captures, images, monkeypatch):
    monkeypatch.setattr(graph_replay, "capture_graph", Mock(side_effect=CaptureError("a layer synchronizes")))
    monkeypatch.setattr(graph_replay, "log", log := Mock())
    assert_same_detections(
        detect_images(load_tiny(NetworkBackend), images), detect_images(load_tiny(GraphBackend), images)
    )
    assert log.warning.call_count == 1 and "a layer synchronizes" in log.warning.call_args.args[0]


@pytest.mark.parametrize(("cfg", "box_type"), [("yolov5n-faster.yaml", "oriented"), ("yolo-drs-n.yaml", "horizontal")])
def test_the_captured_pass_reads_nothing_on_the_host(captures, cfg, box_type):
    """The meta device has no values, so it fails on any read, and on any shape that depends on a value."""
    spec, meta = load_spec(cfg).model_copy(update={"nc": 3, "box_type": box_type}), torch.device("meta")
    backend = GraphBackend(DetectionModel(spec), ModelInfo(names=tuple("abc"), box_type=box_type), meta, "fp16")
    pixels = torch.empty(2, 128, 160, 3, dtype=torch.uint8, device=meta)
    _, detections, _ = backend.run_static_pass(pixels, device_nms.upload_settings(DEFAULTS, 3, meta))
    assert detections.shape == (2, 512, 7 if box_type == "oriented" else 6) and detections.dtype == torch.float32
