"""The paired bootstrap over images: how much of a difference in mAP depends on which images were scored."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from utils.core.types import Array
from utils.metrics.matching import EvaluationData
from utils.metrics.scores import Ranking

RESAMPLE_COUNT = 1000
RESAMPLES_PER_BLOCK = 128  # the weights of a block fit in a CPU's cache
CONFIDENCE_LEVEL = 0.95
MAX_SEGMENT_COUNT = 200
RECALL_STEP_COUNTS = {"voc07": 10, "dota": 10}  # the other protocols have 100 steps between recall 0 and 1


@dataclass(frozen=True)
class ImageOutcomes:
    """All that the mAP of any sample of the images depends on. The fields of detections are those of a `Ranking`."""

    class_starts: Array
    image_indices: Array
    true_positive_bits: Array
    """`is_true_positive` with eight detections in a byte, as `counted_bits` is of `is_counted`."""
    counted_bits: Array
    label_class_ids: Array
    """Of the counted labels, as is `label_image_indices`."""
    label_image_indices: Array

    @classmethod
    def from_ranking(cls, data: EvaluationData, ranking: Ranking) -> Self:
        return cls(
            class_starts=ranking.class_starts,
            image_indices=data.detection_image_indices[ranking.detection_indices],
            true_positive_bits=np.packbits(ranking.is_true_positive, 1),
            counted_bits=np.packbits(ranking.is_counted, 1),
            label_class_ids=data.labels.class_ids[ranking.is_label_counted],
            label_image_indices=data.label_image_indices[ranking.is_label_counted],
        )


class Interval(NamedTuple):
    """A difference, and the bounds of its confidence interval."""

    difference: float
    low: float
    high: float


def draw_image_weights(image_count: int, seed: int = 0, resample_count: int = RESAMPLE_COUNT) -> Array:
    """Return how often each resample draws each image, as (`image_count`, 1 + `resample_count`) values.

    The first column is the dataset itself: all ones.
    """
    rng = np.random.default_rng(seed)
    weights = np.ones((image_count, 1 + resample_count), np.float32, order="F")
    for column in weights.T[1:]:
        column[:] = np.bincount(rng.integers(image_count, size=image_count), minlength=image_count)
    return weights


def compute_resampled_maps(outcomes: ImageOutcomes, weights: Array, protocol: str) -> Array:
    """Return the (IoU thresholds, columns) mAP for each column of the (images, columns) `weights`.

    A column that holds no label gives NaN.
    """
    threshold_count, (image_count, column_count) = len(outcomes.true_positive_bits), weights.shape
    blocks = [
        (columns, np.ascontiguousarray(weights[:, columns]))
        for columns in (
            slice(start, start + RESAMPLES_PER_BLOCK) for start in range(0, column_count, RESAMPLES_PER_BLOCK)
        )
    ]
    ap_sums, class_counts = np.zeros((threshold_count, column_count)), np.zeros(column_count)
    for class_id in np.unique(outcomes.label_class_ids).tolist():
        counter = _SegmentCounter(outcomes, class_id, image_count)
        for columns, block_weights in blocks:
            true_counts, detection_counts, label_counts = counter.count_weighted(block_weights)
            ap_sums[:, columns] += _compute_aps(true_counts, detection_counts, label_counts.clip(min=1), protocol)
            class_counts[columns] += label_counts > 0
    return np.divide(ap_sums, class_counts, out=np.full_like(ap_sums, np.nan), where=class_counts > 0)


def compute_interval(difference: float, resampled: Array, baseline_resampled: Array) -> Interval:
    """Return the percentile interval of `difference`, given both runs' scores for the columns of one set of weights."""
    differences = resampled - baseline_resampled
    # The first column would equal `difference`, but for the segments' approximation, which this removes.
    deviations = differences[1:] - differences[0]
    low, high = np.nanquantile(deviations, [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2])
    return Interval(difference, difference + float(low), difference + float(high))


