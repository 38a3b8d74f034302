"""An ablation study's tables and plot."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np

from skyolo.comparison.costs import ModelCost
from skyolo.comparison.tables import (
    MISSING_CELL,
    Column,
    Table,
    build_number_column,
    build_score_column,
    format_records,
    save_tables,
)
from skyolo.evaluation.report import Metrics
from utils.io.files import write_text
from utils.io.latex import CHECK_MARK
from utils.visualization.charts import open_chart
from utils.visualization.fonts import get_drawable_run_names

SIGNIFICANCE_LEVEL = 0.05
METRIC_TITLES = {"map50": "AP50", "map50_95": "AP50-95"}
CSV_SUMMARY_COLUMNS = ("mean", "sd", "difference", "exceeds_noise")  # one for each field of _Summary
VERDICTS = {True: "yes", False: "no", None: "unknown"}


class SeedResult(NamedTuple):
    """One training run."""

    seed: int
    metrics: Metrics
    """By the study's protocol."""
    coco_metrics: Metrics
    seconds: float | None
    """Its wall time, if that was recorded."""


@dataclass(frozen=True)
class VariantResult:
    """One variant's modules, its runs and the cost of its model."""

    name: str
    modules: list[str]
    runs: list[SeedResult]
    cost: ModelCost

    def list_scores(self, key: str, by_coco: bool = False) -> list[float]:
        """Return each seed's value of a field of `Metrics`, in percent; none if the protocol does not define it."""
        values = [getattr(run.coco_metrics if by_coco else run.metrics, key) for run in self.runs]
        return [100 * value for value in values if value is not None]

    @property
    def mean_seconds(self) -> float | None:
        seconds = [run.seconds for run in self.runs if run.seconds is not None]
        return statistics.mean(seconds) if seconds else None


class _Summary(NamedTuple):
    """One metric of one variant, in percent."""

    mean: float
    standard_deviation: float
    """NaN for one seed."""
    difference: float
    """From the baseline's mean."""
    verdict: str
    """Whether the difference is significant; empty for the baseline itself."""


def is_significant(scores: list[float], baseline_scores: list[float]) -> bool | None:
    """Return whether the means differ by Welch's two-sided t-test, or None if either has too few seeds to tell."""
    from scipy import stats  # slow to import

    samples = scores, baseline_scores
    if min(map(len, samples)) < 2:
        return None
    first, second = ((statistics.mean(sample), statistics.stdev(sample), len(sample)) for sample in samples)
    # With no variance, the p-value is 0 for different means and NaN for equal ones.
    return bool(stats.ttest_ind_from_stats(*first, *second, equal_var=False).pvalue < SIGNIFICANCE_LEVEL)


def write_report(directory: Path, results: Sequence[VariantResult]) -> str:
    """Write the tables and the plot to `directory`, with the first result as the baseline. Return the Markdown."""
    keys = [key for key in METRIC_TITLES if all(result.list_scores(key) for result in results)]
    write_text(directory / "ablation.csv", _format_variants_csv(results, keys))
    write_text(directory / "runs.csv", _format_runs_csv(results))
    markdown = save_tables(directory, "ablation", [_build_table(results, keys)])
    _plot_results(directory / "ablation.png", results, keys)
    return markdown


def _summarize_metric(result: VariantResult, baseline: VariantResult, key: str, by_coco: bool = False) -> _Summary:
    scores, baseline_scores = result.list_scores(key, by_coco), baseline.list_scores(key, by_coco)
    return _Summary(
        mean=statistics.mean(scores),
        standard_deviation=statistics.stdev(scores) if len(scores) > 1 else math.nan,
        difference=statistics.mean(scores) - statistics.mean(baseline_scores),
        verdict="" if result is baseline else VERDICTS[is_significant(scores, baseline_scores)],
    )


