"""The validation after each epoch: the shared pipeline, with the loss taken from the same forward pass."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from models.checkpoints.info import ModelInfo
from models.losses.base import Criterion
from models.yolo import DetectionModel
from skyolo.evaluation.predict import predict_samples
from skyolo.inference.backends.pytorch import NetworkBackend
from skyolo.inference.pipeline import Pipeline, Tile
from skyolo.inference.postprocess import PostProcessor
from skyolo.options.val import ValOptions
from skyolo.training.distributed import DistributedContext
from skyolo.training.step import stack_terms
from utils.core.types import Array
from utils.datasets.crops import MIN_VISIBLE_FRACTION
from utils.datasets.split import Sample
from utils.metrics.matching import EvaluationData
from utils.metrics.scores import Scores, compute_scores
from utils.structures.boxes import Boxes
from utils.structures.instances import Instances
from utils.structures.labels import Labels
from utils.structures.targets import Targets, build_class_mask

MIN_CANDIDATES = 2000
CANDIDATES_PER_LABEL = 30


class EpochScores(NamedTuple):
    """The result of validating one set of weights."""

    scores: Scores
    losses: dict[str, float]
    """Each loss term's mean over the tiles."""


def score_epoch(
    network: DetectionModel,
    info: ModelInfo,
    criterion: Criterion,
    samples: list[Sample],
    workers: int,
    distributed: DistributedContext,
    precision: str = "fp32",
) -> EpochScores:
    """Score `network` on `samples` by the coco protocol. The ranks divide the samples, and each gets the result."""
    local_samples = samples[distributed.rank :: distributed.world_size]
    postprocessor = build_postprocessor(max(len(sample.labels) for sample in samples))
    backend = NetworkBackend(network, info, distributed.device, precision)
    pipeline = _ScoringPipeline(backend, ValOptions(workers=workers), postprocessor, criterion, local_samples)

    detections_by_rank = distributed.all_gather_object(predict_samples(pipeline, local_samples))
    detections = [
        detections_by_rank[index % distributed.world_size][index // distributed.world_size]
        for index in range(len(samples))
    ]
    evaluation_data = EvaluationData.from_samples(samples, detections)
    scores = compute_scores(evaluation_data, len(info.names), sizes=False)

    # Sorted, because threads finish in any order and a floating-point sum depends on it.
    local_terms = [terms for _, terms in sorted(pipeline.terms_by_tile.items())]
    tile_terms = [terms for rank_terms in distributed.all_gather_object(local_terms) for terms in rank_terms]
    term_means = np.mean(tile_terms, 0) if tile_terms else np.zeros(len(criterion.term_names))
    return EpochScores(scores, dict(zip(criterion.term_names, term_means.tolist(), strict=True)))


def build_postprocessor(label_count: int) -> PostProcessor:
    """Return val.py's postprocessor for images of up to `label_count` labels, with a limit on the boxes that enter NMS.

    The limit bounds the time for an untrained model, whose every box passes the threshold.
    """
    max_candidates = max(MIN_CANDIDATES, CANDIDATES_PER_LABEL * label_count)
    return replace(PostProcessor.from_options(ValOptions()), max_candidates=max_candidates)


class _ScoringPipeline(Pipeline):
    """A pipeline that also records the loss terms of each tile, by sample index and tile index."""

    backend: NetworkBackend
    reuses_probe_passes = False  # `detect_batch` must see every tile

    def __init__(
        self,
        backend: NetworkBackend,
        options: ValOptions,
        postprocessor: PostProcessor,
        criterion: Criterion,
        samples: list[Sample],
    ) -> None:
        super().__init__(backend, options, postprocessor)
        self.criterion, self.samples = criterion, samples
        self.terms_by_tile: dict[tuple[int, int], list[float]] = {}

    @torch.inference_mode()
    def detect_batch(self, tiles: Sequence[Tile], pixels: Array, stream_count: int) -> list[Instances]:
        backend = self.backend
        backend.limit_threads(stream_count)
        raw = backend.compute_raw(pixels)
        labeled_class_ids = [self.samples[tile.plan.source.index].labeled_class_ids for tile in tiles]
        class_mask = build_class_mask(labeled_class_ids, len(backend.info.names))
        targets = Targets.from_labels([self._get_tile_labels(tile) for tile in tiles], class_mask).to(backend.device)
        terms = stack_terms(self.criterion(raw, targets), self.criterion.term_names).tolist()
        self.terms_by_tile.update({(tile.plan.source.index, tile.index): terms for tile in tiles})
        return backend.detect_from_raw(raw, self.postprocessor, len(tiles))

    def _get_tile_labels(self, tile: Tile) -> Labels:
        """Return the labels that are visible in `tile`, in its network pixels."""
        labels, bounds = self.samples[tile.plan.source.index].labels, Boxes(tile.plan.grid[tile.index])
        labels = labels[~labels.is_crowd & (labels.boxes.compute_ioa(bounds) >= MIN_VISIBLE_FRACTION)]
        return labels.with_boxes(labels.boxes.clip(bounds)).scale(tile.scale).translate(tile.offset)
