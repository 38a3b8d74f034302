"""Running OpenVINO exports."""

import queue
import threading
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from skyolo.inference.backends.base import Backend
from skyolo.inference.backends.telemetry import import_runtime
from utils.core.console import log
from utils.core.errors import SkyoloError
from utils.core.runtime import BF16_SWITCH, count_cores, read_switch
from utils.core.types import Array
from utils.io.config import load_yaml


class OpenVinoBackend(Backend):
    """An OpenVINO export on the CPU, compiled once for each stream count, with one request for each stream."""

    def __init__(self, path: Path, device: str = "", data: str | None = None, precision: str = "fp32") -> None:
        if device not in ("", "cpu"):
            raise SkyoloError(f"--device {device}: OpenVINO exports run on the CPU.")
        files = sorted(path.glob("*.xml")) if path.is_dir() else [path]
        if len(files) != 1:
            raise SkyoloError(f"{path}: a directory of weights must be an OpenVINO export, with one .xml file.")
        self._core = import_runtime("openvino").Core()
        self._model = self._core.read_model(files[0])
        shape = [
            dimension.get_length() if dimension.is_static else None for dimension in self._model.input().partial_shape
        ]
        self._idle_requests: dict[int, queue.SimpleQueue[Any]] = {}
        self._used_requests: set[Any] = set()
        self._lock = threading.Lock()
        self.precision = self._resolve_precision(precision)
        metadata_path = files[0].with_suffix(".yaml")
        self._load_metadata(path, load_yaml(metadata_path, as_text=True) if metadata_path.exists() else {}, shape, data)
        if self.precision == "bf16" and self._is_decoding_rounded():
            message = f"{path}: OpenVINO would decode this model's boxes in bf16, which moves them by several pixels."
            if precision == "bf16":
                raise SkyoloError(f"{message} Use --precision fp32.")
            log.warning(message)
            self.precision, self._idle_requests = "fp32", {}
        log.info(f"OpenVINO runs the floating-point layers in {self.precision}.")

    def _resolve_precision(self, precision: str) -> str:
        """Do as `resolve_precision`, which needs PyTorch. INT8 layers use VNNI or AMX at either precision."""
        has_bf16 = "BF16" in self._core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        if precision == "auto":
            return "bf16" if has_bf16 and read_switch(BF16_SWITCH, True) else "fp32"
        if precision == "bf16" and not has_bf16:  # it would use fp32 silently
            raise SkyoloError("--precision bf16: OpenVINO finds no bf16 instructions on this CPU. Use auto or fp32.")
        return precision

    def _is_decoding_rounded(self) -> bool:
        """OpenVINO keeps what follows the last convolutions in fp32, but does not promise to. Check that it did."""
        centers = self.forward(self._create_probe_input())[..., :2].astype(np.float32)
        return not (centers.view(np.uint32) & 0xFFFF).any()  # bf16 is the upper half of a float32

    def _get_idle_requests(self, stream_count: int) -> "queue.SimpleQueue[Any]":
        with self._lock:
            if stream_count not in self._idle_requests:
                settings = {
                    "NUM_STREAMS": str(stream_count),
                    "INFERENCE_NUM_THREADS": count_cores(),
                    "INFERENCE_PRECISION_HINT": {"fp32": "f32", "bf16": "bf16"}[self.precision],
                    "ENABLE_CPU_PINNING": False,
                }
                compiled = self._core.compile_model(self._model, "CPU", settings)
                self._idle_requests[stream_count] = queue.SimpleQueue()
                for _ in range(stream_count):
                    self._idle_requests[stream_count].put(compiled.create_infer_request())
            return self._idle_requests[stream_count]

    def forward(self, images: Array, stream_count: int = 1) -> Array:
        idle_requests = self._get_idle_requests(stream_count)
        request = idle_requests.get()
        try:
            # A first batch can hang, for an unknown cause. As precautions, run it serially and copy the inputs.
            with nullcontext() if request in self._used_requests else self._lock:
                output = request.infer([images], share_inputs=False)[0]
            self._used_requests.add(request)
            return output
        finally:
            idle_requests.put(request)
