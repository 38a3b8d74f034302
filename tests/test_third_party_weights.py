"""Third-party checkpoints and exports give their own framework's output, or are refused by name."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn

from models.checkpoints.checkpoint import load_checkpoint
from models.checkpoints.transfer import transfer_weights
from models.registry import LAYERS, register_layer
from models.spec import load_spec
from models.yolo import DetectionModel
from skyolo import Detector, SkyoloError, validate
from skyolo.inference import hub
from skyolo.inference.backends.pytorch import NetworkBackend
from skyolo.synthetic import generate_overhead_image
from tests import yolov5_pickles as yolov5
from tests.helpers import TINY, randomize_weights, write_file

IMAGES = torch.rand(2, 3, 32, 48, generator=torch.Generator().manual_seed(0))
NAMES = {"stride": "32", "names": "{0: 'plane', 1: 'ship'}"}


def assert_same_output(model, **kwargs):
    """Compare the checkpoint, its copy in skyolo's format and the fused backend with `model`'s own forward."""
    checkpoint = load_checkpoint(Path(yolov5.save_yolov5_checkpoint(model, **kwargs)))
    checkpoint.save(Path("converted.pt"))
    converted = load_checkpoint(Path("converted.pt")).build_model()
    backend = NetworkBackend(converted, checkpoint.info, torch.device("cpu"))
    with torch.no_grad():
        for network in (checkpoint.build_model(), converted, backend.network):
            torch.testing.assert_close(network(IMAGES)[0], model(IMAGES), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("layer", "repeats", "arguments", "stride"),
    [
        ("BottleneckCSP", 2, [16], 4),
        ("C3TR", 2, [16], 4),
        ("C3x", 2, [16], 4),
        ("C3SPP", 1, [16, [3, 5]], 4),
        ("SPPF", 1, [16, 5], 4),
        ("DWConvTranspose2d", 1, [16, 4, 2, 1], 2),
    ],
)
def test_layers_give_their_own_output(layer, repeats, arguments, stride):
    assert_same_output(yolov5.DetectionModel(getattr(yolov5, layer)(), (repeats, layer, arguments), stride))


def replace_activations(model, activation):
    for module in model.modules():
        if isinstance(module, yolov5.Conv):
            module.act = activation


def fuse_convolutions(model):
    for module in model.eval().modules():
        if isinstance(module, yolov5.Conv):
            module.conv = nn.utils.fuse_conv_bn_eval(module.conv, module.bn)
            del module.bn


SUPPORTED_EDITS = {
    "default activation": lambda model: replace_activations(model, nn.LeakyReLU(0.2)),
    "one activation": lambda model: setattr(model.model[0], "act", nn.Hardswish()),
    "stale YAML activation": lambda model: model.yaml.update(activation="nn.ReLU()"),
    "eps": lambda model: setattr(model.model[0].bn, "eps", 0.1),
    "residual": lambda model: setattr(model.model[1].m[0], "add", False),
    "padding mode": lambda model: setattr(model.model[0].conv, "padding_mode", "reflect"),
    "kernel": lambda model: setattr(model.model[1].cv1, "conv", nn.Conv2d(16, 8, 3, 1, 2, 2, 2)),
    "fused": fuse_convolutions,
}


@pytest.mark.parametrize("edit", SUPPORTED_EDITS)
def test_pickled_settings_override_the_yaml(edit):
    model = yolov5.DetectionModel()
    SUPPORTED_EDITS[edit](model)
    assert_same_output(model)


def test_pickled_pooling_and_upsampling_override_the_yaml():
    assert_same_output(yolov5.DetectionModel(yolov5.SPPF(3), (1, "SPPF", [16, 5])))
    upsample = nn.Upsample(None, 2, "bilinear", True)
    assert_same_output(yolov5.DetectionModel(upsample, (1, "nn.Upsample", ["None", 2, "nearest"]), 2))


UNSUPPORTED_EDITS = {
    "model.0.act is a models.common.FReLU": lambda model: replace_activations(model, yolov5.FReLU()),
    "model.0.act is a torch.nn.modules.activation.GELU": lambda model: replace_activations(model, nn.GELU("tanh")),
    "model.1.gate is a torch.nn.modules.activation.Sigmoid": lambda model: setattr(
        model.model[1], "gate", nn.Sigmoid()
    ),
    "model.1.m.0 is a models.common.CrossConv": lambda model: model.model[1].m.add_module("0", yolov5.CrossConv(8)),
    "model.0.conv .* out_channels=12": lambda model: setattr(model.model[0], "conv", nn.Conv2d(3, 12, 5, 4, 2)),
    "without the SiLU 'act'": lambda model: delattr(model.model[0], "act"),
    "model.2 reads from \\[0\\]": lambda model: setattr(model.model[2], "f", [0]),
    "model.2 has the strides \\[8.0\\]": lambda model: setattr(model.model[2], "stride", torch.tensor([8.0])),
    "anchor_grid": lambda model: model.model[2].register_buffer("anchor_grid", torch.ones(1, 1, 3, 1, 1, 2)),
    "unknown layer 'Segment'": lambda model: model.yaml.update(head=[[[1], 1, "Segment", ["nc", "anchors", 32]]]),
}


@pytest.mark.parametrize("message", UNSUPPORTED_EDITS)
def test_other_differences_are_refused_by_name(message):
    model = yolov5.DetectionModel()
    network = load_checkpoint(Path(yolov5.save_yolov5_checkpoint(model))).build_model()
    UNSUPPORTED_EDITS[message](model)
    with pytest.raises(SkyoloError, match=message):
        Detector(yolov5.save_yolov5_checkpoint(model))
    assert "Transferred" in transfer_weights(load_checkpoint(Path("yolov5.pt")), network, True)


def test_training_refuses_such_a_checkpoint_too(cli, data):
    model = yolov5.DetectionModel()
    UNSUPPORTED_EDITS["without the SiLU 'act'"](model)
    path = yolov5.save_yolov5_checkpoint(model)
    assert "without the SiLU" in cli("train", "--weights", path, "--data", data, "--epochs", 1, status=1)


def test_a_layer_whose_computation_is_not_recorded_is_refused():
    path = yolov5.save_yolov5_checkpoint(yolov5.DetectionModel(yolov5.Contract(), (1, "Contract", [1])))
    with pytest.raises(SkyoloError, match=r"model\.1 is a models\.common\.Contract"):
        Detector(path)


def test_a_plugin_replaces_a_newly_built_in_layer_and_gets_the_pickled_settings(monkeypatch):
    monkeypatch.setattr(LAYERS, "entries", dict(LAYERS.entries))

    @register_layer("BottleneckCSP")
    def build_layer(c_in, c_out):
        layer = yolov5.BottleneckCSP()
        layer.bn.eps = 0.5
        return layer

    assert_same_output(yolov5.DetectionModel(yolov5.BottleneckCSP(), (1, "BottleneckCSP", [16])))


def test_a_pip_package_checkpoint_opens_and_keeps_the_callers_allow_list():
    allow_list = [np.dtype, np.ndarray, nn.Conv2d, nn.Sequential]
    with torch.serialization.safe_globals(allow_list):
        before = set(torch.serialization.get_safe_globals())
        assert_same_output(yolov5.DetectionModel(), package="yolov5.models", best_fitness=np.array([0.5]))
        assert set(torch.serialization.get_safe_globals()) == before


def test_a_width_equal_to_the_heads_is_scaled():
    assert DetectionModel(load_spec("yolov5n").with_values(nc=11, anchors=4)).model[0].conv.out_channels == 16


def test_a_yolov5_checkpoint_keeps_its_unscaled_width():
    model = yolov5.DetectionModel(yolov5.Conv(21, 16), (1, "Conv", [32]))
    model.model[0] = randomize_weights(yolov5.Conv(3, 21, 5, 4))  # 3 anchors x (2 classes + 5)
    model.yaml["backbone"][0][3][0], model.yaml["width_multiple"] = 21, 0.5
    assert_same_output(model)
    assert DetectionModel(load_checkpoint(Path("yolov5.pt")).spec.with_values(nc=5)).model[0].conv.out_channels == 21


def build_network_around(layer, arguments):
    rows = [[-1, 1, "Conv", [1024, 3, 2]], [-1, 1, layer, arguments]]
    head = [[[1], 1, "Detect", ["nc", "anchors"]]]
    return DetectionModel(load_spec(TINY).with_values(backbone=rows, head=head, anchors=2, width_multiple=0.25))


def get_shapes(network):
    return {name: tensor.shape for name, tensor in network.state_dict().items()}


@pytest.mark.parametrize("layer", ["SE", "CA", "ECA", "EMA", "LDWEMA"])
def test_an_attention_rows_leading_width_is_its_channel_count(layer):
    expected = get_shapes(build_network_around(layer, []))
    for arguments in ([1024], [256], [1024, 1024]):
        assert get_shapes(build_network_around(layer, arguments)) == expected
    with pytest.raises(SkyoloError, match="512 is not the input's width"):
        build_network_around(layer, [512])


def test_attention_arguments_are_read_and_ambiguous_carafe_ones_refused():
    for arguments, hidden in ([1024], 16), ([1024, 4], 64), ([8], 32), ([{"reduction": 128}], 2):
        assert build_network_around("SE", arguments).model[1].gate[0].out_channels == hidden
    with pytest.raises(SkyoloError, match="3 looks like a kernel size"):
        build_network_around("CARAFE", [3, 5])


def test_version_1_specs_build_the_network_that_they_did(weights):
    rows = [[-1, 1, "Conv", [16, 3, 2]], [-1, 1, "Conv", [256, 3, 2]], [-1, 1, "SE", [256]], [-1, 1, "EMA", [64]]]
    head = [[-1, 1, "CARAFE", [3, 5]], [[4], 1, "Detect", ["nc", "anchors"]]]
    content = torch.load(weights)
    content["spec"] |= {"backbone": rows, "head": head, "anchors": 2, "width_multiple": 0.25}
    torch.save(content, "v1.pt")
    checkpoint = load_checkpoint(Path("v1.pt"))
    replace(checkpoint, weights=DetectionModel(checkpoint.spec).state_dict()).save(Path("v2.pt"))
    stem, _, squeeze, ema, carafe, _ = load_checkpoint(Path("v2.pt")).build_model().model
    assert stem.conv.out_channels == 16  # 2 anchors x (3 classes + 5), not scaled
    assert (squeeze.gate[0].out_channels, ema.groups, carafe.compress.out_channels) == (1, 64, 3)


def test_a_spec_without_overrides_keeps_its_version_1_keys(weights):
    assert load_checkpoint(weights).spec.model_dump(mode="json") == torch.load(weights)["spec"]


def test_a_hub_model_follows_changes_to_its_weights_and_modules(weights):
    model, image = hub.custom(weights, device="cpu"), generate_overhead_image(np.random.default_rng(0), 128)[0]
    original, state = model(image).xyxy[0], load_checkpoint(weights).weights
    assert len(original)
    for predictor in model.model.head.m:
        predictor.bias.data.fill_(-100)
    assert not len(model(image).xyxy[0])
    model.model.load_state_dict(state)
    assert torch.equal(model(image).xyxy[0], original)
    model.model.model[0].act = nn.Tanh()
    assert not torch.equal(model(image).xyxy[0], original)


def write_constant_onnx(output, metadata):
    """A model for 64 px images whose output is always `output`."""
    graph = helper.make_graph(
        [helper.make_node("Identity", ["constant"], ["output0"])],
        "constant",
        [helper.make_tensor_value_info("images", 1, [1, 3, 64, 64])],
        [helper.make_tensor_value_info("output0", 1, output.shape)],
        [numpy_helper.from_array(output.astype(np.float32), "constant")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    helper.set_model_props(model, metadata)
    onnx.save(model, "constant.onnx")
    return "constant.onnx"


@pytest.mark.parametrize(
    ("output", "metadata", "message"),
    [
        (np.ones((1, 6, 84)), {}, "layout of YOLOv8"),
        (np.ones((1, 300, 7)), {"task": "obb"}, "Ultralytics"),
        (np.ones((1, 252, 39)), {}, "segmentation"),
        (np.ones((1, 252, 9)), {}, "unknown layout"),
        (np.ones((1, 3, 8, 8, 7)), {}, "raw feature maps"),
        (np.full((1, 252, 7), 0.5), {}, "not in pixels"),
        (np.array([[[20, 20, 20, 20, 3.0, -2.0, 1.0]]]), {}, "outside 0-1"),
        (np.array([[[10, 10, 30, 30, 0.9, 0]]]), {"names": "['ship']"}, "includes NMS"),
    ],
)
def test_other_output_layouts_are_refused_by_name(output, metadata, message):
    with pytest.raises(SkyoloError, match=message):
        Detector(write_constant_onnx(output, NAMES | metadata))


def test_an_export_without_names_takes_them_from_the_dataset(cli):
    path = write_constant_onnx(np.array([[[20, 20, 20, 20, 0.9, 0.1, 0.9]]]), {})
    image = write_file("set/images/a.png", generate_overhead_image(np.random.default_rng(0), 64)[0])
    write_file("set/labels/a.txt", "1 0.3125 0.3125 0.3125 0.3125")
    data = write_file("set/data.yaml", "val: images\nnames: [plane, ship]")
    assert "1 ship" in cli("detect", "--weights", path, "--source", image, "--data", data)
    assert validate(weights=path, data=data, noplots=True).map50_95 == pytest.approx(1)
    assert "with --data" in cli("detect", "--weights", path, "--source", image, status=1)
    other = write_file("other.yaml", "names: [plane, ship, car]")
    assert "With 3 class names" in cli("detect", "--weights", path, "--source", image, "--data", other, status=1)
