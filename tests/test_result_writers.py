"""Drawings, crops and map files, for horizontal and rotated boxes."""

import json
from pathlib import Path

import numpy as np
import pytest
import shapely
from PIL import Image

from tests.helpers import write_file
from tests.oracles import build_polygons
from utils.io.imagery.bands import BandConfig
from utils.io.imagery.georeference import Georeference
from utils.io.imagery.readers import open_image
from utils.io.map_files import save_geojson
from utils.structures.boxes import Boxes
from utils.structures.instances import Instances
from utils.structures.rotated_boxes import RotatedBoxes
from utils.visualization.crops import CropWriter
from utils.visualization.drawing import Visualizer, get_class_color

BOTH_BOX_TYPES = pytest.mark.parametrize(
    "boxes", [Boxes([60, 80, 160, 120]), RotatedBoxes([110, 100, 120, 30, 0.6])], ids=["horizontal", "rotated"]
)


def make_instances(boxes):
    return Instances(boxes, np.ones(len(boxes), np.int64), np.full(len(boxes), 0.5))


def open_pixels(pixels):
    return open_image(write_file("image.png", pixels), BandConfig())


@BOTH_BOX_TYPES
@pytest.mark.parametrize("scale", [1, 2])
def test_a_drawing_follows_the_outline(boxes, scale):
    visualizer = Visualizer(("a", "b"), thickness=1, show_names=False)
    image = visualizer.draw_instances(
        open_pixels(np.zeros((200, 240, 3), np.uint8)), make_instances(boxes), 240 * scale
    )
    rows, columns = np.nonzero(image.any(2))
    assert (image[rows, columns] == get_class_color(1)).all()
    outline = shapely.transform(build_polygons(boxes)[0].exterior, lambda points: points * scale)
    assert shapely.hausdorff_distance(shapely.multipoints(np.c_[columns, rows]), outline.segmentize(1)) < 1.5


@BOTH_BOX_TYPES
def test_a_caption_is_drawn_above_the_bounding_box(boxes):
    pixels, detections = np.zeros((200, 240, 3), np.uint8), make_instances(boxes)
    plain, captioned = (Visualizer(("a", "b"), show_names=flag).draw_on(pixels, detections) for flag in (False, True))
    rows, columns = np.nonzero((plain != captioned).any(2))
    left, top, _, _ = build_polygons(boxes)[0].bounds
    assert (columns.min(), rows.max()) == (round(left), round(top) - 1)


def test_crops_hold_the_pixels_of_each_box_and_its_margin():
    y, x = np.indices((200, 240))
    pixels = np.dstack([x, y, 255 - x]).astype(np.uint8)  # smooth, so that JPEG changes it little
    rows = [[50, 90, 150, 130, 0.9, 1], [2, 1, 40, 30, 0.8, 1], [200, 150, 240, 200, 0.7, 0]]
    writer = CropWriter(Path("run"), ("ship", "car"), ["scene"])
    writer.write("scene", open_pixels(pixels), Instances.from_rows(rows))
    expected_crops = {
        "car/scene.jpg": pixels[84:135, 44:156],
        "car/scene~2.jpg": pixels[:35, :45],
        "ship/scene.jpg": pixels[144:, 194:],
    }
    assert len(list(writer.list_crops())) == len(expected_crops)
    for name, expected in expected_crops.items():
        crop = np.asarray(Image.open(f"run/crops/{name}"), float)
        np.testing.assert_allclose(crop, expected, atol=5)
        np.testing.assert_allclose(crop.mean((0, 1)), expected.mean((0, 1)), atol=0.75)


@BOTH_BOX_TYPES
@pytest.mark.parametrize("y_step", [-0.001, 0.001], ids=["north-up", "south-up"])
@pytest.mark.parametrize(("west", "part_count"), [(10, 1), (179.9, 2)], ids=["ordinary", "antimeridian"])
def test_geojson_holds_the_outline_counterclockwise(boxes, y_step, west, part_count):
    path = Path("detections.geojson")
    save_geojson(path, make_instances(boxes), Georeference((0.001, 0, west, 0, y_step, 40), "EPSG:4326"), ("a", "b"))
    (feature,) = json.loads(path.read_text())["features"]
    assert feature["properties"].items() >= {"class": 1, "name": "b", "confidence": 0.5}.items()
    parts = shapely.get_parts(shapely.geometry.shape(feature["geometry"]))
    assert [part.exterior.is_ccw for part in parts] == [True] * part_count
    assert np.abs(shapely.get_coordinates(parts)[:, 0]).max() <= 180
    parts_in_pixels = shapely.transform(parts, lambda points: ((points % 360) - (west, 40)) / (0.001, y_step))
    assert shapely.union_all(parts_in_pixels).symmetric_difference(build_polygons(boxes)[0]).area < 1e-3
