"""The interfaces through which a head is trained."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn

from utils.structures.targets import Targets


class Assigner(nn.Module, ABC):
    """Decides which predictions learn which labels. It is a module, so that its buffers follow its criterion."""

    @abstractmethod
    def assign_targets(self, raw: list[Tensor], targets: Targets) -> Any:
        """Match the head's output `raw` to `targets`. Only the head's criterion reads the result."""


class Criterion(nn.Module, ABC):
    """A head's loss. Training minimizes the sum of its terms, and reports each under its name.

    --compile can trace it as one graph only if its shapes do not depend on values and it reads none on the host.
    """

    term_names: tuple[str, ...]
    """The keys of `forward`'s result, in the order of results.csv's columns."""

    @abstractmethod
    def forward(self, raw: list[Tensor], targets: Targets) -> dict[str, Tensor]:
        """Return each weighted term as a scalar that does not grow with the batch size.

        `raw` is the head's output, which is in half precision on a GPU.
        """
