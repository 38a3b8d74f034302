"""The optimizers against PyTorch's, their schedule, the loss scale and the moving average."""

import copy

import pytest
import torch
from torch import nn

from skyolo.training import optimizers
from skyolo.training.hyp import Hyp
from skyolo.training.optimizers import LossScaler, ModelEMA, Optimizer, Schedule
from skyolo.training.update_rules import orthogonalize_matrices

CPU = torch.device("cpu")
RATES, MOMENTUM, WEIGHT_DECAY = [0.03, 0.02, 0.01, 0.05], 0.8, 0.5


def build_model():
    """Muon gets two equal shapes that are not adjacent, one with more rows than columns, and one of an odd size."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(*shape) for shape in [(3, 8, 3), (8, 16, 3), (16, 48, 1), (8, 16, 3), (9, 11, 1), (9, 11, 1)]]
    return nn.Sequential(*layers, nn.BatchNorm2d(5)).to(memory_format=torch.channels_last)


def build_reference(name, optimizer):
    """Return copies of the parameters of `optimizer`, and PyTorch's optimizers for them."""
    groups = [
        {"params": [nn.Parameter(p.detach().contiguous().clone()) for p in group.parameters], "lr": rate}
        for group, rate in zip(optimizer.groups, RATES, strict=False)
    ]
    groups[1]["weight_decay"] = WEIGHT_DECAY
    if name == "SGD":
        references = [torch.optim.SGD(groups, momentum=MOMENTUM, nesterov=True)]
    else:
        adam_class = torch.optim.Adam if name == "Adam" else torch.optim.AdamW
        references = [adam_class(groups[:3], betas=(MOMENTUM, 0.999), weight_decay=0)]
    if name == "Muon":
        groups[3]["params"] = [nn.Parameter(kernel.detach().flatten(1)) for kernel in groups[3]["params"]]
        options = {"momentum": MOMENTUM, "weight_decay": 2.0, "adjust_lr_fn": "match_rms_adamw"}
        references.append(torch.optim.Muon(groups[3:], **options))
    return [parameter for group in groups for parameter in group["params"]], references


def step_both(optimizer, parameters, references):
    gradients = [torch.randn(parameter.shape) for parameter in optimizer.parameters]
    optimizer.accumulate_gradients(sum((p * g).sum() for p, g in zip(optimizer.parameters, gradients, strict=True)))
    optimizer.step(torch.tensor(RATES[: len(optimizer.groups)]), torch.tensor(MOMENTUM))
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.reshape(parameter.shape)
    for reference in references:
        reference.step()


def create_optimizer(name, model):
    return Optimizer(model, Hyp(optimizer=name, momentum=MOMENTUM, muon_decay=2), WEIGHT_DECAY, set())


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Muon"])
def test_steps_equal_pytorchs(name):
    optimizer = create_optimizer(name, build_model())
    initial_values = copy.deepcopy(optimizer.parameters)
    parameters, references = build_reference(name, optimizer)
    for _ in range(4):
        step_both(optimizer, parameters, references)
    for initial, actual, expected in zip(initial_values, optimizer.parameters, parameters, strict=True):
        tolerance = 0.03 if expected.shape != actual.shape else 1e-4  # PyTorch's Muon works in bfloat16
        expected = expected.reshape(actual.shape)
        assert (actual - expected).norm() < tolerance * (expected - initial).norm()


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_the_state_that_pytorchs_optimizers_stored_is_resumed(name):
    model = build_model()
    parameters, references = build_reference(name, optimizer := create_optimizer(name, model))
    optimizer.load_state_dict([reference.state_dict() for reference in references])  # empty before the first step
    for _ in range(2):
        step_both(optimizer, parameters, references)
    resumed = create_optimizer(name, model)
    resumed.load_state_dict([reference.state_dict() for reference in references])
    step_both(resumed, parameters, references)
    torch.testing.assert_close(resumed.parameters, parameters)


