"""The writers of ONNX, OpenVINO and TorchScript files, with YOLOv5's input, output and metadata."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from models.checkpoints.info import ModelInfo
from models.fuse import cast_parameters, fuse_model
from models.layers.grouped import DepthwiseSum, InterleavedConv2d
from models.yolo import DecodedModel, DetectionModel, replace_modules
from skyolo.exporting.quantization import quantize_onnx, quantize_openvino
from skyolo.exporting.tracing import trace_onnx, trace_torchscript
from skyolo.inference.backends.telemetry import import_runtime
from skyolo.jobs import save_yaml
from skyolo.options.export import ExportOptions
from utils.core.errors import import_optional
from utils.core.types import Array

INPUT_NAME, OUTPUT_NAME = "images", "output0"
DYNAMIC_AXES = {INPUT_NAME: {0: "batch", 2: "height", 3: "width"}, OUTPUT_NAME: {0: "batch", 1: "anchors"}}
ONNX_RUNTIME_ERROR_SEVERITY = 3


class _HalfDecodedModel(DecodedModel):
    """A DecodedModel with float16 parameters, whose input and output stay float32."""

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(images.half()).float()


@dataclass(frozen=True)
class Exporter:
    """Writes one model in each format."""

    model: DetectionModel
    info: ModelInfo
    options: ExportOptions
    example_input: Tensor
    """(batch, channels, height, width) float32 in 0-1, on the device that traces."""
    calibration_batches: Sequence[Array] = ()
    """For --int8: arrays of the shape and range of `example_input`."""

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """YOLOv5's `stride` and `names`, and the ModelInfo as JSON."""
        return {
            "stride": self.info.stride,
            "names": dict(enumerate(self.info.names)),
            "skyolo": self.info.model_dump_json(),
        }

    def write_onnx(self, path: Path) -> None:
        """Write an ONNX file, simplified and quantized if the options say so."""
        onnx = import_optional("onnx", "export")
        path.write_bytes(self._trace_onnx(self.options.half))
        if self.options.simplify:
            _simplify_onnx(path)
        if self.options.int8:
            calibration_inputs = [{INPUT_NAME: images} for images in self.calibration_batches]
            quantize_onnx(onnx.load(path), path, calibration_inputs, self.options.opset)
        graph = onnx.load(path)
        onnx.helper.set_model_props(graph, {key: str(value) for key, value in self.metadata.items()})
        onnx.save(graph, path)

    def write_openvino(self, output_directory: Path) -> None:
        """Write an OpenVINO model's .xml, .bin and .yaml files into `output_directory`."""
        openvino = import_runtime("openvino")
        graph = openvino.Core().read_model(self._trace_onnx(half=False))
        stem = output_directory.name.removesuffix(FORMATS["openvino"].suffix)
        if self.options.int8:
            graph, stem = quantize_openvino(graph, self.calibration_batches, OUTPUT_NAME), stem.removesuffix("_int8")
        openvino.save_model(graph, output_directory / f"{stem}.xml", compress_to_fp16=self.options.half)
        save_yaml(output_directory / f"{stem}.yaml", self.metadata)

    def write_torchscript(self, path: Path) -> None:
        """Write a TorchScript archive, with the metadata in its config.txt."""
        config = {"shape": list(self.example_input.shape), "dynamic": self.options.dynamic, **self.metadata}
        module = self._build_module(self.options.half)
        module.network.to(memory_format=torch.channels_last)
        extra_files = {"config.txt": json.dumps(config)}
        # PyTorch's own file writer aborts the process if a write fails.
        path.write_bytes(trace_torchscript(module, self.example_input, self.options.optimize, extra_files))

    def _build_module(self, half: bool) -> DecodedModel:
        """Return a fused copy of the model that also decodes its boxes."""
        model = fuse_model(self.model)
        # Quantization needs constant weights, which InterleavedConv2d derives on each call.
        replace_modules(model, lambda layer: DepthwiseSum(layer) if type(layer) is InterleavedConv2d else None)
        if half:
            cast_parameters(model, torch.float16)
        module = _HalfDecodedModel(model) if half else DecodedModel(model)
        return module.to(self.example_input.device).eval()

    def _trace_onnx(self, half: bool) -> bytes:
        import_optional("onnx", "export")
        return trace_onnx(
            self._build_module(half),
            self.example_input,
            input_names=[INPUT_NAME],
            output_names=[OUTPUT_NAME],
            opset_version=self.options.opset,
            dynamic_axes=DYNAMIC_AXES if self.options.dynamic else None,
        )


class ExportFormat(NamedTuple):
    """A value of --include: the suffix that follows the checkpoint's stem, and the method that writes it."""

    suffix: str
    write: Callable[[Exporter, Path], None]


FORMATS = {
    "torchscript": ExportFormat(".torchscript", Exporter.write_torchscript),
    "onnx": ExportFormat(".onnx", Exporter.write_onnx),
    "openvino": ExportFormat("_openvino_model", Exporter.write_openvino),
}


def _simplify_onnx(path: Path) -> None:
    """Rewrite the ONNX file `path` with its constants folded. The basic level emits only standard operators."""
    runtime = import_runtime("onnxruntime")
    session_options = runtime.SessionOptions()
    session_options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    session_options.optimized_model_filepath = str(path)
    session_options.log_severity_level = ONNX_RUNTIME_ERROR_SEVERITY
    runtime.InferenceSession(path.read_bytes(), session_options, ["CPUExecutionProvider"])
