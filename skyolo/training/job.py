"""train.py: the steps of a training job, from its options to its final scores."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from models.checkpoints.checkpoint import load_checkpoint
from skyolo.datasets import load_selected_dataset
from skyolo.evaluation.job import Validation
from skyolo.evaluation.report import Metrics
from skyolo.inference.backends.pytorch import NetworkBackend
from skyolo.jobs import initialize_job, open_run_directory, report_out_of_memory, save_yaml, serialize_options
from skyolo.options.train import TrainOptions
from skyolo.options.val import ValOptions
from skyolo.training.callbacks.base import Callback, CallbackDispatcher
from skyolo.training.callbacks.selection import create_callbacks
from skyolo.training.distributed import DistributedContext, initialize_distributed
from skyolo.training.loggers import plot_training_labels
from skyolo.training.resume import BEST_CHECKPOINT, LAST_CHECKPOINT, load_saved_run, restore_options, restore_trainer
from skyolo.training.setup import NetworkPruner, build_training_setup
from skyolo.training.torch_state import isolate_torch_state
from skyolo.training.trainer import Trainer
from skyolo.training.trainer_factory import build_trainer
from utils.core.console import log
from utils.datasets.saved_split import save_split


@dataclass(frozen=True)
class TrainedRun:
    """The result of `train`: the run directory, its checkpoints and its scores."""

    directory: Path
    metrics: Metrics | None
    """The scores of best.pt; None on ranks other than 0, and when resuming a run that had finished."""

    @property
    def best(self) -> Path:
        """The path of the checkpoint with the best scores on val."""
        return self.directory / BEST_CHECKPOINT

    @property
    def last(self) -> Path:
        """The path of the last epoch's checkpoint."""
        return self.directory / LAST_CHECKPOINT


def train(*, callbacks: Iterable[Callback] = (), **kwargs: Any) -> TrainedRun:
    """Train a model. Takes train.py's flags as keywords. Under torchrun, every rank calls it; rank 0 runs callbacks."""
    return run_training(kwargs, callbacks=callbacks)


def run_training(
    kwargs: Mapping[str, Any], prune_network: NetworkPruner | None = None, callbacks: Iterable[Callback] = ()
) -> TrainedRun:
    """Run the job that `kwargs`, train.py's options by name, describe. `prune_network` narrows a new run's network."""
    options = TrainOptions.from_values(kwargs)
    initialize_job(options)
    with report_out_of_memory("--batch-size or --imgsz, or leave out --cache"), ExitStack() as stack:
        saved_run = load_saved_run(options) if options.resume else None
        if saved_run and saved_run.is_finished:
            return TrainedRun(saved_run.directory, None)
        if saved_run:
            options = restore_options(saved_run, options, explicit_names=kwargs.keys())

        distributed = stack.enter_context(initialize_distributed(options.device, options.local_rank))
        stack.enter_context(isolate_torch_state(distributed.device))
        callback_list = create_callbacks(options, callbacks) if distributed.is_main_process else []

        # The model and the dataset are loaded first, so that a mistake in them leaves no run directory behind.
        if saved_run:
            trainer = restore_trainer(saved_run, options, distributed)
            directory = stack.enter_context(_open_shared_directory(trainer, saved_run.directory))
            log.info(f"Resuming {directory} at epoch {len(trainer.history)}")
        else:
            trainer = _build_trainer(options, distributed, prune_network)
            directory = stack.enter_context(_open_shared_directory(trainer))
            trainer.score_initial_weights()
            distributed.broadcast_object(lambda: _save_initial_checkpoints(trainer, directory))

        if distributed.is_main_process:
            _save_run_description(trainer, directory)
        _fill_image_cache(trainer)
        _log_training_start(trainer, directory)
        with CallbackDispatcher(callback_list, trainer.describe_run(directory)) as dispatcher:
            trainer.run(directory, dispatcher)
            dispatcher.metrics = _finalize_run(trainer, directory) if distributed.is_main_process else None
        return TrainedRun(directory, dispatcher.metrics)


