"""Running the pipeline over a labeled split."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from models.checkpoints.info import ModelInfo
from skyolo.inference.pipeline import Pipeline
from skyolo.inference.postprocess import PostProcessor
from skyolo.inference.tiling import Source
from skyolo.options.val import ValOptions
from utils.core.console import create_progress_bar, log
from utils.core.errors import SkyoloError, format_list
from utils.core.types import Array, Size
from utils.datasets.classes import IGNORED_CLASS_ID, ClassLookup
from utils.datasets.config import Dataset
from utils.datasets.samples import Sample
from utils.structures.instances import Instances

YOLOV5_MAX_CANDIDATES, YOLOV5_MAX_DETECTIONS = 30_000, 300


def map_class_ids(info: ModelInfo, dataset: Dataset, single_class: bool = False) -> Array:
    """Return the dataset's class id, matched by name, or IGNORED_CLASS_ID for each of the model's classes."""
    lookup = ClassLookup(dataset.config, single_class)
    # Equal lists are matched by index, because a list may hold the same name twice.
    labels = range(len(info.names)) if info.names == dataset.names else info.names
    class_ids = [lookup.get_class_id(label) for label in labels]
    if unknown_names := [name for name, class_id in zip(info.names, class_ids, strict=True) if class_id is None]:
        raise SkyoloError(
            f"The weights' classes {format_list(unknown_names)} are not in {dataset.file} "
            f"({format_list(dataset.names, 20)}). Map them with aliases: or list them under ignore: in that file, or "
            "use --single-cls."
        )
    covered_ids = {*class_ids, IGNORED_CLASS_ID}
    if missing_names := [name for name in dataset.names if lookup.get_class_id(name) not in covered_ids]:
        log.info(f"The weights have no class for {format_list(missing_names)}, so those objects count as missed.")
    return np.array(class_ids)


def build_postprocessor(options: ValOptions, protocol: str, info: ModelInfo) -> PostProcessor:
    """Return detect.py's postprocessor; for the yolov5 protocol, with the multi-label NMS and limits of YOLOv5."""
    postprocessor = replace(PostProcessor.from_options(options, info), agnostic=options.single_cls)
    if protocol != "yolov5":
        return postprocessor
    max_detections = options.max_det or YOLOV5_MAX_DETECTIONS
    return replace(postprocessor, multi_label=True, max_candidates=YOLOV5_MAX_CANDIDATES, max_detections=max_detections)


def predict_samples(
    pipeline: Pipeline,
    samples: Sequence[Sample],
    class_id_map: Array | None = None,
    canvas_sizes: Sequence[Size] | None = None,
    log_level: int = logging.DEBUG,
) -> list[Instances]:
    """Return each sample's detections, in its own pixels. An unreadable image raises a SkyoloError.

    `class_id_map` comes from `map_class_ids`, and `canvas_sizes` from `compute_yolov5_canvas_sizes`. The scales that
    the pipeline chose are logged at `log_level`.
    """
    sources = (
        Source(
            str(sample.path),
            sample.open_image(pipeline.band_config) if sample.window else sample.path,
            yolov5_canvas_size=canvas_sizes[index] if canvas_sizes else None,
            index=index,
        )
        for index, sample in enumerate(samples)
    )
    results = create_progress_bar(pipeline.run_or_raise(sources), total=len(samples), desc="Validating", unit="image")
    detections_by_image = []
    scales_by_reason = defaultdict(list)
    for result in results:
        detections, plan = result.detections, result.plan
        scales_by_reason["in tiles" if plan.is_tiled else "in one pass", plan.reason].append(min(plan.scale))
        if class_id_map is not None:
            detections = replace(detections, class_ids=class_id_map[detections.class_ids])
        detections_by_image.append(detections[detections.class_ids != IGNORED_CLASS_ID])
    for (mode, reason), scales in scales_by_reason.items():
        log.log(log_level, f"{len(scales):,} image(s) {mode} at scale {_format_range(scales)} ({reason})")
    return detections_by_image


def _format_range(values: Sequence[float]) -> str:
    minimum, maximum = f"{min(values):.3g}", f"{max(values):.3g}"
    return minimum if minimum == maximum else f"{minimum} to {maximum}"


def compute_yolov5_canvas_sizes(samples: Sequence[Sample], imgsz: int, stride: int, batch_size: int) -> list[Size]:
    """Return the size that YOLOv5 pads each sample to: that of its batch, plus half a stride.

    Batches are formed in order of aspect ratio.
    """
    aspect_ratios = np.array([sample.size[1] / sample.size[0] for sample in samples])
    order = aspect_ratios.argsort(kind="stable")
    canvas_sizes = [(0, 0)] * len(samples)
    for start in range(0, len(samples), batch_size):
        batch_indices = order[start : start + batch_size]
        fractions = min(1 / aspect_ratios[batch_indices].min(), 1), min(aspect_ratios[batch_indices].max(), 1)
        width, height = (math.ceil(fraction * imgsz / stride + 0.5) * stride for fraction in fractions)
        for index in batch_indices:
            canvas_sizes[index] = width, height
    return canvas_sizes
