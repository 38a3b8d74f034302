"""--teacher, and keeping the classes that a dataset lists but does not label."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch

from models.checkpoints.checkpoint import Checkpoint, load_checkpoint
from models.checkpoints.info import ModelInfo
from models.spec import load_spec
from models.yolo import DetectionModel
from skyolo import validate
from skyolo.training.distillation import DistilledNetwork, Teacher, compute_absence_loss, mark_labeled_cells
from skyolo.training.hyp import Hyp
from skyolo.training.prediction_loss import PredictionLoss, can_compare_predictions
from tests.helpers import QUICK, TINY, have_same_weights, make_labels, randomize_weights, write_file
from tests.test_initial_weights import NAMES, SHORT_RUN
from tests.test_training import LAST, RUN, raise_interrupt, stop_in_epoch
from utils.structures.targets import Targets
from utils.visualization.charts import plot_history


def build_network(**values):
    return randomize_weights(DetectionModel(load_spec(TINY).with_values(**values)))


def save_teacher(**values):
    network = build_network(**values)
    info = ModelInfo(names=NAMES, stride=network.stride, channels=network.spec.ch)
    Checkpoint(network.spec, network.state_dict(), info).save(Path("teacher.pt"))
    return "teacher.pt"


def test_the_prediction_loss_equals_a_hand_calculation():
    loss = PredictionLoss(build_network(nc=1), build_network(nc=2), {0: 1})
    rows = torch.tensor([[[11.0, 20, 8, 12, 0.5, 0.5]]])
    teacher_rows = torch.tensor([[[10.0, 20, 10, 10, 1.0, 0.9, 0.5]]])
    divergence = 0.5 * math.log(0.5 / 0.25) + 0.5 * math.log(0.5 / 0.75)
    assert loss(rows, teacher_rows, 0).item() == pytest.approx(divergence + 0.5 * (1 + (2 + 2) / 2) / 10, abs=1e-5)


def test_two_forms_of_one_rotated_box_are_equal():
    network = build_network(nc=1, box_type="oriented")
    loss, rows = PredictionLoss(network, network, {0: 0}), torch.tensor([[[10, 20, 8, 16, 1, 1, math.pi / 4]]])
    assert loss(rows, torch.tensor([[[10, 20, 16, 8, 1, 1, -math.pi / 4]]]), 0).item() == pytest.approx(0, abs=1e-5)
    assert loss(rows, torch.tensor([[[10, 20, 8, 16, 1, 1, -math.pi / 4]]]), 0).item() > 0.5


def test_levels_are_paired_by_stride_and_cells_by_their_best_anchor():
    student = build_network()
    head = [*student.spec.head[:-1], [[5, 8], 1, "Detect", ["nc", "anchors"]]]
    teacher = build_network(head=head, anchors=1)
    assert can_compare_predictions(student, teacher)
    teacher_rows = torch.rand(2, 4 + 16, 8) + torch.tensor([0, 0, 9, 9, 0, 0, 0, 0])  # stride 16, then 8, at 32 px
    coarse, fine = (level[:, None].repeat(1, 3, 1, 1) for level in teacher_rows.split([4, 16], 1))
    coarse[:, :2, :, 4] = fine[:, 1:, :, 4] = 0
    rows = torch.cat([fine.flatten(1, 2), coarse.flatten(1, 2)], 1)
    loss = PredictionLoss(student, teacher, {0: 0, 1: 1, 2: 2})
    assert loss(rows, teacher_rows, 32 * 32).item() == pytest.approx(0, abs=1e-5)
    assert loss(rows, teacher_rows.flip(1), 32 * 32).item() > 0.1


@pytest.mark.parametrize(("box_type", "teacher_box_type"), [("horizontal", "oriented"), ("oriented", "oriented")])
def test_a_distilled_step_reads_no_value(box_type, teacher_box_type):
    network, teacher = (
        build_network(box_type=box_type),
        build_network(width_multiple=2, anchors=1, box_type=teacher_box_type),
    )
    criterion = network.head.build_criterion(Hyp(), 64)
    model = DistilledNetwork(
        network, criterion, torch.float32, [Teacher("teacher", teacher, {0: 2}, 1, 1, skips_labels=True)]
    )
    model.criterion.forward = lambda raw, targets: {}
    targets = Targets.from_labels([make_labels(np.array([[8.0, 8, 24, 24]]))] * 2, np.ones((2, 3), bool))
    model.to("meta")(torch.zeros(2, 3, 64, 64, device="meta"), targets.to(torch.device("meta")))[
        "teacher_loss"
    ].backward()
    assert all(parameter.grad is None for parameter in teacher.parameters())
    assert network.head.m[0].weight.grad is not None and model.adapters["teacher"][1].weight.grad is not None


def test_a_voting_head_and_an_anchor_head_teach_each_other():
    anchor_network = build_network()
    voting_network = build_network(head=[*anchor_network.spec.head[:-1], [[8, 5], 1, "VoteDetect", ["nc", "anchors"]]])
    images = torch.rand(2, 3, 64, 64)
    for student, teacher in ((anchor_network, voting_network), (voting_network, anchor_network)):
        assert can_compare_predictions(student, teacher)
        rows, teacher_rows = (network.head.decode(network(images)) for network in (student, teacher))
        loss = PredictionLoss(student, teacher, {0: 0, 1: 1})(rows, teacher_rows.detach(), 64 * 64)
        (gradient,) = torch.autograd.grad(loss, student.head.m[0].weight)
        assert gradient.isfinite().all() and gradient.any()


def test_the_cells_that_a_label_touches_are_marked():
    targets = Targets.from_labels([make_labels(np.array([[9.0, 1, 25, 7]])), make_labels(np.zeros((0, 4)))])
    mask = mark_labeled_cells(targets, torch.zeros(2, 3, 16, 40), 8)
    assert mask.shape == (2, 2, 5) and mask.nonzero().tolist() == [[0, 0, 1], [0, 0, 2], [0, 0, 3]]


def test_only_labeled_classes_are_taught_as_absent_and_only_outside_the_labels():
    targets = Targets.from_labels([make_labels(np.array([[0.0, 0, 8, 8]]), 1)], np.array([[False, True]]))
    rows = torch.tensor([[[4, 4, 8, 8, 1, 0.9, 0.9], [20, 20, 8, 8, 0.3, 0.9, 0.5], [28, 4, 8, 8, 0.1, 0.9, 0.75]]])
    expected = (0.3 * math.log(2) + 0.1 * math.log(4)) / 0.4
    assert compute_absence_loss(rows, targets, torch.zeros(1, 3, 32, 32)).item() == pytest.approx(expected, abs=1e-5)


def test_fitted_adapters_find_permuted_channels():
    network, teacher = build_network().eval(), build_network()
    last_unit = teacher.model[8].cv3
    last_unit.load_state_dict(
        {key: value.flip(0) if value.ndim else value for key, value in last_unit.state_dict().items()}
    )
    criterion, images = network.head.build_criterion(Hyp(), 64), torch.rand(8, 3, 64, 64)
    model = DistilledNetwork(network, criterion, torch.float32, [Teacher("teacher", teacher, {}, 1, 0)])
    targets = Targets.from_labels([make_labels(np.array([[8.0, 8, 24, 24]]))] * 8)
    assert model(images, targets)["teacher_loss"] > 1
    model.fit_adapters([images])
    assert model(images, targets)["teacher_loss"] < 0.1


def test_a_distilled_run_finds_its_teacher_and_resumes_exactly(cli, data, weights, monkeypatch):
    flags = ("train", "--data", data, *QUICK, "--teacher", weights.name, "--epochs", 2, "--noval")
    assert "its predictions of 3 of 3 classes" in cli(*flags, "--project", "uninterrupted")
    stop_in_epoch(monkeypatch, 1, raise_interrupt)
    cli(*flags, status=130)
    weights.rename("moved.pt")
    assert "give its new path with --teacher" in cli("train", "--resume", status=1)
    assert "not those that this run started with" in cli("train", "--resume", "--teacher", save_teacher(), status=1)
    cli("train", "--resume", "--teacher", "moved.pt")
    assert have_same_weights(LAST, "uninterrupted/exp/weights/last.pt")
    assert load_checkpoint(LAST).history[1]["train/teacher_loss"] > 0
    assert load_checkpoint(LAST).weights.keys() == build_network().state_dict().keys()


def test_an_unusable_teacher_is_refused(cli, data):
    flags = ("train", "--data", data, *QUICK, "--teacher")
    assert "--teacher absent.pt: no such weights file" in cli(*flags, "absent.pt", status=1)
    assert "it takes 1 channel(s), and the model 3" in cli(*flags, save_teacher(ch=1), status=1)
    assert not RUN.exists()


def write_new_class_dataset():
    """Write white squares on black as class 3, with no object of NAMES."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 16), ("val", 4)):
        for index in range(count):
            pixels, (x, y) = np.zeros((128, 128, 3), np.uint8), rng.integers(8, 96, 2)
            pixels[y : y + 24, x : x + 24] = 255
            write_file(f"new/images/{split}/{index}.png", pixels)
            write_file(f"new/labels/{split}/{index}.txt", f"3 {(x + 12) / 128} {(y + 12) / 128} 0.1875 0.1875")
    return write_file("new/data.yaml", f"train: images/train\nval: images/val\nnames: {[*NAMES, 'square']}")


