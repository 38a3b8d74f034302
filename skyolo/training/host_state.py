"""Detecting a layer whose Python code has effects that a CUDA graph would not repeat."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from utils.core.cuda_graphs import CaptureError


@contextmanager
def refuse_host_changes(model: nn.Module) -> Iterator[None]:
    """Raise CaptureError if the block draws a random number on the host, or assigns a number or buffer of `model`.

    Replays would silently repeat the first outcome. The assignments are undone, since the captured step has not run.
    """
    random_state, assignments = _read_random_state(), list(_list_assignments(model))
    try:
        yield
    finally:
        changes = [change for change in assignments if _has_changed(*change[1:])]
        for _, namespace, name, value in changes:
            namespace[name] = value
    if changes:
        module, _, name, _ = changes[0]
        raise CaptureError(f"{type(module).__name__} assigns its attribute {name} in each step")
    if _read_random_state() != random_state:
        raise CaptureError("a layer draws random numbers on the host, not with torch.rand on the GPU")


def _read_random_state() -> tuple[object, ...]:
    _, numpy_words, numpy_position, *_ = np.random.get_state()  # noqa: NPY002
    return random.getstate(), np.asarray(numpy_words).tobytes(), numpy_position, torch.get_rng_state().tolist()


def _list_assignments(model: nn.Module) -> Iterator[tuple[nn.Module, dict[str, Any], str, Any]]:
    """Yield the module, the dictionary, the name and the value of each number and buffer in `model`."""
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, int | float):
                yield module, vars(module), name, value
        for name, buffer in module._buffers.items():
            yield module, module._buffers, name, buffer


def _has_changed(namespace: dict[str, Any], name: str, value: Any) -> bool:
    current = namespace.get(name)
    return current is not value and not (isinstance(current, int | float) and current == value)
