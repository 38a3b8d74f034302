"""Inference on a CUDA GPU: device NMS, graph replay against eager runs, and both against the CPU."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from models.checkpoints.checkpoint import load_checkpoint
from models.checkpoints.info import ModelInfo
from models.spec import load_spec
from models.yolo import DetectionModel
from skyolo import Detector, export, validate
from skyolo.inference.backends import device_nms, graph_replay, load_backend
from skyolo.inference.backends.graph_replay import GraphBackend
from skyolo.inference.backends.pytorch import NetworkBackend
from skyolo.inference.hub import custom
from skyolo.inference.postprocess import PostProcessor
from skyolo.options.inference import DetectorOptions
from skyolo.synthetic import generate_overhead_image
from tests.helpers import TINY_WEIGHTS, randomize_weights
from tests.nms_cases import POSTPROCESSORS, assert_same_detections, generate_rows, rank_rows

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
GPU = torch.device("cuda", 0)
DEFAULTS = PostProcessor(0.25, 0.45)


@pytest.fixture(scope="module")
def images():
    return [generate_overhead_image(np.random.default_rng(seed), 128)[0] for seed in range(40)]


@pytest.fixture(params=["0", "1"], ids=["eager", "graphs"])
def each_mode(request, monkeypatch):
    monkeypatch.setenv("SKYOLO_CUDA_GRAPHS", request.param)
    monkeypatch.setattr(graph_replay, "log", log := Mock())
    yield request.param == "1"
    assert not log.warning.called, log.warning.call_args  # a failed capture


def load_tiny(backend_class):
    checkpoint = load_checkpoint(TINY_WEIGHTS)
    return backend_class(checkpoint.build_model(), checkpoint.info, GPU, "fp16")


def assert_close_boxes(expected_results, results):
    """Another precision may change a borderline detection, or which of two similar boxes wins NMS."""
    distances = [
        np.abs(expected.boxes[:, None] - actual.boxes).max(2).min(1, initial=np.inf)
        for expected, actual in zip(expected_results, results, strict=True)
    ]
    expected_count = sum(map(len, expected_results))
    assert expected_count > 40 and sum(map(len, results)) == pytest.approx(expected_count, rel=0.03)
    assert np.mean(np.concatenate(distances) < 1) > 0.95


@pytest.mark.parametrize("box_type", ["horizontal", "oriented"])
def test_nms_on_a_gpu_equals_the_hosts(box_type):
    rows = generate_rows(box_type, counts=(300, 0, 700, 1))
    for postprocessor in POSTPROCESSORS:
        expected = [postprocessor.select_from_rows(image_rows, box_type).sort_by_score() for image_rows in rows]
        actual = device_nms.select_detections(*rank_rows(rows, postprocessor, GPU), postprocessor)
        assert_same_detections(expected, actual)
    detections, is_exact = device_nms.suppress_static(*rank_rows(rows[:2], DEFAULTS, GPU))
    expected = [DEFAULTS.select_from_rows(image_rows, box_type) for image_rows in rows[:2]]
    assert is_exact
    assert_same_detections(expected, device_nms.convert_to_instances(detections.cpu().numpy()))


@pytest.mark.parametrize("options", [{}, {"precision": "fp32"}, {"augment": True, "half": True}], ids=str)
def test_a_gpu_finds_the_cpus_boxes(weights, images, each_mode, options):
    expected = Detector(weights, device="cpu", precision="fp32", augment="augment" in options)(images)
    assert_close_boxes(expected, Detector(weights, device=0, **options)(images))


def test_a_gpu_finds_the_cpus_boxes_in_a_tiled_scene(weights, each_mode):
    scene = generate_overhead_image(np.random.default_rng(0), 1000)[0]
    assert_close_boxes(*(Detector(weights, device=device, tile=256, batch_size=4)(scene) for device in ("cpu", 0)))


def test_validation_on_a_gpu_gives_the_cpus_score(weights, data, each_mode):
    expected, actual = (validate(weights=weights, data=data, device=device, noplots=True) for device in ("cpu", 0))
    assert actual.map50_95 == pytest.approx(expected.map50_95, abs=0.01)


def test_the_defaults_are_fp16_and_the_environments_mode(weights, each_mode):
    backend = load_backend(DetectorOptions.from_values({"weights": weights}))
    assert (backend.precision, backend.replays_graphs) == ("fp16", each_mode)


def test_threads_that_capture_replay_and_evict_graphs_get_the_eager_results(images, monkeypatch):
    monkeypatch.setattr(graph_replay, "MAX_GRAPH_COUNT", 2)
    eager, graphed = load_tiny(NetworkBackend), load_tiny(GraphBackend)
    postprocessors = [DEFAULTS, PostProcessor(0.0, 0.6), PostProcessor(0.5, 0.3, classes=(1,), agnostic=True)]
    calls = [
        (eager.stack_images([image[: (128, 128, 96, 128, 64)[index % 5]]]), postprocessors[index % 3])
        for index, image in enumerate(images * 3)
    ]
    with ThreadPoolExecutor(4) as executor:
        actual = list(executor.map(lambda call: graphed.detect_objects(*call)[0], calls))
    assert graphed.replays_graphs and max(map(len, actual)) > 100
    assert_same_detections([eager.detect_objects(*call)[0] for call in calls], actual)


@pytest.mark.parametrize(
    ("cfg", "box_type", "precision"),
    [("yolov5n-faster.yaml", "oriented", "fp16"), ("yolo-drs-n.yaml", "horizontal", "bf16")],
)
def test_the_papers_models_replay_as_they_run_eagerly(images, cfg, box_type, precision):
    network = randomize_weights(DetectionModel(load_spec(cfg).model_copy(update={"nc": 3, "box_type": box_type})))
    info, postprocessor = ModelInfo(names=tuple("abc"), box_type=box_type), PostProcessor(0.0, 0.45)
    eager, graphed = (backend_class(network, info, GPU, precision) for backend_class in (NetworkBackend, GraphBackend))
    for start in (0, 2):
        pixels = np.stack(images[start : start + 2])[:, :64, :96].copy()
        expected = eager.detect_objects(pixels, postprocessor)
        assert len(expected[0])
        assert_same_detections(expected, graphed.detect_objects(pixels, postprocessor))
    assert graphed.replays_graphs


def test_a_hub_model_moved_to_a_gpu_finds_the_same_boxes(weights, images):
    model = custom(weights, device="cpu")
    expected = model(images[0]).xyxy[0]
    assert len(expected)
    np.testing.assert_allclose(model.cuda()(images[0]).xyxy[0].cpu(), expected, atol=0.5)


@pytest.mark.parametrize("half", [False, True])
def test_torchscript_runs_on_a_gpu(weights, images, half):
    (path,) = export(weights=weights, include="torchscript", device=0, half=half)
    assert_close_boxes(Detector(weights, device="cpu")(images), Detector(path, device=0)(images))


@pytest.mark.parametrize("provider", ["CUDAExecutionProvider", "TensorrtExecutionProvider"])
def test_onnx_runs_on_a_gpu(weights, images, provider):
    if provider not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip(f"ONNX Runtime has no {provider}")
    (path,) = export(weights=weights, include="onnx")
    detector = Detector(path, device=0, tensorrt=provider.startswith("Tensorrt"))
    assert_close_boxes(Detector(weights, device="cpu")(images), detector(images))


def test_a_layer_that_synchronizes_runs_eagerly_and_later_captures_work(images, monkeypatch):
    monkeypatch.setattr(graph_replay, "log", log := Mock())
    failing, working, pixels = load_tiny(GraphBackend), load_tiny(GraphBackend), images[0][None]
    failing.network.model[1].register_forward_hook(lambda module, inputs, output: output + 0 * output.max().item())
    expected = load_tiny(NetworkBackend).detect_objects(pixels, DEFAULTS)
    for backend in (failing, failing, working):
        assert_same_detections(expected, backend.detect_objects(pixels, DEFAULTS))
    assert (failing.replays_graphs, working.replays_graphs, log.warning.call_count) == (False, True, 1)
