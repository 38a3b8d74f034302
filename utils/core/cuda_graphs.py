"""Capturing a function's GPU work as a CUDA graph, which one launch then replays."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch

from utils.core.errors import get_first_line

Output = TypeVar("Output")

_CAPTURE_LOCK = threading.Lock()  # PyTorch allows one capture at a time in a process
_INVALIDATED_GRAPHS: list[torch.cuda.CUDAGraph] = []  # never freed: PyTorch's allocators keep pointers to them


class CaptureError(Exception):
    """A function cannot be captured. The message is the reason, in one line."""


@contextmanager
def use_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Run the block's GPU work on `stream`: after the current stream's earlier work, and before its later work."""
    outer_stream = torch.cuda.current_stream(stream.device)
    stream.wait_stream(outer_stream)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        outer_stream.wait_stream(stream)


def capture_graph(
    function: Callable[[], Output], stream: torch.cuda.Stream, pool: Any
) -> tuple[torch.cuda.CUDAGraph, Output]:
    """Record the GPU work of `function` without running it. Each replay overwrites the tensors of its result.

    Args:
        function: It must have run once on `stream`, so that the libraries have allocated their workspaces.
        stream: Any stream but the default one.
        pool: From `torch.cuda.graph_pool_handle`. Graphs that share it must not run at the same time.

    Raises:
        CaptureError: The GPU is still usable afterwards, but `pool` is not.
    """
    graph = torch.cuda.CUDAGraph()
    with _CAPTURE_LOCK, _pause_garbage_collection(), use_stream(stream):
        try:
            _begin_capture(graph, pool)
            output = function()
            graph.capture_end()
        except BaseException as error:
            _abort_capture(graph, stream, pool)
            if not isinstance(error, Exception):
                raise
            raise CaptureError(get_first_line(error)) from error
    return graph, output


def _begin_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    # The first capture allocates the random generator's tensors, which a later one outside inference mode must change.
    with torch.inference_mode(False):
        graph.capture_begin(pool, capture_error_mode="thread_local")  # other threads may go on using the GPU


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """A collection that destroys an old graph would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _abort_capture(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream, pool: Any) -> None:
    """End a failed capture on the current `stream`, and finish the cleanup that PyTorch skips if CUDA rejects it."""
    with warnings.catch_warnings(action="ignore"), suppress(RuntimeError):  # it warns of an empty graph
        graph.capture_end()
        return
    _INVALIDATED_GRAPHS.append(graph)
    with suppress(RuntimeError):  # raised if this version of PyTorch has already done it
        torch._C._cuda_endAllocateToPool(stream.device.index, pool)
        torch._C._cuda_releasePool(stream.device.index, pool)
    # The random generator stays in capture mode until a capture succeeds.
    recovery_graph = torch.cuda.CUDAGraph()
    _begin_capture(recovery_graph, None)
    torch.zeros(1, device=stream.device)
    recovery_graph.capture_end()
