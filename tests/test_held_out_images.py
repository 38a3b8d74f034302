"""The val split of photos that have none."""

import shutil
from pathlib import Path

import pytest

from skyolo.datasets import load_selected_dataset
from skyolo.options.train import TrainOptions
from tests.helpers import write_file
from tests.label_writers import write_image
from utils.core.errors import SkyoloError
from utils.datasets.saved_split import save_split
from utils.datasets.split import read_splits
from utils.io.imagery.bands import BandConfig


def write_photos(stems, class_id=0):
    for stem in stems:
        write_image(f"set/images/{stem}.png")
        write_file(f"set/labels/{stem}.txt", f"{class_id} 0.5 0.5 0.2 0.2")
    write_file("set/d.yaml", "train: images\nnames: [ship, car]")


def read_both(data="set/d.yaml", **values):
    return read_splits(
        load_selected_dataset(TrainOptions(data=data, **values), "train"), ("train", "val"), BandConfig()
    )


def list_stems(split):
    return {sample.path.stem for sample in split.samples}


def test_a_fifth_is_held_out_whatever_the_seed_and_the_location():
    write_photos(range(18))
    write_photos(["rare1", "rare2"], class_id=1)
    train, val = map(list_stems, read_both())
    assert (len(train), len(val), len(train | val)) == (16, 4, 20)
    assert len(val & {"rare1", "rare2"}) == 1
    shutil.copytree("set", "moved")
    assert list_stems(read_both("moved/d.yaml", seed=5)[1]) == val
    assert len(read_both(val_fraction=0.5)[1].samples) == 10


def test_the_tiles_of_a_scene_stay_together():
    write_photos([f"P{scene}__1__0___{offset}" for scene in range(5) for offset in (0, 256)])
    val_stems = list_stems(read_both()[1])
    assert len(val_stems) == 2 and len({stem[:2] for stem in val_stems}) == 1


def test_a_run_keeps_its_val_images_when_images_are_added():
    write_photos(range(10))
    val = read_both()[1]
    save_split(Path("run"), val.records)
    write_photos(range(10, 30))
    assert list_stems(read_both(weights="run/weights/best.pt")[1]) == list_stems(val)


def test_one_image_cannot_be_split():
    write_photos([0])
    with pytest.raises(SkyoloError, match="--val-fraction 0"):
        read_both()
    assert read_both(val_fraction=0)[1].is_training_data
