"""skyolo prune, and checkpoints that hold their own widths."""

import sys
from pathlib import Path

import pytest
import torch

from models.checkpoints.checkpoint import load_checkpoint
from models.flops import count_gflops
from models.spec import load_spec
from models.yolo import DetectionModel
from skyolo import SkyoloError, validate
from skyolo.pruning.groups import find_channel_groups
from skyolo.pruning.reconstruction import refit_convolutions
from skyolo.pruning.selection import remove_channels, select_removed_channels
from tests.helpers import TINY, have_same_weights, randomize_weights, write_file

pytest.importorskip("torch_pruning")

# Every other kind of built-in layer, between convolutions that can be pruned.
OTHER_ROWS = (
    "Focus, [32]",
    "GhostConv, [32]",
    "Bottleneck, [32]",
    "SE, []",
    "C3ECA, [32]",
    "C3TR, [32]",
    "BottleneckCSP, [32]",
    "C3Ghost, [32]",
    "C3x, [32]",
    "SPP, [32]",
    "MixConv2d, [32]",
    "DWConv, [64, 3]",
    "nn.ConvTranspose2d, [32, 2, 2]",
    "Contract, [2]",
    "Expand, [2]",
    "CARAFE, [16, 3, 3, False]",
    "Conv, [32, 3, 2]",
)


def assert_pruning_equals_masking(network, flops_ratio):
    """Prune random channels. The result must equal `network` with those channels set to 0 wherever they are read."""
    network = randomize_weights(network).eval()
    groups = find_channel_groups(network)
    removed = select_removed_channels(network, groups, [torch.rand(group.width) for group in groups], flops_ratio)
    pruned, _ = remove_channels(network, groups, removed)
    assert flops_ratio - 0.08 < count_gflops(pruned) / count_gflops(network) <= flops_ratio + 1e-6
    assert all(width % 8 == 0 for width in pruned.spec.pruned_widths.values())
    images = torch.rand(1, 3, 64, 64)
    with torch.no_grad():
        for group, channels in zip(groups, removed, strict=True):
            for name, table in group.inputs.items():
                if getattr(conv := network.get_submodule(name), "groups", None) == 1:
                    conv.weight.index_fill_(0 if conv.transposed else 1, table[channels].flatten(), 0)
        torch.testing.assert_close(pruned.eval()(images), network(images), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("name", "box_type"), [("yolov5n-faster.yaml", "oriented"), ("yolo-drs-n.yaml", "horizontal")])
def test_shipped_models_prune_to_half_their_flops(name, box_type):
    assert_pruning_equals_masking(DetectionModel(load_spec(name).with_values(nc=2, box_type=box_type)), 0.5)


def test_every_built_in_layer_survives_pruning():
    rows = "".join(f"  - [-1, 1, {row}]\n  - [-1, 1, Conv, [32]]\n" for row in OTHER_ROWS)
    model = write_file(
        "model.yaml", f"nc: 2\nanchors: 1\nbackbone:\n{rows}head:\n  - [[-1], 1, ADH, [nc, anchors, 32]]"
    )
    assert_pruning_equals_masking(DetectionModel(load_spec(model)), 0.4)


def test_refitting_recovers_a_removed_channel_that_has_a_duplicate():
    network = randomize_weights(DetectionModel(load_spec(TINY))).eval()
    for tensor in network.model[1].state_dict().values():
        if tensor.ndim:
            tensor[8:] = tensor[:8]
    (group,) = [group for group in find_channel_groups(network) if "model.1.conv" in group.outputs]
    pruned, kept_outputs = remove_channels(network, [group], [torch.arange(8, 16)])
    images = torch.rand(16, 3, 128, 128)

    def measure_error():
        return (pruned.eval()(images)[0] - network(images)[0]).abs().mean().item()

    initial_error = measure_error()
    refit_convolutions(pruned, network, kept_outputs, images)
    assert measure_error() < initial_error / 20


def test_a_pruned_run_resumes_and_its_weights_need_no_torch_pruning(cli, data, weights, monkeypatch):
    flags = ("--data", data, "--batch", 4, "--noplots", "--noval")
    output = cli("prune", "--weights", weights, "--flops-ratio", 0.7, *flags, "--epochs", 3, "--save-period", 1)
    assert "Pruned" in output and "teacher_loss" in output
    last = "runs/prune/exp/weights/last.pt"
    monkeypatch.setitem(sys.modules, "torch_pruning", None)
    assert count_gflops(load_checkpoint(Path(last)).build_model()) <= 0.7 * count_gflops(
        load_checkpoint(weights).build_model()
    )
    map50 = validate(weights=last, data=data, noplots=True).map50
    assert map50 > 0.7
    resumed = write_file("resumed/weights/last.pt", Path(last).with_name("epoch1.pt").read_bytes())
    cli("prune", "--resume", resumed)
    assert have_same_weights(resumed, last)
    cli("export", "--weights", last, "--include", "torchscript")  # which compares the file with the checkpoint
    assert "Transferred 100.0%" in cli("train", "--weights", last, *flags, "--epochs", 1)
    spec = load_checkpoint(Path(last)).spec.with_values(nc=5, ch=4, box_type="oriented")
    assert DetectionModel(spec)(torch.zeros(1, 4, 64, 64))[0].shape == (1, 3, 8, 8, 5 + 5 + 3)
    assert 'pip install ".[prune]"' in cli("prune", "--weights", weights, *flags, status=1)


def test_an_unreachable_ratio_is_refused(cli, data, weights):
    assert "Give a higher ratio" in cli("prune", "--weights", weights, "--data", data, "--flops-ratio", 0.02, status=1)
    assert "--weights is required" in cli("prune", "--data", data, status=1)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("widths", "message"),
    [({"model.1.conv": 17}, "no dense convolution"), ({"model.3.m.0.cv2.conv": 8}, "do not fit together")],
)
def test_invalid_widths_are_refused(widths, message):
    with pytest.raises(SkyoloError, match=message):
        DetectionModel(load_spec(TINY).with_values(pruned_widths=widths))
