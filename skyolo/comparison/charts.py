"""A comparison's charts, each as PNG and PDF. An entry that lacks a figure's data is left out of it."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from skyolo.comparison.report import Result
from skyolo.evaluation.record import RunRecord
from skyolo.evaluation.report import SCORE_COLUMNS
from utils.core.console import log
from utils.core.errors import format_list
from utils.io.tables import make_printable
from utils.metrics.protocols import RECALLS
from utils.visualization.charts import MAX_NAMED_CLASSES, add_legend, open_chart
from utils.visualization.fonts import get_drawable_names, get_drawable_run_names, get_font_entry

LINE_STYLES, MARKERS, COLOR_COUNT = ("-", "--", ":", "-."), "osD^", 10
HISTORY_TITLES = {"metrics/mAP_0.5": "coco mAP50", "metrics/mAP_0.5:0.95": "coco mAP50-95"}
LEGEND_BESIDE = {"loc": "center left", "bbox_to_anchor": (1, 0.5)}


class _Series(NamedTuple):
    """One entry, with the name and the style that it has in every figure."""

    result: Result
    name: str
    style: dict[str, str]

    @property
    def records(self) -> list[RunRecord]:
        return [run.record for run in self.result.entry.runs if run.record]


def save_charts(directory: Path, results: Sequence[Result]) -> None:
    """Write every chart that `results` have data for to `directory`."""
    names = get_drawable_run_names(result.entry.name for result in results)
    class_names = tuple(results[0].entry.runs[0].metrics.classes)
    texts = [make_printable(text) for text in (*class_names, *(result.entry.name for result in results))]
    if undrawable := [text for text in texts if not text.isascii() and not get_font_entry(text)]:
        log.warning(
            f"No installed font can draw {format_list(undrawable)}, so figures number them. Install a Noto font."
        )
    series = [
        _Series(result, name, {"color": f"C{index % COLOR_COUNT}", "linestyle": LINE_STYLES[index // COLOR_COUNT % 4]})
        for index, (result, name) in enumerate(zip(results, names, strict=True))
    ]
    _plot_histories(directory / "training_curves.png", series)
    if timed_series := [item for item in series if item.result.cost.milliseconds]:
        _plot_latencies(directory / "accuracy_latency.png", timed_series)
    if recorded_series := [item for item in series if item.records]:
        _plot_pr_curves(directory, recorded_series, class_names)


def _describe_protocol(series: Sequence[_Series]) -> str:
    metrics = series[0].result.entry.runs[0].metrics
    return f"{metrics.protocol} protocol, {metrics.box_type} boxes"


def _plot_pr_curves(directory: Path, series: Sequence[_Series], class_names: tuple[str, ...]) -> None:
    """Plot the mean precision-recall curve over the classes, and that of each of the most frequent classes."""
    class_ids, label_counts = np.unique(series[0].records[0].labels.class_ids, return_counts=True)
    curves = [np.mean([record.precision_by_recall for record in item.records], 0) for item in series]
    names, texts = [item.name for item in series], get_drawable_names(class_names)
    limits = {"xlim": (0, 1), "ylim": (0, 1.02)}
    with open_chart(directory / "pr_curves.png", (6, 4.8), texts=names, for_print=True) as axis:
        lines = [
            axis.plot(RECALLS, curve[class_ids].mean(0), **item.style)[0]
            for item, curve in zip(series, curves, strict=True)
        ]
        labels = [f"{item.name}: {item.result.compute_mean('map50'):.1f}" for item in series]
        add_legend(axis, lines, labels, loc="lower left", title="mAP50 (%)")
        axis.set(xlabel="Recall", ylabel="Precision", title=f"At IoU 0.5, {_describe_protocol(series)}", **limits)
    shown_ids = np.sort(class_ids[np.argsort(-label_counts, kind="stable")[:MAX_NAMED_CLASSES]]).tolist()
    column_count = min(len(shown_ids), 5)
    row_count = math.ceil(len(shown_ids) / column_count)
    size = 2.5 * column_count, 2.4 * row_count
    path = directory / "pr_curves_by_class.png"
    with open_chart(path, size, row_count, column_count, [*names, *texts], for_print=True) as axes:
        axes = np.ravel(axes)
        for axis, class_id in zip(axes, shown_ids, strict=False):
            lines = [
                axis.plot(RECALLS, curve[class_id], linewidth=1.2, **item.style)[0]
                for item, curve in zip(series, curves, strict=True)
            ]
            axis.set(xlabel="Recall", ylabel="Precision", title=texts[class_id], **limits)
        for axis in axes[len(shown_ids) :]:
            axis.remove()
        add_legend(axes[0].figure, lines, names, **LEGEND_BESIDE)


def _plot_histories(path: Path, all_series: Sequence[_Series]) -> None:
    """Plot the scores and the training losses by epoch, with a line for each seed."""
    histories = [[history for run in item.result.entry.runs if (history := run.read_history())] for item in all_series]
    columns = [name for item_histories in histories for history in item_histories for name in history]
    if "epoch" not in columns:
        return
    titles = HISTORY_TITLES | {name: name for name in columns if name.startswith("train/")}
    column_count = math.ceil(len(titles) / 2)
    names = [item.name for item in all_series]
    with open_chart(path, (3.4 * column_count, 5.6), 2, column_count, [*names, *titles], for_print=True) as axes:
        lines = {}
        for axis, (column, title) in zip(axes.flat, titles.items(), strict=False):
            for item, item_histories in zip(all_series, histories, strict=True):
                for history in (history for history in item_histories if {"epoch", column} <= history.keys()):
                    points = np.column_stack([history["epoch"], history[column]])
                    points = points[np.isfinite(points[:, 1])]  # --noval scores only the last epoch
                    (lines[item.name],) = axis.plot(*points.T, marker="o" if len(points) == 1 else "", **item.style)
            axis.set(title=title, xlabel="Epoch")
            axis.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        for axis in axes.ravel()[len(titles) :]:
            axis.remove()
        add_legend(axes[0, 0].figure, list(lines.values()), list(lines), **LEGEND_BESIDE)


def _plot_latencies(path: Path, series: Sequence[_Series]) -> None:
    key = "map50" if series[0].result.compute_mean("map50_95") is None else "map50_95"
    names = [item.name for item in series]
    with open_chart(path, (5.5, 4.4), texts=names, for_print=True) as axis:
        markers = []
        for result, _, style in series:
            marker = MARKERS[LINE_STYLES.index(style["linestyle"])]
            markers += axis.plot(result.cost.milliseconds, result.compute_mean(key), marker, color=style["color"], ms=8)
        runtimes = "; ".join(dict.fromkeys(item.result.cost.runtime for item in series))
        axis.set(xlabel=f"Milliseconds for one image ({runtimes})", ylabel=f"{SCORE_COLUMNS[key]} (%)")
        axis.set_title(_describe_protocol(series))
        axis.set_xlim(0, 1.1 * axis.get_xlim()[1])
        axis.grid(alpha=0.3)
        add_legend(axis.figure, markers, names, **LEGEND_BESIDE)
