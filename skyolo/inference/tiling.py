"""Planning how an input is covered at its scale: resized for one pass, or in tiles.

Source pixels are the input's own, and network pixels those after scaling. A tile's window is its rectangle in source
pixels.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

from skyolo.inference.backends.base import Backend
from skyolo.inference.letterbox import parse_imgsz, round_up_size
from skyolo.inference.scale_rule import ScaleChoice, ScaleRule
from skyolo.options.inference import InferenceOptions
from utils.core.errors import SkyoloError
from utils.core.types import Array, Scale, Size
from utils.io.imagery.readers import ImageReader
from utils.ops.gsd import format_pair
from utils.ops.tile_grid import TileGrid, plan_grid
from utils.structures.box_types import BOX_CLASSES
from utils.structures.instances import Instances
from utils.transforms.image import get_window_size

# In network pixels. Larger tiles waste less on overlap, but exceed a CPU's caches.
DEFAULT_TILE_SIZE, DEFAULT_OVERLAP = 1280, 128
MAX_TILE_SIZE = 16_384
MAX_TILE_COUNT = 2_000_000
ROUNDING_TOLERANCE = 1e-9

SelectTiles = Callable[[ImageReader, TileGrid], Array]
"""Returns the indices of the tiles to run, of an open input's grid. A SkyoloError from it fails that input."""


@dataclass(frozen=True, eq=False)
class Source:
    """One input of the pipeline: a file or an open image, and what the caller has already decided about it."""

    name: str
    """Unique among a run's inputs; outputs are named after it."""
    content: Path | ImageReader
    journaled_tiles: Mapping[int, Instances] = field(default_factory=dict)
    """The detections of the tiles that an interrupted run finished, by tile index."""
    yolov5_canvas_size: Size | None = None
    """Selects the yolov5 protocol's preprocessing, and is the (width, height) to which that pads this input."""
    is_tiled: bool | None = None
    """The result of an earlier comparison of scales, such as the one for all frames of a video."""
    index: int = 0
    """The caller's index for this input, such as that of a dataset's sample. The pipeline does not read it."""
    select_tiles: SelectTiles | None = None
    """Restricts the input to some of its tiles, such as those in an area of interest. The others are never read."""


@dataclass(frozen=True, eq=False)
class TilePlan:
    """One opened input, with the tiles that cover it and the scale at which the network sees them."""

    source: Source
    reader: ImageReader
    grid: TileGrid
    scale: Scale
    """Network pixels for each source pixel, in x and y."""
    is_tiled: bool
    """Whether the input is tiled at a given scale, even if one tile covers it, instead of resized to --imgsz."""
    reason: str = ""
    """Why this scale was chosen, for the log."""
    finished_tiles: Mapping[int, Instances] = field(default_factory=dict)
    """The detections of the tiles that an interrupted run or the scale probe has already run, by tile index."""
    planning_error: SkyoloError | None = None
    """Why the input could not be opened or planned. `ImageResult.error` also covers later failures."""
    selected_indices: Sequence[int] | None = None
    """The result of `Source.select_tiles`, sorted; None if the input has no such restriction."""

    @property
    def tile_indices(self) -> Sequence[int]:
        """The sorted indices of the tiles that pass through the pipeline.

        With no selected tile it is tile 0, which is then in `finished_tiles`: each input needs a tile to carry it.
        """
        return range(len(self.grid)) if self.selected_indices is None else self.selected_indices or [0]

    @classmethod
    def from_error(cls, source: Source, error: SkyoloError) -> Self:
        """Return a plan of one empty tile, which carries `error` through the pipeline in the order of the inputs."""
        grid = _create_single_tile_grid((0, 0))
        return cls(source, ImageReader(source.content), grid, scale=(1, 1), is_tiled=False, planning_error=error)

    def compute_network_size(self, tile_index: int) -> Size:
        """Return a tile's (width, height) in network pixels, before padding."""
        width, height = get_window_size(self.grid[tile_index])
        return max(round(width * self.scale[0]), 1), max(round(height * self.scale[1]), 1)

    def format_summary(self) -> str:
        """Return the input's size, its tiles, its scale and the reason for it, for the log."""
        width, height = self.reader.size
        passes = "one pass"
        if self.is_tiled:
            tile_width, tile_height = get_window_size(self.grid[0])
            passes = f"{len(self.grid):,} tile(s) of {tile_width} x {tile_height}"
            if self.selected_indices is not None:
                passes = f"{len(self.selected_indices):,} of {passes}"
        return f"{width} x {height} in {passes} at scale {format_pair(self.scale)} ({self.reason})"


