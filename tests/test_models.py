import pytest
import torch
from torch import nn

from models.cpu_kernels import use_cpu_kernels
from models.flops import count_gflops, count_parameters, count_thop_gflops
from models.fuse import fuse_model
from models.registry import LAYERS, register_layer
from models.spec import load_spec
from models.yolo import DetectionModel
from tests.helpers import ROOT, TINY, randomize_weights, write_file
from utils.core.errors import SkyoloError

# Unfused and fused parameters, and convolution GFLOPs, for 20 classes (faster) or 4 (drs).
# These are our own counts, which guard against change; PRINTED_SIZES has the paper's.
EXPECTED_SIZES = {
    "faster-baseline": (7_073_569, 7_064_065, 15.92),
    "faster-fasterconv": (6_447_905, 6_437_921, 14.45),
    "faster-c3ca-a": (7_088_609, 7_079_073, 15.92),
    "faster-c3ca-b": (7_088_609, 7_079_073, 15.92),
    "faster-adh": (14_367_073, 14_354_689, 42.03),
    "faster-ladh": (7_106_017, 7_093_633, 16.20),
    "faster-carafe": (7_207_625, 7_198_121, 16.41),
    "faster-fasterconv-c3ca": (6_462_945, 6_452_929, 14.45),
    "faster-fasterconv-c3ca-ladh": (6_495_393, 6_482_497, 14.73),
    "faster-full-ciou": (6_629_449, 6_616_553, 15.22),
    "faster-full": (6_629_449, 6_616_553, 15.22),
    "faster-fasterconv-inner": (6_399_841, 6_390_337, 13.92),
    "faster-carafe-original": (7_213_673, 7_204_169, 16.19),
    "faster-full-original": (6_635_497, 6_622_601, 14.99),
    "faster-full-wide": (6_840_297, 6_827_401, 15.40),
    "drs-baseline": (7_030_417, 7_020_913, 15.78),
    "drs-lec-top": (7_038_513, 7_028_849, 15.87),
    "drs-lec-silu": (7_038_513, 7_028_849, 15.87),
    "drs-lec-mish": (7_038_513, 7_028_849, 15.87),
    "drs-lec-bottom": (7_035_889, 7_026_289, 15.82),
    "drs-lec-both": (7_043_985, 7_034_225, 15.92),
    "drs-ema": (7_048_657, 7_039_153, 16.02),
    "drs-ldw3": (7_035_121, 7_025_537, 15.82),
    "drs-c3ca": (7_047_121, 7_037_585, 15.78),
    "drs-c3eca": (7_030_429, 7_020_925, 15.78),
    "drs-c3se": (7_044_753, 7_035_249, 15.78),
    "drs-trans-first": (7_034_769, 7_025_265, 15.78),
    "drs-trans-second": (7_032_593, 7_023_089, 15.79),
    "drs-trans-both": (7_036_945, 7_027_441, 15.79),
    "drs-full": (7_045_041, 7_035_377, 15.88),
}
# Millions of parameters and GFLOPs as Faster and Lightweight (2023) prints them.
PRINTED_SIZES = {
    "faster-baseline": (7.06, 16.1),
    "faster-fasterconv": (6.45, 14.7),
    "faster-c3ca-b": (7.07, 16.1),
    "faster-adh": (14.36, 42.3),
    "faster-ladh": (7.10, 16.4),
    "faster-carafe": (7.21, 16.6),
    "faster-fasterconv-c3ca": (6.46, 14.7),
    "faster-fasterconv-c3ca-ladh": (6.49, 15.0),
}
ROW_ARGUMENTS = {
    "nn.Upsample": [None, 2],
    "nn.MaxPool2d": [3, 1, 1],
    "nn.ZeroPad2d": [0],
    "nn.ConvTranspose2d": [32, 2, 2],
    "Conv": [32, 3],
}
HEADS = ("Detect", "ADH", "LADH", "VoteDetect")


@pytest.mark.parametrize("name", EXPECTED_SIZES)
def test_ablation_sizes_are_unchanged(name):
    network = DetectionModel(load_spec(name).with_values(nc=20 if name.startswith("faster") else 4))
    assert (count_parameters(network), count_parameters(fuse_model(network))) == EXPECTED_SIZES[name][:2]
    assert count_gflops(network) == pytest.approx(EXPECTED_SIZES[name][2], abs=0.011)


