"""Running checkpoints in PyTorch."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from models.checkpoints.checkpoint import load_checkpoint
from models.checkpoints.info import ModelInfo
from models.checkpoints.releases import find_weights
from models.cpu_kernels import use_cpu_kernels
from models.fuse import cast_parameters, fuse_model
from models.heads.base import Candidates
from models.plugins import find_plugin_modules
from models.yolo import DetectionModel
from skyolo.inference.backends import device_nms
from skyolo.inference.backends.base import Backend, count_threads_per_stream
from skyolo.inference.backends.feature_maps import FeatureMapKeeper
from skyolo.inference.postprocess import PostProcessor
from skyolo.inference.timing import StageTimer
from utils.core.devices import select_device
from utils.core.errors import SkyoloError
from utils.core.precision import DTYPES, resolve_precision
from utils.core.runtime import does_allocator_release_memory
from utils.core.types import Array
from utils.structures.instances import Instances

_THREAD_COUNT_LOCK = threading.Lock()


class TorchThreads(Backend):
    """A backend that divides PyTorch's threads among its streams."""

    def limit_threads(self, stream_count: int) -> None:
        """With several `streams`, the calling thread is one of the pipeline's own."""
        if stream_count > 1:
            _set_local_thread_count(count_threads_per_stream(stream_count))


def _set_local_thread_count(count: int) -> None:
    """Set PyTorch's thread count for the calling thread only.

    `torch.set_num_threads` also sets the count that new threads start with, so a temporary thread restores that.
    """
    with _THREAD_COUNT_LOCK:
        if torch.get_num_threads() != count:
            with ThreadPoolExecutor(1) as executor:
                default_count = executor.submit(torch.get_num_threads).result()
                torch.set_num_threads(count)
                executor.submit(torch.set_num_threads, default_count).result()


