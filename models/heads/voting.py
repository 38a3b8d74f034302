"""A head that averages the boxes which describe the same object."""

import torch
import torch.nn.functional as F
from torch import Tensor

from models.box_coders import make_cell_grid
from models.heads.anchor import Detect
from models.heads.base import Candidates, Head
from models.orientation import ORIENTATION_VALUE_COUNT
from models.registry import register_layer

MIN_VOTE_IOU = 0.4  # a vote's weight rises from zero here; a step would make exports differ from their checkpoint
MIN_VOTE_WEIGHT = 1e-3  # added to the objectness; runtimes round a sigmoid near zero differently
EPSILON = 1e-7


@register_layer(has_width=False, takes=("strides", "box_type"))
class VoteDetect(Detect):
    """`Detect` with box voting (Gidaris and Komodakis 2015) among neighboring cells. It decodes one row for each cell.

    Training gives an object to several anchors and cells, and NMS would keep one of their boxes. Their errors are
    partly independent, so their mean is more exact. The weights and the loss are those of `Detect`.
    """

    def decode(self, raw: list[Tensor]) -> Tensor:
        levels = []
        for logits, anchors, stride in zip(raw, self.anchors, self.strides, strict=True):
            cells = make_cell_grid(logits.shape[2], logits.shape[3], logits.device)
            rows = _average_anchors(self._decode_upright_rows(logits, cells, anchors.view(-1, 1, 1, 2), stride))
            levels.append(self._average_neighbors(rows).flatten(1, 2))
        return self._orient_rows(torch.cat(levels, 1))

    # A cell's box depends on its neighbors, so thresholding comes after decoding.
    def select_candidates(self, raw: list[Tensor], confidence: float) -> Candidates:
        return Head.select_candidates(self, raw, confidence)

    def predict_candidates(self, features: list[Tensor], confidence: float) -> Candidates:
        return Head.predict_candidates(self, features, confidence)

    def _average_neighbors(self, rows: Tensor) -> Tensor:
        """Give each of (batch, row, column, values) `rows` the weighted mean box of the 3 x 3 cells around it."""
        class_end = rows.shape[3] - ORIENTATION_VALUE_COUNT * (self.box_type == "oriented")
        # The channels are the objectness, the box, and any orientation values, which can be averaged too.
        maps = torch.cat([rows[..., 4:5], rows[..., :4], rows[..., class_end:]], 3).permute(0, 3, 1, 2).contiguous()
        padded, row_count, column_count = F.pad(maps, (1, 1, 1, 1)), maps.shape[2], maps.shape[3]
        shifted_maps = [padded[:, :, y : y + row_count, x : x + column_count] for y in range(3) for x in range(3)]
        voters, central = torch.stack(shifted_maps, 2), maps[:, :, None]
        weights = (voters[:, :1] + MIN_VOTE_WEIGHT) * (
            _compute_iou(voters[:, 1:5], central[:, 1:5]) - MIN_VOTE_IOU
        ).relu()
        if self.box_type == "oriented":  # rectangles on the two diagonals share a box, but not their elongation
            weights = weights * (1 - (voters[:, 5:6] - central[:, 5:6]).abs()).relu()
        changes = (weights * (voters[:, 1:] - central[:, 1:])).sum(2) / (weights.sum(2) + EPSILON)
        means = (maps[:, 1:] + changes).permute(0, 2, 3, 1)
        return torch.cat([means[..., :4], rows[..., 4:class_end], means[..., 4:]], 3)


def _average_anchors(rows: Tensor) -> Tensor:
    """Reduce (batch, anchor, row, column, values) `rows` to their weighted mean, with the highest objectness."""
    objectness = rows[..., 4:5]
    weights = (objectness + MIN_VOTE_WEIGHT).square()
    means = (weights * rows).sum(1) / weights.sum(1)
    return torch.cat([means[..., :4], objectness.amax(1), means[..., 5:]], 3)


def _compute_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the IoU of boxes whose axis 1 holds the center and the size. The result keeps that axis."""
    sizes, other_sizes = first[:, 2:], second[:, 2:]
    overlaps = (sizes + other_sizes) / 2 - (first[:, :2] - second[:, :2]).abs()
    overlaps = torch.minimum(overlaps.relu(), torch.minimum(sizes, other_sizes))
    intersections, areas, other_areas = (each[:, :1] * each[:, 1:] for each in (overlaps, sizes, other_sizes))
    return intersections / (areas + other_areas - intersections + EPSILON)
