"""Oriented boxes in the heads: their coding, their loss, and what they inherit from horizontal weights."""

import math

import numpy as np
import pytest
import shapely
import torch

from models.heads.anchor import Detect
from models.losses.box_losses import BOX_LOSSES
from models.losses.config import LossConfig
from models.losses.oriented import compare_rectangles
from models.orientation import decode_orientation, encode_orientation
from models.registry import LAYERS, register_layer
from models.spec import ModelSpec
from models.yolo import DetectionModel
from utils.core.errors import SkyoloError
from utils.structures.instances import ObjectFields
from utils.structures.rotated_boxes import RotatedBoxes
from utils.structures.targets import Targets

HEADS = ["Detect", "ADH", "LADH"]


def build_network(head, box_type="oriented"):
    backbone = [[-1, 1, "Conv", [16, 8, 8, 0]], [-1, 1, "Conv", [16, 3, 2]]]
    arguments = ["nc", "anchors"] + [32] * head.endswith("ADH")
    anchors = [[10, 13, 16, 30], [30, 20, 40, 45]]
    torch.manual_seed(0)
    spec = ModelSpec(nc=3, anchors=anchors, box_type=box_type, backbone=backbone, head=[[[0, 1], 1, head, arguments]])
    return DetectionModel(spec).eval()


def generate_rectangles(count, max_aspect_ratio=8):
    rng = np.random.default_rng(0)
    ratios = max_aspect_ratio ** rng.uniform(-0.5, 0.5, count)
    sizes = rng.uniform(8, 30, (count, 1)) * np.column_stack([ratios, 1 / ratios])
    return torch.from_numpy(np.column_stack([rng.uniform(0, 64, (count, 2)), sizes, rng.uniform(-4, 4, count)]))


def compute_polygon_iou(first, second):
    first, second = (shapely.polygons(RotatedBoxes(rectangles.numpy()).corners) for rectangles in (first, second))
    return shapely.area(shapely.intersection(first, second)) / shapely.area(shapely.union(first, second))


def make_targets(rectangles):
    return Targets.from_labels([ObjectFields(RotatedBoxes(np.asarray(rectangles)), np.arange(len(rectangles)) % 3)])


@pytest.mark.parametrize("max_aspect_ratio", [1, 1.05, 30])
def test_decoding_inverts_encoding(max_aspect_ratio):
    rectangles = generate_rectangles(200, max_aspect_ratio)
    boxes, values = encode_orientation(rectangles)
    sizes, angles = decode_orientation(boxes, values)
    assert compute_polygon_iou(rectangles, torch.cat([boxes[:, :2], sizes, angles[:, None]], 1)).min() > 0.9999


@pytest.mark.parametrize("box_loss", ["ciou", "xiou"])
@pytest.mark.parametrize("max_aspect_ratio", [1, 8])
def test_every_description_of_a_label_has_the_same_loss(box_loss, max_aspect_ratio):
    labels = generate_rectangles(50, max_aspect_ratio)
    prediction = encode_orientation(labels + torch.tensor([1, -2, 0, 0, 0.2]))
    turned = labels[:, [0, 1, 3, 2, 4]] + torch.tensor([0, 0, 0, 0, math.pi / 2])
    expected = compare_rectangles(BOX_LOSSES[box_loss], *prediction, labels)
    torch.testing.assert_close(
        compare_rectangles(BOX_LOSSES[box_loss], *prediction, turned), expected, atol=1e-5, rtol=0
    )


def compute_density(rectangle, points):
    """Return the density at `points` of the Gaussian with the mean and covariance of a uniform `rectangle`."""
    cos, sin = rectangle[4].cos(), rectangle[4].sin()
    axes = torch.tensor([[cos, -sin], [sin, cos]]) * rectangle[2:4]
    return torch.distributions.MultivariateNormal(rectangle[:2], axes @ axes.T / 12).log_prob(points).exp()


