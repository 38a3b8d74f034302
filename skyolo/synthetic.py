"""Generated images that look like overhead imagery, with known objects."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import cv2
import numpy as np

from utils.core.errors import import_optional
from utils.core.types import Array
from utils.io.errors import WriteError
from utils.io.files import write_bytes, write_text
from utils.io.manifest import DirectoryType, write_marker
from utils.io.result_files import format_yolo_rows
from utils.structures.boxes import Boxes
from utils.structures.instances import Instances
from utils.structures.labels import Labels
from utils.visualization.drawing import build_class_style, save_image

if TYPE_CHECKING:
    from utils.io.imagery.georeference import Georeference

FIELD_COLORS = np.array([(88, 110, 66), (128, 122, 84), (104, 96, 78), (70, 96, 62), (118, 120, 116)])
_HALF_AIRCRAFT = [
    (1, 0),
    (0.8, 0.1),
    (0.25, 0.12),
    (-0.2, 0.95),
    (-0.38, 0.95),
    (-0.15, 0.12),
    (-0.7, 0.1),
    (-0.9, 0.4),
    (-1, 0.4),
]
_CIRCLE = [(math.cos(angle), math.sin(angle)) for angle in np.linspace(0, 2 * math.pi, 24, endpoint=False)]


class ObjectStyle(NamedTuple):
    """How the objects of one class are drawn: a filled outline, and a smaller copy of it inside."""

    outline: Sequence[tuple[float, float]]
    """Points x, y around the center, for a half length of 1."""
    radius_range: tuple[int, int]
    """The minimum and maximum half length, in pixels."""
    color: tuple[int, int, int]
    inner_scale: float
    inner_color: tuple[int, int, int]


_AIRCRAFT = _HALF_AIRCRAFT + [(x, -y) for x, y in _HALF_AIRCRAFT[::-1]]
_RECTANGLE = [(1, 0.4), (1, -0.4), (-1, -0.4), (-1, 0.4)]
OBJECTS = {
    "aircraft": ObjectStyle(_AIRCRAFT, (13, 26), (236, 238, 242), 0.3, (190, 200, 215)),
    "storage tank": ObjectStyle(_CIRCLE, (8, 17), (218, 212, 196), 0.7, (170, 164, 150)),
    "truck": ObjectStyle(_RECTANGLE, (9, 16), (186, 66, 52), 0.6, (226, 150, 120)),
}
SHADOW_COLOR, ROAD_COLOR, TREE_COLOR = (40, 44, 40), (92, 92, 96), (44, 70, 42)
PIXELS_PER_OBJECT, PIXELS_PER_TREE = 4500, 2500
SUBPIXEL_BITS = 4

SITE_SIZE, SITE_GSD = 1600, 0.5  # pixels, and meters for each
LABELED_FRACTION = 0.625
SITE_POLYGONS: dict[str, dict[str, list[tuple[float, float]]]] = {
    "labeled_area": {"labeled": [(0, 0), (0, 1), (LABELED_FRACTION, 1), (LABELED_FRACTION, 0)]},
    "aoi": {"apron": [(0.7, 0.05), (0.66, 0.3), (0.93, 0.36), (0.96, 0.1)]},
    "zones": {
        "North": [(0, 0), (0, 0.3), (0.55, 0.45), (1, 0.38), (1, 0)],
        "Southwest": [(0, 0.3), (0, 1), (0.4, 1), (0.55, 0.45)],
        "Southeast": [(0.55, 0.45), (0.4, 1), (1, 1), (1, 0.38)],
    },
}
"""The outline of each named polygon of each layer, in fractions of the scene's width and height."""


