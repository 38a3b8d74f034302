"""Large GeoTIFFs with known answers, pasted together from a labeled split."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from utils.core.types import Array
from utils.datasets.split import Sample
from utils.io.imagery.bands import BandConfig
from utils.io.imagery.readers import open_image
from utils.metrics.matching import EvaluationData
from utils.metrics.scores import compute_scores
from utils.structures.instances import Instances
from utils.structures.labels import Labels
from utils.transforms.image import create_canvas, paste_image, scale_size

MARGIN = 150  # keeps window grids from lining up with the cells


def make_scene(path: Path, samples: Sequence[Sample], cell: int, columns: int, rows: int, side: int = 0) -> Path:
    """With `side`, the cells fill one corner of a sparse square. Returns the file of true boxes."""
    import rasterio

    width, height = side or columns * cell + MARGIN, side or rows * cell + MARGIN
    georeference = {"crs": "EPSG:32633", "transform": rasterio.Affine(0.5, 0, 500_000, 0, -0.5, 5_000_000)}
    tiles: dict[Path, Array] = {}
    truth = []
    with rasterio.open(
        path,
        "w",
        "GTiff",
        width,
        height,
        3,
        dtype="uint8",
        tiled=True,
        sparse_ok=bool(side),
        bigtiff="yes" if side else "if_safer",
        **georeference,
    ) as scene:
        for (row, column), sample in zip(itertools.product(range(rows), range(columns)), itertools.cycle(samples)):
            size = scale_size(sample.size, cell / max(sample.size))
            if sample.path not in tiles:
                reader, tiles[sample.path] = open_image(sample.path, BandConfig()), create_canvas((cell, cell), 3)
                paste_image(tiles[sample.path], reader.read(reader.full_window, size, always_average=True), 0, 0)
            left, top = MARGIN + column * cell, MARGIN + row * cell
            scene.write(tiles[sample.path].transpose(2, 0, 1), window=((top, top + cell), (left, left + cell)))
            truth.append(sample.labels.scale(np.divide(size, sample.size)).translate((left, top)).to_instances())
    np.save(path.with_suffix(".npy"), Instances.concatenate(truth).to_rows())
    return path.with_suffix(".npy")


def load_scene_labels(path: str | Path) -> Labels:
    objects = Instances.from_rows(np.load(path))
    return Labels.from_boxes(objects.boxes, objects.class_ids)


def format_scene_score(detections: Instances, truth: str) -> str:
    labels = load_scene_labels(truth)
    class_count = int(max(labels.class_ids.max(), detections.class_ids.max(initial=0))) + 1
    scores = compute_scores(EvaluationData.from_images([labels], [detections]), class_count, sizes=False)
    return f"AP {100 * (scores.map50 or 0):.1f} / {100 * (scores.map50_95 or 0):.1f}, {len(detections):,} boxes"
