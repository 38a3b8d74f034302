"""Gradient accumulation, mixed precision and synchronized batch norms."""

import copy

import pytest
import torch
from torch import nn

from models.losses.base import Criterion
from models.spec import load_spec
from models.yolo import DetectionModel
from skyolo import SkyoloError
from skyolo.options.train import TrainOptions
from skyolo.training import step
from skyolo.training.distributed import DistributedContext
from skyolo.training.hyp import Hyp
from skyolo.training.optimizers import Schedule
from skyolo.training.step import NetworkWithLoss, TrainStep
from tests.helpers import TINY
from tests.test_loss import make_targets

LABEL_ROWS = [[0, 1, 32, 32, 20, 20], [1, 0, 20, 40, 30, 14]]


class MeanSquareCriterion(Criterion):
    """An exact mean over images, unlike YOLOv5's mean over matches."""

    term_names = ("square_loss",)

    def forward(self, raw, targets):
        return {"square_loss": raw[0].square().mean() / 100}


def build_train_step(batch_size=2, criterion=None, precision=torch.float32, options=None, **hyp_values):
    hyp = Hyp(**{"nominal_batch": 2, "warmup_epochs": 0, "warmup_min_batches": 0} | hyp_values)
    torch.manual_seed(0)
    network = DetectionModel(load_spec(TINY))
    model = NetworkWithLoss(network, criterion or network.head.build_criterion(hyp, 64), precision)
    schedule = Schedule(hyp, 1, 100, batch_size)
    return TrainStep(model, schedule, options or TrainOptions(), DistributedContext(torch.device("cpu")))


def generate_images(count):
    return torch.rand(count, 3, 64, 64, generator=torch.Generator().manual_seed(1))


def measure_weight_change(train_step, batches):
    initial = torch.cat([parameter.detach().flatten() for parameter in train_step.optimizer.parameters])
    for index, images in enumerate(batches):
        train_step(images, make_targets(LABEL_ROWS, len(images)), 0, index)
    return torch.cat([parameter.detach().flatten() for parameter in train_step.optimizer.parameters]) - initial


def test_accumulating_small_batches_equals_one_large_batch():
    changes = []
    for batch_size in (4, 1):
        train_step = build_train_step(batch_size, MeanSquareCriterion(), nominal_batch=4, lr0=1)
        train_step.network.eval()  # batch statistics depend on the batch size
        changes.append(measure_weight_change(train_step, generate_images(8).split(batch_size)))
        assert train_step.ema.update_count.item() == 2
    assert changes[0].abs().max() > 1e-3
    torch.testing.assert_close(*changes, atol=2e-6, rtol=1e-3)


def test_the_last_batch_of_an_epoch_updates_the_weights():
    train_step, update_counts = build_train_step(nominal_batch=64), []
    for batch_index in (98, 99):
        train_step(generate_images(2), make_targets(LABEL_ROWS), 0, batch_index)
        update_counts.append(train_step.ema.update_count.item())
    assert update_counts == [0, 1]


def test_fp16_with_loss_scaling_takes_the_fp32_step():
    expected = measure_weight_change(build_train_step(lr0=1), [generate_images(2)])
    train_step = build_train_step(precision=torch.float16, lr0=1)
    actual = measure_weight_change(train_step, [generate_images(2)])
    assert train_step.scaler.scale.item() > 1000
    assert 0 < (actual - expected).norm() < 0.2 * expected.norm()


@pytest.mark.parametrize("group_index", [0, 3])
def test_an_fp16_overflow_skips_the_whole_step_and_the_lower_scale_is_resumed(group_index):
    train_step = build_train_step(precision=torch.float16, optimizer="Muon")
    batch = generate_images(2), make_targets(LABEL_ROWS)

    def copy_state():
        optimizer_states = [state["state"] for state in train_step.optimizer.state_dict()]
        ema = train_step.ema
        return copy.deepcopy(
            [train_step.optimizer.parameters, optimizer_states, ema.network.state_dict(), ema.update_count]
        )

    train_step(*batch, 0, 0)
    expected, initial_scale = copy_state(), train_step.scaler.scale.item()
    parameter = train_step.optimizer.groups[group_index].parameters[0]
    with parameter.register_hook(lambda gradient: gradient * torch.nan):
        train_step(*batch, 0, 1)
    torch.testing.assert_close(copy_state(), expected, rtol=0, atol=0)
    train_step(*batch, 0, 2)
    assert train_step.ema.update_count.item() == 2 and all(
        parameter.isfinite().all() for parameter in train_step.optimizer.parameters
    )
    resumed_step = build_train_step(precision=torch.float16, optimizer="Muon")
    resumed_step.load_state_dict(train_step.state_dict())
    assert resumed_step.scaler.scale.item() == initial_scale / 2


def test_sync_bn_needs_several_gpus():
    with pytest.raises(SkyoloError, match="--sync-bn needs several GPUs"):
        build_train_step(options=TrainOptions(sync_bn=True))


def test_sync_bn_on_one_rank_trains_like_plain_batch_norm(monkeypatch):
    monkeypatch.setattr(step, "_check_sync_bn_support", lambda _: None)
    plain, synchronized = (
        build_train_step(options=TrainOptions(sync_bn=sync_bn, freeze=(1,)), bn_momentum=0.2)
        for sync_bn in (False, True)
    )
    assert not any(isinstance(module, nn.BatchNorm2d) for module in synchronized.network.modules())
    assert not any(isinstance(module, nn.SyncBatchNorm) for module in synchronized.ema.network.modules())
    for train_step in (plain, synchronized):
        measure_weight_change(train_step, generate_images(4).split(2))
    torch.testing.assert_close(synchronized.network.state_dict(), plain.network.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(synchronized.ema.network.state_dict(), plain.ema.network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("terms", [{"other_loss": torch.zeros(())}, {"square_loss": torch.zeros(2)}, torch.zeros(())])
def test_a_criterion_must_return_the_terms_that_it_names(monkeypatch, terms):
    monkeypatch.setattr(MeanSquareCriterion, "forward", lambda *_: terms)
    with pytest.raises(SkyoloError, match=r"a scalar tensor for each of its term_names \('square_loss',\)"):
        measure_weight_change(build_train_step(criterion=MeanSquareCriterion()), [generate_images(2)])
