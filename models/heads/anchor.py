"""Anchor-based detection heads: YOLOv5's, and the decoupled ones of Faster and Lightweight (2023)."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.box_coders import AnchorBoxCoder, make_cell_grid
from models.heads.anchor_fitting import MIN_BEST_POSSIBLE_RECALL, compute_best_possible_recall, fit_anchors
from models.heads.base import BOX_OUTPUT_COUNT, Candidates, Head
from models.layers.conv import Conv
from models.layers.grouped import InterleavedConv2d, LightUnit
from models.losses.anchor_assigner import AnchorAssigner
from models.losses.anchor_loss import AnchorCriterion, compute_gains
from models.losses.config import LossConfig
from models.orientation import ORIENTATION_VALUE_COUNT, UPRIGHT_VALUES, decode_orientation, encode_orientation
from models.registry import register_layer
from utils.core.choices import BoxType
from utils.core.console import log
from utils.core.errors import SkyoloError
from utils.core.types import Array

Anchors = int | list[list[float]]
"""The number of anchors on each level, to be fitted; or each level's width and height pairs, in network pixels."""
MAX_SPARSE_FRACTION = 0.1  # of cells; with more, gathering their 3x3 patches costs more than it saves


class LevelCandidates(NamedTuple):
    """The predictions of one level whose objectness passes a threshold."""

    indices: Tensor
    """(n, 4) image, row, column and anchor."""
    logits: Tensor
    """(n, values), as in the raw output."""


