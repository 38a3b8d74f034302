"""Measuring how well anchors cover the labels, and fitting better ones."""

import numpy as np

from utils.core.types import Array

MIN_BEST_POSSIBLE_RECALL = 0.98
MAX_LABELS = 10_000
MUTATION_COUNT = 1000
MIN_ANCHOR_SIZE = 0.25  # pixels


def _compute_best_ratios(log_sizes: Array, anchors: Array) -> Array:
    """Return, for each of (2, n) `log_sizes`, the worse of its width and height ratios (0-1) to its best anchor."""
    widths, heights = np.log(anchors, dtype=np.float32).T[..., None]
    return np.exp(-np.maximum(np.abs(log_sizes[0] - widths), np.abs(log_sizes[1] - heights)).min(0))


def _compute_log_sizes(sizes: Array) -> Array:
    return np.ascontiguousarray(np.log(sizes.T), np.float32)


def compute_best_possible_recall(sizes: Array, anchors: Array, anchor_t: float) -> float:
    """Return the fraction of (n, 2) label sizes that are within a ratio of `anchor_t` of one of (k, 2) `anchors`."""
    return (
        float((_compute_best_ratios(_compute_log_sizes(sizes), anchors) > 1 / anchor_t).mean()) if len(sizes) else 1.0
    )


def fit_anchors(sizes: Array, count: int, anchor_t: float, rng: np.random.Generator) -> Array:
    """Return (count, 2) anchors for (n, 2) `sizes`, by rising area: k-means, then random mutations that fit better."""
    sizes = rng.permutation(sizes)[:MAX_LABELS]
    log_sizes = _compute_log_sizes(sizes)

    def compute_fitness(anchors: Array) -> float:
        ratios = _compute_best_ratios(log_sizes, anchors)
        return float((ratios * (ratios > 1 / anchor_t)).mean())

    anchors = _run_k_means(sizes, count).clip(min=MIN_ANCHOR_SIZE)
    best_fitness = compute_fitness(anchors)
    for _ in range(MUTATION_COUNT):
        mutant = (anchors * np.exp(rng.normal(0, 0.1 * rng.random(), anchors.shape))).clip(min=MIN_ANCHOR_SIZE)
        if (score := compute_fitness(mutant)) > best_fitness:
            anchors, best_fitness = mutant, score
    return anchors[anchors.prod(1).argsort(kind="stable")]


def _run_k_means(sizes: Array, count: int) -> Array:
    """Run Lloyd's algorithm from the area quantiles, which is deterministic and accepts fewer `sizes` than `count`."""
    deviations = sizes.std(0) + 1e-6
    points = sizes[sizes.prod(1).argsort(kind="stable")] / deviations
    centers = points[((np.arange(count) + 0.5) / count * len(points)).astype(int)]
    for _ in range(30):
        nearest = np.square(points[:, None] - centers).sum(2).argmin(1)
        for index in np.unique(nearest):
            centers[index] = points[nearest == index].mean(0)
    return centers * deviations
