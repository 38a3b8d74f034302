import csv
import errno
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from models.checkpoints.checkpoint import load_checkpoint
from models.losses.config import LossConfig
from skyolo import train
from skyolo.synthetic import write_dataset
from skyolo.training.distributed import DistributedContext
from skyolo.training.loggers import METRICS
from skyolo.training.scoring import score_epoch
from skyolo.training.step import TrainStep
from skyolo.training.trainer import Trainer
from tests.helpers import FIXTURES, QUICK, ROOT, TINY, have_same_weights, read_directory, run_python, write_file
from utils.datasets.config import load_dataset
from utils.datasets.split import read_split

RUN = Path("runs/train/exp")
LAST = RUN / "weights/last.pt"


def stop_in_epoch(monkeypatch, epoch, action):
    """Replace the images of the second batch of `epoch` by `action(images)`, once."""
    step = TrainStep.__call__

    def run_step(self, images, targets, current_epoch, batch_index):
        if (current_epoch, batch_index) == (epoch, 1):
            monkeypatch.setattr(TrainStep, "__call__", step)
            images = action(images)
        return step(self, images, targets, current_epoch, batch_index)

    monkeypatch.setattr(TrainStep, "__call__", run_step)


def raise_interrupt(_):
    raise KeyboardInterrupt


def test_a_run_writes_yolov5s_files_and_does_not_modify_the_data(cli, data):
    before = read_directory(data.parent)
    cli("train", "--data", data, *QUICK[:-1], "--epochs", 2, "--save-period", 1)
    expected = {
        "weights/last.pt",
        "weights/best.pt",
        "weights/epoch1.pt",
        "opt.yaml",
        "hyp.yaml",
        "results.png",
        "labels.jpg",
    }
    expected |= {
        "labels_correlogram.jpg",
        "train_batch2.jpg",
        "val_batch0_pred.jpg",
        "confusion_matrix.png",
        "PR_curve.png",
    }
    assert expected <= read_directory(RUN).keys()
    rows = list(csv.reader((RUN / "results.csv").read_text().splitlines()))
    expected_columns = (
        "epoch train/box_loss train/obj_loss train/cls_loss metrics/precision metrics/recall metrics/mAP_0.5 "
        "metrics/mAP_0.5:0.95 val/box_loss val/obj_loss val/cls_loss x/lr0 x/lr1 x/lr2"
    )
    assert rows[0] == [name.rjust(20) for name in expected_columns.split()] and rows[2][0] == "1".rjust(20)
    checkpoint = load_checkpoint(LAST)
    assert (checkpoint.info.imgsz, checkpoint.info.scale, checkpoint.training) == (64, 0.5, None)
    assert read_directory(data.parent) == before


def test_the_validation_loss_pairs_each_image_with_its_own_labels(data, weights):
    checkpoint = load_checkpoint(weights)
    network, samples = (
        checkpoint.build_model(),
        read_split(load_dataset(data), "val", checkpoint.info.band_config).samples,
    )
    criterion, context = network.head.build_criterion(LossConfig(), 128), DistributedContext(torch.device("cpu"))

    def compute_box_loss(selected_samples):
        return score_epoch(network, checkpoint.info, criterion, selected_samples, 0, context).losses["box_loss"]

    assert compute_box_loss(samples) == pytest.approx(np.mean([compute_box_loss([sample]) for sample in samples]))


def test_a_model_learns_from_scratch(tmp_path):
    data = write_dataset(tmp_path / "set", {"train": 160, "val": 16}, 96)
    run = train(cfg=TINY, weights="", data=data, imgsz=96, epochs=20, batch_size=8, noval=True, noplots=True)
    assert run.metrics.map50 > 0.6


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW", "Muon"])
def test_resuming_is_bit_exact_even_after_a_move(cli, data, monkeypatch, optimizer):
    flags = (
        "--data",
        data,
        *QUICK,
        "--epochs",
        4,
        "--optimizer",
        optimizer,
        "--image-weights",
        "--hyp",
        write_file("h.yaml", "anchors: 2"),
    )
    assert "Fitted anchors" in cli("train", *flags, "--name", "uninterrupted", "--workers", 0)
    stop_in_epoch(monkeypatch, 2, raise_interrupt)
    assert "--resume" in cli("train", *flags, status=130)
    moved = RUN.rename("moved")
    (moved / "results.csv").unlink()
    assert "cannot change --epochs (it was 4)" in cli("train", "--resume", moved, "--epochs", 100, status=1)
    cli("train", "--resume", moved / "weights/last.pt", "--workers", 2, "--epochs", 4)
    for name in ("last.pt", "best.pt"):
        assert have_same_weights(moved / "weights" / name, f"runs/train/uninterrupted/weights/{name}")
    assert (moved / "results.csv").read_text() == Path("runs/train/uninterrupted/results.csv").read_text()
    assert "has finished" in cli("train", "--resume", moved)


def test_a_killed_run_resumes_to_the_same_weights(cli, data):
    flags = ("--data", data, *QUICK, "--epochs", 12)
    cli("train", *flags, "--project", "uninterrupted")
    with subprocess.Popen([sys.executable, ROOT / "train.py", *map(str, flags)], stderr=subprocess.DEVNULL) as process:
        while not (RUN / "weights/best.pt").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert "Resuming" in cli("train", "--resume")
    assert have_same_weights(LAST, "uninterrupted/exp/weights/last.pt")


def test_a_non_finite_loss_stops_the_run(cli, data, monkeypatch):
    stop_in_epoch(monkeypatch, 1, lambda images: images * np.nan)
    assert "stopped being finite in epoch 1" in cli("train", "--data", data, *QUICK, "--epochs", 3, status=1)
    checkpoint = load_checkpoint(LAST)
    assert len(checkpoint.history) == 1 and all(tensor.isfinite().all() for tensor in checkpoint.weights.values())


