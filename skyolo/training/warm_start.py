"""The warm start: before training, a changed model's new rows learn to reproduce the pretrained rows that they replace.

It uses no labels. Each row takes the pretrained model's features as its input, so all rows learn at once, and the
unchanged rows of the new model do not run.
"""

import itertools
import math
import time
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.checkpoints.alignment import find_feature_targets
from models.checkpoints.transfer import ClassMap, Transfer
from models.heads.base import Head
from models.layers.conv import Conv
from models.layers.identity import initialize_near_identity
from models.plugins import is_plugin_module
from models.yolo import DetectionModel
from skyolo.options.train import TrainOptions
from skyolo.training.distributed import DistributedContext
from skyolo.training.hyp import Hyp
from skyolo.training.loader import Batch, Loader
from skyolo.training.optimizers import Schedule
from skyolo.training.prediction_loss import PredictionLoss, can_compare_predictions, inspect_rows
from skyolo.training.step import NetworkWithLoss, TrainStep
from utils.core.console import create_progress_bar, log
from utils.core.errors import format_list
from utils.structures.targets import Targets

# Many small steps lower the error several times faster than few large ones: every pixel is a training example.
CROP_CELL_COUNT = 4  # a crop's side, in cells of the coarsest level
CROPS_PER_STEP = 4
PIXEL_FRACTION = 0.3  # of the pixels that the run trains on
MAX_STEP_COUNT = 3000
MEASURED_BATCH_COUNT = 4
MAX_ERROR = 0.02  # a row that is this close to its target, as CARAFE is at first, needs no steps
LEARNING_RATE = 0.02
HEAD_STEP_FRACTION = 1 / 3  # a head is nearly linear, so it converges sooner
HEAD_BIAS = 0.6  # no batch norm follows in a head, and a large mean would make its predictors converge slowly
FULL_RATE_ERROR = 0.3  # if every row starts closer than this, the learning rate is lower
WARMUP_STEP_COUNT = 5
BN_TIME_CONSTANTS, MIN_BN_MOMENTUM = 8, 0.03  # so that few steps also replace the initial running statistics
FIRST_EPOCH = 1_000_000  # the loader's random numbers differ from those of every training epoch


