"""Scenes of bright rectangles, and reading detect.py's map outputs back with GDAL."""

import csv
from pathlib import Path

import cv2
import numpy as np
import pyogrio
import pyproj
import shapely

from skyolo.inference.detection import job
from tests.helpers import BlobBackend, draw_boxes

RUN = Path("runs/detect/exp")
ELLIPSOID = pyproj.Geod(ellps="WGS84")


class OrientedBlobBackend(BlobBackend):
    """A perfect detector of bright rectangles at any angle."""

    def __init__(self):
        super().__init__()
        self.info = self.info.model_copy(update={"box_type": "oriented"})

    def predict_rows(self, pixels, confidence, stream_count=1):
        self.shapes += [image.shape for image in pixels]
        outputs = []
        for image in pixels:
            rows = []
            for class_id in range(3):
                mask = (image[..., class_id] > 160).astype(np.uint8)
                for contour in cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]:
                    corners = cv2.boxPoints(cv2.minAreaRect(contour)) + 0.5
                    side, other_side = corners[1] - corners[0], corners[2] - corners[1]
                    sizes, angle = np.linalg.norm([side, other_side], axis=1), np.arctan2(side[1], side[0])
                    rows.append([*corners.mean(0), *sizes, 0.9, *np.eye(3)[class_id], angle])
            outputs.append(np.array(rows, np.float32).reshape(-1, 9))
        return outputs


def use_backend(monkeypatch, backend):
    monkeypatch.setattr(job, "load_backend", lambda _: backend)
    return backend


def generate_blob_scene(size=900, step=47):
    """Return pixels with a red or green rectangle in each cell of a grid, the boxes, and their class ids."""
    rng = np.random.default_rng(0)
    cells = np.array([(x, y) for y in range(0, size - step, step) for x in range(0, size - step, step)])
    top_left = cells + rng.integers(2, 14, cells.shape)
    boxes, class_ids = (
        np.hstack([top_left, top_left + rng.integers(10, 30, cells.shape)]),
        rng.integers(2, size=len(cells)),
    )
    return sum(draw_boxes((size, size), boxes[class_ids == index], index) for index in range(2)), boxes, class_ids


def reproject_shapes(shapes, source, target):
    transformer = pyproj.Transformer.from_crs(source, target, always_xy=True)
    return shapely.transform(shapes, lambda points: np.column_stack(transformer.transform(*points.T)))


def read_layer(path, layer=0, crs=None):
    """Return the shapes of a layer, in `crs` if that is given, and its fields."""
    metadata, _, geometries, columns = pyogrio.raw.read(path, layer=layer)
    shapes = shapely.from_wkb(geometries)
    return reproject_shapes(shapes, metadata["crs"], crs) if crs else shapes, dict(
        zip(metadata["fields"], columns, strict=True)
    )


def read_pixel_boxes(path):
    """Return the bounds of a layer's shapes in the pixels of a raster with the `UTM` georeference."""
    shapes, _ = read_layer(path, crs="EPSG:32633")
    return shapely.bounds(shapely.transform(shapes, lambda points: (points - (500_000, 5_000_000)) / (0.5, -0.5)))


def read_csv(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.reader(file))
