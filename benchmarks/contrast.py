"""AP50 on simulated 16-bit sensors: python -m benchmarks.contrast --data nwpu.yaml

Each 8-bit image is converted to sensor counts, partly covered, stretched back to 8 bits and detected. The table
compares that with the 8-bit original under the same cover. Covers avoid the labeled objects.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import cv2
import numpy as np

from benchmarks.accuracy_arguments import build_sweep_parser
from skyolo.inference.detector import Detector
from utils.core.types import Array
from utils.datasets.config import load_dataset
from utils.datasets.split import Sample, read_split
from utils.io.imagery.bands import BandConfig
from utils.io.imagery.contrast import fit_stretch
from utils.io.imagery.readers import ArrayReader, open_image
from utils.io.imagery.sampling import SampleCell
from utils.io.tables import format_markdown_table
from utils.metrics.matching import EvaluationData
from utils.metrics.scores import compute_scores

SCENE_TYPES = ("clear", "cloud", "snow", "glint", "sea", "sea-cloud")
COVER_BRIGHTNESS = {"cloud": 5, "snow": 2.5, "glint": 12}  # in multiples of the 8-bit image's white
COVER_QUANTILES = {"cloud": (0.9, 0.96), "snow": (0.9, 0.905)}  # of a random field, where opacity rises from 0 to 1
OBJECT_MARGIN = 12  # pixels around each object that no cover reaches
PATCH_SIZE, PATCHES_PER_SIDE = 48, 56  # of a simulated sea


@dataclass(frozen=True)
class Sensor:
    """counts = gains * value ** exponent + offsets + noise, for an 8-bit value scaled to 0-1."""

    exponent: float
    gains: tuple[float, ...]
    offsets: tuple[float, ...]
    noise: float

    def convert_image(self, pixels: Array, rng: np.random.Generator) -> Array:
        """Convert (height, width, 3) uint8 pixels to float32 counts."""
        table = np.linspace(0, 1, 256)[:, None, None] ** self.exponent * self.gains + self.offsets
        return cv2.LUT(pixels, table.astype(np.float32)) + self.noise * rng.standard_normal(pixels.shape, np.float32)

    def add_cover(self, counts: Array, opacity: Array, cover: str) -> Array:
        """Blend `cover` into `counts` by the (height, width, 1) `opacity`."""
        cover_counts = np.multiply(self.gains, COVER_BRIGHTNESS[cover]) + self.offsets
        return counts + opacity * (cover_counts.astype(np.float32) - counts)


SENSORS = {
    "Linear": Sensor(2.2, (1500, 1800, 1300), (90, 160, 240), 2),
    "Large offset": Sensor(1.6, (5000, 4500, 4000), (6500, 7500, 8500), 2),
    "Display values": Sensor(1, (2040,) * 3, (0,) * 3, 0),
}


def generate_opacity(sample: Sample, cover: str, rng: np.random.Generator) -> Array:
    """Return (height, width, 1) in 0-1: cloud or snow on a tenth of the image, or glint on 2% of it."""
    width, height = sample.size
    is_free = np.ones((height, width), np.float32)
    for x0, y0, x1, y1 in sample.labels.boxes.expand(OBJECT_MARGIN).array.clip(0).astype(int):
        is_free[y0:y1, x0:x1] = 0

    def generate_field(shape: tuple[int, int], interpolation: int = cv2.INTER_CUBIC) -> Array:
        return cv2.resize(rng.random(shape, np.float32), sample.size, interpolation=interpolation)

    if cover == "glint":  # specks of 2 x 2 pixels on a tenth of the left fifth
        is_speck = generate_field((height // 2, width // 2), cv2.INTER_NEAREST) > 0.9
        return (is_speck * is_free * (np.arange(width) < width // 5))[..., None]
    field = (generate_field((4, 5)) + 0.15 * generate_field((24, 30))) * cv2.blur(is_free, (15, 15)) * is_free
    low, high = np.quantile(field[::4, ::4], COVER_QUANTILES[cover]).tolist()
    return ((field - low) / (high - low + 1e-9)).clip(0, 1)[..., None]


def surround_with_sea(counts: Array, rng: np.random.Generator) -> Array:
    """Return a large scene that repeats the most uniform patches of `counts`, which is in its top left corner."""
    height, width, _ = counts.shape
    rows, columns = (range(0, length - PATCH_SIZE, PATCH_SIZE) for length in (height, width))
    patches = np.array([counts[y : y + PATCH_SIZE, x : x + PATCH_SIZE] for y in rows for x in columns])
    patches = patches[patches.std((1, 2)).sum(1).argsort()[: len(patches) // 4]]
    means = patches.mean((1, 2), keepdims=True)
    grid = (patches - means + np.median(means, 0))[rng.integers(len(patches), size=(PATCHES_PER_SIDE,) * 2)]
    scene = grid.swapaxes(1, 2).reshape(PATCH_SIZE * PATCHES_PER_SIDE, -1, 3)
    scene[:height, :width] = counts
    return scene


def simulate_scene(sample: Sample, scene_type: str, sensor: Sensor, seed: int) -> tuple[Array, Array]:
    """Return the 8-bit image under the cover, and the uint16 scene that has that image in its top left corner."""
    rng = np.random.default_rng(seed)
    with closing(open_image(sample.path, BandConfig())) as reader:
        pixels = np.ascontiguousarray(reader.read(reader.full_window, reader.size))
    opacity = generate_opacity(sample, scene_type, rng) if scene_type in COVER_BRIGHTNESS else None
    counts = sensor.convert_image(pixels, rng)
    if opacity is not None:
        counts = sensor.add_cover(counts, opacity, scene_type)
        pixels = (pixels + opacity * (510 - pixels.astype(np.float32))).clip(0, 255).round().astype(np.uint8)
    if scene_type.startswith("sea"):
        counts = surround_with_sea(counts, rng)
    if scene_type == "sea-cloud":
        below_image = counts[len(pixels) :]
        opacity = generate_opacity(Sample(sample.path, (640, 500), sample.labels[:0]), "cloud", rng)
        opacity = cv2.resize(opacity, (below_image.shape[1], below_image.shape[0]))[..., None]
        below_image[:] = sensor.add_cover(below_image, opacity, "cloud")
    return pixels, counts.clip(1, 65535).astype(np.uint16)


def compute_ap50(detector: Detector, images: Sequence[Array], samples: Sequence[Sample]) -> str:
    detections = [result.instances for result in detector(list(images))]
    data = EvaluationData.from_images([sample.labels for sample in samples], detections)
    return f"{100 * (compute_scores(data, len(detector.names), sizes=False).map50 or 0):.1f}"


def measure_scene_type(detector: Detector, samples: Sequence[Sample], scene_type: str) -> list[str]:
    """Return AP50 of the originals, of each sensor, and of the first sensor with one stretch for all images."""
    columns: list[list[Array]] = []
    for sensor in SENSORS.values():
        originals, crops, cells_by_image = [], [], []
        for seed, sample in enumerate(samples):
            original, scene = simulate_scene(sample, scene_type, sensor, seed)
            originals.append(original)
            crops.append(scene[: original.shape[0], : original.shape[1]].copy())
            cells_by_image.append(ArrayReader(scene, BandConfig(), sample.path).sample_data())
        if not columns:
            all_cells: list[SampleCell] = [cell for cells in cells_by_image for cell in cells]
            columns = [originals, list(map(fit_stretch(all_cells).convert_values, crops))]
        columns.append(
            [fit_stretch(cells).convert_values(crop) for cells, crop in zip(cells_by_image, crops, strict=True)]
        )
    return [compute_ap50(detector, images, samples) for images in columns]


def select_samples(samples: Sequence[Sample], count: int) -> list[Sample]:
    return [samples[index] for index in np.linspace(0, len(samples) - 1, min(count, len(samples))).astype(int)]


def main() -> None:
    parser = build_sweep_parser("contrast", __doc__, "dataset YAML of 8-bit images, with a class named ship")
    parser.add_argument("--count", type=int, default=40, help="the maximum number of images for each row")
    parser.add_argument("--only", nargs="+", choices=SCENE_TYPES, default=SCENE_TYPES)
    arguments = parser.parse_args()
    dataset = load_dataset(arguments.data)
    samples = read_split(dataset, arguments.split, BandConfig()).samples
    ship_samples = [sample for sample in samples if set(sample.labels.class_ids) == {dataset.names.index("ship")}]
    detector = Detector(arguments.weights, conf_thres=0.005, tile="off")
    rows = []
    for scene_type in arguments.only:
        selected = select_samples(ship_samples if scene_type.startswith("sea") else samples, arguments.count)
        rows.append([scene_type, len(selected), *measure_scene_type(detector, selected, scene_type)])
    print(format_markdown_table(["Scene", "Images", "8-bit original", "Linear, stored stretch", *SENSORS], rows))


if __name__ == "__main__":
    main()
