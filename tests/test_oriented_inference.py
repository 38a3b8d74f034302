"""Oriented rows through post-processing, tiles, --augment and the scale probe."""

import cv2
import numpy as np
import pytest

from models.checkpoints.info import ModelInfo
from skyolo.inference.backends.base import Backend
from skyolo.inference.postprocess import PostProcessor
from tests.helpers import find_blobs
from tests.oracles import compute_iou_matrix
from utils.ops.tile_grid import plan_grid
from utils.ops.tile_merge import filter_to_core, merge_tiles
from utils.structures.boxes import Boxes
from utils.structures.instances import Instances
from utils.structures.rotated_boxes import RotatedBoxes

OBJECTS = RotatedBoxes([[70, 60, 90, 24, 0.5], [170, 170, 100, 30, -1.1]])


class RotatedBlobBackend(Backend):
    """A perfect detector of bright rectangles at any angle. Of a cut one, it reports the visible part."""

    def __init__(self):
        self.info = ModelInfo(names=("other", "blob"), imgsz=256, scale=1.0, box_type="oriented")

    def predict_rows(self, pixels, confidence, stream_count=1):
        return [np.array(list(self._generate_rows(image)), np.float32).reshape(-1, 8) for image in pixels]

    def _generate_rows(self, image):
        contours, _ = cv2.findContours((image[..., 0] > 160).astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
        for contour in contours:
            (x, y), (width, height), degrees = cv2.minAreaRect(contour)
            yield [x + 0.5, y + 0.5, width + 0.5, height + 0.5, 0.9, 0.1, 1, np.radians(degrees)]


def draw_rotated_boxes(size, boxes):
    pixels = np.zeros((size, size, 3), np.uint8)
    for corners in boxes.corners:
        cv2.fillConvexPoly(pixels, ((corners - 0.5) * 16).round().astype(np.int32), (255, 0, 0), shift=4)
    return pixels


@pytest.mark.parametrize(
    ("size", "options"),
    [(256, {}), (256, {"augment": True}), (900, {}), (256, {"tile": 128, "overlap": 32})],
    ids=["one_pass", "augment", "scale_probe", "tiles"],
)
def test_each_object_comes_out_once_at_its_angle(size, options):
    instances = find_blobs(draw_rotated_boxes(size, OBJECTS), RotatedBlobBackend(), **options).instances
    assert instances.class_ids.tolist() == [1, 1]
    assert compute_iou_matrix(OBJECTS, instances.boxes).max(1).min() > 0.88


@pytest.mark.parametrize("options", [{}, {"augment": True}, {"tile": 128}, {"classes": [0]}], ids=str)
@pytest.mark.parametrize("value", [0, 100], ids=["uniform", "no_object"])
def test_an_empty_result_has_rotated_boxes(options, value):
    pixels = np.zeros((256, 256, 3), np.uint8)
    pixels[::7] = value
    boxes = find_blobs(pixels, RotatedBlobBackend(), **options).instances.boxes
    assert isinstance(boxes, RotatedBoxes) and len(boxes) == 0


def test_the_angle_is_not_a_class_and_crossing_boxes_both_survive():
    rows = np.array([[50, 50, 80, 8, 0.9, 0.2, 0.8, 0.7], [50, 50, 80, 8, 0.8, 0.2, 0.8, -0.7]], np.float32)
    duplicate = rows[:1] * (1, 1, 1, 1, 0.5, 1, 1, 1) + (0, 0, 0, 0, 0, 0, 0, np.pi)
    detections = PostProcessor(0.25, 0.45).select_from_rows(np.vstack([duplicate, rows]), "oriented")
    assert detections.class_ids.tolist() == [1, 1]
    assert detections.boxes.angles == pytest.approx([0.7, -0.7])


@pytest.mark.parametrize("values", [[10, 20, 50, 10, np.arctan2(4, 3)], [10, 20, 10, 50, np.arctan2(-3, 4)]])
def test_unequal_scales_map_the_long_axis_exactly_and_keep_the_area(values):
    scaled = RotatedBoxes(values).scale((4, 1.25))  # the long axis goes from (30, 40) to (120, 50)
    assert scaled.normalize_angles().array[0] == pytest.approx([40, 25, 130, 2500 / 130, np.arctan2(5, 12)])
    assert compute_iou_matrix(scaled.scale((0.25, 0.8)), RotatedBoxes(values)) == pytest.approx(1)


def merge_visible_parts(objects, grid, convert_part):
    """Merge what a detector reports of `objects` in each tile. `convert_part` may distort those boxes."""
    detections_by_tile = {}
    for index in range(len(grid)):
        window = Boxes(grid[index])
        boxes = convert_part(objects[objects.compute_intersection(window) > 1].clip(window), index)
        detections = Instances(boxes, np.zeros(len(boxes), np.int64), np.linspace(0.9, 0.5, len(boxes)))
        detections_by_tile[index] = filter_to_core(detections, grid, index, 1)
    return merge_tiles(detections_by_tile, grid, 1, 0.45).boxes


@pytest.mark.parametrize("overlap", [0, 32])
@pytest.mark.parametrize("degrees", [3, 20, 45, 70, 110, 178])
def test_a_long_object_keeps_its_angle_although_each_fragments_is_off(overlap, degrees):
    def turn_part(boxes, tile_index):
        return RotatedBoxes(boxes.array + (0, 0, 0, 0, np.radians(3)))

    ship = RotatedBoxes([310, 330, 480, 30, np.radians(degrees)])
    merged = merge_visible_parts(ship, plan_grid((640, 640), (128, 128), overlap), turn_part)
    assert len(merged) == 1 and compute_iou_matrix(ship, merged)[0, 0] > 0.8
    assert abs(np.sin(merged.normalize_angles().angles[0] - ship.angles[0])) < np.radians(1)


@pytest.mark.parametrize("overlap", [0, 32])
@pytest.mark.parametrize("angle", [0.3, 0.8, -0.6])
def test_ships_moored_side_by_side_across_a_border_stay_apart(overlap, angle):
    offsets = np.arange(-2, 3)[:, None] * 17 * np.array([-np.sin(angle), np.cos(angle)])
    ships = RotatedBoxes([[*(offset + (150, 80)), 90, 14, angle] for offset in offsets])
    merged = merge_visible_parts(ships, plan_grid((288, 160), (160, 160), overlap), lambda boxes, _: boxes)
    assert len(merged) == len(ships) and compute_iou_matrix(ships, merged).max(1) == pytest.approx(1)
