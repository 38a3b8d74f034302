"""From inputs to detections: plan each input, read its tiles, batch them by shape, run the backend, merge the tiles.

Every stage is a lazy, ordered and bounded map, so memory does not grow with the number of inputs or tiles.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from skyolo.inference.backends.base import Backend
from skyolo.inference.postprocess import PostProcessor
from skyolo.inference.scale_probe import ScaleProbe
from skyolo.inference.tiles import NO_DETECTIONS, Tile, read_tile
from skyolo.inference.tiling import Source, TilePlan, TilePlanner
from skyolo.inference.timing import StageTimer
from skyolo.inference.tta import detect_augmented
from skyolo.options.inference import InferenceOptions
from utils.core.errors import SkyoloError
from utils.core.runtime import count_cores, peek_count, prefetch_map
from utils.core.types import Array
from utils.io.imagery.readers import open_image
from utils.ops.tile_merge import merge_tiles
from utils.structures.box_types import BOX_CLASSES
from utils.structures.instances import Instances

MAX_GPU_BATCH_SIZE = 32
GPU_BATCH_PIXELS = 16 * 640 * 640
MAX_BATCHES_PER_CHUNK = 4
MIN_RESIZED_FRAME_FRACTION = 1 / 3  # under a half, because a frame with no objects counts as tiled


@dataclass(frozen=True)
class ImageResult:
    """The result for one input: its detections, or the error that stopped it."""

    plan: TilePlan
    detections: Instances = NO_DETECTIONS
    """In source pixels, best first."""
    error: SkyoloError | None = None


class Pipeline:
    """Runs one backend over any number of inputs. The constructor reads `options` once, and configures every stage."""

    reuses_probe_passes = True
    """Whether the scale probe's passes also give results. Those bypass `detect_batch`, so a subclass may clear it."""

    def __init__(self, backend: Backend, options: InferenceOptions, postprocessor: PostProcessor | None = None) -> None:
        """`postprocessor` defaults to the one that `options` describe."""
        self.backend = backend
        self.precision = backend.precision
        self.box_class = BOX_CLASSES[backend.info.box_type]
        self.postprocessor = postprocessor or PostProcessor.from_options(options, backend.info)
        class_count = len(backend.info.names)
        for class_id in self.postprocessor.classes or ():
            if not 0 <= class_id < class_count:
                raise SkyoloError(f"--classes {class_id}: this model's classes are 0 to {class_count - 1}.")
        self.planner = TilePlanner(backend, options)
        self.band_config = backend.info.band_config.with_bands(options.bands)
        self.timer = StageTimer()
        self.io_thread_count = min(options.workers, count_cores())
        self._is_augmented = options.augment
        self._batch_size = options.batch_size or backend.fixed_batch
        self._no_detections = Instances.create_empty(self.box_class)

    @property
    def seconds(self) -> dict[str, float]:
        """The time of the stages "read", "network" and "suppress" so far, summed over threads."""
        return self.timer.seconds

    def run_sources(
        self, sources: Iterable[Source], on_tile: Callable[[Tile], None] | None = None
    ) -> Generator[ImageResult, None, None]:
        """Yield a result for each source, in order, and call `on_tile` with each finished tile.

        The caller closes each result's `plan.reader`.
        """
        source_count, sources = peek_count(sources, 2)
        thread_count = self.io_thread_count if source_count > 1 else 0
        stream_count = self.backend.preferred_stream_count if thread_count > 1 else 1
        plans = prefetch_map(partial(self.plan_source, stream_count=stream_count), sources, thread_count)
        planned_tiles = (Tile(plan, index, error=plan.planning_error) for plan in plans for index in plan.tile_indices)
        with closing(plans), closing(self.run_tiles(planned_tiles)) as tiles:
            detections_by_tile: dict[int, Instances] = {}
            error = None
            for tile in tiles:
                error = error or tile.error
                if len(tile.detections):
                    detections_by_tile[tile.index] = tile.detections
                if on_tile:
                    on_tile(tile)
                if tile.is_last:
                    yield (
                        ImageResult(tile.plan, self._no_detections, error)
                        if error
                        else self._build_result(tile.plan, detections_by_tile)
                    )
                    detections_by_tile, error = {}, None

    def run_or_raise(self, sources: Iterable[Source]) -> Iterator[ImageResult]:
        """Yield a result for each source, with its reader closed. Raise the error of the first input that fails."""
        with closing(self.run_sources(sources)) as results:
            for result in results:
                result.plan.reader.close()
                if result.error:
                    raise result.error
                yield result

    def plan_source(self, source: Source, stream_count: int = 1) -> TilePlan:
        """Open an input and choose its scale, which may run the backend as one of `stream_count` concurrent calls."""
        reader = None
        try:
            content = source.content
            reader = open_image(content, self.band_config) if isinstance(content, Path) else content
            reader.prepare_conversion()
            plans = self.planner.list_plans(source, reader)
            if len(plans) == 1:
                return plans[0]
            reuses_passes = self.reuses_probe_passes and not self._is_augmented
            probe = ScaleProbe(self.backend, self.planner, self.timer, self.postprocessor if reuses_passes else None)
            return probe.choose_plan(plans[0], plans[1], stream_count)
        except SkyoloError as error:
            if reader is not None:
                reader.close()
            return TilePlan.from_error(source, error)

    def choose_video_tiling(self, sample_frames: Iterable[Source]) -> bool | None:
        """Return the `Source.is_tiled` for all frames of a video, or None if the scale rule needs no comparison."""
        is_frame_resized = []
        for frame in sample_frames:
            if isinstance(frame.content, Path) or len(self.planner.list_plans(frame, frame.content)) == 1:
                return None
            is_frame_resized.append(not self.plan_source(frame).is_tiled)
        if not is_frame_resized:
            return None
        return sum(is_frame_resized) < MIN_RESIZED_FRAME_FRACTION * len(is_frame_resized)

    def run_tiles(self, tiles: Iterable[Tile]) -> Generator[Tile, None, None]:
        """Yield each of `tiles`, in order, with its detections or its error."""
        preferred_count = self.backend.preferred_stream_count
        tile_count, tiles = peek_count(tiles, preferred_count)
        # Too few tiles to fill the streams run one after another, each on all cores.
        stream_count = preferred_count if tile_count == preferred_count else 1
        errors: dict[TilePlan, SkyoloError] = {}
        loaded_tiles = prefetch_map(
            partial(self._load_tile, errors=errors), tiles, self.io_thread_count if tile_count > 1 else 0
        )
        finished_chunks = prefetch_map(
            partial(self._run_chunk, stream_count=stream_count),
            self._split_chunks(loaded_tiles),
            stream_count if stream_count > 1 else 0,
        )
        with closing(loaded_tiles), closing(finished_chunks):
            for tile in itertools.chain.from_iterable(finished_chunks):
                if tile.is_last:
                    errors.pop(tile.plan, None)
                yield tile

    def detect_batch(self, tiles: Sequence[Tile], pixels: Array, stream_count: int) -> list[Instances]:
        """Return the detections, in network pixels, for the (batch, height, width, channels) `pixels` of `tiles`."""
        if self._is_augmented:
            return detect_augmented(self.backend, pixels, self.postprocessor, stream_count, self.timer)
        return self.backend.detect_objects(pixels, self.postprocessor, stream_count, self.timer)

    def _load_tile(self, tile: Tile, errors: dict[TilePlan, SkyoloError]) -> Tile:
        """Read `tile`, unless it is finished or its input is in `errors`. A failure is added to `errors`."""
        plan, index = tile.plan, tile.index
        if error := tile.error or errors.get(plan):
            return Tile(plan, index, error=error)
        if index in plan.finished_tiles:
            return Tile(plan, index, detections=plan.finished_tiles[index])
        try:
            with self.timer.measure_stage("read"):
                return read_tile(self.planner, plan, index)
        except SkyoloError as read_error:
            return Tile(plan, index, error=errors.setdefault(plan, read_error))

    def _choose_batch_size(self, pixels: Array) -> int:
        if self._batch_size or self.backend.on_cpu:
            return self._batch_size or 1
        height, width, _ = pixels.shape
        return min(max(GPU_BATCH_PIXELS // (height * width), 1), MAX_GPU_BATCH_SIZE)

    def _split_chunks(self, tiles: Iterator[Tile]) -> Iterator[list[Tile]]:
        """Yield consecutive tiles, until those of one shape fill a batch or all amount to `MAX_BATCHES_PER_CHUNK`."""
        chunk: list[Tile] = []
        shape_counts: Counter[tuple[int, ...]] = Counter()
        for tile in tiles:
            chunk.append(tile)
            if tile.pixels is not None:
                shape_counts[tile.pixels.shape] += 1
                batch_size = self._choose_batch_size(tile.pixels)
            # A chunk with nothing to run is not held back.
            if (
                not shape_counts
                or max(shape_counts.values()) >= batch_size
                or len(chunk) >= MAX_BATCHES_PER_CHUNK * batch_size
            ):
                yield chunk
                chunk, shape_counts = [], Counter()
        if chunk:
            yield chunk

    def _run_chunk(self, chunk: list[Tile], stream_count: int) -> list[Tile]:
        """Run one batch for each shape in `chunk`. Return its tiles with their detections and without their pixels."""
        pixels_by_shape: dict[tuple[int, ...], dict[Tile, Array]] = defaultdict(dict)
        for tile in chunk:
            if tile.pixels is not None:
                pixels_by_shape[tile.pixels.shape][tile] = tile.pixels
        finished_tiles = {}
        for tiles, images in itertools.chain.from_iterable(map(self._split_batches, pixels_by_shape.values())):
            pixels = self.backend.stack_images(images)
            detections_by_image = self.detect_batch(tiles, pixels, stream_count)
            with self.timer.measure_stage("suppress"):
                for tile, detections in zip(tiles, detections_by_image, strict=True):
                    finished_tiles[tile] = Tile(tile.plan, tile.index, detections=tile.map_to_source(detections))
        return [finished_tiles.get(tile, tile) for tile in chunk]

    def _split_batches(self, pixels_by_tile: dict[Tile, Array]) -> list[tuple[list[Tile], list[Array]]]:
        """Return the batches for tiles of one shape.

        With CUDA graphs an incomplete batch runs image by image, so that each shape needs two graphs at most.
        """
        tiles, images = list(pixels_by_tile), list(pixels_by_tile.values())
        if self.backend.replays_graphs and len(tiles) < self._choose_batch_size(images[0]):
            return [([tile], [image]) for tile, image in pixels_by_tile.items()]
        return [(tiles, images)]

    def _build_result(self, plan: TilePlan, detections_by_tile: dict[int, Instances]) -> ImageResult:
        settings = self.postprocessor
        detections = detections_by_tile.get(0, self._no_detections)
        if len(plan.grid) > 1 and detections_by_tile:
            with self.timer.measure_stage("suppress"):
                detections = merge_tiles(detections_by_tile, plan.grid, plan.scale, settings.iou, settings.agnostic)
        if settings.max_detections is not None:
            detections = detections[: settings.max_detections]
        return ImageResult(plan, detections)