@pytest.mark.parametrize("name", PRINTED_SIZES)
def test_faster_ablations_have_the_printed_sizes(name):
    model, (millions, gflops) = DetectionModel(load_spec(name).with_values(nc=20)), PRINTED_SIZES[name]
    assert count_parameters(model) / 1e6 == pytest.approx(millions, abs=0.02)  # the paper mixes fused and unfused
    assert count_thop_gflops(model) == pytest.approx(gflops, abs=0.07)


def test_the_full_model_has_the_printed_gflops_and_only_its_wide_variant_the_printed_parameters():
    """The paper's 6.84 M contradicts its own rows: 6.49 M without CARAFE, which adds 0.15 M."""
    full, wide = (DetectionModel(load_spec(name).with_values(nc=20)) for name in ("faster-full", "faster-full-wide"))
    assert count_parameters(full) / 1e6 == pytest.approx(6.49 + (7.21 - 7.06), abs=0.02)
    assert count_thop_gflops(full) == pytest.approx(15.5, abs=0.05)
    assert count_parameters(wide) / 1e6 == pytest.approx(6.84, abs=0.005)


def test_every_ablation_has_an_expected_size():
    assert {file.stem for file in (ROOT / "models" / "ablations").glob("*.yaml")} == set(EXPECTED_SIZES)


def test_info_prints_counts(cli):
    printed = cli("info", "--cfg", "yolov5s-faster.yaml", "--nc", 20)
    assert "6,629,449 unfused, 6,616,553 fused" in printed
    assert "as papers count: 15.51 unfused" in printed  # as thop 0.1.1 counts it
    (head_row,) = (line for line in printed.splitlines() if "LADH" in line)
    assert " 75 " in head_row and "8, 16, 32" in head_row  # 3 anchors x (20 classes + 5)


@pytest.mark.parametrize(
    ("name", "millions", "strides"),
    [
        ("yolov5n", 1.9, [8, 16, 32]),
        ("yolov5m", 21.2, [8, 16, 32]),
        ("yolov5s6", 12.6, [8, 16, 32, 64]),
        ("yolov5s-p2", 7.4, [4, 8, 16, 32]),
        ("hub/yolov5n6", 3.2, [8, 16, 32, 64]),
    ],
)
def test_baselines_have_yolov5s_parameter_counts_and_strides(name, millions, strides):
    network = DetectionModel(load_spec(f"models/{name}.yaml"))
    assert (round(count_parameters(network) / 1e6, 1), network.head.strides) == (millions, strides)


def build_spec_around(layer):
    rows = [[-1, 1, "Conv", [32, 3, 2]], [-1, 1, "Conv", [32, 3, 2]]]
    if layer not in HEADS:
        arguments = ROW_ARGUMENTS.get(layer, [32] if LAYERS[layer].has_width else [])
        rows.append([[-1, 1] if layer == "Concat" else -1, 1, layer, arguments])
    head = [[[-1], 1, layer if layer in HEADS else "Detect", ["nc", "anchors", *([64] if "ADH" in layer else [])]]]
    return load_spec(TINY).with_values(backbone=rows, head=head, anchors=2)


@pytest.mark.parametrize("layer", list(LAYERS.entries))
def test_each_layer_trains_and_folds_without_changing_its_output(layer):
    network, images = randomize_weights(DetectionModel(build_spec_around(layer))), torch.rand(2, 3, 32, 48)
    network(images)[0].square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())
    with torch.no_grad():
        expected, fused = network.eval()(images), fuse_model(network)
        torch.testing.assert_close(fused(images), expected, atol=1e-4, rtol=1e-4)
        norm_count = sum(isinstance(module, nn.BatchNorm2d) for module in fused.modules())
        assert norm_count == (layer in ("nn.BatchNorm2d", "BottleneckCSP", "MixConv2d"))  # these follow no single conv
        images = images.contiguous(memory_format=torch.channels_last)
        torch.testing.assert_close(use_cpu_kernels(fused)(images), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5])
