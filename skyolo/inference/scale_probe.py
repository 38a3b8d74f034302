"""Choosing between two scales by the detections at each, where an input's pixel count is ambiguous.

A 4,000 px image may be a camera's original of what training saw at 640 px, or a scene of 39 such images. A 160 px one
may be a thumbnail or a small tile. The formulas and constants are empirical. They minimize the wrong choices of three
models on enlarged photos, small tiles, and dense and sparse scenes, made from NWPU VHR-10's train split, from
generated images, and from samples of SIMD, RSOD and DIOR, on which the models were not trained.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from skyolo.inference.backends.base import Backend
from skyolo.inference.postprocess import PostProcessor
from skyolo.inference.scale_rule import SCALE_MARGIN
from skyolo.inference.tiles import read_tile
from skyolo.inference.tiling import TilePlan, TilePlanner
from skyolo.inference.timing import StageTimer
from utils.core.types import Array
from utils.structures.instances import Instances

# Fixed, so that the choice is the same in val.py and detect.py, whatever their thresholds and class filters.
PROBE_POSTPROCESSOR = PostProcessor(confidence=0.1, iou=0.45, agnostic=True)
MIN_CONFIDENCE = 0.5  # without such a detection there is no evidence for resizing
HIGH_CONFIDENCE = 0.8
MIN_THUMBNAIL_EVIDENCE = 0.01  # one detection at 0.76; most small tiles are empty, and must not be enlarged
MAX_TILING_PENALTY = 30.0
MAX_FALSE_COUNT_FACTOR = 20.0  # see `_has_better_tiles`
MIN_SCENE_REDUCTION, SCENE_EVIDENCE = 4.5, 0.5  # no photo that was enlarged this much reached 0.2
EARLY_STOP_RATIO = 4.0  # sampling stops once the tiles have this multiple of the required evidence
# Network pixels to sample. Without a high confidence the sample is larger, because the input may be a sparse scene.
SAMPLE_PIXELS, LOW_CONFIDENCE_SAMPLE_PIXELS = 4 * 1280**2, 32 * 1280**2

ScoreTile = Callable[[TilePlan, int], Array | None]
"""Runs one tile of a plan, and returns its detections' (n,) confidences; None if the tile holds no data."""


@dataclass(frozen=True)
class ScaleProbe:
    """Runs `backend` on the resized input and on a sample of its tiles, and chooses one of the two plans."""

    backend: Backend
    planner: TilePlanner
    timer: StageTimer
    result_postprocessor: PostProcessor | None
    """If set, the probe's passes also give the chosen plan's `finished_tiles`, so that no tile runs twice."""

    def choose_plan(self, resized_plan: TilePlan, tiled_plan: TilePlan, stream_count: int = 1) -> TilePlan:
        """Return the plan whose detections are more confident. Raises SkyoloError if the input cannot be decoded."""
        finished_tiles: dict[TilePlan, dict[int, Instances]] = defaultdict(dict)

        @cache
        def score_tile(plan: TilePlan, index: int) -> Array | None:
            with self.timer.measure_stage("read"):
                tile = read_tile(self.planner, plan, index)
            if tile.pixels is None:
                return None
            candidates = self._detect_candidates(tile.pixels, stream_count)
            with self.timer.measure_stage("suppress"):
                if self.result_postprocessor:
                    detections = self.result_postprocessor.select_detections(candidates)
                    finished_tiles[plan][index] = tile.map_to_source(detections)
                detections = tile.map_to_source(PROBE_POSTPROCESSOR.select_detections(candidates))
                if tiled_plan.selected_indices is not None:  # both scales must be judged on the same ground
                    tile_indices = tiled_plan.grid.locate_points(detections.boxes.centers)
                    detections = detections[np.isin(tile_indices, tiled_plan.selected_indices)]
                return detections.scores

        probe_plan = self.planner.build_probe_plan(resized_plan)
        chosen_plan = resized_plan if is_resizing_better(probe_plan, tiled_plan, score_tile) else tiled_plan
        return replace(chosen_plan, finished_tiles=finished_tiles[chosen_plan])

    def _detect_candidates(self, pixels: Array, stream_count: int) -> Instances:
        """Return every candidate of one image that either postprocessor may keep."""
        settings = self.result_postprocessor or PROBE_POSTPROCESSOR
        confidence = min(settings.confidence, PROBE_POSTPROCESSOR.confidence)
        # A box's extra labels do not affect the probe's scores: its class-agnostic NMS suppresses them.
        without_nms = PostProcessor(confidence, settings.iou, multi_label=settings.multi_label, skips_nms=True)
        (candidates,) = self.backend.detect_objects(pixels[None], without_nms, stream_count, self.timer)
        return candidates


