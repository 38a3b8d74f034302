"""skyolo check."""

import hashlib
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from models.heads.anchor_fitting import MIN_BEST_POSSIBLE_RECALL, compute_best_possible_recall
from models.spec import load_spec
from skyolo.datasets import load_selected_dataset
from skyolo.jobs import initialize_job, open_run_directory
from skyolo.options.dataset import CheckOptions
from skyolo.options.train import TrainOptions
from skyolo.training.data import build_training_images, choose_band_config, compute_label_sizes
from skyolo.training.hyp import Hyp
from skyolo.training.label_audit import audit_labels
from utils.core.choices import BoxType
from utils.core.console import create_progress_bar, log
from utils.core.errors import SkyoloError, get_first_line
from utils.core.runtime import count_cores, prefetch_map
from utils.core.types import Array
from utils.datasets.config import Dataset
from utils.datasets.crops import cut_crops
from utils.datasets.labels import LabelIssue
from utils.datasets.leakage import separate_splits
from utils.datasets.saved_split import save_split
from utils.datasets.split import Sample, Split, read_split, read_splits
from utils.io.files import write_text
from utils.io.imagery.bands import BandConfig
from utils.io.imagery.readers import ArrayReader
from utils.io.tables import format_console_table, make_printable
from utils.structures.boxes import Boxes
from utils.structures.labels import Labels
from utils.transforms.image import scale_size
from utils.visualization.drawing import Visualizer, make_grid, save_image

MAX_PRINTED_ISSUES = 40
GRID_IMAGE_COUNT, GRID_CELL_SIZE = 16, 512  # of samples.jpg; the size is in pixels
MAX_LARGE_CELL_COUNT = 4  # up to this many images, cells are twice as large
HASH_IMAGE_SIZE = 256  # images are downscaled to this many pixels before they are hashed
SIZE_PERCENTILES = (0, 5, 50, 95, 100)
SMALL_BOX_SIZE = 8  # in network pixels


def check_dataset(**kwargs: Any) -> None:
    """Print a dataset's statistics and issues, and draw samples. Raises SkyoloError if training would refuse it."""
    options = CheckOptions.from_values(kwargs)
    initialize_job(options)
    dataset = load_selected_dataset(options, "check")
    band_config = choose_band_config(dataset, 3, options.bands)
    box_type = cast(BoxType, options.box_type or load_spec(options.cfg).box_type or "horizontal")
    splits = _check_pixels(_read_splits(dataset, band_config, box_type), band_config)
    train, val = splits[:2]
    source_files = (file for split in splits for file in split.source_files)
    with open_run_directory(options, "check", source_files) as output_directory:
        print("\n".join(split.format_summary() for split in splits))
        print(_format_class_table(splits, dataset.names))
        training_error = _report_training_labels(dataset, train, band_config, options)
        save_split(output_directory, [record for split in splits for record in split.records])
        _report_issues(output_directory / "problems.txt", splits)
        drawn_samples = _list_drawn_samples(splits, dataset, options.imgsz)
        _save_sample_grid(output_directory / "samples.jpg", drawn_samples, dataset.names, band_config)
    if any(issue.is_fatal for issue in (*train.issues, *val.issues)):
        raise SkyoloError("Training would refuse this dataset until those errors are fixed.")
    if training_error:
        raise SkyoloError(f"Training would refuse this dataset. {training_error}")


def _read_splits(dataset: Dataset, band_config: BandConfig, box_type: BoxType) -> list[Split]:
    """Return train and val as training would use them; then test, if it is a third split and can be read."""
    splits = list(separate_splits(*read_splits(dataset, ("train", "val"), band_config, box_type=box_type)))
    if all(part.config.test for part in dataset.parts) and not dataset.scores_on_test:
        try:
            splits.append(read_split(dataset, "test", band_config, may_be_unlabeled=True, box_type=box_type))
        except SkyoloError as error:  # training does not need it
            print(f"test: not read. {get_first_line(error)}")
    return splits


def _report_training_labels(
    dataset: Dataset, train: Split, band_config: BandConfig, options: CheckOptions
) -> str | None:
    """Print the labels' sizes at training scale, and count unusable ones. Returns why training would refuse them."""
    if not any(len(sample.labels) for sample in train.samples):
        return "The train split has no labeled object."
    try:
        images = build_training_images(dataset, train, TrainOptions(), options.imgsz, band_config)
        if len(sizes := compute_label_sizes(images)):
            _report_box_sizes(sizes, options.imgsz)
            _report_anchor_fit(sizes, options.cfg)
        audit_labels(train, images, dataset.names, strict=True)
    except SkyoloError as error:  # the rest of the report is still useful
        return str(error)
    return None


def _report_issues(path: Path, splits: list[Split]) -> None:
    issues = sorted((issue for split in splits for issue in split.issues), key=lambda issue: not issue.is_fatal)
    lines = [make_printable(f"{'Error' if issue.is_fatal else 'Note'}: {issue}") for issue in dict.fromkeys(issues)]
    write_text(path, "".join(f"{line}\n" for line in lines))
    print("\n".join([f"{len(lines):,} problem(s).", *lines[:MAX_PRINTED_ISSUES]]))
    log.info(f"Every problem is in {path}")