@pytest.mark.parametrize("head", ["Detect", "ADH", "LADH"])
def test_thresholding_first_gives_the_rows_of_a_full_decode(head, fraction):
    network, images = fuse_model(randomize_weights(DetectionModel(build_spec_around(head)))), torch.rand(2, 3, 64, 48)
    decoded = network.head.decode(network(images)).flatten(0, 1)
    sorted_scores = decoded[:, 4].sort(descending=True)[0]
    count = int(fraction * len(sorted_scores))
    threshold = (sorted_scores[count - 1] + sorted_scores[count]) / 2 if count else (sorted_scores[0] + 1) / 2
    _, rows = network.head.decode_candidates(
        [network.head.predict_level_candidates(0, network.extract_features(images)[0], float(threshold.logit()))]
    )
    expected = decoded[decoded[:, 4] > threshold]
    assert len(rows) == count
    assert not count or torch.cdist(rows.double(), expected.double()).amin(0).max() < 1e-3


def test_a_norm_is_not_folded_when_its_input_is_read_twice(monkeypatch):
    monkeypatch.setattr(LAYERS, "entries", dict(LAYERS.entries))

    @register_layer
    class SharedOutput(nn.Module):
        def __init__(self, c_in, c_out):
            super().__init__()
            self.conv, self.bn = nn.Conv2d(c_in, c_out, 1), nn.BatchNorm2d(c_out)

        def forward(self, x):
            y = self.conv(x)
            return self.bn(y) + y

    network, images = (
        randomize_weights(DetectionModel(build_spec_around("SharedOutput"))).eval(),
        torch.rand(1, 3, 32, 32),
    )
    torch.testing.assert_close(fuse_model(network)(images), network(images), atol=1e-4, rtol=1e-4)
    with pytest.raises(SkyoloError, match="already registered"):
        register_layer("SharedOutput")(SharedOutput)


def test_an_activation_belongs_to_one_model():
    leaky = DetectionModel(load_spec(TINY).with_values(activation="nn.LeakyReLU(0.1)"))
    assert leaky.model[0].act.negative_slope == 0.1
    assert type(DetectionModel(load_spec(TINY)).model[0].act) is nn.SiLU


def test_a_depthwise_transposed_convolution_stays_depthwise_when_scaled():
    path = write_file(
        "m.yaml", "base: yolov5n.yaml\nlayers:\n  11: [-1, 1, nn.ConvTranspose2d, [512, 4, 2, 1, 0, 512]]"
    )
    assert DetectionModel(load_spec(path)).model[11].groups == 128


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "layers: {2: [-1, 1, FasterCnv, [128]]}",
            "row 2 (FasterCnv): unknown layer 'FasterCnv'. Did you mean 'FasterConv'?",
        ),
        ("widht_multiple: 1", "Did you mean 'width_multiple'?"),
        ("layers: {12: [[-1, 4], 1, Concat, [1]]}", "row 12 (Concat): cannot take"),
        ("layers: {3: [7, 1, Conv, [8]]}", "not an earlier row"),
        ("layers: {3: [-1, Conv, [8]]}", "should be [source, repeats"),
        ("layers: {99: [-1, 1, Conv, [8]]}", "no row 99"),
        ("layers: {24: [-1, 1, Conv, [8]]}", "must be a head"),
        ("anchors: [[1, 2], [3, 4]]", "3 input levels"),
        ("activation: __import__('os').mkdir('ran')", "unknown activation"),
        ("layers: {1: [-1, 1, Conv, [\"__import__('os').mkdir('ran')\"]]}", "number of output channels"),
        ("nc: !!python/object/apply:os.mkdir [ran]", "invalid YAML"),
        ("box_loss: xiou\nbox_loss: ciou", "line 3"),
    ],
)
def test_an_invalid_model_yaml_is_refused_with_its_cause(cli, tmp_path, text, message):
    assert message in cli("info", "--cfg", write_file("m.yaml", f"base: yolov5n.yaml\n{text}"), status=1)
    assert not (tmp_path / "ran").exists()


def test_a_users_file_wins_over_the_shipped_one():
    write_file("yolov5n.yaml", "base: yolov5s.yaml\nnc: 7")
    assert (load_spec("yolov5n.yaml").nc, load_spec("models/yolov5n.yaml").nc) == (7, 80)
    with pytest.raises(SkyoloError, match="no such file"):
        load_spec("elsewhere/yolov5n.yaml")
