"""A uniform sample of an image. It depends on the image's size alone, so every container gives the same one."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np

from utils.core.types import Array, Size, Window

CELL_SIZE = 512
CELL_COUNT = 128
SAMPLE_SIZE = 1 << 16  # in pixels; images that need a step above MAX_STEP give more
MAX_STEP = 8
NEIGHBOR_DISTANCE = 2  # in pixels, so that a neighbor lies outside a speck of 2 x 2


@dataclass(frozen=True)
class SampleCell:
    """Every `step`-th pixel of a window, in both directions."""

    values: Array
    """(height, width, bands), in the image's own data type."""
    is_valid: Array
    """(height, width)."""
    step: int
    neighbor_maxima: Array | None = None
    """Like `values`: each band's maximum over the four pixels that are NEIGHBOR_DISTANCE away, if known."""

    @classmethod
    def from_window(cls, values: Array, is_valid: Array | None, step: int) -> Self:
        """Sample a window's (height, width, bands) `values` and its (height, width) mask, where None is all valid."""
        sampled = values[::step, ::step].copy()
        is_valid = np.ones(sampled.shape[:2], bool) if is_valid is None else is_valid[::step, ::step].copy()
        return cls(sampled, is_valid, step, _sample_neighbor_maxima(values, step))


def sample_cells(
    size: Size, read_cell: Callable[[Window, int], SampleCell | None], cell_count: int = CELL_COUNT
) -> list[SampleCell]:
    """Sample equal cells of a grid in a seeded random order, until half of `cell_count` hold data or none is left.

    `read_cell` takes a window and a step, and returns None for a window without data.
    """
    step = min(max(round(math.sqrt(size[0] * size[1] / SAMPLE_SIZE)), 1), MAX_STEP)
    x_edges, y_edges = (np.linspace(0, length, max(length // CELL_SIZE, 1) + 1).astype(int).tolist() for length in size)
    column_count = len(x_edges) - 1
    order = np.random.RandomState(0).permutation(column_count * (len(y_edges) - 1))  # its stream never changes
    cells: list[SampleCell] = []
    for start in range(0, len(order), cell_count):
        # In row order, so that a file in strips decodes each strip once.
        for index in sorted(order[start : start + cell_count].tolist()):
            row, column = divmod(index, column_count)
            if cell := read_cell((x_edges[column], y_edges[row], x_edges[column + 1], y_edges[row + 1]), step):
                cells.append(cell)
        if 2 * len(cells) >= cell_count:
            break
    return cells


def _sample_neighbor_maxima(values: Array, step: int) -> Array:
    """For each pixel of `values[::step, ::step]`, return each band's maximum over its four neighbors."""

    def find_neighbors(length: int) -> list[Array]:
        indices = np.pad(np.arange(length), NEIGHBOR_DISTANCE, "reflect")  # no pixel at a border is its own neighbor
        return [indices[:length:step], indices[2 * NEIGHBOR_DISTANCE :: step]]

    height, width, _ = values.shape
    sampled_rows, sampled_columns = values[::step], values[:, ::step]
    neighbors = [sampled_columns[rows] for rows in find_neighbors(height)]
    neighbors += [sampled_rows[:, columns] for columns in find_neighbors(width)]
    return reduce(np.fmax, neighbors)


def gather_values(cells: Iterable[SampleCell]) -> Array:
    """Return the valid pixels of one or more cells, as (n, bands)."""
    return np.concatenate([cell.values[cell.is_valid] for cell in cells])
