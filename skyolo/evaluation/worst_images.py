"""worst_images.csv and .jpg: the images with the most errors, with probable label errors first."""

import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from utils.core.types import Array, Window
from utils.datasets.samples import Sample
from utils.io.files import write_text
from utils.io.imagery.bands import BandConfig
from utils.io.tables import format_csv
from utils.metrics.errors import BACKGROUND_IOU, NO_ERROR, Errors, ErrorType
from utils.transforms.image import get_window_size, scale_size, to_rgb
from utils.visualization.charts import open_chart
from utils.visualization.fonts import get_drawable_names

SHEET_IMAGE_COUNT, SHEET_COLUMN_COUNT = 12, 4
MAX_LABEL_ERROR_IMAGES = 8
CELL_INCHES, CELL_PIXELS = 4.5, 480
MAX_SHOWN_LENGTH = 1280  # source pixels; a larger image is cropped around its first error
MAX_CAPTION_COUNT = 6
MAX_MISSED_FRACTION = 0.05
CONFIDENT_QUANTILE = 0.25
COLORS = {"probable label error": "magenta", "false positive": "red", "miss": "yellow", "true positive": "lime"}


class Findings(NamedTuple):
    """n reported detections and missed labels: probable label errors first, then other errors, each best first."""

    image_indices: Array
    corners: Array
    class_ids: Array
    scores: Array
    """NaN for a miss."""
    types: Array
    """An ErrorType, or NO_ERROR for a true positive."""
    is_label_error: Array

    def select_rows(self, index: Array) -> "Findings":
        return Findings(*(values[index] for values in self))


def list_findings(errors: Errors, conf_thres: float) -> Findings:
    """Return the detections over `conf_thres` and the labels that those miss, and mark the probable label errors."""
    data, ranking = errors.data, errors.ranking
    scores = data.detections.scores[ranking.detection_indices]
    is_reported = ranking.is_counted[0] & (scores > conf_thres)
    indices, types = ranking.detection_indices[is_reported], errors.types[is_reported]
    missed = np.flatnonzero(errors.find_missed_labels(is_reported))
    findings = Findings(
        image_indices=np.r_[data.detection_image_indices[indices], data.label_image_indices[missed]],
        corners=np.concatenate([data.detections.boxes[indices].corners, data.label_corners[missed]]),
        class_ids=np.r_[data.detections.class_ids[indices], data.labels.class_ids[missed]],
        scores=np.r_[scores[is_reported], np.full(len(missed), np.nan)],
        types=np.r_[types, np.full(len(missed), ErrorType.MISS)],
        is_label_error=np.r_[
            _find_confident_disagreements(types, scores[is_reported], errors.label_indices[is_reported]),
            _find_doubtful_labels(errors)[missed],
        ],
    )
    return findings.select_rows(np.lexsort((-findings.scores, findings.types == NO_ERROR, ~findings.is_label_error)))


def _find_confident_disagreements(types: Array, scores: Array, label_indices: Array) -> Array:
    """Return the mask of the detections that suggest an absent label, or one of the wrong class.

    They are more confident than CONFIDENT_QUANTILE of the true positives, a bar that suits a model of any calibration.
    """
    is_true_positive = types == NO_ERROR
    min_score = np.quantile(scores[is_true_positive], CONFIDENT_QUANTILE) if is_true_positive.any() else np.inf
    is_other_class = (types == ErrorType.CLASSIFICATION) & ~np.isin(label_indices, label_indices[is_true_positive])
    return np.asarray((scores >= min_score) & (is_other_class | (types == ErrorType.BACKGROUND)))


def _find_doubtful_labels(errors: Errors) -> Array:
    """Return the mask of the labels that no detection of any class or confidence is near, in a class of few misses."""
    class_ids, is_missed = errors.data.labels.class_ids, errors.find_missed_labels()
    missed_counts, counts = (np.bincount(class_ids, mask) for mask in (is_missed, errors.ranking.is_label_counted))
    is_missed[errors.data.find_pairs(BACKGROUND_IOU, agnostic=True).label_indices] = False
    return np.asarray(is_missed & (missed_counts <= MAX_MISSED_FRACTION * counts)[class_ids])


def save_worst_images(
    directory: Path,
    findings: Findings,
    samples: Sequence[Sample],
    sample_names: Sequence[str],
    class_names: tuple[str, ...],
    band_config: BandConfig,
) -> None:
    """List every image that has an error in worst_images.csv, and draw the first ones in worst_images.jpg."""
    errors = findings.select_rows(findings.types != NO_ERROR)
    counts = np.zeros((len(samples), len(ErrorType)), int)
    np.add.at(counts, (errors.image_indices, errors.types), 1)
    label_error_images = errors.image_indices[errors.is_label_error]
    label_error_counts = np.bincount(label_error_images, minlength=len(samples))
    # `findings` start with the most probable label error, so an image's first row is its rank.
    first_rows = np.full(len(samples), len(label_error_images))
    np.minimum.at(first_rows, label_error_images, np.arange(len(label_error_images)))
    order = [index for index in np.lexsort((-counts.sum(1), first_rows)).tolist() if counts[index].any()]
    header = ["image", "probable_label_errors", *(error_type.name.lower() for error_type in ErrorType)]
    rows = [[sample_names[index], label_error_counts[index], *counts[index]] for index in order]
    write_text(directory / "worst_images.csv", format_csv([header, *rows]))

    # A large split has many label errors, which must not hide the model's own worst images.
    by_count = sorted(order, key=lambda index: -counts[index].sum())
    shown_indices = list(dict.fromkeys(order[:MAX_LABEL_ERROR_IMAGES] + by_count))[:SHEET_IMAGE_COUNT]
    cells = [
        (samples[index], sample_names[index], findings.select_rows(findings.image_indices == index))
        for index in shown_indices
    ]
    _draw_sheet(directory / "worst_images.jpg", cells, class_names, band_config)


