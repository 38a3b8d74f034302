"""The same images side by side: a column for each image, and a row for the labels and for each entry."""

import textwrap
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from models.checkpoints.checkpoint import load_checkpoint
from models.checkpoints.releases import find_weights
from skyolo.comparison.runs import Entry, ScoredRun
from skyolo.evaluation.record import RunRecord, ScoredImage
from skyolo.inference.backends import is_export, load_backend
from skyolo.inference.detection.heatmaps import ActivationMapper, draw_heatmap
from skyolo.inference.pipeline import Pipeline
from skyolo.inference.tiling import Source
from skyolo.options.inference import InferenceOptions
from utils.core.console import log
from utils.core.devices import select_device
from utils.core.errors import SkyoloError
from utils.core.types import Array, Size
from utils.structures.instances import Instances
from utils.transforms.image import scale_size
from utils.visualization.charts import open_chart
from utils.visualization.drawing import Visualizer
from utils.visualization.fonts import get_drawable_names, get_drawable_run_names

CELL_PIXELS, CELL_INCHES = 512, 2.6
MAX_LINE_LENGTH = 24  # characters of a row's name
SCALE_OPTIONS = ("tile", "tile_scale", "gsd")


def save_sample_grid(path: Path, entries: Sequence[Entry], images: Sequence[ScoredImage]) -> None:
    """Draw the confident detections of each entry's first run, if that stored them."""
    if not images:
        return
    try:
        pixels_by_image, label_row = _draw_labels(entries, images)
    except SkyoloError as error:  # the runs may have been copied from another machine
        log.warning(f"The images are not shown side by side: {error}")
        return
    visualizer, rows = Visualizer(tuple(entries[0].runs[0].metrics.classes)), [("Labels", label_row)]
    for entry, name in zip(entries, get_drawable_run_names(entry.name for entry in entries), strict=True):
        if record := entry.runs[0].record:
            cells = [
                visualizer.draw_on(pixels, _scale_to_cell(record.select_detections(image.name), image))
                for image, pixels in zip(images, pixels_by_image, strict=True)
            ]
            rows.append((name, cells))
    _save_grid(path, images, rows)


def save_heatmap_grid(path: Path, entries: Sequence[Entry], images: Sequence[ScoredImage], device: str) -> None:
    """Run the checkpoint of each entry's first run, and draw its class activation maps."""
    rows = [("Labels", _draw_labels(entries, images)[1])]
    for entry, name in zip(entries, get_drawable_run_names(entry.name for entry in entries), strict=True):
        rows.append((name, _draw_heatmaps(entry.runs[0], images, device)))
    _save_grid(path, images, rows)


def _get_cell_size(image: ScoredImage) -> Size:
    return scale_size(image.size, CELL_PIXELS / max(image.size))


def _scale_to_cell(objects: Instances, image: ScoredImage) -> Instances:
    return objects.with_boxes(objects.boxes.scale(CELL_PIXELS / max(image.size)))


def _draw_labels(entries: Sequence[Entry], images: Sequence[ScoredImage]) -> tuple[list[Array], list[Array]]:
    """Return each image's pixels at the size of a cell: plain, and with its labels."""
    record: RunRecord = next(run.record for entry in entries for run in entry.runs if run.record)
    visualizer = Visualizer(tuple(entries[0].runs[0].metrics.classes), show_scores=False)
    plain_cells, labeled_cells = [], []
    for image in images:
        with closing(image.open_image(record.band_config)) as reader:
            pixels = reader.read(reader.full_window, _get_cell_size(image))
        plain_cells.append(pixels)
        labeled_cells.append(visualizer.draw_on(pixels, _scale_to_cell(record.select_labels(image.name), image)))
    return plain_cells, labeled_cells


def _draw_heatmaps(run: ScoredRun, images: Sequence[ScoredImage], device: str) -> list[Array]:
    """Return the maps that detect.py --heatmap draws at the run's size and tiling."""
    weights, settings = find_weights(run.require_weights()), run.metrics.settings
    if is_export(weights):
        raise SkyoloError(f"--heatmap needs gradients, which the export {weights} does not give. Score its checkpoint.")
    values = {name: settings.get(name) for name in ("imgsz", *SCALE_OPTIONS)}
    values |= {"weights": weights, "device": device, "bands": run.record and run.record.band_config.bands}
    options = InferenceOptions.from_values(values)
    pipeline = Pipeline(load_backend(options), options)
    network = load_checkpoint(weights).build_model().to(select_device(device))
    mapper, cells = ActivationMapper(network, None, None, pipeline.postprocessor.confidence), []
    for image in images:
        with closing(image.open_image(pipeline.band_config)) as reader:
            (result,) = pipeline.run_sources([Source(image.name, reader)])
            if result.error:
                raise result.error
            cells.append(draw_heatmap(mapper, pipeline.planner, result.plan, result.detections, _get_cell_size(image)))
    return cells


def _save_grid(path: Path, images: Sequence[ScoredImage], rows: Sequence[tuple[str, Sequence[Array]]]) -> None:
    """Save `rows`, each a name and an RGB cell for each of `images`."""
    titles = get_drawable_names(tuple(image.name for image in images), "image", 1)
    aspect_ratios = np.clip([image.size[0] / image.size[1] for image in images], 0.5, 2)
    size = CELL_INCHES * len(images), CELL_INCHES / aspect_ratios.mean() * len(rows)
    with open_chart(path, size, len(rows), len(images), [*titles, *(name for name, _ in rows)], for_print=True) as axes:
        axes = np.reshape(axes, (len(rows), len(images)))
        axes[0, 0].get_gridspec().set_width_ratios(aspect_ratios)
        for row_axes, (name, cells) in zip(axes, rows, strict=True):
            for axis, cell in zip(row_axes, cells, strict=True):
                axis.imshow(cell)
                axis.set(xticks=[], yticks=[], frame_on=False)
            row_axes[0].set_ylabel(textwrap.fill(name, MAX_LINE_LENGTH), fontsize=9)
        for axis, title in zip(axes[0], titles, strict=True):
            axis.set_title(title, fontsize=9)
