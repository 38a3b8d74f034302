import itertools
import math
import shutil
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from models.box_coders import AnchorBoxCoder
from models.losses.anchor_assigner import AnchorAssigner
from models.losses.anchor_loss import AnchorCriterion, Gains, compute_gains
from models.losses.box_losses import BOX_LOSSES
from models.losses.config import LossConfig
from models.spec import load_spec
from models.yolo import DetectionModel
from skyolo.training.step import NetworkWithLoss
from utils.structures.boxes import Boxes
from utils.structures.instances import ObjectFields
from utils.structures.targets import Targets

ANCHORS = torch.tensor([[[1.0, 2], [3, 2]], [[1, 1], [2, 4]], [[1, 2], [4, 4]]])
STRIDES = [8, 16, 32]
IMAGE_SIZE = (192, 128)


def build_criterion(level_count=3, **config):
    assigner = AnchorAssigner(ANCHORS[:level_count], STRIDES[:level_count], 4)
    return AnchorCriterion(assigner, AnchorBoxCoder(), LossConfig(**config), Gains(1, 1, 1))


def make_targets(rows, batch_size=2):
    """`rows` are an image index, a class id, and a box's center and size in pixels."""
    rows = np.array(rows, float).reshape(-1, 6)
    rows_by_image = [rows[rows[:, 0] == index] for index in range(batch_size)]
    return Targets.from_labels(
        [ObjectFields(Boxes.from_center_form(each[:, 2:]), each[:, 1].astype(int)) for each in rows_by_image]
    )


def generate_raw_output(batch_size=2):
    torch.manual_seed(0)
    width, height = IMAGE_SIZE
    return [torch.randn(batch_size, 2, height // stride, width // stride, 8, requires_grad=True) for stride in STRIDES]


def generate_label_rows(count, image_size=IMAGE_SIZE):
    rng = np.random.default_rng(count)
    centers, sizes = rng.random((count, 2)) * image_size, rng.uniform(0.03, 0.5, (count, 2)) * image_size
    return np.column_stack([rng.integers(2, size=count), rng.integers(3, size=count), centers, sizes])


def compute_naive_score(name, a, b):
    (ax, ay, aw, ah), (bx, by, bw, bh) = a, b
    intersection = max(min(ax + aw / 2, bx + bw / 2) - max(ax - aw / 2, bx - bw / 2), 0) * max(
        min(ay + ah / 2, by + bh / 2) - max(ay - ah / 2, by - bh / 2), 0
    )
    union = aw * ah + bw * bh - intersection
    width = max(ax + aw / 2, bx + bw / 2) - min(ax - aw / 2, bx - bw / 2)
    height = max(ay + ah / 2, by + bh / 2) - min(ay - ah / 2, by - bh / 2)
    iou, distance = intersection / union, ((ax - bx) ** 2 + (ay - by) ** 2) / (width**2 + height**2)
    v = (1 / (1 + torch.exp(-bw / bh)) - 1 / (1 + torch.exp(-aw / ah))) ** 2
    if name == "ciou":
        v = 4 / math.pi**2 * (torch.atan(bw / bh) - torch.atan(aw / ah)) ** 2
    scores = {"iou": iou, "giou": iou - 1 + union / (width * height), "diou": iou - distance}
    return scores.get(name, iou - distance - (v / (1 - iou + v)).item() * v)


@pytest.mark.parametrize("name", ["iou", "giou", "diou", "ciou", "xiou"])
def test_box_scores_and_gradients(name):
    torch.manual_seed(0)
    predicted, true = (
        (torch.rand(40, 4, dtype=torch.double) * 2 + 0.3).requires_grad_(),
        torch.rand(40, 4, dtype=torch.double) * 2 + 0.3,
    )
    actual = BOX_LOSSES[name](predicted, true)
    expected = torch.stack([compute_naive_score(name, a, b) for a, b in zip(predicted, true, strict=True)])
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sum(), predicted) for each in (actual, expected)), atol=1e-5, rtol=0
    )


class Match(NamedTuple):
    level: int
    box_score: torch.Tensor
    class_loss: torch.Tensor


