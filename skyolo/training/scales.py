"""The training side of the scale rule: the scale of each training image, and what the checkpoint records of it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from models.checkpoints.info import ModelInfo
from skyolo.options.train import TrainOptions
from utils.core.console import log
from utils.core.types import Array
from utils.datasets.config import Dataset, normalize_class_name
from utils.datasets.crops import EMPTY_CROP_FRACTION, cut_crops
from utils.datasets.split import Sample
from utils.ops.gsd import MAX_ENLARGEMENT, Gsd, compute_gsd, match_gsd

RANGE_PERCENTILES = (5, 95)  # a few outliers do not train the model at their scale
MAX_UNCROPPED_RATIO = 1.1  # an image this much larger than imgsz still fits the mosaic's canvas


@dataclass(frozen=True)
class ScaledSamples:
    """Whole images and crops, with the (n, 2) network pixels for each source pixel along x and y."""

    samples: list[Sample]
    scales: Array


class ScalePlanner:
    """Scales one train split: each image or crop to `imgsz`, or, if they are georeferenced, all to one GSD."""

    def __init__(self, dataset: Dataset, samples: Sequence[Sample], imgsz: int) -> None:
        self.dataset, self.samples, self.imgsz = dataset, samples, imgsz
        crop_sizes = [self._choose_crop_size(index) for index in range(len(dataset.parts))]
        self.crop_sizes = [crop_sizes[sample.dataset_index] for sample in samples]
        self.default_scales = [
            imgsz / (crop_size or max(sample.size)) for sample, crop_size in zip(samples, self.crop_sizes, strict=True)
        ]
        self.gsds: list[Gsd | None] = [
            compute_gsd(sample.georeference, sample.size) if sample.georeference else None for sample in samples
        ]

    def _choose_crop_size(self, dataset_index: int) -> int | None:
        """Return the side of the crops of one of the dataset's parts, in source pixels; None for whole images."""
        part = self.dataset.parts[dataset_index]
        if part.config.crop or not part.is_gis:
            return part.config.crop
        # Map sheets are scenes at any size.
        long_sides = [max(sample.size) for sample in self.samples if sample.dataset_index == dataset_index]
        return min(self.imgsz, max(long_sides, default=self.imgsz))

    def choose_gsd(self, options: TrainOptions, initial_info: ModelInfo | None) -> float | None:
        """Return the meters for each network pixel to train at; None unless most images are georeferenced."""
        if options.resume:
            return initial_info.gsd if initial_info else None
        network_gsds = [min(gsd) / scale for gsd, scale in zip(self.gsds, self.default_scales, strict=True) if gsd]
        if 2 * len(network_gsds) < len(self.samples):
            return None
        gsd = float(np.percentile(network_gsds, 50, method="lower"))  # an actual value, so some are not resampled
        states_scale = options.imgsz or any(part.config.crop for part in self.dataset.parts)
        if initial_info and initial_info.gsd and not states_scale:
            # Fine-tuning on the same classes must keep the object sizes that the weights were trained on.
            initial_names = {normalize_class_name(name) for name in initial_info.names}
            has_same_classes = any(normalize_class_name(name) in initial_names for name in self.dataset.names)
            if has_same_classes and 1 / MAX_ENLARGEMENT < initial_info.gsd / gsd < MAX_ENLARGEMENT:
                return initial_info.gsd
        return gsd

    def scale_samples(self, gsd: float | None, keeps_long_objects: bool) -> ScaledSamples:
        """Bring the georeferenced samples to `gsd`, and cut whatever is then larger than `imgsz` into crops."""
        source_gsds = [min(source_gsd) for source_gsd in self.gsds if source_gsd]
        typical_gsd = float(np.percentile(source_gsds, 50, method="lower")) if source_gsds else 0.0
        samples, scales = [], []
        for sample, source_gsd, default_scale, default_crop_size in zip(
            self.samples, self.gsds, self.default_scales, self.crop_sizes, strict=True
        ):
            scale, crop_size = (default_scale, default_scale), default_crop_size
            if gsd and source_gsd:
                matched_scale = match_gsd(source_gsd, gsd, typical_gsd / gsd, sample.path)
                if not np.allclose(matched_scale, default_scale, rtol=1e-3):
                    scale = matched_scale
                    fits_imgsz = np.multiply(sample.size, scale).max() <= MAX_UNCROPPED_RATIO * self.imgsz
                    crop_size = None if fits_imgsz else int(self.imgsz / max(scale))
            crops = cut_crops(sample, crop_size, keeps_long_objects) if crop_size else [sample]
            samples += crops
            scales += [scale] * len(crops)
        if gsd:
            log.info(f"train: georeferenced images are brought to {gsd:.3g} m for each network pixel")
        if any(sample.window for sample in samples):
            empty_count = sum(not len(sample.labels) for sample in samples)
            log.info(
                f"train: cut into {len(samples):,} crops of up to {self.imgsz} network pixels, {empty_count:,} of them "
                f"empty; {1 - EMPTY_CROP_FRACTION:.0%} of a scene's empty crops are left out"
            )
        return ScaledSamples(samples, np.reshape(scales, (-1, 2)))


def summarize_scales(scales: Array) -> tuple[float, tuple[float, float]]:
    """Return the `scale` and `scale_range` of `ModelInfo` for the (n, 2) scales of the training images."""
    smaller_scales = scales.min(1)
    low, high = np.percentile(smaller_scales, RANGE_PERCENTILES).tolist()
    return float(np.median(smaller_scales)), (low, high)
