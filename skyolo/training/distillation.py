"""Training with teachers: loss terms that pull a network's features and predictions towards other networks'."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.checkpoints.transfer import ClassMap
from models.heads.base import BOX_OUTPUT_COUNT
from models.losses.base import Criterion
from models.yolo import DetectionModel
from skyolo.training.prediction_loss import EPSILON, PredictionLoss, can_compare_predictions
from skyolo.training.step import NetworkWithLoss
from utils.structures.targets import Targets

VARIANCE_EPSILON = 1e-5
ABSENCE_GAIN = 0.08
MASK_STRIDE = 4  # pixels
RIDGE = 0.01  # of the variance of a standardized channel


@dataclass(frozen=True)
class Teacher:
    """A trained network, and what a student takes from it."""

    name: str
    """Its term is the column train/<name>_loss."""
    network: DetectionModel
    class_map: ClassMap
    """The classes whose predictions are taught, from the student's id to its own. If empty, only features are."""
    feature_gain: float
    prediction_gain: float
    skips_labels: bool = False
    """Whether it teaches nothing inside the labeled boxes, whose classes it does not know."""
    keeps_statistics: bool = False
    """Whether the student's batch norms that start with the teacher's running statistics keep them."""


class DistilledNetwork(NetworkWithLoss):
    """Adds a term for each of `teachers`, which compares the levels whose stride both networks have.

    The inputs of the two heads are compared through an adapter, a 1x1 convolution that is trained with the student.
    Every channel is standardized first, so that its scale does not matter (PKD, Cao et al. 2022).
    """

    def __init__(
        self, network: DetectionModel, criterion: Criterion, precision: torch.dtype, teachers: Sequence[Teacher]
    ) -> None:
        super().__init__(network, criterion, precision)
        self.teachers = teachers
        self.teacher_networks, self.prediction_losses = nn.ModuleDict(), nn.ModuleDict()
        self.fixed_norm_names: list[str] = []
        for teacher in teachers:
            teacher.network.eval().requires_grad_(False).to(memory_format=torch.channels_last)
            self.teacher_networks[teacher.name] = teacher.network
            widths, teacher_widths = _get_level_widths(network), _get_level_widths(teacher.network)
            self.adapters[teacher.name] = nn.ModuleList(
                nn.Conv2d(widths[level], teacher_widths[teacher_level], 1, bias=False)
                for level, teacher_level in self._pair_levels(teacher)
            )
            if teacher.class_map and can_compare_predictions(network, teacher.network):
                self.prediction_losses[teacher.name] = PredictionLoss(network, teacher.network, teacher.class_map)
            if teacher.keeps_statistics:
                self.fixed_norm_names += _list_shared_norms(network, teacher.network)

    @property
    def term_names(self) -> tuple[str, ...]:
        return (*self.criterion.term_names, *(f"{teacher.name}_loss" for teacher in self.teachers))

    def forward(self, images: Tensor, targets: Targets) -> dict[str, Tensor]:
        for name in self.fixed_norm_names:  # here, because training sets the mode of the whole network
            self.network.get_submodule(name).eval()
        with self.autocast(images):
            features = self.network.extract_features(images)
            raw = self.network.head(features)
        terms = self.criterion(raw, targets)
        for teacher in self.teachers:
            terms[f"{teacher.name}_loss"] = self._compute_term(teacher, images, targets, features, raw)
        return terms

    def _compute_term(
        self, teacher: Teacher, images: Tensor, targets: Targets, features: list[Tensor], raw: list[Tensor]
    ) -> Tensor:
        with torch.no_grad(), self.autocast(images):
            teacher_features = teacher.network.extract_features(images)
        errors = []
        for adapter, level, teacher_level in self._list_adapters(teacher):
            with self.autocast(images):
                adapted = adapter(features[level])
            cell_errors = (
                (_standardize_channels(adapted) - _standardize_channels(teacher_features[teacher_level]))
                .square()
                .mean(1)
            )
            if teacher.skips_labels:
                cell_errors = cell_errors * ~mark_labeled_cells(targets, images, self.network.head.strides[level])
            errors.append(cell_errors.mean())
        loss = teacher.feature_gain * torch.stack(errors).mean()
        if not teacher.class_map:  # the features of another task help at first, and then hold the student back
            return loss * (1 - self.progress)
        if teacher.name not in self.prediction_losses:
            return loss
        with torch.no_grad(), self.autocast(images):
            teacher_raw = teacher.network.head(teacher_features)
        rows, teacher_rows = self.network.head.decode(raw), teacher.network.head.decode(teacher_raw)
        mask = ~_mark_labeled_rows(teacher_rows, targets, images) if teacher.skips_labels else None
        pixel_count = images.shape[2] * images.shape[3]
        prediction_loss = self.prediction_losses[teacher.name](rows, teacher_rows, pixel_count, mask)
        if teacher.skips_labels and targets.labeled_classes is not None:
            loss = loss + ABSENCE_GAIN * compute_absence_loss(rows, targets, images)
        return loss + teacher.prediction_gain * prediction_loss

    def _list_adapters(self, teacher: Teacher) -> list[tuple[nn.Module, int, int]]:
        """Return each adapter, with the indices of the student's level and of the teacher's that it connects."""
        adapters = self.adapters[teacher.name].children()
        return [(adapter, *levels) for adapter, levels in zip(adapters, self._pair_levels(teacher), strict=True)]

    def _pair_levels(self, teacher: Teacher) -> list[tuple[int, int]]:
        strides, teacher_strides = self.network.head.strides, teacher.network.head.strides
        return [(i, teacher_strides.index(stride)) for i, stride in enumerate(strides) if stride in teacher_strides]

    @torch.no_grad()
    def fit_adapters(self, batches: Iterable[Tensor]) -> None:
        """Set each adapter by least squares on `batches` of images. A random one would damage trained features."""
        student = copy.deepcopy(self.network)  # its running statistics must not change
        for name in self.fixed_norm_names:
            student.get_submodule(name).eval()
        # For each adapter, the sum of X^T [X Y], where X and Y are its centered inputs and its targets by pixel.
        moments: dict[nn.Module, Tensor] = {}
        for images in batches:
            features = student.extract_features(images)
            for teacher in self.teachers:
                teacher_features = teacher.network.extract_features(images)
                for adapter, level, teacher_level in self._list_adapters(teacher):
                    inputs = features[level] - features[level].mean((0, 2, 3), keepdim=True)
                    values = torch.cat([inputs, _standardize_channels(teacher_features[teacher_level])], 1)
                    values = values.transpose(0, 1).flatten(1)
                    moments[adapter] = moments.get(adapter, 0) + values[: inputs.shape[1]] @ values.T
        for adapter, moment in moments.items():
            gram, products = moment.cpu().double().tensor_split([len(moment)], 1)
            ridge = (RIDGE * gram.diagonal().mean() + VARIANCE_EPSILON) * torch.eye(len(gram))
            weight = adapter.get_parameter("weight")
            weight.copy_(torch.linalg.solve(gram + ridge, products).T.reshape(weight.shape))


