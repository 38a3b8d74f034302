"""Copying host tensors to a device."""

from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Values = TypeVar("Values")


def copy_tensor(destination: Tensor, source: Tensor) -> Tensor:
    """Copy `source` into `destination` and return it, without waiting for the device where that is safe.

    PyTorch keeps pinned memory until CUDA has read it. MPS would read a freed source, so that copy has to wait.
    """
    if destination.is_cuda and source.is_cpu:
        return destination.copy_(source.pin_memory(), non_blocking=True)
    return destination.copy_(source)


def upload_tensors(values: Values, device: torch.device) -> Values:
    """Return `values`, which may be nested tuples and lists, with each tensor on `device`."""

    def upload_tensor(tensor: Tensor) -> Tensor:
        return tensor if tensor.device == device else copy_tensor(torch.empty_like(tensor, device=device), tensor)

    return tree_map_only(Tensor, upload_tensor, values)