class NetworkBackend(TorchThreads):
    """Runs a fused copy of `network` on `device`. `precision` is a value of --precision.

    Box decoding is always in fp32. On an NVIDIA GPU, the thresholds and NMS run there too.
    """

    def __init__(self, network: DetectionModel, info: ModelInfo, device: torch.device, precision: str = "fp32") -> None:
        self.info, self.device, self.on_cpu = info, device, device.type == "cpu"
        self.suppresses_on_device = self._is_cuda = device.type == "cuda"
        self.precision = resolve_precision(precision, device, is_training=False)
        self.dtype = DTYPES[self.precision]
        self.network = fuse_model(network).to(device).to(memory_format=torch.channels_last)
        cast_parameters(self.network, self.dtype)
        # A plugin layer may create fp32 tensors, which its 16-bit convolutions would refuse.
        self._needs_autocast = self.dtype != torch.float32 and any(find_plugin_modules(self.network.model))
        if self.on_cpu:
            use_cpu_kernels(self.network, self.dtype)
        if self.on_cpu and does_allocator_release_memory():
            FeatureMapKeeper().register_hooks(list(self.network.model)[:-1])

    @property
    def preferred_stream_count(self) -> int:
        # Launching kernels holds the GIL, and each new thread would plan every cuDNN convolution again.
        return super().preferred_stream_count if self.on_cpu else 1

    def stack_images(self, images: Sequence[Array]) -> Array:
        if not self._is_cuda:
            return super().stack_images(images)
        # Pinned memory uploads asynchronously and at full speed, and PyTorch reuses these buffers.
        buffer = torch.empty((len(images), *images[0].shape), dtype=torch.uint8, pin_memory=True)
        return np.stack(images, out=buffer.numpy())

    def convert_pixels(self, pixels: Array | Tensor) -> Tensor:
        """Convert (batch, height, width, channels) uint8 `pixels` to the network's input: channels first, in 0-1."""
        batch = pixels if isinstance(pixels, Tensor) else torch.from_numpy(pixels)
        return batch.to(self.device, non_blocking=self._is_cuda).permute(0, 3, 1, 2).to(self.dtype).div_(255)

    def compute_raw(self, pixels: Array | Tensor) -> list[Tensor]:
        """Return the head's raw output, which may be 16-bit, for (batch, height, width, channels) uint8 `pixels`."""
        with self._use_autocast():
            return self.network(self.convert_pixels(pixels))

    def detect_from_raw(self, raw: list[Tensor], postprocessor: PostProcessor, image_count: int) -> list[Instances]:
        """Finish `detect_objects` from the result of `compute_raw`."""
        head = self.network.head
        # A box with several labels is several candidates, and only the host's NMS is linear in their number.
        if not self.suppresses_on_device or postprocessor.multi_label:
            rows_by_image = _split_by_image(head.select_candidates(raw, postprocessor.confidence), image_count)
            return [postprocessor.select_from_rows(rows, self.info.box_type) for rows in rows_by_image]
        thresholds = device_nms.Thresholds.from_tensor(device_nms.upload_settings(postprocessor, head.nc, self.device))
        candidates = device_nms.rank_candidates(head.decode(raw), thresholds)
        return device_nms.select_detections(candidates, thresholds, postprocessor)

    @torch.inference_mode()
    def detect_objects(
        self, pixels: Array, postprocessor: PostProcessor, stream_count: int = 1, timer: StageTimer | None = None
    ) -> list[Instances]:
        if not self.suppresses_on_device:
            return super().detect_objects(pixels, postprocessor, stream_count, timer)
        timer = timer or StageTimer()
        with timer.measure_stage("network"):
            raw = self.compute_raw(pixels)
            if self._is_cuda:  # NMS must wait for the network in any case, and should not be charged for it
                torch.cuda.current_stream(self.device).synchronize()
        with timer.measure_stage("suppress"):
            return self.detect_from_raw(raw, postprocessor, len(pixels))

    @torch.inference_mode()
    def predict_rows(self, pixels: Array, confidence: float, stream_count: int = 1) -> list[Array]:
        self.limit_threads(stream_count)
        if self._needs_autocast:
            candidates = self.network.head.select_candidates(self.compute_raw(pixels), confidence)
        else:
            features = self.network.extract_features(self.convert_pixels(pixels))
            candidates = self.network.head.predict_candidates(features, confidence)
        return _split_by_image(candidates, len(pixels))

    @torch.inference_mode()
    def forward(self, images: Array, stream_count: int = 1) -> Array:
        batch = torch.from_numpy(images).to(self.device, self.dtype, memory_format=torch.channels_last)
        with self._use_autocast():
            raw = self.network(batch)
        return self.network.head.decode(raw).cpu().numpy()

    def _use_autocast(self) -> AbstractContextManager[object]:
        if not self._needs_autocast:
            return nullcontext()
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)  # a CUDA graph cannot hold its cache


def _split_by_image(candidates: Candidates, image_count: int) -> list[Array]:
    """Return the rows of `candidates` for each image of the batch, on the host."""
    image_indices, rows = candidates.image_indices.cpu().numpy(), candidates.rows.cpu().numpy()
    order = image_indices.argsort(kind="stable")
    return np.split(rows[order], image_indices[order].searchsorted(np.arange(1, image_count)))


def load_network_backend(
    weights: str, device: str, precision: str = "fp32", cuda_class: type[NetworkBackend] = NetworkBackend
) -> NetworkBackend:
    """Open the checkpoint `weights`, a path or a release's name, on the device that --device names.

    `cuda_class` is the backend for an NVIDIA GPU.
    """
    torch_device = select_device(device)
    if precision == "fp16" and torch_device.type == "cpu":
        raise SkyoloError("--half needs a GPU, as --precision fp16 does. On a CPU, use --precision auto, bf16 or fp32.")
    checkpoint = load_checkpoint(find_weights(weights))
    backend_class = cuda_class if torch_device.type == "cuda" else NetworkBackend
    return backend_class(checkpoint.build_model(), checkpoint.info, torch_device, precision)