def test_a_full_disk_keeps_the_last_checkpoint(cli, data, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    stop_in_epoch(monkeypatch, 1, lambda images: monkeypatch.setattr(os, "fsync", raise_disk_full) or images)
    assert "No space left" in cli("train", "--data", data, *QUICK, "--epochs", 3, status=1)
    assert len(load_checkpoint(LAST).history) == 1 and not list(RUN.rglob(".partial*"))


def test_out_of_memory_says_what_to_lower(cli, data, monkeypatch):
    stop_in_epoch(monkeypatch, 0, lambda _: torch.empty(2**50))
    assert "Lower --batch-size" in cli("train", "--data", data, *QUICK, status=1)


def test_early_stopping_unless_the_scored_split_is_the_test_split(cli, dataset_copy, monkeypatch):
    monkeypatch.setattr(Trainer, "_validate", lambda self, _: dict.fromkeys(METRICS, 1 / (1 + len(self.history))))
    flags = ("--data", dataset_copy, *QUICK, "--epochs", 5, "--patience", 2, "--exist-ok")
    cli("train", *flags)
    assert [len(load_checkpoint(RUN / "weights" / name).history) for name in ("best.pt", "last.pt")] == [1, 3]
    write_file(dataset_copy, dataset_copy.read_text() + "test: images/val")
    cli("train", *flags)
    assert len(load_checkpoint(RUN / "weights/best.pt").history) == 5


def test_fine_tuning_with_frozen_rows(cli, data, weights):
    flags = (
        "--rect",
        "--multi-scale",
        "--cos-lr",
        "--cache",
        "disk",
        "--label-smoothing",
        0.1,
        "--nosave",
        "--noval",
        "--batch",
        -1,
    )
    assert "Transferred 100.0%" in cli(
        "train", "--data", data, "--weights", weights, "--epochs", 2, "--freeze", 2, "--noplots", *flags
    )
    before, after = (load_checkpoint(path).weights for path in (weights, RUN / "weights/best.pt"))
    assert [torch.equal(before[f"model.{row}.conv.weight"], after[f"model.{row}.conv.weight"]) for row in range(3)] == [
        True,
        True,
        False,
    ]
    assert "could overwrite it" in cli("train", "--data", data, "--weights", LAST, "--exist-ok", status=1)


def test_the_box_loss_comes_from_flag_then_model_then_recipe(cli, data):
    flags = (
        "train",
        "--data",
        data,
        *QUICK,
        "--epochs",
        1,
        "--single-cls",
        "--hyp",
        write_file("h.yaml", "box_loss: giou"),
    )
    model = ("--cfg", write_file("m.yaml", f"base: {TINY}\nbox_loss: xiou"))
    assert "giou box loss" in cli(*flags)
    assert "xiou box loss" in cli(*flags, *model)
    assert "diou box loss" in cli(*flags, *model, "--box-loss", "DIoU")
    assert "Did you mean 'xiou'" in cli(*flags, "--box-loss", "xoiu", status=1)


def test_version_1_runs_still_resume(cli):
    stored = Path(shutil.copytree(FIXTURES / "v1" / "stopped", "stopped"))
    before = load_checkpoint(stored / "run/weights/last.pt").history
    cli("train", "--resume", stored / "run", "--data", stored / "data/data.yaml")
    after = load_checkpoint(stored / "run/weights/last.pt").history
    assert (len(before), len(after), after[:2]) == (2, 4, before)


RANK_SCRIPT = """
import json, os, sys, torch
from skyolo import train
from skyolo.training import scoring
from skyolo.training.step import TrainStep
from skyolo.training.loader import Loader
from skyolo.training.trainer import Trainer

rank, seen, scored, networks = os.environ["RANK"], [], [], []
epoch, predict, step = Loader.iterate_inputs, scoring.predict_samples, TrainStep.__call__
Loader.iterate_inputs = lambda *a: (seen.extend(batch.indices) or batch for batch in epoch(*a))
scoring.predict_samples = lambda pipeline, split: scored.extend(s.path.name for s in split) or predict(pipeline, split)
TrainStep.__call__ = lambda self, *a: networks.append(self.network) or step(self, *a)
quick = dict(weights="", imgsz=64, batch_size=8, epochs=2, noplots=True, device="cpu")
run = Trainer.run  # as on GPUs
Trainer.run = lambda self, *a: setattr(self, "overlaps_epochs", True) or run(self, *a)
train(cfg=sys.argv[1], data=sys.argv[2], save_period=1, **quick)
torch.save([seen, scored, dict(networks[-1].state_dict())], f"rank{rank}.pt")
if rank == "0":
    os.renames("runs/train/exp/weights/epoch0.pt", "again/weights/last.pt")
"""


def run_torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = ("-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", port)
    return run_python(*launch, *arguments, env={"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"})


@pytest.mark.skipif(sys.platform != "linux", reason="binds gloo to Linux's loopback interface")
def test_two_ranks_divide_the_work_and_resume(data):
    run_torchrun(write_file("ranks.py", RANK_SCRIPT), TINY, data)
    (seen0, scored0, weights0), (seen1, scored1, weights1) = (torch.load(f"rank{rank}.pt") for rank in range(2))
    assert sorted(seen0 + seen1) == sorted(2 * list(range(12)))
    assert sorted(scored0 + scored1) == sorted(2 * [f"val{index:04}.jpg" for index in range(6)])
    assert all(torch.equal(weights0[name], weights1[name]) for name in weights0)
    run_torchrun(ROOT / "train.py", "--resume", "again", "--device", "cpu")
    assert have_same_weights("again/weights/last.pt", LAST)
