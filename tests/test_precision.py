"""--precision in inference, --conf-thres best, and the reuse of feature maps' memory."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from models.checkpoints.checkpoint import load_checkpoint
from models.checkpoints.info import ModelInfo
from models.registry import LAYERS, register_layer
from models.spec import load_spec
from models.yolo import DetectionModel
from skyolo import Detector, SkyoloError, export, validate
from skyolo.inference.backends import feature_maps
from skyolo.inference.backends.openvino import OpenVinoBackend
from skyolo.inference.backends.pytorch import NetworkBackend
from skyolo.synthetic import generate_overhead_image
from tests.helpers import TINY, randomize_weights, write_file
from utils.core.precision import resolve_precision

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def image():
    return generate_overhead_image(np.random.default_rng(0), 128)[0]


@pytest.mark.parametrize(
    ("has_avx512_bf16", "has_amx", "expected"), [(False, False, "fp32"), (True, False, "bf16"), (False, True, "bf16")]
)
def test_auto_takes_bf16_only_on_cpus_with_its_instructions(monkeypatch, has_avx512_bf16, has_amx, expected):
    monkeypatch.delenv("SKYOLO_CPU_BF16", raising=False)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_avx512_bf16)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: has_amx)
    assert resolve_precision("auto", CPU, is_training=False) == expected
    assert resolve_precision("fp32", CPU, is_training=False) == "fp32"
    assert resolve_precision("auto", torch.device("cuda"), is_training=False) == "fp16"


def test_bf16_boxes_are_decoded_in_fp32(weights, image):
    """At x = 1,000, bf16 has steps of 4 pixels."""
    scene = np.pad(image, ((0, 0), (1024, 0), (0, 0)), constant_values=114)
    expected, actual = (Detector(weights, precision=name, tile=2048)(scene)[0].boxes for name in ("fp32", "bf16"))
    assert len(expected) == len(actual) > 1
    assert 0 < np.abs(expected[:, None] - actual).max(2).min(1).max() < 0.5


class OffsetNorm(nn.Module):
    """Creates an fp32 tensor, and has a batch norm that cannot be folded."""

    def __init__(self, channels):
        super().__init__()
        self.norm, self.conv = nn.BatchNorm2d(channels), nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        return self.conv(self.norm(x) + torch.ones(1, device=x.device)) + torch.zeros(1, device=x.device)


@pytest.mark.parametrize(
    "rows",
    [
        "{3: [-1, 1, OffsetNorm, []]}",
        "{3: [-1, 1, C3TR, [32]], 5: [-1, 1, BottleneckCSP, [32]], 6: [-1, 1, CARAFE, []], "
        "9: [[8, 5], 1, LADH, [nc, anchors, 64]]}",
    ],
    ids=["plugin", "built_in"],
)
def test_layers_run_in_bf16(monkeypatch, image, rows):
    monkeypatch.setattr(LAYERS, "entries", dict(LAYERS.entries))
    register_layer(has_width=False)(OffsetNorm)
    network = randomize_weights(DetectionModel(load_spec(write_file("model.yaml", f"base: {TINY}\nlayers: {rows}"))))
    backends = [NetworkBackend(network, ModelInfo(names=tuple("abc")), CPU, name) for name in ("fp32", "bf16")]
    expected, actual = (backend.predict_rows(image[None], 0)[0] for backend in backends)
    np.testing.assert_allclose(actual[:, 4:], expected[:, 4:], atol=0.05)
    confidence = float(np.quantile(expected[:, 4], 0.99))  # so few cells pass that LADH takes its sparse pass
    assert len(backends[1].predict_rows(image[None], confidence)[0]) < len(expected) / 10


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--precision", "fp16", "--device", "cpu"), "needs a GPU"),
        (("--precision", "bf16", "--half"), "--half means fp16"),
        (("--precision", "bf16", "--weights", "model.onnx"), "does not apply to model.onnx"),
        (("--conf-thres", "best"), "record the threshold of their best F1"),
        (("--conf-thres", "good"), "float or best, not 'good'"),
    ],
)
def test_settings_that_cannot_be_obeyed_are_refused(cli, weights, image, flags, message):
    write_file("model.onnx", "")
    assert message in cli("detect", "--weights", weights, "--source", write_file("a.png", image), *flags, status=1)


def test_a_resumed_run_keeps_the_precision_that_auto_chose(cli, weights, image, monkeypatch, tmp_path):
    monkeypatch.setenv("SKYOLO_CPU_BF16", "1")
    assert "cpu in bf16" in cli(
        "detect", "--weights", weights, "--source", write_file("a.png", image), "--device", "cpu"
    )
    monkeypatch.setenv("SKYOLO_CPU_BF16", "0")
    assert "cpu in bf16" in cli("detect", "--resume")
    assert "cpu in fp32" in cli("detect", "--resume", "--precision", "fp32")


def test_openvino_falls_back_to_fp32_if_it_rounds_the_boxes(weights, monkeypatch):
    (path,) = export(weights=weights, include="openvino")
    forward = OpenVinoBackend.forward
    monkeypatch.setattr(OpenVinoBackend, "_resolve_precision", lambda *_: "bf16")
    assert OpenVinoBackend(path, precision="auto").precision == "bf16"
    monkeypatch.setattr(
        OpenVinoBackend, "forward", lambda *args: torch.tensor(forward(*args)).bfloat16().float().numpy()
    )
    assert OpenVinoBackend(path, precision="auto").precision == "fp32"
    with pytest.raises(SkyoloError, match="Use --precision fp32"):
        OpenVinoBackend(path, precision="bf16")


def test_conf_thres_best_is_the_recorded_threshold_in_every_interface(cli, weights, data, image, tmp_path):
    scores = Detector(weights)(image)[0].scores
    threshold, checkpoint = float(scores[:2].mean()), load_checkpoint(weights)
    replace(checkpoint, info=checkpoint.info.model_copy(update={"best_conf_thres": threshold})).save(weights)
    for path in (weights, *export(weights=weights, include=("onnx", "torchscript"))):
        assert len(Detector(path, conf_thres="best")(image)[0]) == 1
    cli("detect", "--weights", "tiny.onnx", "--source", write_file("a.png", image), "--conf", "best", "--save-txt")
    assert len((tmp_path / "runs/detect/exp/labels/a.txt").read_text().splitlines()) == 1
    validate(weights=weights, data=data, conf_thres="best", noplots=True, save_json=True)
    detections = json.loads((tmp_path / "runs/val/exp/tiny_predictions.json").read_text())
    assert detections and min(detection["score"] for detection in detections) >= threshold - 1e-4


def test_each_thread_keeps_a_layers_output_until_its_next_pass_within_the_limit(monkeypatch):
    monkeypatch.setattr(feature_maps, "MAX_KEPT_BYTES", 100)
    layers, keeper = nn.Sequential(nn.ReLU(), nn.ReLU(), nn.ReLU()), feature_maps.FeatureMapKeeper()
    keeper.register_hooks(layers)
    for value in (1.0, 2.0):
        layers(torch.full((10,), value))  # 40 bytes
    with ThreadPoolExecutor(1) as executor:
        executor.submit(layers, torch.zeros(10)).result()
    assert [output[0] for output in keeper._outputs.values()] == [2, 2]
