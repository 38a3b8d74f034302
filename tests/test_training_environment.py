"""Training on other devices, beside other programs and inside the caller's process."""

import random
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from skyolo import SkyoloError, train
from skyolo.training.hyp import load_hyp
from skyolo.training.image_cache import TrainingImages
from skyolo.training.loggers import plot_training_labels
from tests.helpers import QUICK, TINY, draw_boxes, make_labels, write_file
from tests.test_training import RUN, stop_in_epoch
from utils.datasets.split import Sample
from utils.io.imagery.bands import BandConfig

QUICK_KEYWORDS = {"cfg": TINY, "weights": "", "imgsz": 64, "batch_size": 4, "epochs": 1, "noplots": True}


def build_images(cache, boxes=((0, 0, 8, 8),)):
    sample = Sample(write_file("a.png", draw_boxes((64, 32), [(0, 0, 8, 8)])), (64, 32), make_labels(boxes))
    return TrainingImages([sample], np.ones((1, 2)), BandConfig(), cache)


def test_train_leaves_the_callers_state_alone(data, monkeypatch, request):
    cudnn = torch.backends.cudnn

    def get_state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()  # noqa: NPY002
        return generators, cudnn.deterministic, cudnn.benchmark, cudnn.conv.fp32_precision, torch.get_num_threads()

    monkeypatch.setattr(cudnn, "benchmark", True)
    request.addfinalizer(partial(setattr, cudnn.conv, "fp32_precision", cudnn.conv.fp32_precision))
    cudnn.conv.fp32_precision = "ieee"
    torch.manual_seed(123)
    expected, observed = get_state(), []
    stop_in_epoch(monkeypatch, 0, lambda images: observed.extend(get_state()[1:4]) or images)
    with torch.no_grad():
        train(data=data, **QUICK_KEYWORDS | {"batch_size": -1})
        assert not torch.is_grad_enabled()
    assert observed == [True, False, "ieee"]
    assert get_state() == expected


def test_an_unwritable_cache_directory_names_the_fix(cli, data, monkeypatch):
    monkeypatch.setenv(
        "SKYOLO_CACHE", str(write_file("home", "not a directory") / "cache")
    )  # permissions do not bind root
    assert "Set SKYOLO_CACHE to a writable" in cli("train", "--data", data, *QUICK, "--cache", "disk", status=1)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[:-100],
        lambda content: bytes(len(content)),
        lambda content: content.replace(b"(32, 64", b"(64, 32"),
        lambda content: content.replace(b"3), }", b"3 ,  "),
    ],
)
def test_a_corrupt_cache_file_is_replaced(corrupt):
    images = build_images("disk")
    images.fill_cache(1)
    (cache_file,) = Path("cache").rglob("*.npy")
    content = cache_file.read_bytes()
    assert corrupt(content) != content
    cache_file.write_bytes(corrupt(content))
    np.testing.assert_array_equal(images.read_image(0), draw_boxes((64, 32), [(0, 0, 8, 8)]))
    assert cache_file.read_bytes() == content


def test_a_locked_results_file_does_not_stop_training(cli, data, monkeypatch):
    original_replace, is_locked = Path.replace, iter([False, True, True])

    def replace_unless_locked(source, target):
        if Path(target).name == "results.csv" and next(is_locked, False):
            raise PermissionError(13, "Access is denied")  # as on Windows
        return original_replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_unless_locked)
    assert cli("train", "--data", data, *QUICK, "--epochs", 3).count("Training continues") == 1
    assert len((RUN / "results.csv").read_text().splitlines()) == 4 and not (RUN / "results2.csv").exists()


def test_a_results_file_saved_by_the_user_is_kept(cli, data, monkeypatch):
    stop_in_epoch(monkeypatch, 1, lambda images: write_file(RUN / "results.csv", "my notes") and images)
    assert "results2.csv" in cli("train", "--data", data, *QUICK, "--epochs", 2)
    assert (RUN / "results.csv").read_text() == "my notes"
    assert len((RUN / "results2.csv").read_text().splitlines()) == 3


def test_a_running_run_cannot_be_resumed(cli, data, monkeypatch):
    def resume_concurrently(images):
        with pytest.raises(SkyoloError, match="in use"):
            train(resume=RUN)
        return images

    stop_in_epoch(monkeypatch, 0, resume_concurrently)
    cli("train", "--data", data, *QUICK, "--epochs", 1)


def test_boxes_of_one_size_are_plotted():
    boxes = [(x, x, x + 3.2, x + 1.6) for x in (0.1, 1.3, 7.7, 20.9)]
    plot_training_labels(Path("run"), build_images(None, boxes), ("tree",))
    assert Path("run/labels_correlogram.jpg").is_file()


def test_the_optimizer_name_takes_any_case():
    assert load_hyp(write_file("a.yaml", "optimizer: adamw")).optimizer == "AdamW"
    with pytest.raises(SkyoloError, match="expected one of SGD, Adam, AdamW, Muon, got 'lion'"):
        load_hyp(write_file("a.yaml", "optimizer: lion"))
