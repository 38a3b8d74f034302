"""Charts of labels, training history and scores."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from utils.core.types import Array
from utils.io.files import write_atomically
from utils.metrics.protocols import RECALLS
from utils.metrics.scores import CONFIDENCES, Scores
from utils.structures.boxes import Boxes
from utils.visualization.drawing import get_class_color
from utils.visualization.fonts import get_drawable_names, get_font_entry

MAX_NAMED_CLASSES = 30
MAX_CONFUSION_CLASSES = 100
BIN_COUNT = 40
PRINT_SETTINGS: dict[str, Any] = {"dpi": 200, "bbox_inches": "tight"}


@contextmanager
def open_chart(
    path: Path,
    size: tuple[float, float],
    rows: int = 1,
    columns: int = 1,
    texts: Sequence[str] = (),
    for_print: bool = False,
) -> Iterator[Any]:
    """Yield the axes of a figure of `size` inches, and save it to `path` when the block ends.

    Fonts are chosen to cover `texts`. No text is parsed as mathematics. A figure `for_print` has a higher
    resolution, grows to hold a legend beside it, and is also saved as a PDF.
    """
    fonts = dict.fromkeys(entry.name for text in texts if not text.isascii() and (entry := get_font_entry(text)))
    settings: dict[Any, Any] = {"text.parse_math": False, "text.usetex": False, "font.family": ["DejaVu Sans", *fonts]}
    # Publishers ask for TrueType (42) fonts, but only Type 3 can embed whatever a fallback font holds.
    with mpl.rc_context(settings | {"pdf.fonttype": 3 if fonts else 42}):
        figure = Figure(size, dpi=110, layout="tight")
        yield figure.subplots(rows, columns)
        with write_atomically(path) as file:
            figure.savefig(file, **(PRINT_SETTINGS if for_print else {}))
        if for_print:
            with write_atomically(path.with_suffix(".pdf")) as file:
                figure.savefig(file, metadata={"CreationDate": None}, **PRINT_SETTINGS)


def add_legend(parent: Any, handles: Sequence[Any], labels: Sequence[str], **kwargs: Any) -> None:
    """Add a legend to an axis or a figure. Unlike Matplotlib's, it keeps labels that start with an underscore."""
    legend = parent.legend(handles, ["-"] * len(handles), fontsize=8, **kwargs)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set_text(label)


def _get_line_color(class_id: int) -> Array:
    """Return the class's RGB color in 0-1, darkened for a white background."""
    return np.array(get_class_color(class_id)) / 300


def plot_labels(directory: Path, class_ids: Array, boxes: Boxes, names: tuple[str, ...]) -> None:
    """Save labels.jpg and labels_correlogram.jpg to `directory`. `boxes` are in fractions of their image's size."""
    # Equal boxes differ by rounding error, a range too narrow to divide into histogram bins.
    (x, y), (width, height) = boxes.centers.round(6).T, boxes.sizes.round(6).T
    texts, class_counts = get_drawable_names(names), np.bincount(class_ids, minlength=len(names))
    with open_chart(directory / "labels.jpg", (13, 4.6), 1, 3, texts) as (count_axis, center_axis, size_axis):
        count_axis.set(title="Objects of each class")
        if len(names) <= MAX_NAMED_CLASSES:
            colors = [_get_line_color(class_id) for class_id in range(len(names))]
            count_axis.barh(range(len(names)), class_counts, color=colors, tick_label=texts)
        else:
            count_axis.stairs(class_counts, orientation="horizontal", fill=True)
        count_axis.invert_yaxis()
        center_axis.hist2d(x, y, BIN_COUNT, range=[[0, 1], [0, 1]], cmap="Blues")
        center_axis.set(title="Centers", xlabel="x", ylabel="y", ylim=(1, 0))
        size_axis.hist2d(width, height, BIN_COUNT, cmap="Blues", cmin=1, vmin=-1)
        size_axis.set(title="Sizes, as fractions of the image", xlabel="width", ylabel="height")
    titles, values = ("x", "y", "width", "height"), (x, y, width, height)
    with open_chart(directory / "labels_correlogram.jpg", (8, 8), 4, 4) as axes:
        for (row, column), axis in np.ndenumerate(axes):
            if column > row:
                axis.remove()
                continue
            if column == row:
                axis.stairs(*np.histogram(values[row], BIN_COUNT), fill=True)
            else:
                axis.hist2d(values[column], values[row], BIN_COUNT, cmap="Blues", cmin=1, vmin=-1)
            axis.set(xlabel=titles[column] if row == 3 else "", ylabel=titles[row] if column == 0 < row else "")


