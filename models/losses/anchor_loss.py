"""YOLOv5's loss, with static shapes and no host reads, so that a training step compiles as one graph."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from models.box_coders import AnchorBoxCoder
from models.losses.anchor_assigner import AnchorAssigner, AnchorAssignment
from models.losses.base import Criterion
from models.losses.box_losses import BOX_LOSSES
from models.losses.config import LossConfig
from models.losses.oriented import compare_rectangles
from models.orientation import ORIENTATION_VALUE_COUNT
from utils.core.choices import BoxType
from utils.structures.targets import Targets

FOCAL_ALPHA = 0.25
SATURATED_LOGIT = 5.0
MIN_MATCH_QUALITY = 0.05  # so that a label that no prediction overlaps yet still has a gradient


class Gains(NamedTuple):
    """The factor of each loss term."""

    box: float
    objectness: float
    classes: float


def compute_gains(config: LossConfig, level_count: int, class_count: int, imgsz: int) -> Gains:
    """Scale `config`'s gains, which are for three levels, 80 classes and 640 pixels."""
    return Gains(
        box=config.box * 3 / level_count,
        objectness=config.obj * (imgsz / 640) ** 2 * 3 / level_count,
        classes=config.cls * class_count / 80 * 3 / level_count,
    )


class _LevelLosses(NamedTuple):
    """One level's results. All but the last are (label, candidate), where a candidate is a cell and an anchor."""

    box_scores: Tensor
    angle_losses: Tensor
    class_losses: Tensor
    mask: Tensor
    objectness_loss: Tensor