class AnchorHead(Head):
    """Turns feature maps into logits: for each level, (batch, anchor, row, column, x y w h objectness classes...).

    For oriented boxes, three orientation values follow the classes. They come from a predictor of their own,
    `orientation`, so that every other tensor has the shape and the meaning that it has in horizontal weights.
    """

    prior_names = ("anchors",)
    box_coder: AnchorBoxCoder
    anchors: Tensor
    """(level, anchor, 2), in cells of each level."""

    def __init__(self, nc: int, anchors: Anchors, strides: list[int], c_in: list[int], box_type: BoxType) -> None:
        super().__init__(nc, strides, AnchorBoxCoder(), box_type)
        if isinstance(anchors, int):
            in_cells = (2.0 ** torch.linspace(1, 2, anchors)).view(1, -1, 1).repeat(len(strides), 1, 2)
        elif len(anchors) != len(strides):
            raise SkyoloError(f"it has {len(strides)} input levels, but anchors has {len(anchors)} rows.")
        else:
            in_pixels = torch.tensor(anchors, dtype=torch.float32).view(len(strides), -1, 2)
            in_cells = in_pixels / torch.tensor(strides).view(-1, 1, 1)
        self.has_placeholder_priors = isinstance(anchors, int)
        self.anchor_count = in_cells.shape[1]
        self.register_buffer("anchors", in_cells)
        if box_type == "oriented":
            self.orientation = nn.ModuleList(map(self._build_orientation_predictor, c_in))

    def _build_orientation_predictor(self, channels: int) -> nn.Conv2d:
        """Build a 1x1 convolution whose initial output leaves every box horizontal."""
        predictor = nn.Conv2d(channels, self.anchor_count * ORIENTATION_VALUE_COUNT, 1)
        nn.init.zeros_(predictor.weight)
        cast(Tensor, predictor.bias).data.copy_(torch.tensor(UPRIGHT_VALUES).repeat(self.anchor_count))
        return predictor

    @property
    def channel_count(self) -> int:
        return self.anchor_count * super().channel_count

    @abstractmethod
    def compute_logits(self, level: int, features: Tensor) -> Tensor:
        """Return one level's logits, as (batch, row, column, anchor, 5 + classes)."""

    def forward(self, features: list[Tensor]) -> list[Tensor]:
        levels = []
        for level, maps in enumerate(features):
            logits = self.compute_logits(level, maps)
            if self.box_type == "oriented":
                logits = torch.cat([logits, self._split_anchors(self.orientation[level](maps))], 4)
            levels.append(logits.permute(0, 3, 1, 2, 4))
        return levels

    def decode(self, raw: list[Tensor]) -> Tensor:
        levels = []
        for level, logits in enumerate(raw):
            batch_size, _, row_count, column_count, _ = logits.shape
            cells = make_cell_grid(row_count, column_count, logits.device)
            rows = self._decode_upright_rows(logits, cells, self.anchors[level].view(-1, 1, 1, 2), self.strides[level])
            levels.append(rows.reshape(batch_size, -1, rows.shape[-1]))
        return self._orient_rows(torch.cat(levels, 1))

    def _decode_upright_rows(self, logits: Tensor, cells: Tensor, anchors: Tensor, stride: int) -> Tensor:
        """Return the rows for (..., values) `logits`, with which (..., 2) `cells` and `anchors` broadcast.

        An oriented head's rows still hold a horizontal box and orientation values, which `_orient_rows` converts.
        """
        sigmoids, class_end = logits.float().sigmoid(), BOX_OUTPUT_COUNT + self.nc
        boxes = self.box_coder.decode(self.box_coder.compute_values(sigmoids[..., :4], anchors), cells, stride)
        if self.box_type == "horizontal":
            return torch.cat([boxes, sigmoids[..., 4:]], -1)
        return torch.cat([boxes, sigmoids[..., 4:class_end], logits[..., class_end:].float()], -1)

    def _orient_rows(self, rows: Tensor) -> Tensor:
        """Return the result of `_decode_upright_rows` in the format of `decode`."""
        if self.box_type == "horizontal":
            return rows
        class_end = BOX_OUTPUT_COUNT + self.nc
        sizes, angles = decode_orientation(rows[..., :4], rows[..., class_end:])
        return torch.cat([rows[..., :2], sizes, rows[..., 4:class_end], angles[..., None]], -1)

    def build_criterion(self, config: LossConfig, imgsz: int) -> AnchorCriterion:
        assigner = AnchorAssigner(self.anchors, self.strides, config.anchor_t)
        gains = compute_gains(config, len(self.strides), self.nc, imgsz)
        return AnchorCriterion(assigner, self.box_coder, config, gains, self.box_type)

    def select_candidates(self, raw: list[Tensor], confidence: float) -> Candidates:
        min_logit = _compute_logit(confidence)
        return self.decode_candidates([_filter_logits(logits.permute(0, 2, 3, 1, 4), min_logit) for logits in raw])

    def predict_candidates(self, features: list[Tensor], confidence: float) -> Candidates:
        min_logit = _compute_logit(confidence)
        levels = []
        for level, maps in enumerate(features):
            indices, logits = self.predict_level_candidates(level, maps, min_logit)
            if self.box_type == "oriented":
                logits = torch.cat([logits, self._split_anchors(self.orientation[level](maps))[indices.unbind(1)]], 1)
            levels.append(LevelCandidates(indices, logits))
        return self.decode_candidates(levels)

    def predict_level_candidates(self, level: int, features: Tensor, min_logit: float) -> LevelCandidates:
        """Return the predictions of one level whose objectness logit exceeds `min_logit`, without orientation."""
        return _filter_logits(self.compute_logits(level, features), min_logit)

    def decode_candidates(self, levels: list[LevelCandidates]) -> Candidates:
        """Decode only the candidates of each level, which is much faster than `decode`."""
        rows = []
        for (indices, logits), anchors, stride in zip(levels, self.anchors, self.strides, strict=True):
            cells, anchor_indices = indices[:, [2, 1]], indices[:, 3]
            rows.append(self._decode_upright_rows(logits, cells, anchors[anchor_indices], stride))
        return Candidates(torch.cat([level.indices[:, 0] for level in levels]), self._orient_rows(torch.cat(rows)))

    def fit_priors(self, label_sizes: Array, config: LossConfig, rng: np.random.Generator, min_gain: float) -> None:
        if self.box_type == "oriented":  # the anchors describe each rectangle's horizontal box, at any angle
            angles = rng.uniform(0, np.pi, len(label_sizes))
            rectangles = torch.from_numpy(np.column_stack([np.zeros_like(label_sizes), label_sizes, angles]))
            label_sizes = encode_orientation(rectangles)[0][:, 2:].numpy()
        strides = torch.tensor(self.strides).view(-1, 1, 1)
        jittered_sizes = label_sizes * rng.uniform(0.9, 1.1, (len(label_sizes), 1))
        current_anchors = (self.anchors * strides).view(-1, 2).numpy()
        recall = compute_best_possible_recall(jittered_sizes, current_anchors, config.anchor_t)
        if self.has_placeholder_priors or recall <= MIN_BEST_POSSIBLE_RECALL:
            fitted = fit_anchors(label_sizes, len(current_anchors), config.anchor_t, rng)
            fitted_recall = compute_best_possible_recall(jittered_sizes, fitted, config.anchor_t)
            if self.has_placeholder_priors or fitted_recall > recall + min_gain:
                stride_ranks = strides.flatten().argsort().argsort()  # the smallest anchors go to the finest level
                self.anchors.copy_(torch.from_numpy(fitted).view_as(self.anchors)[stride_ranks] / strides)
                self.has_placeholder_priors = False
                rounded = fitted.round().astype(int).tolist()
                log.info(f"Fitted anchors cover {fitted_recall:.1%} of the labels: {rounded}")
                return
        log.info(f"The anchors cover {recall:.1%} of the labels, and are kept.")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if f"{prefix}anchors" in state_dict:
            self.has_placeholder_priors = False

    def _compute_initial_logits(self, stride: int) -> tuple[float, float]:
        """Return the objectness and class logits for eight objects in a 640-pixel image, of any class."""
        return math.log(8 / (640 / stride) ** 2), math.log(0.6 / (self.nc - 0.99999))

    def _split_anchors(self, output: Tensor) -> Tensor:
        """Reshape (batch, anchor x values, row, column) to (batch, row, column, anchor, values)."""
        batch_size, channels, rows, columns = output.shape
        return output.permute(0, 2, 3, 1).reshape(
            batch_size, rows, columns, self.anchor_count, channels // self.anchor_count
        )