def test_the_overlap_is_one_minus_the_integrated_hellinger_distance():
    labels = generate_rectangles(6)
    predictions = labels * torch.tensor([1, 1, 1.3, 0.9, 1]) + torch.tensor([2, -1, 0, 0, 0.4])
    points = torch.cartesian_prod(*[torch.arange(-80, 150, dtype=torch.double)] * 2)  # one for each square pixel
    expected = [
        1 - (1 - (compute_density(first, points) * compute_density(second, points)).sqrt().sum()).sqrt()
        for first, second in zip(predictions, labels, strict=True)
    ]
    scores, _ = compare_rectangles(BOX_LOSSES["iou"], *encode_orientation(predictions), labels)
    np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_xiou_adds_its_penalty_along_the_sides_of_the_label():
    label, prediction = torch.tensor([[5.0, 5, 8, 2, 0.7], [5, 5, 4, 4, 0.7]])
    iou_score, xiou_score = (
        compare_rectangles(BOX_LOSSES[name], *encode_orientation(prediction), label)[0] for name in ("iou", "xiou")
    )
    penalty = (0.98201 - 0.73106) ** 2  # the sigmoids of the aspect ratios 4 and 1; the IoU is 1/3
    assert (iou_score - xiou_score).item() == pytest.approx(penalty**2 / (2 / 3 + penalty), rel=1e-2)


@pytest.mark.parametrize("head", HEADS)
def test_horizontal_weights_keep_their_predictions(head):
    horizontal, oriented, images = build_network(head, None), build_network(head), torch.rand(2, 3, 32, 48)
    missing_names, unexpected_names = oriented.load_state_dict(horizontal.state_dict(), strict=False)
    assert not unexpected_names
    assert all(".orientation." in name for name in missing_names)
    expected, actual = (network.head.decode(network(images)) for network in (horizontal, oriented))
    torch.testing.assert_close(actual[..., :-1], expected, atol=1e-3, rtol=1e-5)
    assert not actual[..., -1].any()


@pytest.mark.parametrize("count", [0, 3, 100])
@pytest.mark.parametrize("head", HEADS)
@torch.no_grad()
def test_candidates_are_rows_of_the_full_decode(head, count):
    network, images = build_network(head), torch.rand(2, 3, 64, 48) * 9
    for predictor in network.head.orientation:
        predictor.weight.normal_()
    rows = network.head.decode(network(images)).flatten(0, 1)
    rows = rows[rows[:, 4].argsort(descending=True)]
    threshold = rows[count - 1 : count + 1, 4].mean().item() if count else 0.99
    actual = network.head.predict_candidates(network.extract_features(images), threshold).rows
    torch.testing.assert_close(actual[actual[:, 4].argsort(descending=True)], rows[:count], atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("size", [(20, 20), (40, 6)], ids=["square", "thin"])
@pytest.mark.parametrize("degrees", [45, -70])
def test_minimizing_the_loss_finds_the_rectangle(size, degrees):
    network, label = build_network("Detect"), torch.tensor([[13, 19, *size, math.radians(degrees)]])
    criterion, targets = network.head.build_criterion(LossConfig(match_focus=3), 32), make_targets(label)
    raw = [logits.detach().requires_grad_() for logits in network(torch.zeros(1, 3, 32, 32))]
    optimizer = torch.optim.Adam(raw, betas=(0.5, 0.9))
    for learning_rate in np.geomspace(0.5, 0.01, 60):
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.zero_grad()
        sum(criterion(raw, targets).values()).backward()
        optimizer.step()
    rows = network.head.decode(raw)[0].detach()
    assert compute_polygon_iou(rows[rows[:, 4].argmax(), [0, 1, 2, 3, -1]][None], label) > 0.9


def test_a_batch_without_labels_has_finite_gradients():
    network = build_network("Detect")
    terms = network.head.build_criterion(LossConfig(), 32)(
        network(torch.rand(1, 3, 32, 32)), make_targets(np.zeros((0, 5)))
    )
    sum(terms.values()).backward()
    assert terms["box_loss"] == terms["angle_loss"] == 0
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


def test_a_plugin_head_without_box_type_is_refused(monkeypatch):
    monkeypatch.setattr(LAYERS, "entries", dict(LAYERS.entries))
    register_layer("PluginHead", has_width=False, takes=("strides",))(Detect)
    with pytest.raises(SkyoloError, match=r"row 2 \(PluginHead\): this head predicts horizontal boxes"):
        build_network("PluginHead")