def compute_purity(confidences: Array) -> float:
    """Return 0 to 1 for (n,) confidences, n > 0: high if all are high, low if many are middling."""
    return float(np.average(confidences**3, weights=confidences))


def count_confident(confidences: Array) -> float:
    """Return a soft count of (n,) confidences, in which one detection at 0.9 outweighs seven at 0.7."""
    return float(np.sum(confidences**8))


def compute_evidence(confidences: Array) -> float:
    """Rate a scale by its detections' (n,) confidences."""
    return count_confident(confidences) * compute_purity(confidences) ** 3 if len(confidences) else 0.0


def is_resizing_better(resized_plan: TilePlan, tiled_plan: TilePlan, score_tile: ScoreTile) -> bool:
    """Return whether the one pass of `resized_plan` is more confident than a bounded sample of `tiled_plan`."""
    reduction = tiled_plan.scale[0] / resized_plan.scale[0]
    # Resizing reads the whole input, so skip it if a few tiles of a large one already identify a scene.
    if reduction >= MIN_SCENE_REDUCTION and _has_scene_evidence(tiled_plan, score_tile):
        return False
    resized_confidences = score_tile(resized_plan, 0)
    if resized_confidences is None or not _has_resizing_evidence(resized_confidences, reduction):
        return False
    return not _has_better_tiles(tiled_plan, score_tile, resized_confidences, reduction)


def _has_scene_evidence(tiled_plan: TilePlan, score_tile: ScoreTile) -> bool:
    """Return whether a few tiles have more evidence than an enlarged photo reaches."""
    sample = _sample_confidences(tiled_plan, score_tile, SAMPLE_PIXELS)
    return any(compute_evidence(confidences) >= SCENE_EVIDENCE for confidences in sample)


def _has_resizing_evidence(confidences: Array, reduction: float) -> bool:
    """Return whether the resized pass found enough to be considered. `reduction` is the tiles' scale over its own."""
    if confidences.max(initial=0) < MIN_CONFIDENCE:
        return False
    # Enlarged texture gives false detections, so a pass that enlarges the input needs more evidence.
    return compute_evidence(confidences) >= MIN_THUMBNAIL_EVIDENCE * min(1 / (reduction * SCALE_MARGIN) - 1, 1)


def _has_better_tiles(
    tiled_plan: TilePlan, score_tile: ScoreTile, resized_confidences: Array, reduction: float
) -> bool:
    """Return whether a sample of the tiles outweighs the resized pass. Sampling stops once that is certain."""
    excess = reduction / SCALE_MARGIN  # the more the tiles enlarge the input, the more evidence they need
    required_evidence = compute_evidence(resized_confidences) * np.clip(
        max(excess, excess**3 / 4), 1, MAX_TILING_PENALTY
    )
    # On unfamiliar imagery a scene's true detections are middling too, but outnumber an enlarged photo's false ones.
    max_false_count = MAX_FALSE_COUNT_FACTOR * max(reduction, 1) * compute_purity(resized_confidences) ** 2

    is_confident = resized_confidences.max() >= HIGH_CONFIDENCE
    max_pixels = SAMPLE_PIXELS if is_confident else LOW_CONFIDENCE_SAMPLE_PIXELS
    tiled_evidence = 0.0
    for confidences in _sample_confidences(tiled_plan, score_tile, max_pixels):
        tiled_evidence = compute_evidence(confidences)
        if tiled_evidence >= EARLY_STOP_RATIO * required_evidence:
            return True
        if reduction > 1 and count_confident(confidences) / compute_purity(confidences) > max_false_count:
            return True
    return bool(tiled_evidence >= required_evidence)


def _sample_confidences(plan: TilePlan, score_tile: ScoreTile, max_pixels: int) -> Iterator[Array]:
    """Run tiles in a fixed random order, up to `max_pixels` network pixels. Yield the confidences so far, if any."""
    confidences = np.zeros(0)
    for index in np.random.default_rng(0).permutation(plan.tile_indices).tolist():
        if (tile_confidences := score_tile(plan, index)) is None:
            continue
        if len(tile_confidences):
            confidences = np.concatenate([confidences, tile_confidences])
            yield confidences
        width, height = plan.compute_network_size(index)
        max_pixels -= width * height
        if max_pixels <= 0:
            return
