"""The distance between the predictions of two heads of any type, with static shapes and no host reads."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn

from models.box_coders import make_cell_grid
from models.checkpoints.transfer import ClassMap
from models.heads.base import BOX_OUTPUT_COUNT
from models.yolo import DetectionModel

EPSILON = 1e-7
MAX_CENTER_DEVIATION = 0.5  # of the cell coordinates' own standard deviation


class RowLayout(NamedTuple):
    """What a head's decoded rows hold, beyond what `Head.decode` promises."""

    is_grid: bool
    """Whether the rows are ordered by level, anchor, row and column."""
    has_objectness: bool


@torch.no_grad()
def inspect_rows(network: DetectionModel) -> RowLayout:
    """Return the layout of `network`'s decoded rows, from its output for a blank image."""
    network = copy.deepcopy(network).cpu().train()
    height, width = 4 * network.stride, 6 * network.stride
    rows = network.head.decode(network(torch.zeros(2, network.spec.ch, height, width)))
    has_objectness = bool((rows[..., 4] != 1).any())
    if rows.shape[1] % sum(height * width // stride**2 for stride in network.head.strides):
        return RowLayout(False, has_objectness)
    is_grid = True
    for stride, level in _split_levels(rows, network.head.strides, height * width).items():
        cells = make_cell_grid(height // stride, width // stride, rows.device).flatten(0, 1)
        deviations = (level[..., :2] / stride - cells).std(2)
        is_grid &= bool((deviations < MAX_CENTER_DEVIATION * cells.std(0)).all())
    return RowLayout(is_grid, has_objectness)


def can_compare_predictions(student: DetectionModel, teacher: DetectionModel) -> bool:
    """Return whether `PredictionLoss` can pair the decoded rows of the two networks."""
    if _have_same_rows(student, teacher):
        return True
    has_common_level = bool(set(student.head.strides) & set(teacher.head.strides))
    return has_common_level and inspect_rows(student).is_grid and inspect_rows(teacher).is_grid


def _have_same_rows(student: DetectionModel, teacher: DetectionModel) -> bool:
    """Whether one head, with the same arguments and the same shapes of priors, ends both networks."""
    descriptions = [
        (
            model.spec.rows[-1][2:],
            model.head.strides,
            [model.head.get_buffer(name).shape for name in model.head.prior_names],
        )
        for model in (student, teacher)
    ]
    return descriptions[0] == descriptions[1]


class PredictionLoss(nn.Module):
    """Compares two networks' decoded rows cell by cell, on the levels whose stride both have.

    `can_compare_predictions` must hold. If their anchor counts differ, each cell's most confident anchor is compared.

    Args:
        student: The network that learns.
        teacher: The network whose predictions are the targets.
        class_map: The classes whose confidence is compared, from the student's id to the teacher's.
        compares_objectness: Also compare the objectness, which is the only score that no class name is needed for.
    """

    class_ids: Tensor
    teacher_class_ids: Tensor

    def __init__(
        self, student: DetectionModel, teacher: DetectionModel, class_map: ClassMap, compares_objectness: bool = False
    ) -> None:
        super().__init__()
        self.strides, self.teacher_strides = student.head.strides, teacher.head.strides
        self.class_count, self.teacher_class_count = student.head.nc, teacher.head.nc
        self.compares_objectness, self.has_same_rows = compares_objectness, _have_same_rows(student, teacher)
        # The upright box of an object is not the bounding box of its rotated box, so those share only the center.
        self.compares_shapes = student.head.box_type == teacher.head.box_type
        self.register_buffer("class_ids", torch.tensor(list(class_map), dtype=torch.long), False)
        self.register_buffer("teacher_class_ids", torch.tensor(list(class_map.values()), dtype=torch.long), False)

    def forward(self, rows: Tensor, teacher_rows: Tensor, pixel_count: int, mask: Tensor | None = None) -> Tensor:
        """Return the loss, which is 0 for equal predictions, for images of `pixel_count` pixels each.

        With a (batch, boxes) `mask`, only those of `teacher_rows` count.
        """
        mask = torch.ones_like(teacher_rows[..., 0]) if mask is None else mask.float()
        teacher_rows = torch.cat([teacher_rows, mask[..., None]], -1)  # so that it is paired with them
        if not self.has_same_rows:
            rows, teacher_rows = self._pair_rows(rows, teacher_rows, pixel_count)
        teacher_rows, mask = teacher_rows[..., :-1], teacher_rows[..., -1]
        scores = self._select_scores(rows, self.class_ids)
        teacher_scores = self._select_scores(teacher_rows, self.teacher_class_ids)
        # A box counts as much as the teacher is confident of it.
        has_scores = teacher_scores.shape[-1] > 0
        weights = teacher_scores.amax(-1) if has_scores else _compute_confidence(teacher_rows, self.teacher_class_count)
        losses = _compute_divergence(scores, teacher_scores).sum(-1)
        losses = losses + weights * self._compute_box_distances(rows, teacher_rows)
        return (mask * losses).sum() / (mask * weights).sum().clamp(min=len(rows))

    def _pair_rows(self, rows: Tensor, teacher_rows: Tensor, pixel_count: int) -> tuple[Tensor, Tensor]:
        """Return the rows that correspond, as two (batch, rows, values) tensors."""
        levels = _split_levels(rows, self.strides, pixel_count)
        teacher_levels = _split_levels(teacher_rows, self.teacher_strides, pixel_count)
        strides = [stride for stride in levels if stride in teacher_levels]
        rows, teacher_rows = (torch.cat([each[stride] for stride in strides], 2) for each in (levels, teacher_levels))
        if rows.shape[1] != teacher_rows.shape[1]:
            rows = _select_best_anchor(rows, self.class_count)
            teacher_rows = _select_best_anchor(teacher_rows, self.teacher_class_count)
        return rows.flatten(1, 2), teacher_rows.flatten(1, 2)

    def _select_scores(self, rows: Tensor, class_ids: Tensor) -> Tensor:
        objectness = rows[..., 4:5]
        confidences = objectness * rows.index_select(-1, BOX_OUTPUT_COUNT + class_ids)
        return torch.cat([objectness, confidences], -1) if self.compares_objectness else confidences

    def _compute_box_distances(self, rows: Tensor, teacher_rows: Tensor) -> Tensor:
        """Return each pair's L1 distance, relative to the mean side of the two boxes."""
        distances = (rows[..., :2] - teacher_rows[..., :2]).abs().sum(-1)
        if self.compares_shapes:
            shapes = _compute_shapes(rows, self.class_count)
            distances = distances + (shapes - _compute_shapes(teacher_rows, self.teacher_class_count)).abs().sum(-1) / 2
        return distances / ((rows[..., 2:4].detach() + teacher_rows[..., 2:4]).mean(-1) / 2).clamp(min=1)


def _split_levels(rows: Tensor, strides: list[int], pixel_count: int) -> dict[int, Tensor]:
    """Return (batch, boxes, values) `rows` by stride, as (batch, anchor, cell, values)."""
    cell_counts = [pixel_count // stride**2 for stride in strides]
    anchor_count = rows.shape[1] // sum(cell_counts)
    levels = rows.split([anchor_count * count for count in cell_counts], 1)
    return {stride: level.unflatten(1, (anchor_count, -1)) for stride, level in zip(strides, levels, strict=True)}


def _compute_confidence(rows: Tensor, class_count: int) -> Tensor:
    return rows[..., 4] * rows[..., BOX_OUTPUT_COUNT : BOX_OUTPUT_COUNT + class_count].amax(-1)


def _select_best_anchor(rows: Tensor, class_count: int) -> Tensor:
    """Reduce (batch, anchor, cell, values) `rows` to one anchor."""
    indices = _compute_confidence(rows.detach(), class_count).argmax(1, keepdim=True)
    return rows.gather(1, indices[..., None].expand(-1, -1, -1, rows.shape[-1]))


def _compute_shapes(rows: Tensor, class_count: int) -> Tensor:
    """Return the sizes of upright boxes; for rotated ones, values that are equal for all forms of one rectangle.

    Those are the entries of R diag(width, height) R^T, where R is the box's rotation.
    """
    if rows.shape[-1] == BOX_OUTPUT_COUNT + class_count:
        return rows[..., 2:4]
    mean, half_difference = (rows[..., 2] + rows[..., 3]) / 2, (rows[..., 2] - rows[..., 3]) / 2
    cosine, sine = half_difference * (2 * rows[..., -1]).cos(), half_difference * (2 * rows[..., -1]).sin()
    return torch.stack([mean + cosine, mean - cosine, 2 * sine], -1)


def _compute_divergence(probabilities: Tensor, expected: Tensor) -> Tensor:
    """Return the elementwise Kullback-Leibler divergence of two Bernoulli distributions."""
    probabilities, expected = probabilities.clamp(max=1), expected.clamp(max=1)  # rounding may exceed it
    positive = expected * ((expected + EPSILON) / (probabilities + EPSILON)).log()
    return positive + (1 - expected) * ((1 - expected + EPSILON) / (1 - probabilities + EPSILON)).log()
