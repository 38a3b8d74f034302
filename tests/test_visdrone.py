"""VisDrone as downloaded, and its ignored regions."""

import numpy as np
import shapely

from tests.helpers import generate_random_boxes, make_detections, write_file
from tests.label_writers import HEIGHT, WIDTH, write_image
from utils.datasets.areas import AreaOutsideRegions
from utils.datasets.config import load_dataset
from utils.datasets.crops import cut_crops
from utils.datasets.split import read_split
from utils.io.imagery.bands import BandConfig
from utils.structures.boxes import Boxes
from utils.transforms.image import PAD_VALUE

ROWS = """100,0,60,50,0,0,0,0
10,20,30,40,1,4,0,1,
150,60,20,20,1,10,0,0
110,10,20,20,1,1,0,0
50,50,10,10,0,11,0,0
60,70,10,10,0,2,0,0
"""


def test_ignored_regions_are_masked_and_not_scored():
    write_image("VisDrone/VisDrone2019-DET-val/images/0000001_02999_d_0000005.jpg")
    write_file("VisDrone/VisDrone2019-DET-val/annotations/0000001_02999_d_0000005.txt", ROWS)
    dataset = load_dataset("VisDrone.yaml", "VisDrone")
    (sample,) = read_split(dataset, "val", BandConfig()).require_usable().samples
    labels = sample.labels
    assert [dataset.names[class_id] for class_id in labels.class_ids] == ["car", "motor", "people"]
    assert labels.boxes.array[0].tolist() == [10, 20, 40, 60] and labels.is_difficult.tolist() == [False, False, True]
    scored = sample.select_scored(make_detections([[90, 10, 110, 20], [89, 10, 109, 20]]))
    assert scored.boxes.array.tolist() == [[89, 10, 109, 20]]

    is_masked = sample.mask_pixels(np.zeros((HEIGHT, WIDTH, 3), np.uint8))[..., 0] == PAD_VALUE
    assert is_masked[:50, 100:160].all() and is_masked.sum() <= 53 * 64
    for crop in cut_crops(sample, 64):
        left, top, right, bottom = crop.window
        is_crop_masked = crop.mask_pixels(np.zeros((bottom - top, right - left, 3), np.uint8))[..., 0] == PAD_VALUE
        assert is_crop_masked[: max(50 - top, 0), max(100 - left, 0) : max(160 - left, 0)].all()


def test_overlapping_regions_count_once():
    rng = np.random.default_rng(0)
    regions, boxes = generate_random_boxes(rng, 60, max_size=100), generate_random_boxes(rng, 300)
    polygons = shapely.box(*boxes.T)
    fractions = shapely.area(shapely.intersection(polygons, shapely.union_all(shapely.box(*regions.T)))) / shapely.area(
        polygons
    )
    assert AreaOutsideRegions(Boxes(regions)).contains_boxes(Boxes(boxes)).tolist() == (fractions < 0.5).tolist()
