"""The optimizer, its schedule, fp16's loss scale and the moving average of the weights. No step reads the device."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from skyolo.training.hyp import Hyp
from skyolo.training.update_rules import SGD, Adam, Muon, ParameterGroup, StepSettings

NORMALIZATION_TYPES = (nn.BatchNorm2d, nn.SyncBatchNorm, nn.GroupNorm, nn.LayerNorm, nn.InstanceNorm2d, nn.BatchNorm1d)
MIN_MUON_CHANNELS = 8
YOLOV5_GROUP_COUNT = 3
MAX_EMA_DECAY = 0.9999
INITIAL_LOSS_SCALE = 2.0**16
LOSS_SCALE_GROWTH_INTERVAL = 2000  # steps with no overflow

Model = TypeVar("Model", bound=nn.Module)


class Optimizer:
    """Updates the trainable parameters of `model`, by the rule that `hyp` names.

    It has YOLOv5's three groups: biases, weights with `weight_decay`, and norm weights. With Muon, those use AdamW, and
    a fourth takes the convolutions that mix channels, except the `predictors`, whose outputs each have their own scale.

    Attributes:
        gradients: The sum of the gradients since the last step: one flat tensor, which ranks can all-reduce at once.
    """

    def __init__(self, model: nn.Module, hyp: Hyp, weight_decay: float, predictors: set[nn.Module]) -> None:
        device = next(model.parameters()).device
        biases, weights, norms, matrices = _group_parameters(model, hyp.optimizer == "Muon", predictors)
        adam = partial(Adam, beta1=hyp.momentum, decouples_decay=hyp.optimizer != "Adam")
        create_group = SGD if hyp.optimizer == "SGD" else adam
        self.groups: list[ParameterGroup] = [
            create_group(parameters, hyp.lr0, decay, device)
            for parameters, decay in ((biases, 0), (weights, weight_decay), (norms, 0))
        ]
        if matrices:
            self.groups.append(Muon(matrices, hyp.muon_lr, hyp.muon_decay, device))
        self.parameters = [parameter for group in self.groups for parameter in group.parameters]

        lengths = [len(group.weights) for group in self.groups]
        self.gradients = torch.zeros(sum(lengths), device=device)
        self._group_gradients = self.gradients.split(lengths)
        self._parameter_gradients = [
            view
            for group, flat in zip(self.groups, self._group_gradients, strict=True)
            for view in group.split_by_parameter(flat)
        ]

    def accumulate_gradients(self, loss: Tensor) -> None:
        """Add the gradients of the scalar `loss` to `gradients`."""
        new_gradients = torch.autograd.grad(loss, self.parameters, allow_unused=True)
        pairs = [pair for pair in zip(self._parameter_gradients, new_gradients, strict=True) if pair[1] is not None]
        torch._foreach_add_(*zip(*pairs, strict=True))

    def step(self, learning_rates: Tensor, momentum: Tensor, matrix_dtype: torch.dtype = torch.float32) -> None:
        """Update the weights, each group at its value of `learning_rates`, and reset `gradients` to zero."""
        for group, gradients, rate in zip(self.groups, self._group_gradients, learning_rates.unbind(), strict=True):
            group.step(gradients, StepSettings(rate, momentum, matrix_dtype))
        self.gradients.zero_()

    def list_state_tensors(self) -> list[Tensor]:
        """Return every tensor that `step` changes, but `gradients`."""
        return [tensor for group in self.groups for tensor in (group.weights, *group.state.values())]

    def state_dict(self) -> list[dict[str, Any]]:
        """Return views of the state in the stored format: torch.optim's, with Muon as a second optimizer."""
        optimizer_states = []
        for groups in filter(None, [self.groups[:YOLOV5_GROUP_COUNT], self.groups[YOLOV5_GROUP_COUNT:]]):
            states: list[dict[str, Tensor]] = []
            param_groups = []
            for group in groups:
                indices = list(range(len(states), len(states) + len(group.parameters)))
                param_groups.append({"params": indices, "initial_lr": group.initial_lr})
                states += _split_state(group)
            optimizer_states.append({"state": dict(enumerate(states)), "param_groups": param_groups})
        return optimizer_states

    def load_state_dict(self, optimizer_states: Sequence[Mapping[str, Any]]) -> None:
        """Restore `state_dict`'s result, or torch.optim's, which is empty before the first step."""
        for current, saved in zip(self.state_dict(), optimizer_states, strict=True):
            for index, saved_tensors in saved["state"].items():
                for name, tensor in current["state"][index].items():
                    tensor.copy_(saved_tensors[name])


def _group_parameters(model: nn.Module, uses_muon: bool, predictors: set[nn.Module]) -> list[list[nn.Parameter]]:
    """Return the biases, weights, norm weights and Muon's matrices, each in the order in which it is stored."""
    biases, weights, norms, matrices = ([] for _ in range(4))
    seen_parameters = set()  # modules may share one
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if not parameter.requires_grad or parameter in seen_parameters:
                continue
            seen_parameters.add(parameter)
            mixes_channels = isinstance(module, nn.Conv2d) and min(module.weight.shape[:2]) >= MIN_MUON_CHANNELS
            if name == "bias":
                biases.append(parameter)
            elif isinstance(module, NORMALIZATION_TYPES):
                norms.append(parameter)
            elif uses_muon and mixes_channels and module not in predictors:
                matrices.append(parameter)
            else:
                weights.append(parameter)
    return [biases, weights, norms, matrices]


