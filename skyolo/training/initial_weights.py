"""The weights that a run starts from: transferring them, and measuring how well they already solve its task."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from models.checkpoints.checkpoint import Checkpoint
from models.checkpoints.info import ModelInfo
from models.checkpoints.transfer import ClassMap, Transfer, copy_weights, match_classes, shares_classes
from models.yolo import DetectionModel
from skyolo.inference.backends.pytorch import NetworkBackend
from skyolo.inference.letterbox import letterbox_image
from skyolo.options.train import TrainOptions
from skyolo.training.data import TrainingData
from skyolo.training.hyp import Hyp
from skyolo.training.image_cache import TrainingImages
from skyolo.training.scoring import build_postprocessor
from skyolo.training.step import list_frozen_rows
from utils.core.console import log
from utils.core.errors import SkyoloError, format_list
from utils.datasets.classes import ClassLookup
from utils.metrics.matching import EvaluationData
from utils.metrics.scores import compute_scores
from utils.transforms.image import round_up

MAX_SAMPLE_IMAGES = 48


def match_dataset_classes(source: Checkpoint, data: TrainingData, options: TrainOptions) -> ClassMap:
    """Match the classes of `data` to those of `source`, by name and by the dataset's aliases."""
    if options.single_cls:  # the dataset's names and aliases do not apply to the merged class
        return match_classes(source.info.names, data.names)
    return match_classes(source.info.names, data.names, ClassLookup(data.dataset.config).get_class_id)


def transfer_initial_weights(
    source: Checkpoint,
    network: DetectionModel,
    data: TrainingData,
    hyp: Hyp,
    options: TrainOptions,
    keeps_classes: bool = False,
) -> Transfer:
    """Copy `source` into `network`, with the class outputs that `match_dataset_classes` pairs."""
    class_map = match_dataset_classes(source, data, options)
    # Box outputs are relative to the priors that they were trained with, which may have been fitted. For the same
    # task, those stay unless --cfg or --hyp specifies others than the weights' own YAML.
    is_same_task = keeps_classes or shares_classes(class_map, source.spec.nc, len(data.names))
    keeps_priors = not options.cfg or (is_same_task and network.spec.anchors == source.spec.anchors)
    transfer = copy_weights(
        source, network, keeps_priors and not hyp.anchors, class_map, hyp.inherit_boxes or keeps_classes
    )
    log.info(f"{transfer.format_summary()} {_describe_classes(transfer.class_map, source.info.names, data.names)}")
    return transfer


def _describe_classes(class_map: ClassMap, source_names: Sequence[str], names: Sequence[str]) -> str:
    if not class_map:
        return "All class outputs are new."
    matches = [
        names[class_id] + ("" if names[class_id] == source_names[source_id] else f" (from {source_names[source_id]})")
        for class_id, source_id in class_map.items()
    ]
    new_names = [name for class_id, name in enumerate(names) if class_id not in class_map]
    remainder = f"; new: {format_list(new_names, 10)}" if new_names else ""
    return f"Class outputs matched for {len(class_map)} of {len(names)} classes: {format_list(matches, 10)}{remainder}."


def can_detect_classes(network: DetectionModel, transfer: Transfer, source: Checkpoint) -> bool:
    """Return whether `network`, after `transfer` from `source`, detects its classes before any training."""
    class_count = network.head.nc
    # With one class, objectness alone is a detector.
    has_classes = class_count == 1 or shares_classes(transfer.class_map, source.spec.nc, class_count)
    return transfer.has_box_outputs and has_classes and not network.head.has_placeholder_priors


def check_frozen_rows(network: DetectionModel, transfer: Transfer | None, freeze: tuple[int, ...]) -> None:
    """Refuse a --freeze that would leave randomly initialized parameters untrained."""
    rows = list_frozen_rows(network, freeze)
    if rows and transfer is None:
        raise SkyoloError(
            "--freeze needs initial weights, but this run starts from scratch. Give --weights, or leave out --freeze."
        )
    if transfer and (new_rows := [row for row in rows if row in transfer.new_rows]):
        other_rows = [row for row in rows if row not in new_rows]
        # A single value would mean the rows below it, so it is repeated.
        values = [*other_rows, *other_rows] if len(other_rows) == 1 else other_rows
        fix = f"Use --freeze {' '.join(map(str, values))}" if values else "Leave out --freeze"
        raise SkyoloError(
            f"--freeze: rows {format_list(new_rows, 30)} have randomly initialized parameters, "
            f"because {transfer.origin} has none that fit them. {fix}."
        )


def measure_training_map50(
    network: DetectionModel, info: ModelInfo, images: TrainingImages, device: torch.device
) -> float:
    """Return `network`'s mAP50 (0-1) on an evenly spaced sample of the labeled `images`, without augmentation."""
    labeled_indices = [index for index, sample in enumerate(images.samples) if len(sample.labels)]
    positions = np.linspace(0, len(labeled_indices) - 1, min(len(labeled_indices), MAX_SAMPLE_IMAGES))
    backend = NetworkBackend(network, info, device)
    labels, detections = [], []
    for index in np.take(labeled_indices, positions.round().astype(int)).tolist():
        image_labels, (width, height) = images.samples[index].labels, images.sizes[index]
        canvas_size = round_up(width, info.stride), round_up(height, info.stride)
        canvas = letterbox_image(images.read_image(index), canvas_size)
        (instances,) = backend.detect_objects(canvas[None], build_postprocessor(len(image_labels)))
        # The pixels outside the labeled area are already padding, so only the classes need filtering.
        detections.append(replace(images.samples[index], labeled_area=None).select_scored(instances))
        labels.append(image_labels.scale(images.get_resize_factors(index)))
    return compute_scores(EvaluationData.from_images(labels, detections), len(info.names), sizes=False).map50 or 0.0