class _SegmentCounter:
    """One class's ranking in segments that each end with a true positive, as sparse counts by segment and image.

    Precision peaks only at true positives, so the segments' ends give the exact AP. With more than MAX_SEGMENT_COUNT
    true positives, a segment holds several, and the curve is sampled that many times.
    """

    def __init__(self, outcomes: ImageOutcomes, class_id: int, image_count: int) -> None:
        from scipy import sparse  # slow to import

        span = slice(*outcomes.class_starts[class_id : class_id + 2])
        image_indices, is_true_positive = outcomes.image_indices[span], _unpack_bits(outcomes.true_positive_bits, span)
        ends = np.flatnonzero(is_true_positive.any(0))
        if len(ends) > MAX_SEGMENT_COUNT:
            ends = ends[np.linspace(0, len(ends) - 1, MAX_SEGMENT_COUNT).round().astype(int)]
        segments = ends.searchsorted(np.arange(len(image_indices)))
        self.segment_count = len(ends) + 1  # the last one has the detections after every true positive

        def count_by_image(mask: Array) -> "sparse.csr_array":
            """Count the rows of a (thresholds, n) `mask`, as a (segments * thresholds, images) matrix."""
            threshold_indices, rows = np.nonzero(mask)
            positions = segments[rows] * len(mask) + threshold_indices, image_indices[rows]
            shape = self.segment_count * len(mask), image_count
            return sparse.csr_array((np.ones(len(rows), np.float32), positions), shape)

        self.true_positives = count_by_image(is_true_positive)
        # Few detections are ignored, so subtracting them is cheaper than counting the rest at each threshold.
        self.detections = count_by_image(np.ones((1, len(segments)), bool))
        self.ignored_detections = count_by_image(~_unpack_bits(outcomes.counted_bits, span))
        self.labeled_images, self.label_counts = np.unique(
            outcomes.label_image_indices[outcomes.label_class_ids == class_id], return_counts=True
        )

    def count_weighted(self, weights: Array) -> tuple[Array, Array, Array]:
        """Return the true positives and the counted detections up to each segment's end, and the labels.

        `weights` are (images, columns). The first two are (segments, thresholds, columns), and the last (columns,).
        """
        shape = self.segment_count, -1, weights.shape[1]
        true_counts = (self.true_positives @ weights).reshape(shape)
        detection_counts = (self.detections @ weights).reshape(shape)
        detection_counts = detection_counts - (self.ignored_detections @ weights).reshape(shape)
        # A loop over the first axis is several times as fast as cumsum, which handles one column at a time.
        for index in range(1, self.segment_count):
            true_counts[index] += true_counts[index - 1]
            detection_counts[index] += detection_counts[index - 1]
        return true_counts, detection_counts, self.label_counts.astype(np.float32) @ weights[self.labeled_images]


def _unpack_bits(bits: Array, span: slice) -> Array:
    """Return the columns `span` of the mask that was packed into `bits`."""
    mask = np.unpackbits(bits[:, span.start // 8 : span.stop // 8 + 1], 1).view(bool)
    return mask[:, span.start % 8 :][:, : span.stop - span.start]


def _compute_aps(true_counts: Array, detection_counts: Array, label_counts: Array, protocol: str) -> Array:
    """Return the (thresholds, columns) AP from the results of `_SegmentCounter.count_weighted`."""
    precision = true_counts / np.maximum(detection_counts, 1)
    for index in reversed(range(len(precision) - 1)):
        np.maximum(precision[index], precision[index + 1], out=precision[index])
    # Each recall level takes the precision of the first segment that reaches it, and level 0 the highest.
    step_count = RECALL_STEP_COUNTS.get(protocol, 100)
    reached_steps = np.floor(true_counts * step_count / label_counts)
    new_steps = np.diff(reached_steps, axis=0, prepend=np.float32(-1))
    aps = np.einsum("stc,stc->tc", precision, new_steps) / (step_count + 1)
    if protocol == "yolov5":  # which extends the curve in a straight line to recall 1 and precision 0
        aps += (1 - true_counts[-1] / label_counts) * precision[-1] / 2
    return np.asarray(aps)
