"""Running ONNX files, in ONNX Runtime or OpenCV."""

import threading
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from skyolo.inference.backends.base import Backend, count_threads_per_stream
from skyolo.inference.backends.telemetry import import_runtime
from utils.core.console import log
from utils.core.errors import SkyoloError, get_first_line, import_optional
from utils.core.types import Array

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"


class OnnxBackend(Backend):
    """An ONNX file in ONNX Runtime, with one session for each intra-op thread count."""

    def __init__(self, path: Path, device: str = "", tensorrt: bool = False, data: str | None = None) -> None:
        self._runtime, self._path = import_runtime("onnxruntime"), path
        self._providers = _select_providers(self._runtime.get_available_providers(), device, tensorrt)
        self.on_cpu = len(self._providers) == 1
        self._sessions: dict[int, Any] = {}
        self._lock = threading.Lock()
        if not self.on_cpu:
            self._start_gpu_session(is_required=bool(device) or tensorrt)
        session = self._get_session(1)
        self._input = session.get_inputs()[0]
        self._load_metadata(path, session.get_modelmeta().custom_metadata_map, self._input.shape, data)

    def _start_gpu_session(self, is_required: bool) -> None:
        """ONNX Runtime lists the providers that it was built with, and skips those whose libraries fail to load."""
        if hasattr(self._runtime, "preload_dlls"):  # since 1.21; it finds pip's CUDA and cuDNN packages
            self._runtime.preload_dlls()
        expected = next(iter(self._providers))
        if expected in (active := self._get_session(1).get_providers()):
            return
        libraries = "TensorRT, CUDA and cuDNN" if expected == TENSORRT else "CUDA and cuDNN"
        message = (
            f"ONNX Runtime could not start {expected}, and selected {active[0]}. Check the GPU's index and driver, "
            f"and install the versions of {libraries} that onnxruntime-gpu {self._runtime.__version__} requires."
        )
        if is_required:
            raise SkyoloError(f"{message} Or use --device cpu.")
        log.warning(message)
        self._providers, self.on_cpu = {CPU: {}}, True

    def _get_session(self, stream_count: int) -> Any:
        thread_count = count_threads_per_stream(stream_count if self.on_cpu else 1)
        with self._lock:
            if thread_count not in self._sessions:
                settings = self._runtime.SessionOptions()
                settings.intra_op_num_threads, settings.log_severity_level = thread_count, 3
                settings.add_session_config_entry("session.force_spinning_stop", "1")  # other stages need the cores
                # From bytes, so that the file cannot name other files to read as its weights.
                session = self._runtime.InferenceSession(
                    self._path.read_bytes(), settings, list(self._providers.items())
                )
                session.disable_fallback()  # by default, a provider's failure in run() moves the session to the CPU
                self._sessions[thread_count] = session
            return self._sessions[thread_count]

    def forward(self, images: Array, stream_count: int = 1) -> Array:
        inputs = images.astype(np.float16) if self._input.type == "tensor(float16)" else images
        try:
            outputs = self._get_session(stream_count).run(None, {self._input.name: inputs})
        except MemoryError:
            raise
        except Exception as error:  # ONNX Runtime's exceptions have no common base class
            provider = next(iter(self._providers))
            raise SkyoloError(
                f"{self._path}: {provider} failed on an input of shape {images.shape}: {get_first_line(error)}"
            ) from error
        return outputs[0].astype(np.float32, copy=False)

    @property
    def preferred_stream_count(self) -> int:
        # Calls to one session share its pool of threads, so streams only help with one thread each.
        stream_count = super().preferred_stream_count
        return stream_count if not self.on_cpu or count_threads_per_stream(stream_count) == 1 else 1


def _select_providers(available: list[str], device: str, tensorrt: bool) -> dict[str, dict[str, int]]:
    """Return the execution providers for `device` and their options, in order of preference."""
    if tensorrt and device == "cpu":
        raise SkyoloError("--tensorrt needs a GPU, so it excludes --device cpu.")
    gpu_providers = [TENSORRT] if tensorrt else []
    if tensorrt or (device != "cpu" and (device or CUDA in available)):
        gpu_providers.append(CUDA)
    index = device.removeprefix("cuda").lstrip(":") or "0"
    if missing := [name for name in gpu_providers if name not in available]:
        raise SkyoloError(f"This ONNX Runtime has no {missing[0]}. For GPUs: pip install onnxruntime-gpu")
    if gpu_providers and not index.isdecimal():
        raise SkyoloError(f"--device {device}: give one GPU's index.")
    return {name: {"device_id": int(index)} for name in gpu_providers} | {CPU: {}}


class OpenCvBackend(Backend):
    """An ONNX file in OpenCV's DNN module, on the CPU."""

    preferred_stream_count = 1

    def __init__(self, path: Path, data: str | None = None) -> None:
        content = path.read_bytes()
        model = import_optional("onnx", "export").load_model_from_string(content)
        shape = [dimension.dim_value for dimension in model.graph.input[0].type.tensor_type.shape.dim]
        self._output_name = model.graph.output[0].name  # older YOLOv5 exports also output the raw feature maps
        self._net = cv2.dnn.readNetFromONNX(np.frombuffer(content, np.uint8))
        self._lock = threading.Lock()
        self._load_metadata(path, {entry.key: entry.value for entry in model.metadata_props}, shape, data)

    def forward(self, images: Array, stream_count: int = 1) -> Array:
        with self._lock:
            self._net.setInput(images)
            return self._net.forward(self._output_name)