def _compute_logit(probability: float) -> float:
    if 0 < probability < 1:
        return math.log(probability / (1 - probability))
    return math.inf if probability >= 1 else -math.inf


def _filter_logits(logits: Tensor, min_logit: float) -> LevelCandidates:
    indices = (logits[..., 4] > min_logit).nonzero()
    return LevelCandidates(indices, logits[indices.unbind(1)])


@register_layer(has_width=False, takes=("strides", "box_type"))
class Detect(AnchorHead):
    """YOLOv5's head: one 1x1 convolution for each level."""

    def __init__(
        self, c_in: list[int], nc: int, anchors: Anchors, *, strides: list[int], box_type: BoxType = "horizontal"
    ) -> None:
        super().__init__(nc, anchors, strides, c_in, box_type)
        self.m = nn.ModuleList()
        for channels, stride in zip(c_in, strides, strict=True):
            predictor = nn.Conv2d(channels, self.anchor_count * (BOX_OUTPUT_COUNT + nc), 1)
            bias = cast(Tensor, predictor.bias).data.view(self.anchor_count, -1)
            objectness_logit, class_logit = self._compute_initial_logits(stride)
            bias[:, 4] += objectness_logit
            bias[:, BOX_OUTPUT_COUNT:] += class_logit
            self.m.append(predictor)

    def compute_logits(self, level: int, features: Tensor) -> Tensor:
        return self._split_anchors(self.m[level](features))

    def find_class_predictors(self) -> dict[nn.Module, int]:
        return dict.fromkeys(self.m, BOX_OUTPUT_COUNT)


