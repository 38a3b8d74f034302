"""The epochs of a run, and its checkpoints."""

import copy
import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from models.checkpoints.checkpoint import Checkpoint
from models.losses.base import Criterion
from models.yolo import DetectionModel
from skyolo.jobs import serialize_options
from skyolo.options.train import TrainOptions
from skyolo.training.background import BackgroundWorker
from skyolo.training.batch_size import choose_image_cache_bytes
from skyolo.training.callbacks.base import CallbackDispatcher, RunState
from skyolo.training.distributed import DistributedContext, use_device
from skyolo.training.graphs import create_training_stream
from skyolo.training.loader import MULTI_SCALE_RANGE, build_loader, compute_image_weights
from skyolo.training.loggers import METRICS, EpochLogger, draw_batch, list_columns
from skyolo.training.optimizers import Schedule
from skyolo.training.scoring import EpochScores, score_epoch
from skyolo.training.setup import TrainingSetup
from skyolo.training.step import NetworkWithLoss, TrainStep
from skyolo.training.torch_state import seed_generators
from utils.core.console import create_progress_bar, log
from utils.core.cuda_graphs import use_stream
from utils.core.errors import SkyoloError
from utils.core.precision import DTYPES, resolve_precision
from utils.core.types import Array
from utils.metrics.scores import Scores

LOSS_SYNC_INTERVAL = 50  # batches; reading the loss waits for the GPU
DRAWN_BATCH_COUNT = 3


class InitialWeights(TypedDict):
    """The weights that a run started from, which best.pt holds until an epoch matches their fitness on val."""

    weights: dict[str, Tensor]
    fitness: float
    best_conf_thres: float | None


class Snapshot(NamedTuple):
    """The tensors of a checkpoint, on the host."""

    weights: dict[str, Tensor]
    """The moving average's."""
    step_state: dict[str, Any]
    """`TrainStep.state_dict`'s result."""