def _draw_sheet(
    path: Path, cells: Sequence[tuple[Sample, str, Findings]], class_names: tuple[str, ...], band_config: BandConfig
) -> None:
    """Draw a grid with a cell for each sample, its name and its findings."""
    texts, titles = get_drawable_names(class_names), get_drawable_names(tuple(name for _, name, _ in cells), "image", 1)
    aspect_ratios = [sample.size[1] / sample.size[0] for sample, _, _ in cells]
    column_count = min(max(len(cells), 2), SHEET_COLUMN_COUNT)
    row_count = max(math.ceil(len(cells) / column_count), 1)
    size = CELL_INCHES * column_count, (CELL_INCHES * min(max(aspect_ratios, default=1), 1) + 0.3) * row_count + 0.5
    with open_chart(path, size, row_count, column_count, [*texts, *titles]) as axes:
        for axis in axes.flat:
            axis.axis("off")
        for axis, (sample, _, findings), title in zip(axes.flat, cells, titles, strict=False):
            _draw_findings(axis, sample, findings, texts, band_config)
            axis.set_title(f"{title}: {np.count_nonzero(findings.types != NO_ERROR)} error(s)", fontsize=10)
        first_axis = axes.flat[0]
        lines = [first_axis.plot([], [], color=color, linewidth=3, label=name)[0] for name, color in COLORS.items()]
        first_axis.figure.legend(handles=lines, loc="lower center", ncols=len(lines), facecolor="lightgray")
        first_axis.figure.get_layout_engine().set(rect=(0, 0.4 / size[1], 1, 1))


def _draw_findings(axis: Any, sample: Sample, findings: Findings, texts: list[str], band_config: BandConfig) -> None:
    """Draw one image with the outlines of its `findings`, and captions for the first errors."""
    from matplotlib.collections import PolyCollection

    left, top, right, bottom = window = _choose_window(sample, findings.corners[0])
    with closing(sample.open_image(band_config)) as reader:
        window_size = get_window_size(window)
        pixels = reader.read(window, scale_size(window_size, min(CELL_PIXELS / max(window_size), 1)))
    axis.imshow(to_rgb(pixels), extent=(left, right, bottom, top))
    conditions = [findings.is_label_error, findings.types == NO_ERROR, findings.types == ErrorType.MISS]
    names = np.select(conditions, ["probable label error", "true positive", "miss"], "false positive")
    colors = [COLORS[name] for name in names]
    outlines = PolyCollection(list(findings.corners[::-1]), facecolors="none", edgecolors=colors[::-1], linewidths=1)
    axis.add_collection(outlines, autolim=False)
    line_height = 0.04 * max(window_size)
    caption_ys: list[float] = []
    for row in np.flatnonzero(findings.types != NO_ERROR)[:MAX_CAPTION_COUNT]:
        score = "" if np.isnan(findings.scores[row]) else f" {findings.scores[row]:.2f}"
        caption = f"{ErrorType(findings.types[row]).name.lower()}: {texts[findings.class_ids[row]]}{score}"
        (x0, y0), (x1, y1) = findings.corners[row].min(0), findings.corners[row].max(0)
        # The caption extends from the box toward the middle, so that it stays on the image.
        is_left, is_near_top = x0 + x1 < left + right, y0 - top < line_height
        y = y1 if is_near_top else y0
        if any(abs(y - other_y) < line_height for other_y in caption_ys):
            continue
        caption_ys.append(y)
        axis.text(
            max(x0, left) if is_left else min(x1, right),
            y,
            caption,
            ha="left" if is_left else "right",
            va="top" if is_near_top else "bottom",
            color=colors[row],
            fontsize=8,
            clip_on=True,
            bbox={"facecolor": "black", "alpha": 0.7, "pad": 1, "linewidth": 0},
        )


def _choose_window(sample: Sample, corners: Array) -> Window:
    """Return all of `sample` or, if that is large, the part around the object with (4, 2) `corners`."""
    size = np.minimum(sample.size, max(MAX_SHOWN_LENGTH, round(2 * np.ptp(corners, axis=0).max())))
    left, top = np.clip(corners.mean(0) - size / 2, 0, sample.size - size).astype(int).tolist()
    return left, top, left + int(size[0]), top + int(size[1])
