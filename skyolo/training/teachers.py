"""A run's teachers: the checkpoint of --teacher, and the initial weights for classes that the data does not label."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from models.checkpoints.checkpoint import Checkpoint, load_checkpoint
from models.checkpoints.info import ModelInfo
from models.checkpoints.releases import find_weights
from models.checkpoints.transfer import ClassMap, build_model_for_channels, shares_classes
from models.spec import ModelSpec
from models.yolo import DetectionModel
from skyolo.options.train import TrainOptions
from skyolo.training.data import TrainingData
from skyolo.training.distillation import Teacher
from skyolo.training.hyp import Hyp
from skyolo.training.initial_weights import match_dataset_classes
from skyolo.training.prediction_loss import can_compare_predictions
from utils.core.console import log
from utils.core.errors import SkyoloError, format_list
from utils.io.config import validate_config

FEATURE_GAIN, PREDICTION_GAIN = 0.2, 0.05
KEPT_FEATURE_GAIN, KEPT_PREDICTION_GAIN = 1.0, 0.2
KEPT_RATE_FACTOR = 0.13
COCO_CLASS_COUNT, COCO_FIRST_NAMES = 80, ("person", "bicycle", "car")


def load_teacher_checkpoint(options: TrainOptions, expected_checksum: str | None = None) -> Checkpoint | None:
    """Load --teacher, if it is given. A resumed run passes the `expected_checksum` of the one that it started with."""
    if not options.teacher:
        return None
    advice = " This run started with it: restore the file, or give its new path with --teacher."
    try:
        checkpoint = load_checkpoint(find_weights(options.teacher))
    except SkyoloError as error:
        raise SkyoloError(f"--teacher {error}{advice if expected_checksum else ''}") from error
    if expected_checksum and checkpoint.compute_checksum() != expected_checksum:
        raise SkyoloError(
            f"--teacher {options.teacher}: its weights are not those that this run started with. "
            "Give the path of those with --teacher."
        )
    return checkpoint


def build_teacher(
    checkpoint: Checkpoint, network: DetectionModel, info: ModelInfo, data: TrainingData, options: TrainOptions
) -> Teacher:
    """Return `checkpoint` as a teacher of `network`, whose inputs `info` describes; or say why it cannot be one."""
    teacher, origin = checkpoint.build_model(), f"--teacher {checkpoint.origin}"
    if checkpoint.info.channels != info.channels:
        raise SkyoloError(f"{origin}: it takes {checkpoint.info.channels} channel(s), and the model {info.channels}.")
    if not set(teacher.head.strides) & set(network.head.strides):
        raise SkyoloError(f"{origin}: none of its strides {teacher.head.strides} is in {network.head.strides}.")
    if info.imgsz % teacher.stride or (teacher.stride > info.stride and (options.rect or options.multi_scale)):
        raise SkyoloError(
            f"{origin}: its stride of {teacher.stride} must divide the size of every batch. "
            "Give a multiple of it as --imgsz, and leave out --rect and --multi-scale."
        )
    if checkpoint.info.band_config != info.band_config:
        log.warning(f"{origin}: it was trained on other bands or value ranges than it will now be shown.")
    class_map = match_dataset_classes(checkpoint, data, options)
    if not shares_classes(class_map, checkpoint.spec.nc, len(info.names)):
        class_map, lesson = {}, "its features only, because most of its classes are not the dataset's"
    elif can_compare_predictions(network, teacher):
        lesson = f"its features, and its predictions of {len(class_map)} of {len(info.names)} classes"
    else:
        lesson = "its features only, because the rows of the two heads cannot be paired"
    log.info(f"Distilling from {checkpoint.origin}: {lesson}.")
    return Teacher("teacher", teacher, class_map, FEATURE_GAIN, PREDICTION_GAIN)


@dataclass(frozen=True)
class KeptClasses:
    """The classes that the initial weights detect, and that the dataset lists but has no label of."""

    source: Checkpoint
    class_map: ClassMap
    is_extension: bool
    """Whether the run adds to the model, which must then change little. Otherwise the data lacks a few classes."""

    def build_teacher(self, channel_count: int) -> Teacher:
        """Return `source` as the teacher of these classes, for images of `channel_count` channels."""
        network = build_model_for_channels(self.source, channel_count)
        feature_gain = KEPT_FEATURE_GAIN * self.is_extension
        return Teacher(
            "kept",
            network,
            self.class_map,
            feature_gain,
            KEPT_PREDICTION_GAIN,
            skips_labels=True,
            keeps_statistics=self.is_extension,
        )

    def mark_unlabeled(self, data: TrainingData) -> None:
        """Remove these classes from the labeled ones of each training sample, so that none is taught as background."""
        samples = []
        for sample in data.images.samples:
            class_ids = range(len(data.names)) if sample.labeled_class_ids is None else sample.labeled_class_ids
            samples.append(replace(sample, labeled_class_ids=tuple(i for i in class_ids if i not in self.class_map)))
        data.images.samples = samples

    def to_state(self) -> dict[str, Any]:
        """Return the tensors and plain values that `from_state` reads, so that resuming needs no other file."""
        return {
            "spec": self.source.spec.model_dump(mode="json"),
            "weights": self.source.weights,
            "info": self.source.info.model_dump(mode="json"),
            "class_map": dict(self.class_map),
            "is_extension": self.is_extension,
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], origin: Path | str) -> "KeptClasses":
        """Rebuild what `to_state` stored in the checkpoint `origin`."""
        spec, info = (
            validate_config(ModelSpec, state["spec"], origin),
            validate_config(ModelInfo, state["info"], origin),
        )
        source = Checkpoint(spec, state["weights"], info, origin=str(origin))
        return cls(source, state["class_map"], state["is_extension"])


def find_kept_classes(source: Checkpoint, data: TrainingData, options: TrainOptions) -> KeptClasses | None:
    """Return the classes of `source` that `data` lists and has no training label of, if there are any."""
    class_map = match_dataset_classes(source, data, options)
    labeled_ids = {class_id for sample in data.images.samples for class_id in sample.labels.class_ids.tolist()}
    kept_map = {class_id: source_id for class_id, source_id in class_map.items() if class_id not in labeled_ids}
    # COCO's weights start most runs, where a name in common, such as airplane, is no request to keep their class.
    is_coco = len(source.info.names) == COCO_CLASS_COUNT and source.info.names[:3] == COCO_FIRST_NAMES
    if not kept_map or source.refusal or (is_coco and 2 * len(class_map) <= COCO_CLASS_COUNT):
        return None
    log.info(
        f"Keeping {len(kept_map)} class(es) of {source.origin} that the train split has no label of: "
        f"{format_list([data.names[class_id] for class_id in kept_map], 10)}. To drop one, leave it out of names."
    )
    is_extension = labeled_ids.isdisjoint(class_map) or len(kept_map) >= len(labeled_ids)
    return KeptClasses(source, kept_map, is_extension)


def slow_down_recipe(hyp: Hyp) -> Hyp:
    """Return the default recipe `hyp` for a run that adds classes: only their outputs learn at its full rate.

    This holds for a run of any length, because nothing in the data can restore what the old classes lose.
    """
    rates = {name: round(getattr(hyp, name) * KEPT_RATE_FACTOR, 8) for name in ("lr0", "muon_lr")}
    return hyp.model_copy(update=rates | {"warmup_bias_lr": 0, "new_class_lr_factor": round(1 / KEPT_RATE_FACTOR, 3)})
