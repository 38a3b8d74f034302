"""Labels for oriented models, in each format that can state an angle."""

import json
import math

import numpy as np
import pytest
import shapely
import yaml

from tests.helpers import write_file
from tests.label_writers import (
    BOX,
    HEIGHT,
    WIDTH,
    convert_to_map,
    format_tags,
    format_voc,
    write_image,
    write_labels,
    write_vector_file,
)
from utils.core.errors import SkyoloError
from utils.datasets.config import load_dataset
from utils.datasets.crops import cut_crops
from utils.datasets.samples import Sample
from utils.datasets.split import read_split
from utils.io.imagery.bands import BandConfig
from utils.structures.labels import Labels
from utils.structures.rotated_boxes import RotatedBoxes

DEGREES = 30
RECTANGLE = shapely.affinity.rotate(shapely.box(70, 40, 130, 60), DEGREES)  # with y down, this is clockwise on screen
CORNERS = shapely.get_coordinates(RECTANGLE)[:4]
POLYGON = np.insert(CORNERS, 1, CORNERS[:2].mean(0) * 0.8 + np.multiply((100, 50), 0.2), 0)  # a notch in one side
UNROTATED = {"xmin": 70, "ymin": 40, "xmax": 130, "ymax": 60}
DIOR_TAGS = [f"{axis}_{corner}" for corner in ("left_top", "right_top", "right_bottom", "left_bottom") for axis in "xy"]


def format_points(points, separator=" "):
    return separator.join(map(str, np.ravel(points)))


def format_coco(**members):
    annotation = {"image_id": 1, "category_id": 1, "bbox": [70, 40, 60, 20]} | members
    images, categories = [{"id": 1, "file_name": "a.tif"}], [{"id": 1, "name": "ship"}]
    return json.dumps({"images": images, "annotations": [annotation], "categories": categories})


def format_cvat(shape):
    return f'<annotations><image name="a.tif"><{shape} label="ship"/></image></annotations>'


ROLABELIMG_BOX = format_tags("robndbox", cx=100, cy=50, w=60, h=20, angle=math.radians(DEGREES))
HRSC_OBJECT = format_tags(
    "HRSC_Object",
    Class_ID=100000013,
    **{f"box_{key}": value for key, value in UNROTATED.items()},
    mbox_cx=100,
    mbox_cy=50,
    mbox_w=60,
    mbox_h=20,
    mbox_ang=math.radians(DEGREES),
)
HRSC_TEXT = format_tags("HRSC_Image", Img_SizeWidth=WIDTH, Img_SizeHeight=HEIGHT, HRSC_Objects=HRSC_OBJECT)
FILES = {
    "dota": ("dota", "txt", f"{format_points(CORNERS)} ship 0"),
    "yolo-obb": ("yolo", "txt", f"0 {format_points(CORNERS / (WIDTH, HEIGHT))}"),
    "yolo polygon": ("yolo", "txt", f"0 {format_points(POLYGON / (WIDTH, HEIGHT))}"),
    "dior-r": (
        "voc",
        "xml",
        format_voc([("ship", format_tags("robndbox", **dict(zip(DIOR_TAGS, CORNERS.ravel(), strict=True))))]),
    ),
    "rolabelimg": ("voc", "xml", format_voc([("ship", ROLABELIMG_BOX)])),
    "voc with both boxes": ("voc", "xml", format_voc([("ship", format_tags("bndbox", **UNROTATED) + ROLABELIMG_BOX)])),
    "hrsc": ("hrsc", "xml", HRSC_TEXT),
    "coco polygon": ("coco", "json", format_coco(segmentation=[POLYGON.ravel().tolist()])),
    "coco rotation": ("coco", "json", format_coco(segmentation=[], attributes={"rotation": DEGREES})),
    "cvat box": ("cvat", "xml", format_cvat(f'box xtl="70" ytl="40" xbr="130" ybr="60" rotation="{DEGREES}"')),
    "cvat ellipse": ("cvat", "xml", format_cvat(f'ellipse cx="100" cy="50" rx="30" ry="10" rotation="{DEGREES}"')),
    "cvat polygon": ("cvat", "xml", format_cvat(f'polygon points="{format_points(POLYGON, ",")}"')),
}


def read_labels(box_type="oriented", **keys):
    write_image("set/images/a.tif")
    file = write_file("set/d.yaml", yaml.safe_dump({"train": "images", "names": ["ship"]} | keys))
    return read_split(load_dataset(file), "train", BandConfig(), box_type=box_type).require_usable().samples[0].labels


def read_file(format_name, suffix, text, box_type="oriented"):
    write_file(f"set/a.{suffix}", text)
    return read_labels(box_type, format=format_name, labels=f"a.{suffix}")


