"""The paired bootstrap over images."""

import numpy as np
import pytest

from tests.test_metrics import generate_dataset
from utils.metrics import bootstrap, protocols
from utils.metrics.bootstrap import ImageOutcomes, compute_interval, compute_resampled_maps, draw_image_weights
from utils.metrics.matching import EvaluationData
from utils.metrics.scores import compute_scores
from utils.structures.boxes import Boxes
from utils.structures.instances import Instances
from utils.structures.labels import Labels

IMAGE_COUNT = 60


def resample_maps(data, class_count, weights, protocol):
    scores = compute_scores(data, class_count, protocol, sizes=False)
    return scores, compute_resampled_maps(ImageOutcomes.from_ranking(data, scores.ranking), weights, protocol)


@pytest.mark.parametrize(("protocol", "tolerance"), [("coco", 1e-6), ("voc07", 1e-6), ("yolov5", 0.01)])
def test_a_resample_scores_as_the_dataset_of_those_images_does(protocol, tolerance, monkeypatch):
    # The benchmarks' own levels carry rounding errors, such as 0.30000000000000004, which the bootstrap does not copy.
    monkeypatch.setattr(protocols, "VOC_RECALLS", np.arange(11) / 10)
    monkeypatch.setattr(protocols, "RECALLS", np.arange(101) / 100)
    labels, detections = generate_dataset(1, has_crowds=False)
    weights = draw_image_weights(len(labels), resample_count=3)
    _, maps = resample_maps(EvaluationData.from_images(labels, detections), 4, weights, protocol)
    for column, counts in enumerate(weights.T.astype(int)):
        indices = np.repeat(np.arange(len(labels)), counts)
        data = EvaluationData.from_images([labels[i] for i in indices], [detections[i] for i in indices])
        expected = compute_scores(data, 4, protocol)
        assert maps[:, column].mean() == pytest.approx(expected.average_over_classes(expected.ap), abs=tolerance)


def simulate_detector(rng, labels, label_image_indices, recalls):
    """Find each label with the probability of its image in `recalls`, and add false positives."""
    is_detected = rng.random(len(labels)) < recalls[label_image_indices]
    false_images = rng.integers(len(recalls), size=len(labels) // 2)
    boxes = np.vstack([labels.boxes.array[is_detected], np.tile([0, 50, 10, 60], (len(false_images), 1))])
    scores = np.r_[rng.beta(4, 2, is_detected.sum()), rng.beta(2, 3, len(false_images))]
    class_ids = np.r_[labels.class_ids[is_detected], rng.integers(2, size=len(false_images))]
    order = np.argsort(-scores)
    image_indices = np.r_[label_image_indices[is_detected], false_images][order]
    return EvaluationData(labels, label_image_indices, Instances(Boxes(boxes), class_ids, scores)[order], image_indices)


def simulate_interval(seed, recall_gain=0.0, image_count=IMAGE_COUNT, resample_count=200):
    """Compare two detectors on one dataset. They share each image's difficulty, and also have their own."""
    rng = np.random.default_rng(seed)
    image_indices = np.repeat(np.arange(image_count), rng.integers(1, 10, image_count))
    boxes = np.arange(len(image_indices))[:, None] * [20, 0, 20, 0] + [0, 0, 10, 10]
    labels = Labels.from_boxes(Boxes(boxes), rng.integers(2, size=len(boxes)))
    weights, shared_recalls = draw_image_weights(image_count, seed, resample_count), rng.uniform(0.4, 0.8, image_count)
    results = []
    for gain in (0, recall_gain):
        recalls = shared_recalls + rng.uniform(-0.3, 0.3, image_count) + gain
        results.append(resample_maps(simulate_detector(rng, labels, image_indices, recalls), 2, weights, "distance"))
    (baseline, baseline_maps), (scores, maps) = results
    return compute_interval(scores.map50 - baseline.map50, maps[0], baseline_maps[0])


def test_the_interval_covers_zero_95_times_in_100_for_equal_detectors():
    intervals = [simulate_interval(seed) for seed in range(200)]
    assert 0.91 <= np.mean([interval.low <= 0 <= interval.high for interval in intervals]) <= 0.985


def test_the_interval_excludes_zero_for_a_better_detector():
    assert all(simulate_interval(seed, recall_gain=0.35).low > 0 for seed in range(5))


def test_long_segments_barely_move_the_interval(monkeypatch):
    approximate = simulate_interval(0, image_count=600)
    monkeypatch.setattr(bootstrap, "MAX_SEGMENT_COUNT", 10_000)
    exact = simulate_interval(0, image_count=600)
    assert approximate != exact and approximate == pytest.approx(exact, abs=0.002)