def plot_history(path: Path, history: Sequence[Mapping[str, float]]) -> None:
    """Plot each loss term and metric of results.csv's rows by epoch: training losses above, validation losses below."""
    train_columns, val_columns, metric_columns = (
        [name for name in history[-1] if name.startswith(prefix)] for prefix in ("train/", "val/", "metrics/")
    )
    term_count = max(len(train_columns), len(val_columns))  # a teacher's term has no val column
    upper, lower = ([*names, *[""] * (term_count - len(names))] for names in (train_columns, val_columns))
    columns = [*upper, *metric_columns[:2], *lower, *metric_columns[2:]]
    charts_per_row = len(columns) // 2
    with open_chart(path, (2.8 * charts_per_row, 6), 2, charts_per_row) as axes:
        for axis, name in zip(axes.flat, columns, strict=True):
            if not name:
                axis.set_visible(False)
                continue
            axis.plot([row["epoch"] for row in history], [row.get(name, math.nan) for row in history], marker=".")
            axis.set(title=name, xlabel="epoch")
            axis.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def plot_curves(directory: Path, scores: Scores, names: tuple[str, ...]) -> None:
    """Save the precision, recall, F1 and precision-recall curves of the labeled classes to `directory`."""
    texts, labeled_ids = get_drawable_names(names), np.flatnonzero(scores.instances)
    if not len(labeled_ids):
        return
    named_ids: list[int] = labeled_ids.tolist() if len(labeled_ids) <= MAX_NAMED_CLASSES else []
    curves = {
        "P": (CONFIDENCES, scores.precision_curve, "Confidence", "Precision"),
        "R": (CONFIDENCES, scores.recall_curve, "Confidence", "Recall"),
        "F1": (CONFIDENCES, scores.f1_curve, "Confidence", "F1"),
        "PR": (RECALLS, scores.precision_by_recall, "Recall", "Precision"),
    }
    for name, (x, ys, x_title, y_title) in curves.items():
        with open_chart(directory / f"{name}_curve.png", (9, 5.5), texts=texts) as axis:
            lines = [axis.plot(x, ys[i], linewidth=1, color=_get_line_color(i))[0] for i in named_ids]
            labels = [texts[i] + (f" {scores.ap[i, 0]:.3f}" if name == "PR" else "") for i in named_ids]
            mean = ys[labeled_ids].mean(0)
            lines += axis.plot(x, mean, linewidth=3, color="black")
            notes = {"PR": f" {scores.map50:.3f}", "F1": f" {mean.max():.2f} at {x[mean.argmax()]:.2f}"}
            labels.append("all classes" + notes.get(name, ""))
            add_legend(axis, lines, labels, loc="upper left", bbox_to_anchor=(1.01, 1))
            title = f"At IoU 0.5, {scores.protocol} protocol, {scores.box_type} boxes"
            axis.set(xlabel=x_title, ylabel=y_title, xlim=(0, 1), ylim=(0, 1.01), title=title)


def plot_confusion(path: Path, pairs: Array, names: tuple[str, ...]) -> None:
    """Save the confusion matrix of the most frequent classes. `pairs` are (n, 2) predicted and true class ids."""
    counts = np.bincount(pairs.ravel(), minlength=len(names) + 1)[:-1]
    frequent_ids = np.argsort(-counts, kind="stable")[: min(MAX_CONFUSION_CLASSES, np.count_nonzero(counts))]
    class_ids = np.append(np.sort(frequent_ids), len(names))  # the last id is the background's
    matrix = np.zeros((len(class_ids), len(class_ids)), int)
    rows, columns = class_ids.searchsorted(pairs[np.isin(pairs, class_ids).all(1)]).T
    np.add.at(matrix, (rows, columns), 1)
    fractions = matrix / matrix.sum(0).clip(min=1)
    texts = np.array([*get_drawable_names(names), "background"], object)[class_ids].tolist()
    size = min(5 + len(class_ids) / 4, 16)
    with open_chart(path, (size + 1, size), texts=texts) as axis:
        axis.figure.colorbar(axis.imshow(fractions, cmap="Blues", vmin=0, vmax=1), label="Fraction of the true class")
        axis.set_xticks(range(len(class_ids)), texts, rotation=90, fontsize=8)
        axis.set_yticks(range(len(class_ids)), texts, fontsize=8)
        axis.set(xlabel="True", ylabel="Predicted", title="Confidence over 0.25, IoU 0.45")
        if len(class_ids) > MAX_NAMED_CLASSES:
            return
        for row, column in np.argwhere(matrix):
            color = "white" if fractions[row, column] > 0.5 else "black"
            axis.text(column, row, matrix[row, column], ha="center", va="center", fontsize=8, color=color)


def plot_feature_maps(path: Path, maps: Array) -> None:
    """Save the first 32 channels of the (channels, height, width) `maps` as a grid."""
    rows = math.ceil(min(len(maps), 32) / 8)
    with open_chart(path, (12, 1.5 * rows), rows, 8) as axes:
        for index, axis in enumerate(axes.flat):
            axis.axis("off")
            if index < len(maps):
                axis.imshow(maps[index])