def _format_variants_csv(results: Sequence[VariantResult], keys: Sequence[str]) -> str:
    """Return a row for each variant, with the scores by coco, and then those by the study's protocol."""
    rows = []
    for result in results:
        cost, metrics = result.cost, result.runs[0].metrics
        row: dict[str, object] = {"variant": result.name, "seeds": len(result.runs)}
        row |= {"parameters": cost.parameter_count, "gflops": cost.gflops, "milliseconds": cost.milliseconds}
        for protocol, protocol_keys in {"coco": list(METRIC_TITLES), metrics.protocol: keys}.items():
            for key in protocol_keys:
                names = [f"{protocol}_{key.removeprefix('m')}_{column}" for column in CSV_SUMMARY_COLUMNS]
                row |= zip(names, _summarize_metric(result, results[0], key, protocol == "coco"), strict=True)
        row |= {"protocol": metrics.protocol, "box_type": metrics.box_type}
        rows.append(row | {"seconds": result.mean_seconds, "modules": " + ".join(result.modules)})
    return format_records(rows)


def _format_runs_csv(results: Sequence[VariantResult]) -> str:
    rows = []
    for result in results:
        for seed, metrics, _, seconds in result.runs:
            row = {"variant": result.name, "seed": seed, "protocol": metrics.protocol, "box_type": metrics.box_type}
            scores = {key: getattr(metrics, key) for key in ("precision", "recall", *METRIC_TITLES)}
            rows.append(row | {key: score and 100 * score for key, score in scores.items()} | {"seconds": seconds})
    return format_records(rows)


def _build_table(results: Sequence[VariantResult], keys: Sequence[str]) -> Table:
    columns = [Column("Variant", [result.name for result in results])]
    for module in dict.fromkeys(module for result in results for module in result.modules):
        columns.append(Column(module, [CHECK_MARK if module in result.modules else "" for result in results]))
    for key, title in (("precision", "P"), ("recall", "R")):
        columns.append(build_score_column(title, [result.list_scores(key) for result in results], with_spread=False))
    for key in keys:
        summaries = [_summarize_metric(result, results[0], key) for result in results]
        gains = [f"{summary.difference:+.1f} ({summary.verdict})" if summary.verdict else "" for summary in summaries]
        columns.append(build_score_column(METRIC_TITLES[key], [result.list_scores(key) for result in results]))
        columns.append(Column("Gain (beyond noise?)", gains))
    costs, seconds = [result.cost for result in results], [result.mean_seconds for result in results]
    columns += [
        build_number_column("Parameters", [cost.parameter_count for cost in costs], ","),
        build_number_column("GFLOPs", [cost.gflops for cost in costs], ".2f"),
        build_number_column("ms", [cost.milliseconds for cost in costs], ".1f"),
        Column("Time", [MISSING_CELL if value is None else str(timedelta(seconds=round(value))) for value in seconds]),
    ]
    caption = (
        f"Scores in percent ({_describe_protocol(results)}): mean ± standard deviation over {len(results[0].runs)} "
        f"seed(s), with noise by Welch's t-test at {SIGNIFICANCE_LEVEL:.0%}. Latency is the network's for one image "
        f"({costs[0].runtime}); time is the mean of the training runs."
    )
    return Table(caption, columns)


def _describe_protocol(results: Sequence[VariantResult]) -> str:
    box_types = " and ".join(dict.fromkeys(result.runs[0].metrics.box_type for result in results))
    return f"{results[0].runs[0].metrics.protocol} protocol, {box_types} boxes"


def _plot_results(path: Path, results: Sequence[VariantResult], keys: Sequence[str]) -> None:
    names = get_drawable_run_names(result.name for result in results)
    tick_labels = [f"{name} ({result.cost.milliseconds:.1f} ms)" for name, result in zip(names, results, strict=True)]
    with open_chart(path, (11, 1.5 + 0.4 * len(results)), 1, len(keys), tick_labels, for_print=True) as axes:
        for index, (axis, key) in enumerate(zip(np.ravel(axes), keys, strict=True)):
            axis.axvline(statistics.mean(results[0].list_scores(key)), color="gray", linestyle=":")
            for row, result in enumerate(results):
                scores = result.list_scores(key)
                axis.plot(scores, [row] * len(scores), "o", color="C0", alpha=0.6)
                axis.plot(statistics.mean(scores), row, "|", color="black", markersize=16)
            axis.set_yticks(range(len(results)), [""] * len(results) if index else tick_labels)
            axis.set(xlabel=f"{METRIC_TITLES[key]} of each seed, and their mean", ylim=(len(results) - 0.5, -0.5))
            axis.set_title(_describe_protocol(results), fontsize=10)