def generate_overhead_image(rng: np.random.Generator, size: int) -> tuple[Array, Instances]:
    """Return a (size, size, 3) RGB uint8 image of fields, roads, trees and objects, and the objects, in pixels."""
    image = _draw_background(rng, size)
    styles = list(OBJECTS.values())
    boxes = Boxes()
    class_ids: list[int] = []
    for _ in range(max(size**2 // PIXELS_PER_OBJECT, 3)):
        class_id = int(rng.integers(len(styles)))
        style = styles[class_id]
        radius = min(rng.uniform(*style.radius_range), size / 5)
        angle = rng.uniform(0, 2 * math.pi)
        rotation = [[math.cos(angle), math.sin(angle)], [-math.sin(angle), math.cos(angle)]]
        outline = radius * np.array(style.outline) @ rotation
        center = rng.uniform(1.1 * radius, size - 1.1 * radius, 2)
        box = Boxes.from_corners((outline + center)[None])
        if boxes.compute_intersection(box.expand(3)).any():
            continue
        _fill_polygon(image, outline + center + 2, SHADOW_COLOR)
        _fill_polygon(image, outline + center, style.color + rng.uniform(-15, 12, 3))
        _fill_polygon(image, outline * style.inner_scale + center, style.inner_color)
        boxes = Boxes.concatenate([boxes, box])
        class_ids.append(class_id)
    noisy = cv2.GaussianBlur(image, (0, 0), 0.5) * rng.uniform(0.85, 1.05) + rng.normal(0, 3, image.shape)
    return noisy.clip(0, 255).astype(np.uint8), Labels.from_boxes(boxes, class_ids).to_instances()


def _draw_background(rng: np.random.Generator, size: int) -> Array:
    field_count = size // 64 + 2
    fields = FIELD_COLORS[rng.integers(len(FIELD_COLORS), size=(field_count, field_count))].astype(np.uint8)
    matrix = cv2.getRotationMatrix2D(center=(0, 0), angle=rng.uniform(0, 90), scale=80)
    image = cv2.warpAffine(fields, matrix, (size, size), flags=cv2.INTER_NEAREST, borderMode=cv2.BORDER_REFLECT)
    texture = cv2.resize(rng.normal(0, 5, (size // 8, size // 8)), (size, size), interpolation=cv2.INTER_CUBIC)
    image = (image + texture[..., None]).clip(0, 255).astype(np.uint8)
    for _ in range(size // 96):
        endpoints = np.column_stack([(0, size), rng.integers(size, size=2)])  # from the left edge to the right
        axis_order = rng.choice([1, -1])  # -1 swaps x and y
        start, end = endpoints[:, ::axis_order].tolist()
        cv2.line(image, start, end, ROAD_COLOR, int(rng.integers(4, 9)), cv2.LINE_AA)
    for x, y in rng.integers(size, size=(size**2 // PIXELS_PER_TREE, 2)).tolist():
        cv2.circle(image, (x, y), int(rng.integers(2, 6)), TREE_COLOR, cv2.FILLED, cv2.LINE_AA)
    return image


def _fill_polygon(image: Array, points: Array, color: Array | tuple[int, ...]) -> None:
    fixed_points = ((points - 0.5) * 2**SUBPIXEL_BITS).astype(np.int32)  # OpenCV's integers are pixel centers
    cv2.fillPoly(image, [fixed_points], np.array(color).tolist(), cv2.LINE_AA, shift=SUBPIXEL_BITS)


def _create_dataset_directory(root: Path) -> None:
    """Create `root`, and mark its files as inputs. Its tree then has one manifest, and none among the images."""
    try:
        root.mkdir(parents=True, exist_ok=True)
        write_marker(root, DirectoryType.DATASET)
    except OSError as error:
        raise WriteError.from_os_error(root, error) from error


def write_dataset(root: Path, image_counts: dict[str, int], size: int, seed: int = 0) -> Path:
    """Write a YOLO dataset of `size` px images under `root`, with `image_counts` by split. Return its YAML's path."""
    rng = np.random.default_rng(seed)
    _create_dataset_directory(root)
    for split, image_count in image_counts.items():
        for index in range(image_count):
            image, objects = generate_overhead_image(rng, size)
            stem = f"{split}{index:04}"
            save_image(root / "images" / split / f"{stem}.jpg", image)
            write_text(root / "labels" / split / f"{stem}.txt", format_yolo_rows(objects, (size, size), False))
    splits = "".join(f"{split}: images/{split}\n" for split in image_counts)
    write_text(root / "data.yaml", f"{splits}names: [{', '.join(OBJECTS)}]\n")
    return root / "data.yaml"


def write_site(root: Path, seed: int = 0) -> None:
    """Write a map project under `root`: an orthophoto, whole and in four parts, and the layers that an analyst draws.

    Only the objects in labeled_area.gpkg, the western part of the scene, are in labels.gpkg.
    """
    # These imports load GDAL, which generating photos does not need.
    from rasterio import Affine

    from utils.io.imagery.georeference import Georeference
    from utils.io.map_files import SceneObjects, build_object_layer
    from utils.io.map_layers import MapLayer, save_geopackage_layers

    shapely = import_optional("shapely", "gis")
    if not root.exists():
        _create_dataset_directory(root)
    pixels, objects = generate_overhead_image(np.random.default_rng(seed), SITE_SIZE)
    georeference = Georeference(Affine(SITE_GSD, 0, 500_000, 0, -SITE_GSD, 5_000_000), "EPSG:32633")
    _write_geotiff(root / "scene.tif", pixels, georeference)
    half = SITE_SIZE // 2
    for row, column in itertools.product(range(2), repeat=2):
        left, top = column * half, row * half
        part = pixels[top : top + half, left : left + half]
        _write_geotiff(root / "parts" / f"row{row}_column{column}.tif", part, georeference.move_origin((left, top)))

    labeled_objects = objects[objects.boxes.centers[:, 0] < LABELED_FRACTION * SITE_SIZE]
    class_names = list(OBJECTS)
    labels = build_object_layer(
        "labels", [SceneObjects(labeled_objects, georeference)], class_names, build_class_style(class_names)
    )
    save_geopackage_layers(root / "labels.gpkg", [labels._replace(fields={"name": labels.fields["name"]})])
    for layer_name, outlines in SITE_POLYGONS.items():
        shapes = np.array(
            [shapely.Polygon(georeference.to_map(np.multiply(xy, SITE_SIZE))) for xy in outlines.values()]
        )
        layer = MapLayer(layer_name, shapes, georeference.crs, {"name": np.array(list(outlines), object)})
        save_geopackage_layers(root / f"{layer_name}.gpkg", [layer])


def _write_geotiff(path: Path, pixels: Array, georeference: "Georeference") -> None:
    """Write (height, width, 3) uint8 `pixels`."""
    from rasterio.io import MemoryFile

    height, width, band_count = pixels.shape
    profile = {"width": width, "height": height, "count": band_count, "dtype": "uint8", "tiled": True}
    with MemoryFile() as file:
        with file.open(driver="GTiff", crs=georeference.crs, transform=georeference.affine, **profile) as raster:
            raster.write(pixels.transpose(2, 0, 1))
        write_bytes(path, file.read())
