"""train.py --resume: rebuilding a run's options and trainer from its checkpoint."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from models.checkpoints.checkpoint import Checkpoint, load_checkpoint
from skyolo.datasets import load_selected_dataset
from skyolo.jobs import find_latest_run, merge_resumed_options
from skyolo.options.common import LATEST_RUN
from skyolo.options.train import TrainOptions
from skyolo.training.consistency import check_ranks_agree
from skyolo.training.data import TrainingData, load_training_data
from skyolo.training.distributed import DistributedContext
from skyolo.training.hyp import Hyp
from skyolo.training.setup import TrainingSetup
from skyolo.training.teachers import KeptClasses, load_teacher_checkpoint
from skyolo.training.trainer import Trainer
from skyolo.training.trainer_factory import build_trainer
from utils.core.console import log
from utils.core.errors import SkyoloError
from utils.datasets.config import ALL_GROUND
from utils.io.config import validate_config

BEST_CHECKPOINT, LAST_CHECKPOINT = "weights/best.pt", "weights/last.pt"
STATE_KEYS = {"options", "hyp", "batch_size", "images", "class_scores", "network", "optimisers", "average_updates"}
CHANGEABLE_OPTIONS = (
    "device",
    "workers",
    "cache",
    "data",
    "data_root",
    "labels",
    "labeled_area",
    "val_area",
    "noplots",
    "save_period",
    "local_rank",
    "compile",
    "teacher",
    "mlflow",
    "precision",
)


@dataclass(frozen=True)
class SavedRun:
    """A run directory, and the checkpoint to continue from."""

    directory: Path
    checkpoint: Checkpoint

    @property
    def state(self) -> dict[str, Any]:
        """The checkpoint's training state. It has all of STATE_KEYS, unless the run has finished."""
        return self.checkpoint.training or {}

    @property
    def is_finished(self) -> bool:
        """Whether the run has ended, which strips the training state from last.pt."""
        return self.checkpoint.training is None


def load_saved_run(options: TrainOptions) -> SavedRun:
    """Load the run that --resume names: a run directory, one of its checkpoints, or the latest run."""
    if options.resume == LATEST_RUN:
        path = find_latest_run(options, "train", LAST_CHECKPOINT)
    else:
        path = Path(str(options.resume)).expanduser()
    if path.is_dir():
        path /= LAST_CHECKPOINT
    checkpoint = load_checkpoint(path)
    parent = path.absolute().parent
    directory = parent.parent if parent.name == "weights" else parent
    if checkpoint.training is None:
        if path.name != "last.pt" or not checkpoint.history:
            raise SkyoloError(f"{path} holds no training state. Resume a run's last.pt, or fine-tune with --weights.")
        log.info(f"{directory} has finished. To train it further, start a new run with --weights {path}.")
    elif not isinstance(checkpoint.training, dict) or not checkpoint.training.keys() >= STATE_KEYS:
        raise SkyoloError(f"{path}: its training state is incomplete. Start a new run with --weights {path}.")
    return SavedRun(directory, checkpoint)


def restore_options(saved_run: SavedRun, options: TrainOptions, explicit_names: Collection[str]) -> TrainOptions:
    """Return the options that `saved_run` started with, updated with those of `options` in `explicit_names`."""
    # A run from before this option trained on all of its rasters' ground.
    saved_values = {"labeled_area": ALL_GROUND, **saved_run.state["options"]}
    return merge_resumed_options(options, explicit_names, saved_values, CHANGEABLE_OPTIONS)


def restore_trainer(saved_run: SavedRun, options: TrainOptions, distributed: DistributedContext) -> Trainer:
    """Return a trainer in the state that `saved_run` was saved in. Raise SkyoloError if the dataset has changed."""
    checkpoint, state = saved_run.checkpoint, saved_run.state
    network, extra_state = checkpoint.build_model(), state.get("extra", {})
    teacher_checksum, kept_state = extra_state.get("teacher_checksum"), extra_state.get("kept_classes")
    if bool(options.teacher) != bool(teacher_checksum):
        raise SkyoloError("--resume continues a run as it was started, so it cannot add or remove a --teacher.")
    teacher = load_teacher_checkpoint(options, teacher_checksum)
    data = _reload_training_data(saved_run, options)
    check_ranks_agree(distributed, data, checkpoint, options, teacher)
    if (data.names, len(data.images)) != (checkpoint.info.names, state["images"]):
        raise SkyoloError(
            f"{data.dataset.file} no longer has this run's classes and its {state['images']} training images. "
            f"Restore them, or start a new run with --weights {checkpoint.origin}."
        )
    hyp = validate_config(Hyp, state["hyp"], checkpoint.origin)
    setup = TrainingSetup(
        network,
        checkpoint.info,
        data,
        hyp,
        state["batch_size"],
        new_class_ids=state.get("new_class_ids", ()),
        teacher=teacher,
        kept_classes=KeptClasses.from_state(kept_state, checkpoint.origin) if kept_state else None,
    )
    trainer = build_trainer(setup, options, distributed)
    trainer.restore_state(checkpoint.history, state)
    return trainer


def _reload_training_data(saved_run: SavedRun, options: TrainOptions) -> TrainingData:
    """Select the training images by the rule that the run started with."""
    info, state = saved_run.checkpoint.info, saved_run.state
    dataset = load_selected_dataset(options, "train", saved_run.directory)
    # Runs without this key kept the val images that were also in train, but left out the tiles of val scenes.
    keeps_val_images = state.get("keeps_val_images", True)
    data = load_training_data(dataset, options, info.imgsz, info.band_config, info, info.box_type, keeps_val_images)
    if data.includes_val_images and len(data.images) != state["images"]:
        data = load_training_data(dataset, options, info.imgsz, info.band_config, info, info.box_type)
    if data.includes_val_images:
        log.warning("This run began with val images among its training images, so its scores are too high.")
    return data
