"""What annotation tools write: rotated boxes, pose rows, CVAT's exports and loose COCO."""

import json
import math

import numpy as np
import pytest

from tests.helpers import write_file
from tests.label_writers import BOX, format_coco, format_tags, format_voc, load_split, read_objects, write_image
from utils.core.errors import SkyoloError
from utils.datasets.config import load_dataset
from utils.datasets.formats.parsing import parse_lines, parse_numbers
from utils.datasets.split import read_split
from utils.io.imagery.bands import BandConfig

# A 50 x 10 box about (100, 50), turned clockwise by the angle of a 3-4-5 triangle: its long axis is (0.8, 0.6).
RADIANS = math.atan2(3, 4)
DEGREES = math.degrees(RADIANS)
CORNERS = [[83, 31], [123, 61], [117, 69], [77, 39]]
CVAT_ATTRIBUTES = format_tags("attributes", attribute=f"<name>rotation</name><value>{DEGREES}</value>")


def format_coco_object(bbox=(20, 10, 40, 40), **fields):
    document = json.loads(format_coco({"a.png": [("ship", BOX)]}, ["ship"]))
    document["annotations"][0] |= {"bbox": bbox, **fields}
    return json.dumps(document)


def format_cvat_shapes(shapes):
    return f'<annotations><image id="0" name="a.png" width="200" height="100">{shapes}</image></annotations>'


ROTATED_FILES = {
    "roLabelImg": (
        "voc",
        "Annotations/a.xml",
        format_voc([("ship", format_tags("robndbox", cx=100, cy=50, w=50, h=10, angle=RADIANS))]),
    ),
    "CVAT VOC": (
        "voc",
        "Annotations/a.xml",
        format_voc([("ship", format_tags("bndbox", xmin=75, ymin=45, xmax=125, ymax=55) + CVAT_ATTRIBUTES)]),
    ),
    "CVAT COCO": (
        "coco",
        "annotations/instances_default.json",
        format_coco_object([75, 45, 50, 10], attributes={"occluded": False, "rotation": DEGREES}),
    ),
    "CVAT XML": (
        "cvat",
        "annotations.xml",
        format_cvat_shapes(f'<box label="ship" xtl="75" ytl="45" xbr="125" ybr="55" rotation="{DEGREES}"/>'),
    ),
}


@pytest.fixture(autouse=True)
def image():
    return write_image("set/images/a.png")


@pytest.mark.parametrize("tool", ROTATED_FILES)
def test_a_rotated_box_gives_its_corners_and_their_bounding_box(tool):
    format_name, path, text = ROTATED_FILES[tool]
    write_file(f"set/{path}", text)
    (sample,) = load_split(format=format_name).require_usable().samples
    np.testing.assert_allclose(sample.labels.corners, [CORNERS])
    np.testing.assert_allclose(sample.labels.boxes.array, [[77, 31, 123, 69]])


def test_rotation_does_not_hide_a_negative_width():
    write_file("set/labels/a.xml", format_voc([("ship", format_tags("robndbox", cx=100, cy=50, w=-50, h=10, angle=1))]))
    with pytest.raises(SkyoloError, match="object 1: the box has a negative width"):
        read_objects(format="voc")


def test_published_rolabelimg_files_equal_their_yolo_obb_rows(real):
    keys = "val: images/val\nnames: [person, car, bicycle]\nignore: [DontCare]\naliases: {OtherVehicle: car}\n"
    splits = [
        read_split(
            load_dataset(write_file("d.yaml", keys + text), real / "hit-uav"), "val", BandConfig()
        ).require_usable()
        for text in ("format: voc\nlabels: Annotations", "")
    ]
    assert sum(len(sample.labels) for sample in splits[0].samples) == 1306
    for from_xml, from_rows in zip(splits[0].samples, splits[1].samples, strict=True):
        assert from_xml.labels.class_ids.tolist() == from_rows.labels.class_ids.tolist()
        # The rows start at any corner, so each corner is compared with the nearest one of its object.
        offsets = from_xml.labels.corners[:, :, None] - from_rows.labels.corners[:, None]
        assert (np.linalg.norm(offsets, axis=-1).min(-1) < 0.05).all()


