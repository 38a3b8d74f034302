"""TIDE's error types and their costs, the counts at a threshold, and the worst images."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from skyolo.evaluation import job as validation
from skyolo.evaluation.worst_images import list_findings
from tests.helpers import BlobBackend, compute_naive_iou, draw_boxes, make_detections, make_labels, write_file
from tests.test_metrics import BOXES, generate_dataset
from utils.io.result_files import format_yolo_rows
from utils.metrics.errors import ErrorType, classify_errors
from utils.metrics.matching import EvaluationData
from utils.metrics.scores import compute_scores
from utils.structures.instances import Instances

SHIFTED_BOX, EMPTY_GROUND = [26, 0, 36, 10], [0, 50, 10, 60]  # the first has an IoU of 0.25 with BOXES[1]


def analyze_errors(labels, detections, class_count=2):
    data = EvaluationData.from_images(labels, detections)
    return classify_errors(data, compute_scores(data, class_count).ranking)


@pytest.mark.parametrize(
    ("error_type", "rows", "expected_cost"),
    [
        (ErrorType.CLASSIFICATION, [[*BOXES[1], 0.8, 1]], 50 / 101),
        (ErrorType.LOCALIZATION, [[*SHIFTED_BOX, 0.8, 0]], 50 / 101),
        (ErrorType.MISS, [], 50 / 101),
        (ErrorType.DUPLICATE, [[*BOXES[0], 0.8, 0], [*BOXES[1], 0.7, 0]], 50 / 101 / 3),
        (ErrorType.BACKGROUND, [[*EMPTY_GROUND, 0.8, 0], [*BOXES[1], 0.7, 0]], 50 / 101 / 3),
    ],
)
def test_one_error_costs_only_its_own_type(error_type, rows, expected_cost):
    errors = analyze_errors([make_labels(BOXES[:2])], [Instances.from_rows([[*BOXES[0], 0.9, 0], *rows])])
    assert errors.compute_costs() == pytest.approx(dict.fromkeys(ErrorType, 0) | {error_type: expected_cost})


def test_a_loose_box_of_another_class_is_both():
    rows = [[*SHIFTED_BOX, 0.9, 0], [*BOXES[0], 0.8, 0], [*BOXES[1], 0.7, 1]]
    errors = analyze_errors([make_labels(BOXES[:2], [0, 1])], [Instances.from_rows(rows)])
    assert errors.compute_costs() == pytest.approx(dict.fromkeys(ErrorType, 0) | {ErrorType.BOTH: 0.25})


def test_with_no_detection_the_misses_cost_everything():
    errors = analyze_errors([make_labels(BOXES[:2])], [make_detections([])])
    assert errors.compute_costs() == dict.fromkeys(ErrorType, 0) | {ErrorType.MISS: 1}


def compute_naive_costs(labels, detections):
    """Label each detection in a plain loop, apply each oracle to the boxes themselves, and score the result again."""
    tagged, missed = [], []
    for image_labels, image_detections in zip(labels, detections, strict=True):
        used, covered, rows = set(), set(), []
        for *box, score, class_id in image_detections.sort_by_score().to_rows():
            ious = np.array([compute_naive_iou(box, label) for label in image_labels.boxes.array] + [0])
            is_same = np.append(image_labels.class_ids == class_id, True)
            same, other = ious * is_same, ious * ~is_same
            free = [0 if index in used else iou for index, iou in enumerate(same)]
            if max(free) >= 0.5:
                error_type, target = None, np.argmax(free)
                used.add(target)
            elif 0.1 <= same.max() < 0.5:
                error_type, target = ErrorType.LOCALIZATION, same.argmax()
            elif other.max() >= 0.5:
                error_type, target = ErrorType.CLASSIFICATION, other.argmax()
            elif same.max() >= 0.5:
                error_type, target = ErrorType.DUPLICATE, None
            else:
                error_type, target = ErrorType.BOTH if ious.max() >= 0.1 else ErrorType.BACKGROUND, None
            covered.add(target)
            rows.append((error_type, target, score, class_id))
        tagged.append(rows)
        missed.append([index not in covered for index in range(len(image_labels))])

    def score_fixed(fixed_type):
        fixed_labels, fixed_detections = [], []
        for image_labels, rows, is_missed in zip(labels, tagged, missed, strict=True):
            # Labels are moved apart, so that a box matches only the label that it is meant for.
            boxes = np.array([[20 * index, 0, 20 * index + 10, 10] for index in range(len(image_labels))])
            kept_rows, targets = [], set()
            for error_type, target, score, class_id in rows:
                if error_type not in (None, fixed_type):
                    kept_rows.append([*EMPTY_GROUND, score, class_id])
                elif target is not None and target not in targets:
                    kept_rows.append([*boxes[target], score, image_labels.class_ids[target]])
                    targets.add(target)
            is_kept = ~(np.array(is_missed, bool) & (fixed_type is ErrorType.MISS))
            fixed_labels.append(make_labels(boxes, image_labels.class_ids)[is_kept])
            fixed_detections.append(Instances.from_rows(kept_rows))
        return compute_scores(EvaluationData.from_images(fixed_labels, fixed_detections), 4).map50

    return {error_type: score_fixed(error_type) - score_fixed(None) for error_type in ErrorType}


@pytest.mark.parametrize("seed", range(2))
def test_costs_equal_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    labels, detections = generate_dataset(seed, has_crowds=False)
    labels = [make_labels(part.boxes.array, part.class_ids) for part in labels]
    for index, part in enumerate(detections):
        rows = part.to_rows()[rng.random(len(part)) < 0.6]
        rows[rng.random(len(rows)) < 0.2, -1] = 0
        detections[index] = Instances.from_rows(rows)
    expected = compute_naive_costs(labels, detections)
    assert min(expected.values()) > 0
    assert analyze_errors(labels, detections, 4).compute_costs() == pytest.approx(expected)


@pytest.mark.parametrize("protocol", ["coco", "voc07", "yolov5"])
def test_cached_pairs_change_no_score(protocol):
    data = EvaluationData.from_images(*generate_dataset(0, has_crowds=True))
    assert np.array_equal(compute_scores(data.cache_pairs(), 4, protocol).ap, compute_scores(data, 4, protocol).ap)


def test_the_best_threshold_separates_true_from_false_detections():
    rows = [[*box, 0.8, 0] for box in BOXES[:4]] + [[*box, 0.4, 0] for box in BOXES[4:]]
    data = EvaluationData.from_images([make_labels(BOXES[:4])], [Instances.from_rows(rows)])
    assert 0.4 < compute_scores(data, 1).best_conf_thres < 0.8
    data = EvaluationData.from_images([make_labels(BOXES[:4])], [Instances.from_rows(rows[4:])])
    assert compute_scores(data, 1).best_conf_thres is None


def test_probable_label_errors_are_those_that_the_model_is_sure_of():
    boxes = [[20 * index, 0, 20 * index + 10, 10] for index in range(20)]
    rows = [[*box, 0.8, 0] for box in boxes[:-1]]
    rows += [[*EMPTY_GROUND, 0.9, 0], [20, 50, 30, 60, 0.5, 0], [40, 50, 50, 60, 0.85, 0]]
    labels = make_labels([*boxes, [40, 50, 50, 60], [80, 80, 90, 90]], [0] * 20 + [1, 1])
    findings = list_findings(analyze_errors([labels], [Instances.from_rows(rows)]), 0.25)
    suspects = findings.select_rows(findings.is_label_error)
    assert suspects.types.tolist() == [ErrorType.BACKGROUND, ErrorType.CLASSIFICATION, ErrorType.MISS]
    assert suspects.corners.min(1).tolist() == [[0, 50], [40, 50], [380, 0]]


def test_val_counts_objects_and_lists_the_unlabeled_one_first(cli, monkeypatch):
    monkeypatch.setattr(validation, "load_backend", lambda _: BlobBackend())
    boxes = [[30 * index + 5, 20, 30 * index + 25, 40] for index in range(5)]
    for name, drawn, labeled in (("right", boxes, boxes), ("missed", boxes[:1], boxes), ("=缺", boxes[:2], boxes[:1])):
        write_file(f"set/images/{name}.png", draw_boxes((256, 256), drawn))
        write_file(f"set/labels/{name}.txt", format_yolo_rows(make_detections(labeled), (256, 256), False))
    printed = cli("val", "--data", write_file("set/d.yaml", "val: images\nnames: [red, green, blue]"))
    metrics = json.loads(Path("runs/val/exp/metrics.json").read_text())
    assert "8 detections for 11 labels (-27.3%)" in printed and metrics["count_error"] == pytest.approx(-3 / 11)
    assert metrics["counts"]["mean_absolute_error"] == pytest.approx(5 / 3)
    assert metrics["counts"]["error_by_class"] == {"red": -3, "green": 0, "blue": 0}
    assert max(metrics["error_costs"], key=metrics["error_costs"].get) == "miss"
    rows = csv.DictReader(Path("runs/val/exp/worst_images.csv").read_text(encoding="utf-8").splitlines())
    assert [(row["image"], row["probable_label_errors"], row["miss"]) for row in rows] == [
        ("'=缺", "1", "0"),
        ("missed", "0", "4"),
    ]
    assert Path("runs/val/exp/worst_images.jpg").is_file()