@pytest.mark.parametrize("name", [*FILES, "gis"])
def test_each_format_gives_the_same_rotated_box(name):
    if name == "gis":
        write_vector_file("set/a.gpkg", [convert_to_map(shapely.Polygon(POLYGON))])
    labels = read_labels(format="gis", labels="a.gpkg") if name == "gis" else read_file(*FILES[name])
    assert labels.boxes.array[0] == pytest.approx([100, 50, 60, 20, math.radians(DEGREES)], abs=1e-3)
    assert shapely.Polygon(labels.corners[0]).symmetric_difference(RECTANGLE).area < 0.1
    assert labels.areas == pytest.approx([1200], abs=0.1)


@pytest.mark.parametrize("name", ["voc with both boxes", "hrsc", "coco polygon"])
def test_a_horizontal_model_reads_the_stated_horizontal_box(name):
    assert read_file(*FILES[name], "horizontal").boxes.array.tolist() == [[70, 40, 130, 60]]


def test_crossed_boxes_are_two_objects_and_a_line_is_none():
    rows = ["10 12 12 10 50 48 48 50", "10 48 48 10 50 12 12 50", "10 12 12 10 50 48 48 50", "60 10 70 20 80 30 90 40"]
    labels = read_file("dota", "txt", "\n".join(f"{row} ship 0" for row in rows))
    assert np.degrees(labels.boxes.angles) == pytest.approx([45, -45])


def test_a_polygon_that_leaves_the_raster_keeps_its_angle():
    rectangle = shapely.affinity.translate(RECTANGLE, 100)
    write_vector_file("set/a.gpkg", [convert_to_map(rectangle)])
    boxes = read_labels(format="gis", labels="a.gpkg").boxes
    visible = rectangle.intersection(shapely.box(0, 0, WIDTH, HEIGHT))
    assert np.degrees(boxes.angles) == pytest.approx([DEGREES])
    assert boxes.areas[0] == pytest.approx(shapely.minimum_rotated_rectangle(visible).area)


@pytest.mark.parametrize(("file_type", "count"), [("yolo", 1), ("voc", 1), ("coco", 1), ("dota", 60), ("gpkg", 60)])
def test_horizontal_boxes_alone_are_refused(file_type, count):
    objects = [("ship", np.add(BOX, (index, 0, index, 0)).tolist()) for index in range(count)]
    keys = write_labels(file_type, "set", {"a.tif": objects}, ["ship"])
    with pytest.raises(SkyoloError, match="only horizontal boxes"):
        read_labels(**keys)


def test_a_mask_is_refused_instead_of_read_at_angle_zero():
    with pytest.raises(SkyoloError, match=r"annotations\.0\.segmentation: a run-length encoded mask"):
        read_file("coco", "json", format_coco(segmentation={"counts": [1, 2], "size": [100, 200]}))


def test_crops_hold_the_visible_part_of_a_rotated_box():
    boxes = RotatedBoxes([100, 50, 60, 20, math.radians(DEGREES)])
    crops = cut_crops(Sample(write_image("a.png"), (WIDTH, HEIGHT), Labels.from_boxes(boxes, 0)), 120)
    assert sum(len(crop.labels) for crop in crops) == 2
    for crop in (crop for crop in crops if len(crop.labels)):
        box = shapely.Polygon(crop.labels.boxes.corners[0] + crop.window[:2])
        visible = shapely.affinity.rotate(RECTANGLE.intersection(shapely.box(*crop.window)), -DEGREES, (0, 0))
        assert box.symmetric_difference(shapely.affinity.rotate(visible.envelope, DEGREES, (0, 0))).area < 1e-6


def test_a_rectangle_on_the_ground_is_exact_after_non_square_pixels():
    labels = Labels.from_boxes(RotatedBoxes([100, 50, 60, 20, math.radians(DEGREES)]), 0)
    restored = labels.scale((1, 0.5)).to_oriented().scale((1, 2))
    assert restored.boxes.array == pytest.approx(labels.boxes.array)


def test_hrsc2016_is_read_as_downloaded():
    write_image("HRSC/FullDataSet/AllImages/100000001.bmp")
    write_file("HRSC/FullDataSet/Annotations/100000001.xml", HRSC_TEXT)
    write_file("HRSC/ImageSets/trainval.txt", "100000001\r\n")
    split = read_split(load_dataset("HRSC2016.yaml", "HRSC"), "train", BandConfig(), box_type="oriented")
    assert np.degrees(split.require_usable().samples[0].labels.boxes.angles) == pytest.approx([DEGREES])


@pytest.mark.parametrize(("name", "directory", "expected_count"), [("DIOR-R", "DIOR", 182), ("DOTA", "DOTA", 64)])
def test_published_labels(real, name, directory, expected_count):
    dataset = load_dataset(f"{name}.yaml", real / "native" / directory)
    samples = read_split(dataset, "val", BandConfig(), box_type="oriented").require_usable().samples
    labels = Labels.concatenate([sample.labels for sample in samples])
    expected_areas = shapely.area(shapely.minimum_rotated_rectangle(shapely.polygons(labels.corners)))
    assert len(labels) == expected_count and labels.boxes.areas == pytest.approx(expected_areas)
