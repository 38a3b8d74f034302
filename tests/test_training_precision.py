"""--precision in training, and the best threshold that a run records."""

import shutil
from pathlib import Path

import pytest
import torch

from models.checkpoints.checkpoint import load_checkpoint
from skyolo import train, validate
from skyolo.training.trainer import Trainer
from tests.helpers import FIXTURES, QUICK, have_same_weights
from tests.test_train_step import build_train_step, generate_images, measure_weight_change
from tests.test_training import LAST, raise_interrupt, stop_in_epoch


@pytest.mark.parametrize("optimizer", ["SGD", "Muon"])
def test_bf16_takes_about_the_fp32_step(optimizer):
    expected, actual = (
        measure_weight_change(build_train_step(precision=dtype, optimizer=optimizer), [generate_images(2)])
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert not torch.equal(actual, expected) and torch.cosine_similarity(actual, expected, 0) > 0.8


def test_a_resumed_run_keeps_the_precision_that_auto_chose(cli, data, monkeypatch):
    flags = ("train", "--data", data, *QUICK, "--epochs", 2, "--noval")
    assert "Precision: bf16" in cli(*flags, "--precision", "bf16", "--project", "uninterrupted")
    monkeypatch.setenv("SKYOLO_CPU_BF16", "1")
    stop_in_epoch(monkeypatch, 1, raise_interrupt)
    cli(*flags, status=130)
    monkeypatch.setenv("SKYOLO_CPU_BF16", "0")
    assert "Precision: bf16" in cli("train", "--resume")
    assert have_same_weights(LAST, "uninterrupted/exp/weights/last.pt")


def test_a_version_1_run_resumes_in_fp32_on_a_cpu_with_bf16(cli, monkeypatch):
    stored = Path(shutil.copytree(FIXTURES / "v1" / "stopped", "stopped"))
    monkeypatch.setenv("SKYOLO_CPU_BF16", "1")
    assert "Precision: fp32" in cli("train", "--resume", stored / "run", "--data", stored / "data/data.yaml")


def test_each_checkpoint_records_the_best_threshold_of_its_own_weights(data, weights, monkeypatch):
    select_best = Trainer.select_best

    def select_initial_weights(trainer, candidate):
        trainer.initial_weights["fitness"] = 2
        return select_best(trainer, candidate)

    monkeypatch.setattr(Trainer, "select_best", select_initial_weights)
    run = train(weights=weights, data=data, epochs=1, batch_size=4, noplots=True)
    recorded = [load_checkpoint(path).info.best_conf_thres for path in (run.best, run.last)]
    expected = [validate(weights=path, data=data, noplots=True).best_conf_thres for path in (weights, run.last)]
    assert recorded == pytest.approx(expected, abs=1e-3) and abs(recorded[0] - recorded[1]) > 1e-3