def test_cvat_shapes():
    shapes = (
        '<tag label="cloudy"/><polyline label="road" points="1,1;9,9"/>'
        '<polygon label="ship" points="20.00,10.00;60.00,30.00;40.00,50.00"/>'
        '<ellipse label="car" cx="100" cy="50" rx="30" ry="10" rotation="90"/>'
        '<mask label="car" rle="0, 12" left="5" top="6" width="4" height="3"/>'
    )
    write_file("set/annotations.xml", format_cvat_shapes(shapes))
    expected = [("ship", BOX), ("car", [90, 20, 110, 80]), ("car", [5, 6, 9, 9])]
    assert read_objects(format="cvat", ignore="road") == {"images/a.png": expected}
    with pytest.raises(SkyoloError, match=r"a\.png, shape 2: a <polyline> has no box"):
        read_objects(format="cvat")
    write_file("set/annotations.xml", '<annotations><track id="0" label="ship"/></annotations>')
    with pytest.raises(SkyoloError, match="CVAT for images"):
        read_objects(format="cvat")


def test_a_cvat_project_has_one_name_in_two_subsets():
    images = ""
    for seed, (subset, name) in enumerate((("Train", "ship"), ("Test", "car"))):
        write_image(f"set/images/{subset}/frame_0.PNG", seed)
        images += (
            f'<image name="frame_0" subset="{subset}"><box label="{name}" xtl="20" ytl="10" xbr="60" ybr="50"/></image>'
        )
    write_file("set/annotations.xml", f"<annotations>{images}</annotations>")
    objects = read_objects("val", format="cvat", train="images/Train", val="images/Test")
    assert objects == {"images/Test/frame_0.PNG": [("car", BOX)]}


@pytest.mark.parametrize(("kpt_shape", "keypoints"), [([2, 2], ".9 .9 .8 .8"), ([2, 3], ".9 .9 2 0 0 0")])
def test_a_pose_row_gives_its_box(kpt_shape, keypoints):
    write_file("set/labels/a.txt", f"0 0.2 0.3 0.2 0.4 {keypoints}")
    expected = {"images/a.png": [("ship", BOX)]}
    assert read_objects(kpt_shape=kpt_shape) == expected
    with pytest.raises(SkyoloError, match="needs 56 values"):
        read_objects(kpt_shape=[17, 3])
    write_file("set/data.yaml", f"names: [ship, car]\nkpt_shape: {kpt_shape}")
    assert read_objects(yaml_path="configs/d.yaml", path="../set") == expected


def test_a_pose_row_without_kpt_shape_is_named():
    write_file("set/labels/a.txt", "0 0.2 0.3 0.2 0.4 .9 .9 2 0 0 0")
    with pytest.raises(SkyoloError, match=r"Put kpt_shape: \[2, 3\]"):
        read_objects()


def test_coco_nulls_repeated_images_and_the_ignore_field():
    document = json.loads(format_coco({"a.png": [("ship", BOX)], "./a.png": [("car", BOX)]}, ["ship", "car"]))
    document["images"][0] |= {"width": None, "height": None}
    document["annotations"][0] |= {"ignore": 1, "iscrowd": None, "area": None}
    write_file("set/c.json", json.dumps(document))
    (sample,) = load_split(format="coco", labels="c.json").require_usable().samples
    assert sample.labels.class_ids.tolist() == [0, 1]
    assert not sample.labels.is_difficult.any() and not sample.labels.is_crowd.any()


def test_coco_categories_with_one_id_are_refused():
    write_file("set/c.json", format_coco({"a.png": [("ship", BOX)]}, ["ship", "car"]).replace('"id": 2', '"id": 1'))
    with pytest.raises(SkyoloError, match="two of its categories have the same id"):
        read_objects(format="coco", labels="c.json")


@pytest.mark.parametrize(("version", "is_difficult"), [("DOTA", True), ("DOTA-v1.5", False)])
def test_difficult_objects_count_in_dota_v1_5_only(version, is_difficult):
    write_image("dota/val/images/P1.png")
    write_file("dota/val/labelTxt/P1.txt", "20 10 60 10 60 50 20 50 ship 1")
    (sample,) = read_split(load_dataset(f"{version}.yaml", "dota"), "val", BandConfig()).samples
    assert sample.labels.is_difficult.tolist() == [is_difficult]


@pytest.mark.parametrize("error_value", ["#VALUE!", "#N/A", "#DIV/0!", "#NAME?", "#REF!"])
def test_a_row_that_starts_with_a_spreadsheet_error_is_reported_and_a_comment_is_not(error_value):
    file = write_file("a.txt", f"# NAME of the site\n{error_value} 0.5 0.5 0.2 0.2\n")
    (issue,) = parse_lines(file, lambda line: parse_numbers(line.split()))
    assert issue.is_fatal and issue.location == "line 2" and error_value in issue.message