class RowErrors(NetworkWithLoss):
    """Has a term for each of `rows`: its mean squared error over its target's variance, or the head's `PredictionLoss`.

    Args:
        network: The model that `transfer` initialized.
        teacher: The model of the initial weights. It uses batch statistics, as they do when fine-tuning starts.
        transfer: What was copied.
        class_map: The classes that both heads have.
    """

    def __init__(
        self, network: DetectionModel, teacher: DetectionModel, transfer: Transfer, class_map: ClassMap
    ) -> None:
        super().__init__(network.train(), network.head.build_criterion(Hyp(), network.stride))
        self.teacher = teacher.train().requires_grad_(False)
        self.target_rows = dict(find_feature_targets(teacher, network, transfer.row_map))
        self.prediction_loss: PredictionLoss | None = None
        if not transfer.has_predictors and can_compare_predictions(network, teacher):
            has_objectness = inspect_rows(network).has_objectness and inspect_rows(teacher).has_objectness
            self.prediction_loss = PredictionLoss(network, teacher, class_map, has_objectness)
            self.target_rows[len(network.model) - 1] = len(teacher.model) - 1
        self.rows = sorted(row for row in self.target_rows if row >= 0)

    @property
    def term_names(self) -> tuple[str, ...]:
        return tuple(map(str, self.rows))

    def list_rows_to_run(self, rows: Collection[int]) -> list[int]:
        """Return `rows`, and the rows without a target that they read, directly or through other such rows."""
        selected = set(rows)
        for row in reversed(range(len(self.network.model))):
            if row in selected:
                selected.update(each for each in self.network.list_inputs(row) if each not in self.target_rows)
        return sorted(selected)

    def forward(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        network, rows_to_run = self.network, self.list_rows_to_run(self.rows)
        used_rows = [each for row in rows_to_run for each in (row, *network.list_inputs(row))]
        teacher_outputs = {-1: images}
        for row in range(max(self.target_rows.get(each, -1) for each in used_rows) + 1):
            teacher_outputs[row] = self.teacher.run_row(row, teacher_outputs)
        expected = {row: teacher_outputs[self.target_rows[row]] for row in used_rows if row in self.target_rows}
        inputs, errors = dict(expected), {}
        for row in rows_to_run:
            output = network.run_row(row, inputs)
            if row not in expected:
                inputs[row] = output
            elif self.prediction_loss and network.model[row] is network.head:
                decoded = network.head.decode(output), self.teacher.head.decode(list(expected[row]))
                errors[str(row)] = self.prediction_loss(*decoded, images.shape[2] * images.shape[3])
            else:
                variance = expected[row].var((0, 2, 3)).mean() + 1e-8
                errors[str(row)] = F.mse_loss(output, expected[row]) / variance
        return errors

    @torch.no_grad()
    def measure_errors(self, batch: Batch) -> dict[int, float]:
        """Return the error of each of `rows` on `batch`."""
        terms = self(batch.images, batch.targets) if self.rows else {}
        return {int(row): error.item() for row, error in terms.items()}


def choose_step_count(pixel_count: int, stride: int) -> int:
    """Return the default number of steps before a run that trains on `pixel_count` pixels in all."""
    step_pixel_count = CROPS_PER_STEP * (CROP_CELL_COUNT * stride) ** 2
    return min(max(round(PIXEL_FRACTION * pixel_count / step_pixel_count), 1), MAX_STEP_COUNT)


def run_warm_start(
    model: RowErrors, transfer: Transfer, loader: Loader, step_count: int, frozen_rows: Collection[int] = ()
) -> dict[str, Tensor]:
    """Train `model.network` on `loader`'s images. Return the state_dict entries of the changed rows, on the CPU."""
    start_time, network, head_row = time.perf_counter(), model.network, len(model.network.model) - 1
    new_modules = {module for name, module in network.named_modules() if f"{name}.weight" not in transfer.copied_names}
    for row in model.rows:
        if row == head_row:
            _initialize_head(network.head, new_modules.__contains__)
        else:
            initialize_near_identity(network.model[row], new_modules.__contains__)
    state = _copy_row_state(network, transfer.new_rows)
    model.to(loader.distributed.device)
    for each in (network, model.teacher):
        each.to(memory_format=torch.channels_last)
    trainable_rows = {row for row, module in enumerate(network.model) if list(module.parameters())} - {*frozen_rows}

    changes = []
    with closing(_iterate_crops(loader, CROP_CELL_COUNT * max(network.stride, model.teacher.stride))) as crops:
        batches = list(itertools.islice(crops, MEASURED_BATCH_COUNT))
        sample = Batch(torch.cat([batch.images for batch in batches]), batches[0].targets, [])
        errors = model.measure_errors(sample)
        rows = [
            row for row in errors if errors[row] > MAX_ERROR and trainable_rows & set(model.list_rows_to_run([row]))
        ]
        # The head has a stage of its own, because it alone needs the whole teacher to run.
        stages = [
            (step_count, set(rows) - {head_row}),
            (math.ceil(step_count * HEAD_STEP_FRACTION), set(rows) & {head_row}),
        ]
        for stage_step_count, stage_rows in (stage for stage in stages if stage[1]):
            model.rows = sorted(stage_rows)
            rate = LEARNING_RATE * min(max(errors[row] for row in stage_rows) / FULL_RATE_ERROR, 1)
            trained_rows = trainable_rows.intersection(model.list_rows_to_run(stage_rows))
            _train_rows(model, trained_rows, rate, crops, stage_step_count, loader.distributed)
            lowered = {row: error for row, error in model.measure_errors(sample).items() if error < errors[row]}
            state |= _copy_row_state(network, trained_rows.intersection(model.list_rows_to_run(lowered)))
            changes += [f"row {row} {errors[row]:.2f} to {error:.2f}" for row, error in lowered.items()]
    result = f"lowered the errors of {format_list(changes, 12) or 'no row'}" if rows else "no row needed any step"
    log.info(f"Warm start in {time.perf_counter() - start_time:.1f} s: {result}.")
    return state


@torch.no_grad()
def _initialize_head(head: Head, is_new: Callable[[nn.Module], bool]) -> None:
    """Make the new parts of a built-in `head` nearly linear, with predictors that give only their initial biases."""
    if is_plugin_module(head):
        return
    for module in head.modules():
        if isinstance(module, Conv) and is_new(module.conv):
            initialize_near_identity(module, is_new)
            module.bn.bias.fill_(HEAD_BIAS)
    for predictor in filter(is_new, head.find_predictors()):
        predictor.get_parameter("weight").zero_()


def _copy_row_state(network: DetectionModel, rows: Collection[int]) -> dict[str, Tensor]:
    """Return the state_dict entries of `rows`, except the priors: loading those would mark them as fitted."""
    return {
        f"model.{row}.{name}": tensor.to("cpu", copy=True)
        for row in rows
        for name, tensor in network.model[row].state_dict().items()
        if name not in network.head.prior_names
    }


def _iterate_crops(loader: Loader, size: int) -> Generator[Batch, None, None]:
    """Yield, without end, small batches of crops that tile the training images. Their targets are placeholders."""
    generator, targets = torch.Generator().manual_seed(loader.seed), None
    for epoch in itertools.count(FIRST_EPOCH):
        with closing(loader.iterate_epoch(epoch)) as batches:
            for batch in batches:
                size, targets = min(size, *batch.images.shape[2:]), targets or batch.targets
                crops = batch.images.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)
                order = torch.randperm(len(crops), generator=generator).to(crops.device)
                for indices in order.tensor_split(max(len(crops) // CROPS_PER_STEP, 1)):
                    yield Batch(crops[indices].contiguous(memory_format=torch.channels_last), targets, [])


def _train_rows(
    model: RowErrors,
    rows: Collection[int],
    rate: float,
    crops: Iterator[Batch],
    step_count: int,
    distributed: DistributedContext,
) -> None:
    """Train `rows` for `step_count` steps, with a learning rate that falls linearly from `rate`."""
    for row, module in enumerate(model.network.model):
        module.requires_grad_(row in rows)
    hyp = Hyp(
        optimizer="Muon",
        muon_lr=rate,
        lr0=rate,
        momentum=0.9,
        muon_decay=0,
        weight_decay=0,
        nominal_batch=1,
        warmup_epochs=0,
        warmup_min_batches=WARMUP_STEP_COUNT,
        warmup_bias_lr=0,
        bn_momentum=min(max(BN_TIME_CONSTANTS / step_count, MIN_BN_MOMENTUM), 1),
    )
    schedule = Schedule(hyp, step_count, 1, CROPS_PER_STEP)  # its rate changes by epoch, so each step is one
    train_step = TrainStep(model, schedule, TrainOptions(), distributed)
    with create_progress_bar(range(step_count), desc="Warm start", unit="step") as progress_bar:
        for step, batch in zip(progress_bar, crops, strict=False):
            train_step(batch.images, batch.targets, step, 0)