def test_shared_and_unused_parameters_are_accepted():
    first, second, unused = (nn.Linear(2, 2, bias=False) for _ in range(3))
    second.weight = first.weight
    optimizer = Optimizer(nn.Sequential(first, second, unused), Hyp(), 0, set())
    expected = first.weight.detach() - 2, unused.weight.detach().clone()
    optimizer.accumulate_gradients(first.weight.sum() + second.weight.sum())
    optimizer.step(torch.ones(3), torch.zeros(()))
    torch.testing.assert_close((second.weight, unused.weight), expected)


@pytest.mark.parametrize("shape", [(16, 72), (40, 8)])
def test_the_muon_update_approximates_the_svd(shape):
    torch.manual_seed(0)
    gradient = torch.randn(shape)
    left_vectors, _, right_vectors = torch.linalg.svd(gradient, full_matrices=False)
    singular_values = left_vectors.T @ orthogonalize_matrices(gradient[None])[0] @ right_vectors.T
    torch.testing.assert_close(singular_values, torch.eye(min(shape)), atol=0.35, rtol=0)


@pytest.mark.parametrize("rank", [0, 1, 5, 64])
def test_the_faster_iteration_for_wide_matrices_equals_the_plain_one(rank):
    """A low rank is its worst case: rounding gives the Gram matrix negative eigenvalues, which each step amplifies."""
    torch.manual_seed(0)
    matrices = torch.randn(2, 64, rank) @ torch.randn(2, rank, 576)
    expected = orthogonalize_matrices(matrices, torch.float64)
    assert (orthogonalize_matrices(matrices) - expected).norm() <= 2e-3 * expected.norm()


def test_the_schedule_follows_yolov5():
    schedule = Schedule(Hyp(), epochs=10, batches_per_epoch=20, batch_size=16)
    optimizer = Optimizer(nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8)), Hyp(), schedule.weight_decay, set())
    assert [(len(group.parameters), group.weight_decay) for group in optimizer.groups] == [(2, 0), (1, 0.0005), (1, 0)]
    initial_rates = [group.initial_lr for group in optimizer.groups]
    rates = schedule.compute_rates(initial_rates, 2, 10)  # halfway through a warm-up of 100 batches
    # Epoch 2 of 10 has a rate of 0.00802. Biases descend to it from 0.1, and the other groups rise from 0.
    assert rates == (pytest.approx([0.05401, 0.00401, 0.00401]), pytest.approx(0.8685), 2)
    assert schedule.compute_rates(initial_rates, 9, 0).batches_per_step == 4


def test_the_loss_scale_follows_pytorchs(monkeypatch):
    monkeypatch.setattr(optimizers, "LOSS_SCALE_GROWTH_INTERVAL", 3)
    scaler, reference = LossScaler(CPU), torch.amp.GradScaler("cpu", growth_interval=3)
    sgd = torch.optim.SGD([weight := nn.Parameter(torch.ones(()))], 0)
    for factor in [1, 1, torch.inf, 1, 1, 1, 1, 1, 1, 1, torch.inf]:
        sgd.zero_grad()
        reference.scale(weight * factor).backward()
        reference.step(sgd)
        reference.update()
        scaler.update_scale(torch.tensor(factor == 1))
        assert scaler.state_dict().items() <= reference.state_dict().items()


def test_the_ema_follows_the_weights_at_first_and_then_averages_them():
    layer = nn.Linear(1, 1, bias=False).requires_grad_(False)
    layer.weight.fill_(0)
    ema = ModelEMA(layer, rise_steps=1)
    layer.weight.fill_(1)
    ema.update()
    assert ema.network.weight.item() == pytest.approx(0.36794, abs=1e-5)  # YOLOv5's decay at step 1 is 0.63206
    for _ in range(30):
        ema.update()
    averaged_weight = ema.network.weight.item()
    layer.weight.fill_(averaged_weight + 1000)
    ema.update()
    assert ema.network.weight.item() - averaged_weight == pytest.approx(0.1, abs=1e-3)  # its final decay is 0.9999
