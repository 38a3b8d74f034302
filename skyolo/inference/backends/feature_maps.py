"""Reusing the memory of feature maps from one CPU pass to the next, with the caller's allocator left as it is.

glibc returns a pass's freed feature maps to the system, so the next pass faults thousands of pages in again. PyTorch's
convolutions cannot write into a given buffer. Instead, each layer's output is kept until that layer runs again, and is
freed just before the allocation of the same size that then takes its memory.
"""

import threading
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

MAX_KEPT_BYTES = 128 << 20  # for each thread


class FeatureMapKeeper(threading.local):
    """Holds the last output of some layers, separately for each thread."""

    def __init__(self) -> None:
        self._outputs: dict[int, Tensor] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # a copy of the network starts with no outputs

    def register_hooks(self, layers: Iterable[nn.Module]) -> None:
        for layer in layers:
            layer.register_forward_pre_hook(self._release_output)
            layer.register_forward_hook(self._keep_output)

    def _release_output(self, layer: nn.Module, inputs: Any) -> None:
        self._outputs.pop(id(layer), None)

    def _keep_output(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(output, Tensor) and sum(x.nbytes for x in (output, *self._outputs.values())) <= MAX_KEPT_BYTES:
            self._outputs[id(layer)] = output