def _build_trainer(
    options: TrainOptions, distributed: DistributedContext, prune_network: NetworkPruner | None = None
) -> Trainer:
    dataset = load_selected_dataset(options, "train --cfg yolo-drs.yaml")
    return build_trainer(build_training_setup(options, dataset, distributed, prune_network), options, distributed)


@contextmanager
def _open_shared_directory(trainer: Trainer, resume_directory: Path | None = None) -> Iterator[Path]:
    """Yield the run directory on every rank. Rank 0 locks it until exit; if rank 0 is refused, every rank raises."""
    options = trainer.options
    input_paths = [Path(name) for name in (options.weights, options.teacher, options.hyp, options.cfg) if name]
    input_paths += trainer.setup.data.source_files
    directory_context = open_run_directory(options, "train", input_paths, resume_directory)
    with ExitStack() as stack:
        yield trainer.distributed.broadcast_object(lambda: stack.enter_context(directory_context))


def _save_initial_checkpoints(trainer: Trainer, directory: Path) -> None:
    """Make the run resumable before its first epoch ends."""
    if trainer.options.nosave:
        return
    if trainer.initial_weights:
        _save_best_checkpoint(trainer, directory)
    trainer.build_checkpoint(resumable=True).save(directory / LAST_CHECKPOINT)


def _save_best_checkpoint(trainer: Trainer, directory: Path) -> None:
    trainer.select_best(trainer.build_checkpoint(resumable=False)).save(directory / BEST_CHECKPOINT)


def _save_run_description(trainer: Trainer, directory: Path) -> None:
    """Write opt.yaml, hyp.yaml, the split and, before the first epoch, the charts of the labels."""
    setup, options = trainer.setup, trainer.options
    save_yaml(directory / "opt.yaml", serialize_options(options))
    save_yaml(directory / "hyp.yaml", setup.hyp.model_dump(mode="json"))
    save_split(directory, setup.data.split_records, keeps_existing=bool(options.resume))
    if not options.noplots and not trainer.history:
        plot_training_labels(directory, setup.data.images, setup.info.names)


def _fill_image_cache(trainer: Trainer) -> None:
    """Decode the images to be cached. Rank 0 goes first, so that a shared disk cache is written once."""
    images, workers = trainer.setup.data.images, trainer.loader.worker_count
    trainer.distributed.broadcast_object(lambda: images.fill_cache(workers))
    if not trainer.distributed.is_main_process:
        images.fill_cache(workers)


def _log_training_start(trainer: Trainer, directory: Path) -> None:
    setup, device = trainer.setup, trainer.distributed.device
    if not trainer.chooses_by_score:
        log.info("Nothing is chosen by those scores: there is no early stop, and best.pt will be the last epoch.")
    log.info(f"Training on {device} at {setup.info.imgsz} px, batch {setup.batch_size}, into {directory}")


def _finalize_run(trainer: Trainer, directory: Path) -> Metrics | None:
    """Score best.pt, plot the history, and strip the training state from last.pt. Return the scores."""
    if not (directory / BEST_CHECKPOINT).is_file():  # the run was resumed from a copy of last.pt alone
        _save_best_checkpoint(trainer, directory)
    metrics = _score_best_checkpoint(trainer, directory)
    if not trainer.options.noplots:
        from utils.visualization.charts import plot_history

        plot_history(directory / "results.png", trainer.history)
    trainer.build_checkpoint(resumable=False).save(
        directory / LAST_CHECKPOINT
    )  # the last write: it marks the run finished
    log.info(f"Results are in {directory}")
    return metrics


def _score_best_checkpoint(trainer: Trainer, directory: Path) -> Metrics | None:
    options, data = trainer.options, trainer.setup.data
    path = directory / BEST_CHECKPOINT
    best = load_checkpoint(path)
    origin = f"epoch {len(best.history) - 1}" if best.history else "the initial weights, which no epoch improved on"
    log.info(f"Scoring {path} ({origin})")
    val_options = ValOptions(
        weights=(str(path),), workers=options.workers, single_cls=options.single_cls, noplots=options.noplots
    )
    backend = NetworkBackend(best.build_model(), best.info, trainer.distributed.device, trainer.val_precision)
    return Validation(backend, data.dataset, val_options, data.val).run(directory)
