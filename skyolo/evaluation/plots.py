"""val.py's charts and sample images. Matplotlib is slow to import, so each function that needs it imports it."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from skyolo.evaluation.report import Metrics
from utils.datasets.samples import Sample
from utils.io.files import write_text
from utils.io.imagery.bands import BandConfig
from utils.io.tables import format_csv
from utils.metrics.matching import EvaluationData
from utils.metrics.scores import REPORTED_CONFIDENCE, Scores, compute_confusion_pairs
from utils.structures.instances import Instances
from utils.visualization.drawing import Visualizer, make_grid, save_image

GRID_COUNT, IMAGES_PER_GRID, GRID_CELL_SIZE = 3, 9, 480


def plot_scores(directory: Path, scores: Scores, data: EvaluationData, class_names: tuple[str, ...]) -> None:
    """Write the precision, recall and F1 curves and the confusion matrix to `directory`."""
    from utils.visualization.charts import plot_confusion, plot_curves

    plot_curves(directory, scores, class_names)
    plot_confusion(directory / "confusion_matrix.png", compute_confusion_pairs(data, len(class_names)), class_names)


def draw_samples(
    directory: Path,
    samples: Sequence[Sample],
    detections: Sequence[Instances],
    class_names: tuple[str, ...],
    band_config: BandConfig,
) -> None:
    """Write grids of evenly spaced `samples` to `directory`, with their labels and with their `detections`."""
    max_image_count = GRID_COUNT * IMAGES_PER_GRID
    sample_indices = range(0, len(samples), max(len(samples) // max_image_count, 1))[:max_image_count]
    label_visualizer, visualizer = Visualizer(class_names, show_scores=False), Visualizer(class_names)
    for grid_index, start in enumerate(range(0, len(sample_indices), IMAGES_PER_GRID)):
        label_images, detection_images = [], []
        for index in sample_indices[start : start + IMAGES_PER_GRID]:
            labels = samples[index].labels.to_instances()
            confident_detections = detections[index][detections[index].scores > REPORTED_CONFIDENCE]
            with closing(samples[index].open_image(band_config)) as reader:
                label_images.append(label_visualizer.draw_instances(reader, labels, GRID_CELL_SIZE))
                detection_images.append(visualizer.draw_instances(reader, confident_detections, GRID_CELL_SIZE))
        save_image(directory / f"val_batch{grid_index}_labels.jpg", make_grid(label_images, GRID_CELL_SIZE))
        save_image(directory / f"val_batch{grid_index}_pred.jpg", make_grid(detection_images, GRID_CELL_SIZE))


def write_size_study(directory: Path, metrics_by_size: Mapping[int, Metrics], protocol: str) -> None:
    """Write study.csv and study.png, the score and the time at each image size, to `directory`."""
    from utils.visualization.charts import open_chart

    rows: list[tuple[object, ...]] = [("imgsz", "protocol", "map50", "map50_95", "milliseconds")]
    points = {}
    for size, metrics in metrics_by_size.items():
        rows.append((size, protocol, metrics.map50, metrics.map50_95, metrics.milliseconds["total"]))
        points[size] = metrics.milliseconds["total"], metrics.map50
    write_text(directory / "study.csv", format_csv(rows))
    with open_chart(directory / "study.png", (7, 5)) as axis:
        axis.plot(*zip(*points.values(), strict=True), marker="o")
        for size, point in points.items():
            axis.annotate(f" {size}", point)
        axis.set(xlabel="Milliseconds an image", ylabel=f"mAP50 ({protocol})")
