"""Running the functions of a training step as CUDA graphs: one launch instead of thousands."""

import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from skyolo.training.host_state import refuse_host_changes
from utils.core.console import log
from utils.core.cuda_graphs import CaptureError, capture_graph, use_stream
from utils.transforms.upload import copy_tensor, upload_tensors

REPLAYS_GRAPHS_BY_DEFAULT = False
"""While this is false, --compile selects graph replay on a GPU. Once it is true, --compile adds torch.compile."""
MAX_GRAPH_COUNT = 128  # further shapes run eagerly; --multi-scale needs several for each size
MAX_REASON_LENGTH = 200


class GraphRecorder:
    """The stream and the memory pool that all graphs of a run share."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = create_training_stream(device), torch.cuda.graph_pool_handle()

    def run_eagerly(self, function: Callable[[], None]) -> None:
        """Call `function` on the stream that will capture it, so that the libraries allocate their workspaces there."""
        with use_stream(self._stream):
            function()

    def capture_function(self, function: Callable[[], None]) -> Callable[[], None]:
        """Record `function` without running it, and return the function that replays it. May raise CaptureError."""
        self.free_cached_memory()  # the eager call's activations, which the allocator cannot free during a capture
        with _refuse_host_reads():
            graph, _ = capture_graph(function, self._stream, self._pool)
        return graph.replay

    def wait_until_idle(self) -> None:
        torch.cuda.synchronize(self._stream.device)

    def free_cached_memory(self) -> None:
        self.wait_until_idle()
        torch.cuda.empty_cache()


def create_recorder(device: torch.device) -> GraphRecorder | None:
    """Return a recorder for `device`, or None if it has no graphs."""
    return GraphRecorder(device) if device.type == "cuda" else None


def create_training_stream(device: torch.device) -> torch.cuda.Stream:
    """Return a high-priority stream, which the validation that runs meanwhile never shares."""
    return torch.cuda.Stream(device, priority=-1)


@contextmanager
def _refuse_host_reads() -> Iterator[None]:
    """Make PyTorch raise before it waits for the GPU. CUDA would raise too, but only after invalidating the capture."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


class _Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Any]
    """The flattened arguments that it was captured with. It reads their tensors' memory."""


class GraphRunner:
    """Calls functions on `device`; with a `recorder`, by replaying one graph for each function and argument shapes.

    The first call with new shapes runs eagerly, and is then captured. A function returns nothing and keeps none
    of the tensors that it allocates, so the graphs can share their memory and run in any order.

    Args:
        model: The modules that the functions call.

    Attributes:
        before_capture: Must return only when no other thread of this run is waiting for the GPU.
    """

    def __init__(self, device: torch.device, recorder: GraphRecorder | None, model: nn.Module) -> None:
        self.device, self._recorder, self._model = device, recorder, model
        self.before_capture: Callable[[], object] = lambda: None
        self.graphs: dict[Hashable, _Graph] = {}

    @property
    def is_enabled(self) -> bool:
        return self._recorder is not None

    def run_function(self, function: Callable[..., None], *arguments: Any) -> None:
        """Call `function(*arguments)`. They are nested tuples and lists of tensors, on any device, and constants."""
        leaves = tree_leaves(arguments)
        key = function.__name__, *((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf for leaf in leaves)
        if graph := self.graphs.get(key):
            for destination, source in zip(graph.inputs, leaves, strict=True):
                if isinstance(source, Tensor):
                    copy_tensor(destination, source)
            graph.replay()
        else:
            self._run_eagerly(partial(function, *upload_tensors(arguments, self.device)))
            self._capture(key, function, arguments)

    def release_graphs(self) -> None:
        """Free the graphs' memory. Later calls run eagerly."""
        if recorder := self._recorder:
            self._recorder = None
            recorder.wait_until_idle()
            self.graphs.clear()
            recorder.free_cached_memory()

    def _capture(self, key: Hashable, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        if self._recorder is None or len(self.graphs) >= MAX_GRAPH_COUNT:
            return
        self.before_capture()
        inputs = tree_map_only(Tensor, lambda tensor: tensor.to(self.device, copy=True), arguments)
        try:
            with refuse_host_changes(self._model):
                replay = self._recorder.capture_function(partial(function, *inputs))
            self.graphs[key] = _Graph(replay, tree_leaves(inputs))
            return
        except CaptureError as error:
            reason = _describe_capture_error(error)
        self._fall_back(reason)  # outside the handler, whose traceback holds the failed capture's tensors

    def _run_eagerly(self, function: Callable[[], None]) -> None:
        if self._recorder:
            try:
                return self._recorder.run_eagerly(function)
            except torch.OutOfMemoryError:
                if not self.graphs:
                    raise
            self._fall_back("the GPU has no memory for a new batch shape beside them")
        return function()

    def _fall_back(self, reason: str) -> None:
        log.warning(f"Training continues without CUDA graphs, which is slower: {reason}.")
        self.release_graphs()


def _describe_capture_error(error: CaptureError) -> str:
    """Return the reason, after the innermost line outside PyTorch at which it was raised."""
    reason = str(error).rstrip(".")[:MAX_REASON_LENGTH]
    if error.__cause__ is None:
        return reason
    stack = traceback.extract_tb(error.__cause__.__traceback__)
    frames = [frame for frame in stack if not Path(frame.filename).is_relative_to(Path(torch.__file__).parent)]
    return f"{frames[-1].filename}, line {frames[-1].lineno}: {reason}"