class AnchorCriterion(Criterion):
    """The box, objectness and class terms of an `AnchorHead`'s logits, and for oriented boxes an angle term."""

    def __init__(
        self,
        assigner: AnchorAssigner,
        box_coder: AnchorBoxCoder,
        config: LossConfig,
        gains: Gains,
        box_type: BoxType = "horizontal",
    ) -> None:
        super().__init__()
        self.term_names = ("box_loss", "obj_loss", "cls_loss") + ("angle_loss",) * (box_type == "oriented")
        self.class_end = -ORIENTATION_VALUE_COUNT if box_type == "oriented" else None  # orientation values follow
        self.assigner, self.box_coder, self.gains = assigner, box_coder, gains
        self.score_boxes = BOX_LOSSES[config.box_loss]
        self.focal_gamma, self.smoothing, self.match_focus = config.fl_gamma, config.label_smoothing, config.match_focus
        self.objectness_positive_weight, self.class_positive_weight = config.obj_pw, config.cls_pw
        level_count = len(assigner.strides)
        self.level_weights = [4.0, 1.0, 0.4] if level_count == 3 else [4.0, 1.0, 0.25, 0.06] + [0.02] * level_count

    def forward(self, raw: list[Tensor], targets: Targets) -> dict[str, Tensor]:
        assignment = self.assigner.assign_targets(raw, targets)
        levels = [
            self._compute_level_losses(level, logits, assignment, targets.labeled_classes)
            for level, logits in enumerate(raw)
        ]
        box_scores, angle_losses, class_losses, mask, objectness_losses = (
            torch.stack(field, -1) for field in zip(*levels, strict=True)
        )
        weights = self._compute_match_weights(box_scores.detach(), mask)
        terms = {
            "box_loss": (weights * (1 - box_scores)).sum() * self.gains.box,
            "obj_loss": objectness_losses.sum() * self.gains.objectness,
            "cls_loss": (weights * class_losses).sum() * self.gains.classes,
            "angle_loss": (weights * angle_losses).sum() * self.gains.box,
        }
        return {name: terms[name] for name in self.term_names}

    def _compute_level_losses(
        self, level: int, logits: Tensor, assignment: AnchorAssignment, labeled_classes: Tensor | None
    ) -> _LevelLosses:
        labels, matches = assignment.labels, assignment.levels[level]
        predictions = logits.permute(0, 2, 3, 1, 4).flatten(0, 3)  # no copy, in channels-last memory
        indices = matches.prediction_indices.flatten()
        matched_logits = predictions.index_select(0, indices).float().unflatten(0, matches.mask.shape)

        predicted = self.box_coder.compute_values(matched_logits[..., :4].sigmoid(), self.assigner.anchors[level])
        # Padding gets a size, so that no box loss has to guard against 0 / 0.
        centers, sizes = labels.boxes[:, :2], labels.boxes[:, 2:4]
        boxes = torch.cat([centers, torch.where(sizes > 0, sizes, 1)], 1)
        expected = self.box_coder.encode(boxes[:, None], matches.cells, self.assigner.strides[level])[:, :, None]
        if self.class_end is None:
            box_scores = self.score_boxes(predicted, expected.expand_as(predicted))
            angle_losses = torch.zeros_like(box_scores)
        else:
            expected = torch.cat([expected, labels.boxes[:, None, None, 4:].expand_as(expected[..., :1])], 3)
            orientations = matched_logits[..., self.class_end :]
            box_scores, angle_losses = compare_rectangles(self.score_boxes, predicted, orientations, expected)
        box_scores = torch.where(matches.mask, box_scores, 0)

        # A prediction's objectness target is its best box score over the labels that it matches.
        objectness, qualities = predictions[:, 4].float(), box_scores.detach().clamp(min=0).flatten()
        objectness_targets = torch.zeros_like(objectness).scatter_reduce(0, indices, qualities, "amax")
        entropies = self._compute_cross_entropy(objectness, objectness_targets, self.objectness_positive_weight)
        if labeled_classes is not None:
            # Objectness is shared by all classes. An unmatched prediction whose best class is not labeled in its image
            # may be a real object, so it does not learn to be background.
            best_classes = predictions[:, 5 : self.class_end].argmax(1).view(len(logits), -1)
            entropies = entropies * (labeled_classes.gather(1, best_classes).flatten() | (objectness_targets > 0))
        class_losses = self._compute_class_losses(matched_logits[..., 5 : self.class_end], labels.class_ids)
        return _LevelLosses(
            box_scores=box_scores.flatten(1),
            angle_losses=angle_losses.flatten(1),
            class_losses=class_losses.flatten(1),
            mask=matches.mask.flatten(1),
            objectness_loss=entropies.mean() * self.level_weights[level],
        )

    def _compute_match_weights(self, box_scores: Tensor, mask: Tensor) -> Tensor:
        """Return each (label, candidate, level)'s weight in the box and class terms. They sum to the level count."""
        if not self.match_focus:
            return mask / mask.sum((0, 1), keepdim=True).clamp(min=1)
        qualities = box_scores.clamp(min=0) + MIN_MATCH_QUALITY
        weights = mask * (qualities / qualities.amax((1, 2), keepdim=True)) ** self.match_focus
        return weights * mask.shape[2] / weights.sum().clamp(min=1)

    def _compute_class_losses(self, logits: Tensor, class_ids: Tensor) -> Tensor:
        """Return the (label, cell, anchor) mean loss over the last axis of `logits`, the classes."""
        if logits.shape[-1] == 1:
            # A new head's only class output is saturated, and has no loss, as in YOLOv5. One that was transferred
            # from several classes still scales the confidence, so it must be trained.
            return torch.where(logits < SATURATED_LOGIT, F.softplus(-logits), 0)[..., 0]
        one_hot = class_ids[:, None, None, None] == torch.arange(logits.shape[-1], device=logits.device)
        smoothed = one_hot * (1 - self.smoothing) + self.smoothing / 2
        return self._compute_cross_entropy(logits, smoothed.expand_as(logits), self.class_positive_weight).mean(-1)

    def _compute_cross_entropy(self, logits: Tensor, expected: Tensor, positive_weight: float) -> Tensor:
        """Return the elementwise binary cross-entropy, in its focal form if `fl_gamma` is positive."""
        weight = None if positive_weight == 1 else logits.new_full((), positive_weight)
        entropies = F.binary_cross_entropy_with_logits(logits, expected, reduction="none", pos_weight=weight)
        if self.focal_gamma <= 0:
            return entropies
        probabilities = logits.sigmoid()
        errors = (expected * (1 - probabilities) + (1 - expected) * probabilities).clamp(min=1e-12)
        alphas = expected * FOCAL_ALPHA + (1 - expected) * (1 - FOCAL_ALPHA)
        return entropies * alphas * errors**self.focal_gamma
