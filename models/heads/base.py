"""The interface between a detection head and the rest of skyolo."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from models.box_coders import BoxCoder
from models.losses.base import Criterion
from models.losses.config import LossConfig
from utils.core.choices import BoxType
from utils.core.types import Array

BOX_OUTPUT_COUNT = 5  # x, y, width, height and objectness, which precede the classes in a decoded row


class Candidates(NamedTuple):
    """The predictions of a batch that pass a confidence threshold."""

    image_indices: Tensor
    """(n,) each one's image in the batch."""
    rows: Tensor
    """(n, values), as `Head.decode` gives them."""


class Head(nn.Module, ABC):
    """A model's last layer. A subclass implements `forward`, `decode` and `build_criterion`; the rest has defaults.

    Args:
        nc: The number of classes.
        strides: The cell size of each input level, in network pixels.
        box_coder: The format of the head's box outputs, which `decode` and the criterion share.
        box_type: The shape that it predicts. To predict oriented boxes, a head is registered to take `box_type`.
    """

    prior_names: tuple[str, ...] = ()
    """The buffers, such as anchors, that `fit_priors` derives from the labels."""
    has_placeholder_priors = False
    """Whether those buffers must be fitted or loaded before the head is of any use."""

    def __init__(self, nc: int, strides: list[int], box_coder: BoxCoder, box_type: BoxType = "horizontal") -> None:
        super().__init__()
        self.nc, self.strides, self.box_coder = nc, strides, box_coder
        self.box_type = box_type

    @abstractmethod
    def forward(self, features: list[Tensor]) -> list[Tensor]:
        """Map each level's (batch, channels, rows, columns) `features` to the raw output: tensors of any shape."""

    @abstractmethod
    def decode(self, raw: list[Tensor]) -> Tensor:
        """Return YOLOv5's float32 output, (batch, boxes, 5 + classes).

        A row is the center and size in network pixels, the objectness, and the class probabilities. A detection's
        confidence is its objectness times its class probability, so a head without objectness gives 1.
        An oriented head's row has one more value at its end: the angle in radians, as `RotatedBoxes` has it.
        """

    @abstractmethod
    def build_criterion(self, config: LossConfig, imgsz: int) -> Criterion:
        """Return the loss, with its assigner, for training at `imgsz` pixels."""

    @property
    def channel_count(self) -> int:
        """The number of decoded values for each cell, which `skyolo info` shows."""
        return BOX_OUTPUT_COUNT + self.nc + (self.box_type == "oriented")

    def select_candidates(self, raw: list[Tensor], confidence: float) -> Candidates:
        """Return at least the rows of `decode(raw)` that have a detection above `confidence` (0-1)."""
        rows = self.decode(raw)
        best_scores = rows[..., 4] * rows[..., BOX_OUTPUT_COUNT : BOX_OUTPUT_COUNT + self.nc].amax(2)
        image_indices, box_indices = (best_scores > confidence).nonzero(as_tuple=True)
        return Candidates(image_indices, rows[image_indices, box_indices])

    def predict_candidates(self, features: list[Tensor], confidence: float) -> Candidates:
        """Return `select_candidates` of the head's output. A head may override this to skip rejected cells."""
        return self.select_candidates(self(features), confidence)

    def find_predictors(self) -> set[nn.Module]:
        """Return the convolutions that give the outputs, which Muon does not train: by default, those with a bias."""
        return {module for module in self.modules() if isinstance(module, nn.Conv2d) and module.bias is not None}

    def find_class_predictors(self) -> dict[nn.Module, int]:
        """Return each layer that gives class outputs, with the number of other outputs that precede the classes.

        Its outputs may be several such groups, one for each anchor. With this, training matches the classes of the
        initial weights by name. By default, class outputs are reused only for an identical class list.
        """
        return {}

    def fit_priors(self, label_sizes: Array, config: LossConfig, rng: np.random.Generator, min_gain: float) -> None:
        """Adapt `prior_names` to the (n, 2) `label_sizes` in network pixels, before training. By default, do nothing.

        New priors invalidate trained box outputs, so they must cover a fraction `min_gain` more of the labels.
        """