def compute_naive_loss(raw, label_rows, smoothing):
    objectness_loss, matches = 0, []
    for level, (logits, stride, balance) in enumerate(zip(raw, STRIDES, (4, 1, 0.4), strict=True)):
        expected_objectness = torch.zeros(logits.shape[:4])
        for label, (anchor_index, anchor) in itertools.product(label_rows.tolist(), enumerate(ANCHORS[level])):
            x, y, size = label[2] / stride, label[3] / stride, torch.tensor(label[4:]) / stride
            if max((size / anchor).max(), (anchor / size).max()) >= 4:
                continue
            step_x, step_y = (1 if position % 1 > 0.5 else -1 for position in (x, y))
            for column, row in (int(x), int(y)), (int(x) + step_x, int(y)), (int(x), int(y) + step_y):
                if 0 <= column < logits.shape[3] and 0 <= row < logits.shape[2]:
                    index = int(label[0]), anchor_index, row, column
                    sigmoids = logits[index].sigmoid()
                    box = [*(sigmoids[:2] * 2 - 0.5), *((sigmoids[2:4] * 2) ** 2 * anchor)]
                    score = compute_naive_score("ciou", box, [x - column, y - row, *size])
                    expected_objectness[index] = max(expected_objectness[index], score.item())
                    classes = torch.eye(3)[int(label[1])] * (1 - smoothing) + smoothing / 2
                    matches.append(Match(level, score, F.binary_cross_entropy_with_logits(logits[index][5:], classes)))
        objectness_loss += F.binary_cross_entropy_with_logits(logits[..., 4], expected_objectness) * balance
    levels = [[match for match in matches if match.level == level] for level in range(3)]
    return {
        "box_loss": sum(torch.stack([1 - match.box_score for match in level]).mean() for level in levels),
        "obj_loss": objectness_loss,
        "cls_loss": sum(torch.stack([match.class_loss for match in level]).mean() for level in levels),
    }


def compute_gradients(terms, raw):
    return torch.autograd.grad(sum(terms.values()), raw)


@pytest.mark.parametrize("smoothing", [0, 0.1])
def test_the_loss_equals_a_loop_over_labels(smoothing):
    raw, label_rows = generate_raw_output(), generate_label_rows(30)
    actual = build_criterion(label_smoothing=smoothing)(raw, make_targets(label_rows))
    expected = compute_naive_loss(raw, label_rows, smoothing)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(compute_gradients(actual, raw), compute_gradients(expected, raw), atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize(("focus", "expected"), [(0, 0.85), (1, 2 * 0.7875 / 2.75), (2, 2 * 0.490625 / 2.3125)])
def test_match_focus_weights_a_match_by_its_score_relative_to_its_labels_best(monkeypatch, focus, expected):
    # The score depends only on the label's width in cells. Label 0 scores 0.95 and 0.45 on the two levels, and label 1
    # scores 0.75 and 0.15. With the minimum quality of 0.05, the ratios to each label's best are 1, 1/2 and 1, 1/4.
    # The losses are 0.05, 0.55 and 0.25, 0.85, and the result is twice their weighted mean.
    def score_by_width(predicted, true):
        scores = {2: 0.95, 1: 0.45, 3: 0.75, 1.5: 0.15}
        return sum((true[..., 2] == width) * score for width, score in scores.items())

    monkeypatch.setitem(BOX_LOSSES.entries, "by_width", score_by_width)
    assigner = AnchorAssigner(torch.full((2, 1, 2), 2.0), [8, 16], 4)
    config = LossConfig(box_loss="by_width", match_focus=focus)
    criterion = AnchorCriterion(assigner, AnchorBoxCoder(), config, Gains(1, 1, 1))
    raw = [torch.zeros(2, 1, size, size, 8) for size in (4, 2)]
    targets = make_targets([[0, 0, 3, 3, 16, 16], [1, 0, 3, 3, 24, 24]])  # in a corner cell, no neighbor is matched
    assert criterion(raw, targets)["box_loss"].item() == pytest.approx(expected)


def test_gains_scale_with_the_levels_classes_and_image_size():
    assert compute_gains(LossConfig(), level_count=3, class_count=80, imgsz=640) == pytest.approx((0.05, 1, 0.5))
    config = LossConfig(box=0.08, obj=0.7, cls=0.3)
    assert compute_gains(config, level_count=4, class_count=20, imgsz=1280) == pytest.approx((0.06, 2.1, 0.05625))


def test_the_box_coder_decodes_what_it_encodes():
    coder, boxes, cells = AnchorBoxCoder(), torch.tensor([[20.0, 44, 16, 4]]), torch.tensor([[2.0, 6]])
    assert coder.encode(boxes, cells, 8).tolist() == [[0.5, -0.5, 2, 0.5]]
    assert torch.equal(coder.decode(coder.encode(boxes, cells, 8), cells, 8), boxes)


@pytest.mark.parametrize("focus", [0, 3])
def test_without_labels_only_the_focal_objectness_term_remains(focus):
    raw = [torch.zeros_like(level, requires_grad=True) for level in generate_raw_output()]
    terms = build_criterion(fl_gamma=2, match_focus=focus, box_loss="xiou")(raw, make_targets([]))
    assert [term.item() for term in terms.values()] == pytest.approx([0, 5.4 * math.log(2) * 0.75 * 0.5**2, 0])
    assert all(gradient.isfinite().all() for gradient in compute_gradients(terms, raw))


def test_a_label_that_fits_no_anchor_takes_its_best_one():
    raw = generate_raw_output()
    # 0.1 x 0.15 cells of level 0, and less on the others. The best anchor is level 0's first, 1 x 2 cells.
    terms = build_criterion()(raw, make_targets([[1, 0, 58, 51, 0.8, 1.2]]))
    trained_anchors = [gradient.any((0, 2, 3, 4)).tolist() for gradient in torch.autograd.grad(terms["box_loss"], raw)]
    assert trained_anchors == [[True, False], [False, False], [False, False]]


@pytest.mark.parametrize(("logit", "expected"), [(11, 0), (0, 3 * math.log(2))])
def test_only_an_unsaturated_single_class_output_is_trained(logit, expected):
    raw = [torch.full_like(level[..., :6], logit) for level in generate_raw_output()]
    assert build_criterion()(raw, make_targets([[0, 0, 96, 64, 38, 32]]))["cls_loss"].item() == pytest.approx(expected)


def test_only_predictions_of_labeled_classes_learn_to_be_background():
    raw, targets = generate_raw_output(), make_targets([[0, 0, 96, 64, 38, 32]])
    partial_targets = targets._replace(labeled_classes=torch.tensor([[True, False, True], [True, True, True]]))
    criterion = build_criterion(box_loss="iou")  # only a match that overlaps its label then has a box gradient
    complete, partial = (compute_gradients(criterion(raw, each), raw) for each in (targets, partial_targets))
    for logits, expected, actual in zip(raw, complete, partial, strict=True):
        is_exempt = (logits[0, ..., 5:].argmax(-1) == 1) & ~expected[0, ..., :4].any(-1)
        assert is_exempt.any()
        expected[0, ..., 4][is_exempt] = 0
        torch.testing.assert_close(actual, expected, atol=1e-9, rtol=1e-5)


def measure_largest_saved_tensor(label_rows, batch_size):
    """Return the number of values in the largest tensor that the loss saves for the backward pass."""
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()) or tensor, lambda x: x):
        build_criterion()(generate_raw_output(batch_size), make_targets(label_rows, batch_size))
    return max(sizes)


