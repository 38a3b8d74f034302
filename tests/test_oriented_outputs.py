"""detect.py's outputs, and the result files, with oriented boxes."""

import json
import zipfile
from pathlib import Path

import cv2
import numpy as np
import pytest
import shapely
import shapely.affinity
from PIL import Image
from rasterio import Affine

from skyolo.inference.detection.journal import Journal
from tests.helpers import read_directory, write_raster
from tests.map_helpers import RUN, OrientedBlobBackend, read_csv, read_layer, use_backend
from utils.io.imagery.bands import BandConfig
from utils.io.imagery.readers import ArrayReader
from utils.io.result_files import save_coco_json, save_dota_task1
from utils.structures.instances import Instances
from utils.structures.rotated_boxes import RotatedBoxes
from utils.visualization.crops import crop_object

SHIP = shapely.affinity.rotate(shapely.box(340, 85, 440, 115), 30)  # clockwise on screen
FLAGS = ("detect", "--tile", 256, "--save-txt", "--save-csv", "--save-crop")


def draw_ship():
    y, x = np.indices((200, 600)) + 0.5
    return shapely.contains_xy(SHIP, x, y)[..., None] * np.array([255, 0, 0], np.uint8)


def assert_is_ship(values, scale=1):
    polygon = shapely.Polygon(np.array(values, float).reshape(4, 2) * scale)
    assert shapely.hausdorff_distance(polygon, SHIP) < 2 and polygon.exterior.is_ccw  # clockwise with y down


@pytest.fixture(autouse=True)
def backend(monkeypatch):
    return use_backend(monkeypatch, OrientedBlobBackend())


def test_every_output_holds_the_rotated_box(cli):
    # The raster's x axis points 20 degrees north of east, so the ship points 10 degrees south of east.
    cos, sin = np.cos(np.radians(20)), np.sin(np.radians(20))
    write_raster("in/a.tif", draw_ship(), transform=Affine(cos, sin, 500000, sin, -cos, 5000000))
    write_raster("in/empty.tif", np.zeros((64, 64, 3), np.uint8))
    cli(*FLAGS, "--source", "in", "--save-conf", "--save-gpkg")
    class_id, *corners, confidence = (RUN / "labels/a.txt").read_text().split()
    assert (class_id, confidence) == ("0", "0.9")
    assert_is_ship(corners, (600, 200))
    header, row = read_csv(RUN / "predictions.csv")
    assert header[3:] == ["xmin", "ymin", "xmax", "ymax", "x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4"]
    np.testing.assert_allclose(np.array(row[3:7], float), SHIP.bounds, atol=2)
    assert_is_ship(row[7:])
    for name in ("a.geojson", "a.gpkg"):
        (shape,), fields = read_layer(RUN / name, crs="EPSG:32633")
        assert (
            shapely.hausdorff_distance(shape, shapely.affinity.affine_transform(SHIP, [cos, sin, sin, -cos, 5e5, 5e6]))
            < 2
        )
        np.testing.assert_allclose(
            [fields[key][0] for key in ("heading", "length_m", "width_m")], [100, 100, 30], atol=1
        )
    assert "heading" in read_layer(RUN / "empty.gpkg")[1]
    np.testing.assert_allclose(Image.open(RUN / "crops/red/a.jpg").size, (112, 41), atol=1)


def test_a_video_has_rotated_boxes(cli):
    video = cv2.VideoWriter("clip.avi", cv2.VideoWriter.fourcc(*"MJPG"), 5, (600, 200))
    for frame in (draw_ship(), np.zeros((200, 600, 3), np.uint8), draw_ship()):
        video.write(frame[..., ::-1].copy())
    video.release()
    cli(*FLAGS, "--source", "clip.avi")
    rows = read_csv(RUN / "predictions.csv")[1:]
    assert [row[0] for row in rows] == ["clip_1.avi", "clip_3.avi"]
    assert_is_ship(rows[1][7:])
    assert cv2.VideoCapture(str(RUN / "clip.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 3


def test_a_resumed_scene_keeps_its_angles(cli, backend, monkeypatch):
    flags = (*FLAGS, "--source", write_raster("a.tif", draw_ship()))
    cli(*flags, "--project", "uninterrupted")
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "finish_input", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        cli(*flags, status=130)
    backend.shapes.clear()
    cli("detect", "--resume")
    resumed, uninterrupted = read_directory(RUN), read_directory("uninterrupted/exp")
    assert resumed.pop("progress.jsonl") and uninterrupted.pop("progress.jsonl") and resumed == uninterrupted
    assert not backend.shapes


@pytest.mark.parametrize("box", [(120, 100, 100, 40, 0.5), (120, 100, 40, 100, 0.5 + np.pi / 2)])
def test_a_crop_is_upright(box):
    y, x = np.indices((200, 240)) + 0.5 - np.array([100, 120])[:, None, None]
    along, across = x * np.cos(0.5) + y * np.sin(0.5), y * np.cos(0.5) - x * np.sin(0.5)
    pixels = (128 + 2 * np.dstack([along, across, 0 * x])).clip(0, 255).round().astype(np.uint8)
    crop = crop_object(ArrayReader(pixels, BandConfig(), "a"), RotatedBoxes(box))
    rows, columns = np.indices((51, 112))
    np.testing.assert_allclose(crop, 128 + 2 * np.dstack([columns - 55.5, rows - 25, 0 * rows]), atol=1)


def test_dota_and_coco_files_hold_the_corners():
    ship = Instances(RotatedBoxes([390, 100, 100, 30, np.radians(30)]), np.array([1]), np.array([0.5]))
    detections = [ship[:0], ship]
    save_dota_task1(Path("Task1.zip"), detections, ["P0", "P1"], ["plane", "ship"])
    with zipfile.ZipFile("Task1.zip") as archive:
        assert archive.namelist() == ["Task1_plane.txt", "Task1_ship.txt"] and not archive.read("Task1_plane.txt")
        name, score, *corners = archive.read("Task1_ship.txt").decode().split(" ")
    assert (name, float(score)) == ("P1", 0.5)
    assert_is_ship(corners)
    save_coco_json(Path("results.json"), detections, [0, 1], [5, 6])
    (result,) = json.loads(Path("results.json").read_text())
    assert_is_ship(result["segmentation"])
    left, top, right, bottom = SHIP.bounds
    np.testing.assert_allclose(result["bbox"], [left, top, right - left, bottom - top], atol=1e-3)