def _check_pixels(splits: list[Split], band_config: BandConfig) -> list[Split]:
    """Decode every image. Return `splits` without the corrupt ones, and with issues for those and for duplicates."""

    def hash_pixels(sample: Sample) -> str | SkyoloError:
        try:
            with closing(sample.open_image(band_config)) as reader:
                scale_factor = min(HASH_IMAGE_SIZE / max(reader.size), 1)
                pixels = reader.read(reader.full_window, scale_size(reader.size, scale_factor))
        except SkyoloError as error:
            return error
        return hashlib.sha256(pixels.tobytes()).hexdigest()

    checked_splits = []
    first_occurrences: dict[str, tuple[str, Path]] = {}  # the split's name and the image, by hash
    for split in splits:
        results = prefetch_map(hash_pixels, split.samples, count_cores())
        progress = create_progress_bar(results, total=len(split.samples), desc="Decoding")
        samples, issues = [], list(split.issues)
        for sample, result in zip(split.samples, progress, strict=True):
            if isinstance(result, SkyoloError):
                issues.append(LabelIssue.from_error(sample.path, result))
                continue
            samples.append(sample)
            first_split_name, first_path = first_occurrences.setdefault(result, (split.name, sample.path))
            if first_split_name != split.name and not split.is_training_data:
                message = f"it is also in {first_split_name}."
                issues.append(LabelIssue(sample.path, f"the same as {first_path}", message, is_fatal=False))
        checked_splits.append(replace(split, samples=samples, issues=issues))
    return checked_splits


def _format_class_table(splits: list[Split], names: tuple[str, ...]) -> str:
    columns = []
    for split in splits:
        labels = Labels.concatenate([sample.labels for sample in split.samples])
        class_counts = np.bincount(labels.class_ids, minlength=len(names)).tolist()
        columns.append([*class_counts, len(labels), int(labels.is_difficult.sum())])
    rows = zip([*names, "all", "of which difficult"], *columns, strict=True)
    return format_console_table(["Class", *(split.name for split in splits)], rows)


def _report_box_sizes(sizes: Array, imgsz: int) -> None:
    """Print the distribution of (n, 2) widths and heights in network pixels, by their geometric means."""
    mean_sizes = np.sqrt(sizes.prod(1))
    percentiles = ", ".join(f"{percent}%: {np.percentile(mean_sizes, percent):.0f}" for percent in SIZE_PERCENTILES)
    small_fraction = (mean_sizes < SMALL_BOX_SIZE).mean()
    print(
        f"Box sizes in pixels at --imgsz {imgsz}, by percentile: {percentiles}. "
        f"Under {SMALL_BOX_SIZE}: {small_fraction:.1%}"
    )


def _report_anchor_fit(sizes: Array, cfg: str) -> None:
    """Print the best possible recall of the model's anchors on (n, 2) `sizes`, if its YAML lists anchors."""
    anchors = load_spec(cfg).anchors
    if not isinstance(anchors, list):  # an anchor-free model, or only a count, for which training fits the sizes
        return
    recall = compute_best_possible_recall(sizes, np.reshape(anchors, (-1, 2)), Hyp().anchor_t)
    action = "keeps them" if recall > MIN_BEST_POSSIBLE_RECALL else "will fit new ones"
    print(f"The anchors of {cfg} cover {recall:.1%} of the labels, so training {action}.")


def _save_sample_grid(path: Path, samples: list[Sample], names: tuple[str, ...], band_config: BandConfig) -> None:
    """Save a grid of evenly spaced `samples`, with their labels drawn: rotated, where they have outlines."""
    if not samples:
        return
    cell_size = GRID_CELL_SIZE if len(samples) > MAX_LARGE_CELL_COUNT else 2 * GRID_CELL_SIZE
    visualizer, cells = Visualizer(names, show_scores=False), []
    for index in np.linspace(0, len(samples) - 1, min(len(samples), GRID_IMAGE_COUNT)).astype(int):
        sample, labels = samples[index], samples[index].labels
        if labels.has_outline.any() and isinstance(labels.boxes, Boxes):
            labels = labels.to_oriented()
        size = scale_size(sample.size, cell_size / max(sample.size))
        with closing(sample.open_image(band_config)) as reader:
            pixels = sample.mask_pixels(reader.read(reader.full_window, size))
        cell_reader = ArrayReader(pixels, BandConfig(band_config.channels), sample.path)
        cell_labels = labels.scale(np.divide(size, sample.size))
        cells.append(visualizer.draw_instances(cell_reader, cell_labels.to_instances(), cell_size))
    save_image(path, make_grid(cells, cell_size))
    log.info(f"Labeled samples are in {path}")


def _list_drawn_samples(splits: list[Split], dataset: Dataset, imgsz: int) -> list[Sample]:
    """Return the labeled splits' samples. A map sheet is too large for a cell, so it gives crops of `imgsz` pixels."""
    samples = []
    for sample in (sample for split in splits if split.is_labeled for sample in split.samples):
        is_map_sheet = dataset.parts[sample.dataset_index].is_gis and not sample.window
        samples += cut_crops(sample, imgsz) if is_map_sheet else [sample]
    return samples
