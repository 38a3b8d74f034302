"""Post-training INT8 quantization, each format with the quantizer of its own runtime.

A runtime uses its integer kernels, and so VNNI, only for the patterns that its own quantizer writes: ONNX Runtime runs
NNCF's graphs as floats. Box decoding always stays in float.
"""

import importlib
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from skyolo.inference.backends.telemetry import disable_telemetry, import_runtime
from utils.core.types import Array

# The tracer names a node for the module that ran it, so decoding is whatever lies outside DecodedModel.network.
DECODING_NODE_PATTERN = "^/(?!network/).*"
# With the operators between the convolutions in 8 bits too, tensors are not converted at every layer.
ONNX_INT8_OPERATORS = ["Add", "Concat", "Conv", "MaxPool", "Mul", "Resize", "Sigmoid"]
MIN_PER_CHANNEL_OPSET = 13


class _CalibrationReader:
    """ONNX Runtime's `CalibrationDataReader` interface."""

    def __init__(self, inputs: Sequence[Mapping[str, Array]]) -> None:
        self._inputs = iter(inputs)

    def get_next(self) -> Mapping[str, Array] | None:
        return next(self._inputs, None)


def quantize_onnx(graph: Any, path: Path, calibration_inputs: Sequence[Mapping[str, Array]], opset: int) -> None:
    """Write the ONNX model `graph` to `path` in INT8, with the activations' ranges from `calibration_inputs`."""
    import_runtime("onnxruntime")
    # The quantizer logs through the root logger, which would configure itself if it had no handler.
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        with disable_telemetry():
            quantization = importlib.import_module("onnxruntime.quantization")
            quantization.quantize_static(
                graph,
                path,
                _CalibrationReader(calibration_inputs),
                op_types_to_quantize=ONNX_INT8_OPERATORS,
                nodes_to_exclude=_list_float_nodes(graph.graph.node),
                per_channel=opset >= MIN_PER_CHANNEL_OPSET,
                reduce_range=True,  # 7-bit weights: without VNNI, the sums of 8-bit products saturate
                activation_type=quantization.QuantType.QUInt8,
                weight_type=quantization.QuantType.QInt8,
            )
    finally:
        logging.root.removeHandler(handler)


def _list_float_nodes(nodes: Sequence[Any]) -> list[str]:
    """Return the names of the sorted `nodes` that feed none of the network's convolutions: predictors and decoding."""
    convolved_tensors: set[str] = set()
    names = []
    for node in reversed(nodes):
        feeds_convolution = not convolved_tensors.isdisjoint(node.output)
        if not feeds_convolution:
            names.append(node.name)
        if feeds_convolution or (node.op_type == "Conv" and not re.match(DECODING_NODE_PATTERN, node.name)):
            convolved_tensors.update(node.input)
    return names


def quantize_openvino(graph: Any, calibration_batches: Sequence[Array], output_name: str) -> Any:
    """Return an INT8 copy of the OpenVINO model `graph`, whose last node is named `output_name`."""
    nncf, logger = import_runtime("nncf"), logging.getLogger("nncf")
    previous_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with disable_telemetry():  # NNCF imports its backends on first use
            return nncf.quantize(
                graph,
                nncf.Dataset(calibration_batches),
                preset=nncf.QuantizationPreset.MIXED,
                subset_size=len(calibration_batches),
                ignored_scope=nncf.Scope(patterns=[DECODING_NODE_PATTERN, output_name], validate=False),
            )
    finally:
        logger.setLevel(previous_level)
