"""Starting a changed model from weights: aligned rows, near-identity blocks, and the warm start."""

import re
import sys

import pytest
import torch

from models.checkpoints.alignment import align_rows, find_feature_targets
from models.checkpoints.checkpoint import Checkpoint, load_checkpoint
from models.checkpoints.info import ModelInfo
from models.checkpoints.transfer import copy_weights
from models.layers.identity import initialize_near_identity
from models.registry import LAYERS
from models.spec import load_spec
from models.yolo import DetectionModel
from skyolo import validate
from tests.helpers import QUICK, TINY, have_same_weights, randomize_weights, write_file
from tests.test_initial_weights import SHORT_RUN
from tests.test_training import LAST, RUN, raise_interrupt, run_torchrun, stop_in_epoch

PLUGIN = """
from torch import nn
from skyolo import register_layer

@register_layer(has_width=False)
class Mixer(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.mix = nn.Conv2d(channels, channels, 1)

    def forward(self, x):
        return self.mix(x.view(x.shape[0], -1).view(x.shape))
"""


def write_model(changes):
    return write_file("model.yaml", f"base: {TINY}\n{changes}")


def build_nano(name):
    return DetectionModel(load_spec(name).with_values(width_multiple=0.125, nc=2))


def test_a_model_with_another_level_inherits_its_renumbered_rows():
    source, network = randomize_weights(build_nano("yolov5s.yaml")), build_nano("yolov5s-p2.yaml")
    checkpoint = Checkpoint(source.spec, source.state_dict(), ModelInfo(names=("a", "b")))
    transfer = copy_weights(checkpoint, network, False, {0: 0, 1: 1})
    assert transfer.row_map == {row: row for row in range(18)} | {row + 7: row for row in range(18, 25)}
    assert transfer.new_rows == [18, 21, 22, 24, 31] and network.head.has_placeholder_priors
    assert all(torch.equal(network.head.m[level + 1].weight, source.head.m[level].weight) for level in range(3))
    targets = find_feature_targets(source, network, transfer.row_map)
    assert targets[24] == 17 and not targets.keys() & range(18, 24)


@pytest.mark.parametrize("row", ["[-1, 1, C3, [32]]", "[-1, 1, SE, []]", "[-1, 1, Conv, [32, 3]]"])
def test_an_inserted_row_reproduces_its_input(row):
    source = DetectionModel(load_spec(TINY))
    network = DetectionModel(load_spec(write_model(f"insert_after:\n  5: {row}")))
    row_map = align_rows(source, network)
    assert row_map == {row: row for row in range(6)} | {row + 1: row for row in range(6, 10)}
    assert [find_feature_targets(source, network, row_map)[row] for row in (5, 6, 7)] == [5, 5, 6]


@pytest.mark.parametrize("row", ["[-1, 2, C3, [32]]", "[-1, 1, C3, [32, False]]", "[-1, 3, FasterConv, [32]]"])
def test_a_new_block_starts_near_the_identity(row):
    torch.manual_seed(0)
    block = DetectionModel(load_spec(write_model(f"layers:\n  3: {row}"))).model[3]
    initialize_near_identity(block, lambda module: True)
    inputs = torch.nn.functional.silu(torch.randn(4, 32, 8, 8))
    for actual, expected in zip(block(inputs).transpose(0, 1), inputs.transpose(0, 1), strict=True):
        assert torch.corrcoef(torch.stack([actual.flatten(), expected.flatten()]))[0, 1] > 0.98


def test_the_warm_start_keeps_a_model_with_a_plugin_layer_and_a_new_head_working(cli, data, weights, monkeypatch):
    monkeypatch.setattr(LAYERS, "entries", dict(LAYERS.entries))
    model = write_model("layers:\n  9: [[8, 5], 1, LADH, [nc, anchors, 64]]\ninsert_after:\n  3: [-1, 1, Mixer, []]")
    flags = ("train", "--data", data, "--weights", weights, "--cfg", model, "--plugin", write_file("mixer.py", PLUGIN))
    output = cli(*flags, *SHORT_RUN, "--warm-start-steps", 120, "--freeze", 2)
    assert re.search(r"Warm start in [\d.]+ s: lowered the errors of row 4 [\d.]+ to 0.0\d, row 10", output)
    assert validate(weights=LAST, data=data, noplots=True).map50 > 0.7
    before, after = load_checkpoint(weights).weights, load_checkpoint(LAST).weights
    assert all(torch.equal(before[name], after[name]) for name in before if name.startswith(("model.0", "model.1")))
    assert "Warm start" not in cli(*flags, *SHORT_RUN, "--warm-start-steps", 0, "--name", "cold")
    assert load_checkpoint(RUN.parent / "cold/weights/last.pt").history[0]["metrics/mAP_0.5"] < 0.2


def test_a_warm_start_without_weights_is_refused(cli, data):
    assert "needs initial weights" in cli("train", "--data", data, *QUICK, "--warm-start-steps", 5, status=1)


def test_a_warm_started_run_resumes_exactly(cli, data, weights, monkeypatch):
    flags = ("train", "--data", data, "--weights", weights, "--cfg", write_model("activation: ReLU"), *SHORT_RUN)
    assert "lowered the errors of row" in cli(*flags, "--project", "uninterrupted")
    stop_in_epoch(monkeypatch, 0, raise_interrupt)
    cli(*flags, status=130)
    assert "Warm start" not in cli("train", "--resume")
    assert have_same_weights(LAST, "uninterrupted/exp/weights/last.pt")


@pytest.mark.parametrize("head", ["Detect, [nc, anchors]", "LADH, [nc, anchors, 64]"])
@pytest.mark.parametrize("box_types", [("horizontal", "oriented"), ("oriented", "horizontal")])
def test_boxes_and_classes_pass_between_box_types(head, box_types):
    spec = load_spec(write_model(f"layers:\n  9: [[8, 5], 1, {head}]"))
    source, network = (DetectionModel(spec.with_values(box_type=box_type)).eval() for box_type in box_types)
    checkpoint = Checkpoint(source.spec, randomize_weights(source).state_dict(), ModelInfo(names=tuple("abc")))
    transfer = copy_weights(checkpoint, network, True, {0: 0, 1: 1, 2: 2})
    assert transfer.has_box_outputs and transfer.has_predictors
    images = torch.rand(1, 3, 32, 32)
    for actual, expected in zip(network(images), source(images), strict=True):
        torch.testing.assert_close(actual[..., :8], expected[..., :8])


RANK_SCRIPT = """
import os, sys, torch, skyolo
from skyolo.training.trainer import Trainer

def run_and_save(trainer, *arguments, run=Trainer.run):
    run(trainer, *arguments)
    torch.save(dict(trainer.model.state_dict()), f"rank{os.environ['RANK']}.pt")

Trainer.run = run_and_save
skyolo.train(data=sys.argv[1], weights="tiny.pt", teacher="tiny.pt", cfg="model.yaml", epochs=1, batch_size=4,
             device="cpu", noplots=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="binds gloo to Linux's loopback interface")
def test_two_ranks_share_one_warm_start_and_one_set_of_adapters(data, weights):
    write_model("insert_after:\n  3: [-1, 1, SE, []]")
    run_torchrun(write_file("ranks.py", RANK_SCRIPT), data)
    first, second = (torch.load(f"rank{rank}.pt") for rank in range(2))
    assert "adapters.teacher.0.weight" in first and all(torch.equal(first[name], second[name]) for name in first)
