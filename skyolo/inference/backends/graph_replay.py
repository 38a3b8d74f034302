"""Running a checkpoint on an NVIDIA GPU as CUDA graphs, one for each input shape.

A small network's pass is a few hundred short kernels, and Python takes several times as long to launch them as the GPU
takes to run them. A graph launches them all with one call: the conversion from uint8, the network, box decoding, the
thresholds and NMS.
"""

import threading
from collections import OrderedDict
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from models.checkpoints.info import ModelInfo
from models.yolo import DetectionModel
from skyolo.inference.backends import device_nms
from skyolo.inference.backends.pytorch import NetworkBackend
from skyolo.inference.postprocess import PostProcessor
from skyolo.inference.timing import StageTimer
from utils.core.console import log
from utils.core.cuda_graphs import CaptureError, capture_graph, use_stream
from utils.core.runtime import read_switch
from utils.core.types import Array
from utils.structures.instances import Instances

IS_REPLAY_DEFAULT = False
GRAPH_STREAMS = 3  # while one thread's graph runs, another queues its own, and a third converts its results
# The cache's limits. Graphs share their intermediate tensors, and each keeps about 5 bytes for each input pixel.
MAX_GRAPH_COUNT, MAX_CACHED_PIXELS = 128, 512 * 640 * 640
MAX_BATCH_PIXELS = 32 * 640 * 640  # a larger batch hides the launches, and a graph of it would double its memory


def is_replay_enabled() -> bool:
    """Return whether checkpoints run as CUDA graphs. SKYOLO_CUDA_GRAPHS=0 or 1 overrides the default."""
    return read_switch("SKYOLO_CUDA_GRAPHS", IS_REPLAY_DEFAULT)


class _Outputs(NamedTuple):
    """The results of one batch, as `device_nms` describes them."""

    candidates: Tensor
    detections: Tensor
    is_exact: Tensor


class _Graph(NamedTuple):
    """A captured pass, with the tensors that each replay reads and overwrites."""

    graph: torch.cuda.CUDAGraph
    pixels: Tensor
    settings: Tensor
    outputs: _Outputs


class GraphBackend(NetworkBackend):
    """A `NetworkBackend` that replays CUDA graphs, or runs eagerly once a capture has failed. It is thread-safe.

    All graphs share one memory pool, so a replay may overwrite the outputs of any other. Each call therefore queues its
    upload, replay and copies together, under a lock and on one CUDA stream, and waits for them outside the lock.
    """

    def __init__(self, network: DetectionModel, info: ModelInfo, device: torch.device, precision: str = "fp32") -> None:
        super().__init__(network, info, device, precision)
        self.replays_graphs = True
        self._graphs: OrderedDict[torch.Size, _Graph] = OrderedDict()  # the least recently used first
        self._lock = threading.Lock()
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._replay_stream, self._capture_stream = torch.cuda.default_stream(device), torch.cuda.Stream(device)

    @property
    def preferred_stream_count(self) -> int:
        return GRAPH_STREAMS if self.replays_graphs else super().preferred_stream_count

    @torch.inference_mode()
    def detect_objects(
        self, pixels: Array, postprocessor: PostProcessor, stream_count: int = 1, timer: StageTimer | None = None
    ) -> list[Instances]:
        if not self.replays_graphs or postprocessor.multi_label or pixels[..., 0].size > MAX_BATCH_PIXELS:
            return super().detect_objects(pixels, postprocessor, stream_count, timer)
        timer = timer or StageTimer()
        with torch.cuda.stream(self._replay_stream):
            settings = device_nms.upload_settings(postprocessor, len(self.info.names), self.device)
            with timer.measure_stage("network"):
                outputs = self._replay_graph(torch.from_numpy(pixels), settings)
            if outputs is None:
                return super().detect_objects(pixels, postprocessor, stream_count, timer)
            with timer.measure_stage("suppress"):
                if outputs.is_exact and not postprocessor.skips_nms and not postprocessor.max_candidates:
                    return device_nms.convert_to_instances(outputs.detections.numpy())
                thresholds = device_nms.Thresholds.from_tensor(settings)
                return device_nms.select_detections(outputs.candidates, thresholds, postprocessor)

    @torch.inference_mode()
    def run_static_pass(self, pixels: Tensor, settings: Tensor) -> _Outputs:
        """The function that a graph holds. `pixels` are (batch, height, width, channels) uint8, on the device."""
        thresholds = device_nms.Thresholds.from_tensor(settings)
        candidates = device_nms.rank_candidates(self.network.head.decode(self.compute_raw(pixels)), thresholds)
        return _Outputs(candidates, *device_nms.suppress_static(candidates, thresholds))

    def _replay_graph(self, pixels: Tensor, settings: Tensor) -> _Outputs | None:
        """Return the outputs, all but `candidates` on the host; None if the pass cannot be captured."""
        with self._lock:
            graph = self._get_graph(pixels, settings)
            if graph is None:
                return None
            graph.pixels.copy_(pixels, non_blocking=True)
            graph.settings.copy_(settings)
            graph.graph.replay()
            candidates, *small_outputs = graph.outputs
            # A non-blocking copy to the host lands in pinned memory, and is valid once the event has passed.
            downloads = [output.to("cpu", non_blocking=True, copy=True) for output in small_outputs]
            outputs, finished = _Outputs(candidates.clone(), *downloads), self._replay_stream.record_event()
        finished.synchronize()
        return outputs

    def _get_graph(self, pixels: Tensor, settings: Tensor) -> _Graph | None:
        """Return the graph for the shape of `pixels`, capturing it if need be. The caller holds the lock."""
        if pixels.shape not in self._graphs:
            if not self.replays_graphs:  # another thread's capture has just failed
                return None
            try:
                self._graphs[pixels.shape] = self._capture_pass(pixels, settings)
            except CaptureError as error:
                log.warning(f"Inference runs without CUDA graphs, which is slower: {error}")
                self.replays_graphs = False
                return None
            self._evict_graphs()
        self._graphs.move_to_end(pixels.shape)
        return self._graphs[pixels.shape]

    def _capture_pass(self, pixels: Tensor, settings: Tensor) -> _Graph:
        inputs = torch.zeros(pixels.shape, dtype=pixels.dtype, device=self.device), settings.clone()
        run_pass = partial(self.run_static_pass, *inputs)
        with use_stream(self._capture_stream):
            run_pass()  # cuDNN and cuBLAS set up on first use, which cannot be captured
        graph, outputs = capture_graph(run_pass, self._capture_stream, self._memory_pool)
        return _Graph(graph, *inputs, outputs)

    def _evict_graphs(self) -> None:
        """Drop the least recently used graphs until the cache is within its limits. The newest keeps the pool alive."""
        while len(self._graphs) > 1 and (
            len(self._graphs) > MAX_GRAPH_COUNT or sum(shape[:3].numel() for shape in self._graphs) > MAX_CACHED_PIXELS
        ):
            self._graphs.popitem(last=False)
