"""One batch's rendering, forward pass, backward pass and optimizer step. None of them waits for the device."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from models.losses.base import Criterion
from models.yolo import DetectionModel
from skyolo.options.train import TrainOptions
from skyolo.training import graphs
from skyolo.training.distributed import DistributedContext
from skyolo.training.optimizers import LossScaler, ModelEMA, Optimizer, Schedule, revert_unless, scale_updates
from utils.core.console import log
from utils.core.errors import SkyoloError
from utils.structures.targets import Targets
from utils.transforms.render import PackedImages, render_images

MAX_GRADIENT_NORM = 10.0


class NetworkWithLoss(nn.Module):
    """Maps images and targets to named loss terms. It keeps static shapes, and reads no value on the host.

    A subclass may add terms, by overriding `forward` and `term_names`. A submodule that it adds, such as a frozen
    teacher, is moved to the device, but is neither trained nor saved.

    Args:
        network: The model to train.
        criterion: Its head's loss.
        precision: The dtype of the network's forward pass. Weights and the criterion stay in float32.

    Attributes:
        adapters: Modules that are trained with the network and saved for resuming, but are no part of the result.
        progress: A scalar tensor: the completed fraction of the run, 0-1.
    """

    progress: Tensor

    def __init__(self, network: DetectionModel, criterion: Criterion, precision: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.network, self.criterion, self.precision = network, criterion, precision
        self.adapters = nn.ModuleDict()
        self.register_buffer("progress", torch.zeros(()), persistent=False)

    @property
    def term_names(self) -> tuple[str, ...]:
        return self.criterion.term_names

    def autocast(self, images: Tensor) -> AbstractContextManager[object]:
        """Return the context in which a network runs on `images` in `precision`."""
        if self.precision == torch.float32:
            return nullcontext()
        return torch.autocast(images.device.type, self.precision, cache_enabled=False)  # CUDA graphs allow no cache

    def forward(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        """`images` are (batch, channels, height, width) in 0-1."""
        with self.autocast(images):
            raw = self.network(images)
        return self.criterion(raw, targets)


class TrainStep:
    """Trains `model.network` on one batch for each call, and owns its optimizer and its moving average.

    All work on the device is in `_accumulate_gradients` and `_update_weights`, which run eagerly or as CUDA graphs.
    They must therefore take every value that changes as a tensor, and change tensors only in place.

    Args:
        model: The network and its loss. It is moved to `distributed.device`.
        schedule: The hyperparameters, and the rates of each batch.
        options: Of these, --freeze, --sync-bn and --compile apply.
        distributed: With several ranks, gradients are summed over them.
        new_class_ids: The classes whose outputs learn at `new_class_lr_factor` times the rate.

    Attributes:
        learning_rates: Each parameter group's, for the latest batch.
    """

    def __init__(
        self,
        model: NetworkWithLoss,
        schedule: Schedule,
        options: TrainOptions,
        distributed: DistributedContext,
        new_class_ids: Sequence[int] = (),
    ) -> None:
        hyp, device, network = schedule.hyp, distributed.device, model.network
        self.model, self.network = model.to(device), network
        self.schedule, self.distributed = schedule, distributed
        trained = nn.ModuleList([network, model.adapters])
        distributed.broadcast_tensors(trained.state_dict().values())
        _prepare_network(network, options.freeze, hyp.bn_momentum)
        self.optimizer = Optimizer(trained, hyp, schedule.weight_decay, network.head.find_predictors())
        self.ema = ModelEMA(network, hyp.ema_steps)  # before --sync-bn, so that its copy needs no process group
        if options.sync_bn:
            _check_sync_bn_support(distributed)
            nn.SyncBatchNorm.convert_sync_batchnorm(network)
        self.scaler = LossScaler(device)
        self.learning_rates = self._initial_rates = [group.initial_lr for group in self.optimizer.groups]
        self._rate_factors = _build_rate_factors(network, new_class_ids, hyp.new_class_lr_factor)
        self._accumulated_count = 0
        self._terms = torch.zeros(len(model.term_names), device=device)

        self.runner = _create_runner(model, options, device)
        compiles = options.compile and (graphs.REPLAYS_GRAPHS_BY_DEFAULT or not self.runner.is_enabled)
        self._forward = torch.compile(model, dynamic=False) if compiles else model

    @property
    def scales_loss(self) -> bool:
        return self.model.precision == torch.float16

    def __call__(self, images: Tensor | PackedImages, targets: Targets, epoch: int, batch_index: int) -> Tensor:
        """Accumulate one batch's gradients, and update the weights when the schedule says so.

        `images` and `targets` may be on the host. Returns the loss terms on the device, in `model.term_names`' order.
        """
        schedule = self.schedule
        self.learning_rates, momentum, batches_per_step = schedule.compute_rates(
            self._initial_rates, epoch, batch_index
        )
        self.model.progress.fill_((epoch + batch_index / schedule.batches_per_epoch) / schedule.epochs)
        self.runner.run_function(self._accumulate_gradients, images, targets)
        self._accumulated_count += 1
        # An epoch ends with an update, so that no gradient has to be saved in a checkpoint.
        if self._accumulated_count >= batches_per_step or batch_index == schedule.batches_per_epoch - 1:
            self.distributed.all_reduce(self.optimizer.gradients)
            self.runner.run_function(self._update_weights, torch.tensor(self.learning_rates), torch.tensor(momentum))
            self._accumulated_count = 0
        return self._terms.clone()

    def _accumulate_gradients(self, images: Tensor | PackedImages, targets: Targets) -> None:
        pixels = render_images(images)
        terms = stack_terms(self._forward(pixels, targets), self.model.term_names)
        loss = terms.sum() * len(pixels)  # the recipe is for the sum over images
        self.optimizer.accumulate_gradients(loss * self.scaler.scale if self.scales_loss else loss)
        self._terms.copy_(terms.detach())

    @torch.no_grad()
    def _update_weights(self, learning_rates: Tensor, momentum: Tensor) -> None:
        gradients = self.optimizer.gradients
        if self.scales_loss:
            gradients /= self.scaler.scale
        norm = torch.linalg.vector_norm(gradients)
        gradients *= (MAX_GRADIENT_NORM / (norm + 1e-6)).clamp(max=1)
        if not self.scales_loss:
            self._step_optimizer(learning_rates, momentum)
            self.ema.update()
            return
        is_finite = norm.isfinite()  # fp16 gradients overflow now and then, and that step is skipped
        with revert_unless(is_finite, self.optimizer.list_state_tensors()):
            self._step_optimizer(learning_rates, momentum)
        self.ema.update(is_finite)
        self.scaler.update_scale(is_finite)

    def _step_optimizer(self, learning_rates: Tensor, momentum: Tensor) -> None:
        matrix_dtype = torch.float32 if self.scales_loss else self.model.precision  # Muon needs bf16's range
        with scale_updates(self._rate_factors):
            self.optimizer.step(learning_rates, momentum, matrix_dtype)

    def state_dict(self) -> dict[str, Any]:
        """Return what resuming needs besides the moving average's weights. The keys are stored in checkpoints."""
        return {
            "network": self.network.state_dict(),
            "adapters": self.model.adapters.state_dict(),
            "optimisers": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict() if self.scales_loss else {},
            "average_updates": int(self.ema.update_count),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore `state_dict`'s result. The moving average must already hold the checkpoint's weights."""
        self.network.load_state_dict(state["network"])
        self.model.adapters.load_state_dict(state.get("adapters", {}))
        self.optimizer.load_state_dict(state["optimisers"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self.ema.update_count.fill_(state["average_updates"])


def _create_runner(model: nn.Module, options: TrainOptions, device: torch.device) -> graphs.GraphRunner:
    replays_graphs = options.compile or graphs.REPLAYS_GRAPHS_BY_DEFAULT
    if replays_graphs and options.sync_bn:
        log.info("Training runs without CUDA graphs: with --sync-bn, the ranks communicate inside the network.")
        replays_graphs = False
    return graphs.GraphRunner(device, graphs.create_recorder(device) if replays_graphs else None, model)


def stack_terms(terms: dict[str, Tensor], term_names: tuple[str, ...]) -> Tensor:
    """Return a criterion's scalar `terms` as one tensor, in the order of `term_names`."""
    is_dict_of_tensors = isinstance(terms, dict) and all(isinstance(term, Tensor) for term in terms.values())
    shapes = {name: tuple(term.shape) for name, term in terms.items()} if is_dict_of_tensors else None
    if shapes != dict.fromkeys(term_names, ()):
        actual = f"the shapes {shapes}" if is_dict_of_tensors else f"a {type(terms).__name__} of other values"
        raise SkyoloError(
            f"The head's criterion must return a dict with a scalar tensor for each of its term_names {term_names}, "
            f"got {actual}."
        )
    return torch.stack([terms[name] for name in term_names])


def list_frozen_rows(network: DetectionModel, freeze: tuple[int, ...]) -> list[int]:
    """Return the row indices that --freeze selects: those below a single value, or exactly those listed."""
    rows = range(freeze[0]) if len(freeze) == 1 else freeze
    if any(row >= len(network.model) for row in rows) or len(set(rows)) == len(network.model):
        raise SkyoloError(f"--freeze: the model's rows are 0 to {len(network.model) - 1}, and some must be trained.")
    return sorted(set(rows))


def _prepare_network(network: DetectionModel, freeze: tuple[int, ...], bn_momentum: float | None) -> None:
    network.to(memory_format=torch.channels_last).train()
    for row in list_frozen_rows(network, freeze):
        network.model[row].requires_grad_(False).eval()  # eval mode keeps batch norm's running statistics
    for module in network.modules():
        if bn_momentum and isinstance(module, nn.BatchNorm2d):
            module.momentum = bn_momentum


def _check_sync_bn_support(distributed: DistributedContext) -> None:
    if distributed.world_size == 1 or distributed.device.type != "cuda":
        raise SkyoloError("--sync-bn needs several GPUs, as in: torchrun --nproc-per-node 2 train.py ...")


def _build_rate_factors(network: DetectionModel, class_ids: Sequence[int], factor: float) -> dict[Tensor, Tensor]:
    """Return, for each parameter that holds class outputs, a tensor of its shape: `factor` for `class_ids`, else 1."""
    factors: dict[Tensor, Tensor] = {}
    if class_ids and factor != 1:
        for name, offset in network.find_class_parameters().items():
            parameter = network.get_parameter(name)
            factors[parameter] = torch.ones_like(parameter)
            by_group = factors[parameter].unflatten(0, (-1, offset + network.head.nc))
            by_group[:, [offset + class_id for class_id in class_ids]] = factor
    return factors