class Trainer:
    """Runs the epochs of one rank, and on rank 0 saves the checkpoints.

    On a GPU, another thread validates and saves a `Snapshot` of each epoch while the next epoch trains. Until that
    thread's result is collected, it alone uses `history`, `class_scores` and `best_conf_thres`.

    Args:
        build_model: Joins the network to its criterion, at a precision.

    Attributes:
        history: A row of results.csv for each finished epoch.
        best_conf_thres: The confidence of the best F1 on val, if the latest epoch was validated.
        extra_state: Plain values and tensors that a resumable checkpoint stores for the caller.
    """

    def __init__(
        self,
        setup: TrainingSetup,
        options: TrainOptions,
        distributed: DistributedContext,
        build_model: Callable[[DetectionModel, Criterion, torch.dtype], NetworkWithLoss] = NetworkWithLoss,
    ) -> None:
        self.setup, self.options, self.distributed = setup, options, distributed
        self.loader = build_loader(setup.data.images, setup.hyp, setup.info, setup.batch_size, options, distributed)
        self.precision = resolve_precision(options.precision, distributed.device, is_training=True)
        self._scored_network = copy.deepcopy(setup.network).cpu().eval().requires_grad_(False)
        criterion = setup.network.head.build_criterion(setup.hyp, setup.info.imgsz)
        self.model = build_model(setup.network, criterion, DTYPES[self.precision])
        schedule = Schedule(setup.hyp, options.epochs, len(self.loader), setup.batch_size, options.cos_lr)
        self.train_step = TrainStep(self.model, schedule, options, distributed, setup.new_class_ids)
        self.columns = list_columns(self.model.term_names, criterion.term_names)
        self.chooses_by_score = setup.data.may_choose_by_val
        self.overlaps_epochs = distributed.device.type == "cuda"

        self.history: list[dict[str, float]] = []
        self.class_scores = [0.0] * len(setup.info.names)
        self.best_conf_thres: float | None = None
        self.initial_weights: InitialWeights | None = None
        self.extra_state: dict[str, Any] = {}
        self._scoring_context = distributed
        self._worker: BackgroundWorker[list[Path]]

    def run(self, directory: Path, callbacks: CallbackDispatcher | None = None) -> None:
        """Train, validate, save and log each remaining epoch. `directory` is the run directory."""
        options, distributed = self.options, self.distributed
        with ExitStack() as stack:
            self._prepare_device(stack)
            logger = EpochLogger(directory if distributed.is_main_process else None, self.columns, options.epochs)

            def report_epoch(checkpoint_paths: list[Path]) -> None:
                logger.log_epoch(self.history)
                if callbacks:
                    callbacks.report_epoch(self.history, checkpoint_paths)

            self._worker = stack.enter_context(BackgroundWorker(report_epoch, self.overlaps_epochs))
            self.train_step.runner.before_capture = self._worker.wait_for_task
            is_training_data = self.setup.data.val.is_training_data
            logger.log_start(self.history, "coco protocol, training images" if is_training_data else "coco protocol")
            self._run_epochs(directory)
            logger.log_end(self.history)
        if len(self.history) < options.epochs:
            log.info(f"Stopped early: no gain since epoch {self.best_epoch}. --patience changes that.")

    def describe_run(self, directory: Path) -> RunState:
        """Return what callbacks are told before `run`."""
        options, hyp = serialize_options(self.options), self.setup.hyp.model_dump(mode="json")
        return RunState(directory, options, hyp, self.setup.info.names, list(self.history), bool(self.options.resume))

    def _prepare_device(self, stack: ExitStack) -> None:
        """Set up an accelerator and the second thread's communication, until `stack` exits."""
        device, runner = self.distributed.device, self.train_step.runner
        stack.callback(runner.release_graphs)
        if device.type == "cuda":  # validation has the default stream, where it must not queue behind training
            stack.enter_context(use_stream(create_training_stream(device)))
        if device.type != "cpu":
            imgsz = round(self.setup.info.imgsz * (MULTI_SCALE_RANGE[1] if self.options.multi_scale else 1))
            batch_size = self.setup.batch_size // self.distributed.world_size
            byte_count = choose_image_cache_bytes(
                self.setup.network.spec, imgsz, batch_size, self.model.precision, device
            )
            self.loader.create_device_cache(byte_count)
            stack.callback(setattr, self.loader, "device_cache", None)
        if self.overlaps_epochs:
            self._scoring_context = stack.enter_context(self.distributed.open_host_group())
        log.info(f"Precision: {self.precision}{', with CUDA graphs' if runner.is_enabled else ''}.")

    def _run_epochs(self, directory: Path) -> None:
        options, epoch, is_finished = self.options, len(self.history), self.is_finished
        while not is_finished:
            values = {"epoch": epoch} | self._train_epoch(epoch, directory)
            values |= {f"x/lr{index}": rate for index, rate in enumerate(self.train_step.learning_rates)}
            self._worker.collect_result()
            # Every rank decides alike, because this depends on the finished epochs only.
            needs_scores = options.image_weights or self._is_last_epoch(epoch, self.best_epoch)
            self._worker.submit_task(partial(self._finish_epoch, values, self._take_snapshot(), directory / "weights"))
            if needs_scores:
                self._worker.collect_result()
                is_finished = self.is_finished
            epoch += 1

    @property
    def is_finished(self) -> bool:
        """Whether all epochs have run, or --patience epochs have since the best one."""
        return self._is_last_epoch(len(self.history) - 1, self.best_epoch)

    def _is_last_epoch(self, epoch: int, best_epoch: int) -> bool:
        return epoch + 1 >= self.options.epochs or 0 < self.options.patience <= epoch - best_epoch

    @property
    def best_epoch(self) -> int:
        """The latest epoch of the highest fitness; or the last one, if val may not choose. It is -1 before any."""
        if not self.chooses_by_score or not self.history:
            return len(self.history) - 1
        return max(reversed(range(len(self.history))), key=lambda epoch: compute_fitness(self.history[epoch]))

    # Training

    def _train_epoch(self, epoch: int, directory: Path) -> dict[str, float]:
        """Return the epoch's mean loss terms, by column."""
        device, rank, term_names = self.distributed.device, self.distributed.rank, self.model.term_names
        # For layers that draw random numbers, such as dropout.
        seed_generators(int(np.random.default_rng([self.options.seed, epoch, rank]).integers(2**62)), device)
        draws_batches = epoch == 0 and self.distributed.is_main_process and not self.options.noplots
        sync_interval = 1 if device.type == "cpu" else LOSS_SYNC_INTERVAL
        term_sums = torch.zeros(len(term_names), device=device)
        with (
            closing(self.loader.iterate_inputs(epoch, self._compute_image_weights())) as batches,
            create_progress_bar(batches, total=len(self.loader), desc=f"Epoch {epoch}", unit="batch") as progress_bar,
        ):
            for index, batch in enumerate(progress_bar):
                if draws_batches and index < DRAWN_BATCH_COUNT:
                    path = directory / f"train_batch{index}.jpg"
                    draw_batch(path, self.loader.render_inputs(batch), self.setup.info.names)
                term_sums += self.train_step(batch.images, batch.targets, epoch, index)
                self._worker.collect_result(blocks=False)
                if (index + 1) % sync_interval == 0:
                    self._check_finite([term_sums], epoch)
                    progress_bar.set_postfix_str(f"loss {term_sums.sum().item() / (index + 1):.4f}", refresh=False)

        networks = self.train_step.network, self.train_step.ema.network
        state_tensors = [tensor for network in networks for tensor in network.state_dict().values()]
        self._check_finite([term_sums, *state_tensors], epoch)
        self.distributed.broadcast_tensors([buffer for network in networks for buffer in network.buffers()])
        term_means = np.mean(self.distributed.all_gather_object(term_sums.tolist()), 0) / len(self.loader)
        return {f"train/{name}": mean for name, mean in zip(term_names, term_means.tolist(), strict=True)}

    def _compute_image_weights(self) -> Array | None:
        if not self.options.image_weights:
            return None
        class_ids = [sample.labels.class_ids for sample in self.setup.data.images.samples]
        return compute_image_weights(class_ids, np.array(self.class_scores))

    def _check_finite(self, tensors: list[Tensor], epoch: int) -> None:
        float_tensors = [tensor for tensor in tensors if tensor.is_floating_point()]
        if not torch.nn.utils.get_total_norm(float_tensors, norm_type=1).isfinite():
            note = "" if self.options.nosave else " The checkpoints from before that epoch are intact."
            raise SkyoloError(f"The loss stopped being finite in epoch {epoch}. Lower lr0 in a --hyp file.{note}")

    def _finish_epoch(self, values: dict[str, float], snapshot: Snapshot, weights_directory: Path) -> list[Path]:
        """Validate `snapshot`, add its row to `history`, and save it. Return the paths of the new checkpoints."""
        is_validated = not self.options.noval or values["epoch"] == self.options.epochs - 1
        if is_validated:
            with use_device(self.distributed.device):  # a new thread starts on GPU 0
                values = values | self._validate(snapshot.weights)
        self.history.append({column: values.get(column, math.nan) for column in self.columns})
        checkpoints = self._list_checkpoints(snapshot, is_validated) if self.distributed.is_main_process else {}
        for name, checkpoint in checkpoints.items():
            checkpoint.save(weights_directory / name)
        return [weights_directory / name for name in checkpoints]

    # Validation

    @property
    def val_precision(self) -> str:
        """The precision of validation: on a GPU, what val.py chooses, unless --precision is given."""
        return self.options.precision if self.distributed.device.type == "cuda" else self.precision

    def _validate(self, weights: dict[str, Tensor]) -> dict[str, float]:
        """Return the metrics and loss terms of `weights` on val, by column."""
        self._scored_network.load_state_dict(weights)
        scores, losses = self._score_network(self._scored_network)
        self.best_conf_thres = scores.best_conf_thres
        if self.chooses_by_score:
            self.class_scores = scores.ap.mean(1).tolist()
        return _summarize_scores(scores) | {f"val/{name}": loss for name, loss in losses.items()}

    def score_initial_weights(self) -> None:
        """Score `setup.initial_weights` on val, if there are any and val may choose best.pt."""
        weights = self.setup.initial_weights
        if weights is None or not self.chooses_by_score:
            return
        scores, _ = self._score_network(Checkpoint(self.setup.network.spec, weights, self.setup.info).build_model())
        metrics = _summarize_scores(scores)
        self.initial_weights = InitialWeights(
            weights=weights, fitness=compute_fitness(metrics), best_conf_thres=scores.best_conf_thres
        )
        log.info(
            f"The initial weights have mAP50 {metrics['metrics/mAP_0.5']:.4f} and mAP50-95 "
            f"{metrics['metrics/mAP_0.5:0.95']:.4f} on val. best.pt holds them until an epoch scores as well."
        )

    def _score_network(self, network: DetectionModel) -> EpochScores:
        info, samples, criterion = self.setup.info, self.setup.data.val.samples, self.model.criterion
        context = self._scoring_context
        return score_epoch(network, info, criterion, samples, self.options.workers, context, self.val_precision)

    # Checkpoints

    def _take_snapshot(self) -> Snapshot:
        """Copy the current state, so that it stays as it is while training continues."""
        is_cuda = self.distributed.device.type == "cuda"
        step_state = self.train_step.state_dict() if self.distributed.is_main_process else {}
        snapshot = Snapshot(self.train_step.ema.network.state_dict(), step_state)
        snapshot = tree_map_only(Tensor, lambda tensor: tensor.to("cpu", non_blocking=is_cuda, copy=True), snapshot)
        if is_cuda:
            torch.cuda.current_stream(self.distributed.device).synchronize()  # once for all the copies
        return snapshot

    def _list_checkpoints(self, snapshot: Snapshot, is_validated: bool) -> dict[str, Checkpoint]:
        """Return the last epoch's checkpoints by file name, in the order in which they must be written.

        last.pt is the last: if the run stops before that, resuming repeats the epoch and writes all again.
        """
        options, epoch, checkpoints = self.options, len(self.history) - 1, {}
        saves_last = not options.nosave or self.is_finished
        is_best = is_validated and self.best_epoch == epoch
        if saves_last and (options.nosave or is_best):
            checkpoints["best.pt"] = self.select_best(self.build_checkpoint(False, snapshot))
        if options.save_period > 0 and epoch % options.save_period == 0:
            checkpoints[f"epoch{epoch}.pt"] = self.build_checkpoint(True, snapshot)
        if saves_last:
            checkpoints["last.pt"] = self.build_checkpoint(True, snapshot)
        return checkpoints

    def select_best(self, candidate: Checkpoint) -> Checkpoint:
        """Return `candidate`; or the initial weights, with no history, if their fitness exceeds its last epoch's."""
        initial = self.initial_weights
        if initial and (not candidate.history or initial["fitness"] > compute_fitness(candidate.history[-1])):
            info = candidate.info.model_copy(update={"best_conf_thres": initial.get("best_conf_thres")})
            return replace(candidate, weights=initial["weights"], info=info, history=[])
        return candidate

    def build_checkpoint(self, resumable: bool, snapshot: Snapshot | None = None) -> Checkpoint:
        """Return the moving average's weights and the history; if `resumable`, with what `restore_state` reads.

        The tensors are those of `snapshot`, by default the current ones.
        """
        setup, snapshot = self.setup, snapshot or self._take_snapshot()
        info = setup.info.model_copy(update={"best_conf_thres": self.best_conf_thres})
        checkpoint = Checkpoint(setup.network.spec, snapshot.weights, info, self.history)
        if not resumable:
            return checkpoint
        state = snapshot.step_state | {
            "options": serialize_options(self.options),
            "hyp": setup.hyp.model_dump(mode="json"),
            "batch_size": setup.batch_size,
            "precision": self.precision,
            "images": len(setup.data.images),
            "class_scores": self.class_scores,
            "extra": self.extra_state,
            "initial": self.initial_weights,
            "new_class_ids": setup.new_class_ids,
            "keeps_val_images": setup.data.includes_val_images,
        }
        return replace(checkpoint, training=state)

    def restore_state(self, history: list[dict[str, float]], state: dict[str, Any]) -> None:
        """Continue from a resumable checkpoint's `history` and training `state`. `setup` has its weights and info."""
        self.history, self.class_scores = history, state["class_scores"]
        self.best_conf_thres = self.setup.info.best_conf_thres
        self.initial_weights = state.get("initial")
        self.extra_state = state.get("extra", {})
        if self.options.precision == "auto":
            # A run that stores no precision trained in fp32, except on a GPU, where `auto` chooses as it did then.
            self.precision = state.get(
                "precision", self.precision if self.distributed.device.type == "cuda" else "fp32"
            )
            self.model.precision = DTYPES[self.precision]
        self.train_step.load_state_dict(state)


def compute_fitness(row: dict[str, float]) -> float:
    """Return YOLOv5's criterion for best.pt (0-1) from a row of results.csv, or -1 if the row has no scores."""
    fitness = 0.1 * row["metrics/mAP_0.5"] + 0.9 * row["metrics/mAP_0.5:0.95"]
    return -1 if math.isnan(fitness) else fitness


def _summarize_scores(scores: Scores) -> dict[str, float]:
    """Return the means over classes, by column; NaN if the split has no labeled object."""
    precision, recall = scores.get_best_f1_point()
    means = [scores.average_over_classes(values) for values in (precision, recall, scores.ap[:, 0], scores.ap)]
    return dict(zip(METRICS, means, strict=True))
