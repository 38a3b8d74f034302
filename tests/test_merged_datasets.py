"""--data A.yaml B.yaml."""

import numpy as np
import pytest
import yaml

from skyolo.datasets import load_selected_dataset
from skyolo.jobs import serialize_options
from skyolo.options.train import TrainOptions
from skyolo.training.data import load_training_data
from tests.helpers import make_detections, write_file
from tests.label_writers import BOX, write_image, write_labels
from utils.core.errors import SkyoloError
from utils.datasets.classes import IGNORED_CLASS_ID, ClassLookup
from utils.datasets.split import read_split
from utils.io.imagery.bands import BandConfig


def write_dataset(name, file_type, object_names, names, **keys):
    """Write a train image and a val image, each with one object for each of `object_names`."""
    objects = [(object_name, np.add(BOX, index).tolist()) for index, object_name in enumerate(object_names)]
    for split in ("train", "val"):
        write_image(f"{name}/images/{split}/{split}.png", seed=list(f"{name}{split}".encode()))
    paths = ("train/train.png", "val/val.png")
    format_keys = write_labels(file_type, name, dict.fromkeys(paths, objects), object_names)
    config = {"train": "images/train", "val": "images/val", "names": names} | format_keys | keys
    return write_file(f"{name}/{name}.yaml", yaml.safe_dump(config))


def load_merged(*files, **values):
    return load_selected_dataset(TrainOptions(data=files, **values), "train")


def list_names(dataset, sample):
    return [dataset.names[class_id] for class_id in sample.labels.class_ids]


@pytest.fixture
def files():
    aliases = {"van": "car"}
    first = write_dataset(
        "a", "yolo", ["van", "Storage Tank", "dog"], ["car", "van", "Storage Tank"], aliases=aliases, ignore="dog"
    )
    second = write_dataset("b", "voc", ["ship", "storage-tank", "car"], ["ship", "storage-tank", "car"], ignore="car")
    return first, second


def test_classes_are_merged_by_name_after_aliases_and_ignore(files):
    dataset = load_merged(*files)
    assert dataset.names == ("car", "Storage Tank", "ship")
    first, second = read_split(dataset, "train", BandConfig()).require_usable().samples
    assert (list_names(dataset, first), first.labeled_class_ids) == (["car", "Storage Tank"], (0, 1))
    assert (list_names(dataset, second), second.labeled_class_ids) == (["ship", "Storage Tank"], (1, 2))
    weights_class_ids = list(map(ClassLookup(dataset.config).get_class_id, ["van", "dog", "car", "bus"]))
    assert weights_class_ids == [0, IGNORED_CLASS_ID, 0, None]


def test_a_class_is_not_scored_where_it_is_not_labeled(files):
    samples = read_split(load_merged(*files), "val", BandConfig()).samples
    detections = make_detections([BOX] * 3, [0, 1, 2])
    assert [sample.select_scored(detections).class_ids.tolist() for sample in samples] == [[0, 1], [1, 2]]


def test_each_dataset_keeps_its_own_crop_size(files):
    cropped = write_dataset("c", "coco", ["ship"], ["ship"], crop=64)
    options = TrainOptions(data=[files[0], cropped])
    images = load_training_data(load_selected_dataset(options, "train"), options, 128, BandConfig(), None).images
    assert images.samples[0].window is None and images.scales[0].tolist() == [0.64, 0.64]
    assert all(max(crop.size) <= 64 and crop.labeled_class_ids == (2,) for crop in images.samples[1:])
    assert set(images.scales[1:].ravel()) == {2}


def test_a_dataset_whose_val_is_its_train_trains_and_is_not_scored(files):
    options = TrainOptions(data=[files[0], write_dataset("c", "voc", ["ship"], ["ship"], val="images/train")])
    data = load_training_data(load_selected_dataset(options, "train"), options, 128, BandConfig(), None)
    assert [sample.dataset_index for sample in data.images.samples] == [0, 1]
    assert [sample.dataset_index for sample in data.val.samples] == [0] and data.may_choose_by_val


def test_one_dataset_is_stored_as_a_string_and_several_as_a_list(files):
    paths = [str(file.absolute()) for file in files]
    for data, expected in ((files[0], paths[0]), (files, paths)):
        stored = serialize_options(TrainOptions(data=data))
        assert stored["data"] == expected and serialize_options(TrainOptions.from_values(stored)) == stored


def test_ambiguous_flags_are_refused(files):
    with pytest.raises(SkyoloError, match="one directory for each of the 2"):
        load_merged(*files, data_root="a")
    with pytest.raises(SkyoloError, match="same dataset twice"):
        load_merged(files[0], files[0])