class TileLayout(NamedTuple):
    """How a tile becomes the network's input, in network pixels."""

    size: Size
    """The (width, height) to which the tile is resized."""
    canvas_size: Size
    offset: tuple[int, int] = (0, 0)
    """The (x, y) of the tile's top left corner on the canvas."""
    always_average: bool = False
    """Whether every reduction uses area interpolation, not only those below half size."""

    @classmethod
    def center_on_canvas(cls, size: Size, canvas_size: Size, always_average: bool = False) -> Self:
        """Return the layout with equal padding on opposite edges."""
        offset = (canvas_size[0] - size[0]) // 2, (canvas_size[1] - size[1]) // 2
        return cls(size, canvas_size, offset, always_average)


class TilePlanner:
    """Turns the scale rule's choices into grids of tiles that `backend` can run."""

    def __init__(self, backend: Backend, options: InferenceOptions) -> None:
        self._stride, self._fixed_size = backend.info.stride, backend.fixed_size
        self._no_detections = Instances.create_empty(BOX_CLASSES[backend.info.box_type])
        self._tile_option, self._source_overlap = options.tile, options.overlap
        self._has_explicit_imgsz = bool(options.imgsz)
        requested_size = parse_imgsz(options.imgsz, backend.info)
        self.imgsz: Size = self._fixed_size or requested_size
        """The (width, height) into which a resized input fits, in network pixels."""
        if options.imgsz and self.imgsz != requested_size:
            raise SkyoloError(
                f"This export takes only {self.imgsz[1]} x {self.imgsz[0]}. Drop --imgsz, or export with --dynamic."
            )
        self._rule = ScaleRule(backend.info, options, self.imgsz)
        scale = options.tile_scale or backend.info.scale or 1.0
        self._compute_overlap((scale, scale))  # reports an invalid --tile or --overlap before any input is read

    def list_plans(self, source: Source, reader: ImageReader) -> list[TilePlan]:
        """Return the input's one plan; or the resized and the tiled plan, if the scale probe must choose."""
        if source.yolov5_canvas_size:
            return [self._build_plan(source, reader, self._rule.resize_to_imgsz(reader, "the yolov5 protocol"))]
        choices = self._rule.list_choices(reader)
        # Only a tiled plan journals its tiles, so an interrupted run had chosen that one.
        is_tiled = True if source.journaled_tiles else source.is_tiled
        if len(choices) > 1 and is_tiled is not None:
            choices = [choice for choice in choices if choice.is_tiled == is_tiled]
        plans = [self._select_tiles(self._build_plan(source, reader, choice)) for choice in choices]
        return plans[-1:] if plans[-1].selected_indices == [] else plans  # no tile is left to compare scales on

    def _select_tiles(self, plan: TilePlan) -> TilePlan:
        if not plan.source.select_tiles:
            return plan
        indices = sorted(set(plan.source.select_tiles(plan.reader, plan.grid).tolist()))
        finished_tiles = plan.finished_tiles if indices else {0: self._no_detections}
        return replace(plan, selected_indices=indices, finished_tiles=finished_tiles)

    def build_probe_plan(self, resized_plan: TilePlan) -> TilePlan:
        """Return `resized_plan` at the training size, so that --imgsz does not affect the scale probe's choice."""
        if not self._has_explicit_imgsz or self._fixed_size:
            return resized_plan
        choice = self._rule.resize_to_training_size(resized_plan.reader)
        return self._build_plan(resized_plan.source, resized_plan.reader, choice)

    def compute_layout(self, plan: TilePlan, tile_index: int) -> TileLayout:
        """Return how to resize and pad one tile of `plan`."""
        if plan.source.yolov5_canvas_size:
            return _compute_yolov5_layout(plan, self._fixed_size or plan.source.yolov5_canvas_size)
        size = plan.compute_network_size(tile_index)
        if plan.is_tiled:  # rounding twice may add a pixel, which would add a whole row of grid cells
            max_width, max_height = self._compute_max_tile_size(plan.scale)
            size = min(size[0], max_width), min(size[1], max_height)
        canvas_size = self._fixed_size or round_up_size(size, self._stride)
        return TileLayout(size, canvas_size) if plan.is_tiled else TileLayout.center_on_canvas(size, canvas_size)

    def _build_plan(self, source: Source, reader: ImageReader, choice: ScaleChoice) -> TilePlan:
        if not choice.is_tiled:
            grid = _create_single_tile_grid(reader.size)
            return TilePlan(source, reader, grid, choice.scale, is_tiled=False, reason=choice.reason)
        has_even_tiles = self._tile_option == "auto" and not self._fixed_size
        tile_size, overlap = self._compute_max_tile_size(choice.scale), self._compute_overlap(choice.scale)
        grid = plan_grid(reader.size, tile_size, overlap, choice.scale, self._stride, has_even_tiles)
        if len(grid) > MAX_TILE_COUNT:
            raise SkyoloError(f"{reader.name}: past the limit of {MAX_TILE_COUNT:,} tiles. Raise --tile.")
        reason = choice.reason + ("; --imgsz sizes resized inputs only" if self._has_explicit_imgsz else "")
        return TilePlan(
            source, reader, grid, choice.scale, is_tiled=True, reason=reason, finished_tiles=source.journaled_tiles
        )

    def _compute_max_tile_size(self, scale: Scale) -> Size:
        """Return the largest tile's (width, height) in network pixels."""
        if not self._tile_option.isdecimal():
            return self._fixed_size or (DEFAULT_TILE_SIZE, DEFAULT_TILE_SIZE)
        width, height = (max(round(int(self._tile_option) * axis_scale), self._stride) for axis_scale in scale)
        size, limit = max(width, height), min(self._fixed_size or [MAX_TILE_SIZE])
        if size > limit:
            raise SkyoloError(
                f"--tile {self._tile_option} is {size} network pixels, and this model takes {limit} at most."
            )
        return width, height

    def _compute_overlap(self, scale: Scale) -> int:
        """Return the minimum overlap of neighboring tiles in network pixels."""
        tile_size = min(self._compute_max_tile_size(scale))
        if self._source_overlap is None:
            return min(DEFAULT_OVERLAP, tile_size // 5)
        overlap = round(self._source_overlap * max(scale))
        if overlap > max(tile_size - self._stride, 0):
            limit = int((tile_size - self._stride) / max(scale))
            raise SkyoloError(f"--overlap can be {limit} at most with these tiles. Lower it, or raise --tile.")
        return overlap


def _create_single_tile_grid(size: Size) -> TileGrid:
    return TileGrid(((0, size[0]),), ((0, size[1]),))


def _compute_yolov5_layout(plan: TilePlan, canvas_size: Size) -> TileLayout:
    """Lay out a whole input as YOLOv5's validation does: its size rounds up, and every reduction averages."""
    width, height = (
        math.ceil(size * axis_scale - ROUNDING_TOLERANCE)
        for size, axis_scale in zip(plan.reader.size, plan.scale, strict=True)
    )
    return TileLayout.center_on_canvas((width, height), canvas_size, always_average=True)
