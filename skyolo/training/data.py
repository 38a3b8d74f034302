"""Loading the train and val splits of a dataset for training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from models.checkpoints.info import ModelInfo
from skyolo.options.train import TrainOptions
from skyolo.training.image_cache import TrainingImages, is_resolvable
from skyolo.training.label_audit import audit_labels
from skyolo.training.scales import ScalePlanner
from utils.core.choices import BoxType
from utils.core.console import log
from utils.core.errors import SkyoloError
from utils.core.types import Array
from utils.datasets.config import Dataset
from utils.datasets.formats.vector_files import DETECTIONS_LAYER, has_layer
from utils.datasets.leakage import separate_splits
from utils.datasets.samples import SplitRecord
from utils.datasets.selection import select_images
from utils.datasets.split import Sample, Split, read_splits
from utils.datasets.survey import survey_band_config
from utils.io.imagery.bands import BandConfig


@dataclass(frozen=True)
class TrainingData:
    """Both splits of a run: `images` at network scale, and `val` as it is on disk."""

    dataset: Dataset
    names: tuple[str, ...]
    images: TrainingImages
    val: Split
    may_choose_by_val: bool
    """Whether scores on `val` may select best.pt and stop the run early."""
    source_files: list[Path]
    """The images, label files and YAML that both splits were read from."""
    includes_val_images: bool
    """Whether `images` has some that `separate_splits` excludes."""
    split_records: Sequence[SplitRecord] = ()
    """The labeled area and the held-out val split, for the run directory."""


def choose_band_config(
    dataset: Dataset, channels: int, bands: tuple[int, ...] | None, initial: BandConfig | None = None
) -> BandConfig:
    """Return the bands and value ranges that convert the training images to `channels` 8-bit channels."""
    band_config = survey_band_config(select_images(dataset, "train")[0], channels, bands, initial)
    if band_config.scaling:
        ranges = ", ".join(f"{low:.6g} to {high:.6g}" for low, high in band_config.scaling)
        log.info(f"The model will take {band_config.channels} channel(s), scaled from {ranges}.")
    return band_config


def load_training_data(
    dataset: Dataset,
    options: TrainOptions,
    imgsz: int,
    band_config: BandConfig,
    initial_info: ModelInfo | None,
    box_type: BoxType = "horizontal",
    keeps_val_images: bool = False,
) -> TrainingData:
    """Read both splits. Training images that are also in val are left out, unless `keeps_val_images`."""
    train, val = read_splits(dataset, ("train", "val"), band_config, single_class=options.single_cls, box_type=box_type)
    separated_train, val = separate_splits(train, val)
    train = (train if keeps_val_images else separated_train).require_usable()
    if val.samples or val.issues:
        val = val.require_usable()
    else:
        log.warning("None of the val split's images is here, so the scores are of the training images.")
        val = train.as_training_data()
    has_val_objects = any(len(sample.labels) for sample in val.samples)
    if not has_val_objects:
        log.warning("The val split has no labeled object, so precision, recall and mAP are undefined.")
    elif dataset.scores_on_test and not val.is_training_data:
        log.info("The scored split is the test split.")
    images = build_training_images(dataset, train, options, imgsz, band_config, initial_info)
    names = ("item",) if options.single_cls else dataset.names
    audit_labels(train, images, names, strict=not options.resume)
    if not any(len(sample.labels) for sample in images.samples):
        raise SkyoloError(f"{dataset.file}: the train split has no labeled object.")
    may_choose_by_val = has_val_objects and not val.is_training_data and not dataset.scores_on_test
    if may_choose_by_val and _has_detected_labels(dataset):
        log.info("The val labels are corrected detections, so their scores favor the model that made them.")
        may_choose_by_val = False
    source_files = train.source_files + val.source_files
    includes_val_images = len(train.samples) > len(separated_train.samples)
    records = train.records if val.is_training_data else train.records + val.records
    return TrainingData(dataset, names, images, val, may_choose_by_val, source_files, includes_val_images, records)


def _has_detected_labels(dataset: Dataset) -> bool:
    """Return whether any val labels of `dataset` are in a GeoPackage that detect.py wrote."""
    paths = [path for part in dataset.parts if part.is_gis for path in part.resolve_label_paths("val")]
    return any(has_layer(path, DETECTIONS_LAYER) for path in paths if path.is_file())


def build_training_images(
    dataset: Dataset,
    train: Split,
    options: TrainOptions,
    imgsz: int,
    band_config: BandConfig,
    initial_info: ModelInfo | None = None,
) -> TrainingImages:
    """Return the train split at network scale. `initial_info` describes the weights that training continues from."""
    samples = [_drop_crowd_labels(sample) for sample in train.samples]
    planner = ScalePlanner(dataset, samples, imgsz)
    gsd = planner.choose_gsd(options, initial_info)
    resumes_version_1 = options.resume and initial_info and not initial_info.scale_range  # it must keep its crops
    scaled = planner.scale_samples(gsd, keeps_long_objects=not resumes_version_1)
    return TrainingImages(scaled.samples, scaled.scales, band_config, options.cache, gsd)


def _drop_crowd_labels(sample: Sample) -> Sample:
    is_crowd = sample.labels.is_crowd
    return replace(sample, labels=sample.labels[~is_crowd]) if is_crowd.any() else sample


def compute_label_sizes(images: TrainingImages) -> Array:
    """Return the (n, 2) widths and heights, in network pixels, of the labels that training uses."""
    sizes = [sample.labels.boxes.sizes * scale for sample, scale in zip(images.samples, images.scales, strict=True)]
    all_sizes = np.concatenate([np.zeros((0, 2)), *sizes])
    return all_sizes[is_resolvable(all_sizes)]