def _split_state(group: ParameterGroup) -> list[dict[str, Tensor]]:
    """Return, for each parameter of `group`, its view of each state tensor by name."""
    views_by_name = {
        name: group.split_by_parameter(tensor) if tensor.ndim else [tensor] * len(group.parameters)
        for name, tensor in group.state.items()
    }
    return [dict(zip(views_by_name, views, strict=True)) for views in zip(*views_by_name.values(), strict=True)]


@contextmanager
def scale_updates(factors: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Multiply each parameter's change within the block by its tensor of `factors`: a learning rate for each value.

    An optimizer has one rate for a whole tensor, and scaling the gradient would not change Adam's step.
    """
    previous_values = {parameter: parameter.detach().clone() for parameter in factors}
    yield
    with torch.no_grad():
        for parameter, previous in previous_values.items():
            parameter.copy_(previous.lerp(parameter, factors[parameter]))


@contextmanager
def revert_unless(condition: Tensor, tensors: Sequence[Tensor]) -> Iterator[None]:
    """Undo the block's changes to `tensors` if the scalar `condition` is false. An `if` would wait for the device."""
    previous_values = [tensor.clone() for tensor in tensors]
    yield
    for tensor, previous in zip(tensors, previous_values, strict=True):
        tensor.copy_(torch.where(condition, tensor, previous))


class LossScaler:
    """The factor of the loss that keeps fp16 gradients from underflowing. It follows torch.amp.GradScaler's rule."""

    def __init__(self, device: torch.device) -> None:
        self.scale = torch.full((), INITIAL_LOSS_SCALE, device=device)
        self._finite_step_count = torch.zeros((), dtype=torch.int64, device=device)

    def update_scale(self, is_finite: Tensor) -> None:
        """Halve the scale unless the step's gradients were finite; double it after a long run of finite steps."""
        count = self._finite_step_count.add_(1).mul_(is_finite)
        should_grow = count == LOSS_SCALE_GROWTH_INTERVAL
        self.scale.mul_(torch.where(is_finite, should_grow + 1.0, 0.5))
        count.masked_fill_(should_grow, 0)

    def state_dict(self) -> dict[str, float]:
        """Return the state under GradScaler's keys."""
        return {"scale": self.scale.item(), "_growth_tracker": self._finite_step_count.item()}

    def load_state_dict(self, state: Mapping[str, float]) -> None:
        self.scale.fill_(state["scale"])
        self._finite_step_count.fill_(state["_growth_tracker"])


class Rates(NamedTuple):
    """The schedule's values for one batch."""

    learning_rates: list[float]
    momentum: float
    batches_per_step: int


@dataclass(frozen=True)
class Schedule:
    """Learning rate, momentum and gradient accumulation for each batch: a warm-up, and a linear or cosine decay."""

    hyp: Hyp
    epochs: int
    batches_per_epoch: int
    batch_size: int
    cosine: bool = False

    @property
    def batches_per_step(self) -> int:
        """The number of batches in one optimizer step, after the warm-up."""
        return max(round(self.hyp.nominal_batch / self.batch_size), 1)

    @property
    def weight_decay(self) -> float:
        """`hyp.weight_decay`, which is for 64 images a step, scaled as the summed gradients are."""
        return self.hyp.weight_decay * self.batch_size * self.batches_per_step / 64

    def compute_rates(self, initial_rates: Sequence[float], epoch: int, batch: int) -> Rates:
        """Return the values for the zero-based `epoch` and `batch`. The first of `initial_rates` is the biases'."""
        hyp, progress = self.hyp, epoch / self.epochs
        remaining = (1 + math.cos(math.pi * progress)) / 2 if self.cosine else 1 - progress
        warmup_batches = max(round(hyp.warmup_epochs * self.batches_per_epoch), hyp.warmup_min_batches)
        completed_batches = epoch * self.batches_per_epoch + batch
        warmup_fraction = min(completed_batches / warmup_batches, 1) if warmup_batches else 1

        def interpolate_warmup(start: float, end: float) -> float:
            return start + (end - start) * warmup_fraction

        decay_factor = hyp.lrf + (1 - hyp.lrf) * remaining
        return Rates(
            learning_rates=[
                interpolate_warmup(hyp.warmup_bias_lr if index == 0 else 0, initial_rate * decay_factor)
                for index, initial_rate in enumerate(initial_rates)
            ],
            momentum=interpolate_warmup(hyp.warmup_momentum, hyp.momentum),
            batches_per_step=max(round(interpolate_warmup(1, hyp.nominal_batch / self.batch_size)), 1),
        )


class ModelEMA(Generic[Model]):
    """An exponential moving average of the floating-point state of `network`, kept in a copy of it.

    The decay rises from 0 to MAX_EMA_DECAY, with a time constant of `rise_steps` updates.
    """

    def __init__(self, network: Model, rise_steps: float) -> None:
        self.network = copy.deepcopy(network).eval().requires_grad_(False)
        self._rise_steps = rise_steps
        self._averaged_tensors, self._source_tensors = (
            [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
            for model in (self.network, network)
        )
        self.update_count = self._source_tensors[0].new_zeros((), dtype=torch.int64)

    @torch.no_grad()
    def update(self, is_applied: Tensor | bool = True) -> None:
        """Move the average towards the current weights, if the optimizer step before this call `is_applied`."""
        decay = MAX_EMA_DECAY * (1 - (self.update_count.add_(is_applied) / -self._rise_steps).exp())
        changes = torch._foreach_sub(self._source_tensors, self._averaged_tensors)
        torch._foreach_mul_(changes, (1 - decay) * is_applied)  # `_foreach_lerp_` takes no scalar tensor
        torch._foreach_add_(self._averaged_tensors, changes)
