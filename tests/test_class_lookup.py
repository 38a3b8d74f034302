"""A class is found by its name, whatever the format, the class order or the flags."""

import json
from pathlib import Path

import numpy as np
import pytest

from models.checkpoints.info import ModelInfo
from skyolo.evaluation.predict import map_class_ids
from tests.helpers import write_file
from tests.label_writers import BOX, FILE_TYPES, HEIGHT, WIDTH, load_split, read_objects, write_image, write_labels
from utils.core.errors import SkyoloError
from utils.datasets.config import load_dataset

NAMES = ["ship", "storage tank", "small-vehicle", "plane", "港口"]
ROW = "0.2 0.3 0.2 0.4"  # BOX


def write_one_image(file_type, class_names, file_order):
    """One image with an object of each of `class_names`; returns the YAML's keys."""
    write_image("set/images/a.tif")
    objects = [(name, [10 * index, 0, 10 * index + 5, 5]) for index, name in enumerate(class_names)]
    return write_labels(file_type, "set", {"a.tif": objects}, file_order)


def read_names(**keys):
    return [name for objects in read_objects(**keys).values() for name, _ in objects]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("file_type", FILE_TYPES)
def test_the_same_objects_give_the_same_labels_in_any_format_and_class_order(file_type, seed):
    rng = np.random.default_rng(seed)
    objects_by_path = {}
    for index, path in enumerate(["1.tif", "site1/1.tif", "site2/1.tif", "site2/2.tif"]):
        write_image(f"set/images/{path}", index)
        origins = rng.uniform(0, (WIDTH - 40, HEIGHT - 40), (rng.integers(1, 8), 2))
        boxes = np.hstack([origins, origins + rng.uniform(1, 40, origins.shape)]).round(2).tolist()
        objects_by_path[path] = [(str(rng.choice(NAMES)), box) for box in boxes]
    file_order, yaml_order = (rng.permutation(NAMES).tolist() for _ in range(2))
    keys = write_labels(file_type, "set", objects_by_path, file_order)
    assert read_objects(names=yaml_order, **keys) == {f"images/{path}": item for path, item in objects_by_path.items()}


@pytest.mark.parametrize("file_type", FILE_TYPES)
def test_aliases_ignore_and_single_class_apply_to_every_format(file_type):
    keys = write_one_image(file_type, ["boat", "tree", "car", "van"], ["van", "car", "tree", "boat"])
    aliases = {"Boat": "ship", "van": "car"}
    assert read_names(names=["ship", "car", "van"], aliases=aliases, ignore=["tree"], **keys) == ["ship", "car", "car"]
    assert read_names(names=["ship", "car"], aliases=aliases, ignore=["tree", "car"], **keys) == ["ship"]
    assert read_names(names=["ship", "car"], ignore=["tree"], single_class=True, **keys) == ["ship"] * 3
    with pytest.raises(SkyoloError, match=r"the class 'tree'.* is not in names:"):
        read_names(aliases=aliases, **keys)


def test_class_ids_obey_aliases_ignore_and_single_class():
    write_image("set/images/a.png")
    write_file("set/labels/a.txt", "0 .1 .1 .1 .1\n1 .3 .3 .1 .1\n15 .5 .5 .1 .1")
    assert read_names(ignore=["ship", 15]) == ["car"]
    assert read_names(aliases={15: "car"}) == ["ship", "car", "car"]
    assert read_names(single_class=True, ignore=["car"]) == ["ship", "ship"]
    # Roboflow sorts numeric names as text. A row's number is still an index, and ignore: still takes a name.
    assert read_names(names=["1", "10", "0", *"abcdefghijklm"], ignore=["1"]) == ["10", "m"]
    write_file("set/ground truth/a.txt", "(1,1),(5,5),1\n(9,9),(15,15),2\n(20,20),(25,25),3")
    assert read_names(format="nwpu", ignore=[1, 3]) == ["car"]


@pytest.mark.parametrize(
    ("list_path", "list_text"),
    [
        ("data.yaml", "train: ../train/images\nnc: 2\nnames: [car, ship]\nroboflow: {version: 2}"),
        ("data.yaml", "path: /content/b\ntrain: train/images\nnames: {0: Car, 1: Ship}"),
        ("classes.txt", "\ufeffcar\r\nship\r\n\r\n"),
        ("train/labels/classes.txt", "car\nship\nunused"),
        ("obj.names", "car\nship"),
        ("Classes.TXT", "car\nship"),
    ],
)
def test_two_exports_in_different_class_orders_are_mapped_by_name(list_path, list_text):
    for export in "ab":
        write_image(f"set/{export}/train/images/1.png")
        write_file(f"set/{export}/train/labels/1.txt", f"0 {ROW}")
    write_file("set/a/classes.txt", "ship\ncar")
    list_file = write_file(f"set/b/{list_path}", list_text)
    train = ["a/train/images", "b/train/images"]
    assert read_names(train=train) == ["ship", "car"]
    assert list_file.absolute() in load_split(train=train).source_files


def test_classes_may_be_renamed_only_while_all_labels_share_one_list():
    for export, text in (("a", "boat\ncar"), ("b", "truck\ncar")):
        write_image(f"set/{export}/images/1.png")
        write_file(f"set/{export}/labels/1.txt", f"0 {ROW}")
        write_file(f"set/{export}/classes.txt", text)
    assert read_objects(train="a/images") == {"a/images/1.png": [("ship", BOX)]}
    with pytest.raises(SkyoloError, match=r"the class 'truck' \(id 0 in .*classes.txt\) is not in names:"):
        read_objects("val", train="a/images", val="b/images")


def test_the_yaml_of_another_dataset_is_no_class_list():
    for directory in ("set/images", "set/other/images"):
        write_image(f"{directory}/1.png")
    write_file("set/labels/1.txt", f"0 {ROW}")
    write_file("set/data.yaml", "train: other/images\nnames: [car, ship]")
    write_file("classes.txt", "car\nship")
    assert read_names() == ["ship"]
    assert read_names(yaml_path="configs/d.yaml", path="../set") == ["ship"]


def test_an_unreadable_class_list_is_reported_once():
    for stem in "12":
        write_image(f"set/images/{stem}.png")
        write_file(f"set/labels/{stem}.txt", f"0 {ROW}")
    write_file("set/labels/classes.txt", "船\n车".encode("gbk"))
    assert [(issue.file.name, issue.is_fatal) for issue in load_split().issues] == [("classes.txt", True)]


def test_nc_of_a_base_does_not_count_new_names():
    write_file("base.yaml", "nc: 1\nnames: [a]")
    assert load_dataset(write_file("d.yaml", "base: base.yaml\nnames: [a, b]")).names == ("a", "b")


def test_the_classes_of_weights_use_the_same_lookup():
    info = ModelInfo(names=("ship", "car", "van"))
    dataset = load_dataset(write_file("d.yaml", "names: [ship, car, van]\nignore: [ship]\naliases: {van: car}"))
    assert map_class_ids(info, dataset).tolist() == [-1, 1, 1]
    assert map_class_ids(ModelInfo(names=("tree", "Ship")), dataset, single_class=True).tolist() == [0, -1]


def test_coco_category_ids_follow_aliases():
    keys = write_one_image("coco", ["boat"], ["car", "tree", "boat"])
    assert json.loads(Path(keys["labels"]).read_text())["categories"][2] == {"id": 3, "name": "boat"}
    assert load_split(aliases={"boat": "ship"}, **keys).category_ids == [3, 1]
