"""YOLOv5's assignment of labels to anchors and cells, with static shapes and no host reads."""

from typing import NamedTuple

import torch
from torch import Tensor

from models.losses.base import Assigner
from models.orientation import encode_orientation
from utils.structures.targets import PackedTargets, Targets


class LevelMatches(NamedTuple):
    """The candidate matches on one level: for each label, its own cell and two neighbors, with every anchor."""

    cells: Tensor
    """(label, cell, 2) float32 column and row."""
    prediction_indices: Tensor
    """(label, cell, anchor) indices into the level's predictions, flattened as (image, row, column, anchor)."""
    mask: Tensor
    """(label, cell, anchor) bool: which candidates are matches."""


class AnchorAssignment(NamedTuple):
    """The labels of a batch, and their matches on each level."""

    labels: PackedTargets
    levels: list[LevelMatches]


class AnchorAssigner(Assigner):
    """Matches a label to the anchors of similar size, in the cell of its center and the two nearest neighbors.

    Args:
        anchors: (level, anchor, 2) widths and heights, in cells.
        strides: Each level's cell size, in network pixels.
        max_size_ratio: The limit on the ratio between a label's width or height and an anchor's: `anchor_t`.
    """

    anchors: Tensor

    def __init__(self, anchors: Tensor, strides: list[int], max_size_ratio: float) -> None:
        super().__init__()
        self.register_buffer("anchors", anchors.detach().float().clone())
        self.strides, self.max_size_ratio = strides, max_size_ratio

    def assign_targets(self, raw: list[Tensor], targets: Targets) -> AnchorAssignment:
        labels = targets.packed
        sizes = labels.boxes[:, 2:4]
        if labels.boxes.shape[1] == 5:  # the anchors describe each rectangle's horizontal box
            sizes = torch.where(sizes > 0, encode_orientation(labels.boxes)[0][:, 2:], 0)
        anchor_mask = self._match_anchors(sizes)
        levels = [
            _match_cells(labels, anchor_mask[:, level], self.strides[level], logits.shape[2:4])
            for level, logits in enumerate(raw)
        ]
        return AnchorAssignment(labels, levels)

    def _match_anchors(self, sizes: Tensor) -> Tensor:
        """Return a (label, level, anchor) mask for (label, 2) `sizes` in network pixels.

        A label always matches its best anchor. YOLOv5 trains one that exceeds `max_size_ratio` as background.
        """
        sizes_in_cells = torch.stack([sizes / stride for stride in self.strides], 1)
        ratios = sizes_in_cells[:, :, None] / self.anchors
        worst_ratios = torch.maximum(ratios, ratios.reciprocal()).amax(3)  # infinite for padding, which has no size
        is_best = (worst_ratios == worst_ratios.amin((1, 2), keepdim=True)) & worst_ratios.isfinite()
        return (worst_ratios < self.max_size_ratio) | is_best


def _match_cells(labels: PackedTargets, anchor_mask: Tensor, stride: int, grid_shape: torch.Size) -> LevelMatches:
    """Return one level's matches, given its (label, anchor) `anchor_mask`."""
    (row_count, column_count), anchor_count = grid_shape, anchor_mask.shape[1]
    column, neighbor_column, has_horizontal_neighbor = _find_cells(labels.boxes[:, 0] / stride, column_count)
    row, neighbor_row, has_vertical_neighbor = _find_cells(labels.boxes[:, 1] / stride, row_count)
    columns = torch.stack([column, neighbor_column, column], 1)
    rows = torch.stack([row, row, neighbor_row], 1)
    has_center_cell = torch.ones_like(has_horizontal_neighbor)
    cell_mask = torch.stack([has_center_cell, has_horizontal_neighbor, has_vertical_neighbor], 1)

    cell_indices = (labels.image_indices[:, None] * row_count + rows.long()) * column_count + columns.long()
    anchor_indices = torch.arange(anchor_count, device=anchor_mask.device)
    return LevelMatches(
        cells=torch.stack([columns, rows], 2),
        prediction_indices=cell_indices[..., None] * anchor_count + anchor_indices,
        mask=cell_mask[..., None] & anchor_mask[:, None],
    )


def _find_cells(positions: Tensor, cell_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """On one axis, return the cell of each of `positions` (in cells), its nearer neighbor, and whether that is used."""
    cells = positions.floor().clamp(0, cell_count - 1)
    distances_to_end = cell_count - positions
    uses_previous = (positions % 1 < 0.5) & (positions > 1)
    uses_next = (distances_to_end % 1 < 0.5) & (distances_to_end > 1)
    neighbors = cells - uses_previous.float() + (uses_next & ~uses_previous).float()
    return cells, neighbors.clamp(0, cell_count - 1), uses_previous | uses_next