def compute_absence_loss(rows: Tensor, targets: Targets, images: Tensor) -> Tensor:
    """Return the cross-entropy of the labeled classes being absent outside the labels, weighted by objectness.

    A criterion trains class outputs only on labeled objects. If those are all of one class, that class's probability
    would rise everywhere, and replace the kept classes on their own objects.
    """
    labeled_classes = cast(Tensor, targets.labeled_classes)[:, None]
    probabilities = rows[..., BOX_OUTPUT_COUNT : BOX_OUTPUT_COUNT + labeled_classes.shape[-1]]
    entropies = -((1 - probabilities).clamp(min=0) + EPSILON).log() * labeled_classes
    weights = rows[..., 4].detach() * ~_mark_labeled_rows(rows.detach(), targets, images)
    return (weights * entropies.sum(-1)).sum() / weights.sum().clamp(min=EPSILON)


def mark_labeled_cells(targets: Targets, images: Tensor, stride: int) -> Tensor:
    """Return a (batch, rows, columns) mask of the cells of `stride` pixels that touch the bounding box of a label."""
    centers, sizes = targets.boxes[..., :2], targets.boxes[..., 2:4]
    if targets.boxes.shape[-1] > 4:
        angles = targets.boxes[..., 4:]
        sizes = sizes * angles.cos().abs() + sizes.flip(-1) * angles.sin().abs()
    spans = []  # for x, then y: (batch, label, cell)
    for axis, length in enumerate((images.shape[3], images.shape[2])):
        cell_centers = (torch.arange(length // stride, device=images.device) + 0.5) * stride
        distances = (cell_centers - centers[..., axis, None]).abs()
        spans.append(((2 * distances < sizes[..., axis, None] + stride) & targets.mask[..., None]).float())
    return spans[1].mT @ spans[0] > 0


def _mark_labeled_rows(rows: Tensor, targets: Targets, images: Tensor) -> Tensor:
    """Return a (batch, boxes) mask of the decoded `rows` whose center is on a label."""
    mask = mark_labeled_cells(targets, images, MASK_STRIDE)
    columns, cell_rows = (rows[..., :2] / MASK_STRIDE).long().unbind(-1)
    indices = cell_rows.clamp(0, mask.shape[1] - 1) * mask.shape[2] + columns.clamp(0, mask.shape[2] - 1)
    return mask.flatten(1).gather(1, indices)


def _get_level_widths(network: DetectionModel) -> list[int]:
    return [network.shapes[row][1] for row in network.list_inputs(len(network.model) - 1)]


def _list_shared_norms(network: DetectionModel, teacher: DetectionModel) -> list[str]:
    """Return the names of `network`'s batch norms whose running means are equal to those of one of `teacher`."""

    def list_means(model: DetectionModel) -> dict[str, tuple[float, ...]]:
        buffers = model.named_buffers()
        return {name: tuple(buffer.tolist()) for name, buffer in buffers if name.endswith(".running_mean")}

    teacher_means = set(list_means(teacher).values())
    return [name.removesuffix(".running_mean") for name, means in list_means(network).items() if means in teacher_means]


def _standardize_channels(features: Tensor) -> Tensor:
    """Return (batch, channels, height, width) `features` in float32, with each channel at mean 0 and variance 1."""
    return F.batch_norm(features.float(), None, None, training=True, eps=VARIANCE_EPSILON)
