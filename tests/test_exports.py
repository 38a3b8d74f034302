import ast
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from models.checkpoints.checkpoint import Checkpoint
from models.checkpoints.info import ModelInfo
from models.spec import load_spec
from models.yolo import DetectionModel
from skyolo import Detector, SkyoloError, export, validate
from skyolo.exporting import formats
from skyolo.synthetic import generate_overhead_image
from tests.helpers import ROOT, randomize_weights, sort_boxes, write_file

FORMATS = ("onnx", "openvino", "torchscript")


def test_onnx_has_yolov5s_layout(weights):
    (path,) = export(weights=weights, include="onnx", imgsz=(64, 96), simplify=True)
    model = onnx.load(path)
    shapes = {
        tensor.name: [axis.dim_value for axis in tensor.type.tensor_type.shape.dim]
        for tensor in (*model.graph.input, *model.graph.output)
    }
    assert path.name == "tiny.onnx" and shapes == {"images": [1, 3, 64, 96], "output0": [1, 3 * (96 + 24), 8]}
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert (metadata["stride"], ast.literal_eval(metadata["names"])[1]) == ("16", "storage tank")


def test_val_detect_and_dynamic_exports_agree(cli, weights):
    image = write_file("set/images/a.png", generate_overhead_image(np.random.default_rng(0), 1023)[0][:767])
    write_file("set/labels/a.txt", "0 .5 .5 .1 .1")
    data = write_file("set/d.yaml", "val: images\nnames: [aircraft, storage tank, truck]")
    paths = export(weights=weights, include=FORMATS, dynamic=True)
    for tile_flags in (("--tile", "off", "--img", 1000), ()):
        flags = ("--conf", 0.3, "--iou", 0.5, "--save-txt", "--save-conf", "--exist-ok", *tile_flags)
        cli("val", "--weights", weights, "--data", data, "--noplots", *flags)
        expected = np.loadtxt("runs/val/exp/labels/a.txt")
        assert len(expected) > 50
        for path in (weights, *paths):
            cli("detect", "--weights", path, "--source", image, "--nosave", *flags)
            actual = np.loadtxt("runs/detect/exp/labels/a.txt")
            assert actual.shape == expected.shape and np.abs(actual[:, None] - expected).max(2).min(0).max() < 1e-4


@pytest.mark.parametrize("half", [False, True])
def test_static_exports_score_as_their_checkpoint(weights, data, half):
    expected = validate(weights=weights, data=data, noplots=True).map50_95
    for path in export(weights=weights, include=FORMATS, half=half, batch_size=4, optimize=True):
        assert validate(weights=path, data=data, noplots=True).map50_95 == pytest.approx(
            expected, abs=0.02 if half else 0.001
        )


def test_static_exports_scan_scenes_and_run_in_opencv(weights):
    (path,), scene = export(weights=weights, include="onnx"), generate_overhead_image(np.random.default_rng(0), 416)[0]
    expected = sort_boxes(Detector(weights, tile=128)(scene)[0].detections)
    for options in ({}, {"dnn": True}):
        np.testing.assert_allclose(sort_boxes(Detector(path, **options)(scene)[0].detections), expected, atol=0.01)
    with pytest.raises(SkyoloError, match="--dynamic"):
        Detector(path, imgsz=256)


@pytest.mark.parametrize("name", ["openvino", "onnx"])
def test_int8_keeps_decoding_in_float_and_prints_its_loss(cli, weights, data, name):
    printed = cli("export", "--weights", weights, "--include", name, "--int8", "--dynamic", "--data", data)
    assert abs(float(printed.split(" lost")[0].split()[-1])) < 0.08
    if name == "onnx":
        nodes = onnx.load("tiny_int8.onnx").graph.node
        quantized = {node.input[0] for node in nodes if node.op_type == "QuantizeLinear"}
        activations = {tensor for tensor in quantized if tensor.startswith("/")}
        assert activations and all(tensor.startswith("/network/") for tensor in activations)
        assert not any("/m.0/Conv" in tensor for tensor in activations)
    else:
        assert "FakeQuantize" in Path("tiny_int8_openvino_model/tiny.xml").read_text()


def test_an_export_that_disagrees_leaves_no_file(cli, weights, monkeypatch, tmp_path):
    class InexactModel(formats.DecodedModel):
        def forward(self, images):
            return super().forward(images) * 1.01

    monkeypatch.setattr(formats, "DecodedModel", InexactModel)
    assert "differs from the checkpoint" in cli("export", "--weights", weights, "--include", "onnx", status=1)
    assert list(tmp_path.iterdir()) == [weights]


def select_distinct_models():
    """Yield one shipped YAML for each set of layers and arguments that no earlier one covers."""
    covered_signatures = set()
    for file in sorted((ROOT / "models").rglob("*.yaml"), key=lambda file: (len(file.parts), file.name)):
        layer_signatures = {(row.layer, str(row.arguments[1:])) for row in load_spec(file).rows}
        if layer_signatures - covered_signatures:
            covered_signatures |= layer_signatures
            yield file.stem


@pytest.mark.parametrize("name", [*select_distinct_models(), "yolov5s6", "yolov5s-p2"])
def test_shipped_models_export(name):
    network = randomize_weights(
        DetectionModel(load_spec(name).with_values(nc=2, width_multiple=0.125, depth_multiple=0.2))
    )
    info = ModelInfo(
        names=("a", "b"), stride=network.stride, imgsz=64, bands=(3, 2, 1), scaling=((0, 9),) * 3, scale=0.5
    )
    Checkpoint(network.spec, network.state_dict(), info).save(Path("m.pt"))
    for path in export(weights="m.pt", include="onnx" if name.startswith(("drs", "faster")) else FORMATS, dynamic=True):
        assert Detector(path)._pipeline.backend.info == info.with_imgsz(64)


def test_an_exports_metadata_and_code_are_not_trusted(weights, tmp_path):
    (path,) = export(weights=weights, include="onnx")
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {"stride": "16", "names": "{0: 'a', 1: 'b', 2: 'c'}"})
    onnx.save(model, path)
    assert Detector(path).names == ("a", "b", "c")  # as YOLOv5 writes it
    onnx.helper.set_model_props(model, {"stride": "16", "names": "__import__('os').mkdir('ran')"})
    onnx.save(model, path)
    with pytest.raises(SkyoloError, match="no readable class names"):
        Detector(path)

    class Writer(torch.nn.Module):
        def forward(self, x):
            return torch.from_file("ran", True, 8)

    torch.jit.save(
        torch.jit.script(Writer()), "w.torchscript", {"config.txt": json.dumps({"stride": 8, "names": ["a"]})}
    )
    with pytest.raises(SkyoloError, match="refused, because its code uses from_file"):
        Detector("w.torchscript")(np.zeros((8, 8, 3), np.uint8))
    assert not (tmp_path / "ran").exists()
