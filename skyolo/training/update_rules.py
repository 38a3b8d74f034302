"""SGD, Adam and Muon on one flat tensor of weights. Rates are tensors, so that a CUDA graph can replay a step.

torch.optim takes momentum as a Python number, and launches work for each parameter. The tests compare the two.
"""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

ALIGNMENT = 8  # values; the fastest GPU kernels need aligned addresses
ADAM_BETA2, ADAM_EPSILON = 0.999, 1e-8
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
NEWTON_SCHULZ_STEP_COUNT = 5
MIN_GRAM_ASPECT_RATIO = 2  # from this many columns for each row, iterating on the Gram matrix takes fewer FLOPs
ADAM_UPDATE_RMS = 0.2  # the typical root mean square of Adam's update, for a learning rate of 1


class StepSettings(NamedTuple):
    """The values that can change from step to step."""

    learning_rate: Tensor
    momentum: Tensor
    matrix_dtype: torch.dtype = torch.float32
    """The dtype of Muon's matrix products."""


class ParameterGroup(ABC):
    """Parameters that share an update rule and its rates. Each becomes a view of the flat tensor `weights`.

    Attributes:
        state: The rule's own tensors by stored name: each is a scalar, or is laid out like `weights`.
    """

    state_names: tuple[str, ...] = ("momentum_buffer",)

    def __init__(
        self, parameters: Sequence[nn.Parameter], initial_lr: float, weight_decay: float, device: torch.device
    ) -> None:
        self.parameters, self.initial_lr, self.weight_decay = parameters, initial_lr, weight_decay
        self._offsets, length = {}, 0
        for parameter in sorted(parameters, key=_get_matrix_shape):  # so that Muon can view equal shapes as one batch
            self._offsets[parameter] = length
            length += _align_length(parameter.numel())
        self._strides = [torch.empty_like(parameter).stride() for parameter in parameters]
        self.weights = torch.zeros(length, device=device)
        for parameter, view in zip(parameters, self.split_by_parameter(self.weights), strict=True):
            parameter.data = view.copy_(parameter.detach())
        self.state = {name: torch.zeros_like(self.weights) for name in self.state_names}

    def split_by_parameter(self, flat: Tensor) -> list[Tensor]:
        """Return each parameter's view of `flat`, which is laid out like `weights`, in that parameter's strides."""
        return [
            flat[self._offsets[parameter] :].as_strided(parameter.shape, strides)
            for parameter, strides in zip(self.parameters, self._strides, strict=True)
        ]

    @abstractmethod
    def step(self, gradients: Tensor, settings: StepSettings) -> None:
        """Update `weights` and `state` from flat `gradients`, which it may overwrite."""


def _align_length(length: int) -> int:
    return math.ceil(length / ALIGNMENT) * ALIGNMENT


def _get_matrix_shape(parameter: Tensor) -> tuple[int, int]:
    return math.prod(parameter.shape[:1]), math.prod(parameter.shape[1:])


class SGD(ParameterGroup):
    """Stochastic gradient descent with Nesterov momentum."""

    def step(self, gradients: Tensor, settings: StepSettings) -> None:
        gradients.add_(self.weights, alpha=self.weight_decay)
        velocity = self.state["momentum_buffer"].mul_(settings.momentum).add_(gradients)
        self.weights.addcmul_(gradients.addcmul_(velocity, settings.momentum), -settings.learning_rate)


class Adam(ParameterGroup):
    """Adam with the constant first-moment decay `beta1`. With `decouples_decay`, it is AdamW."""

    state_names = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        initial_lr: float,
        weight_decay: float,
        device: torch.device,
        beta1: float,
        decouples_decay: bool,
    ) -> None:
        super().__init__(parameters, initial_lr, weight_decay, device)
        self.beta1, self.decouples_decay = beta1, decouples_decay
        self.state["step"] = torch.zeros((), device=device)

    def step(self, gradients: Tensor, settings: StepSettings) -> None:
        if self.weight_decay and self.decouples_decay:
            self.weights.mul_(1 - settings.learning_rate * self.weight_decay)
        elif self.weight_decay:
            gradients.add_(self.weights, alpha=self.weight_decay)
        mean = self.state["exp_avg"].lerp_(gradients, 1 - self.beta1)
        mean_square = self.state["exp_avg_sq"].lerp_(gradients.square_(), 1 - ADAM_BETA2)
        # Both averages start from zero, so they are divided by 1 - beta ** step_count.
        step_count = self.state["step"].add_(1)
        correction1, correction2 = (-(step_count * math.log(beta)).expm1() for beta in (self.beta1, ADAM_BETA2))
        root_mean_square = (mean_square / correction2).sqrt_().add_(ADAM_EPSILON)
        self.weights.addcmul_(mean / root_mean_square, -settings.learning_rate / correction1)


class Muon(ParameterGroup):
    """Nesterov momentum with each layer's update orthogonalized (Jordan et al. 2024), scaled to match Adam's.

    A parameter is an (output channels, rest) matrix. Channels-last memory only reorders the columns, to which
    orthogonalization is indifferent.
    """

    def step(self, gradients: Tensor, settings: StepSettings) -> None:
        velocity = self.state["momentum_buffer"].lerp_(gradients, 1 - settings.momentum)
        updates = gradients.lerp_(velocity, settings.momentum)
        for matrices in self._split_by_shape(updates):
            orthogonal = orthogonalize_matrices(matrices, settings.matrix_dtype)
            matrices.copy_(orthogonal).mul_(ADAM_UPDATE_RMS * math.sqrt(max(matrices.shape[1:])))
        self.weights.addcmul_(updates.add_(self.weights, alpha=self.weight_decay), -settings.learning_rate)

    def _split_by_shape(self, flat: Tensor) -> list[Tensor]:
        """Return one (count, rows, columns) view of `flat` for each matrix shape."""
        views = []
        for (row_count, column_count), group in itertools.groupby(self._offsets, _get_matrix_shape):
            first, *others = group
            strides = _align_length(row_count * column_count), column_count, 1
            views.append(flat[self._offsets[first] :].as_strided((1 + len(others), row_count, column_count), strides))
        return views


def orthogonalize_matrices(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return the (n, rows, columns) `matrices` with their singular values brought near 1, by Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT, dtype).mT
    x = (matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-7)).to(dtype)
    if _has_full_precision_products(x) and x.shape[2] >= MIN_GRAM_ASPECT_RATIO * x.shape[1]:
        return _compute_orthogonalizer(x @ x.mT) @ x
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEP_COUNT):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.baddbmm(x, polynomial, x, beta=linear)
    return x


def _has_full_precision_products(x: Tensor) -> bool:
    """The caller's process may have allowed TF32 or bf16 for float32 products. A GPU gains little from fewer FLOPs."""
    setting = torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    return x.is_cpu and x.dtype == torch.float32 and setting in ("none", "ieee")


def _compute_orthogonalizer(gram: Tensor) -> Tensor:
    """Return the (n, rows, rows) product of all Newton-Schulz steps on matrices x, given `gram` = x @ x.mT.

    Each step multiplies x by a polynomial of `gram`, so a wide x itself is needed only once. It diverges below fp32.
    """
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    factors: list[Tensor] = []
    for _ in range(NEWTON_SCHULZ_STEP_COUNT):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic))
        factors[-1].diagonal(dim1=1, dim2=2).add_(linear)
    return functools.reduce(torch.bmm, reversed(factors))
