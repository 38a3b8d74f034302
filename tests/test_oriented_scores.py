"""Scoring rotated detections against labeled quadrilaterals."""

import json
import zipfile
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import shapely

from skyolo.evaluation import job as validation
from tests.helpers import write_file
from tests.map_helpers import OrientedBlobBackend
from tests.oracles import build_polygons
from utils.datasets.config import load_dataset
from utils.datasets.split import read_split
from utils.io.imagery.bands import BandConfig
from utils.metrics.matching import EvaluationData
from utils.metrics.polygons import find_polygon_pairs
from utils.metrics.scores import compute_scores
from utils.structures.instances import Instances
from utils.structures.labels import Labels
from utils.structures.rotated_boxes import RotatedBoxes

SQUARE = [(0, 0), (40, 0), (40, 40), (0, 40)]


def make_outline_labels(corners):
    corners = np.array(corners, float)
    labels = Labels.from_boxes(RotatedBoxes.from_corners(corners), 0)
    return replace(labels, corners=corners, has_outline=np.ones(len(corners), bool))


def score_boxes(labels, rows, protocol="coco"):
    detections = Instances(RotatedBoxes(rows), np.zeros(len(rows), np.int64), np.ones(len(rows)))
    return compute_scores(EvaluationData.from_images([labels], [detections]), 1, protocol)


@pytest.mark.parametrize("min_iou", [0.01, 0.3])
def test_pairs_equal_those_of_shapely_for_concave_outlines_of_either_winding(min_iou):
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 200, (400, 1, 2)) + rng.uniform(-25, 25, (400, 4, 2))
    corners = corners[shapely.is_valid(shapely.polygons(corners))]
    polygons = shapely.polygons(corners)
    assert 20 < np.sum(shapely.area(shapely.convex_hull(polygons)) > shapely.area(polygons) + 1) < len(corners) - 20
    assert 20 < shapely.is_ccw(shapely.get_exterior_ring(polygons)).sum() < len(corners) - 20
    boxes = RotatedBoxes(rng.uniform((0, 0, 5, 5, -3), (200, 200, 40, 40, 3), (300, 5)))
    box_polygons = build_polygons(boxes)[:, None]
    intersections = shapely.area(shapely.intersection(box_polygons, polygons))
    expected = intersections / (shapely.area(box_polygons) + shapely.area(polygons) - intersections)
    rows, columns, overlaps = find_polygon_pairs(
        boxes, np.zeros(300, int), corners, np.zeros(len(corners), int), min_iou
    )
    ious = np.zeros_like(expected)
    ious[rows, columns] = overlaps
    assert len(overlaps) > 20
    np.testing.assert_allclose(ious, np.where(expected >= min_iou, expected, 0), atol=1e-9)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (0, 1, 3, 2), (0, 2, 1, 3)])
def test_corners_in_any_order_describe_the_same_rectangle(order):
    assert score_boxes(make_outline_labels([np.array(SQUARE)[list(order)]]), [[20, 20, 40, 40, 0]]).map50_95 == 1


def test_the_quadrilateral_is_scored_and_not_its_rectangle():
    trapezoid = make_outline_labels([[(0, 0), (40, 0), (29, 40), (11, 40)]])  # 0.725 of the square
    scores = score_boxes(trapezoid, [[20, 20, 40, 40, 0]])
    assert (scores.box_type, scores.map50, scores.map75, scores.map50_95) == ("oriented", 1, 0, 0.5)


def test_the_right_envelope_at_the_wrong_angle_is_a_miss():
    labels = Labels.from_boxes(RotatedBoxes([[50, 50, 80, 10, np.pi / 4]]), 0)
    assert [score_boxes(labels, [[50, 50, 80, 10, angle]]).map50 for angle in (np.pi / 4, -np.pi / 4)] == [1, 0]


def test_task1_adds_no_pixel_and_needs_more_than_half():
    labels, half = make_outline_labels([SQUARE]), [[20, 10, 40, 20, 0]]
    assert [score_boxes(labels, half, protocol).map50 for protocol in ("dota", "voc07")] == [0, 1]
    scores = score_boxes(labels, [[20, 15.5, 40, 31, 0]], "dota")  # the IoU is 0.775
    assert (scores.map50, scores.map75, scores.map50_95) == pytest.approx((1, 1, 0.6))


@pytest.mark.parametrize(("name", "directory"), [("DOTA.yaml", "DOTA"), ("DIOR-R.yaml", "DIOR")])
@pytest.mark.parametrize("split_name", ["train", "val"])
def test_ground_truth_as_detections_scores_100(real, name, directory, split_name):
    dataset = load_dataset(name, str(real / "native" / directory))
    samples = read_split(dataset, split_name, BandConfig(), box_type="oriented").samples
    data = EvaluationData.from_samples(samples, [sample.labels.to_instances() for sample in samples])
    assert data.labels.has_outline.all()
    for protocol in ("dota", "voc07", "coco"):
        assert compute_scores(data, len(dataset.names), protocol).map50 == pytest.approx(1)


def test_val_names_the_box_type_and_writes_the_task1_zip(cli, monkeypatch):
    monkeypatch.setattr(validation, "load_backend", lambda _: OrientedBlobBackend())
    corners, pixels = RotatedBoxes([[128, 128, 150, 30, 0.6]]).corners[0].round(), np.zeros((256, 256, 3), np.uint8)
    write_file("set/images/P0001.png", cv2.fillPoly(pixels, [corners.astype(np.int32)], (255, 0, 0)))
    write_file("set/labelTxt/P0001.txt", " ".join(map(str, corners.ravel())) + " red 0")
    data = write_file("set/d.yaml", "val: images\nformat: dota\nprotocol: dota\nnames: [red, green, blue]")
    assert "Boxes: oriented" in cli("val", "--data", data, "--save-dota", "--noplots")
    metrics = json.loads(Path("runs/val/exp/metrics.json").read_text())
    assert (metrics["box_type"], metrics["map75"], metrics["coco"]["map75"]) == ("oriented", 1, 1)
    with zipfile.ZipFile("runs/val/exp/dota/Task1.zip") as archive:
        name, _, *coordinates = archive.read("Task1_red.txt").decode().split(" ")
    polygon, expected = shapely.Polygon(np.array(coordinates, float).reshape(4, 2)), shapely.Polygon(corners)
    assert name == "P0001" and polygon.intersection(expected).area / polygon.union(expected).area > 0.9
    cli("compare", "runs/val/exp", "--noplots")
    assert "oriented boxes" in Path("runs/compare/exp/comparison.tex").read_text()
