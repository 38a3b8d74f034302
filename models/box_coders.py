"""Box coders, which convert between boxes in network pixels and the values that a head regresses."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor


class BoxCoder(ABC):
    """A head's box format. `decode` is the inverse of `encode`.

    In both, `cells` is the (..., 2) column and row of the cell that predicts each box, `stride` is a cell's size in
    network pixels, and the leading axes broadcast.
    """

    @abstractmethod
    def encode(self, boxes: Tensor, cells: Tensor, stride: int) -> Tensor:
        """Return the regression values of (..., 4) `boxes`: center x and y, width and height in network pixels."""

    @abstractmethod
    def decode(self, values: Tensor, cells: Tensor, stride: int) -> Tensor:
        """Return the (..., 4) boxes that the regression `values` describe."""


class AnchorBoxCoder(BoxCoder):
    """YOLOv5's format: the center relative to the cell's top left corner, then the size, all in cells."""

    def encode(self, boxes: Tensor, cells: Tensor, stride: int) -> Tensor:
        in_cells = boxes / stride
        offsets = in_cells[..., :2] - cells
        return torch.cat([offsets, in_cells[..., 2:].expand_as(offsets)], -1)

    def decode(self, values: Tensor, cells: Tensor, stride: int) -> Tensor:
        return torch.cat([values[..., :2] + cells, values[..., 2:]], -1) * stride

    def compute_values(self, sigmoids: Tensor, anchors: Tensor) -> Tensor:
        """Return the (..., 4) regression values for the `sigmoids` of box logits and (..., 2) `anchors` in cells.

        Offsets range from -0.5 to 1.5 cells, and sizes from 0 to 4 times the anchor's.
        """
        doubled = sigmoids * 2
        return torch.cat([doubled[..., :2] - 0.5, doubled[..., 2:].square() * anchors], -1)


def make_cell_grid(row_count: int, column_count: int, device: torch.device) -> Tensor:
    """Return the float32 column and row of every cell of a feature map, as (row_count, column_count, 2)."""
    rows = torch.arange(row_count, device=device, dtype=torch.float32)
    columns = torch.arange(column_count, device=device, dtype=torch.float32)
    row_grid, column_grid = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([column_grid, row_grid], 2)
