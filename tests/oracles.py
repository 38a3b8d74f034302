"""Independent implementations, and inputs with known answers, for tests and benchmarks."""

import contextlib
import io

import numpy as np

from utils.ops.tile_grid import TileGrid
from utils.structures.boxes import BaseBoxes, Boxes
from utils.structures.instances import Instances, zip_fields
from utils.structures.labels import Labels
from utils.structures.rotated_boxes import RotatedBoxes

LATTICE_OFFSET, LATTICE_STEP, LATTICE_OBJECT_SIZE = 5, 30.0, 20


def build_polygons(boxes: BaseBoxes) -> np.ndarray:
    """Return a shapely polygon for each box, built from its values without the box type's own geometry."""
    import shapely
    from shapely import affinity

    if not isinstance(boxes, RotatedBoxes):
        return shapely.box(*boxes.array.T)
    polygons = [
        affinity.rotate(shapely.box(x - w / 2, y - h / 2, x + w / 2, y + h / 2), angle, (x, y), use_radians=True)
        for x, y, w, h, angle in boxes.array.tolist()
    ]
    return np.array(polygons, object)


def compute_iou_matrix(first: BaseBoxes, second: BaseBoxes) -> np.ndarray:
    """Return shapely's IoU of every box of `first` (rows) with every box of `second` (columns)."""
    import shapely

    first_polygons, second_polygons = build_polygons(first), build_polygons(second)
    rows, columns = shapely.STRtree(second_polygons).query(first_polygons, "intersects")
    intersections = shapely.area(shapely.intersection(first_polygons[rows], second_polygons[columns]))
    unions = shapely.area(first_polygons[rows]) + shapely.area(second_polygons[columns]) - intersections
    ious = np.zeros((len(first), len(second)))
    ious[rows, columns] = intersections / unions
    return ious


def compute_pycocotools_scores(labels: list[Labels], detections: list[Instances], class_count: int) -> list[float]:
    """Return AP50-95, AP50, and the AP50-95 of small, medium and large objects, with no limit on detections."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    def build_record(image_id: int, class_id: int, box: list[float]) -> dict:
        x0, y0, x1, y1 = box
        return {"image_id": image_id, "category_id": class_id, "bbox": [x0, y0, x1 - x0, y1 - y0]}

    annotations = [
        build_record(image_id, class_id, box) | {"iscrowd": int(is_crowd), "area": area}
        for image_id, part in enumerate(labels)
        for class_id, box, is_crowd, area in zip_fields(part.class_ids, part.boxes.array, part.is_crowd, part.areas)
    ]
    results = [
        build_record(image_id, class_id, box) | {"score": score}
        for image_id, part in enumerate(detections)
        for class_id, box, score in zip_fields(part.class_ids, part.boxes.array, part.scores)
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = COCO()
        ground_truth.dataset = {
            "info": {},
            "images": [{"id": image_id} for image_id in range(len(labels))],
            "categories": [{"id": class_id} for class_id in range(class_count)],
            "annotations": [annotation | {"id": index} for index, annotation in enumerate(annotations, 1)],
        }
        ground_truth.createIndex()
        evaluator = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
        evaluator.params.maxDets = [10**9]
        evaluator.evaluate()
        evaluator.accumulate()
    # The axes are IoU threshold, recall level, class and area range; -1 marks a class with no label.
    precision = evaluator.eval["precision"][..., 0]
    parts = [precision[..., 0], precision[0, ..., 0], *(precision[..., area_index] for area_index in (1, 2, 3))]
    return [float(part[part > -1].mean()) for part in parts]


def generate_lattice_detections(grid: TileGrid) -> tuple[dict[int, Instances], int]:
    """Return what a perfect detector reports in each tile of a square scene of small objects, and their count."""
    rng, scene_size = np.random.default_rng(0), grid.columns[-1][1]
    starts = np.arange(LATTICE_OFFSET, scene_size - LATTICE_OBJECT_SIZE, LATTICE_STEP)
    stops, detections_by_tile = starts + LATTICE_OBJECT_SIZE, {}
    for index in range(len(grid)):
        left, top, right, bottom = grid[index]
        xs, ys = starts[(stops > left) & (starts < right)], starts[(stops > top) & (starts < bottom)]
        top_left = np.stack(np.meshgrid(xs, ys), 2).reshape(-1, 2)
        boxes = Boxes.from_extents(top_left, top_left + LATTICE_OBJECT_SIZE).clip(Boxes(grid[index]))
        detections_by_tile[index] = Instances(boxes, np.zeros(len(boxes), np.int64), rng.random(len(boxes)))
    return detections_by_tile, len(starts) ** 2
