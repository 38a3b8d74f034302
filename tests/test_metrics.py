"""The scoring protocols, against pycocotools, plain loops and hand calculations."""

from dataclasses import replace

import numpy as np
import pytest

from tests.helpers import generate_random_boxes, make_detections, make_labels
from tests.oracles import compute_iou_matrix, compute_pycocotools_scores
from utils.metrics.matching import EvaluationData
from utils.metrics.scores import compute_confusion_pairs, compute_scores
from utils.structures.boxes import Boxes
from utils.structures.instances import Instances
from utils.structures.labels import Labels
from utils.structures.rotated_boxes import RotatedBoxes

BOXES = [[20 * index, 0, 20 * index + 10, 10] for index in range(10)]


def generate_dataset(seed, has_crowds):
    """Return the labels and detections of 12 images. Some labels are crowds, or else difficult."""
    rng, labels, detections = np.random.default_rng(seed), [], []
    for count in rng.integers(0, 25, 12):
        boxes, class_ids = generate_random_boxes(rng, count, 150, 200).round(), rng.integers(3, size=count)
        is_flagged = rng.random(count) < 0.15
        labels.append(make_labels(boxes, class_ids, is_flagged & (not has_crowds), is_flagged & has_crowds))
        jittered = np.repeat(boxes, 3, 0)
        jittered += rng.normal(0, 0.08, jittered.shape) * np.tile(Boxes(jittered).sizes, 2)
        detected_boxes = Boxes(np.vstack([jittered, generate_random_boxes(rng, 8, 150, 200)]))
        detected_class_ids = np.r_[np.repeat(class_ids, 3), rng.integers(4, size=8)]
        scores = rng.random(len(detected_boxes)).round(2 if has_crowds else 9)
        detections.append(Instances(detected_boxes, detected_class_ids, scores))
    return labels, detections


def rotate_boxes(boxes, angle, about_origin=False):
    """Rotate horizontal `boxes` by `angle` radians, each about its center or all about the origin."""
    centers, (cos, sin) = boxes.centers, (np.cos(angle), np.sin(angle))
    if about_origin:
        centers = centers @ [[cos, sin], [-sin, cos]]
    return RotatedBoxes(np.column_stack([centers, boxes.sizes, np.full(len(boxes), angle)]))


def add_one_pixel(boxes):
    """VOC counts both end pixels of a horizontal box. Polygons are scored as they are."""
    return boxes if isinstance(boxes, RotatedBoxes) else Boxes(boxes.array + np.array([0, 0, 1, 1]))


def compute_naive_voc07_ap(labels, detections, class_id):
    labels = [part[part.class_ids == class_id] for part in labels]
    detections = [part[part.class_ids == class_id] for part in detections]
    candidates = []
    for image_index, (image_labels, image_detections) in enumerate(zip(labels, detections, strict=True)):
        ious = compute_iou_matrix(add_one_pixel(image_detections.boxes), add_one_pixel(image_labels.boxes))
        candidates += [(score, image_index, row) for score, row in zip(image_detections.scores, ious, strict=True)]
    label_count = sum((~part.is_difficult).sum() for part in labels)
    matched, outcomes, points = set(), [], []
    for _, image_index, ious in sorted(candidates, key=lambda candidate: -candidate[0]):
        best_index = np.argmax([*ious, 0.5])
        is_overlapping = best_index < len(ious)
        if is_overlapping and labels[image_index].is_difficult[best_index]:
            continue
        outcomes.append(is_overlapping and (image_index, best_index) not in matched)
        matched.add((image_index, best_index))
        points.append((sum(outcomes) / label_count, sum(outcomes) / len(outcomes)))
    return np.mean([max((p for r, p in points if r >= level), default=0) for level in np.arange(0, 1.1, 0.1)])


def score_image(labels, detected_boxes, protocol):
    return compute_scores(EvaluationData.from_images([labels], [make_detections(detected_boxes)]), 1, protocol)


@pytest.mark.parametrize("seed", range(6))
def test_coco_equals_pycocotools(seed):
    labels, detections = generate_dataset(seed, has_crowds=True)
    scores = compute_scores(EvaluationData.from_images(labels, detections), 4)
    expected = compute_pycocotools_scores(labels, detections, 4)
    assert [scores.map50_95, scores.map50, *scores.by_size.values()] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("angle", [0.4, 2.5])
