"""Each image gets its own labels, and never those of another image with the same name."""

import shutil
from pathlib import Path

import pytest

from tests.helpers import write_file
from tests.label_writers import BOX, FILE_TYPES, format_coco, load_split, read_objects, write_image, write_labels
from utils.core.errors import SkyoloError
from utils.datasets.path_matching import PathMatcher

SHIP, CAR = [("ship", BOX)], [("car", BOX)]
SHIP_ROW, CAR_ROW = "0 0.2 0.3 0.2 0.4", "1 0.2 0.3 0.2 0.4"


def write_images(*paths):
    for seed, path in enumerate(paths):
        write_image(f"set/{path}", seed)


@pytest.mark.parametrize("file_type", FILE_TYPES)
def test_an_image_never_takes_the_labels_of_another_site(file_type):
    write_images("images/site1/1.tif", "images/site2/1.tif", "images/site2/2.tif")
    keys = write_labels(file_type, "set", {"site1/1.tif": SHIP, "site2/2.tif": CAR}, ["ship", "car"])
    keys["unlabelled"] = "background"
    site2 = {"images/site2/1.tif": [], "images/site2/2.tif": CAR}
    assert read_objects(**keys) == {"images/site1/1.tif": SHIP, **site2}
    assert read_objects("val", train="images/site1", val="images/site2", **keys) == site2
    assert read_objects(train="images/site2", **keys) == site2  # site1 is in no split


@pytest.mark.parametrize("file_type", ["yolo", "gpkg", "coco", "cvat"])
def test_labels_that_fit_two_images_are_refused(file_type):
    write_images("images/train/1.tif", "images/val/1.tif")
    keys = write_labels(file_type, "set", {"1.tif": SHIP}, ["ship", "car"]) | {"train": "images/train"}
    assert read_objects(**keys) == {"images/train/1.tif": SHIP}
    with pytest.raises(SkyoloError, match=r"could be those of .*train.1\.tif or of .*val.1\.tif"):
        read_objects(val="images/val", **keys)
    shutil.copy("set/images/train/1.tif", "set/images/val/1.tif")  # now either answer is right
    assert read_objects(val="images/val", **keys) == {"images/train/1.tif": SHIP}


def test_labels_beside_each_sites_images():
    write_images("a/rgb/1.png", "b/rgb/1.png", "c/rgb/1.png")
    write_file("set/a/boxes/1.txt", SHIP_ROW)
    write_file("set/c/boxes/1.txt", CAR_ROW)
    expected = {"a/rgb/1.png": SHIP, "b/rgb/1.png": [], "c/rgb/1.png": CAR}
    assert read_objects(train=".", labels=".") == read_objects(train=".", labels=["a/boxes", "c/boxes"]) == expected


def test_negative_images_do_not_take_the_labels_of_positive_ones():
    write_images("positive image set/001.png", "negative image set/001.png")
    write_file("set/ground truth/001.txt", "(20,10),(60,50),1")
    objects = read_objects(format="nwpu", train=".", labels="ground truth")
    assert objects == {"positive image set/001.png": SHIP, "negative image set/001.png": []}


def test_the_label_file_of_a_deleted_image_is_not_assigned_to_another_image():
    write_images("images/site1/2.png", "images/site2/1.png")
    write_file("set/labels/site1/1.txt", SHIP_ROW)
    with pytest.raises(SkyoloError, match=r"is among the labels of .*site1"):
        read_objects(labels="labels")
    assert read_objects(labels="labels/site1")["images/site2/1.png"] == SHIP


def test_one_images_label_file_is_not_shared_by_the_split():
    write_images("images/1.png", "images/2.png")
    write_file("set/1.txt", SHIP_ROW)
    assert read_objects(labels="1.txt") == {"images/1.png": SHIP, "images/2.png": []}


@pytest.mark.parametrize("file_type", ["gpkg", "coco"])
def test_every_listed_file_is_read(file_type):
    write_images("images/1.tif")
    name = "1.gpkg" if file_type == "gpkg" else "all.json"
    for directory, objects in (("a", SHIP), ("b", SHIP + CAR)):
        keys = write_labels(file_type, f"set/{directory}", {"1.tif": objects}, ["ship", "car"])
    files = [f"a/labels/{name}", f"b/labels/{name}"]
    assert read_objects(**keys | {"labels": files}) == {"images/1.tif": SHIP + CAR}
    with pytest.raises(SkyoloError, match=r"lists .*missing.*, which does not exist"):
        read_objects(**keys | {"labels": [files[0], f"missing/{name}"]})


