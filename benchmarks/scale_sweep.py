"""AP50 against input size and GSD: python -m benchmarks.scale_sweep --data nwpu.yaml --weights skyolo-nwpu.pt

Each row gives the default scale rule's score beside the score with the correct scale given as a flag. The second shows
what cut objects and lost detail cost; the difference between the two is the rule's own error.
"""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import rasterio

from benchmarks.accuracy_arguments import build_sweep_parser
from benchmarks.scenes import load_scene_labels, make_scene
from models.checkpoints.checkpoint import load_checkpoint
from models.checkpoints.releases import find_weights
from skyolo.inference.detector import Detector
from utils.core.types import Array
from utils.datasets.config import load_dataset
from utils.datasets.split import Sample, read_split
from utils.io.imagery.bands import BandConfig
from utils.io.imagery.readers import open_image
from utils.io.tables import format_markdown_table
from utils.metrics.matching import EvaluationData
from utils.metrics.scores import compute_scores
from utils.structures.boxes import Boxes
from utils.structures.labels import Labels
from utils.transforms.image import scale_size

TILE_SIZES = (128, 192, 256, 384, 512, 640, 768, 1024, 1152, 1280, 1536, 2048, 3072, 4608)
PHOTO_FACTORS = (0.25, 0.5, 1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6)
GSD_FACTORS = (0.4, 0.7, 1, 1.4, 2, 2.8, 4)
SCENE_GSD = 0.5  # meters; as make_scene writes it
MIN_VISIBLE_FRACTION = 0.5

LabeledImage = tuple[Array, Labels]


def resample_image(pixels: Array, labels: Labels, factor: float) -> LabeledImage:
    size = scale_size((pixels.shape[1], pixels.shape[0]), factor)
    resized = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if factor < 1 else cv2.INTER_CUBIC)
    return resized, labels.scale(factor)


def cut_tiles(pixels: Array, labels: Labels, size: int) -> Iterator[LabeledImage]:
    for top in range(0, pixels.shape[0] - size + 1, size):
        for left in range(0, pixels.shape[1] - size + 1, size):
            window = Boxes((left, top, left + size, top + size))
            visible = labels[labels.boxes.compute_ioa(window) >= MIN_VISIBLE_FRACTION]
            clipped = visible.with_boxes(visible.boxes.clip(window))
            yield pixels[top : top + size, left : left + size], clipped.translate((-left, -top))


def read_pixels(path: Path) -> Array:
    reader = open_image(path, BandConfig())
    return reader.read(reader.full_window, reader.size)


class ScaleSweep:
    """The three sweeps, for one model on samples that show objects as its training images did."""

    def __init__(self, weights: str, samples: list[Sample], device: str, scratch_directory: Path) -> None:
        checkpoint = load_checkpoint(find_weights(weights))
        self.samples, self.scratch_directory = samples, scratch_directory
        self.imgsz, self.scale = checkpoint.info.imgsz, checkpoint.info.scale or 1.0
        # A copy that claims the scene's GSD, as if it had been trained on georeferenced imagery.
        info = checkpoint.info.model_copy(update={"gsd": SCENE_GSD / self.scale, "scale": self.scale})
        replace(checkpoint, info=info).save(weights_path := scratch_directory / "weights.pt")
        self.options: dict[str, Any] = {"weights": weights_path, "conf_thres": 0.01, "device": device}
        column_count = int(np.ceil(np.sqrt(len(samples))))
        scene_path = scratch_directory / "scene.tif"
        truth = make_scene(scene_path, samples, round(self.imgsz / self.scale), column_count, column_count)
        self.scene = read_pixels(scene_path), load_scene_labels(truth)

    def compute_ap50(self, inputs: Iterable[tuple[Array | Path, Labels]], **options: Any) -> str:
        detector = Detector(**self.options | options)
        labels, detections = [], []
        for image, image_labels in inputs:
            labels.append(image_labels)
            detections.append(detector(image)[0].instances)
        scores = compute_scores(EvaluationData.from_images(labels, detections), len(detector.names), sizes=False)
        return f"{100 * (scores.map50 or 0):.1f}"

    def sweep_tiles(self) -> Iterator[list[object]]:
        scene_size = self.scene[0].shape[0]
        for size in [*(size for size in TILE_SIZES if size < scene_size), scene_size]:
            tiles = list(cut_tiles(*self.scene, size))
            yield [f"{size} px tiles", self.compute_ap50(tiles), self.compute_ap50(tiles, tile_scale=self.scale)]

    def sweep_photos(self) -> Iterator[list[object]]:
        def generate_photos(factor: float) -> Iterator[LabeledImage]:
            return (resample_image(read_pixels(sample.path), sample.labels, factor) for sample in self.samples)

        for factor in PHOTO_FACTORS:
            default = self.compute_ap50(generate_photos(factor))
            yield [f"Photos x {factor}", default, self.compute_ap50(generate_photos(factor), tile="off")]

    def sweep_gsds(self) -> Iterator[list[object]]:
        for factor in GSD_FACTORS:
            pixels, labels = resample_image(*self.scene, 1 / factor)
            path, gsd = self.scratch_directory / f"gsd-{factor}.tif", SCENE_GSD * factor
            profile = {"crs": "EPSG:32633", "transform": rasterio.Affine(gsd, 0, 500_000, 0, -gsd, 5_000_000)}
            height, width, _ = pixels.shape
            with rasterio.open(path, "w", "GTiff", width, height, 3, dtype="uint8", tiled=True, **profile) as raster:
                raster.write(pixels.transpose(2, 0, 1))
            inputs = [(path, labels)]
            yield [
                f"GSD x {factor}",
                self.compute_ap50(inputs),
                self.compute_ap50(inputs, tile_scale=self.scale * factor),
            ]
            path.unlink()


def main() -> None:
    parser = build_sweep_parser("scale_sweep", __doc__, "dataset YAML of photos like the training images")
    parser.add_argument("--step", type=int, default=1, help="use every Nth image")
    parser.add_argument("--only", nargs="+", choices=("tiles", "photos", "gsds"), default=("tiles", "photos", "gsds"))
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    samples = read_split(load_dataset(arguments.data), arguments.split, BandConfig()).samples[:: arguments.step]
    with tempfile.TemporaryDirectory() as scratch_directory:
        sweep = ScaleSweep(arguments.weights, samples, arguments.device, Path(scratch_directory))
        for name in arguments.only:
            rows = list(getattr(sweep, f"sweep_{name}")())
            print(format_markdown_table(["Input", "AP50, default", "AP50, scale given"], rows), flush=True)


if __name__ == "__main__":
    main()