def test_coco_scores_of_a_rotated_dataset_equal_those_of_pycocotools_before_the_rotation(angle):
    labels, detections = generate_dataset(0, has_crowds=True)
    expected = compute_pycocotools_scores(labels, detections, 4)
    labels, detections = (
        [part.with_boxes(rotate_boxes(part.boxes, angle, about_origin=True)) for part in parts]
        for parts in (labels, detections)
    )
    scores = compute_scores(EvaluationData.from_images(labels, detections), 4)
    assert [scores.map50_95, scores.map50, *scores.by_size.values()] == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("protocol", ["voc07", "dota"])
@pytest.mark.parametrize(("seed", "is_rotated"), [(0, False), (1, False), (2, False), (3, False), (4, True), (5, True)])
def test_eleven_point_protocols_equal_a_plain_loop(protocol, seed, is_rotated):
    labels, detections = generate_dataset(seed, has_crowds=False)
    if is_rotated:
        labels = [part.with_boxes(rotate_boxes(part.boxes, 0.7)) for part in labels]
        detections = [part.with_boxes(rotate_boxes(part.boxes, 0.8)) for part in detections]
    scores = compute_scores(EvaluationData.from_images(labels, detections), 4, protocol)
    expected = [compute_naive_voc07_ap(labels, detections, class_id) for class_id in range(3)]
    assert scores.ap[:3, 0] == pytest.approx(expected)
    assert (scores.map50_95 is not None) == (is_rotated and protocol == "dota")
    assert scores.instances.sum() == sum((~part.is_difficult).sum() for part in labels)


@pytest.mark.parametrize("protocol", ["coco", "voc07", "dota", "yolov5"])
def test_rotated_labels_are_scored_with_no_detections(protocol):
    labels = Labels.from_boxes(rotate_boxes(Boxes(BOXES), 1), 0)
    assert score_image(labels, [], protocol).map50 == 0


@pytest.mark.parametrize(("protocol", "ap"), [("coco", 11 / 101), ("voc07", 2 / 11), ("yolov5", 0.55)])
def test_only_yolov5_credits_unreached_recall(protocol, ap):
    assert score_image(make_labels(BOXES), BOXES[:1], protocol).map50 == pytest.approx(ap)


@pytest.mark.parametrize("protocol", ["coco", "voc07", "dota"])
@pytest.mark.parametrize("detected_boxes", [BOXES[:1], BOXES[1::-1]])
def test_a_difficult_object_is_ignored_whether_detected_or_not(protocol, detected_boxes):
    scores = score_image(make_labels(BOXES[:2], 0, [False, True]), detected_boxes, protocol)
    assert (scores.map50, scores.instances.tolist()) == (1, [1])


def test_boundary_cases_of_the_protocols():
    assert score_image(make_labels(BOXES), BOXES, "yolov5").map50 == pytest.approx(0.995)
    assert score_image(make_labels(BOXES), [], "coco").map50_95 == 0
    half = make_labels([[0, 0, 9, 9]]), [[0, 0, 9, 4]]  # 10 x 5 of 10 x 10, with the extra pixel
    assert [score_image(*half, protocol).map50 for protocol in ("voc07", "dota", "coco")] == [1, 0, 0]


def test_confusion_pairs_include_the_background():
    rows = [[*BOXES[0], 0.9, 0], [*BOXES[1], 0.8, 0], [*BOXES[2], 0.1, 1], [*BOXES[5], 0.7, 1]]
    data = EvaluationData.from_images([make_labels(BOXES[:3], [0, 1, 1])], [Instances.from_rows(rows)])
    assert sorted(compute_confusion_pairs(data, 2).tolist()) == [[0, 0], [0, 1], [1, 2], [2, 1]]


@pytest.mark.parametrize("protocol", ["coco", "voc07", "dota", "yolov5"])
def test_false_positives_are_counted_with_and_without_labels(protocol):
    rows = [[*BOXES[0], 0.9, 0], [*BOXES[0], 0.8, 0], [*BOXES[1], 0.7, 1], [*BOXES[2], 0.1, 1]]
    detections = [Instances.from_rows(rows)]
    scores = compute_scores(EvaluationData.from_images([make_labels(BOXES[:1])], detections), 2, protocol)
    assert scores.false_positives.tolist() == [1, 1]
    scores = compute_scores(EvaluationData.from_images([make_labels([])], detections), 2, protocol)
    assert (scores.map50, scores.map50_95, scores.false_positives.tolist()) == (None, None, [2, 1])


def test_images_stay_apart_where_the_default_integer_has_32_bits():
    labels, detections = [make_labels(BOXES[:1]), make_labels([])], [make_detections([]), make_detections(BOXES[:1])]
    data = EvaluationData.from_images(labels, detections)
    fields = {name: getattr(data, name).astype(np.int32) for name in ("label_image_indices", "detection_image_indices")}
    assert compute_scores(replace(data, **fields), 1).map50 == 0