def test_two_label_files_for_one_raster_are_refused():
    write_images("images/1.tif")
    for file_type in ("geojson", "gpkg"):
        write_labels(file_type, "set", {"1.tif": SHIP}, ["ship", "car"])
    with pytest.raises(SkyoloError, match="could be its labels"):
        read_objects(format="gis")


def test_an_upper_case_suffix_is_found():
    write_images("images/1.PNG")
    write_file("set/labels/1.TXT", SHIP_ROW)
    assert read_objects() == {"images/1.PNG": SHIP}


def test_coco_paths_from_another_machine_and_moved_images():
    write_images("images/train/1.png", "images/train/2.png", "images/3.png")
    write_file("set/c.json", format_coco({"D:\\data\\1.png": SHIP, "images/2.png": CAR}, ["ship", "car"]))
    assert read_objects(format="coco", labels="c.json") == {"images/train/1.png": SHIP, "images/train/2.png": CAR}


def test_accents_match_in_either_unicode_form():
    write_images("images/rive\u0301e.png")
    write_file("set/c.json", format_coco({"riv\u00e9e.png": [("ba\u0302teau", BOX)]}, ["ba\u0302teau"]))
    objects = read_objects(format="coco", labels="c.json", names=["b\u00e2teau"])
    assert list(objects.values()) == [[("b\u00e2teau", BOX)]]


def test_cvat_lists_point_into_their_own_export():
    write_images("obj_train_data/1.png", "../data/obj_train_data/1.png")
    write_file("set/obj_train_data/1.txt", SHIP_ROW)
    write_file("set/obj.names", "car\nship")
    write_file("set/train.txt", "data/obj_train_data/1.png")
    assert read_objects(train="train.txt") == {"obj_train_data/1.png": CAR}
    write_file("set/train.txt", "elsewhere/2.png")
    with pytest.raises(SkyoloError, match=r"line 1: there is no image 'elsewhere/2\.png'"):
        read_objects(train="train.txt")


def test_a_listed_stem_names_one_image():
    write_images("JPEGImages/site1/1.png", "JPEGImages/site2/1.png")
    write_file("set/labels/site2/1.txt", SHIP_ROW)
    write_file("set/default.txt", "site2/1")
    assert read_objects(train="default.txt") == {"JPEGImages/site2/1.png": SHIP}
    write_file("set/default.txt", "site2/1\n1")
    with pytest.raises(SkyoloError, match="line 2: '1' could be"):
        read_objects(train="default.txt")


def test_source_files_hold_everything_that_was_read():
    write_images("images/1.tif")
    keys = write_labels("shp", "set", {"1.tif": SHIP}, ["ship", "car"])
    write_file("set/base.yaml", "protocol: dota")
    write_file("set/list.txt", "images/1.tif")
    write_file("set/excluded.txt", "2")
    split = load_split(base="base.yaml", train={"images": "list.txt", "without": "excluded.txt"}, **keys)
    assert {file.resolve() for file in split.source_files} == set(
        filter(Path.is_file, Path("set").resolve().rglob("*"))
    )


def test_matching_many_images_of_one_name_takes_linear_work(monkeypatch):
    images = [Path(f"/set/flight{index}/rgb/1.png") for index in range(500)]
    labels = [Path(f"/set/flight{index}/boxes/1.txt") for index in range(500)]
    matcher, calls = PathMatcher(["labels"]), []
    get_parts = matcher._get_parts
    monkeypatch.setattr(matcher, "_get_parts", lambda directory: calls.append(directory) or get_parts(directory))
    assert matcher.assign_labels(images, labels) == {
        image: [label] for image, label in zip(images, labels, strict=True)
    }
    assert len(calls) < 5 * len(images)


def test_directories_are_merged_unless_they_are_versions_of_one_label_set():
    write_images("images/a.tif", "images/b.tif")
    write_file("set/v2/a.txt", SHIP_ROW), write_file("set/v1/b.txt", CAR_ROW)
    assert read_objects(labels=["absent", "v2", "v1"]) == {"images/a.tif": SHIP, "images/b.tif": CAR}
    write_file("set/v1/a.txt", CAR_ROW)
    assert read_objects(labels=["absent", "v2", "v1"]) == {"images/a.tif": SHIP, "images/b.tif": []}