@register_layer(has_width=False, takes=("strides", "scale_width", "box_type"))
class ADH(AnchorHead):
    """Asymmetric decoupled head: separate box, objectness and class branches, with a deeper one for objectness."""

    unit: type[Conv] = Conv

    def __init__(
        self,
        c_in: list[int],
        nc: int,
        anchors: Anchors,
        width: int = 512,
        *,
        strides: list[int],
        scale_width: Callable[[int], int],
        box_type: BoxType = "horizontal",
    ) -> None:
        super().__init__(nc, anchors, strides, c_in, box_type)
        widths = [scale_width(width // divisor) for divisor in (1, 2, 4)]
        self.box, self.objectness, self.classes = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for channels, stride in zip(c_in, strides, strict=True):
            objectness_logit, class_logit = self._compute_initial_logits(stride)
            self.box.append(self._build_branch([channels, widths[0]], 4, 0.0))
            self.objectness.append(self._build_branch([channels, *widths], 1, objectness_logit))
            self.classes.append(self._build_branch([channels, widths[0]], nc, class_logit))

    def _build_branch(self, widths: list[int], value_count: int, initial_logit: float) -> nn.Sequential:
        predictor = nn.Conv2d(widths[-1], self.anchor_count * value_count, 1)
        cast(Tensor, predictor.bias).data += initial_logit
        units = [self.unit(c_in, c_out, 3) for c_in, c_out in itertools.pairwise(widths)]
        return nn.Sequential(*units, predictor)

    def find_class_predictors(self) -> dict[nn.Module, int]:
        return {cast(nn.Sequential, branch)[-1]: 0 for branch in self.classes}

    def compute_logits(self, level: int, features: Tensor) -> Tensor:
        return self._join_branches(level, features, self._split_anchors(self.objectness[level](features)))

    def _join_branches(self, level: int, features: Tensor, objectness: Tensor) -> Tensor:
        box, classes = (self._split_anchors(branch[level](features)) for branch in (self.box, self.classes))
        return torch.cat([box, objectness, classes], 4)

    def predict_level_candidates(self, level: int, features: Tensor, min_logit: float) -> LevelCandidates:
        """Run the box and class branches only on the 3x3 patches around the cells whose objectness passes."""
        objectness = self._split_anchors(self.objectness[level](features))
        cell_mask = (objectness > min_logit).any(4).any(3)
        cells = cell_mask.nonzero()
        if len(cells) > MAX_SPARSE_FRACTION * cell_mask.numel():
            return _filter_logits(self._join_branches(level, features, objectness), min_logit)
        if not len(cells):
            return LevelCandidates(cells.new_zeros(0, 4), objectness.new_zeros(0, BOX_OUTPUT_COUNT + self.nc))
        patches = _gather_patches(features, cells)
        box, classes = (self._run_on_patches(branch[level], patches) for branch in (self.box, self.classes))
        indices, logits = _filter_logits(torch.cat([box, objectness[cells.unbind(1)], classes], 2), min_logit)
        cell_indices, anchor_indices = indices[:, 0], indices[:, 1:]
        return LevelCandidates(torch.cat([cells[cell_indices], anchor_indices], 1), logits)

    def _run_on_patches(self, branch: nn.Module, patches: Tensor) -> Tensor:
        """Return the (n, anchor, values) output of a one-unit `branch` at the centers of (n, 3, 3, channels) `patches`.

        It uses matrix products, because a convolution would be planned again for each new n.
        """
        unit, predictor = cast(list[Conv], list(cast(nn.Sequential, branch)))
        conv, count = unit.conv, len(patches)
        groups, group_width = conv.groups, conv.in_channels // conv.groups
        # Subscripts: n is the patch, t the kernel tap, g the group, i and o a group's input and output channel.
        if isinstance(conv, InterleavedConv2d):
            kernels = conv.weight.reshape(-1, groups, group_width, 9)
            hidden = torch.einsum("ntig,ogit->nog", patches.reshape(count, 9, group_width, groups), kernels)
        else:
            kernels = conv.weight.reshape(groups, -1, group_width, 9)
            hidden = torch.einsum("ntgi,goit->ngo", patches.reshape(count, 9, groups, group_width), kernels)
        hidden = hidden.flatten(1) if conv.bias is None else hidden.flatten(1) + conv.bias
        hidden = unit.act(unit.bn(hidden[:, :, None, None]))
        output = F.linear(hidden.flatten(1), cast(Tensor, predictor.weight).flatten(1), cast(Tensor, predictor.bias))
        return output.view(count, self.anchor_count, -1)


def _gather_patches(features: Tensor, cells: Tensor) -> Tensor:
    """Return the zero-padded (n, 3, 3, channels) patches of `features` around (n, image row column) `cells`."""
    padded = F.pad(features.permute(0, 2, 3, 1), (0, 0, 1, 1, 1, 1))
    images, rows, columns = cells[:, :, None, None].unbind(1)
    offsets = torch.arange(3, device=cells.device)
    return padded[images, rows + offsets[:, None], columns + offsets]


@register_layer(has_width=False, takes=("strides", "scale_width", "box_type"))
class LADH(ADH):
    """ADH with grouped convolutions for its 3x3s."""

    unit = LightUnit
