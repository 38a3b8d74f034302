"""Time the error analysis and `skyolo compare` on simulated runs of the size of DIOR's test split.

python -m benchmarks.comparison
"""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from skyolo.comparison.job import compare_runs
from skyolo.evaluation.analysis import SplitAnalysis
from skyolo.evaluation.record import RECORD_FILE, RunRecord
from utils.datasets.samples import Sample, Split
from utils.io.files import BUNDLED_WEIGHTS
from utils.io.imagery.bands import BandConfig
from utils.metrics.matching import EvaluationData
from utils.metrics.scores import compute_scores
from utils.structures.boxes import Boxes
from utils.structures.instances import Instances
from utils.structures.labels import Labels
from utils.visualization.drawing import save_image

IMAGE_COUNT, IMAGE_SIZE, CLASS_COUNT, RUN_COUNT = 11_738, 800, 20, 10
LOOSE_BOXES_PER_LABEL, BACKGROUND_BOXES = 8, 150  # about what a nano model gives at confidence 0.001


@contextmanager
def print_duration(title: str) -> Iterator[None]:
    start = time.process_time()
    yield
    print(f"{title}: {time.process_time() - start:.2f} CPU s")


def generate_boxes(rng: np.random.Generator, count: int, max_size: float) -> np.ndarray:
    """Return (count, 4) centers and sizes."""
    sizes = np.exp(rng.uniform(2, np.log(max_size), (count, 1)) + rng.normal(0, 0.3, (count, 2)))
    return np.column_stack([rng.uniform(0, IMAGE_SIZE, (count, 2)), sizes])


def generate_labels(rng: np.random.Generator) -> Labels:
    """Most images have a few objects, and some have hundreds of small ones."""
    count = min(int(rng.lognormal(1.25, 1.5)) + 1, 600)
    boxes = Boxes.from_center_form(generate_boxes(rng, count, 400 / count**0.5))
    return Labels.from_boxes(boxes, rng.integers(CLASS_COUNT))


def generate_detections(rng: np.random.Generator, labels: Labels) -> Instances:
    """Return a close, confident box and several loose ones for each label, and some on the background."""
    indices = np.tile(np.arange(len(labels)), 1 + LOOSE_BOXES_PER_LABEL)
    is_close = np.arange(len(indices)) < len(labels)
    values = labels.boxes.to_center_form()[indices]
    noise = rng.normal(size=values.shape) * np.where(is_close, 0.07, 0.3)[:, None]
    values = np.column_stack([values[:, :2] + noise[:, :2] * values[:, 2:], values[:, 2:] * np.exp(noise[:, 2:])])
    boxes = Boxes.from_center_form(np.vstack([values, generate_boxes(rng, BACKGROUND_BOXES, 250)]))
    class_ids = rng.integers(CLASS_COUNT, size=len(boxes))
    is_class_right = np.flatnonzero(rng.random(len(indices)) < 0.9)
    class_ids[is_class_right] = labels.class_ids[indices[is_class_right]]
    return Instances(
        boxes, class_ids, np.r_[rng.beta(3, 1.5, len(labels)), rng.beta(0.3, 12, len(boxes) - len(labels))]
    )


def write_run(directory: Path, samples: list[Sample], detections: list[Instances]) -> None:
    with print_duration("Scoring alone"):
        compute_scores(EvaluationData.from_samples(samples, detections), CLASS_COUNT)
    with print_duration("Scoring with the error analysis"):
        analysis = SplitAnalysis(
            Split("test", samples), detections, [f"c{index}" for index in range(CLASS_COUNT)], "coco"
        )
        metrics = analysis.add_error_analysis(analysis.build_metrics(), 0.25)
    with print_duration(f"Storing {RECORD_FILE}"):
        names = [str(index) for index in range(len(samples))]
        RunRecord.from_scores(analysis.scores, analysis.data, samples, names, BandConfig()).save(
            directory / RECORD_FILE
        )
    replace(metrics, settings={"weights": BUNDLED_WEIGHTS, "imgsz": IMAGE_SIZE}).save(directory / "metrics.json")
    megabytes = (directory / RECORD_FILE).stat().st_size / 1e6
    print(f"{len(analysis.data.detections):,} detections and {metrics.instances:,} labels in {megabytes:.1f} MB")


def main() -> None:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        save_image(root / "blank.jpg", np.zeros((IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8))
        samples = [Sample(root / "blank.jpg", (IMAGE_SIZE,) * 2, generate_labels(rng)) for _ in range(IMAGE_COUNT)]
        runs = [root / f"run{index}" for index in range(RUN_COUNT)]
        for run in runs[:2]:
            write_run(run, samples, [generate_detections(rng, sample.labels) for sample in samples])
        for run in runs[2:]:  # a copy costs as much to compare as a new run
            shutil.copytree(runs[1], run)
        with print_duration(f"Comparing {RUN_COUNT} runs"):
            compare_runs(runs=runs, project=root)


if __name__ == "__main__":
    main()
