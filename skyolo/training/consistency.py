"""Checking that the ranks of a distributed run, which each read their own files, hold the same inputs."""

import hashlib
from collections.abc import Iterable

from models.checkpoints.checkpoint import Checkpoint
from skyolo.flags import format_flag_name
from skyolo.options.train import TrainOptions
from skyolo.training.data import TrainingData
from skyolo.training.distributed import DistributedContext
from utils.core.errors import SkyoloError
from utils.datasets.split import Sample

SHARED_OPTIONS = (
    "epochs",
    "batch_size",
    "imgsz",
    "seed",
    "patience",
    "noval",
    "freeze",
    "rect",
    "image_weights",
    "warm_start_steps",
)


def check_ranks_agree(
    distributed: DistributedContext,
    data: TrainingData,
    weights: Checkpoint | None,
    options: TrainOptions,
    teacher: Checkpoint | None = None,
) -> None:
    """Raise on every rank if any differs from rank 0. The ranks divide images by index, so their lists must match."""
    if distributed.world_size == 1:
        return
    description = {
        "classes": repr(data.names),
        "train split": _describe_samples(data.images.samples),
        "val split": _describe_samples(data.val.samples),
        "weights": _describe_weights(weights),
        "teacher": _describe_weights(teacher),
    }
    description |= {format_flag_name(name): str(getattr(options, name)) for name in SHARED_OPTIONS}
    expected, *other_descriptions = distributed.all_gather_object(description)
    for rank, actual in enumerate(other_descriptions, 1):
        for subject in expected:
            if actual[subject] != expected[subject]:
                raise SkyoloError(
                    f"The ranks differ in their {subject}: rank 0 has {expected[subject]}, and rank {rank} has "
                    f"{actual[subject]}. Give every node the same files and flags."
                )


def _describe_samples(samples: Iterable[Sample]) -> str:
    """Counts and a checksum, which does not depend on the directory that a node keeps the dataset in."""
    checksum, image_count, object_count = hashlib.sha256(), 0, 0
    for sample in samples:
        checksum.update(ascii((sample.path.name, sample.path.stat().st_size, sample.size, sample.window)).encode())
        checksum.update(sample.labels.boxes.array.round(2).tobytes() + sample.labels.class_ids.tobytes())
        image_count, object_count = image_count + 1, object_count + len(sample.labels)
    return f"{image_count:,} images with {object_count:,} objects (checksum {checksum.hexdigest()[:8]})"


def _describe_weights(weights: Checkpoint | None) -> str:
    if weights is None:
        return "none"
    return f"a checkpoint of {len(weights.history)} epochs (checksum {weights.compute_checksum()[:8]})"