def test_memory_is_linear_in_the_label_count():
    assert measure_largest_saved_tensor(generate_label_rows(5000), batch_size=2) <= 8192 * 3 * 2 * 8


def test_one_dense_image_does_not_multiply_memory_by_the_batch_size():
    label_rows = generate_label_rows(1000)
    label_rows[:, 0] = 0
    assert measure_largest_saved_tensor(label_rows, batch_size=16) <= 1024 * 3 * 2 * 16


def test_packed_targets_have_few_distinct_shapes():
    counts = {len(make_targets(generate_label_rows(count)).packed.boxes) for count in range(0, 2000, 37)}
    assert counts == {64, 128, 256, 512, 1024, 2048}


@pytest.mark.parametrize(("model_name", "focus"), [("yolov5n-faster", 0), ("yolo-drs-n", 3)])
def test_the_step_traces_as_one_graph(model_name, focus):
    network, graphs = DetectionModel(load_spec(model_name).with_values(nc=3, depth_multiple=0.1)), []
    model = NetworkWithLoss(network, network.head.build_criterion(LossConfig(match_focus=focus, box_loss="xiou"), 64))
    torch.compiler.reset()
    compiled = torch.compile(
        model, fullgraph=True, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph
    )
    for label_count in (5, 40):
        images, targets = torch.rand(2, 3, 64, 64), make_targets(generate_label_rows(label_count, (64, 64)))
        torch.testing.assert_close(compiled(images, targets), model(images, targets))
    assert len(graphs) == 1


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_the_compiled_loss_has_the_eager_values_and_gradients():
    criterion, raw = build_criterion(level_count=1, match_focus=3), generate_raw_output()[:1]
    targets = make_targets(generate_label_rows(30))
    torch.compiler.reset()
    actual, expected = torch.compile(criterion, fullgraph=True, dynamic=False)(raw, targets), criterion(raw, targets)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(compute_gradients(actual, raw), compute_gradients(expected, raw), atol=1e-6, rtol=1e-3)
