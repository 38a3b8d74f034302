"""skyolo compare: the tables and figures of several scored runs."""

import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from skyolo.comparison.charts import save_charts
from skyolo.comparison.consistency import check_comparable
from skyolo.comparison.costs import ModelCost, measure_cost
from skyolo.comparison.image_grids import save_heatmap_grid, save_sample_grid
from skyolo.comparison.report import COMPARED_METRICS, Result, write_report
from skyolo.comparison.runs import Entry, load_entries
from skyolo.evaluation.record import RunRecord, ScoredImage
from skyolo.jobs import initialize_job, open_run_directory
from skyolo.options.compare import CompareOptions
from utils.core.console import create_progress_bar, log, print_result
from utils.core.devices import select_device
from utils.core.errors import SkyoloError, format_list, suggest_choice
from utils.core.runtime import count_cores
from utils.core.types import Array
from utils.metrics.bootstrap import Interval, compute_interval, compute_resampled_maps, draw_image_weights

MIN_BOOTSTRAP_IMAGES = 20  # resampling fewer gives intervals that are far too narrow
DEFAULT_IMAGE_COUNT = 4
MAX_THREAD_COUNT = 4  # each holds two copies of the resamples' weights


def compare_runs(**kwargs: Any) -> Path:
    """Takes skyolo compare's flags as keywords, and `runs`, the directories. Returns the output directory."""
    options = CompareOptions.from_values(kwargs)
    initialize_job(options)
    select_device(options.device)  # a bad device is an error, and not a reason for a missing cost
    entries = load_entries(options.runs, options.names)
    runs = [run for entry in entries for run in entry.runs]
    check_comparable(runs)
    images = _choose_images(next((run.record for run in runs if run.record), None), options)
    if unrecorded := [run.directory for run in runs if not run.record]:
        log.warning(
            f"{format_list(unrecorded)}: scored by a release that stored no matches, so there is no interval, "
            "precision-recall curve or image, and only counts show that the data is the same. val.py scores it anew."
        )
    with open_run_directory(options, "compare", [run.directory / "metrics.json" for run in runs]) as directory:
        costs = [_measure_entry(entry, options) for entry in entries]
        results = [Result(*values) for values in zip(entries, costs, _compute_intervals(entries), strict=True)]
        print_result(write_report(directory, results))
        if not options.noplots:
            save_charts(directory, results)
            save_sample_grid(directory / "samples.png", entries, images)
        if options.heatmap:
            save_heatmap_grid(directory / "heatmaps.png", entries, images, options.device)
    log.info(f"Results are in {directory}")
    return directory


def _choose_images(record: RunRecord | None, options: CompareOptions) -> list[ScoredImage]:
    """Return the images of --images, or else evenly spaced ones that have labels."""
    if record is None:
        if options.images or options.heatmap:
            raise SkyoloError("--images and --heatmap need a run that lists its images. Score the weights with val.py.")
        return []
    if not options.images:
        images = sorted(record.images[index] for index in np.unique(record.outcomes.label_image_indices))
        count = min(DEFAULT_IMAGE_COUNT, len(images))
        return [images[(2 * index + 1) * len(images) // (2 * count)] for index in range(count)]
    images_by_name = {image.name: image for image in record.images}
    names = [name if name in images_by_name else Path(name).stem for name in options.images]
    for name in names:
        if name not in images_by_name:
            raise SkyoloError(f"--images: the runs did not score '{name}'. {suggest_choice(name, images_by_name)}")
    return [images_by_name[name] for name in names]


def _measure_entry(entry: Entry, options: CompareOptions) -> ModelCost:
    """Measure the weights that the entry's first run scored. If they are gone or have changed, the cost is unknown."""
    imgsz = entry.runs[0].metrics.settings.get("imgsz")
    try:
        return measure_cost(entry.runs[0].require_weights(), imgsz, options.device, options.precision)
    except SkyoloError as error:
        log.warning(f"{entry.name} has no size or speed: {error}")
        return ModelCost(imgsz=imgsz)


def _compute_intervals(entries: Sequence[Entry]) -> list[dict[str, Interval]]:
    """Return each entry's intervals, in percent, for its differences from the first entry."""
    intervals: list[dict[str, Interval]] = [{} for _ in entries]
    image_count = entries[0].runs[0].metrics.images
    indices = [index for index, entry in enumerate(entries) if all(run.record for run in entry.runs)]
    if len(indices) < 2 or indices[0] != 0:
        return intervals
    if image_count < MIN_BOOTSTRAP_IMAGES:
        log.warning(f"An interval needs {MIN_BOOTSTRAP_IMAGES} images or more, and the runs scored {image_count}.")
        return intervals
    weights = draw_image_weights(image_count)
    executor = ThreadPoolExecutor(min(count_cores(), MAX_THREAD_COUNT))  # NumPy and SciPy release the GIL
    try:
        results = executor.map(lambda index: _resample_scores(entries[index], weights), indices)
        baseline_scores, *other_scores = create_progress_bar(results, total=len(indices), desc="Resampling", unit="run")
    finally:
        executor.shutdown(cancel_futures=True)  # Ctrl-C does not wait for the remaining runs
    for index, scores in zip(indices[1:], other_scores, strict=True):
        for key, (mean, resampled) in scores.items():
            baseline_mean, baseline_resampled = baseline_scores[key]
            intervals[index][key] = compute_interval(mean - baseline_mean, resampled, baseline_resampled)
    return intervals


def _resample_scores(entry: Entry, weights: Array) -> dict[str, tuple[float, Array]]:
    """Return each compared metric's mean over the entry's seeds, in percent: as scored, and for each resample."""
    metrics = entry.runs[0].metrics
    # Rows of `weights` are images in order of name, which pairs runs that listed them in different orders.
    maps = [
        compute_resampled_maps(run.record.outcomes, weights[run.record.rank_images()], metrics.protocol)
        for run in entry.runs
        if run.record
    ]
    mean_maps = 100 * np.mean(maps, 0)
    return {
        key: (100 * statistics.mean(getattr(run.metrics, key) for run in entry.runs), resampled)
        for key, resampled in zip(COMPARED_METRICS, (mean_maps[0], mean_maps.mean(0)), strict=True)
        if getattr(metrics, key) is not None
    }
