"""What is scored where labels cover only some classes or some ground, and what val.py writes for a map."""

from pathlib import Path

import numpy as np
import pyogrio
import pytest
import shapely

from skyolo import validate
from skyolo.evaluation import job as validation
from tests.helpers import BlobBackend, draw_boxes, make_detections, make_labels, write_raster
from tests.label_writers import convert_to_map, write_vector_file
from utils.datasets.samples import Sample
from utils.metrics.matching import EvaluationData
from utils.metrics.scores import compute_scores

# The val area is the right half of the scene, and the labeled area its top 400 rows.
DETECTED, UNLABELED, CUT = [[400, 40, 430, 70], [500, 200, 530, 230]], [350, 300, 380, 330], [420, 392, 450, 422]
MISSED, TRAINING, OUTSIDE = [550, 100, 580, 130], [100, 100, 130, 130], [500, 500, 530, 530]


@pytest.fixture
def scene(monkeypatch):
    monkeypatch.setattr(validation, "load_backend", lambda _: BlobBackend())
    write_raster("scene.tif", draw_boxes((600, 600), [*DETECTED, UNLABELED, CUT, TRAINING, OUTSIDE]))
    write_vector_file("val.gpkg", convert_to_map([shapely.box(300, 0, 600, 600)]))
    write_vector_file("area.gpkg", convert_to_map([shapely.box(0, 0, 600, 400)]))
    return {"data": "scene.tif", "labels": "labels.gpkg", "val_area": "val.gpkg", "labeled_area": "area.gpkg"}


def write_labels(shapes):
    write_vector_file("labels.gpkg", convert_to_map(shapes), name=["red"] * len(shapes))


def test_a_class_that_an_image_does_not_label_is_not_scored_there():
    box, other_box = [0, 0, 10, 10], [20, 0, 30, 10]
    labels, detections = (
        [make_labels([box], 0), make_labels([box], 1)],
        [make_detections([other_box, box], [1, 0]), make_detections([box], 1)],
    )
    maps = []
    for labeled_class_ids in ((0,), None):
        samples = [
            Sample(Path("a"), (64, 64), labels[0], labeled_class_ids=labeled_class_ids),
            Sample(Path("b"), (64, 64), labels[1]),
        ]
        maps.append(compute_scores(EvaluationData.from_samples(samples, detections), 2).map50)
    assert maps == [1, 0.75]


@pytest.mark.parametrize("protocol", ["coco", "yolov5"])
def test_only_the_labeled_val_ground_is_scored_and_mapped(scene, protocol):
    write_labels(shapely.box(*np.transpose([*DETECTED, MISSED, CUT, TRAINING])))
    metrics = validate(**scene, protocol=protocol, imgsz=608, noplots=protocol != "coco")
    assert [metrics.counts[key] for key in ("true_positives", "false_positives", "misses")] == [2, 1, 1]
    assert (metrics.instances, metrics.count_error) == (3, 0)
    meta, _, geometries, columns = pyogrio.raw.read("runs/val/exp/errors.gpkg", layer="errors")
    fields = dict(zip(meta["fields"], columns, strict=True))
    expected = {"true positive": DETECTED, "false positive": [UNLABELED], "miss": [MISSED]}
    for outcome, boxes in expected.items():
        bounds = shapely.bounds(shapely.from_wkb(geometries[fields["outcome"] == outcome]))
        expected_bounds = shapely.bounds(convert_to_map(shapely.box(*np.transpose(boxes))))
        np.testing.assert_allclose(np.sort(bounds, 0), np.sort(expected_bounds, 0), atol=0.6)
    assert meta["crs"] == "EPSG:32633" and np.isnan(fields["confidence"]).sum() == 1


def test_points_are_also_scored_by_distance(scene):
    # A box of 4 m is 8 px, so no detection has an IoU of 0.5, and one matches within 4 px.
    write_labels(
        shapely.points([(415 + 2.5, 55 + 2.5), (515 + 3, 215 + 3), (365, 315), (435, 407), (515, 515), (115, 115)])
    )
    metrics = validate(**scene | {"labeled_area": "all"}, point_box_size=4, noplots=True)
    assert metrics.map50 == 0 and metrics.by_distance.protocol == "distance"
    assert [metrics.counts[key] for key in ("true_positives", "false_positives", "misses")] == [4, 1, 1]
    assert metrics.by_distance.recall == pytest.approx(4 / 5) and "by distance" in metrics.format_table(False)


def test_counts_use_the_threshold_that_the_weights_record(scene, monkeypatch):
    backend = BlobBackend()
    backend.info = backend.info.model_copy(update={"best_conf_thres": 0.9})  # over every blob's confidence
    monkeypatch.setattr(validation, "load_backend", lambda _: backend)
    write_labels(shapely.box(*np.transpose([*DETECTED, TRAINING])))
    metrics = validate(**scene, noplots=True)
    assert (metrics.counts["conf_thres"], metrics.count_error) == (0.9, -1) and metrics.best_conf_thres < 0.9
    assert validate(**scene, conf_thres="best", noplots=True).map50 == 0
