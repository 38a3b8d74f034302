"""Training drops no label or background image silently, and trains on no val image."""

import math
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pytest

from models.checkpoints.checkpoint import load_checkpoint
from skyolo import SkyoloError, train
from skyolo.options.train import TrainOptions
from skyolo.training.consistency import check_ranks_agree
from skyolo.training.data import load_training_data
from skyolo.training.image_cache import TrainingImages
from skyolo.training.label_audit import CROWD, UNCROPPED, UNRESOLVED, count_unusable_labels
from tests.helpers import FIXTURES, QUICK, TINY, draw_boxes, make_labels, write_file
from tests.test_training import LAST, RUN
from utils.datasets.config import load_dataset
from utils.datasets.split import Sample, Split
from utils.io.imagery.bands import BandConfig


def build_images(samples, scale=1.0):
    return TrainingImages(samples, np.full((len(samples), 2), scale), BandConfig(), None)


def test_a_model_learns_thin_objects():
    rng = np.random.default_rng(0)
    for split, image_count in ("train", 64), ("val", 8):
        for index in range(image_count):
            boxes = [
                (x, y, x + 24, y + 2) for x, y in (rng.integers((32, 24), size=(2, 2)) + [[0, 0], [0, 32]]).tolist()
            ]
            write_file(f"images/{split}/{index}.png", draw_boxes((64, 64), boxes))
            rows = [f"0 {(x + 12) / 64} {(y + 1) / 64} {24 / 64} {2 / 64}" for x, y, _, _ in boxes]
            write_file(f"labels/{split}/{index}.txt", "\n".join(rows))
    data = write_file("data.yaml", "train: images/train\nval: images/val\nnames: [pipe]")
    hyp = write_file("hyp.yaml", "{optimizer: Muon, muon_lr: 0.01, nominal_batch: 8, warmup_min_batches: 0, scale: 0}")
    run = train(cfg=TINY, weights="", data=data, hyp=hyp, imgsz=64, epochs=25, batch_size=8, noval=True, noplots=True)
    assert run.metrics.map50 > 0.5


def test_unusable_labels_are_counted_by_reason():
    boxes = [[0, 0, 50, 50], [0, 0, 3, 3], [9, 9, 12, 12], [0, 0, 90, 90], [0, 500, 2000, 510]]
    labels = make_labels(boxes, [0, 1, 1, 0, 2], crowd=[False, False, False, True, False])
    scene = Sample(Path("a.png"), (2000, 2000), labels)
    crop = replace(scene, size=(512, 512), labels=labels[np.arange(3)], window=(0, 0, 512, 512))
    counts = count_unusable_labels(Split("train", [scene]), build_images([crop], 0.25))
    assert counts == {UNRESOLVED: {1: 2}, CROWD: {0: 1}, UNCROPPED: {2: 1}}


def test_a_class_with_no_usable_label_is_an_error(cli, dataset_copy):
    write_file(dataset_copy, dataset_copy.read_text().replace("truck", "truck, mast"))
    label_file = dataset_copy.parent / "labels/train/train0000.txt"
    flags = "--data", dataset_copy, *QUICK, "--epochs", 1
    write_file(label_file, label_file.read_text() + "\n3 0.5 0.5 0.01 0.01")
    output = cli("train", *flags, status=1)
    assert "no label of mast" in output and "raise --imgsz" in output
    write_file(label_file, label_file.read_text() + "\n3 0.2 0.5 0.1 0.1")
    assert "1 of 29 labels (1 mast) are not used" in cli("train", *flags)


def test_copies_of_val_images_are_excluded_from_training(cli, dataset_copy):
    for file in dataset_copy.parent.glob("*/val/val000[01].*"):
        shutil.copy(file, file.parent.parent / "train" / f"copy_{file.name}")
    output = cli("train", "--data", dataset_copy, *QUICK, "--epochs", 1)
    assert "train: 12 images" in output and "also in val (2x)" in output


def test_scores_of_training_images_are_marked_and_select_no_checkpoint(cli, dataset_copy, weights):
    write_file(dataset_copy, dataset_copy.read_text().replace("images/val", "images/train"))
    hyp = write_file("destructive.yaml", "optimizer: Adam\nlr0: 0.2\nwarmup_min_batches: 0")
    output = cli("train", "--data", dataset_copy, "--weights", weights, "--hyp", hyp, "--epochs", 2, "--noplots")
    assert "seconds  (coco protocol, training images)" in output
    assert len(load_checkpoint(RUN / "weights/best.pt").history) == 2


def test_a_val_split_without_objects_is_unscored(cli, dataset_copy):
    for label_file in dataset_copy.parent.glob("labels/val/*.txt"):
        label_file.write_text("")
    cli("train", "--data", dataset_copy, *QUICK[:-1], "--epochs", 3, "--patience", 1)
    history = load_checkpoint(RUN / "weights/best.pt").history
    assert [math.isnan(row["metrics/mAP_0.5"]) for row in history] == [True] * 3


def test_a_version_1_run_that_trained_on_a_val_image_resumes(cli):
    root = Path(shutil.copytree(FIXTURES / "v1" / "stopped", "stopped"))
    shutil.copy(root / "data/images/val/val0000.jpg", root / "data/images/train/train0000.jpg")
    assert "scores are too high" in cli("train", "--resume", root / "run", "--data", root / "data/data.yaml")
    assert len(load_checkpoint(root / "run" / LAST.relative_to(RUN)).history) == 4


@dataclass
class FakeDistributedContext:
    """Two ranks that call `gather` in sequence."""

    world_size: int = 2
    values: list = field(default_factory=list)

    def all_gather_object(self, value):
        self.values.append(value)
        return self.values


@pytest.mark.parametrize("difference", [None, "val split", "train split", "weights", "--epochs"])
def test_ranks_with_different_inputs_are_refused(data, dataset_copy, weights, difference):
    def check_rank(dataset_yaml, checkpoint, epochs):
        options = TrainOptions(epochs=epochs)
        training_data = load_training_data(load_dataset(dataset_yaml), options, 64, BandConfig(), None)
        check_ranks_agree(distributed, training_data, checkpoint, options)

    distributed, checkpoint = FakeDistributedContext(), load_checkpoint(weights)
    check_rank(data, checkpoint, 1)
    if difference == "val split":
        (dataset_copy.parent / "images/val/val0000.jpg").unlink()
    if difference == "train split":
        label_file = dataset_copy.parent / "labels/train/train0000.txt"
        label_file.write_text(f"{(int(label_file.read_text()[0]) + 1) % 3}{label_file.read_text()[1:]}")
    arguments = dataset_copy, None if difference == "weights" else checkpoint, 1 + (difference == "--epochs")
    if difference is None:
        check_rank(*arguments)
    else:
        with pytest.raises(SkyoloError, match=f"differ in their {difference}"):
            check_rank(*arguments)