def test_listed_classes_without_labels_are_kept(cli, dataset_copy, weights, monkeypatch):
    expected = validate(weights=weights, data=dataset_copy, noplots=True).map50
    flags = ("train", "--data", write_new_class_dataset(), "--weights", weights, *SHORT_RUN, "--noval", "--epochs", 12)
    assert "Keeping 3 class(es)" in cli(*flags, "--save-period", 10)
    assert load_checkpoint(LAST).history[-1]["metrics/mAP_0.5"] > 0.5
    write_file(dataset_copy, f"train: images/train\nval: images/val\nnames: {[*NAMES, 'square']}")
    assert validate(weights=LAST, data=dataset_copy, noplots=True).map50 > expected - 0.05
    weights.unlink()  # the checkpoint holds this teacher
    resumed = write_file("resumed/weights/last.pt", (RUN / "weights/epoch10.pt").read_bytes())
    cli("train", "--resume", resumed)
    assert have_same_weights(resumed, LAST)


def test_a_name_in_common_with_coco_is_not_kept(cli, dataset_copy):
    names = ("person", "bicycle", "car", *(f"coco{index}" for index in range(77)))
    network = build_network(nc=80)
    Checkpoint(network.spec, network.state_dict(), ModelInfo(names=names, imgsz=64)).save(Path("coco.pt"))
    write_file(dataset_copy, f"train: images/train\nval: images/val\nnames: {[*NAMES, 'car']}")
    assert "Keeping" not in cli("train", "--data", dataset_copy, "--weights", "coco.pt", *SHORT_RUN)


def test_the_history_chart_takes_a_term_without_a_val_column():
    metrics = {f"metrics/{name}": 0.5 for name in ("precision", "recall", "mAP_0.5", "mAP_0.5:0.95")}
    plot_history(Path("results.png"), [{"epoch": 0, "train/loss": 1, "train/teacher_loss": 1, "val/loss": 1} | metrics])
    assert Path("results.png").is_file()
