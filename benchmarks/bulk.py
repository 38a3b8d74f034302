"""Contenders that need no network: reading labels, scoring and joining windows."""

import pickle
import time
from pathlib import Path
from typing import Any

import numpy as np

from tests.oracles import compute_pycocotools_scores, generate_lattice_detections
from utils.datasets.config import load_dataset
from utils.datasets.formats import FORMATS
from utils.datasets.labels import LabelCleaner
from utils.datasets.split import read_split
from utils.io.imagery.bands import BandConfig
from utils.io.imagery.readers import ImageReader
from utils.io.listing import list_files
from utils.metrics.matching import EvaluationData
from utils.metrics.scores import compute_scores
from utils.ops.tile_grid import plan_grid
from utils.ops.tile_merge import filter_to_core, merge_tiles
from utils.structures.boxes import Boxes
from utils.structures.instances import Instances
from utils.structures.labels import Labels

DETECTIONS = 1_000_000


def time_dior_labels(root: str) -> dict[str, Any]:
    """Every label file, without the images. Leaves the test split's labels for `scoring`."""
    start, dataset, image = time.perf_counter(), load_dataset("DIOR.yaml", root), ImageReader("")
    reader, cleaner, image.size = FORMATS["voc"](dataset.config), LabelCleaner(dataset.config), (800, 800)
    files = list_files(dataset.resolve_path("Annotations/Horizontal Bounding Boxes"), (".xml",))
    read = {file.stem: cleaner.clean_annotations(reader.read(file, image) or (), file, image.size) for file in files}
    seconds = time.perf_counter() - start
    test = [read[stem][0] for stem in dataset.resolve_path("ImageSets/Main/test.txt").read_text().split()]
    Path("dior-test.pickle").write_bytes(pickle.dumps(test))
    kept = sum(len(labels) for labels, _ in read.values())
    dropped = sum("dropped" in issue.message for _, issues in read.values() for issue in issues)
    return {"seconds": seconds, "note": f"{len(files):,} files, {kept:,} objects, {dropped} faulty"}


def _generate_detections(labels: list[Labels]) -> list[Instances]:
    rng = np.random.default_rng(0)
    counts = rng.multinomial(
        DETECTIONS, np.array([len(image_labels) for image_labels in labels]) / sum(map(len, labels))
    )
    detections = []
    for image_labels, count in zip(labels, counts, strict=True):
        chosen = image_labels[rng.integers(max(len(image_labels), 1), size=count)]
        boxes = Boxes(chosen.boxes.array + rng.normal(0, 0.08, (count, 4)) * np.tile(chosen.boxes.sizes, 2))
        detections.append(Instances(boxes, chosen.class_ids, rng.random(count)))
    return detections


def time_scoring(oracle: bool) -> dict[str, Any]:
    labels = pickle.loads(Path("dior-test.pickle").read_bytes())
    detections, start = _generate_detections(labels), time.perf_counter()
    if oracle:
        figures = compute_pycocotools_scores(labels, detections, 20)
    else:
        scores = compute_scores(EvaluationData.from_images(labels, detections), 20)
        figures = [scores.map50_95 or 0, scores.map50 or 0, *(value or 0 for value in scores.by_size.values())]
    return {"seconds": time.perf_counter() - start, "note": " ".join(f"{figure:.6f}" for figure in figures)}


def time_tile_merge(size: int) -> dict[str, Any]:
    """Merge a lattice of objects in a square scene of `size` pixels, as each tile would report it."""
    grid = plan_grid((size, size), (1280, 1280), 128, stride=32)
    detections_by_tile, object_count = generate_lattice_detections(grid)
    start = time.perf_counter()
    in_cores = {index: filter_to_core(detections, grid, index, 1) for index, detections in detections_by_tile.items()}
    merged = merge_tiles(in_cores, grid, 1, 0.45)
    return {"seconds": time.perf_counter() - start, "note": f"{len(merged):,} of {object_count:,} objects"}


def time_dataset(images: int, labels: int, classes: int) -> dict[str, Any]:
    """Reading and scoring a generated split with that many labels in each image."""
    from utils.io.result_files import format_yolo_rows
    from utils.transforms.image import create_canvas
    from utils.visualization.drawing import save_image

    root, rng = Path(f"bulk-{images}-{labels}-{classes}").absolute(), np.random.default_rng(0)
    if not root.exists():
        save_image(root / "blank.png", create_canvas((4000, 4000), 1)[..., [0, 0, 0]])
        (root / "images").mkdir()
        for number in range(images):
            corners = rng.uniform(0, 3950, (labels, 2))
            objects = Labels.from_boxes(
                Boxes.from_extents(corners, corners + 40), rng.integers(classes, size=labels)
            ).to_instances()
            (root / "images" / f"{number}.png").symlink_to(root / "blank.png")
            (root / "images" / f"{number}.txt").write_text(format_yolo_rows(objects, (4000, 4000), False))
        (root / "d.yaml").write_text(f"val: images\nnames: {[f'c{number}' for number in range(classes)]}")
    start = time.perf_counter()
    truth = [sample.labels for sample in read_split(load_dataset(root / "d.yaml"), "val", BandConfig()).samples]
    scores = compute_scores(
        EvaluationData.from_images(truth, [image_labels.to_instances() for image_labels in truth]), classes
    )
    return {"seconds": time.perf_counter() - start, "note": f"AP50 {scores.map50:.2f}"}
