"""What a training run writes besides its weights."""

import itertools
import math
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from skyolo.training.image_cache import TrainingImages
from skyolo.training.loader import Batch
from utils.core.console import log
from utils.io.errors import FileLockedError, OverwriteError
from utils.io.files import write_text
from utils.structures.boxes import Boxes
from utils.structures.labels import Labels
from utils.structures.rotated_boxes import RotatedBoxes
from utils.visualization.drawing import Visualizer, make_grid, save_image

METRICS = {
    "metrics/precision": "P",
    "metrics/recall": "R",
    "metrics/mAP_0.5": "mAP50",
    "metrics/mAP_0.5:0.95": "mAP50-95",
}
"""From a column of results.csv to its title in the console."""
MIN_CONSOLE_WIDTH = 10
MAX_DRAWN_IMAGES = 16
MAX_DRAWN_SIZE = 640

History = Sequence[Mapping[str, float]]
"""For each finished epoch, its values by column."""


def list_columns(train_term_names: Sequence[str], val_term_names: Sequence[str]) -> list[str]:
    """Return the columns of results.csv for a loss with these terms, in YOLOv5's order."""
    train_columns = [f"train/{name}" for name in train_term_names]
    val_columns = [f"val/{name}" for name in val_term_names]
    return ["epoch", *train_columns, *METRICS, *val_columns, "x/lr0", "x/lr1", "x/lr2"]


class EpochLogger:
    """Reports a run's history to the console and to results.csv.

    Args:
        run_directory: Where the files go; None on a rank that writes none.
        columns: See `list_columns`.
        epoch_count: The planned number of epochs.
    """

    def __init__(self, run_directory: Path | None, columns: Sequence[str], epoch_count: int) -> None:
        self._epoch_count, self._report_time = epoch_count, time.perf_counter()
        loss_titles = {name: name.removeprefix("train/") for name in columns if name.startswith("train/")}
        self._titles_by_column = loss_titles | METRICS
        self._results_file = ResultsFile(run_directory, columns) if run_directory else None

    def log_start(self, history: History, note: str) -> None:
        """Write the `history` that a resumed run has, and print the table's header with `note` after it."""
        if self._results_file:
            self._results_file.save(history)
        log.info(f"{self._format_line('Epoch', self._titles_by_column, 'seconds')}  ({note})")

    def log_epoch(self, history: History) -> None:
        """Report the last row of `history`, with the seconds since the previous report."""
        previous_time, self._report_time = self._report_time, time.perf_counter()
        epoch = int(history[-1]["epoch"])
        values = {name: value for name, value in history[-1].items() if name != "epoch" and not math.isnan(value)}
        if self._results_file:
            self._results_file.save(history)
        cells = {name: f"{value:.4f}" for name, value in values.items()}
        log.info(
            self._format_line(f"{epoch}/{self._epoch_count - 1}", cells, f"{self._report_time - previous_time:.1f}")
        )

    def log_end(self, history: History) -> None:
        """Make sure that a file holds all of `history`."""
        if self._results_file:
            self._results_file.save_final(history)

    def _format_line(self, first_cell: str, cells_by_column: Mapping[str, str], last_cell: str) -> str:
        middle = "".join(
            cells_by_column.get(column, "-").rjust(max(MIN_CONSOLE_WIDTH, len(title) + 2))
            for column, title in self._titles_by_column.items()
        )
        return first_cell.rjust(MIN_CONSOLE_WIDTH) + middle + last_cell.rjust(MIN_CONSOLE_WIDTH)


class ResultsFile:
    """results.csv, in YOLOv5's layout. A spreadsheet program that holds it open or saves it does not stop the run."""

    def __init__(self, run_directory: Path, columns: Sequence[str]) -> None:
        self.path, self.columns = run_directory / "results.csv", columns
        self._is_stale = False

    def save(self, history: History) -> None:
        """Write every row, so that a later call also writes the rows of a failed one."""
        try:
            write_text(self.path, self._format_rows(history))
            self._is_stale = False
        except (FileLockedError, OverwriteError) as error:
            if not self._is_stale:
                log.warning(f"{error} Training continues.")
            self._is_stale = True

    def save_final(self, history: History) -> None:
        """Like `save`, but if results.csv cannot be replaced, write the first unused name of results2.csv, ..."""
        self.save(history)
        if self._is_stale:
            candidates = (self.path.with_stem(f"results{index}") for index in itertools.count(2))
            path = next(candidate for candidate in candidates if not os.path.lexists(candidate))
            write_text(path, self._format_rows(history))
            log.warning(f"{self.path} is out of date. All epochs are in {path}.")

    def _format_rows(self, history: History) -> str:
        """A value that an epoch lacks, such as a score under --noval, is nan."""
        rows = [self.columns, *([f"{row.get(name, math.nan):.5g}" for name in self.columns] for row in history)]
        return "".join(",".join(f"{cell:>20}" for cell in row) + "\n" for row in rows)


def plot_training_labels(directory: Path, images: TrainingImages, names: tuple[str, ...]) -> None:
    """Save charts of the classes, positions and sizes of the labels of `images` to `directory`."""
    from utils.visualization.charts import plot_labels

    class_ids = np.concatenate([sample.labels.class_ids for sample in images.samples])
    normalized_boxes = Boxes.concatenate(
        [sample.labels.boxes.bounding_boxes.scale(1 / np.array(sample.size)) for sample in images.samples]
    )
    plot_labels(directory, class_ids, normalized_boxes, names)


def draw_batch(path: Path, batch: Batch[torch.Tensor], names: tuple[str, ...]) -> None:
    """Save a grid of the first images of `batch`, with their labels."""
    images = batch.images[:MAX_DRAWN_IMAGES].mul(255).round().byte().permute(0, 2, 3, 1).cpu().numpy()
    targets, visualizer = batch.targets.to(torch.device("cpu")), Visualizer(names, show_scores=False)
    box_class = RotatedBoxes if targets.boxes.shape[2] == RotatedBoxes.column_count else Boxes
    annotated_images = []
    for index, image in enumerate(images):
        mask = targets.mask[index]
        boxes = box_class.from_center_form(targets.boxes[index, mask].numpy())
        labels = Labels.from_boxes(boxes, targets.class_ids[index, mask].numpy())
        annotated_images.append(visualizer.draw_on(image, labels.to_instances()))
    save_image(path, make_grid(annotated_images, min(max(images.shape[1:3]), MAX_DRAWN_SIZE)))
