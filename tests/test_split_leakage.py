"""Validation images stay out of training, and scores of training images say so."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import write_file
from tests.label_writers import load_split, write_image
from utils.core.errors import SkyoloError
from utils.datasets import duplicates
from utils.datasets.duplicates import find_duplicates
from utils.datasets.leakage import separate_splits


def write_and_separate_splits(seeds_by_path, **keys):
    """The splits of images whose content their seeds decide. BMP files all have the same size."""
    for path, seed in seeds_by_path.items():
        write_image(f"set/images/{path}.bmp", seed)
        write_file(f"set/labels/{path}.txt", "0 .5 .5 .1 .1")
    keys = {"train": "images/train", "val": "images/val"} | keys
    return separate_splits(load_split("train", **keys), load_split("val", **keys))


@pytest.mark.parametrize(
    ("train_stem", "train_seed", "val_stem", "reason"),
    [
        ("copy", 1, "a", "an image that is also in val"),
        ("a_jpg.rf.0f3c", 2, "a_jpg.rf.9d1e", "a Roboflow variant of an image that is in val"),
        ("P1__1__0___0", 2, "P1", "a tile of a scene that is in val"),
        ("P1", 2, "P1__1__0___0", "a scene that has tiles in val"),
        ("P1__1__0___0_png.rf.0f3c", 2, "P1__1__824___0_png.rf.9d1e", "a Roboflow variant of an image that is in val"),
    ],
)
def test_leaking_images_are_excluded_and_counted(train_stem, train_seed, val_stem, reason):
    train, val = write_and_separate_splits({"train/kept": 0, f"train/{train_stem}": train_seed, f"val/{val_stem}": 1})
    assert [sample.path.stem for sample in train.samples] == ["kept"]
    assert train.format_summary() == f"train: 1 images, 1 objects; left out {reason} (1x)"
    assert (val.name, val.is_training_data, len(val.samples)) == ("val", False, 1)


def test_val_inside_train_is_excluded():
    train, _ = write_and_separate_splits({"train/1": 0, "val/2": 1}, train="images")
    assert [sample.path.stem for sample in train.samples] == ["1"]


def test_different_images_with_one_name_are_kept():
    train, _ = write_and_separate_splits({"train/1": 0, "val/1": 1, "train/b_jpg.rf.0f3c": 2, "val/a_jpg.rf.0f3c": 3})
    assert len(train.samples) == 2 and not train.issues


def test_a_train_split_inside_val_is_refused():
    train, _ = write_and_separate_splits({"train/1": 0, "val/2": 1}, val="images")
    with pytest.raises(SkyoloError, match="every training image is in val"):
        train.require_usable()


@pytest.mark.parametrize("val", ["images/train", "images/val"])
def test_equal_splits_are_kept_and_named(val):
    train, val = write_and_separate_splits({"train/1": 0, "train/2": 1, "val/a": 1, "val/b": 0}, val=val)
    assert (len(train.samples), val.is_training_data, val.name) == (2, True, "val (training images)")


def test_val_reports_that_it_scored_training_images(cli, dataset_copy, weights):
    for directory in ("images", "labels"):
        shutil.rmtree(dataset_copy.parent / directory / "train")
        shutil.copytree(dataset_copy.parent / directory / "val", dataset_copy.parent / directory / "train")
    assert "Split: val (training images)" in cli("val", "--data", dataset_copy, "--weights", weights, "--noplots")
    assert json.loads(Path("runs/val/exp/metrics.json").read_text())["split"] == "val (training images)"


def test_share_keeps_roboflow_variants_together():
    seeds = {f"{index // 3}_jpg.rf.{index}": index for index in range(12)}
    train, val = write_and_separate_splits(
        seeds, train={"images": "images", "share": [0, 0.5]}, val={"images": "images", "share": [0.5, 1]}
    )
    assert (len(train.samples), len(val.samples), train.issues) == (6, 6, [])


def test_only_files_with_equal_size_and_sample_are_hashed(monkeypatch):
    contents = [np.random.default_rng(seed).bytes(50_000) for seed in range(6)]
    first = [write_file(f"first/{index}.tif", content) for index, content in enumerate(contents[:4])]
    second = [write_file(f"second/{index}.tif", content) for index, content in enumerate(contents[3:])]
    second.append(write_file("second/edited.tif", contents[0][:-2] + b"xx"))
    hashed, hash_content = [], duplicates._hash_content
    monkeypatch.setattr(duplicates, "_hash_content", lambda path: hashed.append(path) or hash_content(path))
    assert find_duplicates(first, second) == {first[3], second[0]}
    assert set(hashed) == {first[0], first[3], second[0], second[3]}


def test_equal_vrt_text_in_two_directories_is_two_images():
    first, second = (write_file(f"{name}/mosaic.vrt", "<VRTDataset/>") for name in ("train", "val"))
    assert not find_duplicates([first], [second])
