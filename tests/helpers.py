import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import rasterio
import torch
from rasterio.transform import from_origin

from models.checkpoints.checkpoint import load_checkpoint
from models.checkpoints.info import ModelInfo
from skyolo.inference.backends.base import Backend
from skyolo.inference.detector import generate_results
from skyolo.inference.pipeline import Pipeline
from skyolo.options.inference import DetectorOptions
from utils.structures.boxes import Boxes
from utils.structures.labels import Labels

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
TINY, TINY_WEIGHTS = FIXTURES / "tiny.yaml", FIXTURES / "v1" / "tiny.pt"
QUICK = ("--cfg", TINY, "--weights", "", "--img", 64, "--batch", 4, "--noplots")
UTM = {"crs": "EPSG:32633", "transform": from_origin(500000, 5000000, 0.5, 0.5)}


def run_python(*arguments, status=0, env=None):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=400,
        env=os.environ | (env or {}),
        check=False,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def write_file(path, content):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        content = cv2.imencode(path.suffix, content[..., ::-1] if content.ndim == 3 else content)[1].tobytes()
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_raster(path, pixels, colors=None, **profile):
    """`pixels` are (height, width, bands)."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width, count = pixels.shape
    with rasterio.open(
        path,
        "w",
        **{"driver": "GTiff", "width": width, "height": height, "count": count, "dtype": pixels.dtype} | UTM | profile,
    ) as file:
        if colors:
            file.colorinterp = [rasterio.enums.ColorInterp[name] for name in colors]
        file.write(pixels.transpose(2, 0, 1))
    return path


def read_directory(directory):
    return {
        file.relative_to(directory).as_posix(): file.read_bytes()
        for file in Path(directory).rglob("*")
        if file.is_file()
    }


def generate_random_boxes(rng, count, extent=200, max_size=60):
    corners = rng.uniform(0, extent, (count, 2))
    return np.hstack([corners, corners + np.exp(rng.uniform(np.log(2), np.log(max_size), (count, 2)))])


def make_labels(boxes, classes=0, difficult=False, crowd=False):
    return Labels.from_boxes(Boxes(boxes), classes, difficult, crowd)


def make_detections(boxes, classes=0):
    return make_labels(boxes, classes).to_instances()


def compute_naive_iou(a, b):
    shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)


def sort_boxes(boxes):
    boxes = np.array(boxes, float)
    return boxes[np.lexsort(boxes[:, :4].round().T)]


def have_same_weights(first, second):
    a, b = (load_checkpoint(Path(path)).weights for path in (first, second))
    return all(torch.equal(a[name], b[name]) for name in a)


def randomize_weights(module):
    """With no weight or statistic left at a starting value that could hide a fault."""
    torch.manual_seed(0)
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if name.endswith("running_var"):
                tensor.uniform_(0.2, 0.6)
            elif tensor.is_floating_point() and not name.endswith("anchors"):
                tensor.add_(torch.randn_like(tensor) * (0.2 if tensor.ndim == 1 else 0.2 / tensor[0].numel() ** 0.5))
    return module


class BlobBackend(Backend):
    """A perfect detector of bright rectangles, with a class for each colour channel.

    Like a real one it reports what it can see of a cut object; unlike one, it trusts small fragments most.
    """

    def __init__(self, scale=1.0, imgsz=256):
        self.info = ModelInfo(names=("red", "green", "blue"), imgsz=imgsz, scale=scale)
        self.shapes = []

    def predict_rows(self, pixels, confidence, stream_count=1):
        self.shapes += [image.shape for image in pixels]
        outputs = []
        for image in pixels:
            rows = []
            for class_id in range(3):
                stats = cv2.connectedComponentsWithStats((image[..., class_id] > 160).astype(np.uint8), connectivity=4)[
                    2
                ]
                for x, y, width, height, area in stats[1:]:
                    rows.append(
                        [x + width / 2, y + height / 2, width, height, 0.5 + 0.5 / area**0.1, *np.eye(3)[class_id]]
                    )
            outputs.append(np.array(rows, np.float32).reshape(-1, 8))
        return outputs


def draw_boxes(size, boxes, channel=0):
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    for x0, y0, x1, y1 in boxes:
        pixels[y0:y1, x0:x1, channel] = 255
    return pixels


def find_blobs(source, backend=None, **options):
    (result,) = generate_results(Pipeline(backend or BlobBackend(), DetectorOptions.from_values(options)), source)
    return result
