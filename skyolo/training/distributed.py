"""This process's rank among those that torchrun started. With one process, no method communicates."""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from utils.core.console import log
from utils.core.devices import select_device
from utils.core.errors import SkyoloError, get_first_line

Value = TypeVar("Value")

COLLECTIVE_TIMEOUT = timedelta(hours=3)  # the other ranks wait while rank 0 fills a cache


@dataclass(frozen=True)
class DistributedContext:
    """This process's device and rank, and the collective operations, which every rank must call in the same order."""

    device: torch.device
    rank: int = 0
    world_size: int = 1
    """The number of processes, on all machines."""
    group: Any = None
    """The process group of the collective operations; None is the default one."""

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, which alone writes files."""
        return self.rank == 0

    def all_gather_object(self, value: Value) -> list[Value]:
        """Return every rank's `value`, in rank order, on every rank."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def broadcast_object(self, compute_value: Callable[[], Value]) -> Value:
        """Call `compute_value` on rank 0 alone and return its result on every rank. If it raises, every rank raises."""
        if self.world_size == 1:
            return compute_value()
        value, failure = None, None
        if self.is_main_process:
            try:
                value = compute_value()
            except Exception as error:  # the other ranks are waiting for the broadcast
                failure = error
        payload: list[Any] = [value, _describe_failure(failure) if failure else None]
        dist.broadcast_object_list(payload, 0, self.group)
        if failure:
            raise failure
        if payload[1] is not None:
            raise SkyoloError(payload[1])
        return payload[0]

    def all_reduce(self, tensor: Tensor) -> None:
        """Overwrite `tensor` in place with its sum over the ranks."""
        if self.world_size > 1:
            dist.all_reduce(tensor, group=self.group)

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` in place with rank 0's."""
        if self.world_size == 1:
            return
        for tensor in tensors:
            dist.broadcast(tensor, 0, self.group)

    @contextmanager
    def open_host_group(self) -> Iterator["DistributedContext"]:
        """Yield a context for a second thread. Its operations use no GPU, and need no order with this context's."""
        if self.world_size == 1:
            yield self
            return
        group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
        try:
            yield replace(self, group=group)
        finally:
            dist.destroy_process_group(group)


def _describe_failure(error: Exception) -> str:
    """The message for the other ranks. It is sent as text, because not every exception can be pickled."""
    if isinstance(error, SkyoloError | OSError):
        return str(error)
    return f"Rank 0 failed with {type(error).__name__}: {get_first_line(error)}"


@contextmanager
def initialize_distributed(device_name: str, local_rank: int) -> Iterator[DistributedContext]:
    """Select this process's device and join torchrun's process group. All process state is restored on exit."""
    if _read_launcher_variable("WORLD_SIZE", 1) == 1:
        device = select_device(device_name)
        with use_device(device):
            yield DistributedContext(device)
        return
    device = select_device(
        device_name,
        _read_launcher_variable("LOCAL_RANK", max(local_rank, 0)),
        _read_launcher_variable("LOCAL_WORLD_SIZE", 1),
    )
    with use_device(device), _join_process_group(device):
        previous_level = log.level
        try:
            if dist.get_rank():
                log.setLevel(logging.ERROR)  # rank 0 reports for all
            yield DistributedContext(device, dist.get_rank(), dist.get_world_size())
        finally:
            log.setLevel(previous_level)


def _read_launcher_variable(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal():
        raise SkyoloError(f"The environment variable {name} must be a non-negative integer, got {text!r}.")
    return int(text)


def use_device(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` the calling thread's current GPU, if it is one."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@contextmanager
def _join_process_group(device: torch.device) -> Iterator[None]:
    if not dist.is_available() or device.type == "mps":
        raise SkyoloError(f"This PyTorch build cannot train on {device} in several processes. Run without torchrun.")
    if dist.is_initialized():  # the caller created the group, so the caller destroys it
        yield
        return
    # PyTorch's Windows builds have no NCCL. Gloo also takes CUDA tensors.
    backend = "nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    previous_hook = sys.excepthook  # init_process_group replaces it
    try:
        dist.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT)
    except (ValueError, RuntimeError) as error:
        raise SkyoloError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but the processes cannot connect: {get_first_line(error)}. "
            "Start them with torchrun, or unset WORLD_SIZE."
        ) from error
    try:
        yield
    finally:
        sys.excepthook = previous_hook
        dist.destroy_process_group()
