"""Planning the overlapping tiles that cover a scene."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from utils.core.types import Array, Scale, Size, Window
from utils.structures.boxes import Boxes

Spans = tuple[tuple[int, int], ...]
"""The start and stop of each tile along one axis, in source pixels."""


@dataclass(frozen=True)
class TileGrid:
    """Tiles that cover a scene, indexed row by row. `grid[index]` is a tile's window in source pixels."""

    columns: Spans
    rows: Spans

    def __len__(self) -> int:
        return len(self.columns) * len(self.rows)

    def __getitem__(self, index: int) -> Window:
        row, column = divmod(index, len(self.columns))
        (left, right), (top, bottom) = self.columns[column], self.rows[row]
        return left, top, right, bottom

    @cached_property
    def windows(self) -> Boxes:
        """Each tile's window, in source pixels."""
        return _combine_spans(self.columns, self.rows)

    @cached_property
    def cores(self) -> Boxes:
        """The part of the scene for which each tile has more context than any other. Cores partition the plane."""
        return _combine_spans(_compute_core_spans(self.columns), _compute_core_spans(self.rows))

    def find_tiles(self, bounds: Sequence[float]) -> Array:
        """Return the sorted indices of the tiles that overlap `bounds`: left, top, right, bottom in source pixels."""
        left, top, right, bottom = bounds
        columns, rows = _find_spans(self.columns, left, right), _find_spans(self.rows, top, bottom)
        return (rows[:, None] * len(self.columns) + columns).ravel()

    def locate_points(self, points: Array) -> Array:
        """Return the index of the tile whose core holds each of the (n, 2) `points`."""
        columns, rows = (
            np.searchsorted([stop for _, stop in _compute_core_spans(spans)], coordinates, side="right")
            for spans, coordinates in zip((self.columns, self.rows), points.T, strict=True)
        )
        return rows * len(self.columns) + columns


def _find_spans(spans: Spans, low: float, high: float) -> Array:
    """Return the indices of the `spans` that overlap the interval from `low` to `high`."""
    starts, stops = np.asarray(spans).T
    return np.flatnonzero((stops > low) & (starts < high))


def _combine_spans(column_spans: ArrayLike, row_spans: ArrayLike) -> Boxes:
    """Return a box for each pair of a row's and a column's span, row by row."""
    columns, rows = np.asarray(column_spans, float), np.asarray(row_spans, float)
    left, right = np.tile(columns, (len(rows), 1)).T
    top, bottom = np.repeat(rows, len(columns), 0).T
    return Boxes.from_extents(np.column_stack([left, top]), np.column_stack([right, bottom]))


def _compute_core_spans(spans: Spans) -> list[tuple[float, float]]:
    """Split the axis at the middle of each overlap."""
    midpoints = [(stop + next_start) / 2 for (_, stop), (next_start, _) in itertools.pairwise(spans)]
    return list(itertools.pairwise([-math.inf, *midpoints, math.inf]))


def plan_grid(
    size: Size, tile_size: Size, overlap: int, scale: float | Scale = 1.0, stride: int = 1, even: bool = False
) -> TileGrid:
    """Return the tiles that cover a scene of `size` source pixels.

    `tile_size` and `overlap` are in network pixels. Tiles start on multiples of `stride`, so that their cells coincide
    with those of one pass over the whole scene; the overlap grows to allow that. With `even`, `tile_size` is an upper
    bound, and tiles shrink until all are about equal.
    """
    columns, rows = (
        _plan_spans(length, tile_length, overlap, axis_scale, stride=stride, even=even)
        for length, tile_length, axis_scale in zip(size, tile_size, np.broadcast_to(scale, 2).tolist(), strict=True)
    )
    return TileGrid(columns, rows)


def _plan_spans(length: int, tile_length: int, min_overlap: int, scale: float, *, stride: int, even: bool) -> Spans:
    """Do what `plan_grid` does along one axis."""
    network_length = round(length * scale)
    if network_length <= tile_length:
        return ((0, length),)
    step = max((tile_length - min_overlap) // stride, 1) * stride
    overlap = tile_length - step
    if even:
        tile_count = math.ceil((network_length - overlap) / step)
        step = math.ceil((network_length - overlap) / (tile_count * stride)) * stride
    *starts, last_start = range(0, network_length - overlap, step)
    spans = [(round(start / scale), round((start + step + overlap) / scale)) for start in starts]
    return (*spans, (round(last_start / scale), length))
