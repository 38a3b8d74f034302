"""Box voting in `VoteDetect`."""

import itertools

import pytest
import shapely
import torch

from models.heads.anchor import Detect
from models.heads.voting import VoteDetect
from models.spec import load_spec
from models.yolo import DetectionModel


def build_head(head_class, box_type="horizontal"):
    return head_class([8], 2, [[30, 30, 40, 24]], strides=[8], box_type=box_type)


def compute_iou(*rows):
    first, second = (
        shapely.box(*(row[:2] - row[2:4] / 2), *(row[:2] + row[2:4] / 2)) for row in map(torch.Tensor.numpy, rows)
    )
    return (first & second).area / (first | second).area


def test_the_rows_equal_a_loop_over_cells():
    torch.manual_seed(0)
    raw = [torch.randn(1, 2, 3, 4, 7) * 0.5]
    anchor_rows = build_head(Detect).decode(raw).view(2, 3, 4, 7)
    cells = {}
    for y, x in itertools.product(range(3), range(4)):
        rows = anchor_rows[:, y, x]
        weights = (rows[:, 4] + 0.001) ** 2
        cells[y, x] = weights @ rows / weights.sum()
        cells[y, x][4] = rows[:, 4].max()
    expected = []
    for (y, x), row in cells.items():
        voters = torch.stack([cells[key] for key in cells if max(abs(key[0] - y), abs(key[1] - x)) <= 1])
        ious = torch.tensor([compute_iou(row, voter) for voter in voters])
        weights = (voters[:, 4] + 0.001) * (ious - 0.4).clamp(min=0)
        expected.append(torch.cat([weights @ voters[:, :4] / weights.sum(), row[4:]]))
    assert (torch.stack(expected) - torch.stack(list(cells.values()))).abs().max() > 1  # neighbors did vote
    torch.testing.assert_close(build_head(VoteDetect).decode(raw)[0], torch.stack(expected), atol=1e-4, rtol=1e-4)


def test_rectangles_that_form_an_x_keep_their_angles():
    logits = torch.zeros(1, 2, 1, 2, 10)
    logits[:, 1, ..., 4] = -100  # only the square anchor counts
    logits[..., 7:] = torch.tensor([[1.5, -0.9, 0.4], [-1.5, -0.9, 0.4]])
    rows = build_head(VoteDetect, "oriented").decode([logits])
    torch.testing.assert_close(rows, build_head(Detect, "oriented").decode([logits])[:, :2], atol=1e-3, rtol=0)


@pytest.mark.parametrize("box_type", ["horizontal", "oriented"])
@pytest.mark.parametrize("logit", [-200, 200])
def test_saturated_logits_give_finite_rows(box_type, logit):
    head = build_head(VoteDetect, box_type)
    logits = head([torch.zeros(1, 8, 2, 2)])[0].clone()
    logits[..., :7] = logit
    assert head.decode([logits]).isfinite().all()


def test_rounding_a_tiny_objectness_does_not_move_the_rows():
    torch.manual_seed(0)
    logits = torch.randn(1, 2, 3, 4, 7)
    logits[..., 4] -= 20
    rounded = logits.index_fill(4, torch.tensor(4), -torch.inf)  # ONNX Runtime's sigmoid gives exactly 0 here
    head = build_head(VoteDetect)
    torch.testing.assert_close(head.decode([rounded]), head.decode([logits]), atol=0.01, rtol=0)


def test_candidates_are_the_voted_rows():
    torch.manual_seed(0)
    head, features = build_head(VoteDetect), [torch.randn(1, 8, 3, 4)]
    torch.testing.assert_close(head.predict_candidates(features, 0).rows, head.decode(head(features))[0])


def test_skyolo_n_has_the_tensors_of_yolov5n():
    skyolo, yolov5 = (DetectionModel(load_spec(name)) for name in ("skyolo-n.yaml", "yolov5n.yaml"))
    skyolo.load_state_dict(yolov5.state_dict())
    assert isinstance(skyolo.head, VoteDetect)
