"""A comparison's tables."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from skyolo.comparison.costs import ModelCost
from skyolo.comparison.runs import Entry
from skyolo.comparison.tables import Column, Table, build_number_column, build_score_column, format_records, save_tables
from skyolo.evaluation.report import SCORE_COLUMNS, Metrics
from skyolo.flags import format_flag_name
from utils.io.files import write_text
from utils.metrics.bootstrap import CONFIDENCE_LEVEL, RESAMPLE_COUNT, Interval
from utils.metrics.scores import AREA_RANGES

COMPARED_METRICS = ("map50", "map50_95")
MAX_CLASSES_PER_TABLE = 10
NOTED_OPTIONS = ("iou_thres", "augment", "tile", "tile_scale", "gsd")
"""They belong to a method and not to the protocol, so a table shows those that differ."""


@dataclass(frozen=True)
class Result:
    """One entry with its cost, and its differences from the baseline."""

    entry: Entry
    cost: ModelCost
    intervals: dict[str, Interval]
    """In percent, for those of COMPARED_METRICS that have one."""

    def list_scores(self, key: str, class_name: str | None = None) -> list[float]:
        """Return each seed's value of a metric, in percent; none if one is undefined."""
        values = [_get_score(run.metrics, key, class_name) for run in self.entry.runs]
        return [100 * value for value in values if value is not None] if None not in values else []

    def compute_mean(self, key: str, class_name: str | None = None) -> float | None:
        scores = self.list_scores(key, class_name)
        return statistics.mean(scores) if scores else None


def _get_score(metrics: Metrics, key: str, class_name: str | None) -> float | None:
    if key in AREA_RANGES:
        return (metrics.coco or metrics).map_by_size.get(key)
    if key == "coco_map50_95":
        return metrics.coco.map50_95 if metrics.coco else None
    score: float | None = (vars(metrics) if class_name is None else metrics.classes[class_name]).get(key)
    return score


def write_report(directory: Path, results: Sequence[Result]) -> str:
    """Write comparison.csv, .md and .tex to `directory`, with the first result as the baseline. Return the Markdown."""
    metrics = results[0].entry.runs[0].metrics
    class_names = [name for name, values in metrics.classes.items() if values["instances"]]
    write_text(directory / "comparison.csv", _format_csv_report(results, class_names))
    scope = f"{metrics.images:,} images, {metrics.protocol} protocol, {metrics.box_type} boxes"
    names = Column("Model", [result.entry.name for result in results])
    tables = [_build_summary_table(results, names, scope)]
    for start in range(0, len(class_names), MAX_CLASSES_PER_TABLE):
        columns = [
            build_score_column(name, [result.list_scores("map50", name) for result in results], with_spread=False)
            for name in class_names[start : start + MAX_CLASSES_PER_TABLE]
        ]
        tables.append(Table(f"AP50 of each class, in percent ({scope}).", [names, *columns]))
    if len(results) > 1:
        tables.append(_build_difference_table(results, names, scope))
    return save_tables(directory, "comparison", tables)


def _build_summary_table(results: Sequence[Result], names: Column, scope: str) -> Table:
    titles = SCORE_COLUMNS | {"coco_map50_95": "coco mAP50-95"} | {size: f"AP {size}" for size in AREA_RANGES}
    costs = [result.cost for result in results]
    columns = [
        names,
        *_build_option_columns(results),
        build_number_column("Size (px)", [cost.imgsz for cost in costs], "d"),
        *(
            build_score_column(title, [result.list_scores(key) for result in results], key in COMPARED_METRICS)
            for key, title in titles.items()
        ),
        build_number_column(
            "Params (M)", [cost.parameter_count and cost.parameter_count / 1e6 for cost in costs], ".2f"
        ),
        build_number_column("GFLOPs", [cost.gflops for cost in costs], ".1f"),
        build_number_column("File (MB)", [cost.megabytes for cost in costs], ".1f"),
        build_number_column("ms", [cost.milliseconds for cost in costs], ".1f"),
        build_number_column("FPS", [cost.milliseconds and 1000 / cost.milliseconds for cost in costs], ".1f"),
    ]
    caption = f"Scores in percent ({scope}). AP by object size is coco AP50-95."
    if runtimes := dict.fromkeys(cost.runtime for cost in costs if cost.runtime):
        caption += f" Speed is that of the network for one image ({'; '.join(runtimes)})."
    if any(len(result.entry.runs) > 1 for result in results):
        columns.insert(1, Column("Seeds", [str(len(result.entry.runs)) for result in results]))
        caption += " Scores are means over the seeds, ± their standard deviation."
    return Table(caption, columns)


def _build_option_columns(results: Sequence[Result]) -> list[Column]:
    settings = [result.entry.runs[0].metrics.settings for result in results]
    return [
        Column(format_flag_name(name), ["-" if values.get(name) is None else str(values[name]) for values in settings])
        for name in NOTED_OPTIONS
        if len({str(values.get(name)) for values in settings if values}) > 1
    ]


def _compute_difference(result: Result, baseline: Result, key: str) -> float | None:
    mean, baseline_mean = result.compute_mean(key), baseline.compute_mean(key)
    return None if result is baseline or mean is None or baseline_mean is None else mean - baseline_mean


def _build_difference_table(results: Sequence[Result], names: Column, scope: str) -> Table:
    columns = [names]
    for key in COMPARED_METRICS:
        title, intervals = SCORE_COLUMNS[key], [result.intervals.get(key) for result in results]
        differences = [_compute_difference(result, results[0], key) for result in results]
        bounds = [f"{interval.low:+.1f} to {interval.high:+.1f}" if interval else "-" for interval in intervals]
        columns += [
            build_number_column(f"{title} gain", differences, "+.1f"),
            Column(f"{CONFIDENCE_LEVEL:.0%} interval", bounds),
        ]
    caption = f"Differences from the first model, in points ({scope})."
    if any(result.intervals for result in results):
        caption += (
            f" Intervals are by a paired bootstrap over images, with {RESAMPLE_COUNT:,} resamples; they do not include "
            "the variation between training seeds."
        )
    return Table(caption, columns)


def _format_csv_report(results: Sequence[Result], class_names: Sequence[str]) -> str:
    rows = []
    for result in results:
        metrics, cost = result.entry.runs[0].metrics, result.cost
        row: dict[str, object] = {"model": result.entry.name, "seeds": len(result.entry.runs)}
        row |= {"protocol": metrics.protocol, "box_type": metrics.box_type, "images": metrics.images}
        row |= {key: result.compute_mean(key) for key in SCORE_COLUMNS}
        row |= {f"ap_{size}": result.compute_mean(size) for size in AREA_RANGES}
        row |= {"imgsz": cost.imgsz, "parameters": cost.parameter_count, "gflops": cost.gflops}
        row |= {"megabytes": cost.megabytes, "milliseconds": cost.milliseconds, "runtime": cost.runtime}
        for key in COMPARED_METRICS:
            _, low, high = result.intervals.get(key, (None, None, None))
            difference = _compute_difference(result, results[0], key)
            row |= {f"{key}_difference": difference, f"{key}_difference_low": low, f"{key}_difference_high": high}
        for key in COMPARED_METRICS:
            row |= {f"{key.removeprefix('m')} {name}": result.compute_mean(key, name) for name in class_names}
        rows.append(row)
    return format_records(rows)
